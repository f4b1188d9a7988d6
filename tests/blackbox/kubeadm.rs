//! Joining as kubeadm does, against a scripted API server, and the keys that such a node's config uses.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use ring::hmac;
use serde_json::{Value, json};

use crate::support::{HEADER, Node, Reply, Server, sha256};

const SECRET: &str = "0123456789abcdef";
const INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
const OWN_CONFIG: &str = "/etc/nodeboot/config.d/00-kubeadm.yaml";
const COMMAND: &str = "/etc/systemd/system/kubelet.service.d/00-nodeboot.conf";
const KUBEADMS_DROPIN: &str = "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf";
const PROGRAMS: &str = "versions: {kubernetes: 1.34.3, containerd: 2.1.7}\n\
                        kubelet: {binary: /bin/kubelet}\ncontainerd: {binary: /bin/containerd}\n";

struct Cluster {
    server: Server,
    ca: String,
}

impl Cluster {
    fn new() -> Self {
        let (server, ca) = Server::https();
        let kubelet =
            "kind: KubeletConfiguration\nclusterDNS: [10.9.0.10]\nrotateCertificates: true\n";
        for (name, data) in [
            ("kubelet-config", json!({"kubelet": kubelet})),
            (
                "kubeadm-config",
                json!({"ClusterConfiguration": "imageRepository: mirror.test/k8s"}),
            ),
        ] {
            let path = format!("/api/v1/namespaces/kube-system/configmaps/{name}");
            server.serve(&path, json!({"data": data}).to_string());
        }
        server.serve("/version", r#"{"gitVersion": "v1.34.3"}"#);
        let cluster = Self { server, ca };
        cluster.server.serve(INFO, cluster.info(&cluster.ca));
        cluster
    }

    /// Signed with the token, as RFC 7515 has it in its appendix F.
    fn info(&self, bundle: &str) -> String {
        let cluster = json!({
            "server": self.server.url(""),
            "certificate-authority-data": BASE64_STANDARD.encode(bundle),
        });
        let kubeconfig = json!({"clusters": [{"name": "", "cluster": cluster}]}).to_string();
        let encode = |bytes: &[u8]| BASE64_URL_SAFE_NO_PAD.encode(bytes);
        let header = encode(br#"{"alg":"HS256","kid":"abcdef"}"#);
        let signed = format!("{header}.{}", encode(kubeconfig.as_bytes()));
        let key = hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes());
        let jws = format!(
            "{header}..{}",
            encode(hmac::sign(&key, signed.as_bytes()).as_ref())
        );
        json!({"data": {"kubeconfig": kubeconfig, "jws-kubeconfig-abcdef": jws}}).to_string()
    }

    fn join_configuration(&self) -> Value {
        let der = pem::parse(&self.ca).unwrap();
        let (_, certificate) = x509_parser::parse_x509_certificate(der.contents()).unwrap();
        json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "JoinConfiguration",
            "discovery": {"bootstrapToken": {
                "token": format!("abcdef.{SECRET}"),
                "apiServerEndpoint": self.server.url("").trim_start_matches("https://"),
                "caCertHashes": [format!("sha256:{}", sha256(certificate.public_key().raw))],
            }},
            "nodeRegistration": {"name": "w1", "taints": null},
        })
    }
}

fn machine(join_configuration: &Value) -> Node {
    let node = Node::new();
    node.put(
        "/etc/nodeboot/config.d/10-image.yaml",
        format!("{HEADER}{PROGRAMS}"),
    );
    node.save(
        "node.yaml",
        serde_yaml::to_string(join_configuration).unwrap(),
    );
    node
}

fn kubelet_config(node: &Node) -> Value {
    serde_yaml::from_str(&node.read("/var/lib/kubelet/config.yaml")).unwrap()
}

