//! The lab's way to its payload on hosts without micromamba, with the mirror in upstream's place.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::lab::Lab;
use crate::payload::upstream::Upstream;
use crate::payload::{KUBERNETES, Source};
use crate::process::Run;

pub fn run(lab: &Lab) -> Result<()> {
    let served = [
        lab.payload.kubernetes(KUBERNETES)?,
        lab.payload.cni_plugins()?,
        lab.payload.coredns()?,
    ];
    let upstream = Upstream {
        nodeboot: lab.nodeboot().get_program().into(),
        mirror: Some(lab.mirror.url("")),
    };
    let dir = lab.scratch("fetched")?;
    let fetched = ["kubernetes", "cni", "coredns"].map(|name| dir.join(name));

    lab.step(
        "what is fetched through `nodeboot lock` is what the mirror serves",
        || {
            upstream.kubernetes(KUBERNETES, &fetched[0])?;
            upstream.cni_plugins(&fetched[1])?;
            upstream.coredns(&fetched[2])?;
            for (served, fetched) in served.iter().zip(&fetched) {
                Command::new("diff")
                    .arg("--recursive")
                    .args([served, fetched])
                    .run()?;
            }
            Command::new(fetched[0].join("kubeadm"))
                .arg("version")
                .run()
                .map(drop)
        },
    )?;

    lab.step(
        "a download that does not match its checksum is refused",
        || {
            lab.mirror.publish(
                &format!("/release/v{KUBERNETES}/bin/linux/amd64/kubeadm"),
                "truncated",
            )?;
            let error = upstream
                .kubernetes(KUBERNETES, &dir.join("again"))
                .err()
                .map(|error| error.to_string());
            ensure!(
                error
                    .as_ref()
                    .is_some_and(|error| error.contains("kubeadm has the SHA-256")),
                "got {error:?}"
            );
            Ok(())
        },
    )
}
