//! The accept loop of every TCP listener.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

/// Serves each connection for at most `lifetime`, and at most `capacity` at once. When full, the
/// oldest makes room: requests are short, so clients that hang cannot lock out those that do not.
pub async fn serve<F>(
    listener: TcpListener,
    capacity: usize,
    lifetime: Duration,
    handle: impl Fn(TcpStream) -> F,
) where
    F: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        let connection = handle(accept(&listener).await);
        open.retain(|task| !task.is_finished());
        if open.len() >= capacity {
            open.pop_front().inspect(JoinHandle::abort);
        }
        open.push_back(tokio::spawn(async move {
            if let Ok(Err(error)) = tokio::time::timeout(lifetime, connection).await {
                log::debug!("a connection failed: {error:#}");
            }
        }));
    }
}

/// The next connection. Errors, such as a lack of descriptors, pass with time.
pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                _ = stream.set_nodelay(true);
                return stream;
            }
            Err(error) => {
                log::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    async fn echo(capacity: usize, lifetime: Duration) -> std::net::SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve(listener, capacity, lifetime, async |mut stream| {
            let byte = stream.read_u8().await?;
            Ok(stream.write_u8(byte).await?)
        }));
        address
    }

    #[tokio::test]
    async fn a_full_listener_drops_its_oldest_connection_for_a_new_one() {
        let address = echo(1, Duration::from_secs(3600)).await;
        let mut hanging = TcpStream::connect(address).await.unwrap();
        let mut honest = TcpStream::connect(address).await.unwrap();
        honest.write_u8(7).await.unwrap();
        assert_eq!(honest.read_u8().await.unwrap(), 7);
        assert!(hanging.read_u8().await.is_err());
    }

    #[tokio::test]
    async fn a_connection_ends_with_its_lifetime() {
        let address = echo(9, Duration::from_millis(10)).await;
        assert!(
            TcpStream::connect(address)
                .await
                .unwrap()
                .read_u8()
                .await
                .is_err()
        );
    }
}
