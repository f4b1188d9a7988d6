//! A metal control-plane node, from a state store in MinIO.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{CLUSTER, changes_of_this_boot, expect_no_problems, expect_quiet_reboot};
use crate::emulators::aws::{KEY, REGION};
use crate::emulators::stores;
use crate::guest::Guest;
use crate::kops::ca::{Leaf, Pair};
use crate::kops::config_hash;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::payload::{Containerd, Image, KUBERNETES};
use crate::wait::wait_for;

const BASE: &str = "s3://lab/cluster";
const KEYSETS: [&str; 6] = [
    "apiserver-aggregator-ca",
    "etcd-clients-ca",
    "etcd-manager-ca-main",
    "etcd-peers-ca-main",
    "kubernetes-ca",
    "service-account",
];
const ETCD_KEYS: &str = "/etc/kubernetes/pki/etcd-manager-main";

pub fn run(lab: &Lab) -> Result<()> {
    let guest = &lab.boot("control")?;
    super::prepare(lab, guest)?;
    guest.write("/etc/environment", "")?;
    let (name, host) = crate::emulators::allow_http();
    guest.write("/etc/nodeboot/environment", format!("{name}={host}\n"))?;
    let (boot_config, endpoint) = lab
        .step("MinIO holds a state store, with RSA keysets", || {
            state_store(lab, guest)
        })?;

    lab.step("user data of kOps's shape sets the node up", || {
        let exported = [
            ("S3_ENDPOINT", &*endpoint),
            ("S3_REGION", REGION),
            ("S3_ACCESS_KEY_ID", KEY.0),
            ("S3_SECRET_ACCESS_KEY", KEY.1),
        ];
        super::launch(
            lab,
            guest,
            &boot_config,
            exported.map(|(name, it)| (name, it.into())).into(),
        )?;
        changes_of_this_boot(guest)?;
        guest
            .run("! systemctl cat nodeboot.service && ! systemctl cat etcd.service")
            .map(drop)
    })?;
    let kubeconfig = guest.read("/root/.kube/config")?;
    let kubectl = &Kubectl::new(
        lab,
        &kubeconfig.replace("127.0.0.1", &guest.address().v4().to_string()),
    )?;
    lab.step(
        "the API server, the controller manager and the scheduler are healthy",
        || is_healthy(guest, kubectl),
    )?;
    lab.step(
        "they give the node its range, and schedule a pod whose logs kubectl shows",
        || {
            kubectl.wait_until_ready(guest)?;
            kubectl.run_pod("web", guest, "echo hello")?;
            ensure!(
                kubectl.logs("web")? == "hello",
                "the pod said something else"
            );
            Ok(())
        },
    )?;
    lab.step("the store's manifests run, and its encryption config is used", || {
        for pod in ["etcd-manager-main", "kops-channels"] {
            expect_ready(kubectl, pod)?;
        }
        guest.run("kubectl create secret generic a --from-literal=a=plain-to-see")?;
        guest.run("grep -rq k8s:enc:secretbox /var/lib/etcd && ! grep -rq plain-to-see /var/lib/etcd").map(drop)
    })?;
    lab.step("its second boot changes nothing", || {
        expect_quiet_reboot(lab, guest)?;
        is_healthy(guest, kubectl)?;
        expect_no_problems(guest, "none")
    })
}

fn expect_ready(kubectl: &Kubectl, pod: &str) -> Result<()> {
    wait_for(&format!("{pod} is ready"), 180, || {
        let status = &kubectl.get(&format!("--namespace=kube-system pod/{pod}-control"))?["status"];
        ensure!(status["containerStatuses"][0]["ready"] == true, "{status}");
        Ok(())
    })
}

fn is_healthy(guest: &Guest, kubectl: &Kubectl) -> Result<()> {
    for (name, port) in [
        ("kube-apiserver", 443),
        ("kube-controller-manager", 10257),
        ("kube-scheduler", 10259),
    ] {
        // Each by the name in its certificate.
        let host = match port {
            443 => format!("api.internal.{CLUSTER}"),
            _ => format!("{name}.kube-system.svc.cluster.local"),
        };
        let curl = format!(
            "curl -sSf -m 5 --cacert /srv/kubernetes/ca.crt --resolve {host}:{port}:127.0.0.1"
        );
        let ask = format!(
            "{curl} https://{host}:{port}/healthz || {{ tail -n 5 /var/log/{name}.log >&2; false; }}"
        );
        guest.wait_for(&format!("{name} is healthy"), 180, &ask)?;
        expect_ready(kubectl, name)?;
    }
    Ok(())
}

