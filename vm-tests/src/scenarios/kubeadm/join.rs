//! `nodeboot kubeadm join` beside the real one, against the same cluster.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::facts::Facts;
use super::join_cases::{self, CA_PATH, Case, DIR, configuration};
use super::{KUBELET_CONFIG, WRITTEN_CONFIG, image_config};
use crate::guest::Guest;
use crate::kops::syntax::{settings, words};
use crate::kubeadm::{ControlPlane, TOKEN};
use crate::lab::Lab;
use crate::payload::KUBERNETES;
use crate::process::quote;
use crate::wait::wait_for;

const JOIN: &str = "nodeboot kubeadm join";
/// Where each of the two writes.
const THEIRS: &str = "/root/kubeadm";
const OURS: &str = "/root/nodeboot";
/// What the package's drop-in passes before kubeadm's flags.
const PACKAGED_FLAGS: &str = "--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
    --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml";

pub fn run(lab: &Lab) -> Result<()> {
    let control = &lab.step("kubeadm makes a control plane", || ControlPlane::start(lab))?;
    let judge = &boot_image(lab, control, "judge")?;
    for program in ["kubeadm", "kubelet"] {
        let real = lab.payload.kubernetes(KUBERNETES)?.join(program);
        judge.upload(&real, &format!("/usr/bin/{program}"))?;
    }
    // kubelet reads it before it logs its settings.
    judge.write(CA_PATH, &control.ca_certificate)?;
    // Until then, a dry run of kubeadm takes the cluster for a fake, and changes the token.
    wait_for("the cluster has signed cluster-info", 120, || {
        let info = control
            .kubectl
            .get("--namespace=kube-public configmap/cluster-info")?;
        ensure!(
            info["data"].to_string().contains("jws-kubeconfig-"),
            "{info}"
        );
        Ok(())
    })?;
    // Every case runs, so that one run shows all that differs.
    let failures = Vec::from_iter(join_cases::all(control).iter().filter_map(|case| {
        let what = format!("kubelet gets the same settings from both: {}", case.what);
        lab.step(&what, || compare(judge, case))
            .err()
            .map(|it| format!("{it:#}"))
    }));
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));

    let guest = &boot_image(lab, control, "w1")?;
    lab.step("bad joins are refused, and change no file", || {
        refuses(control, guest)
    })?;
    lab.step("`--dry-run` changes no file either", || {
        let before = Facts::of_files(guest)?;
        guest.type_in(&format!("{JOIN} {} --dry-run", control.join_arguments()))?;
        before.expect_same(&Facts::of_files(guest)?)
    })?;
    lab.step(
        "under the name `kubeadm`, it makes a blank guest a node that runs a pod",
        || {
            guest.run(&format!(
                "ln -s nodeboot /usr/local/bin/kubeadm
            NODEBOOT_CLOUD=none kubeadm join {} --v 2 --ignore-preflight-errors=all
            test -s {WRITTEN_CONFIG}; test -s /etc/kubernetes/kubelet.conf",
                control.join_arguments()
            ))?;
            control.kubectl.wait_until_ready(guest)?;
            control.kubectl.run_pod("first", guest, "echo hello")?;
            ensure!(control.kubectl.logs("first")? == "hello");
            guest.wait_for_phase("ready").map(drop)
        },
    )
}

/// A guest with nodeboot and the config of an image.
fn boot_image(lab: &Lab, control: &ControlPlane, name: &str) -> Result<Guest> {
    let guest = lab.boot(name)?;
    for (path, content) in image_config(lab, control, &guest.pod_cidr())? {
        guest.write(&path, content)?;
    }
    Ok(guest)
}

