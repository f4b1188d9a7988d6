//! A control-plane node's listener. Anybody may read the member list and the CA, ask to enrol, and
//! prove that the cluster has run. A node's config needs a token or its kubelet's certificate, and
//! the rest, the keys above all, a client certificate from etcd's CA.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::{Bytes, BytesMut};
use futures_util::stream::try_unfold;
use http::{Method, Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsAcceptor;

use super::Discovery;
use crate::clients::daemon::joining::{ASSET, CLUSTER_NAME, CONFIG, JOIN};
use crate::clients::daemon::keys::{KEY_HOLDER, KEYS, TRUST};
use crate::clients::daemon::{
    AUTHORITY, BOOTSTRAPPED, ENROLMENT, MEMBER_LIST, MESSAGE_LIMIT, STATUS,
};
use crate::cluster::enrolment::JoinVerifier;
use crate::cluster::joining::{Caller, JoinService};
use crate::cluster::rotation::KeyService;
use crate::net::listener;
use crate::pki::Subject;

/// Each worker holds one. `LimitNOFILE` in the daemon's unit leaves room for them.
pub(super) const CONNECTIONS: usize = 2048;
/// The limit on a handshake, on a request's body, and on the silence between requests.
const TIMEOUT: Duration = Duration::from_secs(10);
/// After this a connection is asked to close, so that certificates are checked again.
const LIFETIME: Duration = Duration::from_secs(600);
const HEADER_LIMIT: usize = 8192;
/// The limit on a body that anybody may send, so that all connections together hold little memory.
const ANONYMOUS_LIMIT: usize = 16 << 10;
/// The send buffer for a client that does not read its answers.
const UNSENT_LIMIT: usize = 16 << 10;
const CHUNK: usize = 128 << 10;

#[derive(Clone, Copy)]
struct Client {
    address: IpAddr,
    caller: Caller,
}

/// Gives the body of [`STATUS`].
pub type StatusSource = Arc<dyn Fn() -> Option<serde_json::Value> + Send + Sync>;

pub async fn serve(listener: TcpListener, routes: Routes) {
    let routes = Arc::new(routes);
    let handle = |stream| connection(stream, routes.clone());
    listener::serve(listener, CONNECTIONS, LIFETIME + 2 * TIMEOUT, handle).await;
}

/// What the routes answer from.
pub struct Routes {
    pub discovery: Arc<Discovery>,
    pub status: StatusSource,
    pub verifier: Option<Arc<JoinVerifier>>,
    pub joining: Option<Arc<JoinService>>,
    pub keys: Option<Arc<KeyService>>,
}

impl Routes {
    fn keys(&self) -> Result<&KeyService, StatusCode> {
        self.keys.as_deref().ok_or(StatusCode::NOT_FOUND)
    }

    fn joining(&self) -> Result<&JoinService, StatusCode> {
        self.joining.as_deref().ok_or(StatusCode::NOT_FOUND)
    }
}

async fn connection(stream: TcpStream, routes: Arc<Routes>) -> Result<()> {
    let credentials = routes.discovery.keyring.current()?;
    let credentials = credentials.control_plane()?;
    let acceptor = TlsAcceptor::from(credentials.server.clone());
    let address = stream.peer_addr()?.ip();
    let mut stream = timeout(TIMEOUT, acceptor.accept(stream)).await??;
    let session = stream.get_mut().1;
    session.set_buffer_limit(Some(UNSENT_LIMIT));
    let client = Client {
        address,
        caller: caller(
            session.peer_certificates().unwrap_or_default(),
            &*credentials.peers,
        ),
    };
    let opened = Instant::now();
    let service = hyper::service::service_fn(|request| async {
        let answered = match request.uri().path() {
            ASSET => Box::pin(asset(request, &routes)).await,
            _ => answer(request, client, &routes).await.map(whole),
        };
        let mut response = answered.unwrap_or_else(|code| {
            let mut refusal = whole(Vec::new());
            *refusal.status_mut() = code;
            refusal
        });
        if opened.elapsed() > LIFETIME {
            let close = http::HeaderValue::from_static("close");
            response.headers_mut().insert("connection", close);
        }
        Ok::<_, Infallible>(response)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(TIMEOUT)
        .max_buf_size(HEADER_LIMIT);
    Ok(http.serve_connection(TokioIo::new(stream), service).await?)
}

/// `chain` has passed the handshake, so it is from etcd's CA or from the cluster's.
fn caller(chain: &[CertificateDer], peers: &dyn ClientCertVerifier) -> Caller {
    let Some((leaf, rest)) = chain.split_first() else {
        return Caller::Anonymous;
    };
    let is_node = |subject: Subject| subject.organizations.iter().eq(["system:nodes"]);
    if peers
        .verify_client_cert(leaf, rest, UnixTime::now())
        .is_ok()
    {
        match Subject::of_certificate(leaf).is_ok_and(|it| it.common_name == KEY_HOLDER) {
            true => Caller::KeyHolder,
            false => Caller::ControlPlane,
        }
    } else if Subject::of_certificate(leaf).is_ok_and(is_node) {
        Caller::Kubelet
    } else {
        Caller::Anonymous
    }
}

type Reply = Response<UnsyncBoxBody<Bytes, std::io::Error>>;

fn whole(body: Vec<u8>) -> Reply {
    Response::new(
        Full::from(body)
            .map_err(|never| match never {})
            .boxed_unsync(),
    )
}

async fn asset(request: Request<Incoming>, routes: &Routes) -> Result<Reply, StatusCode> {
    let request = body(request, ANONYMOUS_LIMIT).await?;
    let file = available(routes.joining()?.asset(&request).await)?;
    let file = file.ok_or(StatusCode::NOT_FOUND)?;
    let length = available(file.metadata().map_err(Into::into))?.len();
    let chunks = try_unfold(tokio::fs::File::from_std(file), async |mut file| {
        let mut chunk = BytesMut::with_capacity(CHUNK);
        let length = file.read_buf(&mut chunk).await?;
        Ok((length > 0).then(|| (Frame::data(chunk.freeze()), file)))
    });
    let mut reply = Response::new(StreamBody::new(chunks).boxed_unsync());
    reply
        .headers_mut()
        .insert(http::header::CONTENT_LENGTH, length.into());
    Ok(reply)
}

/// The cause is for the log alone, since anybody may have asked.
fn available<T>(outcome: Result<T>) -> Result<T, StatusCode> {
    outcome.map_err(|cause| {
        log::debug!("cannot answer a node: {cause:#}");
        StatusCode::SERVICE_UNAVAILABLE
    })
}

/// The same for a request that only an operator makes.
fn logged<T>(outcome: Result<T>) -> Result<T, StatusCode> {
    available(outcome.inspect_err(|cause| log::warn!("{cause:#}")))
}

async fn answer(
    request: Request<Incoming>,
    client: Client,
    routes: &Routes,
) -> Result<Vec<u8>, StatusCode> {
    let discovery = &routes.discovery;
    match (request.method(), request.uri().path()) {
        (&Method::GET, AUTHORITY) => Ok(discovery.offered_authorities.clone().into()),
        (&Method::GET, MEMBER_LIST) => json(&discovery.offer()),
        (_, MEMBER_LIST | STATUS) if client.caller != Caller::ControlPlane => {
            Err(StatusCode::FORBIDDEN)
        }
        (&Method::GET, TRUST) => json(&routes.keys()?.statement),
        (_, KEYS) if client.caller != Caller::KeyHolder => Err(StatusCode::FORBIDDEN),
        (&Method::GET, KEYS) => json(&logged(routes.keys()?.state())?),
        (&Method::POST, KEYS) => {
            let offered = Box::pin(body(request, MESSAGE_LIMIT)).await?;
            json(&logged(routes.keys()?.offer(&offered))?)
        }
        (&Method::GET, STATUS) => json(&(routes.status)().ok_or(StatusCode::NOT_FOUND)?),
        (&Method::POST, MEMBER_LIST) => {
            discovery.absorb(body(request, MESSAGE_LIMIT).await?);
            json(&discovery.offer())
        }
        (&Method::POST, BOOTSTRAPPED) => {
            let proof = body(request, ANONYMOUS_LIMIT).await?;
            (discovery.accept_proof(&proof)).or(Err(StatusCode::FORBIDDEN))?;
            Ok(Vec::new())
        }
        (&Method::POST, ENROLMENT) => {
            let enrolment = body(request, ANONYMOUS_LIMIT).await?;
            let verifier = routes.verifier.as_ref().ok_or(StatusCode::NOT_FOUND)?;
            // Boxed, or every connection would reserve memory for a call to the cloud.
            let verdict = Box::pin(verifier.verify(&enrolment, client.address)).await;
            json(&verdict.ok_or(StatusCode::SERVICE_UNAVAILABLE)?)
        }
        (&Method::GET, CLUSTER_NAME) => routes.joining().map(|_| discovery.names.cluster().into()),
        (&Method::POST, JOIN) => {
            let request = body(request, ANONYMOUS_LIMIT).await?;
            json(&available(
                Box::pin(routes.joining()?.join(&request)).await,
            )?)
        }
        (&Method::POST, CONFIG) => {
            let request = body(request, ANONYMOUS_LIMIT).await?;
            json(&available(
                Box::pin(routes.joining()?.config(client.caller, &request)).await,
            )?)
        }
        _ => Err(StatusCode::NOT_FOUND),
    }
}

async fn body<T: DeserializeOwned>(
    request: Request<Incoming>,
    limit: usize,
) -> Result<T, StatusCode> {
    let body = Limited::new(request.into_body(), limit).collect();
    let body = timeout(TIMEOUT, body)
        .await
        .or(Err(StatusCode::REQUEST_TIMEOUT))?
        .or(Err(StatusCode::PAYLOAD_TOO_LARGE))?;
    serde_json::from_slice(&body.to_bytes()).or(Err(StatusCode::BAD_REQUEST))
}

fn json(value: &impl Serialize) -> Result<Vec<u8>, StatusCode> {
    serde_json::to_vec(value).or(Err(StatusCode::INTERNAL_SERVER_ERROR))
}
