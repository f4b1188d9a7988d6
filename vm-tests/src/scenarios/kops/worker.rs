//! An EC2 instance, as far as mocks go, joins a control plane that kubeadm made.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{BOOT_CONFIG, CLUSTER, changes_of_this_boot, expect_no_problems, expect_quiet_reboot};
use crate::guest::Guest;
use crate::kops::ca::{Leaf, Pair};
use crate::kops::controller::{self, CLUSTER_CA, Controller, Proof};
use crate::kops::{config_hash, instance};
use crate::kubeadm::ControlPlane;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::network::LAB;
use crate::payload::{Containerd, Image, KUBERNETES};
use crate::process::Run;
use crate::scenarios::time_services;
use crate::wait::wait_for;

pub const NODE: &str = "i-0abc";
const REGION: &str = "eu-west-1";

/// The mocks of EC2 and of kops-controller.
pub struct Cloud {
    pub boot_config: Value,
    /// What the instance asked of AWS.
    calls: Arc<Mutex<Vec<String>>>,
    log: Arc<Mutex<controller::Log>>,
}

impl Cloud {
    pub fn serve(
        guest: &Guest,
        node_config: &Value,
        ca: Pair,
        is_ready: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<Self> {
        let address = guest.address().v4().to_string();
        let calls = instance::serve(
            json!({"instanceId": NODE, "localIpv4": address, "region": REGION, "zone": "eu-west-1a"}),
        )?;
        let config = serde_yaml::to_string(node_config)?;
        let name = format!("kops-controller.internal.{CLUSTER}");
        let boot_config = json!({
            "CloudProvider": "aws",
            "ClusterName": CLUSTER,
            "InstanceGroupName": "nodes",
            "InstanceGroupRole": "Node",
            "APIServerIPs": [LAB.v4()],
            "NodeupConfigHash": config_hash(&config),
            "ConfigServer": {
                // Nothing listens on the first.
                "servers": ([3989, controller::PORT].map(|port| format!("https://{}:{port}/", LAB.v4()))),
                "tlsServerName": name,
                "CACertificates": ca.certificate,
            },
        });
        let controller = Controller {
            proof: Proof::Role(REGION.into()),
            node: NODE.into(),
            node_hosts: vec![NODE.into(), address],
            is_ready: Box::new(is_ready),
            config,
            secrets: Default::default(),
            cas: [(CLUSTER_CA.into(), ("1".into(), ca))].into(),
        };
        Ok(Self {
            log: controller.serve(&[name])?,
            boot_config,
            calls,
        })
    }
}

/// Gives a blank guest timesyncd, as Debian's cloud images have it, and the mocks' addresses.
pub fn prepare(lab: &Lab, guest: &Guest) -> Result<()> {
    super::prepare(lab, guest)?;
    time_services::start_timesyncd(lab, guest)?;
    let endpoints = instance::variables()
        .into_iter()
        .map(|(name, url)| format!("{name}={url}\n"));
    guest.write("/etc/environment", endpoints.collect::<String>())
}

/// Makes a Ready node that runs a pod.
pub fn join(lab: &Lab, control: &ControlPlane) -> Result<(Guest, Cloud)> {
    let (kubectl, ca) = (&control.kubectl, pose_as_kops(&control.guest)?);
    let guest = &lab.boot(NODE)?;
    prepare(lab, guest)?;
    let observer = Kubectl::new(lab, &control.guest.read("/etc/kubernetes/admin.conf")?)?;
    let is_ready = move || {
        let wait = ["wait", "--for=condition=Ready", "--timeout=0", "node", NODE];
        observer.command().args(wait).run().is_ok()
    };
    let cloud = Cloud::serve(guest, &node_config(lab)?, ca, is_ready)?;

    lab.step("user data of kOps's shape makes a Ready node", || {
        super::launch(
            lab,
            guest,
            &cloud.boot_config,
            vec![("AWS_REGION", REGION.into())],
        )?;
        changes_of_this_boot(guest)?;
        // In place of the controller manager, which this cluster has allot no ranges.
        let range = json!({"spec": {"podCIDR": guest.pod_cidr()}});
        wait_for("the node has registered", 60, || {
            kubectl.run(&format!("patch node {NODE} --patch={range}"))
        })?;
        kubectl.wait_until_ready(guest)?;
        let requests = cloud.log.lock().unwrap().requests.clone();
        let certificates = json!(["kube-proxy", "kubelet", "kubelet-server"]);
        ensure!(
            requests.len() == 2 && requests[1]["certs"] == certificates,
            "{requests:?}"
        );
        Ok(())
    })?;
    lab.step(
        "it runs a pod, which reaches a Service through kube-proxy",
        || {
            kubectl.run_pod(
                "web",
                guest,
                "until nc -w 2 10.96.0.1 443 </dev/null >/dev/null 2>&1; do sleep 1; done; echo reached",
            )?;
            let said = kubectl.logs("web")?;
ensure!(said == "reached", "the pod said {said:?}");
            guest
                .run("grep -q 'Using iptables Proxier' /var/log/kube-proxy.log")
                .map(drop)
        },
    )?;
    lab.step("chrony has replaced timesyncd", || {
        time_services::expect_chrony(guest, "169.254.169.123")
    })?;
    Ok((guest.clone(), cloud))
}

pub fn run(lab: &Lab) -> Result<()> {
    let control = lab.step("kubeadm makes a control plane", || ControlPlane::start(lab))?;
    let kubectl = &control.kubectl;
    let (guest, Cloud { calls, log, .. }) = &join(lab, &control)?;
    lab.step("systemd finds no fault in its units", || {
        let own = "$(find /etc/systemd/system -maxdepth 1 -type f)";
        guest.expect(&format!("systemd-analyze verify --man=no {own} 2>&1"), "")
    })?;
    lab.step("one hook ran before kubelet, a failed one held nothing up, and the group was told", || {
        guest.expect("cat /root/hook", "inactive")?;
        guest.run("test -e /root/failed-once")?;
        let calls = calls.lock().unwrap().join("\n");
        let told = format!("AutoScalingGroupName=nodes.{CLUSTER}&InstanceId={NODE}&LifecycleActionResult=CONTINUE");
        ensure!(calls.contains(&told), "{calls}");
        Ok(())
    })?;
    lab.step(
        "its second boot changes nothing, and asks kops-controller nothing",
        || {
            expect_quiet_reboot(lab, guest)?;
            kubectl.wait_until_ready(guest)?;
            expect_no_problems(guest, "aws")?;
            let log = log.lock().unwrap();
            ensure!(
                log.requests.len() == 2 && log.refusals.is_empty(),
                "{:?}",
                log.refusals
            );
            Ok(())
        },
    )?;
    let nodeup = format!(
        "set -a; . /etc/environment; /opt/kops/bin/nodeup -conf {BOOT_CONFIG} -retries 0 -timeout 3s"
    );
    lab.step(
        "with no hash and no controller, it goes on from its copy of the config",
        || {
            let mut unpinned: Value = serde_yaml::from_str(&guest.read(BOOT_CONFIG)?)?;
            unpinned["NodeupConfigHash"] = json!("");
            unpinned["ConfigServer"]["servers"] = json!([format!("https://{}:3989/", LAB.v4())]);
            guest.write("/root/unpinned.yaml", unpinned.to_string())?;
            let command = nodeup
                .replace(BOOT_CONFIG, "/root/unpinned.yaml -dryrun")
                .replace("3s", "60s");
            let ran = guest.try_run(&command)?;
            ensure!(
                ran.code == Some(0) && ran.stderr.contains("using the saved node config"),
                "{ran:?}"
            );
            Ok(())
        },
    )?;
    lab.step(
        "a kubeconfig that is lost while the node is Ready is named",
        || {
            let path = "/var/lib/kubelet/kubeconfig";
            guest.run(&format!("mv {path} /root/kubeconfig"))?;
            let ran = guest.try_run(&nodeup.replace("3s", "60s"))?;
            ensure!(
                ran.code == Some(1) && ran.stderr.contains(&format!("{path} is missing")),
                "{ran:?}"
            );
            guest.run(&format!("mv /root/kubeconfig {path}")).map(drop)
        },
    )?;
    lab.step("without its copy of the config, a wrong key is refused, and a Ready node is left alone", || {
        guest.run("rm /var/lib/nodeboot/kops.json /etc/crictl.yaml")?;
        let [id, _, token] = instance::ROLE;
        let wrong = format!("export AWS_ACCESS_KEY_ID={id} AWS_SECRET_ACCESS_KEY=wrong AWS_SESSION_TOKEN={token}");
        let refused = guest.try_run(&format!("{wrong}; {nodeup}"))?;
        ensure!(refused.code == Some(1) && refused.stderr.contains("403"), "{refused:?}");
        guest.run(&format!("{}; test ! -e /etc/crictl.yaml", nodeup.replace("3s", "60s")))?;
        ensure!(log.lock().unwrap().refusals.last() == Some(&409), "it was not told that it is Ready");
        Ok(())
    })
}

pub fn node_config(lab: &Lab) -> Result<Value> {
    let proxy = Image::KubeProxy(KUBERNETES);
    let mut config = super::node_config(lab, Containerd::V2, &[proxy])?;
    let stand_in = "/ecr-credential-provider-linux-amd64";
    let url = lab.mirror.publish(stand_in, "#!/bin/sh\nexit 1\n")?;
    let hash = crate::files::sha256(lab.mirror.published(stand_in))?;
    config["Assets"]["amd64"]
        .as_array_mut()
        .expect("a list")
        .push(format!("{hash}@{url}").into());
    config["NTPUnmanaged"] = json!(false);
    config["KeypairIDs"] = json!({CLUSTER_CA: "1"});
    config["KubeProxy"] =
        json!({"image": proxy.name(), "cpuRequest": "10m", "conntrackMaxPerCore": 0});
    config["EnableLifecycleHook"] = json!(true);
    let hook = |name: &str, script: &str| {
        let manifest = format!(
            "Type=oneshot\nRemainAfterExit=yes\nExecStart=/bin/sh -c '{script}'\n[Install]\nWantedBy=multi-user.target"
        );
        json!({"name": name, "before": ["kubelet.service"], "manifest": manifest})
    };
    config["Hooks"] = json!([
        [hook(
            "early",
            "systemctl is-active kubelet >/root/hook || true"
        )],
        [hook("flaky", "! mkdir /root/failed-once")],
    ]);
    Ok(config)
}

/// Has the API server answer to kOps's name for it, on port 443 of the lab. Gives the cluster's CA.
fn pose_as_kops(control: &Guest) -> Result<Pair> {
    let ca = Pair {
        certificate: control.read("/etc/kubernetes/pki/ca.crt")?,
        key: control.run("openssl pkey -in /etc/kubernetes/pki/ca.key")?,
    };
    let server = SocketAddr::from((control.address().v4(), 6443));
    let hosts = &[format!("api.internal.{CLUSTER}"), server.ip().to_string()];
    let serving = ca.issue(&Leaf {
        name: "kube-apiserver",
        group: None,
        hosts,
    })?;
    control.write("/etc/kubernetes/pki/apiserver.key", serving.key)?;
    control.write("/etc/kubernetes/pki/apiserver.crt", serving.certificate)?;

    let listener = TcpListener::bind((LAB.v4(), 443))?;
    let relay = move |client: TcpStream| {
        let server = TcpStream::connect(server)?;
        for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
            std::thread::spawn(move || {
                drop(std::io::copy(&mut from, &mut to));
                to.shutdown(std::net::Shutdown::Both)
            });
        }
        std::io::Result::Ok(())
    };
    std::thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|client| drop(relay(client)))
    });
    Ok(ca)
}
