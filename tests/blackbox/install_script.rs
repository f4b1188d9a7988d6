//! `packaging/install.sh`, against a release on a server of the test's own.

use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use crate::support::{Node, Ran, Reply, Server, in_project, sha256};

struct Machine {
    files: Node,
    server: Server,
}

impl Machine {
    /// It has an older nodeboot, and `uname -sm` prints `system`.
    fn new(system: &str) -> Self {
        let (files, (server, ca)) = (Node::new(), Server::https());
        files.put("/ca.pem", ca);
        files.put("/own bin/nodeboot", "old");
        files.put("/tools/uname", format!("#!/bin/sh\necho {system}\n"));
        files.chmod("/tools/uname", 0o755);
        let mut sums = String::new();
        for name in ["amd64.cdx.json", "amd64", "arm64"] {
            server.serve(&format!("/v1/nodeboot-linux-{name}"), name);
            sums += &format!("{}  nodeboot-linux-{name}\n", sha256(name));
        }
        server.serve("/v1/SHA256SUMS", sums);
        Self { files, server }
    }

    fn install(&self, url: &str) -> Ran {
        let tools = self.files.path("/tools");
        let mut script = Command::new("sh");
        script.arg(in_project("packaging/install.sh")).arg(url);
        script.arg(self.files.path("/own bin")).env_clear();
        script.env("PATH", format!("{}:/usr/bin:/bin", tools.display()));
        script.env("CURL_CA_BUNDLE", self.files.path("/ca.pem"));
        script.stdout(Stdio::piped()).stderr(Stdio::piped());
        Ran::wait_for(script.spawn().unwrap())
    }

    #[track_caller]
    fn refuses(&self, url: &str, words: &str) {
        let before = self.files.whole_tree();
        self.install(url).exits(1).says(words);
        assert_eq!(self.files.whole_tree(), before);
    }
}

#[test]
#[ignore = "needs curl"]
fn it_installs_the_binary_of_the_machines_architecture() {
    for (system, url, binary) in [
        ("Linux x86_64", "/v1", "amd64"),
        ("Linux aarch64", "/v1/", "arm64"),
    ] {
        let machine = Machine::new(system);
        machine.install(&machine.server.url(url)).exits(0);
        assert_eq!(machine.files.read("/own bin/nodeboot"), binary);
        let installed = machine.files.path("/own bin/nodeboot").metadata().unwrap();
        assert_eq!(installed.permissions().mode() & 0o7777, 0o755);
    }
}

#[test]
#[ignore = "needs curl"]
fn it_reads_a_release_that_was_copied_by_way_of_windows() {
    let machine = Machine::new("Linux x86_64");
    let sums = format!("{} *nodeboot-linux-amd64\r\n", sha256("new"));
    machine.files.put("/my release/SHA256SUMS", sums);
    machine.files.put("/my release/nodeboot-linux-amd64", "new");
    let url = format!("file://{}", machine.files.path("/my release").display());
    machine.install(&url).exits(0);
    assert_eq!(machine.files.read("/own bin/nodeboot"), "new");
}

#[test]
#[ignore = "needs curl"]
fn what_it_cannot_verify_leaves_the_old_binary_and_nothing_else() {
    let machine = Machine::new("Linux x86_64");
    let (server, url) = (&machine.server, &machine.server.url("/v1"));
    machine.refuses(&server.url("/v2"), "cannot download SHA256SUMS");
    server.serve("/v1/nodeboot-linux-amd64", "arm64");
    machine.refuses(url, "does not have the hash");
    server.script("/v1/nodeboot-linux-amd64", [Reply::status(404)]);
    machine.refuses(url, "cannot download nodeboot-linux-amd64");
    server.serve("/v1/SHA256SUMS", "<html>Please sign in</html>");
    machine.refuses(url, "does not list nodeboot-linux-amd64");

    let other = Machine::new("Darwin arm64");
    other.refuses(&other.server.url("/v1"), "this is Darwin arm64");
}

#[test]
#[ignore = "needs curl"]
fn it_never_asks_over_plain_http() {
    let (machine, plain) = (Machine::new("Linux x86_64"), Server::http());
    machine.refuses(&plain.url("/v1"), "https://");
    let moved = Reply::status(302).header("Location", plain.url("/v1/SHA256SUMS"));
    machine.server.script("/v1/SHA256SUMS", [moved]);
    machine.refuses(&machine.server.url("/v1"), "cannot download SHA256SUMS");
    assert!(plain.requests().is_empty());
}
