//! With rustls as the judge of which certificates are accepted.

use std::time::Duration;

use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::UnixTime;
use rustls::server::WebPkiClientVerifier;

use super::*;
use crate::pki::encryption::EncryptionKeys;
use crate::pki::trust::{SignedStatement, Trust, token_key_id};
use crate::pki::{LeafSpec, Usage, certificates};

pub fn new_keys() -> Keys {
    let mut keys = Keys(Default::default());
    for name in KeyName::SIGNING {
        let new = generate(name, SystemTime::now()).unwrap();
        keys.0.insert(public_file(name), new.certificate);
        keys.0.insert(private_file(name), new.key);
    }
    keys.set_encryption(&EncryptionKeys::generate().unwrap());
    keys
}

fn from(first: Rotation) -> Vec<Rotation> {
    std::iter::successors(Some(first), |it| it.advanced().ok()).collect()
}

fn phases_of(keys: &Keys, names: &[KeyName]) -> Vec<Rotation> {
    let names = names.iter().copied().collect();
    from(Rotation::begin(keys, None, names, SystemTime::now()).unwrap())
}

/// The four phases of a rotation of all signing keys, and its end.
pub fn phases(keys: &Keys) -> Vec<Rotation> {
    phases_of(keys, &KeyName::SIGNING)
}

fn after(keys: &Keys) -> Keys {
    phases(keys).pop().unwrap().keys
}

/// Whether a node with the keys `trusting` accepts a certificate from one with the keys `signing`,
/// which presents every cross-certificate that it has.
fn accepts(trusting: &Keys, signing: &Keys, name: KeyName, usage: Usage) -> bool {
    let spec = LeafSpec {
        dns_names: vec!["a.test".into()],
        ..LeafSpec::new("a", usage, Duration::from_secs(60))
    };
    let leaf = signing
        .signer(name)
        .unwrap()
        .issue(&spec, SystemTime::now())
        .unwrap();
    let chain =
        certificates(leaf.certificate + &signing.history().unwrap().server_chain()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(trusting.trusted(name)).unwrap());
    let (provider, now) = (crate::pki::authority::provider().into(), UnixTime::now());
    if usage == Usage::Client {
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
        return (verifier
            .build()
            .unwrap()
            .verify_client_cert(&chain[0], &chain[1..], now))
        .is_ok();
    }
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider);
    let host = "a.test".try_into().unwrap();
    (verifier
        .build()
        .unwrap()
        .verify_server_cert(&chain[0], &chain[1..], &host, &[], now))
    .is_ok()
}

fn assert_compatible(one: &Keys, other: &Keys) {
    for (one, other) in [(one, other), (other, one)] {
        for name in KeyName::AUTHORITIES {
            assert!(accepts(one, other, name, Usage::Client), "{name}");
        }
        let name = KeyName::ServiceAccount;
        assert!(one.trusted(name).contains(&other.id(name).unwrap()));
        let [readable, writing] = [one, other].map(|it| it.encryption().unwrap().names());
        assert!(readable.contains(writing.split(',').next().unwrap()));
    }
}

#[test]
fn neighbouring_phases_accept_each_other_also_on_the_way_back() {
    for names in [
        &KeyName::SIGNING[..],
        &[KeyName::Etcd],
        &[KeyName::Encryption],
    ] {
        let before = new_keys();
        let all = phases_of(&before, names);
        assert_compatible(&before, &all[0].keys);
        all.windows(2)
            .for_each(|it| assert_compatible(&it[0].keys, &it[1].keys));
        for (index, turn) in all[..3].iter().enumerate() {
            let back = from(turn.undone().unwrap());
            // An undo does not wait for the phase that it leaves.
            let earlier = index.checked_sub(1).map_or(&before, |it| &all[it].keys);
            assert_compatible(earlier, &back[0].keys);
            assert_compatible(&turn.keys, &back[0].keys);
            back.windows(2)
                .for_each(|it| assert_compatible(&it[0].keys, &it[1].keys));
            let end = &back.last().unwrap().keys;
            for name in KeyName::SIGNING {
                assert!(end.authority(name) == before.authority(name));
            }
        }
        assert!(all[3].undone().is_err());
    }
}

#[test]
fn the_end_refuses_and_forgets_the_old_keys_and_an_undo_the_new_ones() {
    let before = new_keys();
    let all = phases(&before);
    let (end, undone) = (&all[4], from(all[2].undone().unwrap()).pop().unwrap());
    for name in KeyName::AUTHORITIES {
        assert!(!accepts(&end.keys, &before, name, Usage::Client));
        // Not even by way of the cross-certificate.
        assert!(!accepts(&undone.keys, &all[2].keys, name, Usage::Client));
    }
    for name in KeyName::SIGNING {
        assert_eq!(pem::split(end.keys.trusted(name)).len(), 1);
        let key = serde_json::json!(before.private(name)).to_string();
        assert!(all[3].to_stored().contains(&key) && !end.to_stored().contains(&key));
    }
}

