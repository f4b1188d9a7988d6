//! Container images, loaded from verified archives or pulled.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tokio::task::block_in_place;

use super::Verdict;
use crate::assets::{self, Fetcher, Request};
use crate::clients::containerd::{Images, Labels, Listing};
use crate::clients::cri::Runtime;
use crate::config::assets::Download;
use crate::engine::report::{Action, Outcome};
use crate::engine::run::Run;
use crate::engine::state::Detail;
use crate::host::image_layers;
use crate::host::images::Ctr;
use crate::model::resource::{Image, ImageStore, Resource};
use crate::net::Deadline;
use crate::types::{Digest, Sha256};

/// Says which archive an image came from, so that a changed archive under one name is noticed.
const SOURCE_LABEL: &str = "nodeboot/archive";
/// containerd tells kubelet never to collect an image with this label.
const PIN_LABEL: &str = "io.cri-containerd.pinned";

#[derive(Debug, thiserror::Error)]
#[error("its archive has no image of that name; set `name` to the archive's")]
pub struct NotInArchive;

/// Identifies where it comes from: its archive's digest, or a hash of its name.
fn source(image: &Image) -> Digest {
    match &image.archive {
        Some(archive) => archive.digest,
        None => Digest::Sha256(Sha256::of(image.name.as_bytes())),
    }
}

pub fn detail(image: &Image) -> Detail {
    Detail::Image {
        digest: source(image),
        store: image.store.clone(),
    }
}

fn labels(image: &Image) -> Labels {
    let source = (SOURCE_LABEL.into(), source(image).to_string());
    let pin = image.pinned.then(|| (PIN_LABEL.into(), "pinned".into()));
    [source].into_iter().chain(pin).collect()
}

fn is_loaded(image: &Image, listing: &Listing) -> bool {
    let has_all =
        |found: &Labels| (labels(image).iter()).all(|(key, it)| found.get(key) == Some(it));
    listing.get(&*image.name).is_some_and(has_all)
}

/// `None` while containerd does not answer.
pub async fn list(store: &ImageStore, deadline: Deadline) -> Option<Listing> {
    Images::connect(&store.socket)?.list(deadline).await.ok()
}

/// Under `--root` a download can only be put in the cache, for the machine's first run.
pub fn prefetch(run: &Run, resource: &Resource, download: Option<&Download>) -> Result<Verdict> {
    Ok(match download {
        Some(Download { digest, .. }) if !run.fetcher.cache().has(digest)? => {
            Verdict::change(resource, Action::Download, digest.to_string())
        }
        _ => Verdict::Deferred,
    })
}

/// `listing` is `None` while containerd is not running.
pub fn observe(
    run: &Run,
    resource: &Resource,
    image: &Image,
    listing: Option<&Listing>,
) -> Result<Verdict> {
    if !run.root.is_live() {
        return prefetch(run, resource, image.archive.as_ref());
    }
    let digest = (image.archive.as_ref()).map_or("pull it".into(), |it| it.digest.to_string());
    Ok(match listing {
        Some(listing) if is_loaded(image, listing) => Verdict::Unchanged,
        Some(listing) if listing.contains_key(&*image.name) => Verdict::update(resource, digest),
        _ => Verdict::create(resource, digest),
    })
}

/// Downloads the archive while containerd is still starting. An image that was loaded before, or
/// baked in, may be there already, so its archive is read only once the image is found missing.
pub async fn fetch(run: &Run, resource: &Resource, image: &Image) -> Result<Option<PathBuf>> {
    let Some(archive) = &image.archive else {
        return Ok(None);
    };
    let was_loaded = run.state.get().detail(&resource.id) == Some(&detail(image));
    if run.root.is_live() && (was_loaded || run.fetcher.cache().has(&archive.digest)?) {
        return Ok(None);
    }
    cached(&run.fetcher, image, archive).await.map(Some)
}

async fn cached(fetcher: &Fetcher, image: &Image, download: &Download) -> Result<PathBuf> {
    let name = &*image.name;
    fetcher.cached(Request { name, download }).await
}

pub async fn apply(
    run: &Run,
    resource: &Resource,
    image: &Image,
    fetched: Option<PathBuf>,
) -> Result<Outcome> {
    if !run.root.is_live() {
        return Ok(Outcome::Done);
    }
    if Images::connect(&image.store.socket).is_none() {
        let message = "containerd is not running; run `nodeboot apply` again once it is";
        run.warn_about(&resource.id, message);
        return Ok(Outcome::Queued);
    }
    load(image, fetched, &run.fetcher, run.deadline).await?;
    run.state.commit(run.record(resource, detail(image)))?;
    Ok(Outcome::Done)
}

/// Puts the image into containerd, and says whether it was missing. `fetched` is its verified archive.
pub async fn load(
    image: &Image,
    fetched: Option<PathBuf>,
    fetcher: &Fetcher,
    deadline: Deadline,
) -> Result<bool> {
    let images = Images::connect(&image.store.socket).context("containerd has stopped")?;
    let listing = images.list(deadline).await?;
    if is_loaded(image, &listing) {
        return Ok(false);
    }
    let found = listing.get(&*image.name);
    // Otherwise only its pin is missing.
    if found.and_then(|it| it.get(SOURCE_LABEL)) != Some(&source(image).to_string()) {
        match &image.archive {
            None => (Runtime::new(&image.store.socket).pull(&image.name, deadline)).await?,
            Some(archive) => {
                let path = match fetched {
                    Some(path) => path,
                    None => cached(fetcher, image, archive).await?,
                };
                // Without our label, it may be an import whose files a power cut emptied.
                if found.is_some() {
                    discard_layers(image, &path, deadline).await?;
                }
                import(image, path, deadline).await?;
            }
        }
        block_in_place(|| Ctr(&image.store).flush())?;
    }
    if let Err(cause) = images.label(&image.name, labels(image), deadline).await {
        ensure!(
            images.list(deadline).await?.contains_key(&*image.name),
            NotInArchive
        );
        return Err(cause);
    }
    Ok(true)
}

async fn discard_layers(image: &Image, archive: &Path, deadline: Deadline) -> Result<()> {
    let read = || image_layers::chain_ids(assets::decompress(File::open(archive)?)?);
    let snapshots = block_in_place(read).context("cannot read the archive")?;
    Ctr(&image.store).discard(&snapshots, deadline).await;
    Ok(())
}

async fn import(image: &Image, archive: PathBuf, deadline: Deadline) -> Result<()> {
    let feed = move |pipe: &mut _| io::copy(&mut assets::decompress(File::open(archive)?)?, pipe);
    let alias = image.is_alias.then_some(&*image.name);
    Ctr(&image.store).import(feed, alias, deadline).await
}

/// Leaves a dropped image to kubelet's garbage collection, since pods may still use it.
pub async fn unpin(run: &Run, name: &str, store: &ImageStore) -> Result<()> {
    if let Some(images) = Images::connect(&store.socket)
        && images.list(run.deadline).await?.contains_key(name)
    {
        let cleared = [PIN_LABEL, SOURCE_LABEL].map(|key| (key.into(), String::new()));
        images.label(name, cleared.into(), run.deadline).await?;
    }
    Ok(())
}