#[test]
fn a_joined_kubelet_has_the_clusters_settings_with_the_patches_and_nothing_else() {
    let cluster = Cluster::new();
    let mut given = cluster.join_configuration();
    given["patches"] = json!({"directory": "/patches"});
    given["nodeRegistration"]["taints"] = json!([{"key": "a", "effect": "NoSchedule"}]);
    given["nodeRegistration"]["kubeletExtraArgs"] = json!([
        {"name": "node-labels", "value": "a=b"},
        {"name": "node-labels", "value": "c=d"},
    ]);
    let node = machine(&given);
    node.put(
        "/patches/kubeletconfiguration0.yaml",
        "maxPods: 5\npodPidsLimit: 9",
    );
    let replace = "[{op: replace, path: /maxPods, value: 7}]";
    node.put("/patches/kubeletconfiguration1+json.yaml", replace);
    node.put("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--v 3");
    node.put(
        KUBEADMS_DROPIN,
        "[Service]\nNice=1\nExecStart=\nExecStart=/usr/bin/kubelet \\\n $A\n",
    );

    let before = node.whole_tree();
    (node.run("kubeadm join --dry-run -v 5").exits(0))
        .says("config.yaml")
        .never_says(SECRET);
    assert_eq!(node.whole_tree(), before);
    node.run("kubeadm --v=5 join --ignore-preflight-errors=all")
        .exits(0)
        .never_says(SECRET);
    let expected = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "clusterDNS": ["10.9.0.10"],
        "rotateCertificates": true,
        "containerRuntimeEndpoint": "unix:///var/run/containerd/containerd.sock",
        "maxPods": 7,
        "podPidsLimit": 9,
        "registerWithTaints": [{"key": "a", "effect": "NoSchedule"}],
    });
    assert_eq!(kubelet_config(&node), expected);
    let command = node.read(COMMAND);
    for flag in ["--hostname-override=w1", "--node-labels=a=b,c=d", "--v=3"] {
        assert!(command.contains(flag), "{command}");
    }
    assert!(!command.contains("--node-ip"), "{command}");
    let hiding = node.read("/etc/systemd/system/kubelet.service.d/10-kubeadm.conf");
    assert!(hiding.ends_with("[Service]\nNice=1\n"), "{hiding}");
    assert!(
        node.read("/etc/containerd/config.toml")
            .contains("mirror.test/k8s/pause")
    );
    assert!(node.tree()[OWN_CONFIG].contains("600"));
    node.run("reset --yes").exits(0);
    assert!(!node.has(OWN_CONFIG) && node.has("/etc/nodeboot/config.d/10-image.yaml"));
}

