//! A backup's file: a tar archive, encrypted in the age format.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

use age::secrecy::SecretString;
use age::{DecryptError, Decryptor, Encryptor, Identity, IdentityFile, Recipient};
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::clients::cluster_config::Layers;
use crate::config::components::Moment;
use crate::config::layer::Layer;
use crate::config::{Problems, SIZE_LIMIT};
use crate::host::fs;
use crate::setup::keys::KeyFiles;
use crate::stored::{Stored, files};
use crate::types::{Mode, text};

pub const PASSPHRASE: &str = "NODEBOOT_PASSPHRASE";
const MAGIC: &[u8] = b"age-encryption.org/";
/// As the `age` program has. The library would go by the speed of the machine.
const WORK_FACTOR: u8 = 18;
const MOST_WORK: u8 = 22;
const CLUSTER_FILE: &str = "cluster.yaml";
const SNAPSHOT: &str = "snapshot.db";

#[derive(Serialize, Deserialize)]
struct Index {
    taken: Moment,
}

impl Stored for Index {
    const FILE: files::File = files::BACKUP_INDEX;
}

pub struct Backup {
    pub taken: Moment,
    pub cluster_file: String,
    pub keys: KeyFiles,
    pub layers: Layers,
    /// It has no name, so nothing is left of it after a crash.
    pub snapshot: File,
}

/// Who can open a backup.
pub struct Encryption(Vec<Box<dyn Recipient>>);

impl Encryption {
    /// To the public `keys`. Without any, to a passphrase.
    #[expect(deprecated, reason = "age-keygen makes X25519 keys by default")]
    pub fn new(keys: &[String]) -> Result<Self> {
        if keys.is_empty() {
            let first = passphrase("--recipient", "Passphrase for the backup")?;
            ensure!(
                first == passphrase("--recipient", "The same again")?,
                Problems::one("the passphrases differ")
            );
            let mut recipient = age::scrypt::Recipient::new(SecretString::from(first));
            recipient.set_work_factor(WORK_FACTOR);
            return Ok(Self(vec![Box::new(recipient)]));
        }
        let parse = |key: &String| -> Result<Box<dyn Recipient>, Problems> {
            match (
                key.trim().parse::<age::x25519::Recipient>(),
                key.trim().parse::<age::pq::Recipient>(),
            ) {
                (Ok(key), _) => Ok(Box::new(key)),
                (_, Ok(key)) => Ok(Box::new(key)),
                // It may be the private key, by mistake.
                _ => Err(Problems::one(
                    "--recipient: expected a public key from age-keygen, which starts with age1",
                )),
            }
        };
        let encryption = Self(keys.iter().map(parse).collect::<Result<_, _>>()?);
        encryption.encryptor().map(|_| encryption)
    }

    fn encryptor(&self) -> Result<Encryptor> {
        let encryptor = Encryptor::with_recipients(self.0.iter().map(|it| &**it));
        Ok(encryptor.map_err(|_| {
            Problems::one("--recipient: post-quantum keys cannot be mixed with others")
        })?)
    }
}

/// The files with private keys. A backup that has a passphrase needs none.
pub struct Decryption(pub Vec<PathBuf>);

impl Decryption {
    fn identities(&self, has_passphrase: bool) -> Result<Vec<Box<dyn Identity>>> {
        if has_passphrase {
            let mut identity =
                age::scrypt::Identity::new(passphrase("", "Passphrase of the backup")?.into());
            identity.set_max_work_factor(MOST_WORK);
            return Ok(vec![Box::new(identity)]);
        }
        ensure!(
            !self.0.is_empty(),
            "it is encrypted to a key; give the private one with --identity"
        );
        let mut all: Vec<Box<dyn Identity>> = Vec::new();
        for path in &self.0 {
            let read = || {
                anyhow::Ok(IdentityFile::from_buffer(
                    text(&std::fs::read(path)?)?.as_bytes(),
                )?)
            };
            let file = read().with_context(|| format!("--identity {}", path.display()))?;
            all.extend(
                file.into_identities()
                    .map_err(cause_of)?
                    .into_iter()
                    .map(|it| it as _),
            );
        }
        Ok(all)
    }
}

