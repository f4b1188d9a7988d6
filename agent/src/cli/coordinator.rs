//! `coordinator`: running it, or printing its manifest.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::flags::Globals;
use super::kubeconfig_flag::KubeconfigFlag;
use super::{Exit, output};
use crate::clients::kubeconfig::Access;
use crate::cluster::rollout::standalone;
use crate::config::assets::ImageName;
use crate::config::rollout::Rollout;
use crate::config::{self, yaml};
use crate::model::addons::coordinator::{self, IMAGE, NODE_VARIABLE};

#[derive(clap::Args)]
pub struct Args {
    /// The cluster's kubeconfig [default: $KUBECONFIG, or else the pod's service account, or else
    /// ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Print the Deployment and its RBAC for `kubectl apply`, with the policy in --config
    #[arg(long, conflicts_with = "kubeconfig")]
    print_manifest: bool,
    /// The Deployment's image [default: localhost/nodeboot-coordinator:VERSION]
    #[arg(long, value_name = "NAME", requires = "print_manifest")]
    image: Option<ImageName>,
}

pub async fn run(globals: &Globals, args: Args) -> Result<Exit> {
    // As a container's first process, it gets no signal for which it has no handler.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::select! {
        exit = coordinate(globals, args) => exit,
        _ = terminate.recv() => Ok(Exit::Done),
        _ = interrupt.recv() => Ok(Exit::Done),
    }
}

async fn coordinate(globals: &Globals, args: Args) -> Result<Exit> {
    let (deadline, machine) = (globals.deadline(), globals.machine().await?);
    let mut policy = None;
    if globals.has_config() {
        let documents = globals.documents(&machine, deadline).await?;
        policy = Some(config::read::<Rollout>(documents, |_, _| ())?.0);
    }
    if args.print_manifest {
        let objects = coordinator::objects(args.image.as_deref().unwrap_or(IMAGE), policy.as_ref());
        let text = Vec::from_iter(objects.iter().map(yaml::to_string)).join("---\n");
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        return output::either(globals.json, &list, &text);
    }
    let flag = KubeconfigFlag::from(args.kubeconfig);
    let variable = |name| std::env::var(name).ok().filter(|it| !it.is_empty());
    let service = variable("KUBERNETES_SERVICE_HOST").zip(variable("KUBERNETES_SERVICE_PORT"));
    let access = || match service.as_ref().filter(|_| !flag.is_named()) {
        Some((host, port)) => Access::of_service_account(&machine.root, host, port),
        None => flag.access(),
    };
    let (policy, node) = (policy.unwrap_or_default(), variable(NODE_VARIABLE));
    let running = standalone::run(access, &policy, node.as_deref().unwrap_or_default());
    match deadline.bound("coordinating", running).await?? {}
}