#[test]
fn a_join_that_is_refused_names_the_cause_and_changes_nothing() {
    let cluster = Cluster::new();
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    cluster
        .server
        .serve("/api/v1/nodes/taken", ready.to_string());
    let by_token = |key: &str, value: Value| json!({"discovery": {"bootstrapToken": {key: value}}});
    for (patch, cause) in [
        (
            by_token("token", json!("abcdef.0000000000000000")),
            "signature does not match",
        ),
        (by_token("token", json!(SECRET)), "is not a bootstrap token"),
        (
            by_token("caCertHashes", json!([sha256("other")])),
            "none of the given hashes",
        ),
        (
            by_token("caCertHashes", json!([])),
            "could pose as the cluster",
        ),
        (
            by_token("apiServerEndpoint", json!("https://a:1")),
            "with no scheme",
        ),
        (json!({"controlPlane": {}}), "needs the real kubeadm"),
        (json!({"apiVersion": "kubeadm.k8s.io/v1beta2"}), "v1beta4"),
        (json!({"kind": "InitConfiguration"}), "JoinConfiguration"),
        (
            json!({"nodeRegistration": {"nmae": "a"}}),
            "did you mean `name`",
        ),
        (
            json!({"nodeRegistration": {"name": "taken"}}),
            "Ready Node named taken",
        ),
        (
            json!({"nodeRegistration": {"criSocket": "/run/crio/crio.sock"}}),
            "only containerd",
        ),
        (
            json!({"nodeRegistration": {"kubeletExtraArgs": {"max-pdos": "1"}}}),
            "max-pods",
        ),
        (
            json!({"patches": {"directory": "/none"}}),
            "/none does not exist",
        ),
        (json!({"skipPhases": ["kubelet-start"]}), "cannot skip"),
    ] {
        let mut given = cluster.join_configuration();
        json_patch::merge(&mut given, &patch);
        let node = machine(&given);
        let before = node.whole_tree();
        node.run("kubeadm join")
            .exits(2)
            .says(cause)
            .never_says(SECRET);
        assert_eq!(node.whole_tree(), before, "{cause}");
    }
    let node = machine(&cluster.join_configuration());
    node.run("kubeadm init")
        .exits(2)
        .says("needs the real kubeadm");
    node.run("kubeadm join --control-plane --certificate-key 00")
        .exits(2)
        .says("only workers");
    node.run("kubeadm join a:6443")
        .exits(2)
        .says("leave those flags out");
    cluster
        .server
        .serve("/version", r#"{"gitVersion": "v1.33.4"}"#);
    node.run("kubeadm join").exits(2).says("1.33");
    node.put("/etc/kubernetes/kubelet.conf", "");
    node.run("kubeadm join").exits(2).says("nodeboot adopt");
}

#[test]
fn a_ca_that_the_holder_of_the_token_adds_on_the_way_is_not_trusted() {
    let (cluster, (_, other)) = (Cluster::new(), Server::https());
    let replies = [
        cluster.info(&(cluster.ca.clone() + &other)),
        cluster.info(&cluster.ca),
    ];
    cluster.server.script(INFO, replies.map(Reply::ok));
    let node = machine(&cluster.join_configuration());
    node.run("kubeadm join")
        .exits(1)
        .says("another cluster-info");
    assert!(!node.has(OWN_CONFIG));
}

#[test]
fn a_config_that_kubeadms_dropin_would_override_is_refused() {
    let node = Node::new();
    node.configure(PROGRAMS);
    node.put(
        KUBEADMS_DROPIN,
        "[Service]\nExecStart=\nExecStart=/usr/bin/kubelet\n",
    );
    for command in ["plan", "apply"] {
        node.run(command)
            .exits(2)
            .says(KUBEADMS_DROPIN)
            .says("nodeboot adopt");
    }
    node.apply("files: [{path: /etc/motd, content: a}]");
}

#[test]
fn without_defaults_a_node_gets_only_what_its_config_gives() {
    const TOML: &str = "version = 2\n# As it was.\n";
    const UNIT: &str = "[Service]\nLimitNOFILE=77\n";
    let node = Node::new();
    let config = |more: &str| {
        format!(
            "{PROGRAMS}---\ndefaults: {{kubelet: false, kernel: false, network: false}}\n\
             containerd: {{wholeConfig: {TOML:?}}}\nunits: [{{name: containerd.service, content: {UNIT:?}}}]\n\
             os: {{logRotation: {{keep: 2}}}}\nnode: {{labels: {{a: b}}}}\n---\n{more}"
        )
    };
    node.put("/etc/containerd/config.toml", TOML);
    node.chmod("/etc/containerd/config.toml", 0o600);
    node.apply(&config(""));
    assert!(node.tree()["/etc/containerd/config.toml"].contains("600"));
    let settings = kubelet_config(&node);
    let fields = Vec::from_iter(settings.as_object().unwrap().keys());
    assert_eq!(
        fields,
        [
            "apiVersion",
            "containerLogMaxFiles",
            "containerLogMaxSize",
            "kind"
        ]
    );
    assert!(node.read(COMMAND).contains("--node-labels=a=b"));
    assert_eq!(node.read("/etc/containerd/config.toml"), TOML);
    assert_eq!(node.read("/etc/systemd/system/containerd.service"), UNIT);
    let parts = ["sysctl", "modules", "swap", "metadata", "crictl"];
    let is_default = |path: &String| parts.iter().any(|part| path.contains(part));
    assert_eq!(node.paths().into_iter().find(is_default), None);

    for (more, place) in [
        ("kubelet: {config: {maxPod: 1}}", "maxPods"),
        (
            "containerd: {pauseImage: a.test/pause:1}",
            "containerd.pauseImage",
        ),
        (
            "containerd: {registries: [{name: a.test}]}",
            "containerd.registries",
        ),
        ("containerd: {wholeConfig: '['}", "containerd.wholeConfig"),
    ] {
        node.configure(&config(more))
            .run("apply")
            .exits(2)
            .says(place);
    }
    node.apply(&config(
        "kubelet: {flags: {cpu-manager-policy: static, reserved-cpus: '0'}}",
    ));
    node.apply(&config("containerd: {wholeConfig: ''}"));
    assert!(
        node.read("/etc/containerd/config.toml")
            .contains("SystemdCgroup")
    );
}
