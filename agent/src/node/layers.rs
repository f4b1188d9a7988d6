//! The node's copies of the config that its cluster holds.
//!
//! The node follows them like any other signed files, so it needs no server to boot or to `apply`.

use anyhow::{Context, Result, ensure};

use crate::clients::cluster_config::Layers;
use crate::config::control_plane::{SECRETS_DIR, SIGNING_KEY};
use crate::config::layer::Layer;
use crate::config::saved::Loaded;
use crate::config::{self, Document, NodeConfig, Problems};
use crate::host::{Root, fs};
use crate::source::trust::signature::{PublicKey, SigningKey};
use crate::source::trust::{Pin, Pinned};
use crate::stored::files::{ADMIN_KUBECONFIG, JOIN_TOKEN, LAYERS, OWN_CONFIG, WORKERS_LAYERS};
use crate::types::{Location, Mode, text_lossy};

/// Where a node finds its layers.
pub fn location(signer: PublicKey) -> Pinned {
    Pinned {
        location: Location::Path(LAYERS.path.into()),
        pin: Some(Pin::Signer {
            key: signer,
            oldest: 0,
        }),
    }
}

/// The same on a machine that was given a control-plane node's `/etc/nodeboot`, and has no state.
pub fn of_backup(root: &Root) -> Result<Option<Pinned>> {
    let (dir, path) = (
        root.follow(LAYERS.path)?,
        format!("{SECRETS_DIR}/{SIGNING_KEY}"),
    );
    if !dir.exists() {
        return Ok(None);
    }
    let key = SigningKey::from_pem(&root.text(&path)?).map_err(|_| {
        Problems::one(format!(
            "{} cannot be verified without {path}; put that back, or on a worker run `nodeboot join` again",
            LAYERS.path
        ))
    })?;
    Ok(Some(Pinned {
        location: Location::Path(dir),
        ..location(key.public())
    }))
}

/// The key that signs the layers, if the node follows any.
pub fn signer(loaded: &Loaded) -> Option<PublicKey> {
    (loaded.feed.locations.iter()).find_map(|text| match text.parse().ok()? {
        Pinned {
            location: Location::Path(dir),
            pin: Some(Pin::Signer { key, .. }),
        } if dir.as_os_str() == LAYERS.path => Some(key),
        _ => None,
    })
}

/// What `up` or `join` wrote to set this node apart.
pub fn own_config(root: &Root) -> Result<Option<NodeConfig>> {
    let Some(bytes) = root.read(OWN_CONFIG.path)? else {
        return Ok(None);
    };
    let name = OWN_CONFIG.path.into();
    Ok(Some(
        config::read(vec![Document { name, bytes }], |_, _| ())?.0,
    ))
}

pub fn path(layer: &Layer) -> String {
    format!("{}/{}", LAYERS.path, layer.file_name())
}

/// The serial of `text`, if `signer` signed it as this layer.
pub fn verify(signer: PublicKey, layer: &Layer, text: &str) -> Result<u64> {
    let refused = || format!("refused the cluster's config for `{layer}`");
    let signed = signer.verify(text).with_context(refused)?;
    let is_meant = signed.name == Some(&layer.file_name());
    ensure!(is_meant, "{}: it was signed for another layer", refused());
    Ok(signed.serial)
}

/// The copies of the `wanted` layers that `signer` has signed.
pub fn read(root: &Root, signer: PublicKey, wanted: &[Layer]) -> Result<Layers> {
    let mut layers = Layers::new();
    for layer in wanted {
        let text = text_lossy(&root.read(path(layer))?.unwrap_or_default()).into_owned();
        if verify(signer, layer, &text).is_ok() {
            layers.insert(layer.clone(), text);
        }
    }
    Ok(layers)
}

