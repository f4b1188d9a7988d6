//! The daemon's metrics, in Prometheus's text format.

use std::fmt::{Display, Write};
use std::sync::atomic::Ordering;
use std::time::{SystemTime, UNIX_EPOCH};

use super::etcd_events;
use super::rendered::Rendered;
use super::status::NodeStatus;
use crate::cluster::Services;
use crate::cluster::etcd::EtcdMember;
use crate::cluster::etcd::health::Problem;
use crate::host::Root;
use crate::pki::Validity;
use crate::pki::key_files::Keys;

#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// `samples` are pairs of the label's value and a number.
    fn family<V: Display>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        samples: impl IntoIterator<Item = (V, u64)>,
    ) {
        let is_counter = name.ends_with("_total");
        let kind = if is_counter { "counter" } else { "gauge" };
        _ = writeln!(self.0, "# HELP nodeboot_{name} {help}");
        _ = writeln!(self.0, "# TYPE nodeboot_{name} {kind}");
        for (value, number) in samples {
            let value = value.to_string().replace('\\', "\\\\");
            let value = value.replace('"', "\\\"").replace('\n', "\\n");
            _ = match label {
                "" => writeln!(self.0, "nodeboot_{name} {number}"),
                _ => writeln!(self.0, "nodeboot_{name}{{{label}=\"{value}\"}} {number}"),
            };
        }
    }

    fn gauge(&mut self, name: &str, help: &str, number: impl Into<u64>) {
        self.family(name, help, "", [("", number.into())]);
    }
}

pub fn text(
    root: &Root,
    status: &NodeStatus,
    rendered: Option<Rendered>,
    services: Option<&Services>,
) -> String {
    let mut out = Exposition::default();
    let version = [(env!("CARGO_PKG_VERSION"), 1)];
    out.family("build_info", "The running version.", "version", version);
    let phase = [(format!("{:?}", status.phase().0), 1)];
    out.family("phase", "The node's phase.", "phase", phase);
    let generation = status.generation.unwrap_or_default();
    out.gauge("generation", "The current generation.", generation);
    let help =
        "Whether the node's services are healthy, and on the control plane etcd and its snapshots.";
    let is_healthy = status.is_healthy() && status.etcd_errors.is_empty();
    out.gauge("healthy", help, is_healthy);
    let help = "Whether the published config is unreachable or refused.";
    out.gauge("config_error", help, status.config_error.is_some());
    let help = "Whether the published config failed on this node.";
    out.gauge("config_failed", help, status.failure.is_some());
    let help = "Whether a change or a reboot is waiting or under way.";
    out.gauge(
        "change_waiting",
        help,
        status.pending.is_some() || status.change.state.is_in_flight(),
    );
    let help = "Where the node stands with a config change.";
    out.family("change_state", help, "state", [(status.change.state, 1)]);
    let help = "When the node entered that state.";
    out.gauge(
        "change_transition_timestamp_seconds",
        help,
        status.change.since,
    );
    let help = "Resources that differ from the config.";
    out.gauge("drifted_resources", help, status.drift.len() as u64);
    let help = "What the daemon has done or found.";
    let counts = status
        .counts
        .iter()
        .map(|(reason, count)| (format!("{reason:?}"), *count));
    out.family("events_total", help, "reason", counts);

    let paths = rendered.iter().flat_map(|it| &it.watched.certificates);
    let periods = Vec::from_iter(
        paths.filter_map(|path| Some((path, Validity::of(&root.text(path).ok()?)?))),
    );
    let seconds = |time: SystemTime| {
        time.duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs()
    };
    let help = "When a certificate became valid.";
    let starts = periods.iter().map(|(path, it)| (path, seconds(it.start)));
    out.family("certificate_start_timestamp_seconds", help, "path", starts);
    let help = "When a certificate expires.";
    let ends = periods.iter().map(|(path, it)| (path, seconds(it.end)));
    out.family("certificate_expiry_timestamp_seconds", help, "path", ends);
    if let Some(services) = services {
        if let Some(authorities) = services.loaded.keys().as_ref().map(Keys::validities) {
            let help = "When a CA that signs became valid.";
            let starts = authorities
                .iter()
                .map(|(name, it)| (name.argument(), seconds(it.start)));
            out.family("ca_start_timestamp_seconds", help, "ca", starts);
            let help = "When a CA that signs expires.";
            let ends = authorities
                .iter()
                .map(|(name, it)| (name.argument(), seconds(it.end)));
            out.family("ca_expiry_timestamp_seconds", help, "ca", ends);
        }
        let help = "Control-plane nodes whose discovery records are current.";
        out.gauge("live_members", help, services.discovery.live().len() as u64);
        if services.discovery.member.is_some() {
            let help = "Config changes whose rollout is halted, if this node coordinates.";
            out.gauge(
                "rollout_halts",
                help,
                services.halts.load(Ordering::Relaxed),
            );
        }
        if let Some(etcd_member) = &services.etcd_member {
            etcd_metrics(etcd_member, &mut out);
        }
        if let Some(join_verifier) = &services.join_verifier {
            let tally = join_verifier.tally();
            let help = "Workers' requests to join by identity.";
            let outcomes = [("granted", tally.granted), ("refused", tally.refused)];
            out.family("enrolments_total", help, "outcome", outcomes);
        }
    }
    out.0
}

fn etcd_metrics(etcd_member: &EtcdMember, out: &mut Exposition) {
    let health = etcd_member.health.borrow().clone();
    let help = "Whether this member reaches a quorum.";
    out.gauge("etcd_quorum", help, health.quorum);
    let help = "The size at which etcd refuses writes.";
    out.gauge("etcd_quota_bytes", help, etcd_member.config.quota_bytes());
    if let Some(bytes) = health.database_bytes {
        let help = "The size of this member's database.";
        out.gauge("etcd_database_bytes", help, bytes);
    }
    let help = "The time between scheduled snapshots.";
    let interval = etcd_member.config.snapshots.interval.0.as_secs();
    out.gauge("etcd_snapshot_interval_seconds", help, interval);
    if let Some(last) = health.last_snapshot {
        let help = "The age of the store's newest snapshot.";
        let age = last.taken.elapsed().unwrap_or_default().as_secs();
        out.gauge("etcd_snapshot_age_seconds", help, age);
    }
    let help = "Whether etcd or its store has this problem.";
    let problems = Problem::ALL.map(|problem| {
        let reason = format!("{:?}", etcd_events::reason(problem));
        (reason, health.problems.contains_key(&problem).into())
    });
    out.family("etcd_problem", help, "reason", problems);
}
