//! What `packaging/release --all` builds, and the templates for other tools.

pub mod installed;
mod templates;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::agent::config_file;
use crate::delivery::checkout;
use crate::files;
use crate::guest::Guest;
use crate::lab::Lab;
use crate::process::{Run, isolated};

pub fn run(lab: &Lab) -> Result<()> {
    let (dist, guest) = (dist()?, lab.boot("host")?);
    templates::check(lab, &guest)?;
    lab.step("SHA256SUMS covers every file", || checksums(&dist))?;
    lab.step(
        "Syft finds in each SBOM every crate that its binary names",
        || sboms(lab, &dist),
    )?;
    deb(lab, &guest, &dist)?;
    lab.step(
        "install.sh and the archive give a guest nodeboot, its man pages and its completions",
        || without_a_package(&guest, &dist),
    )?;
    lab.step("rpm reads both .rpm files", || rpm(&dist))?;
    lab.step("the arm64 binary applies a config under qemu-user", || {
        arm64(lab, &dist)
    })
}

fn dist() -> Result<PathBuf> {
    let dist = std::env::var_os("NODEBOOT_LAB_DIST").map_or(checkout("dist"), PathBuf::from);
    ensure!(
        dist.join("SHA256SUMS").exists(),
        "run `packaging/release --all` first"
    );
    Ok(dist)
}

fn checksums(dist: &Path) -> Result<()> {
    let mut check = isolated("sha256sum");
    let checked = check.args(["-c", "SHA256SUMS"]).current_dir(dist).run()?;
    for entry in std::fs::read_dir(dist)? {
        let entry = entry?;
        let line = format!("{}: OK", entry.file_name().display());
        let is_exempt = entry.path().is_dir() || entry.file_name() == "SHA256SUMS";
        ensure!(
            is_exempt || checked.lines().any(|it| it == line),
            "{line} is not in {checked}"
        );
    }
    Ok(())
}

fn sboms(lab: &Lab, dist: &Path) -> Result<()> {
    let syft = lab.payload.conda_tools(&["syft"])?.join("bin/syft");
    for name in ["nodeboot-linux-amd64", "nodeboot-linux-arm64"] {
        let mut read = isolated(&syft);
        read.env("SYFT_CHECK_FOR_APP_UPDATE", "false");
        read.args(["convert", "--output=syft-table"]);
        let table = read.arg(dist.join(format!("{name}.cdx.json"))).run()?;
        let as_directory = |row: &str| Vec::from_iter(row.split_whitespace().take(2)).join("-");
        let listed = Vec::from_iter(table.lines().map(as_directory));
        // Panic messages name the directory of their crate.
        let mut find = isolated("grep");
        find.args([
            "--text",
            "--only-matching",
            r"/crates/[[:alnum:]_.+-]*/src/",
        ]);
        for path in find.arg(dist.join(name)).run()?.lines() {
            let directory = path.split('/').nth(2).unwrap_or_default();
            ensure!(
                listed.iter().any(|it| it == directory),
                "{name} has {directory}, and its SBOM only:\n{table}"
            );
        }
    }
    Ok(())
}

fn without_a_package(guest: &Guest, dist: &Path) -> Result<()> {
    let archive = "nodeboot-man-and-completions.tar.gz";
    for name in ["install.sh", "SHA256SUMS", "nodeboot-linux-amd64", archive] {
        guest.upload(&dist.join(name), &format!("/root/release/{name}"))?;
    }
    guest
        .run(&format!(
            "cd /root/release; sh install.sh file://$PWD; cmp nodeboot-linux-amd64 /usr/local/bin/nodeboot
            nodeboot --version; cd /usr/local/share; chmod 2775 .
            tar -xzf /root/release/{archive} -C /usr/local; test $(stat --format %a .) = 2775
            zgrep -q binary.*url man/man1/nodeboot-user-data.1.gz
            . bash-completion/completions/nodeboot; complete -p nodeboot"
        ))
        .map(drop)
}

fn built(dir: &Path, ending: &str) -> Result<PathBuf> {
    let mut paths = std::fs::read_dir(dir)?.flatten().map(|entry| entry.path());
    let found = paths.find(|path| path.to_string_lossy().ends_with(ending));
    found.with_context(|| format!("{} has no *{ending}", dir.display()))
}

