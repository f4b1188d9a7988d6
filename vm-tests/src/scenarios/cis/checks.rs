//! The scored checks of the CIS Kubernetes Benchmark 1.12, at the paths where kube-bench looks.

use anyhow::Result;

use super::node::{Files, Flags};
use crate::guest::Guest;

/// A check's number, and whether it passes.
pub type Check = (&'static str, bool);

pub fn of_control_plane(guest: &Guest) -> Result<Vec<Check>> {
    let etcd_flags = Flags::of(guest, "etcd")?;
    let parts = [
        files(guest, &etcd_flags)?,
        api_server(&Flags::of(guest, "kube-apiserver")?),
        controllers(
            &Flags::of(guest, "kube-controller-manager")?,
            &Flags::of(guest, "kube-scheduler")?,
        ),
        etcd(&etcd_flags),
        of_worker(guest)?,
    ];
    Ok(parts.concat())
}

fn files(guest: &Guest, etcd: &Flags) -> Result<Vec<Check>> {
    let at = |path: &str| Files::first(guest, &[&format!("/etc/kubernetes/{path}")]);
    let etcd_settings = [
        "/etc/kubernetes/manifests/etcd.yaml",
        "/etc/etcd/etcd.conf",
        "/usr/lib/systemd/system/etcd.service",
    ];
    let admins = "/etc/kubernetes/{admin,super-admin}.conf";
    let private = [
        ("1.1.1", "1.1.2", at("manifests/kube-apiserver.yaml")?),
        (
            "1.1.3",
            "1.1.4",
            at("manifests/kube-controller-manager.yaml")?,
        ),
        ("1.1.5", "1.1.6", at("manifests/kube-scheduler.yaml")?),
        ("1.1.7", "1.1.8", Files::first(guest, &etcd_settings)?),
        ("1.1.13", "1.1.14", Files::find(guest, admins)?),
        ("1.1.15", "1.1.16", at("scheduler.conf")?),
        ("1.1.17", "1.1.18", at("controller-manager.conf")?),
    ];
    let mut checks = Vec::new();
    for (mode, owner, files) in private {
        checks.push((mode, files.allow_at_most(0o600)));
        checks.push((owner, files.belong_to("root")));
    }
    let data = etcd.get("data-dir").unwrap_or("/var/lib/etcd/default.etcd");
    let data = Files::first(guest, &[data])?;
    let pki = Files::find(guest, "/etc/kubernetes/pki/")?;
    checks.extend([
        ("1.1.11", data.allow_at_most(0o700)),
        ("1.1.12", data.belong_to("etcd")),
        ("1.1.19", pki.belong_to("root")),
    ]);
    Ok(checks)
}

#[rustfmt::skip]
fn api_server(flags: &Flags) -> Vec<Check> {
    let (enabled, disabled) = ("enable-admission-plugins", "disable-admission-plugins");
    let mode = "authorization-mode";
    vec![
        ("1.2.2", !flags.has(&["token-auth-file"])),
        ("1.2.4", flags.has(&["kubelet-client-certificate", "kubelet-client-key"])),
        ("1.2.5", flags.has(&["kubelet-certificate-authority"])),
        ("1.2.6", flags.has(&[mode]) && !flags.lists(mode, "AlwaysAllow")),
        ("1.2.7", flags.lists(mode, "Node")),
        ("1.2.8", flags.lists(mode, "RBAC")),
        ("1.2.10", !flags.lists(enabled, "AlwaysAdmit")),
        ("1.2.12", !flags.lists(disabled, "ServiceAccount")),
        ("1.2.13", !flags.lists(disabled, "NamespaceLifecycle")),
        ("1.2.14", flags.lists(enabled, "NodeRestriction")),
        ("1.2.15", flags.is("profiling", "false")),
        ("1.2.16", flags.has(&["audit-log-path"])),
        ("1.2.17", flags.is_at_least("audit-log-maxage", 30)),
        ("1.2.18", flags.is_at_least("audit-log-maxbackup", 10)),
        ("1.2.19", flags.is_at_least("audit-log-maxsize", 100)),
        ("1.2.21", flags.is_unset_or("service-account-lookup", "true")),
        ("1.2.22", flags.has(&["service-account-key-file"])),
        ("1.2.23", flags.has(&["etcd-certfile", "etcd-keyfile"])),
        ("1.2.24", flags.has(&["tls-cert-file", "tls-private-key-file"])),
        ("1.2.25", flags.has(&["client-ca-file"])),
        ("1.2.26", flags.has(&["etcd-cafile"])),
        ("1.2.30", flags.is("service-account-extend-token-expiration", "false")),
    ]
}

#[rustfmt::skip]
fn controllers(manager: &Flags, scheduler: &Flags) -> Vec<Check> {
    let own_accounts = manager.get("use-service-account-credentials");
    vec![
        ("1.3.2", manager.is("profiling", "false")),
        ("1.3.3", own_accounts.is_some_and(|it| it != "false")),
        ("1.3.4", manager.has(&["service-account-private-key-file"])),
        ("1.3.5", manager.has(&["root-ca-file"])),
        ("1.3.6", !manager.lists("feature-gates", "RotateKubeletServerCertificate=false")),
        ("1.3.7", manager.is_unset_or("bind-address", "127.0.0.1")),
        ("1.4.1", scheduler.is("profiling", "false")),
        ("1.4.2", scheduler.is_unset_or("bind-address", "127.0.0.1")),
    ]
}

/// Stricter than kube-bench, since with a config file etcd ignores its flags.
fn etcd(flags: &Flags) -> Vec<Check> {
    let checks = [
        ("2.1", flags.has(&["cert-file", "key-file"])),
        ("2.2", flags.is("client-cert-auth", "true")),
        ("2.3", flags.is_unset_or("auto-tls", "false")),
        ("2.4", flags.has(&["peer-cert-file", "peer-key-file"])),
        ("2.5", flags.is("peer-client-cert-auth", "true")),
        ("2.6", flags.is_unset_or("peer-auto-tls", "false")),
    ];
    let are_read = !flags.has(&["config-file"]);
    checks.map(|(id, passes)| (id, passes && are_read)).into()
}

/// A control-plane node has these too.
pub fn of_worker(guest: &Guest) -> Result<Vec<Check>> {
    let units = [
        "/etc/systemd/system/kubelet.service.d/10-kubeadm.conf",
        "/etc/systemd/system/kubelet.service",
    ];
    let unit = Files::first(guest, &units)?;
    let kubeconfig = Files::first(guest, &["/etc/kubernetes/kubelet.conf"])?;
    let path = "/var/lib/kubelet/config.yaml";
    let config = Files::first(guest, &[path])?;
    let settings = serde_yaml::from_str(&guest.read(path)?)?;
    let (kubelet, proxy) = (
        Flags::of(guest, "kubelet")?,
        Flags::of(guest, "kube-proxy")?,
    );
    let get = |flag, pointer| kubelet.or_setting(flag, &settings, pointer);
    let anonymous = get("anonymous-auth", "/authentication/anonymous/enabled");
    let mode = get("authorization-mode", "/authorization/mode");
    let client_ca = get("client-ca-file", "/authentication/x509/clientCAFile");
    let chains = get("make-iptables-util-chains", "/makeIPTablesUtilChains");
    let rotates = get("rotate-certificates", "/rotateCertificates");
    let metrics = proxy.get("metrics-bind-address");
    Ok(vec![
        ("4.1.1", unit.allow_at_most(0o600)),
        ("4.1.2", unit.is_missing() || unit.belong_to("root")),
        ("4.1.5", kubeconfig.allow_at_most(0o600)),
        ("4.1.6", kubeconfig.belong_to("root")),
        ("4.1.9", config.allow_at_most(0o600)),
        ("4.1.10", config.belong_to("root")),
        ("4.2.1", anonymous.is_some_and(|it| it == "false")),
        ("4.2.2", mode.is_some_and(|it| it != "AlwaysAllow")),
        ("4.2.3", client_ca.is_some_and(|it| !it.is_empty())),
        ("4.2.6", chains.is_none_or(|it| it == "true")),
        ("4.2.10", rotates.is_none_or(|it| it == "true")),
        ("4.3.1", metrics.is_none_or(|it| it.contains("127.0.0.1"))),
    ])
}