fn compare(judge: &Guest, case: &Case) -> Result<()> {
    judge.run(&format!(
        "rm -rf {DIR} {THEIRS} {OURS}; mkdir {DIR} {THEIRS} {OURS}"
    ))?;
    for (path, content) in &case.files {
        judge.write(&format!("{DIR}/{path}"), content)?;
    }
    // Under `--root`, nodeboot also reads from that tree.
    judge.run(&format!(
        "cp -rL --parents {DIR} /etc/{{nodeboot,hostname,os-release}} {OURS}
        KUBEADM_JOIN_DRYRUN_DIR={THEIRS} kubeadm join {} --dry-run --skip-phases preflight >/dev/null",
        case.arguments
    ))?;
    let flags = judge.run(&format!(
        "cp {THEIRS}/config.yaml {KUBELET_CONFIG}; . {THEIRS}/kubeadm-flags.env; echo \"$KUBELET_KUBEADM_ARGS\""
    ))?;
    let theirs = settings_with(judge, &format!("{PACKAGED_FLAGS} {flags}"))?;
    theirs.expect_line(case.shows)?;

    judge.type_in(&format!("{JOIN} {} --root {OURS}", case.arguments))?;
    judge.run(&format!("cmp {THEIRS}/ca.crt {OURS}{}", case.ca_path))?;
    let (expected, found) = (
        credentials(judge, THEIRS)?,
        credentials(judge, &format!("{OURS}/etc/kubernetes"))?,
    );
    ensure!(
        found == expected,
        "kubelet would join with {found:?}, not {expected:?}"
    );
    judge.run(&format!("cp {OURS}{KUBELET_CONFIG} {KUBELET_CONFIG}"))?;
    let dropin = judge.read(&format!(
        "{OURS}/etc/systemd/system/kubelet.service.d/00-nodeboot.conf"
    ))?;
    let start = settings(&dropin)
        .into_iter()
        .rfind(|(key, _)| key == "ExecStart");
    let start = start.and_then(|(_, line)| Some(line.split_once(' ')?.1.replace("%%", "%")));
    let flags = start.with_context(|| format!("the drop-in has no flags: {dropin}"))?;
    theirs.expect_same(&settings_with(judge, &flags)?)
}

/// The server and the token in the bootstrap kubeconfig in `dir`.
fn credentials(judge: &Guest, dir: &str) -> Result<[String; 2]> {
    let config: Value =
        serde_yaml::from_str(&judge.read(&format!("{dir}/bootstrap-kubelet.conf"))?)?;
    let (server, token) = (
        config["clusters"][0]["cluster"]["server"].as_str(),
        config["users"][0]["user"]["token"].as_str(),
    );
    let (server, token) = server.zip(token).with_context(|| format!("{config:#}"))?;
    Ok([server.trim_end_matches('/').into(), token.into()])
}

/// `flags` are as in a unit.
fn settings_with(judge: &Guest, flags: &str) -> Result<Facts> {
    let quoted = Vec::from_iter(words(flags).iter().map(|word| quote(word)));
    Facts::of_kubelet_with(judge, &quoted.join(" "))
}

fn refuses(control: &ControlPlane, guest: &Guest) -> Result<()> {
    let good = format!("{JOIN} {}", control.join_arguments());
    guest.write(
        "/root/member.yaml",
        configuration(control, "v1beta4", json!({"controlPlane": {}})),
    )?;
    let (id, _) = TOKEN.split_once('.').context("the token has no ID")?;
    control.kubectl.wait_until_ready(&control.guest)?;
    for (line, words) in [
        (
            format!("{JOIN} --config /root/member.yaml"),
            &["control"][..],
        ),
        (format!("{good} --control-plane"), &["control-plane"]),
        ("nodeboot kubeadm init".into(), &["init"]),
        (
            good.replace(&control.ca_sha256, &"0".repeat(64)),
            &[&control.ca_sha256],
        ),
        (
            good.replace(TOKEN, &format!("{id}.{}", "z".repeat(16))),
            &["token", "sign"],
        ),
        (format!("{good} --node-name control"), &["control", "Ready"]),
    ] {
        guest.expect_refusal(&line, words)?;
    }
    Ok(())
}
