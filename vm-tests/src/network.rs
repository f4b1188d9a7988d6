//! The lab's network: one bridge, and a router that knows each guest's pod range and nothing else.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result, ensure};

use crate::files;
use crate::process::Run;

/// The lab's own address: the guests' gateway and name server, and where its servers listen.
pub const LAB: Address = Address(1);
/// Every guest's pod ranges are within these.
pub const POD_CIDR: &str = "10.244.0.0/16";
pub const POD_CIDR_V6: &str = "fd77:244::/48";

pub(crate) const BRIDGE: &str = "br0";
/// A bridge that is never up, and so drops all that its ports send.
const VOID: &str = "void";

/// A place on the bridge, with an address of each family. It displays as the IPv4 one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Address(u8);

impl Address {
    pub fn v4(self) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, 0, self.0)
    }

    pub fn v6(self) -> Ipv6Addr {
        Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, self.0.into())
    }

    /// Fixed by the address, so that neighbours' caches stay right over a reboot.
    pub(crate) fn mac(self) -> String {
        format!("52:54:00:00:00:{:02x}", self.0)
    }

    /// The systemd-networkd file that gives a guest this address.
    pub(crate) fn networkd_config(self) -> String {
        format!(
            "[Match]\nName=eth0\n\n[Network]\nAddress={}/24\nAddress={}/64\nGateway={}\nGateway={}\n\
             IPv6AcceptRA=no\nIPv6DuplicateAddressDetection=0\n",
            self.v4(),
            self.v6(),
            LAB.v4(),
            LAB.v6()
        )
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.v4().fmt(formatter)
    }
}

/// What a guest keeps when its address changes: its port on the bridge and its pod ranges.
#[derive(Clone, Copy)]
pub(crate) struct Port(u8);

impl Port {
    pub fn of_first(address: Address) -> Self {
        Self(address.0)
    }

    pub fn device(self) -> String {
        format!("port{}", self.0)
    }

    pub fn pod_cidr(self) -> String {
        format!("10.244.{}.0/24", self.0)
    }

    pub fn pod_cidr_v6(self) -> String {
        format!("fd77:244:0:{:x}::/64", self.0)
    }

    pub fn route_pods_to(self, address: Address) -> Result<()> {
        ip(&format!(
            "route replace {} via {}",
            self.pod_cidr(),
            address.v4()
        ))?;
        ip(&format!(
            "route replace {} via {}",
            self.pod_cidr_v6(),
            address.v6()
        ))
    }

    /// Drops or passes every frame. The guest sees no change of its link either way.
    pub fn set_connected(self, connected: bool) -> Result<()> {
        let bridge = if connected { BRIDGE } else { VOID };
        ip(&format!("link set {} master {bridge}", self.device()))
    }
}

pub(crate) struct Network {
    next: AtomicU8,
}

impl Network {
    /// Sets up the network namespace that the caller is in, which must be a fresh one.
    pub fn create() -> Result<Self> {
        for (key, value) in [
            ("ipv4/ip_forward", "1"),
            ("ipv6/conf/all/forwarding", "1"),
            ("ipv6/conf/default/accept_dad", "0"),
            // Redirects would leave guests with routes that go stale when an address changes.
            ("ipv4/conf/all/send_redirects", "0"),
            ("ipv4/conf/default/send_redirects", "0"),
            // What cannot be reached should fail at once, every time.
            ("ipv4/icmp_ratemask", "0"),
        ] {
            files::write(format!("/proc/sys/net/{key}"), value)
                .context("the lab's network needs a kernel with IPv4 and IPv6")?;
        }
        ip("link set lo up")?;
        ip(&format!(
            "link add {BRIDGE} address {} up type bridge mcast_snooping 0",
            LAB.mac()
        ))
        .context("the lab's network needs a kernel with bridges")?;
        ip(&format!("link add {VOID} type bridge"))?;
        ip(&format!("address add {}/24 dev {BRIDGE}", LAB.v4()))?;
        ip(&format!("address add {}/64 dev {BRIDGE} nodad", LAB.v6()))?;
        Ok(Self {
            next: AtomicU8::new(LAB.0 + 1),
        })
    }

    /// An address that no guest has had.
    pub fn allocate(&self) -> Result<Address> {
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        ensure!(
            (2..255).contains(&number),
            "the lab's network has no address left"
        );
        Ok(Address(number))
    }
}

/// Runs `ip` in the lab's network.
pub fn ip(arguments: &str) -> Result<()> {
    Command::new("ip")
        .args(arguments.split(' '))
        .run()
        .map(drop)
}
