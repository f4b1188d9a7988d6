//! Adding a control-plane node to `controlPlane.members` in the config that its cluster holds.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::first_run::NodeFiles;
use crate::clients::cluster_config::Object;
use crate::clients::daemon::joining::Role;
use crate::cluster::joining::tokens;
use crate::config::control_plane::{MemberName, SECRET_FILES, SECRETS_DIR, SIGNING_KEY};
use crate::config::layer::Layer;
use crate::config::{Problems, yaml};
use crate::model::discovery::API_PORT;
use crate::node::layers;
use crate::pki::Issued;
use crate::setup::keys::ClusterCa;
use crate::setup::new_cluster::{with_header, written};
use crate::setup::publish::named;
use crate::setup::signing;
use crate::source::store::Changed;
use crate::source::trust::signature::SigningKey;
use crate::types::text_lossy;

pub struct NewMember {
    name: MemberName,
    /// Whether the cluster listed it before, as it does when a lost node is replaced.
    was_listed: bool,
    key: SigningKey,
    ca: ClusterCa,
}

pub fn name_is_taken(name: &MemberName) -> Problems {
    Problems::one(format!(
        "another machine is the control-plane node {name}; give this one its own host name or `controlPlane.member`"
    ))
}

impl NewMember {
    /// Adds the cluster's `keys` and the member's name to the node's `files`.
    pub fn prepare(
        name: MemberName,
        keys: &BTreeMap<String, String>,
        files: &mut NodeFiles,
    ) -> Result<Self> {
        let file = |name: &str| {
            keys.get(name)
                .cloned()
                .with_context(|| format!("the cluster sent no {name}"))
        };
        for name in SECRET_FILES.into_iter().chain([SIGNING_KEY]) {
            files
                .private
                .insert(format!("{SECRETS_DIR}/{name}"), file(name)?);
        }
        files.own["controlPlane"]["member"] = json!(name);
        let (certificate, key) = (file("ca.crt")?, file("ca.key")?);
        let mut member = Self {
            name,
            was_listed: false,
            key: SigningKey::from_pem(&file(SIGNING_KEY)?)?,
            ca: ClusterCa(Issued { certificate, key }),
        };
        let members = files
            .layers
            .get_mut(&Layer::Members)
            .context("the cluster lists no members")?;
        match member.added_to(members)? {
            Some(text) => *members = text,
            None => member.was_listed = true,
        }
        Ok(member)
    }

    /// The signed layer with this member. `None` if `text` has it.
    fn added_to(&self, text: &str) -> Result<Option<String>> {
        layers::verify(self.key.public(), &Layer::Members, text)?;
        let (config, mut sections) = written(vec![named("cluster:members", text)])?;
        let mut members = config.control_plane.unwrap_or_default().members;
        if members.contains(&self.name) {
            return Ok(None);
        }
        members.push(self.name.clone());
        sections["controlPlane"]["members"] = json!(members);
        let body = yaml::to_string(&with_header(&sections));
        signing::layer(&self.key, &Layer::Members, &body, Some(text)).map(Some)
    }

    /// Returns the layer as the cluster then has it. It also revokes the token, which `ps` shows.
    pub async fn add(&self, server: IpAddr, token_id: &str) -> Result<String> {
        let api = self
            .ca
            .connect(&format!("https://{}", SocketAddr::new(server, API_PORT)))?;
        let object = Object::config(&Layer::Members);
        tokens::delete(&api, Role::ControlPlane, token_id).await?;
        // Another machine may be joining too.
        loop {
            let seen = object.read(&api).await?;
            let present = text_lossy(seen.bytes.as_deref().unwrap_or_default());
            let text = match self.added_to(&present)? {
                Some(text) => text,
                None if self.was_listed => return Ok(present.into_owned()),
                None => bail!(name_is_taken(&self.name)),
            };
            match object.replace(&api, &seen, text.as_bytes()).await {
                Err(cause) if cause.is::<Changed>() => {}
                written => return written.map(|()| text),
            }
        }
    }
}
