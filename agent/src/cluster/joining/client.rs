//! A blank machine's first contact with a cluster, of which it knows an address and the CA's hash.

use std::io::Read;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use reqwest::StatusCode;
use serde_json::json;
use tokio::task::block_in_place;

use crate::assets::Cache;
use crate::clients::daemon::joining::{
    ASSET, AssetRequest, CLUSTER_NAME, JOIN, JoinRequest, Verdict, Welcome,
};
use crate::clients::daemon::{AUTHORITY, DaemonClient, MEMBER_LIST};
use crate::cluster::discovery::{self, Exchange};
use crate::config::Problems;
use crate::config::assets::Download;
use crate::config::components::Moment;
use crate::config::discovery::{Discovery, HostPort};
use crate::model::discovery::{API_PORT, Names};
use crate::net::http::{self, ErrorStatus};
use crate::net::retry::{Fault, retry};
use crate::net::{BlockingBody, Body, Deadline, resolver, tls};
use crate::pki::pin;
use crate::pki::token::PinnedToken;
use crate::types::DnsName;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Enough for a daemon or an API server to restart, and not so much that a typo wastes minutes.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const NEW_TOKEN: &str =
    "`nodeboot token create --print-join-command` on a control-plane node makes a new one";

/// A control-plane node's daemon that has proved to be of the token's cluster.
pub struct Contact {
    pub address: SocketAddr,
    client: DaemonClient,
    token: PinnedToken,
}

fn client(tls: rustls::ClientConfig) -> Result<DaemonClient> {
    let http = http::direct(tls)
        .redirect(reqwest::redirect::Policy::none())
        .build()?;
    Ok(DaemonClient {
        http,
        timeout: TIMEOUT,
    })
}

/// The CA that a daemon claims to belong to, as PEM.
pub async fn offered_authority(address: SocketAddr) -> Result<String> {
    let stranger = client(tls::unauthenticated())?;
    Ok(String::from_utf8(
        stranger.send(address, AUTHORITY, None).await?,
    )?)
}

impl Contact {
    /// Tries each address of `seed` until one grants or refuses the `request`.
    pub async fn join(
        seed: &HostPort,
        token: &PinnedToken,
        request: &JoinRequest,
        deadline: Deadline,
    ) -> Result<(Self, Welcome)> {
        let port = seed.port.unwrap_or(Discovery::default().port);
        if port == API_PORT {
            bail!(Problems::one(format!(
                "{port} is the API server's port; give the address without it"
            )));
        }
        let attempt = || async {
            let mut failure = anyhow!("{seed} has no address");
            for ip in resolver::resolve(&seed.host)
                .await
                .map_err(Fault::transient)?
            {
                match Self::ask((ip, port).into(), token, request).await {
                    Err(cause) if cause.is::<Problems>() => return Err(Fault::permanent(cause)),
                    Err(cause) => failure = cause,
                    Ok(granted) => return Ok(granted),
                }
            }
            Err(Fault::transient(failure))
        };
        let joined = retry(
            "reaching the control plane",
            deadline.or_after(DEFAULT_TIMEOUT),
            attempt,
        );
        joined.await.map_err(|cause| match cause.is::<Problems>() {
            true => cause,
            false => cause.context(format!(
                "cannot join through {seed}, which must be a control-plane node with the port {port} open"
            )),
        })
    }

    async fn ask(
        address: SocketAddr,
        token: &PinnedToken,
        request: &JoinRequest,
    ) -> Result<(Self, Welcome)> {
        // The token is sent only once the server has proved that it belongs to the pinned CA.
        let (stranger, offered) = (
            client(tls::unauthenticated())?,
            offered_authority(address).await?,
        );
        let authority = pin::select(&offered, &token.ca.to_string()).map_err(|_| {
            Problems::one(format!(
                "the cluster at {address} has another CA than the token names: the token is mistyped, or is another cluster's"
            ))
        })?;
        let name = match stranger.send(address, CLUSTER_NAME, None).await {
            Err(cause) if ErrorStatus::is(&cause, StatusCode::NOT_FOUND) => bail!(Problems::one(
                "this cluster holds no config for its nodes, since `nodeboot up` did not make it; \
                 give this machine the worker's config, and run `nodeboot apply`"
            )),
            name => String::from_utf8(name?)?
                .parse::<DnsName>()
                .map_err(anyhow::Error::msg)?,
        };
        let client = client(discovery::client_config(
            &Names::new(&name),
            &authority,
            None,
        )?)?;
        match client.json(address, JOIN, Some(&json!(request))).await? {
            Verdict::Granted(welcome) => Ok((
                Self {
                    address,
                    client,
                    token: token.clone(),
                },
                welcome,
            )),
            Verdict::Refused(cause) => bail!(Problems::one(cause)),
            Verdict::BadToken(_) if token.expires <= SystemTime::now() => {
                let end = Moment(token.expires);
                bail!(Problems::one(format!(
                    "the token expired at {end}; {NEW_TOKEN}"
                )))
            }
            Verdict::BadToken(cause) => bail!(Problems::one(format!("{cause}; {NEW_TOKEN}"))),
        }
    }

    /// Whether a control-plane node with this name has announced itself lately.
    pub async fn is_running(&self, member: &str) -> Result<bool> {
        let exchange: Exchange = self.client.json(self.address, MEMBER_LIST, None).await?;
        Ok(exchange.has_live(member))
    }

    /// Copies a download from that node's cache, and says whether it had one.
    pub async fn fetch(&self, download: &Download, cache: &Cache) -> Result<bool> {
        // Its daemon restarts whenever its config changes, as when another member joins.
        let attempt = || self.fetch_once(download, cache);
        retry("copying a download", Deadline::NEVER, attempt).await
    }

    async fn fetch_once(&self, download: &Download, cache: &Cache) -> Result<bool, Fault> {
        let (token, digest) = (self.token.token.expose(), download.digest);
        let request = (self.client.http).post(format!("https://{}{ASSET}", self.address));
        let response =
            http::send(request.json(&AssetRequest { token, digest }), http::IDLE).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(false);
        }
        let response = http::success(response)?;
        let length = response.content_length().context("it named no length")?;
        let content = BlockingBody::new(Body::response(response, http::IDLE)?);
        let content = content.take(download.size.unwrap_or(length));
        match block_in_place(|| cache.insert(&digest, content)).map_err(BlockingBody::fault)? {
            true => Ok(true),
            false => Err(Fault::permanent(anyhow!(
                "its copy does not match the hash"
            ))),
        }
    }
}
