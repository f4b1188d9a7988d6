//! The rules between kubelet's fields. It checks them when it starts, and exits.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::config::Findings;
use crate::config::kubelet::{Choices, amount, lookup, seconds};
use crate::config::shape::Series;
use crate::facts::Facts;

/// The newest release whose gates' defaults are known.
const GATES_KNOWN: Series = (1, 34);
const RESTART_PERIOD: &str = "crashLoopBackOff.maxContainerRestartPeriod";

/// Each field that needs a feature gate, that gate, and whether the gate is off by default.
const GATED: [(&str, &str, bool); 9] = [
    ("cpuCFSQuotaPeriod", "CustomCPUCFSQuotaPeriod", true),
    (RESTART_PERIOD, "KubeletCrashLoopBackOffMax", true),
    ("enableSystemLogQuery", "NodeLogQuery", true),
    (
        "imagePullCredentialsVerificationPolicy",
        "KubeletEnsureSecretPulledImages",
        true,
    ),
    ("imageMaximumGCAge", "ImageMaximumGCAge", false),
    ("memorySwap.swapBehavior", "NodeSwap", false),
    (
        "serverTLSBootstrap",
        "RotateKubeletServerCertificate",
        false,
    ),
    ("shutdownGracePeriod", "GracefulNodeShutdown", false),
    (
        "shutdownGracePeriodByPodPriority",
        "GracefulNodeShutdownBasedOnPodPriority",
        false,
    ),
];

pub struct Rules<'a> {
    /// The file with the flags laid over it.
    pub settings: &'a Value,
    pub choices: &'a Choices,
    pub series: Option<Series>,
    pub facts: &'a Facts,
    pub findings: &'a mut Findings,
}

impl<'a> Rules<'a> {
    pub fn check(mut self) {
        self.limits();
        self.gates();
        self.shutdown();
        self.cgroups();
        self.eviction();
        self.managers();
    }

