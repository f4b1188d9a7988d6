//! A client on the worker that keeps writing through its loopback balancer, and notes each write
//! that the API acknowledged.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::Cluster;
use crate::guest::Guest;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::payload::{Image, KUBERNETES};
use crate::wait::wait_for;

const POD_SCRIPT: &str = include_str!("../../guest-files/pod-writer.sh");
const OUTSIDE: &str = "write";
const IN_POD: &str = "pod-write";
const SCRIPT: &str = include_str!("../../guest-files/writer.sh");

#[derive(Clone, Copy, Debug)]
pub struct Write {
    pub number: u64,
    /// When it was acknowledged, in Unix seconds.
    pub at: f64,
}

pub struct Writer {
    guest: Guest,
    /// Of its directory in `/root`, of its unit or pod, and with a number of each ConfigMap.
    name: &'static str,
}

impl Writer {
    pub fn start(cluster: &Cluster) -> Result<Self> {
        Self::with_timeout(cluster, 1)
    }

    /// It gives each write `seconds`, which blurs the gaps but suits a busy cluster.
    pub fn with_timeout(cluster: &Cluster, seconds: u32) -> Result<Self> {
        Self::on(cluster.worker.clone(), &cluster.kubeconfig, seconds)
    }

    /// The same on any worker.
    pub fn on(guest: Guest, kubeconfig: &str, seconds: u32) -> Result<Self> {
        let writer = Self {
            guest,
            name: OUTSIDE,
        };
        writer.save(
            "ca.crt",
            kubeconfig,
            "/clusters/0/cluster/certificate-authority-data",
        )?;
        writer.take_certificate(kubeconfig)?;
        writer.guest.write("/root/writer/run", SCRIPT)?;
        writer.guest.run(&format!("cd /root/writer; touch acknowledged; systemd-run --quiet --unit writer --same-dir bash run {seconds}"))?;
        writer.wait_for_more().map(|()| writer)
    }

    /// A client in a pod, with its service account and the Service's address. Its times count from
    /// the host's boot.
    pub fn in_pod(lab: &Lab, kubectl: &Kubectl, node: &Guest) -> Result<Self> {
        let writer = Self {
            guest: node.clone(),
            name: IN_POD,
        };
        let dir = format!("/root/{}", writer.dir());
        node.upload(
            &lab.payload.kubernetes(KUBERNETES)?.join("kubectl"),
            &format!("{dir}/kubectl"),
        )?;
        node.write(&format!("{dir}/run"), POD_SCRIPT)?;
        node.write(&format!("{dir}/acknowledged"), "")?;
        kubectl.run("create role writer --verb=create --resource=configmaps")?;
        kubectl.run("create rolebinding writer --role=writer --serviceaccount=default:default")?;
        // kubectl needs the dynamic loader.
        let mounts = [
            ("writer", &*dir),
            ("lib", "/usr/lib"),
            ("lib64", "/usr/lib64"),
        ];
        let container = json!({
            "name": "writer",
            "image": Image::Busybox.name(),
            "command": ["sh", "/writer/run"],
            "volumeMounts": mounts.map(|(name, _)| json!({"name": name, "mountPath": format!("/{name}")})),
        });
        kubectl.apply(&json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "writer"},
            "spec": {
                "nodeName": node.name(),
                "terminationGracePeriodSeconds": 0,
                "containers": [container],
                "volumes": mounts.map(|(name, path)| json!({"name": name, "hostPath": {"path": path}})),
            },
        }))?;
        writer.wait_for_more().map(|()| writer)
    }

    fn dir(&self) -> String {
        format!("{}r", self.name)
    }

    fn save(&self, file: &str, kubeconfig: &str, pointer: &str) -> Result<()> {
        let config: Value = serde_yaml::from_str(kubeconfig)?;
        let data = config.pointer(pointer).and_then(Value::as_str);
        let data = data.with_context(|| format!("the kubeconfig has no {file}"))?;
        (self.guest).write(
            &format!("/root/writer/{file}"),
            BASE64_STANDARD.decode(data)?,
        )
    }

    pub fn take_certificate(&self, kubeconfig: &str) -> Result<()> {
        self.save(
            "new.crt",
            kubeconfig,
            "/users/0/user/client-certificate-data",
        )?;
        self.save("new.key", kubeconfig, "/users/0/user/client-key-data")?;
        (self
            .guest
            .run("cd /root/writer; mv new.crt client.crt; mv new.key client.key"))
        .map(drop)
    }

    /// Stops it, checks that no write is lost, and returns its longest time without one.
    pub fn finish(&self, kubectl: &Kubectl) -> Result<f64> {
        self.wait_for_more()?;
        match self.name {
            IN_POD => kubectl.run("delete pod writer")?,
            _ => self.guest.run("systemctl stop writer")?,
        };
        let writes = self.acknowledged()?;
        expect_listed_as(self.name, |arguments| kubectl.run(arguments), &writes)?;
        self.longest_gap_since(writes[0].at)
    }

    pub fn acknowledged(&self) -> Result<Vec<Write>> {
        let parse = |line: &str| {
            let (number, at) = line.split_once(' ')?;
            Some(Write {
                number: number.parse().ok()?,
                at: at.parse().ok()?,
            })
        };
        Ok(self
            .guest
            .read(&format!("/root/{}/acknowledged", self.dir()))?
            .lines()
            .filter_map(parse)
            .collect())
    }

    pub fn wait_for_more(&self) -> Result<()> {
        let before = self.acknowledged()?.len();
        wait_for("the client writes again", 180, || {
            ensure!(
                self.acknowledged()?.len() >= before + 10,
                "no write is acknowledged"
            );
            Ok(())
        })
    }

    /// The longest time without an acknowledged write since `start`, in seconds.
    pub fn longest_gap_since(&self, start: f64) -> Result<f64> {
        let times = self
            .acknowledged()?
            .into_iter()
            .map(|write| write.at)
            .filter(|at| *at > start);
        let times: Vec<_> = std::iter::once(start).chain(times).collect();
        let gaps = times.windows(2).map(|pair| pair[1] - pair[0]);
        gaps.reduce(f64::max)
            .context("nothing has been written since")
    }

    pub fn expect_none_lost(&self, cluster: &Cluster) -> Result<()> {
        self.wait_for_more()?;
        Self::expect_kept(cluster, &self.acknowledged()?)
    }

    pub fn expect_kept(cluster: &Cluster, writes: &[Write]) -> Result<()> {
        Self::expect_listed(|arguments| cluster.kubectl()?.run(arguments), writes)
    }

    pub fn expect_listed(kubectl: impl Fn(&str) -> Result<String>, writes: &[Write]) -> Result<()> {
        expect_listed_as(OUTSIDE, kubectl, writes)
    }
}

fn expect_listed_as(
    name: &str,
    kubectl: impl Fn(&str) -> Result<String>,
    writes: &[Write],
) -> Result<()> {
    let listed = wait_for("the writes are listed", 120, || {
        kubectl("get configmaps --output=name")
    })?;
    let names: BTreeSet<_> = listed.lines().collect();
    let lost: Vec<_> = writes
        .iter()
        .filter(|write| !names.contains(&*format!("configmap/{name}-{}", write.number)))
        .collect();
    ensure!(
        !writes.is_empty() && lost.is_empty(),
        "of {} acknowledged writes, these are lost: {lost:?}",
        writes.len()
    );
    Ok(())
}
