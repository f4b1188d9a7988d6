//! etcd: its certificates, its settings and its unit. The member state says whether it runs.

mod account;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde_json::json;

use super::authorities::{self, Authority};
use super::command_line::CommandLine;
use super::discovery::Names;
use super::oneshot::command;
use super::resource::{Command, Component, Entry, Kind, ResourceId, Unit};
use super::unit_file::{self, UnitFile};
use super::{Builder, Resources, agent, assets, cloud, formats, kubelet};
use crate::config::control_plane::ControlPlane;
use crate::config::etcd::{Etcd, External, settings, variables};
use crate::config::saved::Loaded;
use crate::config::versions::Program;
use crate::config::{NodeConfig, at};
use crate::facts::Facts;
use crate::facts::member_state::MemberState;
use crate::pki::pem::normalized;
use crate::pki::{LeafSpec, Usage};
use crate::types::{
    AbsolutePath, Fragment, HttpUrl, Known, Mode, STRONG_CIPHER_SUITES, Secrets, UnitName,
};

pub const CLIENT_PORT: u16 = 2379;
pub const PEER_PORT: u16 = 2380;
pub const UNIT: &str = "etcd.service";
/// Its settings, as environment variables.
pub const CONFIG: &str = "/etc/etcd/etcd.conf";
/// A drop-in that outlives a rollback, so that only `reset` removes it.
pub const DATA_ACCESS: &str = "/etc/systemd/system/etcd.service.d/nodeboot-data-access.conf";

/// What the API server reaches etcd with. [`CLIENT`] is the stem of a certificate and its key.
pub const CA: &str = "/etc/kubernetes/pki/etcd/ca.crt";
pub const CLIENT: &str = "/etc/kubernetes/pki/apiserver-etcd-client";
/// What etcd's user reads is elsewhere, since all of `/etc/kubernetes/pki` is root's.
const TRUSTED: &str = "/etc/etcd/pki/ca.crt";
const SERVER: &str = "/etc/etcd/pki/server";
const PEER: &str = "/etc/etcd/pki/peer";

/// How the API server reaches etcd.
pub struct Access {
    pub servers: Vec<String>,
    /// The files at [`CA`] and [`CLIENT`].
    pub inputs: Vec<ResourceId>,
}

/// Where a program of etcd's release is. The archive has them side by side.
pub fn program(config: &NodeConfig, name: &str) -> Option<AbsolutePath> {
    let asset = config.asset(Program::Etcd.asset())?;
    let installed = asset.install.as_ref().and_then(|it| it.path.parent());
    let dir = installed.or(asset.extract.as_ref().map(|it| it.to.clone()))?;
    dir.join(name).ok()
}

/// `None` on a worker, and when the secrets were not read.
pub fn render(
    config: &NodeConfig,
    secrets: &Secrets,
    facts: &Facts,
    out: &mut Builder,
) -> Option<Access> {
    let plane = config.control_plane.as_ref()?;
    out.begin_component(at!["etcd"], Component::Etcd);
    if let Some(external) = &config.etcd.external {
        return render_external(external, secrets, out);
    }
    let version = config.version(Program::Etcd);
    let own = settings::conform(&config.etcd.config, version, &mut out.findings);
    let binary = assets::binary(config, Program::Etcd, "etcd", out)?;
    let authority = Authority::load(plane, secrets, authorities::ETCD, out)?;
    let names = Names::of(config);
    let ca = out.add_kept(Entry::file(CA, &*authority.certificate));
    let lifetime = plane.certificate_lifetime.0;
    let client = LeafSpec::new("kube-apiserver-etcd-client", Usage::Client, lifetime);
    let client = authority.issue(CLIENT, client, out);

    // etcd reads its certificates at each handshake, so a new one needs no restart.
    let leaf = own_leaf(config, plane, facts);
    let mut after = Vec::from([SERVER, PEER].map(|stem| authority.issue(stem, leaf.clone(), out)));
    let user = account::create(out);
    for certificate in &after {
        account::give_certificate(certificate, &user, facts, out);
    }
    after.push(ResourceId::new(Kind::Hosts, "/etc/hosts"));
    let text = include_str!("../../../../units/etcd.service");
    let mut inputs = vec![
        // It reads this only when it starts.
        out.add(Entry::file(TRUSTED, &*authority.certificate)),
        out.add(unit_file::shipped(UNIT, text)),
        account::access_for_root(out),
    ];
    inputs.extend(binary.asset);

    let member_state = (facts.member_state.as_ref()).filter(|it| it.member == plane.member());
    if let Some(member_state) = member_state {
        let (nodeboot, installed) = agent::binary(facts, out);
        after.extend(installed);
        let (launch, cloud) = (member_state.launch(), cloud::flag(facts));
        let check = command(nodeboot.as_str(), &["etcd", "may-start", &launch, &cloud]);
        let take_over = account::take_over(&config.etcd.data_dir, &own);
        let start = Command {
            program: binary.path,
            arguments: flags(&config.etcd),
        };
        let service = UnitFile::section("Service")
            .set("EnvironmentFile", CONFIG)
            .set("ExecStartPre", "")
            .prefixed_command("ExecStartPre", "!", &check)
            // Second, so that it touches no bare mount point.
            .prefixed_command("ExecStartPre", "+", &take_over)
            .command("ExecStart", &start)
            // Restarts it on a new address, or it would wait minutes on connections from the old one.
            .set_list("X-Addresses", kubelet::node_addresses(config, facts));
        inputs.push(out.add(service.dropin(UNIT)));
        let defaults = defaults(&config.etcd, &own, &names, member_state);
        let variables = variables::of(&settings::for_version(defaults, own, version));
        let file = Entry::file(CONFIG, unit_file::environment(&variables));
        inputs.push(out.add(file.with_mode(Mode::PRIVATE)));
    }
    let runs = Some(member_state.is_some());
    let mut unit = Unit::started(UnitName::known(UNIT), inputs);
    (unit.enabled, unit.running) = (runs, runs);
    out.add_after(unit, after);
    Some(Access {
        servers: vec![format!("https://127.0.0.1:{CLIENT_PORT}")],
        inputs: vec![ca, client],
    })
}

