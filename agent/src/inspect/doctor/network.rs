//! The checks that ask other machines: the config's servers, the API server and etcd.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures_util::future::join_all;
use reqwest::{Method, RequestBuilder, StatusCode};
use tokio::net::TcpStream;
use url::Url;

use super::{Check, Findings};
use crate::clients::kubeconfig::{Access, Credential};
use crate::clients::kubernetes::{CSRS, Csr, KUBELET_CLIENT_CSRS, Kubernetes, Object, unless};
use crate::config::Problems;
use crate::host::{Root, saved};
use crate::inspect::{Inspection, TIMEOUT};
use crate::model::discovery::API_PORT;
use crate::model::{balancer, join};
use crate::net::retry::Fault;
use crate::net::{Deadline, http, resolver, tls};
use crate::node::layers;
use crate::node::{following, loading, sources, validation};
use crate::pki::{Validity, pin};
use crate::types::Location;

pub const SET_THE_CLOCK: &str =
    "set the wrong clock: `timedatectl` shows whether this one is synchronised";
/// Certificates are dated five minutes back, and signed requests allow as much.
const LARGEST_SKEW: Duration = Duration::from_secs(120);

pub async fn config(node: &Inspection, findings: &mut Findings) {
    let (machine, current) = (&node.machine, node.loaded.as_ref());
    let mut locations = node.given.clone();
    match current.map(|loaded| following::locations(&machine.root, loaded)) {
        Some(Err(cause)) => {
            let fix = "let only root write it and the directories above it";
            findings.warning(Check::Config, cause.to_string(), fix);
        }
        Some(Ok(followed)) if locations.is_empty() => locations = followed,
        _ => {}
    }
    if locations.is_empty() {
        return;
    }
    let deadline = Deadline::after(TIMEOUT);
    let own = current.and_then(|it| sources::for_config(&machine.session, it, deadline).ok());
    let sources = own.unwrap_or_else(|| sources::without_config(&machine.session, deadline));
    let loaded = loading::load_through(machine, &locations, &sources).await;
    let checked = loaded.and_then(|it| Ok(validation::check(&it, machine.overrides.as_ref())?));
    if let Err(cause) = checked {
        let fix = match cause.is::<Problems>() {
            true => "correct it; `nodeboot validate` checks it",
            false => "check the location, this node's access to it, and its pin or signature",
        };
        let cause = format!("the published config cannot be used: {cause:#}");
        findings.warning(Check::Config, cause, fix);
    }
    let http = sources.cloud.allowing_http().http;
    for pinned in &locations {
        if let Location::Http(url) = &pinned.location
            && let Ok(request) = http.request(Method::HEAD, url.clone())
        {
            _ = compare_clocks(request, url, findings).await;
        }
    }
}

/// Fails if the server gives no answer at all.
async fn compare_clocks(request: RequestBuilder, url: &Url, findings: &mut Findings) -> Result<()> {
    let response = http::send(request, TIMEOUT)
        .await
        .map_err(Fault::into_cause)?;
    let theirs =
        http::header(&response, "date").and_then(|date| httpdate::parse_http_date(date).ok());
    // A cache repeats the date of its copy.
    let age = http::header(&response, "age").map_or(0_u32, |age| age.parse().unwrap_or(0));
    let Some(theirs) = theirs.map(|date| date + Duration::from_secs(age.into())) else {
        return Ok(());
    };
    let (skew, side) = match SystemTime::now().duration_since(theirs) {
        Ok(skew) => (skew, "ahead of"),
        Err(behind) => (behind.duration(), "behind"),
    };
    if skew > LARGEST_SKEW {
        let skew = humantime::format_duration(Duration::from_secs(skew.as_secs()));
        let host = url.host_str().unwrap_or_default();
        let cause = format!("this machine's clock is {skew} {side} that of {host}");
        findings.error(Check::Clock, cause, SET_THE_CLOCK);
    }
    Ok(())
}

