//! What stands in for the outside world that several scenarios' guests cannot reach.

use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::agent::APPLY;
use crate::emulators::server;
use crate::guest::Guest;
use crate::lab::Lab;
use crate::wait::wait_for;

/// A repository that only a proxy could reach.
pub const BEHIND_PROXY: &str = "http://packages.lab.test/repository";

/// Installs these files of Debian's `package` and its dependencies, as a package of that name.
pub fn install_repacked(lab: &Lab, guest: &Guest, package: &str, paths: &[&str]) -> Result<()> {
    let tree = lab.payload.debian_tools(&[package])?.0;
    for path in paths {
        guest.upload(
            &tree.join(path).canonicalize()?,
            &format!("/root/{package}/{path}"),
        )?;
    }
    let control = format!(
        "Package: {package}\nVersion: 1\nArchitecture: all\nMaintainer: lab\nDescription: lab\n"
    );
    guest.write(&format!("/root/{package}/DEBIAN/control"), control)?;
    let install =
        format!("cd /root; dpkg-deb -Znone --build {package}; dpkg --install {package}.deb");
    guest.run(&install).map(drop)
}

/// Fails unless the guest's package manager asks the config's proxy for [`BEHIND_PROXY`].
pub fn expect_packages_by_proxy(guest: &Guest) -> Result<()> {
    let asked = Arc::new(Mutex::new(Vec::new()));
    let log = asked.clone();
    let proxy = server::serve(3128, move |request| {
        log.lock().unwrap().push(request.line.clone());
        (404, String::new())
    })?;
    guest.configure(&json!({"proxy": {"http": proxy}, "packages": ["proxied"]}))?;
    // The package does not exist, so the run is not waited for.
    guest.run(&format!("systemd-run --quiet --unit proxied {APPLY}"))?;
    let is_for_it = |line: &String| line.starts_with(&format!("GET {BEHIND_PROXY}/"));
    wait_for("the proxy is asked for the repository", 60, || {
        let asked = asked.lock().unwrap();
        ensure!(asked.iter().any(is_for_it), "it saw {asked:?}");
        Ok(())
    })
}
