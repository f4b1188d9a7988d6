//! Container images in a machine image: cached, and on a booted machine loaded into containerd too.

use anyhow::{Context, Result, ensure};
use futures_util::future::{join_all, try_join_all};

use crate::assets::{Fetcher, Request};
use crate::clients::containerd::Images;
use crate::config::NodeConfig;
use crate::engine::load_image;
use crate::engine::report::{Action, Change, Outcome};
use crate::host::temporary_containerd::TemporaryContainerd;
use crate::model::containerd::Preloading;
use crate::model::resource::{Image, Kind, ResourceId};
use crate::net::Deadline;
use crate::types::Arch;

fn log_done(id: &ResourceId, action: Action, detail: String) -> Change {
    let change = Change {
        outcome: Outcome::Done,
        ..Change::new(id, action, detail)
    };
    log::info!("{change}");
    change
}

/// A node loads an image from there if containerd lacks it.
pub(super) async fn cache(
    fetcher: &Fetcher,
    config: &NodeConfig,
    arch: Arch,
) -> Result<Vec<Change>> {
    let fetched = config.images.iter().map(|image| async move {
        let id = ResourceId::new(Kind::Image, image.name.normalized());
        let Some(download) = &image.archive(arch).map_err(anyhow::Error::msg)? else {
            return Ok(None);
        };
        let is_new = !fetcher.cache().has(&download.digest)?;
        let name = &id.name;
        let cached = fetcher.cached(Request { name, download }).await;
        cached.with_context(|| id.to_string())?;
        anyhow::Ok(is_new.then(|| log_done(&id, Action::Download, download.digest.to_string())))
    });
    Ok(try_join_all(fetched).await?.into_iter().flatten().collect())
}

pub(super) async fn load(
    fetcher: &Fetcher,
    preloading: Preloading,
    deadline: Deadline,
) -> Result<Vec<Change>> {
    ensure!(
        Images::connect(&preloading.store.socket).is_none(),
        "another containerd is running"
    );
    let containerd = TemporaryContainerd::start(&preloading.program, &preloading.store).await?;
    let store = &containerd.store;
    let loads = preloading.images.into_iter().map(|image| async move {
        let store = store.clone();
        let image = Image { store, ..image };
        let id = ResourceId::new(Kind::Image, &image.name);
        let is_new = load_image(&image, None, fetcher, deadline).await;
        let is_new = is_new.with_context(|| id.to_string())?;
        anyhow::Ok(is_new.then(|| log_done(&id, Action::Create, "in containerd".into())))
    });
    // An import that was cut short would leave its partial content in the machine image.
    let loaded = join_all(loads).await;
    containerd.stop().await?;
    loaded.into_iter().filter_map(Result::transpose).collect()
}