pub async fn cluster(node: &Inspection, findings: &mut Findings) {
    let root = &node.machine.root;
    let kubelet = node.watched().and_then(|watched| watched.kubelet.as_ref());
    let (Some(loaded), Some(kubelet)) = (&node.loaded, kubelet) else {
        return;
    };
    let read = |path: &Option<String>| Access::read(root, path.as_ref()?).ok();
    let is_current = |access: &Access| match &access.credential {
        Credential::Certificate { certificate, .. } => {
            Validity::of(certificate).is_some_and(|v| v.end > SystemTime::now())
        }
        Credential::Token(_) => true,
    };
    // kubelet chooses between the two in the same way.
    let access = read(&kubelet.kubeconfig)
        .filter(is_current)
        .or_else(|| read(&kubelet.bootstrap_kubeconfig));
    let configured = loaded
        .config
        .cluster
        .endpoint
        .as_ref()
        .map(|endpoint| &endpoint.0);
    let Some(server) = access.as_ref().map(|access| &access.server).or(configured) else {
        return;
    };
    if !is_reachable(root, server, findings).await {
        return;
    }
    let Ok(anonymous) = http::direct(tls::unauthenticated()).build() else {
        return;
    };
    let url = http::under(server, "version");
    if let Err(cause) = compare_clocks(anonymous.head(url.clone()), &url, findings).await {
        let cause = cause.root_cause();
        let cause = format!("the API server at {server} does not answer: {cause}");
        let fix = "run `nodeboot doctor` on the control plane, and check the network in between";
        return findings.error(Check::Api, cause, fix);
    }
    if let Some(access) = &access {
        let new_token = match layers::signer(loaded) {
            Some(_) => {
                "run `nodeboot token create --print-join-command` on a control-plane node, and run the line that it prints here"
            }
            None => {
                "make one with `nodeboot token create` or `kubeadm token create`, and set `cluster.token`"
            }
        };
        credential(access, kubelet.node.as_deref(), new_token, findings).await;
    } else if !root.text(join::CA).is_ok_and(|ca| pin::of_pem(&ca).is_ok()) {
        let cause = format!("the node has no CA in {}", join::CA);
        findings.error(Check::Ca, cause, CORRECT_THE_CA);
    }
}

const CORRECT_THE_CA: &str = "set `cluster.ca` to this cluster's CA or its pin, and check that the endpoint is this cluster's; if the node came from `nodeboot join` and has missed a rotation, run `nodeboot reset` and join it again";

async fn is_reachable(root: &Root, server: &Url, findings: &mut Findings) -> bool {
    let host = server
        .host_str()
        .unwrap_or_default()
        .trim_matches(['[', ']']);
    let (ips, port) = if server.as_str().starts_with(&balancer::url()) {
        let members = (saved::member_list(root).unwrap_or_default().members).into_values();
        (Vec::from_iter(members.flatten()), API_PORT)
    } else {
        let found = Deadline::after(TIMEOUT).bound("asking DNS", resolver::resolve(host));
        match found.await.flatten() {
            Ok(found) => (found, server.port_or_known_default().unwrap_or(API_PORT)),
            Err(cause) => {
                let cause = cause.root_cause();
                let cause = format!("the API server's name, {host}, does not resolve: {cause}");
                let fix = "check `cluster.endpoint`, and the name servers in /etc/resolv.conf";
                findings.error(Check::Dns, cause, fix);
                return false;
            }
        }
    };
    if ips.is_empty() {
        let fix = "check `discovery`, and that its port is open on the control-plane nodes";
        findings.error(Check::Api, "no control-plane node has been found", fix);
        return false;
    }
    let outcomes = join_all(ips.iter().map(|ip| connect(SocketAddr::new(*ip, port)))).await;
    let failures = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
    let (is_reachable, causes) = (failures.len() < ips.len(), failures.join("; "));
    let fix =
        "open the port in firewalls and security groups, and check that the API server runs there";
    if !is_reachable {
        let cause = format!("the API server cannot be reached: {causes}");
        findings.error(Check::Api, cause, fix);
    } else if !failures.is_empty() {
        let cause = format!("an API server cannot be reached: {causes}");
        findings.warning(Check::Api, cause, fix);
    }
    is_reachable
}

pub async fn connect(address: SocketAddr) -> Result<(), String> {
    match tokio::time::timeout(TIMEOUT, TcpStream::connect(address)).await {
        Ok(outcome) => outcome
            .map(drop)
            .map_err(|cause| format!("{address}: {cause}")),
        Err(_) => Err(format!(
            "{address} gives no answer, so the port is blocked or the machine is off"
        )),
    }
}