    fn get(&self, path: &str) -> &'a Value {
        lookup(self.settings, path)
    }

    /// Whether the field has more than its type's empty value.
    fn is_set(&self, path: &str) -> bool {
        match self.get(path) {
            Value::Null => false,
            Value::Bool(is_on) => *is_on,
            Value::String(text) => !text.is_empty() && seconds(text) != Some(0.0),
            Value::Array(items) => !items.is_empty(),
            Value::Object(map) => !map.is_empty(),
            Value::Number(_) => true,
        }
    }

    /// To [`Self::is_set`], the CPU `0` would be an empty duration.
    fn reserves_cpus(&self) -> bool {
        (self.get("reservedSystemCPUs").as_str()).is_some_and(|cpus| !cpus.is_empty())
    }

    fn seconds(&self, path: &str) -> Option<f64> {
        seconds(self.get(path).as_str()?)
    }

    fn is_from(&self, minor: u64) -> bool {
        self.series.is_none_or(|series| series >= (1, minor))
    }

    fn refuse(&mut self, path: &str, message: &str) {
        self.refuse_among(&[path], message);
    }

    /// Reports the problem at the first of `paths` that the operator set.
    fn refuse_among(&mut self, paths: &[&str], message: &str) {
        let message = format!("kubelet would not start: {message}");
        self.findings.refuse_new(self.choices.place(paths), message);
    }

    fn limits(&mut self) {
        let (high, low) = ("imageGCHighThresholdPercent", "imageGCLowThresholdPercent");
        let percent = |path, default| self.get(path).as_u64().unwrap_or(default);
        let (most, least) = (percent(high, 85), percent(low, 80));
        if least >= most {
            let message =
                format!("`{low}` is {least}, and must be below `{high}`, which is {most}");
            self.refuse_among(&[high, low], &message);
        }

        let (oldest, youngest) = ("imageMaximumGCAge", "imageMinimumGCAge");
        let least = (self.seconds(youngest).filter(|it| *it > 0.0)).unwrap_or(120.0);
        if (self.seconds(oldest)).is_some_and(|most| most > 0.0 && most <= least) {
            let message = format!("`{oldest}` must be above `{youngest}`, which is {least}s");
            self.refuse(oldest, &message);
        }

        for (path, least, most, range) in [
            ("containerLogMonitorInterval", 3.0, f64::MAX, "3s or more"),
            ("cpuCFSQuotaPeriod", 0.001, 1.0, "from 1ms to 1s"),
            (RESTART_PERIOD, 1.0, 300.0, "from 1s to 5m"),
        ] {
            if self.seconds(path).is_some_and(|it| it < least || it > most) {
                self.refuse(path, &format!("it must be {range}"));
            }
        }
        let factor = self.get("memoryThrottlingFactor").as_f64();
        if factor.is_some_and(|it| it <= 0.0 || it > 1.0) {
            let message = "it must be above 0, and at most 1";
            self.refuse("memoryThrottlingFactor", message);
        }
        let files = self.get("containerLogMaxFiles").as_u64();
        if files.is_some_and(|it| it < 2) {
            self.refuse("containerLogMaxFiles", "it must be 2 or more");
        }
        if self.is_set("serializeImagePulls")
            && self.get("maxParallelImagePulls").as_u64() > Some(1)
        {
            let message = "it needs `serializeImagePulls: false`";
            self.refuse("maxParallelImagePulls", message);
        }
        if self.is_set("runOnce") {
            let message = "this mode is for tests, and is gone from new releases";
            self.refuse("runOnce", message);
        }

        let pair = ["tlsCertFile", "tlsPrivateKeyFile"];
        if self.is_set(pair[0]) != self.is_set(pair[1]) {
            let message = "give both `tlsCertFile` and `tlsPrivateKeyFile`";
            self.refuse_among(&pair, message);
        }
        if self.is_set("enableSystemLogQuery") && *self.get("enableSystemLogHandler") == false {
            let message = "it needs `enableSystemLogHandler: true`";
            self.refuse("enableSystemLogQuery", message);
        }
        let list = "preloadedImagesVerificationAllowlist";
        if self.is_set(list)
            && self.get("imagePullCredentialsVerificationPolicy") != "NeverVerifyAllowlistedImages"
        {
            let message =
                "it needs `imagePullCredentialsVerificationPolicy: NeverVerifyAllowlistedImages`";
            self.refuse(list, message);
        }
    }

    fn gates(&mut self) {
        let has_own_period = (self.seconds("cpuCFSQuotaPeriod")).is_some_and(|it| it != 0.1);
        let is_known = self.series.is_some_and(|series| series <= GATES_KNOWN);
        for (path, gate, is_off_by_default) in GATED {
            let is_used = self.is_set(path) && (path != "cpuCFSQuotaPeriod" || has_own_period);
            let is_on = self.get("featureGates")[gate].as_bool();
            let is_off = is_on.map_or(is_off_by_default && is_known, |is_on| !is_on);
            if is_used && is_off {
                let message = format!("`{path}` needs `featureGates: {{{gate}: true}}`");
                self.refuse_among(&[path, "featureGates"], &message);
            }
        }
    }

    fn shutdown(&mut self) {
        let paths = ["shutdownGracePeriodCriticalPods", "shutdownGracePeriod"];
        let [critical, whole] = paths.map(|path| self.seconds(path).unwrap_or_default());
        if critical > whole {
            let message = "`shutdownGracePeriodCriticalPods` is a part of `shutdownGracePeriod`, and cannot be longer";
            self.refuse_among(&paths, message);
        }
        if [critical, whole].iter().any(|it| *it > 0.0 && *it < 1.0) {
            self.refuse_among(&paths, "a shutdown's periods are 0, or 1s or more");
        }
        let by_priority = "shutdownGracePeriodByPodPriority";
        if whole > 0.0 && self.is_set(by_priority) {
            let message =
                "it cannot go with `shutdownGracePeriod`, which `tuning.gracefulShutdown` sets too";
            self.refuse(by_priority, message);
        }
    }

    fn cgroups(&mut self) {
        const PATH: &str = "enforceNodeAllocatable";
        let enforced: Vec<_> = match self.get(PATH).as_array() {
            Some(listed) => listed.iter().filter_map(Value::as_str).collect(),
            None => vec!["pods"],
        };
        let kinds = (enforced.iter()).map(|it| it.trim_end_matches("-compressible"));
        let kinds = BTreeSet::from_iter(kinds);
        let is_compressible = enforced.iter().any(|it| it.ends_with("-compressible"));
        if is_compressible && !self.is_from(32) {
            self.refuse(PATH, "`-compressible` came in 1.32");
        }
        if kinds.len() < enforced.len() {
            self.refuse(PATH, "each reservation may be listed only once");
        }
        if kinds.contains("none") && kinds.len() > 1 {
            self.refuse(PATH, "`none` must stand alone");
        }
        for (kind, cgroup) in [
            ("system-reserved", "systemReservedCgroup"),
            ("kube-reserved", "kubeReservedCgroup"),
        ] {
            let has_cgroup = self.is_set(cgroup);
            if kinds.contains(kind) && !has_cgroup {
                self.refuse(PATH, &format!("`{kind}` needs `{cgroup}`"));
            }
            if has_cgroup && self.reserves_cpus() {
                let message = "it cannot go with `reservedSystemCPUs`, which `tuning.cpuManager.reservedCpus` sets too";
                self.refuse(cgroup, message);
            }
        }
        if *self.get("cgroupsPerQOS") == false && kinds.iter().any(|it| *it != "none") {
            let message = "`false` needs `enforceNodeAllocatable: []`";
            self.refuse("cgroupsPerQOS", message);
        }
        if self.is_set("systemCgroups") && !self.is_set("cgroupRoot") {
            self.refuse("systemCgroups", "it needs `cgroupRoot`, such as `/`");
        }
        if self.facts.cgroup_version == 1 && self.get("memorySwap.swapBehavior") == "LimitedSwap" {
            self.refuse("memorySwap.swapBehavior", "`LimitedSwap` needs cgroup v2");
        }
    }

    fn eviction(&mut self) {
        for (signal, threshold) in self.get("evictionSoft").as_object().into_iter().flatten() {
            let is_on = threshold != "0%" && threshold != "100%";
            if is_on && self.get("evictionSoftGracePeriod")[signal].is_null() {
                let signal = signal.escape_debug();
                let message = format!("{signal} needs a period in `evictionSoftGracePeriod`");
                self.refuse("evictionSoft", &message);
            }
        }
        // Except on the running machine, the memory size in the facts is only a guess.
        if self.facts.running && self.reserved_memory() > Some(self.facts.memory_bytes as f64) {
            let paths = ["systemReserved", "kubeReserved", "evictionHard"];
            let message = "more memory is reserved than the machine has";
            self.refuse_among(&paths, message);
        }
    }

    /// The bytes that pods cannot have. `None` if that depends on a percentage.
    fn reserved_memory(&self) -> Option<f64> {
        let parts = [
            ("kubeReserved", "memory"),
            ("systemReserved", "memory"),
            ("evictionHard", "memory.available"),
        ];
        let bytes =
            |(map, key): (&str, &str)| self.get(map)[key].as_str().map_or(Some(0.0), amount);
        parts.into_iter().map(bytes).sum()
    }

    fn managers(&mut self) {
        let is_static = self.get("cpuManagerPolicy") == "static";
        if !is_static && self.is_set("cpuManagerPolicyOptions") {
            let message = "it needs `cpuManagerPolicy: static`";
            self.refuse("cpuManagerPolicyOptions", message);
        }
        let has_cpu = |map| self.get(map)["cpu"].as_str().and_then(amount) > Some(0.0);
        let is_reserved =
            has_cpu("kubeReserved") || has_cpu("systemReserved") || self.reserves_cpus();
        if is_static && !is_reserved {
            let message = "the `static` policy needs some reserved CPU";
            self.refuse_among(&["cpuManagerPolicy", "kubeReserved"], message);
        }

        let by_flag = (self.choices.flags.keys()).any(|it| **it == *"reserved-memory");
        if self.get("memoryManagerPolicy") == "Static"
            && !by_flag
            && let Some(wanted) = self.reserved_memory()
        {
            let nodes = self.get("reservedMemory").as_array().into_iter().flatten();
            let given: f64 = nodes
                .filter_map(|it| amount(it["limits"]["memory"].as_str()?))
                .sum();
            let message = format!(
                "the memory in `reservedMemory` must add up to that of `kubeReserved`, \
                 `systemReserved` and `evictionHard`, which is {}Mi here; set those too, since \
                 their defaults follow the machine's size",
                wanted / 1024.0 / 1024.0
            );
            if (given - wanted).abs() >= 1.0 {
                self.refuse_among(&["reservedMemory", "memoryManagerPolicy"], &message);
            }
        }
    }
}