/// Gives the boot config, and the store's URL.
fn state_store(lab: &Lab, guest: &Guest) -> Result<(Value, String)> {
    let mut config = node_config(lab, guest)?;
    let mut objects = BTreeMap::new();
    for name in KEYSETS {
        let key = guest.run("openssl genrsa 2048 | tee /root/key")?;
        let mut pair = Pair::ca_with(name, &key)?;
        match name {
            "etcd-clients-ca" => start_etcd(lab, guest, &pair)?,
            "service-account" => {
                let public = guest.run("openssl pkey -pubout -in /root/key")?;
                config["APIServerConfig"]["ServiceAccountPublicKeys"] = public.into();
            }
            _ => {}
        }
        // As kOps stores them.
        pair.key = guest.run("openssl rsa -traditional -in /root/key")?;
        (config["CAs"][name], config["KeypairIDs"][name]) = (json!(pair.certificate), json!("7"));
        objects.insert(
            format!("pki/private/{name}/keyset.yaml"),
            pair.keyset(name, "7")?,
        );
    }
    for name in ["etcd-manager-main", "kops-channels"] {
        let container = json!({"name": "idle", "image": Image::Busybox.name()});
        let metadata = json!({"name": name, "namespace": "kube-system"});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"hostNetwork": true, "containers": [container]}});
        objects.insert(format!("manifests/{name}.yaml"), pod.to_string());
    }
    let provider =
        json!({"secretbox": {"keys": [{"name": "a", "secret": BASE64_STANDARD.encode([7; 32])}]}});
    let encryption = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [provider]}],
    });
    let secret = json!({"Data": BASE64_STANDARD.encode(encryption.to_string())});
    objects.insert("secrets/encryptionconfig".into(), secret.to_string());

    let config = serde_yaml::to_string(&config)?;
    let boot_config = json!({
        "CloudProvider": "metal",
        "ClusterName": CLUSTER,
        "ConfigBase": BASE,
        "InstanceGroupName": "control",
        "InstanceGroupRole": "ControlPlane",
        "NodeupConfigHash": config_hash(&config),
    });
    objects.insert(
        "igconfig/control-plane/control/nodeupconfig.yaml".into(),
        config,
    );
    let objects = Vec::from_iter(
        objects
            .into_iter()
            .map(|(name, it)| (format!("cluster/{name}"), it)),
    );
    let variables = stores::minio(
        lab,
        &Vec::from_iter(objects.iter().map(|(name, it)| (&**name, &**it))),
    )?;
    Ok((boot_config, variables[0].1.clone()))
}

fn node_config(lab: &Lab, guest: &Guest) -> Result<Value> {
    let images = Image::control_plane(KUBERNETES);
    let [api_server, controller_manager, scheduler] = images.map(Image::name);
    let mut config = super::node_config(lab, Containerd::V1, &images)?;
    config["configStore"] =
        json!({"keypairs": format!("{BASE}/pki"), "secrets": format!("{BASE}/secrets")});
    config["EtcdClusterNames"] = json!(["main"]);
    config["etcdManifests"] = json!([format!("{BASE}/manifests/etcd-manager-main.yaml")]);
    config["channelsManifest"] = json!(format!("{BASE}/manifests/kops-channels.yaml"));
    config["ApiserverAdditionalIPs"] = json!([guest.address().v4()]);
    config["APIServerConfig"] = json!({
        "ClusterDNSDomain": "cluster.local",
        "EncryptionConfigSecretHash": "set",
        "KubeAPIServer": {
            "image": api_server,
            "securePort": 443,
            "allowPrivileged": true,
            // The lab has no image of the health check's sidecar, so kubelet probes anonymously.
            "anonymousAuth": true,
            "authorizationMode": "Node,RBAC",
            "etcdServers": ["https://127.0.0.1:4001"],
            "kubeletCertificateAuthority": "/srv/kubernetes/ca.crt",
            "kubeletPreferredAddressTypes": ["InternalIP"],
            "requestheaderAllowedNames": ["aggregator"],
            "requestheaderUsernameHeaders": ["X-Remote-User"],
            "serviceAccountIssuer": format!("https://api.internal.{CLUSTER}"),
            "serviceClusterIPRange": "10.96.0.0/12",
        },
    });
    // In place of the add-on that lets the API server read kubelet's logs.
    config["KubeletConfig"]["authorizationMode"] = json!("AlwaysAllow");
    // With one of each there is nobody to elect, and on a busy host a late renewal is fatal.
    let alone = json!({"leaderElect": false});
    config["ControlPlaneConfig"] = json!({
        "KubeControllerManager": {
            "image": controller_manager,
            "allocateNodeCIDRs": true,
            "clusterCIDR": guest.pod_cidr(),
            "useServiceAccountCredentials": true,
            "leaderElection": alone,
        },
        "KubeScheduler": {"image": scheduler, "leaderElection": alone, "qps": "50", "burst": 100},
    });
    Ok(config)
}

/// In etcd-manager's place. It starts once nodeboot has written the CA that it trusts.
fn start_etcd(lab: &Lab, guest: &Guest, ca: &Pair) -> Result<()> {
    let serving = ca.issue(&Leaf {
        name: "etcd",
        group: None,
        hosts: &["127.0.0.1".into()],
    })?;
    guest.write("/root/etcd.crt", serving.certificate)?;
    guest.write("/root/etcd.key", serving.key)?;
    guest.upload(
        &lab.payload.runtime(Containerd::V1)?.bin.join("etcd"),
        "/root/etcd",
    )?;
    let unit = format!(
        "[Unit]\nStartLimitIntervalSec=0\n[Service]\nRestart=always\nRestartSec=1\n\
         ExecStart=/root/etcd --data-dir=/var/lib/etcd --client-cert-auth \
         --listen-client-urls=https://127.0.0.1:4001 --advertise-client-urls=https://127.0.0.1:4001 \
         --cert-file=/root/etcd.crt --key-file=/root/etcd.key --trusted-ca-file={ETCD_KEYS}/etcd-clients-ca.crt\n\
         [Install]\nWantedBy=multi-user.target\n"
    );
    guest.write("/etc/systemd/system/lab-etcd.service", unit)?;
    guest.run("systemctl enable --now lab-etcd").map(drop)
}
