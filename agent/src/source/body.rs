//! The bytes of one attempt to read a location.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::anyhow;
use bytes::{Bytes, BytesMut};
use reqwest::header::CONTENT_RANGE;
use reqwest::{RequestBuilder, Response, StatusCode};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::conditional::{Part, Validator};
use super::http;
use super::retry::Fault;

const CHUNK: usize = 256 * 1024;

#[derive(Debug, thiserror::Error)]
#[error("it is larger than the limit of {}", indicatif::BinaryBytes(*.0 as u64))]
pub struct TooLarge(pub usize);

pub struct Body {
    stream: Stream,
    /// The offset in the whole object of this body's first byte.
    pub start: u64,
    /// The size of the whole object, if it is known.
    pub size: Option<u64>,
    pub(super) validator: Option<Validator>,
}

enum Stream {
    Local(Box<dyn AsyncRead + Send + Unpin>),
    Remote { response: Response, idle: Duration },
}

impl Body {
    pub fn reader(reader: impl AsyncRead + Send + Unpin + 'static) -> Self {
        Self {
            stream: Stream::Local(Box::new(reader)),
            start: 0,
            size: None,
            validator: None,
        }
    }

    pub fn bytes(bytes: Vec<u8>) -> Self {
        Self::reader(std::io::Cursor::new(bytes))
    }

    pub fn stdin() -> Result<Self, Fault> {
        let input = std::io::stdin().as_fd().try_clone_to_owned();
        let input = std::fs::File::from(input.map_err(Fault::permanent)?);
        Ok(Self::reader(tokio::fs::File::from_std(input)))
    }

    pub async fn file(path: &Path) -> Result<Self, Fault> {
        let file = tokio::fs::File::open(path)
            .await
            .map_err(Fault::permanent)?;
        let metadata = file.metadata().await.map_err(Fault::permanent)?;
        Ok(Self {
            size: metadata.is_file().then_some(metadata.len()),
            ..Self::reader(file)
        })
    }

    /// Sends a GET, asking for `part`.
    pub async fn download(
        request: RequestBuilder,
        part: Part<'_>,
        idle: Duration,
    ) -> Result<Self, Fault> {
        let request = match part.header() {
            Some((name, value)) => request.header(name, value),
            None => request,
        };
        Self::response(http::success(http::send(request, idle).await?)?, idle)
    }

    /// The body of a successful response.
    pub fn response(response: Response, idle: Duration) -> Result<Self, Fault> {
        let (start, size) = match response.status() {
            StatusCode::PARTIAL_CONTENT => content_range(&response).ok_or_else(|| {
                Fault::permanent(anyhow!("the server sent a part without saying which"))
            })?,
            _ => (0, response.content_length()),
        };
        let validator = Validator::of(&response);
        let stream = Stream::Remote { response, idle };
        Ok(Self {
            stream,
            start,
            size,
            validator,
        })
    }

    /// The next bytes, or `None` at the end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Fault> {
        match &mut self.stream {
            Stream::Local(reader) => {
                let mut buffer = BytesMut::with_capacity(CHUNK);
                let read = reader.read_buf(&mut buffer).await;
                Ok((read.map_err(Fault::permanent)? > 0).then(|| buffer.freeze()))
            }
            Stream::Remote { response, idle } => http::unless_idle(*idle, response.chunk()).await,
        }
    }

    /// All the bytes, unless there are more than `limit`.
    pub async fn collect(mut self, limit: usize) -> Result<Vec<u8>, Fault> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if bytes.len() + chunk.len() > limit {
                return Err(Fault::permanent(TooLarge(limit)));
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }
}

/// The start and the total of `Content-Range: bytes START-END/TOTAL`.
fn content_range(response: &Response) -> Option<(u64, Option<u64>)> {
    let header = response.headers().get(CONTENT_RANGE)?.to_str().ok()?;
    let (range, total) = header.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, total.parse().ok()))
}
