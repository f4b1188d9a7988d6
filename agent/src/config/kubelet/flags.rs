//! kubelet's flags, from its `--help`, and the fields that they stand for.

use serde_json::Value;

use super::values::{self, Parser};
use crate::config::node::Taint;
use crate::config::shape::{Field, Shape, field, items};
use crate::types::quoted;

/// The newest release whose flags are listed.
pub const DESCRIBED: (u64, u64) = (1, 34);

/// How a flag spells a field's value.
#[derive(Clone, Copy, PartialEq)]
pub enum Syntax {
    Plain,
    /// Also `1`, `t`, `0` and `f`.
    Bool,
    /// `a,b`.
    List,
    /// `a=1,b=2`, with this character in place of `=`.
    Map(char),
    Taints,
}

use Syntax::{Bool, List, Map, Plain, Taints};

/// Each flag that stands for a field, with that field's path.
#[rustfmt::skip]
pub const OF_FIELDS: &[(&str, &str, Syntax)] = &[
    ("address", "address", Plain),
    ("allowed-unsafe-sysctls", "allowedUnsafeSysctls", List),
    ("anonymous-auth", "authentication.anonymous.enabled", Bool),
    ("authentication-token-webhook", "authentication.webhook.enabled", Bool),
    ("authentication-token-webhook-cache-ttl", "authentication.webhook.cacheTTL", Plain),
    ("authorization-mode", "authorization.mode", Plain),
    ("authorization-webhook-cache-authorized-ttl", "authorization.webhook.cacheAuthorizedTTL", Plain),
    ("authorization-webhook-cache-unauthorized-ttl", "authorization.webhook.cacheUnauthorizedTTL", Plain),
    ("cgroup-driver", "cgroupDriver", Plain),
    ("cgroup-root", "cgroupRoot", Plain),
    ("cgroups-per-qos", "cgroupsPerQOS", Bool),
    ("client-ca-file", "authentication.x509.clientCAFile", Plain),
    ("cluster-dns", "clusterDNS", List),
    ("cluster-domain", "clusterDomain", Plain),
    ("container-log-max-files", "containerLogMaxFiles", Plain),
    ("container-log-max-size", "containerLogMaxSize", Plain),
    ("container-runtime-endpoint", "containerRuntimeEndpoint", Plain),
    ("contention-profiling", "enableContentionProfiling", Bool),
    ("cpu-cfs-quota", "cpuCFSQuota", Bool),
    ("cpu-cfs-quota-period", "cpuCFSQuotaPeriod", Plain),
    ("cpu-manager-policy", "cpuManagerPolicy", Plain),
    ("cpu-manager-policy-options", "cpuManagerPolicyOptions", Map('=')),
    ("cpu-manager-reconcile-period", "cpuManagerReconcilePeriod", Plain),
    ("enable-controller-attach-detach", "enableControllerAttachDetach", Bool),
    ("enable-debugging-handlers", "enableDebuggingHandlers", Bool),
    ("enable-server", "enableServer", Bool),
    ("enforce-node-allocatable", "enforceNodeAllocatable", List),
    ("event-burst", "eventBurst", Plain),
    ("event-qps", "eventRecordQPS", Plain),
    ("eviction-hard", "evictionHard", Map('<')),
    ("eviction-max-pod-grace-period", "evictionMaxPodGracePeriod", Plain),
    ("eviction-minimum-reclaim", "evictionMinimumReclaim", Map('=')),
    ("eviction-pressure-transition-period", "evictionPressureTransitionPeriod", Plain),
    ("eviction-soft", "evictionSoft", Map('<')),
    ("eviction-soft-grace-period", "evictionSoftGracePeriod", Map('=')),
    ("fail-cgroupv1", "failCgroupV1", Bool),
    ("fail-swap-on", "failSwapOn", Bool),
    ("feature-gates", "featureGates", Map('=')),
    ("file-check-frequency", "fileCheckFrequency", Plain),
    ("hairpin-mode", "hairpinMode", Plain),
    ("healthz-bind-address", "healthzBindAddress", Plain),
    ("healthz-port", "healthzPort", Plain),
    ("http-check-frequency", "httpCheckFrequency", Plain),
    ("image-gc-high-threshold", "imageGCHighThresholdPercent", Plain),
    ("image-gc-low-threshold", "imageGCLowThresholdPercent", Plain),
    ("image-service-endpoint", "imageServiceEndpoint", Plain),
    ("kernel-memcg-notification", "kernelMemcgNotification", Bool),
    ("kube-api-burst", "kubeAPIBurst", Plain),
    ("kube-api-content-type", "contentType", Plain),
    ("kube-api-qps", "kubeAPIQPS", Plain),
    ("kube-reserved", "kubeReserved", Map('=')),
    ("kube-reserved-cgroup", "kubeReservedCgroup", Plain),
    ("kubelet-cgroups", "kubeletCgroups", Plain),
    ("local-storage-capacity-isolation", "localStorageCapacityIsolation", Bool),
    ("logging-format", "logging.format", Plain),
    ("make-iptables-util-chains", "makeIPTablesUtilChains", Bool),
    ("manifest-url", "staticPodURL", Plain),
    ("max-open-files", "maxOpenFiles", Plain),
    ("max-pods", "maxPods", Plain),
    ("memory-manager-policy", "memoryManagerPolicy", Plain),
    ("minimum-image-ttl-duration", "imageMinimumGCAge", Plain),
    ("node-status-max-images", "nodeStatusMaxImages", Plain),
    ("node-status-update-frequency", "nodeStatusUpdateFrequency", Plain),
    ("oom-score-adj", "oomScoreAdj", Plain),
    ("pod-cidr", "podCIDR", Plain),
    ("pod-manifest-path", "staticPodPath", Plain),
    ("pod-max-pids", "podPidsLimit", Plain),
    ("pods-per-core", "podsPerCore", Plain),
    ("port", "port", Plain),
    ("protect-kernel-defaults", "protectKernelDefaults", Bool),
    ("provider-id", "providerID", Plain),
    ("qos-reserved", "qosReserved", Map('=')),
    ("read-only-port", "readOnlyPort", Plain),
    ("register-node", "registerNode", Bool),
    ("register-with-taints", "registerWithTaints", Taints),
    ("registry-burst", "registryBurst", Plain),
    ("registry-qps", "registryPullQPS", Plain),
    ("reserved-cpus", "reservedSystemCPUs", Plain),
    ("resolv-conf", "resolvConf", Plain),
    ("rotate-certificates", "rotateCertificates", Bool),
    ("rotate-server-certificates", "serverTLSBootstrap", Bool),
    ("runonce", "runOnce", Bool),
    ("runtime-request-timeout", "runtimeRequestTimeout", Plain),
    ("seccomp-default", "seccompDefault", Bool),
    ("serialize-image-pulls", "serializeImagePulls", Bool),
    ("streaming-connection-idle-timeout", "streamingConnectionIdleTimeout", Plain),
    ("sync-frequency", "syncFrequency", Plain),
    ("system-cgroups", "systemCgroups", Plain),
    ("system-reserved", "systemReserved", Map('=')),
    ("system-reserved-cgroup", "systemReservedCgroup", Plain),
    ("tls-cert-file", "tlsCertFile", Plain),
    ("tls-cipher-suites", "tlsCipherSuites", List),
    ("tls-min-version", "tlsMinVersion", Plain),
    ("tls-private-key-file", "tlsPrivateKeyFile", Plain),
    ("topology-manager-policy", "topologyManagerPolicy", Plain),
    ("topology-manager-policy-options", "topologyManagerPolicyOptions", Map('=')),
    ("topology-manager-scope", "topologyManagerScope", Plain),
    ("v", "logging.verbosity", Plain),
    ("volume-plugin-dir", "volumePluginDir", Plain),
    ("volume-stats-agg-period", "volumeStatsAggPeriod", Plain),
];

