//! A cluster from `nodeboot up` and the lines that it prints for `nodeboot join`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{CONTAINERD, control_plane_images};
use crate::agent::config_file;
use crate::guest::Guest;
use crate::kubeadm::tolerate_a_full_host;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::payload::{Image, REGISTRY};
use crate::process::{Outcome, Run};
use crate::wait::wait_for;

/// Where the first guest has the config of [`sections`].
pub const CONFIG: &str = "/root/lab.yaml";
pub const KUBECONFIG: &str = "/etc/nodeboot/admin.kubeconfig";

/// What the lab needs in place of upstream's versions and images.
pub fn sections(lab: &Lab) -> Result<Value> {
    let mut versions = lab.payload.versions(CONTAINERD)?;
    versions["etcd"] = json!(lab.payload.runtime(CONTAINERD)?.etcd);
    versions["mirrors"] = json!([]);
    Ok(json!({
        "versions": versions,
        "cluster": {"imageRepository": REGISTRY},
        "images": lab.payload.images(&control_plane_images())?,
        "controlPlane": {"coreDns": {"image": Image::CoreDns.name()}},
        "kubelet": {"config": tolerate_a_full_host()},
    }))
}

/// Gives `guest` the config, and returns the command that makes a cluster of it.
pub fn up_command(lab: &Lab, guest: &Guest, sections: &Value) -> Result<String> {
    let mut sections = sections.clone();
    // The daemon keeps its default intervals, unless they are given.
    sections["daemon"]["listen"] = json!("127.0.0.1:6446");
    guest.write(CONFIG, config_file(&sections)?)?;
    let mirror = lab.mirror.url("");
    Ok(format!(
        "nodeboot up --config {CONFIG} --mirror {mirror} --allow-http"
    ))
}

/// The line in `output` that joins a machine.
pub fn join_line(output: &str) -> Result<String> {
    let mut lines = output.lines().map(str::trim);
    let line = lines.find(|line| line.starts_with("sudo nodeboot join "));
    Ok(line
        .with_context(|| format!("no line joins a machine in: {output}"))?
        .into())
}

/// A new line for `join`, from a control-plane node.
pub fn new_join_line(node: &Guest, flags: &str) -> Result<String> {
    join_line(&node.type_in(&format!(
        "nodeboot token create --print-join-command {flags}"
    ))?)
}

pub fn kubectl(lab: &Lab, first: &Guest) -> Result<Kubectl> {
    Kubectl::new(lab, &first.read(KUBECONFIG)?)
}

impl Guest {
    /// Runs a line of nodeboot as an operator would type it, however that turns out.
    pub fn try_type_in(&self, line: &str) -> Result<Outcome> {
        // Commands in a guest are root's already.
        self.try_run(&format!(
            "{} --cloud none",
            line.trim_start_matches("sudo ")
        ))
    }

    /// Like `try_type_in`, for a line that must succeed. Returns its output.
    pub fn type_in(&self, line: &str) -> Result<String> {
        self.try_type_in(line)?
            .success(&format!("on {}, `{line}`", self.name()))
    }

    /// Runs a rotation to its end. It may take longer than one command in a guest may.
    pub fn rotate(&self, line: &str) -> Result<()> {
        let line = format!("{line} --timeout 400s");
        let ended = wait_for("the rotation ends", 1200, || {
            let outcome = self.try_run(&line)?;
            ensure!(outcome.code != Some(3), "{outcome:?}");
            Ok(outcome)
        })?;
        ended.success(&line).map(drop)
    }

    /// Fails unless the line exits with `code` and says the `words`.
    pub fn expect_exit(&self, line: &str, code: i32, words: &str) -> Result<()> {
        let outcome = self.try_type_in(line)?;
        ensure!(
            outcome.code == Some(code) && outcome.stderr.contains(words),
            "`{line}` should exit with {code} and say {words:?}: {outcome:?}"
        );
        Ok(())
    }

    /// Fails unless the line exits with 2, names all of `words`, and leaves every file as it was.
    pub fn expect_refusal(&self, line: &str, words: &[&str]) -> Result<()> {
        let before = self.changeable_files()?;
        let outcome = self.try_type_in(line)?;
        ensure!(
            outcome.code == Some(2) && words.iter().all(|word| outcome.stderr.contains(word)),
            "`{line}` should be refused with {words:?}: {outcome:?}"
        );
        let after = self.changeable_files()?;
        ensure!(
            after == before,
            "`{line}` was refused, but changed files:\n{}",
            differing_lines(&before, &after)
        );
        Ok(())
    }

