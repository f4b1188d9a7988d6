//! Keeping a kubeconfig that nodeboot wrote working through a rotation of the cluster's CA.

use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::config::yaml;
use crate::host::fs;
use crate::pki::key_files::Keys;
use crate::pki::key_history::KeyName;
use crate::pki::{self, LeafSpec, Subject, Usage, Validity, kubeconfig, pin};
use crate::types::Mode;

/// Gives the file the CAs of `keys`, and a certificate for the same user that ends when its own
/// does. A file that is missing, has expired or is another cluster's stays as it is.
pub fn reissue(path: &Path, keys: &Keys) -> Result<()> {
    let documents = fs::read(path)?.and_then(|bytes| yaml::documents(bytes).ok());
    let Some((_, file)) = documents.unwrap_or_default().pop() else {
        return Ok(());
    };
    match reissued(file, keys, SystemTime::now())? {
        Some(file) => fs::write(path, yaml::to_string(&file).as_bytes(), Mode::PRIVATE),
        None => Ok(()),
    }
}

fn reissued(mut file: Value, keys: &Keys, now: SystemTime) -> Result<Option<Value>> {
    let (bundle, signer) = (
        keys.trusted(KeyName::Cluster),
        keys.signer(KeyName::Cluster)?,
    );
    let authority = kubeconfig::authority_of(&file).unwrap_or_default();
    let certificate = kubeconfig::client_of(&file).certificate;
    let has_one = |list: &str| file[list].as_array().is_some_and(|it| it.len() == 1);
    let rotated = keys.history()?.of(KeyName::Cluster).to_vec();
    let is_ours = has_one("clusters")
        && has_one("users")
        && pin::all(&authority).iter().any(|it| rotated.contains(it))
        && pki::is_issued_by(&certificate, &authority);
    let is_current =
        authority == bundle && pki::is_issued_by(&certificate, &signer.certificate_pem());
    let left = Validity::of(&certificate).and_then(|it| it.end.duration_since(now).ok());
    let Some(left) = left.filter(|_| is_ours && !is_current) else {
        return Ok(None);
    };
    let subject = Subject::of_certificate(&pki::certificates(&certificate)?[0])?;
    let spec = LeafSpec {
        organizations: subject.organizations.into_iter().collect(),
        ..LeafSpec::new(subject.common_name, Usage::Client, left)
    };
    let issued = signer.issue(&spec, now)?;
    let data = |pem: &str| json!(BASE64_STANDARD.encode(pem));
    file["clusters"][0]["cluster"]["certificate-authority-data"] = data(bundle);
    file["users"][0]["user"]["client-certificate-data"] = data(&issued.certificate);
    file["users"][0]["user"]["client-key-data"] = data(&issued.key);
    Ok(Some(file))
}

#[test]
fn only_this_clusters_kubeconfig_is_reissued_and_it_gains_neither_rights_nor_time() {
    use std::time::Duration;

    use crate::pki::kubeconfig::{Credential, Material};
    use crate::pki::rotation::tests::{new_keys, phases};

    let (now, hour) = (SystemTime::now(), Duration::from_secs(3600));
    let file_of = |keys: &Keys| {
        let spec = LeafSpec {
            organizations: vec!["dev".into()],
            ..LeafSpec::new("alice", Usage::Client, hour)
        };
        let issued = keys
            .signer(KeyName::Cluster)
            .unwrap()
            .issue(&spec, now)
            .unwrap();
        let credential = Credential::Certificate {
            certificate: Material::Pem(&issued.certificate),
            key: Material::Pem(&issued.key),
        };
        kubeconfig::build(
            "https://a",
            Material::Pem(keys.trusted(KeyName::Cluster)),
            credential,
        )
    };
    let before = new_keys();
    let after = phases(&before).pop().unwrap().keys;
    let file = reissued(file_of(&before), &after, now).unwrap().unwrap();
    let [old, new] = [&file_of(&before), &file].map(|it| kubeconfig::client_of(it).certificate);
    assert!(pki::is_issued_by(&new, after.trusted(KeyName::Cluster)));
    let [old, new] = [old, new].map(|it| Validity::of(&it).unwrap());
    assert_eq!((new.subject, new.end), (old.subject, old.end));
    assert_eq!(reissued(file, &after, now).unwrap(), None);
    assert_eq!(reissued(file_of(&new_keys()), &after, now).unwrap(), None);
    assert_eq!(
        reissued(file_of(&before), &after, now + 2 * hour).unwrap(),
        None
    );
}