/// Whether the flag replaces a whole map of the config file.
pub fn holds_map(flag: &str) -> bool {
    let mut rows = OF_FIELDS.iter().filter(|it| it.0 != "feature-gates");
    rows.any(|it| it.0 == flag && matches!(it.2, Map(_)))
}

/// Whether kubelet, given `flag`, makes no use of this field's `value`. It merges feature gates, and
/// takes the default of `nodeStatusReportFrequency` from the file's `nodeStatusUpdateFrequency`.
pub fn is_replaced_by_flag(field: &str, value: &Value, flag: &str) -> bool {
    let row = OF_FIELDS.iter().find(|it| (it.0, it.1) == (flag, field));
    row.is_some_and(|(.., syntax)| match syntax {
        Map(_) => holds_map(flag),
        Plain => field != "nodeStatusUpdateFrequency" || *value == "0s",
        Bool | List | Taints => true,
    })
}

/// Flags that old configs often carry, and the release without them.
pub const REMOVED: [(&str, (u64, u64)); 5] = [
    ("network-plugin", (1, 24)),
    ("container-runtime", (1, 27)),
    ("keep-terminated-pod-volumes", (1, 31)),
    ("cloud-config", (1, 34)),
    ("pod-infra-container-image", (1, 35)),
];

/// The flags that no field stands for, and whose value a function checks and converts.
pub const PARSED: &[(&str, Parser)] = &[
    ("exit-on-lock-contention", switch),
    ("experimental-allocatable-ignore-eviction", switch),
    ("housekeeping-interval", values::duration),
    ("log-flush-frequency", values::duration),
    ("log-json-info-buffer-size", values::bytes),
    ("log-json-split-stream", switch),
    ("log-text-info-buffer-size", values::bytes),
    ("log-text-split-stream", switch),
    ("minimum-container-ttl-duration", values::duration),
];