    /// The files that `up` and `join` could touch on a blank guest, each with its time.
    fn changeable_files(&self) -> Result<String> {
        self.run(
            r"find /etc /opt /usr/local /var/cache /var/lib -xdev \( -path '/var/lib/systemd' -prune \) -o -printf '%p %T@\n' | sort",
        )
    }
}

/// The lines that only one of the texts has, marked as in a diff.
pub fn differing_lines(before: &str, after: &str) -> String {
    let [before, after] = [before, after].map(|it| BTreeSet::from_iter(it.lines()));
    let marked = |line: &&str| format!("{} {line}", if before.contains(line) { '-' } else { '+' });
    Vec::from_iter(before.symmetric_difference(&after).map(marked)).join("\n")
}

/// Starts a pod on `node` that serves its client's address and a large file, and a Service for it.
/// Both are named `web-NODE`.
pub fn serve(kubectl: &Kubectl, node: &Guest) -> Result<()> {
    let name = format!("web-{}", node.name());
    let script = format!(
        r#"mkdir -p /tmp/cgi-bin; echo Hello from {name} >/tmp/index.html; head -c 300000 /dev/zero >/tmp/large
        printf '#!/bin/sh\necho; echo "$REMOTE_ADDR"' >/tmp/cgi-bin/client; chmod +x /tmp/cgi-bin/client; httpd -p 8080 -h /tmp"#
    );
    kubectl.run_pod(&name, node, &script)?;
    kubectl
        .run(&format!("expose pod/{name} --port=80 --target-port=8080"))
        .map(drop)
}

/// Runs a script in the pod that [`serve`] put on `node`.
pub fn in_pod(kubectl: &Kubectl, node: &Guest, script: &str) -> Result<String> {
    let pod = format!("web-{}", node.name());
    kubectl
        .command()
        .args(["exec", &pod, "--", "sh", "-ec", script])
        .run()
}

fn pod_addresses(kubectl: &Kubectl, node: &Guest) -> Result<Vec<String>> {
    let pod = kubectl.get(&format!("pod/web-{}", node.name()))?;
    let all = pod["status"]["podIPs"].as_array().into_iter().flatten();
    Ok(all
        .filter_map(|it| Some(it["ip"].as_str()?.into()))
        .collect())
}

/// The pod on `from` reaches that on `to` by its Service's name. It also reaches each of its
/// addresses, unmasked and with full-size packets. Returns how many addresses those were.
pub fn expect_reach(kubectl: &Kubectl, from: &Guest, to: &Guest) -> Result<usize> {
    let name = format!("web-{}", to.name());
    wait_for(
        &format!("the pod on {} reaches {name}", from.name()),
        240,
        || {
            let (own, theirs) = (pod_addresses(kubectl, from)?, pod_addresses(kubectl, to)?);
            let mut script = format!(
                "timeout 5 wget -qO - http://{name}.default.svc.cluster.local | grep -x 'Hello from {name}'"
            );
            for (own, address) in own.iter().zip(&theirs) {
                let (host, headers) = match address.contains(':') {
                    true => (format!("[{address}]"), 48),
                    false => (address.clone(), 28),
                };
                script += &format!(
                    "; timeout 5 wget -qO - http://{host}:8080/cgi-bin/client | grep -F '{own}]'
                 test $(timeout 20 wget -qO - http://{host}:8080/large | wc -c) = 300000
                 ping -c 1 -W 5 -s $(($(cat /sys/class/net/eth0/mtu) - {headers})) {address}"
                );
            }
            in_pod(kubectl, from, &script).map(|_| theirs.len())
        },
    )
}

/// A tunnel with too large an MTU still works, since the node then splits each full packet in two.
pub fn expect_no_fragments(node: &Guest) -> Result<()> {
    node.expect(
        "nstat -asz IpFragCreates Ip6FragCreates | awk '/Frag/ { n += $2 } END { print n }'",
        "0",
    )
}
