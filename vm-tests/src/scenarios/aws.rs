//! A cluster whose nodes are told nothing but where their config is, and share no secret.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::emulators::aws::ZONE;
use crate::emulators::aws_cluster::{AwsCluster, CONTROL_PLANE_ROLE, WORKER_ROLE};
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::payload::{Image, KUBERNETES};

const CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const SEEDS: &str = "s3://configs/seeds";
const GRANTS: &str = "journalctl --unit nodeboot --output cat | grep --count 'granted the node'";

pub fn run(lab: &Lab) -> Result<()> {
    let cluster = lab.step(
        "init puts the keys in SSM, and the configs go to S3",
        || {
            let cluster = AwsCluster::init(lab)?;
            let mut control_plane = cluster.config(
                "a",
                &[&[Image::Pause][..], &Image::control_plane(KUBERNETES)].concat(),
            )?;
            control_plane["discovery"]["store"] = json!(SEEDS);
            let daemon = json!({"pollInterval": "5s", "checkInterval": "5s", "healthyFor": "4s"});
            control_plane["daemon"] = daemon.clone();
            cluster.publish("member", &control_plane)?;
            let mut worker = cluster.config("worker", &[Image::Pause])?;
            worker["daemon"] = daemon;
            cluster.publish("worker", &worker)?;
            // Another account's tags lead nowhere, but moto lets it read our bucket.
            worker["discovery"] = json!({"store": SEEDS});
            cluster.publish("outsider", &worker)?;
            Ok(cluster)
        },
    )?;

    let control_plane = lab.boot("member")?;
    lab.step(
        "a control-plane node starts from S3 and SSM with its instance's role",
        || {
            cluster.launch(&control_plane, CONTROL_PLANE_ROLE)?;
            AwsCluster::apply(&control_plane, "member", "5m")?.done()
        },
    )?;

    let (worker, mut kubectl) = (
        lab.boot("worker")?,
        Kubectl::new(lab, &cluster.kubeconfig(&control_plane)?)?,
    );
    let id = cluster.launch(&worker, WORKER_ROLE)?;
    lab.step(
        "a worker finds it by its tag, and joins by identity",
        || {
            AwsCluster::apply(&worker, "worker", "5m")?.done()?;
            kubectl.wait_until_ready_as(&id, &worker)?;
            let node = kubectl.get(&format!("node/{id}"))?;
            ensure!(
                node["spec"]["providerID"] == format!("aws:///{ZONE}/{id}")
                    && node["metadata"]["labels"]["topology.kubernetes.io/zone"] == ZONE,
                "{node}"
            );
            AwsCluster::apply(&worker, "worker", "1m")?.expect_no_change()
        },
    )?;

    lab.step("the CA's key is only on the control-plane node, and in no unit, process or public file", || {
        control_plane.run("nodeboot token create --cloud aws; nodeboot kubeconfig --cloud aws")?;
        let key = cluster.secret("ca.key")?;
        let line = key.lines().nth(1).context("the key is empty")?;
        // The saved config holds secrets in base64.
        let patterns = format!("{line}\n{}\n", BASE64_STANDARD.encode(&key));
        let search = "grep --files-with-matches --no-messages --fixed-strings --file /run/patterns";
        let files_with_key = |filter| format!("find /etc /var/lib/nodeboot /var/log -type f {filter} -exec {search} {{}} + || true");
        for guest in [&control_plane, &worker] {
            guest.write("/run/patterns", &patterns)?;
            guest.expect(&files_with_key("-perm /077"), "")?;
            guest.expect(&format!("{search} /proc/[0-9]*/{{cmdline,environ}} || true"), "")?;
        }
        let found = control_plane.run(&files_with_key(""))?;
        ensure!(found.contains("ca.key") && found.contains("config.json"), "the search missed the key: {found}");
        worker.expect(&files_with_key(""), "")
    })?;

    lab.step(
        "an instance of another account finds it in the store, and is refused",
        || {
            let outsider = lab.boot("outsider")?;
            cluster.launch(&outsider, ("999999999999", "worker"))?;
            outsider.run(
                "systemd-run --quiet nodeboot apply --cloud aws --config s3://configs/outsider",
            )?;
            let told = "journalctl --unit kubelet | grep 'account 999999999999, which is not in'";
            outsider.wait_for("it is told why", 180, told)?;
            control_plane
                .run("journalctl --unit nodeboot | grep 'refused a node.*999999999999'")?;
            outsider.run(&format!("test ! -e {CERTIFICATE}"))?;
            outsider.cut_power()
        },
    )?;

    lab.step("a worker that lost its certificate joins again", || {
        worker.run(&format!(
            ": >{CERTIFICATE}; systemctl restart kubelet; test -s {CERTIFICATE}"
        ))?;
        control_plane.expect(GRANTS, "2")
    })?;

    lab.step(
        "a rotation updates SSM, and a worker that missed it comes back by itself",
        || {
            worker.cut_power()?;
            // Or its silence would count against the first phase.
            control_plane.wait_for(
                "it is unreachable",
                180,
                "nodeboot nodes --cloud aws | grep unreachable",
            )?;
            let rotate = format!("nodeboot ca rotate cluster --skip {id} --cloud aws");
            control_plane.rotate(&rotate)?;
            let authority = control_plane.read("/etc/kubernetes/pki/ca.crt")?;
            ensure!(
                authority != cluster.secret("ca.crt")?,
                "the CA is the old one"
            );
            // Without its own copy, the node has only what SSM holds.
            control_plane.run("rm /var/lib/nodeboot/daemon/rotation.json")?;
            AwsCluster::apply(&control_plane, "member", "1m")?.expect_no_change()?;
            worker.boot()?;
            control_plane.wait_for("it joins again", 300, &format!("{GRANTS} | grep -x 3"))?;
            kubectl = Kubectl::new(lab, &control_plane.run("nodeboot kubeconfig --cloud aws")?)?;
            kubectl.wait_until_ready_as(&id, &worker)?;
            worker.wait_for_phase("ready")
        },
    )?;

    lab.step(
        "it reboots to Ready with AWS out of reach, and does not join again",
        || {
            worker.run(
                "sed --in-place --regexp-extended 's/:[0-9]+$/:9/' /etc/nodeboot/environment",
            )?;
            worker.cut_power()?;
            worker.boot()?;
            kubectl.wait_until_ready_as(&id, &worker)?;
            control_plane.expect(GRANTS, "3")
        },
    )
}
