//! Keeping generations on disk: starting one, judging it, and collecting the old ones.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};

use super::history::{Generation, History, Moment, Standing};
use super::{Agent, loading, memo};
use crate::assets::Cache;
use crate::config::saved::Loaded;
use crate::config::values::{Digest, Mode, Sha256};
use crate::engine;
use crate::facts::{AgentBinary, Facts};
use crate::host::lock::RunLock;
use crate::host::{fs, kernel, saved};
use crate::source::Deadline;

const FOLDER: &str = "/var/lib/nodeboot/generations";
const INDEX: &str = "/var/lib/nodeboot/generations/index.json";
/// A nodeboot that is known to work. The daemon's unit runs it when the daemon fails.
const GUARD: &str = "/var/lib/nodeboot/generations/nodeboot";
/// How long a download that nothing pins stays, since a change may be waiting to use it.
const STRAY_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

fn copy_path(number: u64) -> String {
    format!("{FOLDER}/{number}.json")
}

fn now() -> Moment {
    Moment {
        boot: kernel::boot_id(),
        uptime: kernel::uptime(),
    }
}

pub fn digest(loaded: &Loaded) -> Sha256 {
    Sha256::of(loaded.to_saved().as_bytes())
}

impl Agent {
    pub fn history(&self) -> Result<History> {
        let history = memo::read(&self.root, INDEX);
        let history =
            history.context("move it aside, and the next `apply` starts a new history")?;
        Ok(history.unwrap_or_default())
    }

    pub(super) fn save_history(&self, history: &History, _: &RunLock) -> Result<()> {
        memo::write(&self.root, INDEX, history)
    }

    /// A generation's config. Only one that runs the daemon comes with what it refers to.
    pub fn config_of(&self, generation: &Generation) -> Result<Loaded> {
        let (number, locations) = (generation.number, generation.scope.0.join(", "));
        let bytes = self.root.read(copy_path(number))?.with_context(|| {
            format!(
                "generation {number} has secrets and no daemon, so the node kept no copy of it; \
                 it came from {locations}"
            )
        })?;
        let loaded = Loaded::from_saved(&bytes, &copy_path(number))?;
        loading::conceal_secrets(&loaded);
        Ok(loaded)
    }

    /// The config that the node is to match.
    pub fn in_force(&self) -> Result<Loaded> {
        match self.history()?.current() {
            Some(generation) => self.config_of(generation),
            None => self.saved(),
        }
    }

    /// Puts `loaded` in force, before anything changes for its sake.
    pub(super) fn begin_generation(
        &self,
        loaded: &Loaded,
        facts: &Facts,
        downloads: BTreeSet<Digest>,
        lock: &RunLock,
    ) -> Result<()> {
        let (mut history, digest) = (self.history()?, digest(loaded));
        if history.current().is_some_and(|ours| ours.digest == digest) {
            return Ok(());
        }
        let (number, daemon) = (history.next_number(), loaded.config.has_daemon());
        let path = self.root.follow(copy_path(number))?;
        fs::create_folder(fs::parent(&path), Mode::PRIVATE_FOLDER)?;
        let copy = match daemon {
            true => Some(loaded.to_saved()),
            false => loaded.to_saved_without_secrets(),
        };
        match copy {
            Some(copy) => fs::write(&path, copy.as_bytes(), Mode::PRIVATE)?,
            None => fs::remove(&path)?,
        }
        if history
            .current()
            .is_some_and(|ours| ours.daemon && ours.standing == Standing::Good)
        {
            self.keep_guard(facts)?;
        }
        history.begin(Generation {
            number,
            digest,
            applied: saved::now(),
            scope: loaded.scope.clone(),
            daemon,
            downloads,
            standing: Standing::Applying,
        });
        history.trial = Some(now());
        self.save_history(&history, lock)
    }

    fn keep_guard(&self, facts: &Facts) -> Result<()> {
        let installed = self.root.follow(match &facts.agent {
            AgentBinary::Installed(path) => path.clone(),
            AgentBinary::Loose { .. } => AgentBinary::home(&facts.os),
        })?;
        match self.root.is_live() && installed.exists() {
            true => fs::copy(&installed, &self.root.follow(GUARD)?),
            false => Ok(()),
        }
    }

    /// Notes that a run has applied all of the generation in force, and collects old ones.
    pub(super) fn note_applied(&self, loaded: &Loaded, lock: &RunLock) -> Result<()> {
        let mut history = self.history()?;
        let Some(current) = history
            .current()
            .filter(|g| g.standing == Standing::Applying)
        else {
            return Ok(());
        };
        if current.daemon && self.root.is_live() {
            history.set_standing(Standing::OnTrial);
            history.trial = Some(now());
        } else {
            history.set_standing(Standing::Good);
            history.trial = None;
        }
        let old = history.collect(loaded.config.daemon.generations.into());
        self.save_history(&history, lock)?;
        for generation in &old {
            fs::remove(&self.root.follow(copy_path(generation.number))?)?;
        }
        let downloads =
            |list: &[Generation]| list.iter().flat_map(|g| g.downloads.clone()).collect();
        let mut pinned: BTreeSet<_> = downloads(&history.generations);
        pinned.extend(engine::installed_downloads(&self.root)?);
        Cache::new(self.root.clone()).collect(&pinned, &downloads(&old), STRAY_LIFETIME)
    }

    /// Gives an unproven generation its whole time again.
    pub(super) fn restart_trial(&self, lock: &RunLock) -> Result<()> {
        let mut history = self.history()?;
        history.trial = history.trial.map(|_| now());
        self.save_history(&history, lock)
    }

    /// How long the generation in force has been unproven. A reboot starts its time again.
    pub async fn trial_age(&self, history: &History, deadline: Deadline) -> Result<Duration> {
        let now = now();
        match &history.trial {
            Some(trial) if trial.boot == now.boot => Ok(now.uptime.saturating_sub(trial.uptime)),
            _ => (self.restart_trial(&self.lock(deadline).await?)).map(|()| Duration::ZERO),
        }
    }

    /// Ends the trial of generation `number` well, unless another is in force by now.
    pub async fn confirm(&self, number: u64, deadline: Deadline) -> Result<()> {
        let lock = self.lock(deadline).await?;
        let mut history = self.history()?;
        if history
            .current()
            .is_some_and(|g| g.number == number && g.standing == Standing::OnTrial)
        {
            history.set_standing(Standing::Good);
            history.trial = None;
            self.save_history(&history, &lock)?;
            fs::remove(&self.root.follow(GUARD)?)?;
        }
        Ok(())
    }
}