#[test]
fn a_client_that_read_the_ca_three_rotations_ago_accepts_the_servers() {
    let first = new_keys();
    let mut keys = first.clone();
    for _ in 0..3 {
        keys = after(&keys);
        assert!(accepts(&first, &keys, KeyName::Cluster, Usage::Server));
        let signed = SignedStatement::of(&keys).unwrap().unwrap();
        signed.verify(first.trusted(KeyName::Cluster)).unwrap();
    }
    // An advanced SSM parameter holds 8 KB.
    assert!(keys.encryption().unwrap().to_json().len() < 6500);
}

#[test]
fn a_worker_takes_no_statement_from_a_retired_key_or_another_cluster() {
    let all = phases(&new_keys());
    let signed = |keys| SignedStatement::of(keys).unwrap().unwrap();
    let trusted = all[4].keys.trusted(KeyName::Cluster);
    signed(&all[3].keys).verify(trusted).unwrap();
    assert!(signed(&all[0].keys).verify(trusted).is_err());
    assert!(signed(&after(&new_keys())).verify(trusted).is_err());
}

#[test]
fn workers_change_nothing_for_sign_and_replace_their_credentials_for_reissue() {
    let before = new_keys();
    assert_eq!(Trust::of(&before).unwrap(), None);
    let all = Vec::from_iter(
        phases(&before)
            .iter()
            .map(|it| Trust::of(&it.keys).unwrap().unwrap()),
    );
    assert_eq!(all[0], all[1]);
    assert!(all[1].stale_token_keys.is_empty() && all[1].issuers == all[1].trusted);
    let old = token_key_id(before.trusted(KeyName::ServiceAccount)).unwrap();
    assert_eq!(all[2].stale_token_keys, [old].into());
    assert_eq!(
        (&all[2].trusted, &all[2].issuers),
        (&all[1].trusted, &all[3].trusted)
    );
}

#[test]
fn a_copy_that_is_behind_is_updated_and_one_that_an_operator_changed_is_not() {
    let before = new_keys();
    let all = phases(&before);
    for behind in [&before, &all[1].keys] {
        let mut copy = behind.clone();
        for (name, text) in all[4].updates(behind) {
            copy.0.insert(name.into(), text.into());
        }
        assert!(copy == all[4].keys);
    }
    assert!(all[4].updates(&new_keys()).is_empty());
    assert!(all[1].updates(&after(&all[4].keys)).is_empty());
}

#[test]
fn an_operators_extra_ca_stays_and_one_that_an_abandoned_rotation_left_goes() {
    let extra = new_keys().trusted(KeyName::Cluster).to_owned();
    let mut before = new_keys();
    before.0.get_mut("ca.crt").unwrap().push_str(&extra);
    let end = after(&phases(&before)[1].keys);
    assert_eq!(pem::split(end.trusted(KeyName::Cluster))[1..], [extra]);
}

#[test]
fn the_parent_of_an_intermediate_goes_with_it() {
    let mut keys = new_keys();
    let (root, own) = (
        new_keys().signer(KeyName::Cluster).unwrap(),
        keys.signer(KeyName::Cluster).unwrap(),
    );
    let intermediate = root.cross_sign(&own, SystemTime::now()).unwrap().unwrap();
    keys.0
        .insert("ca.crt".into(), intermediate + &root.certificate_pem());
    assert_eq!(pem::split(after(&keys).trusted(KeyName::Cluster)).len(), 1);
}

#[test]
fn an_extra_ca_can_be_taken_out_again_after_a_later_rotation() {
    let first = phases(&new_keys()).pop().unwrap();
    let mut with_extra = first.keys.clone();
    (with_extra.0.get_mut("ca.crt").unwrap()).push_str(new_keys().trusted(KeyName::Cluster));
    let begun = Rotation::begin(
        &with_extra,
        Some(&first),
        [KeyName::Etcd].into(),
        SystemTime::now(),
    );
    let second = from(begun.unwrap()).pop().unwrap();
    let mut edited = second.keys.clone();
    edited
        .0
        .insert("ca.crt".into(), first.keys.0["ca.crt"].clone());
    assert!(second.updates(&edited).is_empty());
}

#[test]
fn a_rotation_is_continued_by_its_own_steps_alone_and_shows_until_its_last_phase() {
    for names in [&KeyName::SIGNING[..], &[KeyName::Encryption]] {
        let all = phases_of(&new_keys(), names);
        let first = all[0].unfinished.as_ref().unwrap();
        assert!(all.iter().all(|it| first.is_continued_by(it)));
        assert!(
            !from(all[1].undone().unwrap())
                .iter()
                .any(|it| first.is_continued_by(it))
        );
    }
    let counts = phases(&new_keys())
        .into_iter()
        .map(|it| it.keys.half_rotated().len());
    assert_eq!(Vec::from_iter(counts), [4, 4, 4, 0, 0]);
}

#[test]
fn a_ca_that_may_have_none_below_it_cuts_clients_off() {
    let mut params = rcgen::CertificateParams::default();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Constrained(0));
    let (key, mut keys) = (rcgen::KeyPair::generate().unwrap(), new_keys());
    let cuts_off = |keys: &Keys| {
        phases(keys)[0]
            .unfinished
            .as_ref()
            .unwrap()
            .cuts_off_clients()
    };
    assert!(!cuts_off(&keys));
    keys.0
        .insert("ca.crt".into(), params.self_signed(&key).unwrap().pem());
    keys.0.insert("ca.key".into(), key.serialize_pem());
    assert!(cuts_off(&keys));
}
