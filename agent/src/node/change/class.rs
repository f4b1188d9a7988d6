//! What a config would do to this node, going by its plan. No I/O.

use crate::config::NodeConfig;
use crate::config::class::Class;
use crate::config::hooks;
use crate::config::saved::Loaded;
use crate::engine::report::{Action, Report};
use crate::model::resource::{Kind, ResourceId};
use crate::model::{agent, join};
use crate::stored::files;

/// `plan` is that of `next`, and has been checked for what is refused.
pub fn of(current: &Loaded, next: &Loaded, plan: &Report) -> Class {
    // kubelet reads the bootstrap kubeconfig only to join. If it has to, the plan restarts it.
    let changes_nothing = plan.changes.iter().all(|change| {
        let is_file = |path| change.resource == ResourceId::new(Kind::File, path);
        let restarts_daemon =
            change.resource == agent::daemon() && change.action == Action::Restart;
        is_file(files::CONFIG.path) || is_file(join::BOOTSTRAP_KUBECONFIG) || restarts_daemon
    });
    // In a rotation, the daemon restarts kubelet.
    let reissues = current.trust.is_some() && current.trust != next.trust;
    let is_same_for_daemon = for_daemon(&current.config) == for_daemon(&next.config) && !reissues;
    if !plan.disruptions.is_empty() {
        Class::Disruptive
    } else if changes_nothing && is_same_for_daemon {
        Class::None
    } else {
        Class::Staged
    }
}

/// The settings that take effect through the daemon alone, and can do harm there.
fn for_daemon(config: &NodeConfig) -> NodeConfig {
    let mut part = NodeConfig {
        daemon: config.daemon.clone(),
        defaults: config.defaults,
        discovery: config.discovery.clone(),
        downloads: config.downloads.clone(),
        proxy: config.proxy.clone(),
        control_plane: config.control_plane.clone(),
        ..NodeConfig::default()
    };
    if let Some(plane) = &mut part.control_plane {
        (plane.rollout, plane.tokens) = Default::default();
        (part.cluster, part.etcd) = (config.cluster.clone(), config.etcd.clone());
    }
    part
}

/// Whether the plan runs a unit or a hook of the operator's, whose effects nodeboot cannot undo.
pub fn runs_own_units(next: &NodeConfig, plan: &Report) -> bool {
    let units = next.units.iter().map(|unit| unit.name.to_string());
    let mut own = units.chain(next.hooks.iter().map(|hook| hooks::unit_of(&hook.name)));
    own.any(|name| {
        let unit = ResourceId::unit(name);
        plan.changes.iter().any(|change| change.resource == unit)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::report::Change;
    use crate::node::change::identity::tests::loaded;

    fn class(next: &str, changed: &[&str]) -> Class {
        let files = [files::CONFIG.path].iter().chain(changed);
        let change = |path| Change::new(&ResourceId::new(Kind::File, path), Action::Update, "");
        let plan = Report {
            changes: files.map(change).collect(),
            ..Report::default()
        };
        of(&loaded(&[]), &loaded(&[next]), &plan)
    }

    #[test]
    fn only_what_touches_neither_the_node_nor_its_daemon_has_the_class_none() {
        let token = "cluster: {token: abcdef.0123456789abcdef}";
        assert_eq!(class(token, &[join::BOOTSTRAP_KUBECONFIG]), Class::None);
        assert_eq!(class("node: {pool: a}", &[]), Class::None);
        assert_eq!(class("node: {pool: a}", &["/etc/motd"]), Class::Staged);
        let check = "daemon: {checks: [{name: a, command: [/bin/false]}]}";
        assert_eq!(class(check, &[]), Class::Staged);
    }
}
