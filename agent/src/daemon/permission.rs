//! Whether a disruptive change may go ahead, and what it waits for.

use anyhow::{Context, Result, anyhow};

use super::board::{Pending, Reason};
use super::reporter;
use super::steward::Steward;
use crate::agent::runs::NEEDS_REBOOT;
use crate::clients::kubernetes::text;
use crate::config::daemon::Permission;
use crate::config::skew;
use crate::config::values::Version;
use crate::config::versions::Program;

pub fn wait_for(steward: &Steward, what: String) {
    steward.update(|board| {
        board
            .pending
            .iter_mut()
            .for_each(|pending| pending.waiting_for.clone_from(&what))
    });
}

/// Puts the change on the board, where the control plane hears of it, and says whether it may go ahead.
pub async fn is_allowed(steward: &Steward, mut pending: Pending) -> bool {
    let known = steward
        .board
        .borrow()
        .pending
        .clone()
        .filter(|known| known.id == pending.id);
    let obstacle = match pending.permission {
        Permission::Slot if steward.slot.borrow().as_ref() == Some(&pending.id) => None,
        // The reporter adds what the control plane says of it.
        Permission::Slot => Some(
            known
                .as_ref()
                .map_or("a slot".into(), |known| known.waiting_for.clone()),
        ),
        Permission::Operator if pending.disruptions == [NEEDS_REBOOT] => {
            Some("an operator to reboot".into())
        }
        Permission::Operator => Some("an operator to run `nodeboot apply`".into()),
        Permission::Immediate => {
            let checked = check_skew(steward, pending.kubernetes.as_ref()).await;
            checked
                .err()
                .map(|cause| format!("the check of versions: {cause:#}"))
        }
    };
    pending.waiting_for = obstacle.clone().unwrap_or_default();
    if known.is_none() && obstacle.is_some() {
        steward.announce(Reason::ChangeWaiting, pending.to_string());
    }
    steward.update(|board| board.pending = Some(pending));
    obstacle.is_none()
}

/// For a worker that no control plane of ours checks.
async fn check_skew(steward: &Steward, kubelet: Option<&Version>) -> Result<()> {
    let (config, watched) = (&steward.loaded.config, steward.watched().await);
    let changes = |new: &&Version| {
        config
            .version(Program::Kubelet)
            .is_none_or(|old| old.series() != new.series())
    };
    let Some(kubelet) = kubelet
        .filter(changes)
        .filter(|_| watched.joins_cluster() && config.control_plane.is_none())
    else {
        return Ok(());
    };
    let (api, _) = reporter::connect(&steward.agent.root, &watched)?;
    let about = api
        .get(&["version"])
        .await?
        .context("the API server tells no version")?;
    let server = text(&about["gitVersion"])
        .parse()
        .map_err(|cause: String| anyhow!(cause))?;
    skew::kubelet(kubelet, &server).map_err(|cause| anyhow!(cause))
}
