//! A control plane made by kubeadm, with no help from nodeboot, for workers to join.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::guest::Guest;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::payload::{Containerd, Image, KUBERNETES, REGISTRY};
use crate::wait::in_parallel;

pub const TOKEN: &str = "labtok.0123456789abcdef";
/// What further control-plane nodes fetch the cluster's keys with, after `kubeadm init --upload-certs`.
pub const CERTIFICATE_KEY: &str =
    "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

/// How a worker comes to trust the cluster.
#[derive(Clone, Copy)]
pub enum Trust {
    PinnedHash,
    InlineCertificate,
}

pub struct ControlPlane {
    pub guest: Guest,
    pub kubectl: Kubectl,
    pub ca_certificate: String,
    pub ca_sha256: String,
}

impl ControlPlane {
    pub fn start(lab: &Lab) -> Result<Self> {
        let guest = lab.boot("control")?;
        let runtime = lab.payload.runtime(Containerd::V1)?.bin;
        let kubernetes = lab.payload.kubernetes(KUBERNETES)?;
        for program in [
            "containerd",
            "containerd-shim-runc-v2",
            "ctr",
            "runc",
            "etcd",
        ] {
            guest.upload(&runtime.join(program), &format!("/usr/local/bin/{program}"))?;
        }
        for program in ["kubeadm", "kubelet"] {
            guest.upload(
                &kubernetes.join(program),
                &format!("/usr/local/bin/{program}"),
            )?;
        }
        guest.upload(
            &lab.payload.cni_plugins()?.join("loopback"),
            "/opt/cni/bin/loopback",
        )?;
        write_node_files(&guest)?;
        let etcd = include_str!("../guest-files/kubeadm/etcd.service");
        guest.write("/etc/systemd/system/etcd.service", etcd)?;
        guest.run("systemctl enable containerd etcd kubelet; systemctl start containerd etcd")?;
        in_parallel(images(), |image| {
            guest.import_image(&lab.payload.image(image)?.path)
        })?;

        // With one of each there is nobody to elect, and on a busy host a late renewal is fatal.
        let unelected = json!({"extraArgs": [{"name": "leader-elect", "value": "false"}]});
        let cluster = json!({
            "etcd": {"external": {"endpoints": ["http://127.0.0.1:2379"]}},
            "controllerManager": unelected,
            "scheduler": unelected,
        });
        guest.write("/root/kubeadm.yaml", config(&guest, cluster))?;
        let output = guest.run("kubeadm init --config /root/kubeadm.yaml")?;
        Ok(Self {
            kubectl: Kubectl::new(lab, &guest.read("/etc/kubernetes/admin.conf")?)?,
            ca_certificate: guest.read("/etc/kubernetes/pki/ca.crt")?,
            ca_sha256: printed_pin(&output)?.into(),
            guest,
        })
    }

    /// The API server's host and port.
    pub fn endpoint(&self) -> String {
        format!("{}:6443", self.guest.address())
    }

    /// What follows `kubeadm join` in the line that `kubeadm init` prints.
    pub fn join_arguments(&self) -> String {
        let (endpoint, pin) = (self.endpoint(), &self.ca_sha256);
        format!("{endpoint} --token {TOKEN} --discovery-token-ca-cert-hash sha256:{pin}")
    }

    /// The whole config of a worker of this cluster, but for what `nodeboot lock` adds.
    pub fn worker_config(
        &self,
        lab: &Lab,
        worker: &Guest,
        containerd: Containerd,
        trust: Trust,
    ) -> Result<Value> {
        self.pool_config(lab, &worker.pod_cidr(), containerd, trust)
    }

    /// Like `worker_config`, for workers that do not exist yet.
    pub fn pool_config(
        &self,
        lab: &Lab,
        pod_cidr: &str,
        containerd: Containerd,
        trust: Trust,
    ) -> Result<Value> {
        let ca = match trust {
            Trust::PinnedHash => json!({"sha256": self.ca_sha256}),
            Trust::InlineCertificate => json!({"certificate": self.ca_certificate}),
        };
        Ok(json!({
            "versions": lab.payload.versions(containerd)?,
            "cluster": {"endpoint": format!("https://{}", self.endpoint()), "ca": ca, "token": TOKEN},
            "network": {"bridge": {"podCidrs": [pod_cidr]}},
            "containerd": {"pauseImage": Image::Pause.name()},
            "images": lab.payload.images(&[Image::Pause, Image::Busybox])?,
            "kubelet": {"config": tolerate_a_full_host()},
        }))
    }
}

/// KubeletConfiguration fields for every guest. A container's disk is the host's, which may be
/// nearly full by kubelet's standards and still have room to spare.
pub fn tolerate_a_full_host() -> Value {
    json!({
        "evictionHard": {"nodefs.available": "100Mi", "imagefs.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
    })
}

/// What a control-plane node runs, besides etcd.
pub fn images() -> Vec<Image<'static>> {
    [&[Image::Pause][..], &Image::control_plane(KUBERNETES)].concat()
}

/// The units and configs that kubeadm expects of any node.
pub fn write_node_files(guest: &Guest) -> Result<()> {
    for (path, content) in [
        (
            "/etc/containerd/config.toml",
            include_str!("../guest-files/kubeadm/containerd.toml"),
        ),
        (
            "/etc/cni/net.d/10-loopback.conflist",
            include_str!("../guest-files/kubeadm/loopback.conflist"),
        ),
        (
            "/etc/systemd/system/containerd.service",
            include_str!("../guest-files/kubeadm/containerd.service"),
        ),
        (
            "/etc/systemd/system/kubelet.service",
            include_str!("../guest-files/kubeadm/kubelet.service"),
        ),
    ] {
        guest.write(path, content)?;
    }
    Ok(())
}

/// The hash of the CA, from what `kubeadm init` printed.
pub fn printed_pin(output: &str) -> Result<&str> {
    let mut words = output.split_whitespace();
    (words.find_map(|word| word.strip_prefix("sha256:")))
        .context("kubeadm printed no hash of the CA")
}

/// For `kubeadm init` on `guest`. `cluster` holds fields of its ClusterConfiguration.
pub fn config(guest: &Guest, mut cluster: Value) -> String {
    let init = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "InitConfiguration",
        "bootstrapTokens": [{"token": TOKEN}],
        "certificateKey": CERTIFICATE_KEY,
        "localAPIEndpoint": {"advertiseAddress": guest.address().v4()},
        "nodeRegistration": {"imagePullPolicy": "Never"},
        // The checks read the host's kernel, and the add-ons would want images on every worker.
        "skipPhases": ["preflight", "addon"],
    });
    cluster["apiVersion"] = "kubeadm.k8s.io/v1beta4".into();
    cluster["kind"] = "ClusterConfiguration".into();
    cluster["kubernetesVersion"] = format!("v{KUBERNETES}").into();
    cluster["imageRepository"] = REGISTRY.into();
    let mut kubelet = tolerate_a_full_host();
    kubelet["apiVersion"] = "kubelet.config.k8s.io/v1beta1".into();
    kubelet["kind"] = "KubeletConfiguration".into();
    [init, cluster, kubelet]
        .map(|document| format!("---\n{document}\n"))
        .concat()
}
