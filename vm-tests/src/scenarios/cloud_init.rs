//! A stock system with real cloud-init is given nothing but the output of `user-data`.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::delivery::{BINARY_PATH, locked_config, user_data, wait_until_applied};
use crate::guest::vm::{System, VmOptions};
use crate::kubeadm::{ControlPlane, Trust};
use crate::lab::Lab;
use crate::payload::Containerd;

const LATE_UNIT: &str = "[Unit]\nAfter=cloud-final.service\n\
    [Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=/bin/true\n";

pub fn run(lab: &Lab) -> Result<()> {
    let control = lab.step("kubeadm makes a control plane", || ControlPlane::start(lab))?;
    let mut config =
        control.pool_config(lab, "10.244.200.0/24", Containerd::V1, Trust::PinnedHash)?;
    config["units"] = json!([{"name": "late.service", "content": LATE_UNIT, "running": true}]);
    let config = locked_config(lab, "config", &config)?;
    let options = VmOptions {
        user_data: Some(user_data(lab, &["--config", &config.to_string_lossy()])?.into()),
        system: System::Stock,
        ..VmOptions::default()
    };
    let vm = lab.vm("stock", options)?;

    lab.step("a stock VM boots", || vm.boot())?;
    lab.step(
        "its user data fetches nodeboot, and it becomes a Ready node",
        || {
            wait_until_applied(&vm)?;
            let requests = lab.mirror.requests();
            ensure!(
                requests.iter().any(|r| r.path == BINARY_PATH),
                "it had nodeboot already"
            );
            control.kubectl.wait_until_ready(&vm)
        },
    )?;
    lab.step(
        "a unit that is ordered after cloud-final was no deadlock",
        || {
            vm.expect(
                "systemctl is-active late.service cloud-final.service",
                "active\nactive",
            )
        },
    )?;
    lab.step("cloud-init was never restarted", || {
        let runs = "journalctl -o json --output-fields INVOCATION_ID UNIT=cloud-final.service UNIT=cloud-config.service \
            | grep -o '\"INVOCATION_ID\":\"[0-9a-f]*' | sort -u | wc -l";
        vm.expect(runs, "2").context("two of its units should have run once each")
    })?;
    lab.step("cloud-init's schema accepts the user data", || {
        let schema = "cloud-init schema --config-file /var/lib/cloud/instance/user-data.txt";
        vm.run(&format!("{schema} | grep '^Valid schema'"))
            .map(drop)
    })
}
