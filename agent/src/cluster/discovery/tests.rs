//! Daemons on loopback, with real TLS.

use std::sync::Arc;
use std::time::SystemTime;

use rustls::HandshakeKind;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::*;
use crate::clients::daemon::{ENROLMENT, MESSAGE_LIMIT, STATUS, fetch_authority};
use crate::cluster::test_tls::{HOUR, acceptor, issue, listen};
use crate::net::listener::rude;
use crate::net::tls;
use crate::pki::{Authority, Issued, LeafSpec, PrivateKey, Usage, pem, pin};
use crate::types::Span;

struct Cluster {
    name: &'static str,
    ca: Issued,
    etcd: Issued,
}

impl Cluster {
    fn new() -> Self {
        let [ca, etcd] = ["ca", "etcd"]
            .map(|name| Authority::generate(name, SystemTime::now() - 9 * HOUR).unwrap());
        Self {
            name: "test",
            ca,
            etcd,
        }
    }

    fn node(&self, member: Option<&str>, seeds: &[SocketAddr]) -> Arc<Discovery> {
        let settings = config::discovery::Discovery {
            seeds: Vec::from_iter(seeds.iter().map(|it| it.to_string().parse().unwrap())),
            port: seeds.first().map_or(1, SocketAddr::port),
            timeout: Span::seconds(30),
            expiry: Span(HOUR),
            ..Default::default()
        };
        let membership = member.map(|member| {
            let keys = ControlPlaneKeys {
                member: member.into(),
                cluster: self.ca.clone(),
                etcd: self.etcd.clone(),
                history: Default::default(),
            };
            (keys, ["a", "b"].map(String::from).into())
        });
        let saved = SavedMemberList {
            instance: fastrand::u64(..).to_string(),
            members: Addresses::new(),
        };
        let (names, ca) = (Names::new(self.name), self.ca.certificate.clone());
        Arc::new(Discovery::new(names, settings, ca, membership, saved).unwrap())
    }

    /// The control-plane node `a`, listening.
    async fn serving(&self) -> (Arc<Discovery>, SocketAddr) {
        let (node, (listener, address)) = (self.node(Some("a"), &[]), listen().await);
        node.publish(at(1)).unwrap();
        let status = Arc::new(|| Some(true.into()));
        let routes = server::Routes {
            discovery: node.clone(),
            status,
            verifier: None,
            joining: None,
            keys: None,
        };
        tokio::spawn(server::serve(listener, routes));
        (node, address)
    }

    fn sign(&self, record: &Record, spec: &LeafSpec) -> Signed {
        let leaf = issue(&self.ca, spec, Duration::ZERO);
        let key = PrivateKey::from_pem(&leaf.key).unwrap();
        record.sign(&leaf.certificate, &key).unwrap()
    }
}

fn at(host: u8) -> Presence {
    Presence {
        addresses: vec![[127, 0, 0, host].into()],
        ..Presence::default()
    }
}

fn record(instance: &str, host: u8, issued: u64) -> Record {
    Record {
        member: "a".into(),
        instance: instance.into(),
        addresses: at(host).addresses,
        epoch: 1,
        cluster: None,
        has_joined: false,
        sequence: issued,
        started: issued,
        issued,
        expires: issued + 30,
    }
}

fn joined(mut record: Record) -> Record {
    record.has_joined = true;
    record
}

fn insert(member_list: &mut MemberList, record: Record, now: u64) {
    let unchecked = Signed {
        record: String::new(),
        signature: String::new(),
        certificate: String::new(),
    };
    member_list.insert(record, unchecked, now);
}

async fn ask(node: &Discovery, to: SocketAddr, path: &str) -> Result<Vec<u8>> {
    node.client()?.send(to, path, None).await
}

/// Sends an exchange that holds a name of `size` bytes.
async fn post(node: &Discovery, to: SocketAddr, path: &str, size: usize) -> Result<Vec<u8>> {
    let body = serde_json::json!({"named": ["x".repeat(size)], "records": []});
    node.client()?.send(to, path, Some(&body)).await
}

#[track_caller]
fn assert_refused(outcome: Result<Vec<u8>>, status: &str) {
    assert!(format!("{:#}", outcome.unwrap_err()).contains(status));
}

