//! The joins that nodeboot and the real kubeadm are both given.

use serde_json::{Value, json};

use crate::kubeadm::{ControlPlane, TOKEN};

/// Holds a case's files.
pub const DIR: &str = "/root/case";
pub const CA_PATH: &str = "/etc/kubernetes/pki/ca.crt";
const OTHER_CA_PATH: &str = "/etc/kubernetes/ssl/ca.crt";

pub struct Case {
    pub what: &'static str,
    /// What follows `kubeadm join`.
    pub arguments: String,
    /// By their paths in [`DIR`].
    pub files: Vec<(&'static str, String)>,
    /// A fact of kubelet's that shows that the case has taken effect.
    pub shows: &'static str,
    /// Where the cluster's CA belongs.
    pub ca_path: &'static str,
}

/// A JoinConfiguration with `fields`, and with the cluster's token unless they have a `discovery`.
pub fn configuration(control: &ControlPlane, version: &str, mut fields: Value) -> String {
    fields["apiVersion"] = format!("kubeadm.k8s.io/{version}").into();
    fields["kind"] = "JoinConfiguration".into();
    if fields["discovery"].is_null() {
        fields["discovery"]["bootstrapToken"] = json!({
            "apiServerEndpoint": control.endpoint(),
            "caCertHashes": [format!("sha256:{}", "0".repeat(64)), format!("sha256:{}", control.ca_sha256)],
            "token": TOKEN,
        });
    }
    format!("---\n{fields:#}\n")
}

/// `kubeletExtraArgs` as v1beta4 has them.
fn extra(arguments: &[(&str, &str)]) -> Value {
    (arguments
        .iter()
        .map(|(name, value)| json!({"name": name, "value": value})))
    .collect()
}

pub fn all(control: &ControlPlane) -> Vec<Case> {
    let case = |what, version, fields, shows| Case {
        what,
        arguments: format!("--config {DIR}/join.yaml"),
        files: vec![("join.yaml", configuration(control, version, fields))],
        shows,
        ca_path: CA_PATH,
    };
    let patches = json!({"directory": format!("{DIR}/patches")});
    let cluster = json!({"server": format!("https://{}", control.endpoint()), "certificate-authority": format!("{DIR}/ca.crt")});
    let kubeconfig = json!({"apiVersion": "v1", "kind": "Config", "clusters": [{"name": "", "cluster": cluster}]});
    vec![
        case("nothing but the token", "v1beta4", json!({}), "config.ImageGCHighThresholdPercent=100"),
        case(
            "a name, taints and a socket",
            "v1beta4",
            json!({"nodeRegistration": {
                "name": "named.lab.test",
                "criSocket": "unix:///run/containerd/containerd.sock",
                "taints": [
                    {"key": "lab.test/gpu", "value": "yes", "effect": "NoExecute"},
                    {"key": "node.cluster.x-k8s.io/uninitialized", "effect": "NoSchedule"},
                ],
            }}),
            r#"--hostname-override="named.lab.test""#,
        ),
        case(
            "repeated arguments, and an empty list of taints",
            "v1beta4",
            json!({"nodeRegistration": {"taints": [], "kubeletExtraArgs": extra(&[
                ("node-labels", "lab.test/rack=7"),
                ("max-pods", "30"),
                ("node-labels", "lab.test/row=2,lab.test/hall=b"),
                ("max-pods", "40"),
                ("feature-gates", "MemoryQoS=true"),
                ("feature-gates", "KubeletPSI=false"),
            ])}}),
            "config.MaxPods=40",
        ),
        case(
            "`hostname-override` over the name, and an external cloud provider",
            "v1beta4",
            json!({"nodeRegistration": {"name": "loser", "kubeletExtraArgs": extra(&[
                ("hostname-override", "winner"),
                ("cloud-provider", "external"),
                ("provider-id", "lab:///winner"),
            ])}}),
            r#"--hostname-override="winner""#,
        ),
        case(
            "flags that hold maps",
            "v1beta4",
            json!({"nodeRegistration": {"kubeletExtraArgs": extra(&[
                ("eviction-hard", "memory.available<200Mi,nodefs.inodesFree<2%"),
                ("kube-reserved", "cpu=100m,memory=256Mi"),
                ("system-reserved", "memory=128Mi"),
                ("register-with-taints", "lab.test/flag=1:PreferNoSchedule"),
            ])}}),
            r#"config.EvictionHard.memory.available="200Mi""#,
        ),
        Case { ca_path: OTHER_CA_PATH, ..case(
            "v1beta3, with a map of arguments and another path for the CA",
            "v1beta3",
            json!({
                "caCertPath": OTHER_CA_PATH,
                "nodeRegistration": {
                    "taints": [{"key": "lab.test/old", "effect": "NoSchedule"}],
                    "kubeletExtraArgs": {"node-labels": "lab.test/api=v1beta3", "eviction-hard": "nodefs.available<0%", "node-ip": "::"},
                },
            }),
            r#"--node-labels="lab.test/api=v1beta3""#,
        )},
        case("strategic and merge patches, in the order of their names", "v1beta4", json!({"patches": patches}), "config.MaxPods=60")
            .with("patches/kubeletconfiguration0.yaml", "maxPods: 50\nevictionHard:\n  memory.available: 150Mi\n---\nclusterDNS: [10.96.0.11]\n")
            .with("patches/kubeletconfiguration1+merge.json", json!({"maxPods": 60, "evictionHard": {"imagefs.available": null}}))
            .with("patches/kubeletconfiguration2+strategic.json", json!({"shutdownGracePeriod": "30s"}))
            .with("patches/kube-apiserver.yaml", "metadata: {labels: {not: ours}}\n"),
        case(
            "v1beta3, with JSON patches and a flag over one of them",
            "v1beta3",
            json!({"patches": patches, "nodeRegistration": {"kubeletExtraArgs": {"pod-max-pids": "900"}}}),
            r#"config.ClusterDNS=["10.96.0.10","10.96.0.12"]"#,
        )
        .with("patches/kubeletconfiguration+json.yaml", "- {op: add, path: /clusterDNS/-, value: 10.96.0.12}\n- {op: remove, path: /evictionHard}\n")
        .with("patches/kubeletconfigurationz+json.json", json!([
            {"op": "add", "path": "/podPidsLimit", "value": 500},
            {"op": "replace", "path": "/healthzPort", "value": 10249},
        ])),
        case(
            "a discovery file",
            "v1beta4",
            json!({"discovery": {"file": {"kubeConfigPath": format!("{DIR}/discovery.yaml")}, "tlsBootstrapToken": TOKEN}}),
            "config.ImageGCHighThresholdPercent=100",
        )
        .with("discovery.yaml", kubeconfig)
        .with("ca.crt", &control.ca_certificate),
        case(
            "v1beta3, with no pin and a serving certificate from the cluster",
            "v1beta3",
            json!({
                "discovery": {"timeout": "1m", "bootstrapToken": {"apiServerEndpoint": control.endpoint(), "token": TOKEN, "unsafeSkipCAVerification": true}},
                "nodeRegistration": {"name": "unpinned", "taints": [], "kubeletExtraArgs": {"rotate-server-certificates": "true", "read-only-port": "10255"}},
            }),
            "config.ServerTLSBootstrap=true",
        ),
        Case {
            what: "flags in place of a file",
            arguments: format!(
                "{} --node-name flagged --cri-socket /run/containerd/containerd.sock --patches {DIR}/patches",
                control.join_arguments()
            ),
            files: vec![("patches/kubeletconfiguration+merge.yaml", "serializeImagePulls: false\n".into())],
            shows: "config.SerializeImagePulls=false",
            ca_path: CA_PATH,
        },
    ]
}

impl Case {
    fn with(mut self, path: &'static str, content: impl ToString) -> Self {
        self.files.push((path, content.to_string()));
        self
    }
}
