//! What an unauthenticated client can send to a listener.

use std::sync::LazyLock;
use std::time::SystemTime;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use hickory_proto::op::{Edns, Message, MessageType, Query};
use hickory_proto::rr::RecordType;
use serde_json::json;

use super::{Parser, Target, text, texts};
use crate::cloud::{aws, gce};
use crate::cluster::discovery::{ControlPlaneKeys, Discovery, Presence, Record};
use crate::cluster::dns::responder::{Responder, Transport};
use crate::cluster::dns::zone;
use crate::cluster::enrolment::Enrolment;
use crate::model::discovery::Names;
use crate::pki::{Authority, Issued};

pub const NETWORK: Target = Target {
    name: "network",
    parsers: &[
        Parser::new(question, questions),
        Parser::new(exchange, || {
            vec![serde_json::to_vec(&CONTROL_PLANE.offer()).unwrap()]
        }),
        Parser::new(record, || {
            vec![serde_json::to_vec(&CONTROL_PLANE.live()[0]).unwrap()]
        }),
        Parser::new(
            |data| serde_json::from_slice::<Enrolment>(data).ok().map(drop),
            || texts(&[r#"{"request": "", "proof": {"gce": {"token": "a.b.c"}}}"#]),
        ),
        Parser::new(proof, || {
            let header = BASE64_URL_SAFE_NO_PAD.encode(r#"{"kid": "k"}"#);
            texts(&[
                &format!("{header}.e30.AA"),
                "arn:aws:sts::1:assumed-role/node/i-1",
            ])
        }),
    ],
};

static AUTHORITY: LazyLock<Issued> =
    LazyLock::new(|| Authority::generate("ca", SystemTime::now()).unwrap());

static CONTROL_PLANE: LazyLock<Discovery> = LazyLock::new(|| {
    let member = node(Some(ControlPlaneKeys {
        member: "a".into(),
        cluster: AUTHORITY.clone(),
        etcd: AUTHORITY.clone(),
        history: Default::default(),
    }));
    let presence = Presence {
        addresses: vec![[192, 0, 2, 1].into(), [1; 16].into()],
        ..Presence::default()
    };
    member.publish(presence).unwrap();
    member
});

fn node(keys: Option<ControlPlaneKeys>) -> Discovery {
    let settings = serde_json::from_value(json!({"expiry": "24h"})).unwrap();
    let membership = keys.map(|keys| (keys, ["a".into()].into()));
    let (names, authority) = (Names::new("test"), AUTHORITY.certificate.clone());
    Discovery::new(names, settings, authority, membership, Default::default()).unwrap()
}

fn questions() -> Vec<Vec<u8>> {
    let ask = |(name, kind)| {
        let mut message = Message::query();
        message.add_query(Query::query(zone::absolute(name).unwrap(), kind));
        message.edns = (kind == RecordType::SRV).then(Edns::new);
        message.to_vec().unwrap()
    };
    let asked = [
        ("api.internal.test", RecordType::A),
        ("_api._tcp.internal.test", RecordType::SRV),
    ];
    asked.map(ask).into()
}

/// A reply fits its packet, carries the question's ID, and gets no reply itself.
fn question(data: &[u8]) -> Option<()> {
    let responder = Responder {
        origin: zone::absolute("internal.test").unwrap(),
        ttl: 10,
        records: Box::new(|| zone::records(&CONTROL_PLANE.names, &CONTROL_PLANE.live(), 10)),
    };
    let reply = responder.reply(data, Transport::Udp)?;
    assert!(reply.len() <= Message::from_vec(data).unwrap().max_payload().into());
    assert_eq!(reply[..2], data[..2]);
    let parsed = Message::from_vec(&reply).unwrap();
    assert_eq!(parsed.message_type, MessageType::Response);
    assert_eq!(responder.reply(&reply, Transport::Tcp), None);
    Some(())
}

/// A worker accepts only what the control-plane node has signed.
fn exchange(data: &[u8]) -> Option<()> {
    let (offered, worker) = (serde_json::from_slice(data).ok()?, node(None));
    worker.absorb(offered);
    let learned = worker.live();
    assert!(learned.is_empty() || learned == CONTROL_PLANE.live());
    learned.first().map(drop)
}

/// A record with a valid signature, but with any content, as from another clock or release.
fn record(data: &[u8]) -> Option<()> {
    let record: Record = serde_json::from_slice(data).ok()?;
    let credentials = CONTROL_PLANE.keyring.current().unwrap();
    let own = credentials.control_plane().unwrap();
    let signed = record.sign(&own.certificate, &own.key).unwrap();
    let worker = node(None);
    worker.absorb(CONTROL_PLANE.offer());
    worker.absorb(serde_json::from_value(json!({"named": ["a"], "records": [signed]})).unwrap());
    assert!(worker.addresses.borrow().keys().eq(["a"]));
    zone::records(&worker.names, &worker.live(), 10).unwrap();
    Some(())
}

fn proof(data: &[u8]) -> Option<()> {
    let text = text(data)?;
    let keys = json!({"keys": [{"kid": "k", "n": "AQAB", "e": "AQAB"}]});
    aws::identity::Caller::of(text);
    assert!(gce::identity::verify(text, &keys, "binding").is_err());
    Some(())
}