#[tokio::test]
async fn a_worker_learns_every_control_plane_node_and_each_move_from_one_seed() {
    let cluster = Cluster::new();
    let (_a, seed) = cluster.serving().await;
    let [b, worker] = [Some("b"), None].map(|member| cluster.node(member, &[seed]));
    for host in [2, 3] {
        b.publish(at(host)).unwrap();
        b.round(&mut None).await.unwrap();
        worker.round(&mut None).await.unwrap();
        let expected = [("a", 1), ("b", host)].map(|(name, n)| (name.into(), at(n).addresses));
        assert_eq!(*worker.addresses.borrow(), Addresses::from(expected));
    }
}

#[tokio::test]
async fn a_worker_hears_from_the_others_while_its_preferred_daemon_is_still_silent() {
    let cluster = Cluster::new();
    let (_a, seed) = cluster.serving().await;
    let [b, mut worker] = [Some("b"), None].map(|member| cluster.node(member, &[seed]));
    Arc::get_mut(&mut worker).unwrap().settings.timeout = Span::seconds(12);
    b.publish(at(2)).unwrap();
    b.round(&mut None).await.unwrap();
    worker.round(&mut None).await.unwrap();
    b.publish(at(3)).unwrap();
    b.round(&mut None).await.unwrap();

    let (_silent, address) = listen().await;
    let (mut preferred, mut news) = (Some(address), worker.addresses.subscribe());
    tokio::select! {
        biased;
        _ = worker.round(&mut preferred) => panic!("it waited for the silent one"),
        _ = news.changed() => assert_eq!(news.borrow()["b"], at(3).addresses),
    }
}

#[tokio::test]
async fn a_worker_may_read_the_member_list_and_nothing_else() {
    let cluster = Cluster::new();
    let ((_a, seed), worker) = (cluster.serving().await, cluster.node(None, &[]));
    assert!(ask(&worker, seed, MEMBER_LIST).await.is_ok());
    assert_refused(post(&worker, seed, MEMBER_LIST, 1).await, "403");
    assert_refused(ask(&worker, seed, STATUS).await, "403");
    let b = cluster.node(Some("b"), &[]);
    assert_eq!(ask(&b, seed, STATUS).await.unwrap(), b"true");
}

#[tokio::test]
async fn another_clusters_daemons_and_records_are_refused() {
    let ours = Cluster::new();
    let renamed = Cluster {
        name: "other",
        ca: ours.ca.clone(),
        etcd: ours.etcd.clone(),
    };
    for theirs in [Cluster::new(), renamed] {
        let (stranger, seed) = theirs.serving().await;
        let node = ours.node(Some("b"), &[seed]);
        assert!(node.round(&mut None).await.is_err());
        node.absorb(stranger.offer());
        assert_eq!(node.live(), []);
    }
    let (_a, seed) = ours.serving().await;
    let without_our_etcd_ca = Cluster {
        etcd: Cluster::new().etcd,
        ..ours
    };
    let b = without_our_etcd_ca.node(Some("b"), &[]);
    assert!(ask(&b, seed, STATUS).await.is_err());
}

#[test]
fn only_a_members_own_current_certificate_signs_its_record() {
    let (cluster, now) = (Cluster::new(), now_millis());
    let trust = cluster.node(None, &[]).keyring.trust.clone();
    let record = record("x", 1, now);
    let spec = |member| trust::member_spec(&Names::new("test"), member, HOUR);
    let good = cluster.sign(&record, &spec("a"));
    assert_eq!(good.verify(&trust, now).unwrap(), record);

    let kubelets = LeafSpec {
        organizations: vec!["system:nodes".into()],
        ..spec("a")
    };
    let clients = LeafSpec {
        usage: Usage::Client,
        ..spec("a")
    };
    for other in [kubelets, clients, spec("b")] {
        let signed = cluster.sign(&record, &other);
        assert!(signed.verify(&trust, now).is_err(), "{other:?}");
    }
    let later = now + 2 * HOUR.as_millis() as u64;
    assert!(good.verify(&trust, later).is_err());
    let altered = Signed {
        record: good.record.replace("127.0.0.1", "127.0.0.9"),
        ..good
    };
    assert!(altered.verify(&trust, now).is_err());
}

