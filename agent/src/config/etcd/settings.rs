//! `etcd.config`, by the names and types that the chosen etcd reads.

use serde_json::Value;
use url::{Host, Url};

use crate::config::shape::Shape::{self, Any, Bool, Checked, Integer, List, Object, OneOf, Text};
use crate::config::shape::{Consumer, Field, OnUnknown, Series, field};
use crate::config::{Findings, at};
use crate::types::{CIPHER_SUITES, Fragment, Version, expect, go_duration};

const DESCRIBED: Series = (3, 7);
const EXPERIMENTAL: &str = "experimental-";
const GATES: &str = "feature-gates";
const RETENTION: &str = "auto-compaction-retention";
const TLS_VERSION: Shape = OneOf(&["", "TLS1.2", "TLS1.3"]);

/// Names are set apart by spaces.
#[rustfmt::skip]
const SETTINGS: &[(Shape, &str)] = &[
    (Bool, "enable-grpc-gateway enable-log-rotation enable-pprof initial-election-tick-advance
        pre-vote strict-reconfig-check unsafe-no-fsync"),
    (Integer, "auth-token-ttl backend-batch-limit bcrypt-cost election-timeout heartbeat-interval
        max-concurrent-streams max-request-bytes max-snapshots max-txn-ops max-wals
        self-signed-cert-validity snapshot-count backend-batch-interval grpc-keepalive-interval
        grpc-keepalive-min-time grpc-keepalive-timeout"),
    (Text, "advertise-client-urls auth-token backend-bbolt-freelist-type
        cors discovery-srv-name host-whitelist log-rotation-config-json v2-deprecation"),
    (Checked(listen_urls), "listen-client-http-urls listen-metrics-urls"),
    (Checked(retention), RETENTION),
    (List(&OneOf(CIPHER_SUITES)), "cipher-suites"),
    (List(&Text), "log-outputs"),
    (OneOf(&["periodic", "revision"]), "auto-compaction-mode"),
    (OneOf(&["debug", "info", "warn", "error", "dpanic", "panic", "fatal"]), "log-level"),
    (OneOf(&["zap"]), "logger"),
    (OneOf(&["basic", "extensive"]), "metrics"),
    (TLS_VERSION, "tls-max-version tls-min-version"),
    (Object(&[field("reuse-port", Bool), field("reuse-address", Bool)]), "socket-options"),
];

const VERSIONED: &[Field] = &[
    field("enable-v2", Bool).removed_in(3, 6),
    field("experimental-enable-v2v3", Text).removed_in(3, 6),
    field("discovery-proxy", Text).removed_in(3, 7),
    field("experimental-snapshot-catch-up-entries", Integer).removed_in(3, 7),
    field("snapshot-catchup-entries", Integer).since(3, 6),
    field("max-learners", Integer).since(3, 6),
    field("log-format", OneOf(&["json", "console"])).since(3, 6),
    field("warning-unary-request-duration", Integer).since(3, 6),
    field(GATES, Text).since(3, 6),
];

/// etcd 3.5 has these only with their prefix, and 3.7 only without it. 3.6 refuses to have both.
#[rustfmt::skip]
const RENAMED: &[(Shape, &str)] = &[
    (Bool, "experimental-enable-distributed-tracing experimental-memory-mlock"),
    (Integer, "experimental-bootstrap-defrag-threshold-megabytes experimental-compaction-batch-limit
        experimental-distributed-tracing-sampling-rate experimental-compact-hash-check-time
        experimental-compaction-sleep-interval experimental-corrupt-check-time
        experimental-downgrade-check-time experimental-warning-apply-duration
        experimental-watch-progress-notify-interval"),
    (Text, "experimental-distributed-tracing-address experimental-distributed-tracing-instance-id
        experimental-distributed-tracing-service-name"),
];

/// The settings that became feature gates in etcd 3.6.
#[rustfmt::skip]
const GATED: [(&str, &str); 6] = [
    ("experimental-initial-corrupt-check", "InitialCorruptCheck"),
    ("experimental-compact-hash-check-enabled", "CompactHashCheck"),
    ("experimental-stop-grpc-service-on-defrag", "StopGRPCServiceOnDefrag"),
    ("experimental-txn-mode-write-with-shared-buffer", "TxnModeWriteWithSharedBuffer"),
    ("experimental-enable-lease-checkpoint", "LeaseCheckpoint"),
    ("experimental-enable-lease-checkpoint-persist", "LeaseCheckpointPersist"),
];

/// etcd's file has these in nanoseconds, and its flags with a unit.
const DURATIONS: &str = "backend-batch-interval grpc-keepalive-interval grpc-keepalive-min-time
    grpc-keepalive-timeout compact-hash-check-time compaction-sleep-interval corrupt-check-time
    downgrade-check-time warning-apply-duration warning-unary-request-duration
    watch-progress-notify-interval";

/// Flags that decide how etcd authenticates, and one that would cancel all others. Its config file
/// has no such keys, so a config that a node saved may hold them to no effect.
const FLAGS_ONLY: &str = "auto-tls cert-file client-cert-auth client-cert-file client-key-file
    config-file key-file peer-auto-tls peer-cert-file peer-client-cert-auth peer-client-cert-file
    peer-client-key-file peer-key-file peer-trusted-ca-file trusted-ca-file";

pub(super) fn is_duration(name: &str) -> bool {
    DURATIONS.split_whitespace().any(|it| it == plain(name))
}

fn rows(table: &'static [(Shape, &'static str)]) -> impl Iterator<Item = (&'static str, Shape)> {
    (table.iter()).flat_map(|&(shape, names)| names.split_whitespace().map(move |it| (it, shape)))
}

fn plain(name: &str) -> &str {
    name.strip_prefix(EXPERIMENTAL).unwrap_or(name)
}

fn retention(text: &str) -> Result<(), String> {
    let is_count = text.is_empty() || text.parse::<u64>().is_ok();
    let what = "a whole number of hours or revisions, or a duration such as `30m`";
    expect(is_count || go_duration::seconds(text).is_some(), text, what)
}

fn listen_urls(text: &str) -> Result<(), String> {
    text.split_terminator(',').try_for_each(|given| {
        let url = Url::parse(given.trim()).ok();
        let holds = url.is_some_and(|url| match url.scheme() {
            "unix" | "unixs" => true,
            "http" | "https" => {
                !matches!(url.host(), Some(Host::Domain(name)) if name != "localhost")
                    && url.port().is_some_and(|it| ![2379, 2380].contains(&it))
                    && url.path() == "/"
                    && !given.ends_with('/')
            }
            _ => false,
        });
        let what =
            "an address and a port other than 2379 and 2380, such as `http://127.0.0.1:2381`";
        expect(holds, given, what)
    })
}

/// The operator's settings in the types that etcd reads.
pub fn conform(given: &Fragment, version: Option<&Version>, findings: &mut Findings) -> Fragment {
    let renamed = rows(RENAMED).flat_map(|(name, shape)| [(name, shape), (plain(name), shape)]);
    let gated = GATED.map(|(name, _)| (name, Bool));
    let reserved = super::RESERVED.map(|name| (name, Any));
    let all = rows(SETTINGS).chain(renamed).chain(gated).chain(reserved);
    let mut fields = Vec::from_iter(all.map(|(name, shape)| field(name, shape)));
    fields.extend(VERSIONED);

    let mut given = given.clone();
    for name in FLAGS_ONLY.split_whitespace() {
        if given.remove(name).is_some() {
            let message = "is no key of etcd's config file, and nodeboot sets up etcd's TLS itself";
            findings.refuse_new(at!["etcd", "config", name], message);
        }
    }
    for (name, value) in &mut given {
        if let Some(text) = value.as_str().map(go_duration::respelled)
            && let Some(seconds) = go_duration::seconds(&text)
        {
            if name == RETENTION {
                *value = text.into();
            } else if is_duration(name) {
                *value = ((seconds * 1e9).round() as i64).into();
            } else if ["election-timeout", "heartbeat-interval"].contains(&name.as_str()) {
                *value = ((seconds * 1e3).round() as i64).into();
            }
        }
    }
    let consumer = Consumer {
        name: "etcd",
        version,
        described: DESCRIBED,
        on_unknown: OnUnknown::Ignores,
    };
    let place = at!["etcd", "config"];
    let settings = consumer.conform(&given, &fields, &place, findings);
    check_rules(&settings, findings);
    settings
}

fn check_rules(settings: &Fragment, findings: &mut Findings) {
    let get = |name: &str| settings.get(name).filter(|value| !value.is_null());
    let mut refuse = |name: &str, message: String| {
        findings.refuse_new(at!["etcd", "config", name], message);
    };
    let timings = [("election-timeout", 1000), ("heartbeat-interval", 100)];
    let [election, heartbeat] =
        timings.map(|(name, default)| get(name).and_then(Value::as_i64).unwrap_or(default));
    if let Some((name, _)) = timings.iter().find(|(name, _)| get(name).is_some())
        && !(heartbeat > 0 && heartbeat <= election / 5 && election <= 50_000)
    {
        let message = format!(
            "etcd needs `election-timeout` ({election} ms) to be at most 50000, and at least five \
             times `heartbeat-interval` ({heartbeat} ms)"
        );
        refuse(name, message);
    }
    let has_suites = get("cipher-suites").and_then(Value::as_array);
    if get("tls-min-version").is_some_and(|it| it == "TLS1.3") {
        if has_suites.is_some_and(|suites| !suites.is_empty()) {
            let message = "etcd takes none with `tls-min-version: TLS1.3`";
            refuse("cipher-suites", message.into());
        }
        if get("tls-max-version").is_some_and(|it| it == "TLS1.2") {
            refuse("tls-max-version", "is below `tls-min-version`".into());
        }
    }
    for (name, _) in rows(RENAMED) {
        if get(name).is_some() && get(plain(name)).is_some() {
            refuse(name, format!("`{}` is the same setting", plain(name)));
        }
    }
}

/// Lays `own` over `defaults`, and gives each setting the name that it has in that version.
/// `defaults` has the names of etcd 3.5.
pub fn for_version(defaults: Fragment, own: Fragment, version: Option<&Version>) -> Fragment {
    let is_old = version.map(|version| version.series() < (3, 6));
    let mut settings = defaults;
    settings.extend(own.into_iter().filter(|(_, value)| !value.is_null()));
    for (old, _) in rows(RENAMED) {
        let (by_old, by_new) = (settings.remove(old), settings.remove(plain(old)));
        let name = match is_old.unwrap_or(by_new.is_none()) {
            true => old,
            false => plain(old),
        };
        settings.extend(by_new.or(by_old).map(|value| (name.into(), value)));
    }
    if is_old.unwrap_or(!settings.contains_key(GATES)) {
        return settings;
    }
    let given = settings.get(GATES).and_then(Value::as_str);
    let given = given.unwrap_or_default().to_owned();
    let mut gates = Vec::from_iter(given.split_terminator(',').map(|it| it.trim().to_owned()));
    for (name, gate) in GATED {
        let is_given = gates.iter().any(|it| it.split('=').next() == Some(gate));
        let value = settings.remove(name).filter(|_| !is_given);
        gates.extend(value.map(|value| format!("{gate}={value}")));
    }
    settings.insert(GATES.into(), gates.join(",").into());
    settings
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn rendered(own: Value, minor: Option<u64>) -> Value {
        let version = minor.map(|minor| Version::new(3, minor, 0));
        let defaults = json!({
            "experimental-watch-progress-notify-interval": 5,
            "experimental-initial-corrupt-check": true,
        });
        let mut findings = Findings::default();
        let own = conform(own.as_object().unwrap(), version.as_ref(), &mut findings);
        assert!(findings.take_warnings().is_empty() && findings.is_empty());
        for_version(defaults.as_object().unwrap().clone(), own, version.as_ref()).into()
    }

    #[test]
    fn a_setting_gets_the_name_that_its_version_reads() {
        let own = json!({"watch-progress-notify-interval": "2s"});
        assert_eq!(
            rendered(own.clone(), Some(5)),
            json!({
                "experimental-watch-progress-notify-interval": 2_000_000_000,
                "experimental-initial-corrupt-check": true,
            })
        );
        assert_eq!(
            rendered(own, Some(6)),
            json!({
                "watch-progress-notify-interval": 2_000_000_000,
                "feature-gates": "InitialCorruptCheck=true",
            })
        );
        let own = json!({"experimental-compact-hash-check-enabled": true});
        assert_eq!(
            rendered(own, Some(7)),
            json!({
                "watch-progress-notify-interval": 5,
                "feature-gates": "InitialCorruptCheck=true,CompactHashCheck=true",
            })
        );
    }

    #[test]
    fn the_operators_gate_wins_and_is_not_given_in_both_ways() {
        for minor in [Some(6), None] {
            let found = rendered(json!({"feature-gates": "InitialCorruptCheck=false"}), minor);
            assert_eq!(found["feature-gates"], "InitialCorruptCheck=false");
            assert!(found.get("experimental-initial-corrupt-check").is_none());
        }
    }
}
