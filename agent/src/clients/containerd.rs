//! A thin client of containerd's own image service, for the labels that CRI does not show.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use prost::Message;
use tonic::Request;
use tonic::metadata::MetadataValue;

use super::grpc::{LocalService, reply_within};
use crate::model::resource::ImageStore;
use crate::net::Deadline;
use crate::types::AbsolutePath;

/// A run holds the lock, which the daemon needs in order to restart a containerd that hangs.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// A write waits for the disk, which other imports may keep busy.
const WRITE_TIMEOUT: Duration = Duration::from_secs(120);

pub type Labels = HashMap<String, String>;
/// Each image's labels, by its name.
pub type Listing = HashMap<String, Labels>;

pub struct Images(LocalService);

impl Images {
    /// `None` if containerd is not running.
    pub fn connect(socket: &AbsolutePath) -> Option<Self> {
        let is_listening = UnixStream::connect(socket).is_ok();
        is_listening.then(|| Self(LocalService::new(socket)))
    }

    pub async fn list(&self, deadline: Deadline) -> Result<Listing> {
        let response: ListImagesResponse = self
            .call("List", ListImagesRequest {}, READ_TIMEOUT, deadline)
            .await?;
        let images = response.images.into_iter();
        Ok(images.map(|image| (image.name, image.labels)).collect())
    }

    /// Sets these labels and leaves the others. An empty value removes one.
    pub async fn label(&self, name: &str, labels: Labels, deadline: Deadline) -> Result<()> {
        let paths = labels.keys().map(|key| format!("labels.{key}")).collect();
        let request = UpdateImageRequest {
            image: Some(Image {
                name: name.into(),
                labels,
                // containerd reads it without checking that it is there, whatever the mask says.
                target: Some(Descriptor {}),
            }),
            update_mask: Some(FieldMask { paths }),
        };
        let UpdateImageResponse {} = self
            .call("Update", request, WRITE_TIMEOUT, deadline)
            .await?;
        Ok(())
    }

    async fn call<Response: Message + Default + 'static>(
        &self,
        method: &str,
        message: impl Message + 'static,
        timeout: Duration,
        deadline: Deadline,
    ) -> Result<Response> {
        let mut request = Request::new(message);
        let namespace = MetadataValue::from_static(ImageStore::NAMESPACE);
        (request.metadata_mut()).insert("containerd-namespace", namespace);
        let path = format!("/containerd.services.images.v1.Images/{method}");
        let call = reply_within(timeout, self.0.unary(&path, request));
        let reply = deadline.wait("waiting for containerd", call).await?;
        reply.with_context(|| format!("containerd's Images.{method} failed"))
    }
}

#[derive(Message)]
struct Image {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(map = "string, string", tag = "2")]
    labels: Labels,
    #[prost(message, optional, tag = "3")]
    target: Option<Descriptor>,
}

#[derive(Message)]
struct Descriptor {}

#[derive(Message)]
struct ListImagesRequest {}

#[derive(Message)]
struct ListImagesResponse {
    #[prost(message, repeated, tag = "1")]
    images: Vec<Image>,
}

#[derive(Message)]
struct UpdateImageRequest {
    #[prost(message, optional, tag = "1")]
    image: Option<Image>,
    #[prost(message, optional, tag = "2")]
    update_mask: Option<FieldMask>,
}

#[derive(Message)]
struct UpdateImageResponse {}

#[derive(Message)]
struct FieldMask {
    #[prost(string, repeated, tag = "1")]
    paths: Vec<String>,
}