fn deb(lab: &Lab, guest: &Guest, dist: &Path) -> Result<()> {
    let everything = "find /etc /usr /var/cache -xdev -path '*nodeboot*' | sort";
    guest.run("rm /usr/local/bin/nodeboot")?;
    guest.upload(&built(dist, "_amd64.deb")?, "/root/first.deb")?;
    let config = config_file(&json!({"files": [{"path": "/etc/motd", "content": "hello"}]}))?;
    guest.write("/etc/node.yaml", config)?;

    lab.step(
        "the .deb installs with units, man pages and completions, and starts nothing",
        || {
            guest.run("dpkg -i /root/first.deb")?;
            guest.run("zgrep -q binary.*url /usr/share/man/man1/nodeboot-user-data.1.gz")?;
            guest.run(". /usr/share/bash-completion/completions/nodeboot; complete -p nodeboot")?;
            guest.expect(
                "systemd-analyze verify --man=no /usr/lib/systemd/system/nodeboot* 2>&1",
                "",
            )?;
            guest.expect("systemctl list-units --no-legend 'nodeboot*'", "")
        },
    )?;
    lab.step("its install applies a config, with no second binary", || {
        guest.run("nodeboot install --cloud none --config /etc/node.yaml; systemctl start nodeboot-bootstrap")?;
        guest.expect("cat /etc/motd; ls /usr/local/bin", "hello")
    })?;
    lab.step(
        "an upgrade keeps the units, which apply the config at the next boot",
        || {
            let (next, binary) = (lab.scratch("next")?, dist.join("nodeboot-linux-amd64"));
            let mut package = isolated(checkout("packaging/package"));
            package
                .arg("amd64")
                .args([&binary, &binary, &next])
                .arg("2")
                .run()?;
            guest.upload(&built(&next, "-2_amd64.deb")?, "/root/next.deb")?;
            guest.run("dpkg -i /root/next.deb; dpkg --verify nodeboot; rm /etc/motd")?;
            guest.run("dpkg-query -W nodeboot | grep -e '-2$'")?;
            guest.reboot()?;
            guest.wait_for("the config is applied", 120, "grep hello /etc/motd")
        },
    )?;
    lab.step(
        "removal leaves no file or unit of nodeboot's, and the node's own files",
        || {
            guest.run("dpkg --purge nodeboot")?;
            guest.expect(everything, "")?;
            guest.expect(
                "systemctl list-units --all --no-legend 'nodeboot*'; cat /etc/motd",
                "hello",
            )
        },
    )
}

fn rpm(dist: &Path) -> Result<()> {
    for arch in ["x86_64", "aarch64"] {
        let package = built(dist, &format!(".{arch}.rpm"))?;
        let query = ["-qp", "--queryformat", "%{NAME} %{ARCH}\n[%{FILENAMES}\n]"];
        let read = isolated("rpm").args(query).arg(&package).run()?;
        for line in [
            &format!("nodeboot {arch}"),
            "/usr/bin/nodeboot",
            "/usr/lib/systemd/system/nodeboot-bootstrap.service",
            "/usr/share/man/man1/nodeboot.1.gz",
            "/usr/share/bash-completion/completions/nodeboot",
        ] {
            ensure!(
                read.lines().any(|found| found == line),
                "no {line} in {read}"
            );
        }
        isolated("rpm")
            .args(["--checksig", "--nosignature"])
            .arg(package)
            .run()?;
    }
    Ok(())
}

fn arm64(lab: &Lab, dist: &Path) -> Result<()> {
    let qemu = lab
        .payload
        .debian_tools(&["qemu-user"])?
        .0
        .join("usr/bin/qemu-aarch64");
    let url = lab.mirror.publish("/tool", "for arm64")?;
    let sha256 = files::sha256(lab.mirror.published("/tool"))?;
    let asset = json!({"name": "tool", "urls": [url], "sha256": {"arm64": sha256}, "install": {"path": "/opt/tool"}});
    let root = lab.scratch("arm64")?;
    let mut apply = isolated(qemu);
    apply.arg(dist.join("nodeboot-linux-arm64"));
    apply.args(["apply", "--config", "-", "--root"]).arg(&root);
    let config = config_file(&json!({"assets": [asset]}))?;
    apply.feed(config.as_bytes())?.success("apply on arm64")?;
    ensure!(files::read(root.join("opt/tool"))? == "for arm64");
    Ok(())
}
