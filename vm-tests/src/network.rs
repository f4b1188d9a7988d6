//! The lab's network: two subnets, and a router that knows each guest's pod range and nothing else.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use anyhow::{Context, Result, ensure};

use crate::files;
use crate::process::Run;

/// The lab's own address: the guests' gateway and name server, and where its servers listen.
pub const LAB: Address = Subnet::First.gateway();
/// Every guest's pod ranges are within these.
pub const POD_CIDR: &str = "10.244.0.0/16";
pub const POD_CIDR_V6: &str = "fd77:244::/48";

pub(crate) const BRIDGE: &str = "br0";
/// A bridge that is never up, and so drops all that its ports send.
const VOID: &str = "void";

/// Each is a bridge, and the lab routes between them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subnet {
    First,
    Second,
}

impl Subnet {
    const fn gateway(self) -> Address {
        Address(1, self)
    }

    fn bridge(self) -> &'static str {
        match self {
            Self::First => BRIDGE,
            Self::Second => "br1",
        }
    }
}

/// A place on a bridge, with an address of each family. It displays as the IPv4 one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Address(u8, Subnet);

impl Address {
    pub fn v4(self) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, self.1 as u8, self.0)
    }

    pub fn v6(self) -> Ipv6Addr {
        Ipv6Addr::new(0xfd77, 0, 0, self.1 as u16, 0, 0, 0, self.0.into())
    }

    /// Fixed by the address, so that neighbours' caches stay right over a reboot.
    pub(crate) fn mac(self) -> String {
        format!("52:54:00:00:{:02x}:{:02x}", self.1 as u8, self.0)
    }

    /// The systemd-networkd file that gives a guest this address. Unless the IPv6 address itself
    /// is exempt from duplicate detection, the kernel keeps it tentative for up to a second.
    pub(crate) fn networkd_config(self) -> String {
        format!(
            "[Match]\nName=eth0\n\n[Network]\nAddress={}/24\nGateway={}\nGateway={}\n\
             IPv6AcceptRA=no\nIPv6DuplicateAddressDetection=0\n\n\
             [Address]\nAddress={}/64\nDuplicateAddressDetection=none\n",
            self.v4(),
            self.1.gateway().v4(),
            self.1.gateway().v6(),
            self.v6()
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
pub(crate) struct Port(u8, pub Subnet);

impl Port {
    pub fn of_first(address: Address) -> Self {
        Self(address.0, address.1)
    }

    pub fn bridge(self) -> &'static str {
        self.1.bridge()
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

    fn route_pods_to(self, address: Address) -> Result<()> {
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
        let bridge = if connected { self.bridge() } else { VOID };
        ip(&format!("link set {} master {bridge}", self.device()))
    }
}

pub(crate) struct Network {
    next: AtomicU8,
    routes_pods: AtomicBool,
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
        ip(&format!("link add {VOID} type bridge"))
            .context("the lab's network needs a kernel with bridges")?;
        for subnet in [Subnet::First, Subnet::Second] {
            let (bridge, own) = (subnet.bridge(), subnet.gateway());
            ip(&format!(
                "link add {bridge} address {} up type bridge mcast_snooping 0",
                own.mac()
            ))?;
            ip(&format!("address add {}/24 dev {bridge}", own.v4()))?;
            ip(&format!("address add {}/64 dev {bridge} nodad", own.v6()))?;
        }
        Ok(Self {
            next: AtomicU8::new(LAB.0 + 1),
            routes_pods: AtomicBool::new(true),
        })
    }

    /// For the guests that boot from now on.
    pub fn route_no_pods(&self) {
        self.routes_pods.store(false, Ordering::Relaxed);
    }

    pub fn route_pods(&self, port: Port, to: Address) -> Result<()> {
        match self.routes_pods.load(Ordering::Relaxed) {
            true => port.route_pods_to(to),
            false => Ok(()),
        }
    }

    /// An address that no guest has had.
    pub fn allocate(&self, subnet: Subnet) -> Result<Address> {
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        ensure!(
            (2..255).contains(&number),
            "the lab's network has no address left"
        );
        Ok(Address(number, subnet))
    }
}

/// Runs `ip` in the lab's network.
pub fn ip(arguments: &str) -> Result<()> {
    Command::new("ip")
        .args(arguments.split(' '))
        .run()
        .map(drop)
}
