//! A control-plane node's copy of the rotation.

use std::sync::Mutex;

use anyhow::{Context, Result};
use tokio::sync::Notify;

use crate::clients::daemon::keys::KeyState;
use crate::cluster::RESYNC;
use crate::config::control_plane::ControlPlane;
use crate::host::{Root, fs, saved};
use crate::logging::notice::Notice;
use crate::pki::key_files::Keys;
use crate::pki::rotation::Rotation;
use crate::pki::trust::SignedStatement;
use crate::types::{Location, Mode};

pub struct KeyService {
    root: Root,
    plane: ControlPlane,
    running: Keys,
    pub statement: Option<SignedStatement>,
    /// Of two commands that each propose a next step, only one gets it.
    writing: Mutex<()>,
    changed: Notify,
}

impl KeyService {
    pub fn new(root: &Root, plane: &ControlPlane, running: Keys) -> Result<Self> {
        Ok(Self {
            statement: SignedStatement::of(&running)?,
            root: root.clone(),
            plane: plane.clone(),
            running,
            writing: Mutex::default(),
            changed: Notify::new(),
        })
    }

    fn rotation(&self) -> Result<Option<Rotation>> {
        let saved = saved::read::<Rotation>(&self.root)?;
        Ok(saved.filter(|it| !it.is_older_than(&self.running)))
    }

    pub fn state(&self) -> Result<KeyState> {
        Ok(KeyState {
            member: self.plane.member().into(),
            members: self.plane.members(),
            source: self.plane.secrets.clone(),
            running: self.running.clone(),
            rotation: self.rotation()?,
        })
    }

    /// Keeps `offered` if it is newer than the node's own.
    pub fn offer(&self, offered: &Rotation) -> Result<KeyState> {
        let _writing = self.writing.lock().expect("not poisoned");
        if self.rotation()?.is_none_or(|own| own.step < offered.step) {
            saved::write(&self.root, offered)?;
            log::info!("received step {} of the key rotations", offered.step);
            self.changed.notify_one();
        }
        self.state()
    }

    /// Keeps the secrets directory up to date, and wakes this node's `poll` at each step.
    pub async fn run(&self, poll: &Notify) {
        let mut notice = Notice::default();
        loop {
            let updated = self.update_directory();
            notice.check(updated.context("the secrets directory keeps keys that are out of date"));
            // An older copy may be put back at any time.
            if tokio::time::timeout(RESYNC, self.changed.notified())
                .await
                .is_ok()
            {
                poll.notify_one();
            }
        }
    }

    /// The node does not depend on this, but whoever backs the directory up does.
    fn update_directory(&self) -> Result<()> {
        let (Location::Path(dir), Some(rotation)) = (&self.plane.secrets.0, self.rotation()?)
        else {
            return Ok(());
        };
        let read = |name: &String| Ok((name.clone(), self.root.text(dir.join(name))?));
        let present = Keys(self.running.0.keys().map(read).collect::<Result<_>>()?);
        for (name, text) in rotation.updates(&present) {
            fs::write(
                &self.root.follow(dir.join(name))?,
                text.as_bytes(),
                Mode::PRIVATE,
            )?;
        }
        Ok(())
    }
}
