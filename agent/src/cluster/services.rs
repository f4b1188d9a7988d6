//! Builds the cluster's services from the saved config, for the daemon and the `etcd` commands.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result};

use super::OwnAddresses;
use super::discovery::{ControlPlaneKeys, Discovery, on_disk};
use super::enrolment::JoinVerifier;
use super::etcd::{EtcdMember, SnapshotStore, random_id};
use super::joining::JoinService;
use super::rotation::KeyService;
use crate::config::saved::Loaded;
use crate::host::etcd_disk::EtcdDisk;
use crate::host::saved;
use crate::model::discovery::Names;
use crate::model::{cluster_keys, etcd, join};
use crate::net::Deadline;
use crate::node::{Machine, generations, privileges, sources};
use crate::pki::Authority;
use crate::pki::key_history::KeyName;
use crate::source::Sources;
use crate::stored::snapshot_name::ClusterFingerprint;

pub struct Services {
    pub loaded: Loaded,
    pub sources: Sources,
    /// The cluster's CA, as PEM.
    pub authority: String,
    pub discovery: Arc<Discovery>,
    /// On a control-plane node that runs etcd.
    pub etcd_member: Option<Arc<EtcdMember>>,
    /// On a control-plane node.
    pub join_verifier: Option<Arc<JoinVerifier>>,
    /// On a control-plane node of a cluster that holds its nodes' config.
    pub join_service: Option<Arc<JoinService>>,
    /// On a control-plane node.
    pub key_service: Option<Arc<KeyService>>,
    pub addresses: OwnAddresses,
    /// How many changes are halted. Only the coordinator writes it.
    pub halts: AtomicU64,
}

impl Services {
    pub fn load(machine: &Machine) -> Result<Self> {
        privileges::require_live(&machine.root)?;
        let loaded = generations::saved_config(&machine.root)?;
        let (config, secrets) = (&loaded.config, &loaded.secrets);
        let membership = config.control_plane.as_ref().map(|plane| {
            let files = plane
                .keys(secrets)
                .context("the saved config has no keys")?;
            let member = plane.member.as_deref();
            let member =
                member.context("no etcd volume has named this member; run `nodeboot apply`")?;
            let keys = ControlPlaneKeys {
                member: member.into(),
                cluster: files.authority(KeyName::Cluster),
                etcd: files.authority(KeyName::Etcd),
                history: files.history()?,
            };
            anyhow::Ok((keys, plane.members()))
        });
        let membership = membership.transpose()?;
        let authority = match &membership {
            Some((keys, _)) => keys.cluster.certificate.clone(),
            None => machine.root.text(join::CA)?,
        };
        let sources = sources::for_config(&machine.session, &loaded, Deadline::NEVER)?;
        let (mut join_verifier, mut join_service) = (None, None);
        if let (Some(plane), Some((keys, _))) = (&config.control_plane, &membership) {
            join_service =
                JoinService::new(&machine.root, &loaded, keys.cluster.clone())?.map(Arc::new);
            join_verifier = Some(Arc::new(JoinVerifier::new(
                Names::of(config).zone(),
                plane.identities.clone(),
                Authority::load(&keys.cluster.certificate, &keys.cluster.key)?,
                plane.certificate_lifetime.0,
                sources.cloud.clone(),
            )));
        }
        let etcd_ca = membership.as_ref().map(|(keys, _)| {
            keys.history
                .first_pin(KeyName::Etcd, &keys.etcd.certificate)
        });
        let mut member_list = saved::member_list(&machine.root)?;
        if member_list.instance.is_empty() {
            member_list.instance = random_id()?;
        }
        let discovery = Discovery::new(
            Names::of(config),
            config.discovery.clone(),
            authority.clone(),
            membership,
            member_list,
        );
        let discovery = Arc::new(
            discovery.context("cannot read the cluster's CA; run `nodeboot apply` again")?,
        );
        if let Err(cause) = on_disk::load_proof(&machine.root, &discovery) {
            log::warn!("{cause:#}");
        }

        let mut etcd_member = None;
        if let Some(etcd_ca) = etcd_ca.filter(|_| config.runs_etcd()) {
            let store = SnapshotStore {
                config: config.etcd.snapshots.clone(),
                sources: sources.clone(),
                cluster: ClusterFingerprint::new(&Names::of(config).zone(), &etcd_ca?),
            };
            let disk = EtcdDisk::new(&machine.root, &config.etcd)?;
            let etcdutl = etcd::program(config, "etcdutl")
                .context("the saved config has no asset named etcd")?;
            etcd_member = Some(Arc::new(EtcdMember::new(
                config.etcd.clone(),
                discovery.clone(),
                disk,
                store,
                etcdutl,
                cluster_keys::of(&loaded).context("the saved config has no keys")?,
            )?));
        }
        let key_service = (config.control_plane.as_ref().zip(loaded.keys()))
            .map(|(plane, keys)| KeyService::new(&machine.root, plane, keys).map(Arc::new))
            .transpose()?;
        Ok(Self {
            key_service,
            addresses: OwnAddresses::new(config.clone(), machine.instance.saved()),
            loaded,
            sources,
            authority,
            discovery,
            etcd_member,
            join_verifier,
            join_service,
            halts: AtomicU64::new(0),
        })
    }

    pub fn etcd_member(&self) -> Result<&EtcdMember> {
        self.etcd_member
            .as_deref()
            .context("this node runs no etcd; run this on a control-plane node")
    }
}
