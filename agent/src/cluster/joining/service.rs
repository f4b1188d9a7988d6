//! What a control-plane node's daemon gives to nodes: their config, downloads, and the keys.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Mutex, MutexGuard};
use std::time::SystemTime;

use anyhow::{Context, Result};
use tokio::sync::{Notify, Semaphore};

use super::tokens;
use crate::assets::Cache;
use crate::clients::cluster_config::{self, Layers, Object, SELECTOR};
use crate::clients::daemon::joining::{
    AssetRequest, ConfigRequest, JoinRequest, Role, Texts, Verdict, Welcome,
};
use crate::clients::kubernetes::{Kubernetes, SECRETS};
use crate::cluster::controllers::node_names;
use crate::cluster::{RESYNC, RETRY};
use crate::config::control_plane::{SECRET_FILES, SECRETS_DIR, SIGNING_KEY};
use crate::config::layer::Layer;
use crate::config::saved::Loaded;
use crate::host::Root;
use crate::logging::notice::Notice;
use crate::model::control_plane;
use crate::node::layers;
use crate::pki::token::BootstrapToken;
use crate::pki::{Authority, Issued, pem};
use crate::source::trust::signature::PublicKey;
use crate::types::Sha256;

/// Anybody can have a token looked up, and must not be able to flood the API server.
const CONCURRENT_LOOKUPS: usize = 4;

/// Who a client is, by its certificate.
#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    Anonymous,
    Kubelet,
    ControlPlane,
    /// An operator's command that rotates the keys.
    KeyHolder,
}

pub struct JoinService {
    root: Root,
    signer: PublicKey,
    ca: Issued,
    keys: BTreeMap<String, String>,
    /// As they were last read, so that they are served while the API is down.
    layers: Mutex<Layers>,
    lookups: Semaphore,
}

/// A refusal, with its cause.
type Refusal = String;

impl JoinService {
    /// `None` unless this is a control-plane node of a cluster that holds its nodes' config.
    pub fn new(root: &Root, loaded: &Loaded, ca: Issued) -> Result<Option<Self>> {
        let (Some(signer), Some(plane)) = (layers::signer(loaded), &loaded.config.control_plane)
        else {
            return Ok(None);
        };
        let key = |name: &str| Some((name.into(), plane.secret(name, &loaded.secrets)?));
        Ok(Some(Self {
            layers: Mutex::new(layers::read_all(root, signer)?),
            keys: SECRET_FILES.into_iter().filter_map(key).collect(),
            lookups: Semaphore::new(CONCURRENT_LOOKUPS),
            root: root.clone(),
            signer,
            ca,
        }))
    }

