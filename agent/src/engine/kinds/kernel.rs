//! Modules, sysctls and swap in the running kernel.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use super::Verdict;
use crate::config::kernel::SysctlKey;
use crate::engine::report::Action;
use crate::engine::run::Run;
use crate::host::kernel::{self, BootSetting};
use crate::model::resource::{Kind, Module, Need, Resource, ResourceId, Sysctl};

/// An optional resource's failure is only a warning.
fn tolerate(run: &Run, resource: &Resource, need: Need, outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(cause) if need == Need::Optional => {
            run.warn_about(&resource.id, &format!("{cause:#}"));
            Ok(())
        }
        outcome => outcome,
    }
}

pub fn observe_module(run: &Run, resource: &Resource, module: &Module) -> Verdict {
    match kernel::has_module(&module.name) || run.is_settled(&settled_as(resource, module)) {
        true => Verdict::Unchanged,
        false => Verdict::change(resource, Action::Create, "load it"),
    }
}

/// An optional module that failed is not settled for a config that requires it.
fn settled_as(resource: &Resource, module: &Module) -> crate::model::resource::ResourceId {
    let mut id = resource.id.clone();
    if module.need == Need::Optional {
        id.name.push('?');
    }
    id
}

pub async fn load_module(run: &Run, resource: &Resource, module: &Module) -> Result<()> {
    let loaded = kernel::load_module(&module.name, run.deadline).await;
    tolerate(run, resource, module.need, loaded)?;
    // An alias, or an optional module that is missing, would otherwise be tried by every run.
    match kernel::has_module(&module.name) {
        true => Ok(()),
        false => run.settle(&settled_as(resource, module)),
    }
}

pub fn warn_if_overridden(run: &Run, sysctl: &Sysctl, at_boot: &HashMap<SysctlKey, BootSetting>) {
    let name = |path: &str| path.rsplit('/').next().map(String::from);
    if let Some(BootSetting { file, value }) = at_boot.get(&sysctl.key)
        && name(file) > name(sysctl.file.as_str())
        && !kernel::same_value(value, &sysctl.value)
    {
        let message = format!("{file} overrides it with {value} at boot; remove it there");
        run.warn_about(&ResourceId::new(Kind::Sysctl, &sysctl.key), &message);
    }
}

/// `modules_pending` says that keys may yet appear.
pub fn observe_sysctl(
    run: &Run,
    resource: &Resource,
    sysctl: &Sysctl,
    modules_pending: bool,
) -> Result<Verdict> {
    let current = kernel::sysctl(&sysctl.key)?;
    if current
        .as_ref()
        .is_some_and(|now| kernel::same_value(now, &sysctl.value))
    {
        return Ok(Verdict::Unchanged);
    }
    let may_appear = current.is_none() && modules_pending;
    if sysctl.need == Need::Optional && !may_appear && !kernel::can_set_sysctl(&sysctl.key) {
        let reason = if current.is_some() {
            "it is read-only here"
        } else {
            "this kernel has no such key"
        };
        run.warn_about(&resource.id, &format!("not set, since {reason}"));
        return Ok(Verdict::Unchanged);
    }
    let detail = format!(
        "{} to {}",
        current.as_deref().unwrap_or("absent"),
        sysctl.value
    );
    Ok(Verdict::change(resource, Action::Update, detail))
}

pub fn set_sysctl(run: &Run, resource: &Resource, sysctl: &Sysctl) -> Result<()> {
    const ABSENT: &str =
        "this kernel has no such key; check its spelling, or add its module to `modules`";
    let set = || {
        kernel::sysctl(&sysctl.key)?.context(ABSENT)?;
        kernel::set_sysctl(&sysctl.key, &sysctl.value)?;
        let now = kernel::sysctl(&sysctl.key)?.context(ABSENT)?;
        ensure!(
            kernel::same_value(&now, &sysctl.value),
            "it was set to `{}`, but reads back as `{now}`; write it that way",
            sysctl.value
        );
        Ok(())
    };
    tolerate(run, resource, sysctl.need, set())
}

pub fn observe_swap(resource: &Resource) -> Result<Verdict> {
    Ok(match kernel::swaps()? {
        swaps if swaps.is_empty() => Verdict::Unchanged,
        swaps => Verdict::change(resource, Action::Stop, swaps.join(", ")),
    })
}

pub fn swap_off() -> Result<()> {
    kernel::swaps()?
        .iter()
        .try_for_each(|path| kernel::swap_off(path))
}
