//! The few calls of the EC2 API that a node makes.

use anyhow::{Context, Result};
use reqwest::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Aws, Service, from_xml};
use crate::cloud::PodCapacity;
use crate::source::Sources;
use crate::source::retry::retry;

type Parameters = Vec<(String, String)>;

async fn call<T: DeserializeOwned>(
    via: &Sources,
    action: &str,
    parameters: &Parameters,
) -> Result<T> {
    let body = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs([("Action", action), ("Version", "2016-11-15")])
        .extend_pairs(parameters)
        .finish();
    let what = format!("calling ec2:{action}");
    let answer = retry(&what, via.deadline, || async {
        let mut call = Aws(via).call(Service::Ec2, None).await?;
        call.method = Method::POST;
        call.headers = vec![("content-type", "application/x-www-form-urlencoded".into())];
        call.body = body.clone().into();
        Aws(via).fetch(&call).await
    });
    from_xml(&answer.await.with_context(|| format!("failed {what}"))?)
}

/// How EC2 writes every list.
#[derive(Deserialize)]
struct Set<T> {
    #[serde(default = "Vec::new")]
    item: Vec<T>,
}

impl<T> Default for Set<T> {
    fn default() -> Self {
        Self { item: Vec::new() }
    }
}

pub async fn pod_capacity(via: &Sources, instance_type: &str) -> Result<PodCapacity> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Answer {
        instance_type_set: Set<Type>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Type {
        hypervisor: Option<String>,
        v_cpu_info: Cpus,
        network_info: Network,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Cpus {
        default_v_cpus: u16,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Network {
        maximum_network_interfaces: u16,
        ipv4_addresses_per_interface: u16,
        #[serde(default)]
        default_network_card_index: u16,
        #[serde(default)]
        network_cards: Set<Card>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Card {
        network_card_index: u16,
        maximum_network_interfaces: u16,
    }
    let parameters = vec![("InstanceType.1".into(), instance_type.into())];
    let answer: Answer = call(via, "DescribeInstanceTypes", &parameters).await?;
    let found = answer.instance_type_set.item.into_iter().next();
    let found = found.with_context(|| format!("EC2 does not know the type {instance_type}"))?;
    let network = found.network_info;
    // The VPC CNI uses only the default card of a type that has several.
    let mut cards = network.network_cards.item.iter();
    let card = cards.find(|card| card.network_card_index == network.default_network_card_index);
    Ok(PodCapacity {
        interfaces: card.map_or(network.maximum_network_interfaces, |card| {
            card.maximum_network_interfaces
        }),
        addresses_per_interface: network.ipv4_addresses_per_interface,
        cpus: found.v_cpu_info.default_v_cpus,
        // Bare metal names no hypervisor, and is built on Nitro.
        takes_prefixes: found.hypervisor.as_deref() != Some("xen"),
    })
}
