//! The other scenarios prove nothing unless the lab's confinement and faults are real.

use anyhow::{Result, ensure};

use crate::files;
use crate::guest::Guest;
use crate::lab::Lab;
use crate::network::LAB;
use crate::process::{Run, isolated};

pub fn run(lab: &Lab) -> Result<()> {
    let (a, b) = lab.step("two guests boot, with no failed unit", || {
        let (a, b) = (lab.boot("a")?, lab.boot("b")?);
        b.expect("ip -6 address show scope global tentative", "")?;
        a.expect("systemctl is-system-running --wait; hostname", "running\na")?;
        ensure!(
            a.read("/etc/machine-id")? != b.read("/etc/machine-id")?,
            "they share a machine ID"
        );
        Ok((a, b))
    })?;

    lab.step(
        "a guest's systemd has the controllers that kubelet needs",
        || {
            let limits = "-p MemoryMax=64M -p CPUQuota=50% -p TasksMax=77";
            a.run(&format!(
                "systemd-run --unit limited {limits} sleep infinity"
            ))?;
            let limit = |files: &str| {
                format!(
                    "cat $(find /sys/fs/cgroup -path '*/limited.service/*' -regex '.*/{files}')"
                )
            };
            a.expect(&limit(r"memory.\(max\|limit_in_bytes\)"), "67108864")?;
            a.expect(
                &format!("{} | cut -d' ' -f1", limit(r"cpu.\(max\|cfs_quota_us\)")),
                "50000",
            )?;
            a.expect(&limit("pids.max"), "77")?;
            a.run("cat /sys/fs/cgroup/cpuset.cpus || cat /sys/fs/cgroup/cpuset/cpuset.cpus")
                .map(drop)
        },
    )?;

    lab.step("the network has no way out", || {
        let routes = isolated("ip").args(["route", "show", "default"]).run()?;
        ensure!(routes.is_empty(), "the lab has a default route: {routes}");
        let links = isolated("ip").args(["-brief", "link"]).run()?;
        ensure!(
            links.lines().count() == 6,
            "expected loopback, three bridges and two ports: {links}"
        );
        Ok(())
    })?;

    lab.step("the host's kernel is out of a guest's reach", || {
        let before = files::read("/proc/sys/vm/overcommit_memory")?;
        a.run("findmnt -O ro /proc/sys; findmnt -O ro /sys; findmnt -t tmpfs /proc/sys/vm/overcommit_memory")?;
        a.run(&format!("sysctl vm.overcommit_memory={}", if before.trim() == "1" { 0 } else { 1 }))?;
        ensure!(files::read("/proc/sys/vm/overcommit_memory")? == before, "the host's sysctl changed");
        a.run("! setpriv --dump | grep -E 'sys_(module|time|boot)'")?;
        a.run("modprobe --all overlay br_netfilter; sysctl net.ipv4.ip_forward=1").map(drop)
    })?;

    lab.step(
        "the mirror answers over both families, by range, and not when it is down",
        || {
            let url = lab.mirror.publish("/digits", "0123456789")?;
            a.expect(&format!("curl -fsS --range 4-6 {url}"), "456")?;
            a.expect(
                &format!("curl -fsS http://[{}]:8000/digits", LAB.v6()),
                "0123456789",
            )?;
            let seen: Vec<_> = lab
                .mirror
                .take_requests()
                .iter()
                .map(|request| (request.client, request.status))
                .collect();
            ensure!(
                seen == [
                    (a.address().v4().into(), 206),
                    (a.address().v6().into(), 200)
                ],
                "it logged {seen:?}"
            );
            lab.mirror.take_down()?;
            a.expect(&format!("curl -s {url} || echo $?"), "7")?;
            lab.mirror.bring_up()
        },
    )?;

    lab.step("a partition drops traffic until it heals", || {
        listen(&b)?;
        let (v4, v6) = (b.address().v4().to_string(), b.address().v6().to_string());
        a.run(&format!("{}; {}", connect(&v4, 30), connect(&v6, 30)))?;
        b.partition()?;
        ensure!(!a.try_run(&connect(&v4, 1))?.succeeded(), "a reached b");
        ensure!(
            !b.try_run(&format!("curl -m 1 {}", lab.mirror.url("/digits")))?
                .succeeded(),
            "b reached the lab"
        );
        b.heal()?;
        a.wait_for("a reaches b again", 30, &connect(&v4, 1))
            .map(drop)
    })?;

    lab.step("a guest's pod range follows it to a new address", || {
        let old = b.address();
        ensure!(b.readdress()? != old, "the address is the same");
        b.boot()?;
        let pod = b.pod_cidr().replace("0/24", "1");
        b.run(&format!("ip address add {pod} dev lo"))?;
        listen(&b)?;
        a.run(&connect(&pod, 30)).map(drop)
    })?;

    lab.step(
        "a disk survives a reboot and a power cut, and a blank one is blank",
        || {
            let boot_id = a.boot_id()?;
            a.write("/root/note", "kept")?;
            a.reboot()?;
            ensure!(a.boot_id()? != boot_id, "the boot ID is the same");
            a.cut_power()?;
            a.boot()?;
            a.expect("cat /root/note", "kept")?;
            a.blank_disk()?;
            a.boot()?;
            a.run("test ! -e /root/note; test -x /usr/local/bin/nodeboot")
                .map(drop)
        },
    )
}

fn listen(guest: &Guest) -> Result<()> {
    guest
        .run("systemd-run --socket-property=ListenStream=7000 sleep infinity")
        .map(drop)
}

fn connect(address: &str, seconds: u32) -> String {
    format!("timeout {seconds} bash -c ': </dev/tcp/{address}/7000'")
}
