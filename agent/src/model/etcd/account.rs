//! The user that etcd runs as, and the files that it is given.

use serde_json::Value;

use super::{DATA_ACCESS, UNIT};
use crate::config::files::Account;
use crate::facts::Facts;
use crate::model::Builder;
use crate::model::oneshot::{Oneshot, on_path, shell};
use crate::model::resource::{Command, ResourceId, Spec};
use crate::model::unit_file::UnitFile;
use crate::types::{AbsolutePath, Fragment, Known};

/// The user and its group, as `units/etcd.service` names them.
const NAME: &str = "etcd";
const OPERATORS_USERS: &str = "nodeboot-users.service";

/// Only etcd's own subdirectory, since the others are nodeboot's. The rest of the arguments are logs.
const TAKE_OVER: &str = concat!(
    r#"cd "$1"; shift; chown etcd:etcd .; chmod 0700 .; "#,
    r#"if test -e member; then chown -R etcd:etcd member/; fi; "#,
    r#"for log; do touch "$log"; chown -h etcd:etcd "$log"; done"#,
);

/// Adds the unit that creates the user, unless the machine or the config's `users` has it.
pub fn create(out: &mut Builder) -> ResourceId {
    let create = on_path(&["systemd-sysusers", "--inline", &format!("u {NAME} - etcd")]);
    let unit = Oneshot::new("etcd-user", "etcd's user", &[UNIT]).set("After", OPERATORS_USERS);
    let unit = unit.add(&[("ExecStart", create)], Vec::new(), Vec::new(), out);
    out.order(&ResourceId::unit(OPERATORS_USERS), &unit);
    unit
}

/// A tree has no such user yet, so there the machine's first run does this.
pub fn give_certificate(id: &ResourceId, user: &ResourceId, facts: &Facts, out: &mut Builder) {
    if facts.running
        && let Some(Spec::Certificate(certificate)) = out.get_mut(id).map(|it| &mut it.spec)
    {
        certificate.files.owner = Some(Account::known(NAME));
        out.order(user, id);
    }
}

/// Runs before every start, since data also comes from a restore, from an etcd that ran as root,
/// and on a volume from a machine where the user had another number.
pub fn take_over(data_dir: &AbsolutePath, settings: &Fragment) -> Command {
    let outputs = settings.get("log-outputs").and_then(Value::as_array);
    let outputs = outputs.into_iter().flatten().filter_map(Value::as_str);
    let logs = outputs.filter(|it| it.starts_with('/') && !it.starts_with("/dev/"));
    let arguments = Vec::from_iter([data_dir.as_str()].into_iter().chain(logs));
    shell(TAKE_OVER, &arguments)
}

/// Lets the unit's commands that run as root use the user's files, and gives the user nothing.
/// It is kept, since after a rollback nodeboot 0.1.0 runs etcd itself as root with no capability.
pub fn access_for_root(out: &mut Builder) -> ResourceId {
    let file = UnitFile::section("Service").set("CapabilityBoundingSet", "CAP_DAC_OVERRIDE");
    out.add_kept(file.at(DATA_ACCESS))
}