/// The two certificates that nodeboot 0.1.0 issued to etcd and did not record, for `reset` to find.
pub fn former_certificates(loaded: &Loaded, facts: &Facts) -> Option<Resources> {
    let (config, mut out) = (&loaded.config, Builder::default());
    let plane = config
        .control_plane
        .as_ref()
        .filter(|_| config.runs_etcd())?;
    let authority = Authority::load(plane, &loaded.secrets, authorities::ETCD, &mut out)?;
    for name in ["server", "peer"] {
        let stem = format!("/etc/kubernetes/pki/etcd/{name}");
        authority.issue(&stem, own_leaf(config, plane, facts), &mut out);
    }
    out.finish().ok()
}

fn render_external(external: &External, secrets: &Secrets, out: &mut Builder) -> Option<Access> {
    let place = |key| at!["etcd", "external", key];
    if let Err(cause) = formats::certificates([&external.ca], secrets) {
        out.findings.refuse_new(place("ca"), format!("{cause:#}"));
    }
    let certificate = secrets.get(&external.certificate)?;
    let key = secrets.get(&external.key)?;
    if let Err(cause) = crate::pki::check_pair(certificate, key) {
        (out.findings).refuse_new(place("certificate"), format!("{cause:#}"));
    }
    let (certificate, key) = (normalized(certificate), normalized(key));
    let inputs = vec![
        out.add(Entry::file(CA, normalized(secrets.get(&external.ca)?))),
        out.add(Entry::secret(format!("{CLIENT}.crt"), certificate)),
        out.add(Entry::secret(format!("{CLIENT}.key"), key)),
    ];
    Some(Access {
        servers: external.endpoints.iter().map(HttpUrl::trimmed).collect(),
        inputs,
    })
}

/// etcd checks a peer's source address against its certificate, and the source may be the
/// machine's primary address even where the node has another.
fn own_leaf(config: &NodeConfig, plane: &ControlPlane, facts: &Facts) -> LeafSpec {
    let (names, member) = (Names::of(config), plane.member());
    let mut addresses = kubelet::node_addresses(config, facts);
    addresses.extend(&facts.addresses);
    addresses.extend([IpAddr::V4(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()]);
    let lifetime = plane.certificate_lifetime.0;
    LeafSpec {
        dns_names: vec![names.etcd(member), names.any_etcd(), "localhost".into()],
        addresses,
        ..LeafSpec::new(format!("etcd-{member}"), Usage::ServerAndClient, lifetime)
    }
}

/// The settings that an audit looks for on the command line.
fn flags(config: &Etcd) -> Vec<String> {
    let mut flags = CommandLine::default();
    flags.set("data-dir", &config.data_dir);
    for (side, stem) in [("", SERVER), ("peer-", PEER)] {
        flags
            .set(&format!("{side}cert-file"), format!("{stem}.crt"))
            .set(&format!("{side}key-file"), format!("{stem}.key"))
            .set(&format!("{side}trusted-ca-file"), TRUSTED)
            .set(&format!("{side}client-cert-auth"), true);
    }
    flags.words()
}

/// It holds no address, so that a peer's new one needs no restart. Go takes 0.0.0.0 for both families.
fn defaults(config: &Etcd, own: &Fragment, names: &Names, member_state: &MemberState) -> Fragment {
    let members = member_state.joined.iter().chain([&member_state.member]);
    let members =
        Vec::from_iter(members.map(|member| format!("{member}={}", names.peer_url(member))));
    let mut settings = json!({
        "name": member_state.member,
        "listen-client-urls": format!("https://0.0.0.0:{CLIENT_PORT}"),
        "listen-peer-urls": format!("https://0.0.0.0:{PEER_PORT}"),
        "advertise-client-urls": format!("https://{}:{CLIENT_PORT}", names.etcd(&member_state.member)),
        "initial-advertise-peer-urls": names.peer_url(&member_state.member),
        "initial-cluster": members.join(","),
        "initial-cluster-state": if member_state.joined.is_empty() { "new" } else { "existing" },
        "initial-cluster-token": member_state.cluster_id.id,
        "quota-backend-bytes": config.quota_bytes(),
        "snapshot-count": 10_000,
        // Keeps the API server's idle watches current, as kubeadm does. In nanoseconds.
        "experimental-watch-progress-notify-interval": 5_000_000_000_u64,
        // A member whose data differs from its peers' does not start, and so serves none of it.
        "experimental-initial-corrupt-check": true,
    });
    // etcd does not start with both.
    if own.get("tls-min-version").is_none_or(|it| it != "TLS1.3") {
        settings["cipher-suites"] = json!(STRONG_CIPHER_SUITES);
    }
    settings.as_object().cloned().unwrap_or_default()
}