#[tokio::test]
async fn honest_clients_are_served_while_others_hang_or_send_rubbish() {
    let cluster = Cluster::new();
    let ((_a, seed), b) = (cluster.serving().await, cluster.node(Some("b"), &[]));
    let _crowd = rude::crowd(seed, server::CONNECTIONS, b"\x16\x03").await;
    assert!(post(&b, seed, MEMBER_LIST, MESSAGE_LIMIT).await.is_err());
    assert!(ask(&b, seed, MEMBER_LIST).await.is_ok());
}

#[tokio::test]
async fn a_stranger_may_send_less_than_a_control_plane_node() {
    let cluster = Cluster::new();
    let ((_a, seed), b) = (cluster.serving().await, cluster.node(Some("b"), &[]));
    assert!(post(&b, seed, MEMBER_LIST, 16 << 10).await.is_ok());
    let worker = cluster.node(None, &[]);
    assert_refused(post(&worker, seed, ENROLMENT, 16 << 10).await, "413");
}

#[tokio::test]
async fn only_a_current_certificate_of_etcds_authority_authenticates_a_client() {
    let cluster = Cluster::new();
    let (a, seed) = cluster.serving().await;
    let spec = LeafSpec::new("nodeboot:b", Usage::Client, HOUR);
    for (ca, age, is_control_plane) in [
        (&cluster.etcd, Duration::ZERO, true),
        (&cluster.etcd, 2 * HOUR, false),
        // As a worker's kubelet has.
        (&cluster.ca, Duration::ZERO, false),
    ] {
        let leaf = issue(ca, &spec, age);
        let chain = pem::certificates(&leaf.certificate).unwrap();
        let key = pem::private_key(&leaf.key).unwrap();
        let client = tls::client_builder().dangerous();
        let client = client.with_custom_certificate_verifier(a.keyring.trust.clone());
        let client = Arc::new(client.with_client_auth_cert(chain, key).unwrap());
        // The second time, a resumed session would skip the certificate.
        for _ in 0..2 {
            let stream = TcpStream::connect(seed).await.unwrap();
            let handshake = TlsConnector::from(client.clone()).connect(seed.ip().into(), stream);
            let (mut stream, mut status) = (handshake.await.unwrap(), [0; 12]);
            let kind = stream.get_ref().1.handshake_kind();
            assert_eq!(kind, Some(HandshakeKind::Full));
            _ = (stream.write_all(format!("GET {STATUS} HTTP/1.1\r\n\r\n").as_bytes())).await;
            _ = stream.read_exact(&mut status).await;
            assert_eq!(status == *b"HTTP/1.1 200", is_control_plane);
        }
    }
}

#[tokio::test]
async fn a_worker_listens_to_no_server_but_a_control_plane_node_with_a_current_certificate() {
    let cluster = Cluster::new();
    let member = trust::member_spec(&Names::new("test"), "a", HOUR);
    let kubelet = LeafSpec {
        organizations: vec!["system:nodes".into()],
        ..member.clone()
    };
    for (spec, age, is_heard) in [
        (&member, Duration::ZERO, true),
        (&member, 2 * HOUR, false),
        (&kubelet, Duration::ZERO, false),
    ] {
        let acceptor = acceptor(&issue(&cluster.ca, spec, age));
        let ((listener, address), worker) = (listen().await, cluster.node(None, &[]));
        let handshake = async {
            let (stream, _) = listener.accept().await.unwrap();
            acceptor.accept(stream).await.is_ok()
        };
        let (shook_hands, _) = tokio::join!(handshake, ask(&worker, address, MEMBER_LIST));
        assert_eq!(shook_hands, is_heard, "{spec:?} {age:?}");
    }
}

#[tokio::test]
async fn the_authority_is_fetched_only_if_it_has_the_pin() {
    let cluster = Cluster::new();
    let (_a, seed) = cluster.serving().await;
    let settings = cluster.node(None, &[seed]).settings.clone();
    let [right, wrong] =
        [&cluster.ca, &cluster.etcd].map(|ca| pin::of_pem(&ca.certificate).unwrap());
    let cloud = crate::cloud::mock::client(&[]);
    let fetched = fetch_authority(&settings, &cloud, |offered| pin::select(offered, &right));
    assert_eq!(fetched.await.unwrap(), cluster.ca.certificate);
    let fetched = fetch_authority(&settings, &cloud, |offered| pin::select(offered, &wrong));
    assert!(fetched.await.is_err());
}

