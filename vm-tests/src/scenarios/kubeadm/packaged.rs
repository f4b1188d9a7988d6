//! A worker as kubeadm's manual makes it: the files of the Debian packages, and `kubeadm join`.

use anyhow::Result;
use serde_json::json;

use crate::guest::Guest;
use crate::kubeadm::ControlPlane;
use crate::lab::Lab;
use crate::payload::{Containerd, Image};

const UNITS: [(&str, &str); 3] = [
    (
        "containerd.service",
        include_str!("../../../guest-files/kubeadm/packages/containerd.service"),
    ),
    (
        "kubelet.service",
        include_str!("../../../guest-files/kubeadm/packages/kubelet.service"),
    ),
    (
        "kubelet.service.d/10-kubeadm.conf",
        include_str!("../../../guest-files/kubeadm/packages/10-kubeadm.conf"),
    ),
];

/// Boots a guest that has the packages of Kubernetes `version`, and runs no service yet.
pub fn install(lab: &Lab, name: &str, version: &str, containerd: Containerd) -> Result<Guest> {
    let guest = lab.boot(name)?;
    let (runtime, kubernetes) = (
        lab.payload.runtime(containerd)?.bin,
        lab.payload.kubernetes(version)?,
    );
    for program in ["containerd", "containerd-shim-runc-v2", "ctr", "runc"] {
        guest.upload(&runtime.join(program), &format!("/usr/bin/{program}"))?;
    }
    for program in ["kubeadm", "kubelet"] {
        guest.upload(&kubernetes.join(program), &format!("/usr/bin/{program}"))?;
    }
    for (name, content) in UNITS {
        guest.write(&format!("/usr/lib/systemd/system/{name}"), content)?;
    }
    set_extra_flags(&guest, "")?;
    add_pod_network(lab, &guest)?;
    // The host may withhold CAP_SYS_RESOURCE, and Debian's build looks for plugins in /usr/lib/cni.
    guest.run(&format!(
        r#"mkdir -p /etc/containerd /etc/kubernetes/manifests
        containerd config default | sed -E \
            -e 's,(SystemdCgroup|restrict_oom_score_adj) = false,\1 = true,' \
            -e 's,registry.k8s.io/pause:[0-9.]+,{},' \
            -e 's,/usr/lib/cni,/opt/cni/bin,' \
            -e '/\.registry]/,/config_path/s,(config_path =).*,\1 "/etc/containerd/certs.d",' \
            >/etc/containerd/config.toml"#,
        Image::Pause.name()
    ))?;
    Ok(guest)
}

pub fn set_extra_flags(guest: &Guest, flags: &str) -> Result<()> {
    guest.write(
        "/etc/default/kubelet",
        format!("KUBELET_EXTRA_ARGS=\"{flags}\"\n"),
    )
}

/// Stands for a CNI add-on. The lab's router carries pods' traffic between the nodes.
pub fn add_pod_network(lab: &Lab, guest: &Guest) -> Result<()> {
    let plugins = lab.payload.cni_plugins()?;
    for plugin in ["bridge", "host-local", "loopback"] {
        guest.upload(&plugins.join(plugin), &format!("/opt/cni/bin/{plugin}"))?;
    }
    let ipam =
        json!({"type": "host-local", "subnet": guest.pod_cidr(), "routes": [{"dst": "0.0.0.0/0"}]});
    let bridge = json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": ipam});
    let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]});
    guest.write("/etc/cni/net.d/05-pods.conflist", network.to_string())?;
    guest.write("/etc/sysctl.d/k8s.conf", "net.ipv4.ip_forward = 1\n")?;
    guest.run("sysctl --load /etc/sysctl.d/k8s.conf").map(drop)
}

/// Starts the services, and has the real kubeadm make the guest a Ready node.
pub fn join(lab: &Lab, control: &ControlPlane, guest: &Guest) -> Result<()> {
    guest.run(
        "systemctl daemon-reload; systemctl enable containerd kubelet; systemctl start containerd",
    )?;
    for image in [Image::Pause, Image::Busybox] {
        guest.import_image(&lab.payload.image(image)?.path)?;
    }
    // The checks read the host's kernel.
    guest.run(&format!(
        "kubeadm join {} --skip-phases preflight",
        control.join_arguments()
    ))?;
    control.kubectl.wait_until_ready(guest)
}