/// `alternative` is the flag that does without one, if there is one.
fn passphrase(alternative: &str, prompt: &str) -> Result<String> {
    let terminal = console::Term::stderr();
    let given = match std::env::var(PASSPHRASE) {
        Err(_) if terminal.is_term() => {
            terminal.write_str(&format!("{prompt}: "))?;
            terminal.read_secure_line()?
        }
        given => given.unwrap_or_default(),
    };
    let or = if alternative.is_empty() {
        String::new()
    } else {
        format!(", or give {alternative}")
    };
    ensure!(
        !given.is_empty(),
        Problems::one(format!(
            "a passphrase is needed: type it on a terminal, set {PASSPHRASE}{or}"
        ))
    );
    Ok(given)
}

/// In words of our own, since the library's are translated at run time.
fn cause_of(error: DecryptError) -> anyhow::Error {
    match error {
        DecryptError::DecryptionFailed | DecryptError::KeyDecryptionFailed => {
            anyhow!("the passphrase is wrong")
        }
        DecryptError::NoMatchingKeys => anyhow!("it is encrypted to another key"),
        DecryptError::Io(cause) if cause.kind() != io::ErrorKind::UnexpectedEof => cause.into(),
        _ => anyhow!("it is damaged, or is no backup"),
    }
}

/// Refuses a path where a backup cannot go, or would replace something else.
pub fn check_destination(path: &Path) -> Result<(), Problems> {
    let refusal = |cause: &str| Err(Problems::one(format!("--out {}: {cause}", path.display())));
    let is_backup = || {
        let mut start = [0; MAGIC.len()];
        path.is_file()
            && File::open(path)
                .and_then(|mut it| it.read_exact(&mut start))
                .is_ok()
            && start == MAGIC
    };
    if !fs::parent(path).is_dir() {
        refusal("there is no such directory")
    } else if path.exists() && !is_backup() {
        refusal("it exists, and is no backup")
    } else {
        Ok(())
    }
}

impl Backup {
    /// An earlier file at `path` stays until this one is whole.
    pub fn write(mut self, path: &Path, encryption: &Encryption) -> Result<()> {
        let (file, staged) = fs::temporary_file(fs::parent(path))?;
        let mut archive =
            tar::Builder::new(encryption.encryptor()?.wrap_output(BufWriter::new(file))?);
        let modified = self
            .taken
            .0
            .duration_since(std::time::UNIX_EPOCH)?
            .as_secs();
        let mut add = |name: &str, size: u64, content: &mut dyn Read| {
            let mut header = tar::Header::new_gnu();
            header.set_size(size);
            header.set_mode(Mode::PRIVATE.bits());
            header.set_mtime(modified);
            archive.append_data(&mut header, name, content)
        };
        let index = Index { taken: self.taken }.to_stored();
        let texts = [
            (Index::FILE.path.into(), index),
            (CLUSTER_FILE.into(), self.cluster_file),
        ]
        .into_iter();
        let keys = self
            .keys
            .into_iter()
            .map(|(name, text)| (format!("secrets/{name}"), text));
        let layers = self
            .layers
            .into_iter()
            .map(|(layer, text)| (format!("layers/{}", layer.file_name()), text));
        for (name, text) in texts.chain(keys).chain(layers) {
            add(&name, text.len() as u64, &mut text.as_bytes())?;
        }
        self.snapshot.rewind()?;
        add(
            SNAPSHOT,
            self.snapshot.metadata()?.len(),
            &mut self.snapshot,
        )?;
        archive.into_inner()?.finish()?.flush()?;
        fs::finalize([(&*staged, Mode::PRIVATE.into())].into_iter())?;
        fs::rename(&staged, path)?;
        fs::flush_dir(fs::parent(path))
    }

    /// Reads all of it, so that damage anywhere is found before any of it is used.
    pub fn read(path: &Path, decryption: &Decryption) -> Result<Self, Problems> {
        let read = || {
            let decryptor =
                Decryptor::new_buffered(BufReader::new(File::open(path)?)).map_err(cause_of)?;
            let identities = decryption.identities(decryptor.is_scrypt())?;
            Self::unpack(
                decryptor
                    .decrypt(identities.iter().map(|it| &**it))
                    .map_err(cause_of)?,
            )
        };
        read().map_err(|cause| {
            Problems::one(format!(
                "cannot use the backup {}: {cause:#}",
                path.display()
            ))
        })
    }