    fn layers(&self) -> MutexGuard<'_, Layers> {
        self.layers.lock().expect("not poisoned")
    }

    fn connect(&self) -> Result<Kubernetes> {
        let Issued { certificate, key } = &self.ca;
        let (server, signer) = (
            control_plane::local_url(),
            Authority::load(certificate, key)?,
        );
        Kubernetes::as_admin(&server, "nodeboot:joining", certificate, &signer)
    }

    /// Keeps the layers as the cluster has them, and wakes this node's `poll` when they change.
    pub async fn run(&self, poll: &Notify) {
        let mut notice = Notice::default();
        loop {
            let round = async {
                let (api, before) = (self.connect()?, self.layers().clone());
                let version = self.synchronise(&api).await?;
                if *self.layers() != before {
                    poll.notify_one();
                }
                api.changed(&SECRETS, &SELECTOR, &version, RESYNC).await;
                anyhow::Ok(())
            };
            if let Err(cause) = round.await {
                notice.say(
                    log::Level::Info,
                    format!("the cluster's config waits: {cause:#}"),
                );
                tokio::time::sleep(RETRY).await;
            }
            tokio::time::sleep(RETRY / 4).await;
        }
    }

    /// The newer copy of each layer wins. So the cluster gets its first config from the disk, and
    /// gets back what was deleted, damaged or lost in a restore. Returns the resource version.
    async fn synchronise(&self, api: &Kubernetes) -> Result<String> {
        let serial = |layer: &Layer, text: &str| layers::verify(self.signer, layer, text).ok();
        let (stored, version) = cluster_config::list(api).await?;
        let on_disk = layers::read_all(&self.root, self.signer)?;
        let newest = {
            let mut newest = self.layers();
            for (layer, text) in on_disk.iter().chain(&stored) {
                let held = newest.get(layer);
                if held != Some(text) && serial(layer, text) > held.and_then(|it| serial(layer, it))
                {
                    newest.insert(layer.clone(), text.clone());
                }
            }
            newest.clone()
        };
        for (layer, text) in &newest {
            if !Layer::OF_CONTROL_PLANE.contains(layer) && on_disk.get(layer) != Some(text) {
                layers::keep_for_workers(&self.root, layer, text)?;
            }
        }
        for (layer, text) in newest.iter().filter(|it| stored.get(it.0) != Some(it.1)) {
            let object = Object::config(layer);
            let seen = object.read(api).await?;
            let present = seen.bytes.as_deref().map(String::from_utf8_lossy);
            if present.and_then(|it| serial(layer, &it)) < serial(layer, text) {
                object.replace(api, &seen, text.as_bytes()).await?;
                log::info!("stored the config for `{layer}` in the cluster");
            }
        }
        Ok(version)
    }

    async fn look_up(&self, token: &str) -> Result<Result<(Kubernetes, Role), Refusal>> {
        let Ok(given) = token.parse::<BootstrapToken>() else {
            return Ok(Err("the token is malformed".into()));
        };
        let _permit = self.lookups.acquire().await?;
        let api = self.connect()?;
        let Some(stored) = tokens::find(&api, &given.id).await? else {
            return Ok(Err(format!(
                "the cluster has no token {}: it is mistyped, revoked or used up",
                given.id
            )));
        };
        let ca_key = pem::private_key(&self.ca.key)?;
        let checked = stored.check(&given, &ca_key, SystemTime::now());
        Ok(checked.map(|()| (api, stored.role)))
    }

    fn texts(&self, wanted: &[Layer], known: &[Sha256]) -> Texts {
        let layers = self.layers();
        let texts = wanted
            .iter()
            .filter_map(|it| Some((it.to_string(), layers.get(it)?.clone())));
        Texts(
            texts
                .filter(|(_, text)| !known.contains(&Sha256::of(text.as_bytes())))
                .collect(),
        )
    }

    /// An error says that this node cannot tell now.
    pub async fn join(&self, request: &JoinRequest) -> Result<Verdict<Welcome>> {
        let api = match self.look_up(&request.token).await? {
            Ok((api, role)) if role == request.role => api,
            Ok((_, Role::Worker)) => return Ok(Verdict::BadToken("the token is for workers, and one for the control plane is made with --control-plane".into())),
            Ok((_, Role::ControlPlane)) => {
                let cause = "the token is for `join --control-plane`";
                return Ok(Verdict::Refused(cause.into()));
            }
            Err(cause) => return Ok(Verdict::BadToken(cause)),
        };
        let name = request.name.as_ref();
        if let Some(name) = name.filter(|_| !request.has_run)
            && let Some(node) = api.node(name).await?
        {
            let checked = match request.role {
                Role::Worker => node_names::check_node(&node),
                Role::ControlPlane => node_names::check_silent(&node),
            };
            if let Err(cause) = checked {
                return Ok(Verdict::Refused(cause));
            }
        }
        self.synchronise(&api).await?;
        let (wanted, mut keys) = match request.role {
            Role::Worker => (
                Layer::of_worker(request.pool.as_ref(), name),
                BTreeMap::new(),
            ),
            Role::ControlPlane => (Layer::of_control_plane(name), self.keys.clone()),
        };
        if request.role == Role::ControlPlane {
            let path = format!("{SECRETS_DIR}/{SIGNING_KEY}");
            let Some(key) = self.root.read(&path)? else {
                let cause =
                    format!("that node has no {path}; put it back, or join through another");
                return Ok(Verdict::Refused(cause));
            };
            keys.insert(SIGNING_KEY.into(), String::from_utf8(key).context(path)?);
            let id = request.token.split('.').next().unwrap_or_default();
            log::warn!("gave the cluster's keys to the holder of the token {id}");
        }
        Ok(Verdict::Granted(Welcome {
            signer: self.signer.to_string(),
            layers: self.texts(&wanted, &[]),
            keys,
        }))
    }

    pub async fn config(&self, caller: Caller, request: &ConfigRequest) -> Result<Verdict<Texts>> {
        if caller == Caller::Anonymous
            && let Err(cause) = self
                .look_up(request.token.as_deref().unwrap_or_default())
                .await?
        {
            return Ok(Verdict::BadToken(cause));
        }
        let name = request.name.as_ref();
        let wanted = match caller {
            Caller::ControlPlane => Layer::of_control_plane(name),
            Caller::Kubelet | Caller::Anonymous | Caller::KeyHolder => {
                Layer::of_worker(request.pool.as_ref(), name)
            }
        };
        Ok(Verdict::Granted(self.texts(&wanted, &request.known)))
    }

    /// `None` also for a bad token. Only whoever has read a config knows the hash of its download.
    pub async fn asset(&self, request: &AssetRequest) -> Result<Option<File>> {
        match self.look_up(&request.token).await? {
            Ok(_) => Cache::new(self.root.clone()).open(&request.digest),
            Err(_) => Ok(None),
        }
    }
}
