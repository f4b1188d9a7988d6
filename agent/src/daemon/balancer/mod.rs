//! The loopback balancer: a TCP proxy to whichever API servers are ready.

mod health;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use super::listener::accept;

const CONNECTIONS: usize = 2048;
/// A TLS client speaks first, so one that stays silent this long is no client.
const FIRST_BYTE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Ready,
    Unchecked,
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Pool {
    backends: BTreeMap<SocketAddr, Health>,
    connect_timeout: Duration,
}

impl Pool {
    /// Failed back ends come last but are still tried: the checks may be what is broken.
    fn candidates(&self) -> Vec<SocketAddr> {
        let mut order: Vec<_> = self.backends.keys().copied().collect();
        fastrand::shuffle(&mut order);
        order.sort_by_key(|address| self.backends[address]);
        order
    }

    /// A connection is cut only when the client has somewhere better to go.
    fn should_leave(&self, backend: SocketAddr) -> bool {
        self.backends
            .get(&backend)
            .is_none_or(|health| *health == Health::Failed)
            && self
                .backends
                .values()
                .any(|health| *health == Health::Ready)
    }
}

/// Serves for ever. The settings file is read again before each check, and no change to it cuts
/// a connection to a back end that stays.
pub async fn run(listener: TcpListener, settings: PathBuf) -> Result<()> {
    let mut checker = health::Checker::new(settings)?;
    let pool = checker.subscribe();
    tokio::join!(checker.run(), serve(listener, pool));
    Ok(())
}

async fn serve(listener: TcpListener, pool: watch::Receiver<Pool>) {
    let room = Arc::new(Semaphore::new(CONNECTIONS));
    // When full, new clients wait in the backlog: the open connections are watches, and matter more.
    while let Ok(permit) = room.clone().acquire_owned().await {
        let (client, pool) = (accept(&listener).await, pool.clone());
        tokio::spawn(async move {
            if let Err(error) = forward(client, pool).await {
                log::debug!("a connection ended: {error:#}");
            }
            drop(permit);
        });
    }
}

async fn forward(mut client: TcpStream, mut pool: watch::Receiver<Pool>) -> Result<()> {
    timeout(FIRST_BYTE, client.peek(&mut [0])).await??;
    let now = pool.borrow().clone();
    let (backend, mut server) = connect(&now)
        .await
        .context("no API server accepts connections")?;
    server.set_nodelay(true)?;
    setsockopt(&server, sockopt::KeepAlive, &true)?;
    // client-go would take 30 s to notice a dead server, so the connection is closed for it.
    let failed = async {
        pool.wait_for(|pool| pool.should_leave(backend))
            .await
            .map(drop)
    };
    tokio::select! {
        copied = tokio::io::copy_bidirectional(&mut client, &mut server) => copied.map(drop)?,
        _ = failed => {}
    }
    Ok(())
}

async fn connect(pool: &Pool) -> Option<(SocketAddr, TcpStream)> {
    for backend in pool.candidates() {
        if let Ok(Ok(server)) = timeout(pool.connect_timeout, TcpStream::connect(backend)).await {
            return Some((backend, server));
        }
    }
    None
}