    fn unpack(plain: impl Read) -> Result<Self> {
        const DAMAGED: &str = "it is damaged or cut short";
        let (mut archive, mut texts, mut snapshot) =
            (tar::Archive::new(plain), KeyFiles::new(), None);
        for entry in archive.entries()? {
            // The library's own error quotes the bytes that it found.
            let mut entry = entry.ok().context(DAMAGED)?;
            let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            if name == SNAPSHOT {
                let copied = io::copy(&mut entry, snapshot.insert(tempfile::tempfile()?));
                copied.context(
                    "it is damaged or cut short, or $TMPDIR has no room for its snapshot",
                )?;
            } else {
                let content = io::read_to_string(entry.take(SIZE_LIMIT as u64)).ok();
                texts.insert(name, content.context(DAMAGED)?);
            }
        }
        io::copy(&mut archive.into_inner(), &mut io::sink()).context(DAMAGED)?;
        let Some(index) = texts.get(Index::FILE.path) else {
            bail!("it is no backup of nodeboot");
        };
        let within = |dir: &'static str| {
            texts
                .iter()
                .filter_map(move |(name, text)| Some((name.strip_prefix(dir)?, text.clone())))
        };
        Ok(Self {
            taken: Index::from_stored(index.as_bytes())?.taken,
            cluster_file: texts
                .get(CLUSTER_FILE)
                .context("it has no cluster file")?
                .clone(),
            keys: within("secrets/")
                .map(|(name, text)| (name.into(), text))
                .collect(),
            layers: within("layers/")
                .filter_map(|(name, text)| Some((Layer::of_file_name(name)?, text)))
                .collect(),
            snapshot: snapshot.context("it has no snapshot")?,
        })
    }
}

#[test]
#[expect(deprecated, reason = "age-keygen makes X25519 keys by default")]
fn a_backup_opens_whole_with_its_key_and_not_with_another_or_after_any_damage() {
    use age::secrecy::ExposeSecret;
    let dir = tempfile::tempdir().unwrap();
    let (path, [own, other]) = (
        dir.path().join("backup"),
        [(); 2].map(|()| age::x25519::Identity::generate()),
    );
    let mut snapshot = tempfile::tempfile().unwrap();
    snapshot.write_all(&[7; 200_000]).unwrap();
    let layers = Layers::from([(Layer::Worker("w-1".parse().unwrap()), "text".into())]);
    let backup = Backup {
        taken: Moment(std::time::SystemTime::now()),
        cluster_file: "file".into(),
        keys: [("ca.key".into(), "key".into())].into(),
        layers: layers.clone(),
        snapshot,
    };
    backup
        .write(
            &path,
            &Encryption::new(&[own.to_public().to_string()]).unwrap(),
        )
        .unwrap();
    let read = |key: &age::x25519::Identity| {
        let file = dir.path().join("key");
        std::fs::write(
            &file,
            format!(
                "\u{feff}# A comment\r\n{}\r\n",
                key.to_string().expose_secret()
            ),
        )
        .unwrap();
        Backup::read(&path, &Decryption(vec![file])).map_err(|it| it.to_string())
    };
    let again = read(&own).unwrap();
    assert_eq!(
        (&*again.cluster_file, &*again.keys["ca.key"], again.layers),
        ("file", "key", layers)
    );
    assert_eq!(again.snapshot.metadata().unwrap().len(), 200_000);
    assert!(read(&other).err().unwrap().contains("another key"));
    let whole = std::fs::read(&path).unwrap();
    for place in [0, 30, 1000, 100_000, whole.len() - 1] {
        let mut flipped = whole.clone();
        flipped[place] ^= 1;
        for damaged in [&flipped[..], &whole[..place]] {
            std::fs::write(&path, damaged).unwrap();
            assert!(read(&own).is_err(), "at {place}");
        }
    }
}