#[test]
fn a_silent_voter_keeps_its_address_after_the_config_drops_it() {
    let node = Cluster::new().node(Some("a"), &[]);
    node.state().member_list = MemberList::new([("z".into(), at(9).addresses)].into());
    for (listed, is_kept) in [
        (None, true),
        (Some(["z".into()].into()), true),
        (Some(BTreeSet::new()), false),
    ] {
        node.set_etcd_members(listed);
        node.publish(at(1)).unwrap();
        assert_eq!(node.addresses.borrow().contains_key("z"), is_kept);
    }
}

#[test]
fn a_dead_member_leaves_dns_but_keeps_its_address_and_no_old_record_revives_it() {
    let mut member_list = MemberList::default();
    insert(&mut member_list, record("x", 2, 100), 100);
    assert_eq!(member_list.live(129).len(), 1);
    insert(&mut member_list, record("x", 1, 90), 200);
    insert(&mut member_list, record("x", 2, 100), 200);
    member_list.retain(&["a".into()].into(), 200);
    assert!(member_list.live(200).is_empty());
    assert_eq!(member_list.last_known()["a"], at(2).addresses);
    member_list.retain(&BTreeSet::new(), 200);
    assert!(member_list.last_known().is_empty());
}

#[test]
fn a_second_machine_takes_a_name_only_once_the_joined_one_has_fallen_silent() {
    let mut member_list = MemberList::default();
    insert(&mut member_list, joined(record("old", 1, 100)), 100);
    insert(&mut member_list, record("new", 2, 110), 110);
    assert_eq!(member_list.last_known()["a"], at(1).addresses);
    assert_eq!(member_list.machines().len(), 2);
    insert(&mut member_list, record("new", 2, 140), 140);
    assert_eq!(member_list.last_known()["a"], at(2).addresses);
    assert_eq!(member_list.machines().len(), 1);
}

#[test]
fn a_clock_far_ahead_neither_holds_a_name_nor_stays_in_dns() {
    let mut member_list = MemberList::default();
    insert(&mut member_list, joined(record("ahead", 1, 9000)), 100);
    assert!(member_list.live(100).is_empty());
    assert_eq!(member_list.last_known()["a"], at(1).addresses);
    insert(&mut member_list, record("right", 2, 100), 100);
    assert_eq!(member_list.last_known()["a"], at(2).addresses);
}

fn with_data(host: u8, epoch: u64, cluster: &str) -> Presence {
    Presence {
        epoch,
        cluster: Some(cluster.into()),
        has_joined: true,
        ..at(host)
    }
}

#[tokio::test]
async fn a_worker_proves_to_a_blank_member_that_the_cluster_has_run_and_a_stranger_cannot() {
    let (ours, other) = (Cluster::new(), Cluster::new());
    let (blank, seed) = ours.serving().await;
    for (cluster, is_believed) in [(&other, false), (&ours, true)] {
        let (former, worker) = (cluster.node(Some("b"), &[]), ours.node(None, &[seed]));
        former.publish(with_data(2, 1, "first")).unwrap();
        let signed = former.offer().records.remove(0);
        worker.keep_proof(&serde_json::from_str(&signed.record).unwrap(), &signed);
        worker.round(&mut None).await.unwrap();
        worker.send_proof().await.unwrap();
        assert_eq!(blank.proof.borrow().is_some(), is_believed);
    }
    let fresh = ours.node(Some("b"), &[]);
    assert!(fresh.accept_proof(&blank.offer().records[0]).is_err());
}

#[test]
fn a_worker_follows_a_restore_but_not_a_second_bootstrap() {
    let cluster = Cluster::new();
    let worker = cluster.node(None, &[]);
    let addresses_after = |presence| {
        let member = cluster.node(Some("a"), &[]);
        member.publish(presence).unwrap();
        worker.absorb(member.offer());
        worker.addresses.borrow().get("a").cloned()
    };
    let first = addresses_after(with_data(1, 1, "first"));
    assert_eq!(first, Some(at(1).addresses));
    assert_eq!(addresses_after(with_data(1, 1, "second")), None);
    let restored = addresses_after(with_data(2, 9, "restored"));
    assert_eq!(restored, Some(at(2).addresses));
}
