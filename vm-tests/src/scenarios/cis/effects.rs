//! That the settings which the checks read do what they say.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::guest::Guest;
use crate::kubectl::Kubectl;
use crate::payload::Image;

const AUDIT_LOG: &str = "/var/log/kubernetes/audit/audit.log";
const ETCD_CLIENT: &str = "/etc/kubernetes/pki/apiserver-etcd-client";

pub fn etcd_is_confined(node: &Guest) -> Result<()> {
    node.expect("ps -C etcd -o user=,group= | xargs", "etcd etcd")?;
    node.expect(
        "awk '/^CapPrm/ { print $2 }' /proc/$(pgrep -x etcd)/status",
        "0000000000000000",
    )?;
    let as_etcd = "setpriv --reuid etcd --regid etcd --clear-groups";
    let keys = format!("{as_etcd} grep -rls 'PRIVATE KEY' /etc /var/lib/nodeboot | sort | xargs");
    node.expect(
        &format!("{keys} || true"),
        "/etc/etcd/pki/peer.key /etc/etcd/pki/server.key",
    )?;
    for port in [2379, 2380] {
        let ask = format!(
            "curl -sf --http1.1 --cacert /etc/kubernetes/pki/etcd/ca.crt https://127.0.0.1:{port}/version"
        );
        node.run(&format!(
            "{ask} --cert {ETCD_CLIENT}.crt --key {ETCD_CLIENT}.key"
        ))?;
        let code = node.try_run(&ask)?.code;
        ensure!(code != Some(0), "port {port} needs no certificate");
    }
    Ok(())
}

/// Go's own defaults have these CBC suites.
pub fn weak_ciphers_are_refused(node: &Guest) -> Result<()> {
    for port in [2379, 2380, 6443, 10250, 10257, 10259] {
        let connects = |suite: &str| {
            let outcome = node.try_run(&format!(
                "openssl s_client -connect 127.0.0.1:{port} -tls1_2 -cert {ETCD_CLIENT}.crt \
                 -key {ETCD_CLIENT}.key -cipher ECDHE-ECDSA-{suite}:ECDHE-RSA-{suite} </dev/null"
            ))?;
            anyhow::Ok(outcome.stdout.contains("Cipher is ECDHE"))
        };
        ensure!(connects("AES128-GCM-SHA256")?, "port {port} refuses GCM");
        ensure!(!connects("AES128-SHA")?, "port {port} accepts CBC");
    }
    Ok(())
}

pub fn metrics_stay_local(node: &Guest) -> Result<()> {
    let listeners = "ss -Hltn '( sport = 10249 or sport = 10257 or sport = 10259 )'";
    node.expect(
        &format!("{listeners} | awk '{{ print $4 }}' | sort | xargs"),
        "127.0.0.1:10249 127.0.0.1:10257 127.0.0.1:10259",
    )
}

pub fn requests_are_audited(kubectl: &Kubectl, node: &Guest) -> Result<()> {
    kubectl.run("create secret generic audited --from-literal=word=swordfish")?;
    kubectl.run("get secret audited")?;
    let entries = format!(r#"grep '"name":"audited"' {AUDIT_LOG} | grep '"verb":"get"'"#);
    node.wait_for("the read is logged", 30, &entries)?;
    let log = node.read(AUDIT_LOG)?;
    ensure!(!log.contains("c3dvcmRmaXNo"), "a Secret's value is logged");
    for line in log.lines() {
        // The last one may be half written.
        let Ok(entry) = serde_json::from_str::<Value>(line) else {
            continue;
        };
        let is_noise = entry["requestURI"] == "/readyz"
            || entry["objectRef"]["resource"] == "leases" && entry["verb"] == "update";
        ensure!(entry["level"] == "Metadata" && !is_noise, "{entry}");
    }
    Ok(())
}

/// What `hardening: cis` changes for a workload.
#[derive(Debug, PartialEq)]
pub struct Limits {
    refuses_privileged_pods: bool,
    refuses_external_ips: bool,
    filters_system_calls: bool,
    has_short_tokens: bool,
}

impl Limits {
    pub fn all(on: bool) -> Self {
        Self {
            refuses_privileged_pods: on,
            refuses_external_ips: on,
            filters_system_calls: on,
            has_short_tokens: on,
        }
    }

    /// Starts a pod with this name to find out.
    pub fn observe(kubectl: &Kubectl, node: &Guest, name: &str) -> Result<Self> {
        let claims = "cut -d. -f2 /var/run/secrets/kubernetes.io/serviceaccount/token | tr _- /+";
        let script = format!(
            r#"echo "$(grep ^Seccomp_filters: /proc/self/status) $({claims} | base64 -d 2>/dev/null)""#
        );
        kubectl.run_pod(name, node, &script)?;
        let seen = kubectl.logs(name)?;
        let number = |after: &str| {
            let (_, rest) = seen.split_once(after)?;
            let digits = rest
                .trim_start()
                .split(|c: char| !c.is_ascii_digit())
                .next();
            digits?.parse::<u64>().ok()
        };
        let number = |after| number(after).with_context(|| format!("no {after} in {seen}"));
        // The guest itself may run under a filter.
        let inherited = node.run("awk '/^Seccomp_filters:/ { print $2 }' /proc/1/status")?;

        let container = json!({"name": "a", "image": Image::Busybox.name(), "securityContext": {"privileged": true}});
        let pod = json!({"nodeName": "nowhere", "containers": [container]});
        let service = json!({"ports": [{"port": 80}], "externalIPs": ["192.0.2.1"]});
        let refuses = |kind: &str, spec: Value, reason: &str| {
            let metadata = json!({"name": format!("{name}-tried")});
            let object =
                json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec});
            match kubectl.apply(&object) {
                Err(cause) if format!("{cause:#}").contains(reason) => Ok(true),
                outcome => outcome.map(|()| false),
            }
        };
        Ok(Self {
            refuses_privileged_pods: refuses("Pod", pod, "violates PodSecurity")?,
            refuses_external_ips: refuses("Service", service, "external IPs")?,
            filters_system_calls: number("Seccomp_filters:")? > inherited.parse()?,
            has_short_tokens: number("\"exp\":")? - number("\"iat\":")? < 2 * 3600,
        })
    }
}
