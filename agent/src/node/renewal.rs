//! Renewing the node's certificates on command.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Machine, api_access, apply, generations, loading, plan};
use crate::clients::kubelet_csr;
use crate::engine::Options;
use crate::engine::report::{Action, Change, Outcome, Report, Status};
use crate::host::systemd::{Job, Systemd};
use crate::host::{Root, fs, kubelet_credential};
use crate::model::join::CLIENT_CERTIFICATE;
use crate::model::resource::{Component, Kind, ResourceId};
use crate::model::watched::{KUBELET_SERVING_CERTIFICATE, Watched, unit_of};
use crate::net::Deadline;

/// Issues a control-plane node's certificates again, and has kubelet's own replaced.
pub async fn renew(machine: &Machine, deadline: Deadline) -> Result<Report> {
    let (root, kubelet) = (&machine.root, unit_of(Component::Kubelet));
    let mut loaded = generations::current_config(root)?;
    loading::resolve(machine, &mut loaded, deadline).await?;
    let watched = plan::diff(machine, &loaded, deadline).await?.watched;
    let has = |path| root.is_live() && root.read(path).is_ok_and(|found| found.is_some());
    let has_serving = has(KUBELET_SERVING_CERTIFICATE);
    let is_control_plane = loaded.config.control_plane.is_some();
    ensure!(
        is_control_plane || has(CLIENT_CERTIFICATE),
        "this node has no certificate that nodeboot can renew; a worker must be running, and have joined"
    );
    let mut renewed = Vec::new();
    if !is_control_plane {
        let both = request_client_certificate(root, &watched, deadline).await?;
        kubelet_credential::install(root, both.as_bytes())?;
        renewed.push(CLIENT_CERTIFICATE);
    }
    if has_serving {
        // kubelet asks for another as it starts.
        fs::remove(&root.locate(KUBELET_SERVING_CERTIFICATE)?)?;
        renewed.push(KUBELET_SERVING_CERTIFICATE);
    }
    let mut report = Report::default();
    if is_control_plane {
        let options = Options {
            only: vec![Kind::Certificate.to_string(), kubelet],
            renew: true,
            ..Options::default()
        };
        report = apply::converge(machine, options, deadline).await?;
    } else {
        let systemd = Systemd::connect(deadline).await?;
        systemd.run(Job::Restart, &kubelet).await?;
    }
    if has_serving && report.status == Status::Done {
        let issued = async {
            while !has(KUBELET_SERVING_CERTIFICATE) {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        };
        let what = "waiting for kubelet's serving certificate to be approved";
        deadline.wait(what, issued).await?;
    }
    for path in renewed {
        let id = ResourceId::new(Kind::Certificate, path);
        report.changes.push(Change {
            outcome: Outcome::Done,
            ..Change::new(&id, Action::Update, "renewed on command")
        });
    }
    Ok(report)
}

/// Sends the CSR that kubelet itself would send to renew. Returns the certificate and its key.
pub(super) async fn request_client_certificate(
    root: &Root,
    watched: &Watched,
    deadline: Deadline,
) -> Result<String> {
    let (api, node) = api_access::connect(root, watched)?;
    kubelet_csr::request(&api, &node, deadline).await
}
