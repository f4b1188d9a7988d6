//! Host names to addresses without NSS, whose modules a static glibc must not load.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

/// The addresses of `host`, of both families. An address resolves to itself.
pub async fn resolve(host: &str) -> Result<Vec<IpAddr>> {
    if let Ok(address) = host.trim_matches(['[', ']']).parse() {
        return Ok(vec![address]);
    }
    let listed = in_hosts_file(
        &std::fs::read_to_string("/etc/hosts").unwrap_or_default(),
        host,
    );
    if !listed.is_empty() {
        return Ok(listed);
    }
    // A new resolver each time: resolv.conf changes while a machine boots.
    let builder = TokioResolver::builder_tokio().unwrap_or_else(|_| {
        // With no usable resolv.conf, libc asks the local machine.
        let local = NameServerConfig::udp_and_tcp([127, 0, 0, 1].into());
        let config = ResolverConfig::from_parts(None, Vec::new(), vec![local]);
        TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
    });
    let found = builder.build()?.lookup_ip(host).await;
    let found = found.with_context(|| format!("cannot resolve {host}"))?;
    Ok(found.iter().collect())
}

/// hickory would also ask DNS for the family that the file lacks, and wait for a dead server.
pub fn in_hosts_file(text: &str, host: &str) -> Vec<IpAddr> {
    let host = host.trim_end_matches('.');
    let address_if_named = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?.parse().ok()?;
        words
            .any(|name| name.eq_ignore_ascii_case(host))
            .then_some(address)
    };
    text.lines().filter_map(address_if_named).collect()
}

pub(super) struct WithoutNss;

impl Resolve for WithoutNss {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let addresses = resolve(name.as_str()).await?.into_iter();
            Ok(Box::new(addresses.map(|ip| SocketAddr::new(ip, 0))) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_file_gives_every_address_of_a_name() {
        let text = "10.0.0.1 a API # b\n# 10.0.0.2 api\nfd00::3\tapi\nrubbish api\n";
        let expected: [IpAddr; 2] = ["10.0.0.1".parse().unwrap(), "fd00::3".parse().unwrap()];
        assert_eq!(in_hosts_file(text, "api."), expected);
        assert!(in_hosts_file(text, "b").is_empty());
    }
}