const OTHERS: &[Field] = &[
    field("bootstrap-kubeconfig", Shape::Text),
    field("cert-dir", Shape::Text),
    field("cloud-provider", Shape::OneOf(&["external", ""])),
    field("config", Shape::Text),
    field("config-dir", Shape::Text),
    field("experimental-mounter-path", Shape::Text),
    field("hostname-override", Shape::Text),
    field("image-credential-provider-bin-dir", Shape::Text),
    field("image-credential-provider-config", Shape::Text),
    field("kubeconfig", Shape::Text),
    field("lock-file", Shape::Text),
    field("manifest-url-header", Shape::Text),
    field("maximum-dead-containers", Shape::Integer),
    field("maximum-dead-containers-per-container", Shape::Integer),
    field("node-ip", Shape::Text),
    field("node-labels", Shape::Text),
    field("register-schedulable", Shape::Any).removed_in(1, 34),
    field("reserved-memory", Shape::Text),
    field("root-dir", Shape::Text),
    field("runtime-cgroups", Shape::Text),
    field("vmodule", Shape::Text),
];

const OF_CADVISOR: &str = "application-metrics-count-limit boot-id-file container-hints containerd \
    containerd-namespace enable-load-reader event-storage-age-limit event-storage-event-limit \
    global-housekeeping-interval log-cadvisor-usage machine-id-file storage-driver-buffer-duration \
    storage-driver-db storage-driver-host storage-driver-password storage-driver-secure \
    storage-driver-table storage-driver-user";

/// Every flag but those in [`PARSED`]. Those that stand for a field are checked as that field.
pub fn all() -> Vec<Field> {
    let names = (OF_FIELDS.iter().map(|it| it.0)).chain(REMOVED.map(|it| it.0));
    let of_cadvisor = OF_CADVISOR.split_whitespace();
    (names.map(|name| field(name, Shape::Any)))
        .chain(of_cadvisor.map(|name| field(name, Shape::Any).removed_in(1, 37)))
        .chain(OTHERS.iter().copied())
        .collect()
}

fn switch(text: &str) -> Result<Value, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "1" | "yes" | "on" => Ok(true.into()),
        "false" | "f" | "0" | "no" | "off" => Ok(false.into()),
        _ => Err(format!("{} is not `true` or `false`", quoted(text))),
    }
}

impl Syntax {
    /// The field's value, from each time that the flag is given.
    pub fn read(self, values: &[&str]) -> Result<Value, String> {
        let last = values.last().copied().unwrap_or_default();
        let pair = |item: &str, separator| {
            // `a=1` for `a<1` has one meaning.
            let (key, value) = (item.split_once([separator, '='])).ok_or_else(|| {
                format!("{} is not of the form `NAME{separator}VALUE`", quoted(item))
            })?;
            Ok::<_, String>((key.trim().to_owned(), Value::from(value.trim())))
        };
        match self {
            Plain => Ok(last.into()),
            Bool => switch(last),
            List => Ok(items(values).collect()),
            Map(separator) => items(values).map(|item| pair(item, separator)).collect(),
            Taints => items(values)
                .map(|item| item.parse::<Taint>().map(|it| it.to_json()))
                .collect(),
        }
    }
}

/// A field's value, as a flag spells it.
pub fn write(value: &Value) -> String {
    let pair = |(key, value): (&String, &Value)| format!("{key}={}", write(value));
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(write)).join(","),
        Value::Object(map) => Vec::from_iter(map.iter().map(pair)).join(","),
        other => other.to_string(),
    }
}