/// Keeps each of the `wanted` layers that is `offered`, unless the node has a newer one: the server
/// may be cut off, or the cluster restored. Removes the copy of another pool's layer.
pub fn update(root: &Root, signer: PublicKey, wanted: &[Layer], offered: &Layers) -> Result<()> {
    let (dir, present) = (root.follow(LAYERS.path)?, read(root, signer, wanted)?);
    let mut newer = Vec::new();
    // All are verified before any is written.
    for (layer, text) in offered.iter().filter(|(layer, _)| wanted.contains(layer)) {
        let own = present
            .get(layer)
            .and_then(|own| verify(signer, layer, own).ok());
        if Some(verify(signer, layer, text)?) > own {
            newer.push((layer, text));
        }
    }
    for (layer, text) in newer {
        fs::create_dir(&dir, Mode::PRIVATE_DIR)?;
        fs::write(&dir.join(layer.file_name()), text.as_bytes(), Mode::PRIVATE)?;
    }
    for name in fs::list(&dir)? {
        if Layer::of_file_name(&name)
            .is_some_and(|it| matches!(it, Layer::Pool(_)) && !wanted.contains(&it))
        {
            fs::remove(&dir.join(name))?;
        }
    }
    Ok(())
}

/// All that a control-plane node has and `signer` has signed, also the layers that only others follow.
pub fn read_all(root: &Root, signer: PublicKey) -> Result<Layers> {
    let mut layers = read(root, signer, &Layer::OF_CONTROL_PLANE)?;
    for name in root.list(WORKERS_LAYERS.path)? {
        let text = root.text(format!("{}/{name}", WORKERS_LAYERS.path))?;
        let layer = Layer::of_file_name(&name).filter(|it| verify(signer, it, &text).is_ok());
        layers.extend(layer.map(|layer| (layer, text)));
    }
    Ok(layers)
}

/// Keeps a layer that only others follow, so that a copy of `/etc/nodeboot` has the cluster's whole config.
pub fn keep_for_workers(root: &Root, layer: &Layer, text: &str) -> Result<()> {
    let dir = root.follow(WORKERS_LAYERS.path)?;
    fs::create_dir(&dir, Mode::PRIVATE_DIR)?;
    fs::write(&dir.join(layer.file_name()), text.as_bytes(), Mode::PRIVATE)
}

/// Removes what `up` or `join` wrote, apart from the cluster's keys.
pub fn remove_all(root: &Root) -> Result<()> {
    if !root.locate(OWN_CONFIG.path)?.exists() {
        return Ok(());
    }
    for dir in [LAYERS, WORKERS_LAYERS] {
        fs::remove_tree(&root.locate(dir.path)?)?;
    }
    for file in [JOIN_TOKEN, ADMIN_KUBECONFIG, OWN_CONFIG] {
        fs::remove(&root.locate(file.path)?)?;
    }
    Ok(())
}

#[test]
fn only_a_newer_copy_that_is_signed_for_its_layer_replaces_the_nodes() {
    let tree = tempfile::tempdir().unwrap();
    let root = Root::offline(tree.path()).unwrap();
    let [key, other] =
        [(); 2].map(|()| SigningKey::from_pem(&SigningKey::generate().unwrap()).unwrap());
    let pool = Layer::Pool("a".parse().unwrap());
    let offer = |layer: &Layer, text: String| {
        let offered = [(layer.clone(), text)].into();
        update(&root, key.public(), &[Layer::All, layer.clone()], &offered)
    };
    let name = Layer::All.file_name();
    offer(&pool, key.sign("pool", 1, &pool.file_name())).unwrap();
    let current = key.sign("current", 5, &name);
    offer(&Layer::All, current.clone()).unwrap();
    offer(&Layer::All, key.sign("older", 4, &name)).unwrap();
    assert!(offer(&Layer::All, other.sign("forged", 6, &name)).is_err());
    assert!(offer(&Layer::All, key.sign("moved", 6, &pool.file_name())).is_err());
    let kept = read(&root, key.public(), &[Layer::All, pool]).unwrap();
    assert_eq!(kept, [(Layer::All, current)].into());
}

#[test]
fn a_control_plane_node_serves_the_workers_layers_from_its_disk_if_they_are_signed() {
    let tree = tempfile::tempdir().unwrap();
    let root = Root::offline(tree.path()).unwrap();
    let key = SigningKey::from_pem(&SigningKey::generate().unwrap()).unwrap();
    let signed = key.sign("{}", 1, &Layer::Workers.file_name());
    keep_for_workers(&root, &Layer::Workers, &signed).unwrap();
    keep_for_workers(&root, &Layer::Pool("a".parse().unwrap()), &signed).unwrap();
    let all = read_all(&root, key.public()).unwrap();
    assert_eq!(all, [(Layer::Workers, signed)].into());
}