/// `new_token` says how this node gets one.
async fn credential(
    access: &Access,
    node_name: Option<&str>,
    new_token: &'static str,
    findings: &mut Findings,
) {
    let ask = async {
        unless(
            &[StatusCode::UNAUTHORIZED],
            Kubernetes::new(access)?.get::<Object>(&["api"]).await,
        )
    };
    let (cause, fix) = match (
        unless(&[StatusCode::FORBIDDEN], ask.await),
        &access.credential,
    ) {
        (Ok(Some(None)), Credential::Token(_)) => (
            "the API server refuses the bootstrap token: it has expired, or is not this cluster's",
            new_token,
        ),
        (Ok(Some(None)), Credential::Certificate { .. }) => (
            "the API server refuses kubelet's certificate: it is from another cluster, or from a CA that has been replaced",
            "remove /var/lib/kubelet/pki/kubelet-client-current.pem and restart kubelet, with a valid `cluster.token`",
        ),
        (Ok(_), Credential::Token(_)) => return denial(access, node_name, findings).await,
        (Ok(_), _) => return registration(access, node_name, findings).await,
        // A wrong clock makes every certificate look bad.
        (Err(_), _) if findings.has(Check::Clock) => return,
        (Err(cause), _) if cause.chain().any(tls::is_untrusted) => {
            let cause = format!(
                "the node's CA is the wrong one for the API server at {}: {}",
                access.server,
                cause.root_cause()
            );
            return findings.error(Check::Ca, cause, CORRECT_THE_CA);
        }
        (Err(cause), _) => {
            let fix = "run `nodeboot doctor` on the control plane";
            return findings.error(Check::Api, format!("{cause:#}"), fix);
        }
    };
    findings.error(Check::Credential, cause, fix);
}

/// kubelet registers its Node only when it starts.
async fn registration(access: &Access, node_name: Option<&str>, findings: &mut Findings) {
    let Some(name) = node_name else { return };
    match async { Kubernetes::new(access)?.node(name).await }.await {
        Ok(Some(_)) => {}
        Ok(None) => {
            let cause = format!(
                "the cluster has no Node {name}: it was deleted, or kubelet cannot register it"
            );
            let fix = "run `systemctl restart kubelet` to register it again, or `nodeboot reset` if the machine is to leave";
            findings.error(Check::Node, cause, fix);
        }
        Err(cause) => findings.skip(&[Check::Node], &format!("{cause:#}")),
    }
}

/// For a kubelet that has only its token so far.
async fn denial(access: &Access, node_name: Option<&str>, findings: &mut Findings) {
    let ask = async {
        let api = Kubernetes::new(access)?;
        api.list::<Csr>(&CSRS, &KUBELET_CLIENT_CSRS).await
    };
    // Another tool's cluster need not show them.
    let Ok((csrs, _)) = ask.await else { return };
    let is_ours = |csr: &&Csr| {
        (csr.subject()).is_ok_and(|it| it.common_name.strip_prefix("system:node:") == node_name)
    };
    let denials = (csrs.iter().filter(is_ours)).flat_map(|csr| csr.status.conditions.get("Denied"));
    let last = denials.max_by_key(|denial| denial.last_update_time.parse());
    if let Some(reason) = last.map(|it| &it.message).filter(|it| !it.is_empty()) {
        findings.error(
            Check::Credential,
            format!("the cluster denies kubelet its certificate: {reason}"),
            "kubelet keeps asking, and joins once that is fixed",
        );
    }
}

pub async fn etcd(node: &Inspection, findings: &mut Findings) {
    const NO_QUORUM: &str = "etcd has no quorum";
    let Some(overview) = node.etcd().await else {
        if (node.loaded.as_ref()).is_some_and(|loaded| loaded.config.runs_etcd()) {
            findings.skip(
                &[Check::Etcd],
                "the members could not be asked; `nodeboot etcd members` says why",
            );
        }
        return;
    };
    let fix = "`nodeboot etcd members` shows more";
    if !overview.quorum {
        let mut notes = overview.notes;
        notes.retain(|note| !note.starts_with(NO_QUORUM));
        notes.insert(0, NO_QUORUM.into());
        let cause = notes.join("; ");
        return findings.error(Check::Etcd, cause, fix);
    }
    for member in overview.members.iter().filter(|member| !member.healthy) {
        let fix = format!("run `nodeboot doctor` on {}", member.name);
        let cause = format!("the etcd of {} is not healthy", member.name);
        findings.warning(Check::Etcd, cause, &fix);
    }
    for note in &overview.notes {
        match overview.errors.contains(note) {
            true => findings.error(Check::Etcd, note, fix),
            false => findings.warning(Check::Etcd, note, fix),
        }
    }
}
