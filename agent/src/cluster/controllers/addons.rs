//! Applying nodeboot's own objects and the operator's manifests.

use std::collections::HashSet;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::StatusCode;
use serde_json::Value;

use crate::assets;
use crate::clients::kubernetes::{Applier, Kubernetes, SECRETS, Secret, unless};
use crate::cluster::election::{Election, RENEWAL};
use crate::cluster::rotation::retired;
use crate::cluster::{RESYNC, RETRY};
use crate::config::assets::Manifest;
use crate::config::saved::Loaded;
use crate::config::yaml;
use crate::facts::Facts;
use crate::host::Root;
use crate::logging::notice::Notice;
use crate::model::addons::{self, MANAGED_BY};
use crate::model::control_plane::manifest_path;
use crate::net::retry::Backoff;
use crate::types::{Arch, Sha256};

/// How far a pass over the objects has come, so that only those that failed are tried again.
struct Progress {
    term: Option<Instant>,
    began: Instant,
    applied: HashSet<Sha256>,
}

impl Progress {
    fn new(term: Option<Instant>) -> Self {
        Self {
            term,
            began: Instant::now(),
            applied: HashSet::new(),
        }
    }
}

pub async fn run(
    root: &Root,
    loaded: &Loaded,
    authority: &str,
    facts: &Facts,
    api: &Kubernetes,
    election: &Election,
) {
    let mut notice = Notice::default();
    // The term in which they were last applied, and when.
    let mut applied: Option<(Option<Instant>, Instant)> = None;
    let mut progress = Progress::new(None);
    let mut backoff = Backoff::new(RETRY, 2 * RENEWAL);
    loop {
        election.won().await;
        let term = election.term();
        let last = applied.filter(|(then, _)| *then == term);
        let round = async {
            if last.is_none_or(|(_, at)| at.elapsed() > 5 * RESYNC) {
                if progress.term != term || progress.began.elapsed() > 5 * RESYNC {
                    progress = Progress::new(term);
                }
                apply_all(root, loaded, authority, facts, api, &mut progress.applied).await?;
                applied = Some((term, Instant::now()));
                if last.is_none() {
                    log::info!("the add-ons are applied");
                }
            }
            Ok(())
        };
        let delay = if notice.check(round.await).is_some() {
            backoff.reset();
            RENEWAL
        } else {
            backoff.next_delay()
        };
        tokio::time::sleep(delay).await;
    }
}

/// Goes on past a failure: an object may only be waiting for a later one, such as its CRD.
async fn apply_all(
    root: &Root,
    loaded: &Loaded,
    authority: &str,
    facts: &Facts,
    api: &Kubernetes,
    applied: &mut HashSet<Sha256>,
) -> Result<()> {
    let (config, secrets) = (&loaded.config, &loaded.secrets);
    let ours = addons::objects(config, secrets, facts, authority, SystemTime::now());
    let plane = config.control_plane.clone().unwrap_or_default();
    let unbound = super::admins::bind(api, &plane.admin_group).await.err();
    let revoked = revoke_dropped_tokens(api, &ours.wanted).await.err();
    let mut wanted = Vec::from_iter(ours.wanted.into_iter().map(|it| (it.to_string(), it)));
    let mut failures = Vec::from_iter(revoked.map(|cause| format!("a dropped token: {cause:#}")));
    failures.extend(unbound.map(|cause| format!("the administrators' binding: {cause:#}")));
    if let Some(keys) = loaded.keys() {
        let unlisted = retired::unlist_authorities(api, &keys).await;
        let cleared = unlisted.and(retired::reissue_token_secrets(api, &keys).await);
        failures.extend((cleared.err()).map(|cause| format!("the retired keys: {cause:#}")));
    }
    for manifest in &plane.manifests {
        match read(root, manifest, facts.arch) {
            Ok(objects) => wanted.extend(objects),
            Err(cause) => failures.push(format!("the manifest {}: {cause:#}", manifest.name)),
        }
    }

    let mut applier = Applier::new(api);
    let mut note = |object: &Value, outcome: Result<()>| {
        let fields = [&object["kind"], &object["metadata"]["name"]];
        let [kind, name] = fields.map(|field| field.as_str().unwrap_or_default());
        if let Err(cause) = outcome {
            failures.push(format!("{kind} {name}: {cause:#}"));
        }
    };
    // Deletions come first, so that no token is accepted under a rule that is being removed.
    for object in ours.unwanted {
        note(&object, applier.delete_if(&object, MANAGED_BY).await);
    }
    for (source, object) in wanted {
        let digest = Sha256::of(source.as_bytes());
        if applied.contains(&digest) {
            continue;
        }
        let source = without_aggregated_rules(&object).unwrap_or(source);
        let outcome = applier.apply(&object, &source).await;
        applied.extend(outcome.is_ok().then_some(digest));
        note(&object, outcome);
    }
    match (failures.first(), failures.len()) {
        (Some(first), count) => {
            bail!("{count} add-on objects are not applied; the first is {first}")
        }
        (None, _) => Ok(()),
    }
}

/// The controller manager fills such a role's `rules`, and a forced apply would empty them again.
fn without_aggregated_rules(object: &Value) -> Option<String> {
    let is_aggregated = object["kind"] == "ClusterRole" && !object["aggregationRule"].is_null();
    let mut role = is_aggregated.then(|| object.clone())?;
    role.as_object_mut()?.remove("rules");
    Some(role.to_string())
}

async fn revoke_dropped_tokens(api: &Kubernetes, wanted: &[Value]) -> Result<()> {
    let tokens = [("fieldSelector", "type=bootstrap.kubernetes.io/token")];
    for secret in api.list::<Secret>(&SECRETS, &tokens).await?.0 {
        let name = secret.metadata.name.as_str();
        if !addons::is_dropped_token(name, secret.get("description").unwrap_or_default(), wanted) {
            continue;
        }
        let deleted = api.delete(&[&SECRETS[..], &[name]].concat()).await;
        unless(&[StatusCode::NOT_FOUND], deleted)?;
        log::info!("deleted {name}, which has expired or is no longer in the config");
    }
    Ok(())
}

/// The manifest's objects, each with the text to send.
fn read(root: &Root, manifest: &Manifest, arch: Arch) -> Result<Vec<(String, Value)>> {
    let digest = manifest.download(arch).map_err(anyhow::Error::msg)?.digest;
    let path = manifest_path(manifest);
    let bytes = (root.read(&path)?).with_context(|| format!("{path} is not downloaded yet"))?;
    ensure!(
        assets::has_digest(&bytes[..], &digest)?,
        "{path} does not match its hash"
    );
    let mut objects = Vec::new();
    for (source, object) in yaml::documents(bytes).map_err(|cause| anyhow!(cause))? {
        let is_list = (object["kind"].as_str()).is_some_and(|kind| kind.ends_with("List"));
        match object["items"].as_array().filter(|_| is_list) {
            Some(items) => objects.extend(items.iter().map(|it| (it.to_string(), it.clone()))),
            None => objects.push((source, object)),
        }
    }
    Ok(objects)
}

#[test]
fn only_an_aggregated_role_is_applied_without_its_rules() {
    use serde_json::json;
    let mut role = json!({"kind": "ClusterRole", "rules": []});
    assert_eq!(without_aggregated_rules(&role), None);
    role["aggregationRule"] = json!({});
    let sent: Value = serde_json::from_str(&without_aggregated_rules(&role).unwrap()).unwrap();
    assert_eq!(sent, json!({"aggregationRule": {}, "kind": "ClusterRole"}));
}
