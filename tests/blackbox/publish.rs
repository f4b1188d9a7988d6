//! `publish` and `rollout undo`, to a file and to a web server.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::lock::mirror;
use crate::support::{HEADER, Node, Ran, Reply, Server, gzip, in_project, sha256};

const TO: &str = "www/fleet.yaml";
const PREVIOUS: &str = "www/fleet.yaml.previous";
const TOKEN: &str = "abcdef.0123456789abcdef";

fn laptop() -> Node {
    let node = Node::new();
    fs::create_dir(node.beside("www")).unwrap();
    node
}

/// Gives the key's pin.
fn new_key(node: &Node, name: &str) -> String {
    let ran = node.run(&format!("sign --new-key --key {name}")).exits(0);
    ran.stdout.trim().into()
}

fn motd(text: &str) -> String {
    format!("files: [{{path: /etc/motd, content: {text}}}]\n")
}

fn publish(node: &Node, sections: &str, flags: &str) -> Ran {
    node.configure(sections)
        .run(&format!("publish --to {TO} {flags}"))
}

fn undo(node: &Node, flags: &str) -> Ran {
    node.run(&format!("rollout undo --to {TO} {flags}"))
}

fn read(node: &Node, name: &str) -> String {
    fs::read_to_string(node.beside(name)).unwrap()
}

fn mode(node: &Node, name: &str) -> u32 {
    node.beside(name).metadata().unwrap().permissions().mode() & 0o777
}

/// What a node that follows the directory gets.
#[track_caller]
fn followed(node: &Node, pin: &str) -> String {
    node.run(&format!("apply --config www{pin}")).exits(0);
    node.read("/etc/motd")
}

fn serial(outcome: &Value) -> u64 {
    outcome["serial"].as_u64().unwrap()
}

#[test]
fn files_in_every_form_become_one_document_that_gives_the_same_node() {
    let node = laptop();
    let pin = new_key(&node, "key");
    let first = format!("\u{feff}{HEADER}# Kept\nfiles:\n- path: /a\n  content: |\n    no end");
    node.save("in/1.yaml", first.replace('\n', "\r\n"));
    node.save(
        "in/2.json",
        "\t{\"files\": [{\"path\": \"/b\", \"content\": \"\\ud83d\\ude00\"}]}",
    );
    node.save(
        "in/3.yaml.gz",
        gzip("files: [{path: /c, content: {from: /value}}]"),
    );
    node.save(
        "in/4.yaml",
        "%YAML 1.1\n---\nfiles: [{path: /a, mode: 0755}]\n",
    );
    node.run("sign --key key in/4.yaml").exits(0);
    let line = format!("publish --config in --to {TO}{pin} --key key");
    node.run(&line).exits(0).says("+# Kept");
    let text = read(&node, TO);
    assert!(
        text.contains("{from: /value}") && !text.contains('\r'),
        "{text}"
    );
    assert_eq!(text.matches("nodeboot-signature").count(), 1);

    node.put("/value", "referred");
    node.run(&format!("apply --config {TO}{pin}")).exits(0);
    assert_eq!([node.read("/a"), node.read("/b")], ["no end", "😀"]);
    assert_eq!(
        node.run("plan --json --config in").exits(0).changes(),
        [""; 0]
    );
    node.run(&line).exits(0).says("already");
    assert_eq!(read(&node, TO), text);

    node.run("publish --config in --to c.yaml.gz --key key")
        .exits(0);
    assert!(
        fs::read(node.beside("c.yaml.gz"))
            .unwrap()
            .starts_with(&[0x1f, 0x8b])
    );
    node.run(&format!("validate --config c.yaml.gz{pin}"))
        .exits(0);
}

#[test]
fn a_partial_config_is_published_and_a_mistake_in_it_is_not() {
    let node = laptop();
    for partial in [
        "cluster: {imageRepository: registry.test}\nkubelet: {config: {maxPods: 50}}",
        "cluster: {endpoint: 'https://api.test:6443'}",
        "cluster: {identity: true}",
        "containerd: {pauseImage: 'registry.test/pause:3.10'}",
        "daemon: {disruptive: slot}",
        "etcd: {quotaMiB: 4096}",
        "controlPlane: {members: [x, y, z], rollout: {maxUnavailable: 2}}",
    ] {
        publish(&node, partial, "--force")
            .exits(0)
            .says("is partial");
    }
    let before = [TO, PREVIOUS].map(|name| read(&node, name));
    for (mistake, words) in [
        ("sysctl: {a.b: 1}", "node.yaml:3: sysctl: unknown key"),
        ("cluster: {token: wrong}", "node.yaml:3: cluster.token"),
        ("cluster: {endpoint: 'http://api.test'}", "expected https"),
        ("kubelet: {config: {maxPods: many}}", "maxPods"),
        ("etcd: {quotaMiB: 0}", "at least 1"),
        (
            "controlPlane: {member: q, members: [x]}",
            "one of `members`",
        ),
        ("daemon: {generations: 1}", "at least 2"),
        ("versions: {kubernetes: 1.20.0}", "or later"),
    ] {
        (publish(&node, mistake, "--force").exits(2).says(words)).never_says("cluster.ca");
    }
    for empty in ["", "\u{feff}# files: []\r\n---\n"] {
        node.save("empty.yaml", empty);
        let ran = publish(&node, &motd("a"), "--config node.yaml --config empty.yaml");
        ran.exits(2).says("empty.yaml: the file is empty");
    }
    assert_eq!([TO, PREVIOUS].map(|name| read(&node, name)), before);
}

#[test]
fn a_place_that_cannot_hold_a_config_is_refused() {
    let node = laptop();
    node.configure(&motd("a"));
    for to in [
        "www",
        "new/",
        "absent/c.yaml",
        "-",
        "env:A",
        "s3://b",
        "s3://b/p/",
    ] {
        node.run(&format!("publish --to {to}"))
            .exits(2)
            .says("--to");
    }
}

#[test]
fn versions_are_locked_once_and_only_a_verified_lock_is_reused() {
    let (node, server) = (laptop(), mirror());
    new_key(&node, "key");
    let versions = format!(
        "versions: {{kubernetes: 1.34.3, mirrors: ['{}']}}\n",
        server.url("")
    );
    let first = publish(&node, &versions, "--key key --json")
        .exits(0)
        .json();
    let plan = node.run(&format!("plan --config {TO}"));
    plan.exits(0).says("kubelet");

    let sums = "/release/v1.34.3/bin/linux/amd64/kubelet.sha256";
    server.script(sums, [Reply::status(404)]);
    let again = publish(&node, &versions, "--key key --json")
        .exits(0)
        .json();
    assert_eq!(
        (&again["written"], &again["revision"]),
        (&json!(false), &first["revision"])
    );
    publish(&node, &(versions.clone() + &motd("a")), "--key key")
        .exits(0)
        .says("Class: staged");

    server.serve(sums, sha256("amd64"));
    // The mirror's releases all have the same bytes.
    let release = "/containerd/containerd/releases/download/v2.3.4";
    let sums = format!("{release}/containerd-2.3.4-linux-amd64.tar.gz.sha256sum");
    server.serve(&sums, sha256("another build"));
    let newer = versions.replace("{kubernetes", "{containerd: 2.3.4, kubernetes");
    (publish(&node, &newer, "--key key")
        .exits(0)
        .says("Class: disruptive"))
    .says("replaces the binary of containerd")
    .never_says("binary of kubelet");
    publish(&node, &versions, "--key key")
        .exits(0)
        .says("keeping containerd 2.3.4");

    let forged = sha256("forged");
    node.save(TO, read(&node, TO).replace(&sha256("amd64"), &forged));
    publish(&node, &versions, "--key key")
        .exits(2)
        .says("set `versions.containerd`");
    publish(&node, &newer, "--key key --force")
        .exits(0)
        .says("does not verify");
    publish(&node, &newer, "--key key --arch amd64 --dry-run")
        .exits(0)
        .says("no longer covers arm64");
    assert!(!read(&node, TO).contains(&forged));
}

#[test]
fn a_config_that_is_locked_already_keeps_its_lock() {
    let node = laptop();
    let [config, lock] = ["node", "lock"].map(|name| {
        fs::read_to_string(in_project(&format!("docs/examples/worker/{name}.yaml"))).unwrap()
    });
    node.save("in/1.yaml", &config);
    node.save("in/2.yaml", &lock);
    node.run(&format!("publish --config in --to {TO}"))
        .exits(0)
        .never_says("partial");
    assert_eq!(read(&node, TO), format!("{config}---\n{lock}"));
}

#[test]
fn signatures_pins_and_serials_are_what_nodes_accept() {
    let node = laptop();
    let (pin, other) = (new_key(&node, "key"), new_key(&node, "other"));
    node.configure(&motd("a"));
    for wrong in [
        pin.clone(),
        format!("{other} --key key"),
        format!("#sha256={}", sha256("")),
    ] {
        node.run(&format!("publish --to {TO}{wrong}"))
            .exits(2)
            .says("pinned");
    }
    publish(&node, &motd("a"), "--key key --name b/fleet.yaml")
        .exits(2)
        .says("must be an ending of --to");
    assert_eq!(fs::read_dir(node.beside("www")).unwrap().count(), 0);
    let digest = sha256(read(&node, "node.yaml"));
    node.run(&format!("publish --to {TO}#sha256={digest}"))
        .exits(0);

    let high = 9_000_000_000_000_000;
    node.run(&format!("sign --key key --serial {high} --name {TO} {TO}"))
        .exits(0);
    publish(&node, &motd("b"), "--force")
        .exits(2)
        .says("give --key");
    let outcome = publish(&node, &motd("b"), "--key key --json")
        .exits(0)
        .json();
    assert_eq!(
        (serial(&outcome), followed(&node, &pin)),
        (high + 1, "b".into())
    );
    assert!(read(&node, TO).contains(&format!("signed-as {TO}\n")));

    node.run(&format!("publish --to {TO}{other} --key other"))
        .exits(2)
        .says("in the future");
    let outcome = publish(&node, &motd("b"), "--key other --force --json")
        .exits(0)
        .json();
    assert_eq!(
        (serial(&outcome), followed(&node, &other)),
        (high + 2, "b".into())
    );
}

#[test]
fn only_the_flag_marks_an_emergency() {
    let node = laptop();
    let is_marked = || read(&node, TO).contains("nodeboot-emergency");
    let plain = publish(&node, &motd("a"), "--json").exits(0).json();
    let marked = publish(&node, &motd("a"), "--json --emergency")
        .exits(0)
        .json();
    assert!(is_marked() && marked["written"] == true && marked["emergency"] == true);
    assert_eq!(
        [&marked["revision"], &marked["replaced"]],
        [&plain["revision"]; 2]
    );
    node.save("marked.yaml", read(&node, TO));

    publish(&node, &motd("b"), "").exits(0);
    undo(&node, "").exits(0);
    assert!(!is_marked());
    undo(&node, "--emergency").exits(0);
    assert!(is_marked() && followed(&node, "") == "a");
    node.run(&format!("publish --config marked.yaml --to {TO}"))
        .exits(0);
    assert!(!is_marked());
}

#[test]
fn the_class_says_what_nodes_wait_for() {
    let base = "controlPlane: {member: a, members: [a]}\ncluster: {name: one.test}\n---\n";
    for (change, class) in [
        ("# A comment", "none"),
        (
            "node: {pool: batch}\ncontrolPlane: {rollout: {maxUnavailable: 3}}",
            "none",
        ),
        ("sysctls: {vm.swappiness: 1}", "staged"),
        ("etcd: {quotaMiB: 4000}", "disruptive"),
        ("etcd: {dataDir: /srv/etcd}", "refused"),
    ] {
        let node = laptop();
        publish(&node, base, "").exits(0);
        let (before, next) = (read(&node, TO), format!("{base}{change}"));
        if class == "refused" {
            (publish(&node, &next, "").exits(2).says("Class: refused"))
                .says("Each node decides")
                .says("give --force");
            assert!(read(&node, TO) == before && !node.beside(PREVIOUS).exists());
        }
        let outcome = publish(&node, &next, "--json --force").exits(0).json();
        assert_eq!(
            (&outcome["class"], &outcome["written"]),
            (&json!(class), &json!(true)),
            "{change}"
        );
    }
}

#[test]
fn a_partial_config_that_moves_etcds_data_is_refused_too() {
    let node = laptop();
    publish(&node, &motd("a"), "").exits(0);
    let ran = publish(&node, "etcd: {dataDir: /srv/etcd}", "");
    ran.exits(2).says("it moves etcd's data");
}

#[test]
fn the_diff_shows_no_secret_however_it_is_written() {
    let node = laptop();
    let config = |word: &str| {
        format!(
            "# é was: {TOKEN}\n\
             containerd: {{registries: [{{name: r.test, username: me, password: 0077{length}}}]}}\n\
             hooks: [{{name: h, script: 'true', environment: {{WHO: {word}1}}}}]\n\
             files:\n\
             - path: /block\n  content: |\n    {word}2\n    {word}3\n\
             - {{path: /escaped, sensitive: true, content: \"\\x41{word}4\\\n   {word}5\"}}\n\
             - {{path: /closed, mode: 0600, content: {word}6}}\n\
             - {{path: /url, content: 'https://me:{word}7@a.test/'}}\n\
             - {{path: /open, content: open{length}}}\n\
             ---\n\
             files: [{{path: /block, sensitive: true, content: {word}8}}]\n",
            length = word.len()
        )
    };
    for (word, flags) in [("plum", ""), ("damson", ""), ("plum", "--json")] {
        let ran = publish(&node, &config(word), flags)
            .exits(0)
            .says("[redacted, new]");
        let ran = ran.says(&format!("content: open{}", word.len()));
        (["plum", "damson", "0077", TOKEN].into_iter()).fold(ran, Ran::never_says);
    }
    assert_eq!([mode(&node, TO), mode(&node, PREVIOUS)], [0o600; 2]);
    let block = "files:\n- path: /a\n  sensitive: true\n  content: |\n    damson1\n    damson2\n";
    publish(&node, block, "").exits(0);
    let commented_out = format!("#{}", block.replace('\n', "\n#"));
    publish(&node, &commented_out, "")
        .exits(0)
        .says("+#files:")
        .never_says("damson");
    node.save(TO, format!("{HEADER}cluster: {{token: [plum"));
    publish(&node, &motd("a"), "")
        .exits(0)
        .says("no diff")
        .never_says("plum");
}

#[test]
fn a_file_keeps_its_mode_and_a_link_stays_a_link() {
    let node = laptop();
    std::os::unix::fs::symlink(TO, node.beside("link.yaml")).unwrap();
    publish(&node, &motd("a"), "").exits(0);
    assert_eq!(mode(&node, TO), 0o644);
    fs::set_permissions(node.beside(TO), fs::Permissions::from_mode(0o640)).unwrap();
    node.configure(&motd("b"))
        .run("publish --to link.yaml")
        .exits(0);
    assert_eq!([mode(&node, TO), mode(&node, PREVIOUS)], [0o640; 2]);
    assert!(node.beside("link.yaml").is_symlink() && followed(&node, "") == "b");
}

#[test]
fn undo_goes_one_step_back_however_often_it_runs() {
    let node = laptop();
    let pin = new_key(&node, "key");
    undo(&node, "--key key")
        .exits(1)
        .says("nothing is published");
    publish(&node, &motd("a"), "--key key").exits(0);
    undo(&node, "--key key").exits(1).says("kept no config");
    let good = publish(&node, &motd("b"), "--key key --json")
        .exits(0)
        .json();
    let bad = publish(&node, &motd("c"), "--key key --json")
        .exits(0)
        .json();
    assert_eq!(followed(&node, &pin), "c");

    undo(&node, "").exits(2).says("give --key");
    let undone = undo(&node, "--key key --json")
        .exits(0)
        .says("content: b")
        .json();
    assert_eq!(
        [&undone["revision"], &undone["replaced"]],
        [&good["revision"], &bad["revision"]]
    );
    assert!(serial(&undone) > serial(&bad));
    undo(&node, "--key key").exits(0).says("already");
    assert_eq!(followed(&node, &pin), "b");
    publish(&node, &motd("d"), "--key key").exits(0);
    undo(&node, "--key key").exits(0);
    assert_eq!(followed(&node, &pin), "b");
}

#[test]
fn a_command_that_is_killed_between_its_two_writes_leaves_undo_right() {
    let node = laptop();
    for text in ["a", "b"] {
        publish(&node, &motd(text), "").exits(0);
    }
    let published = read(&node, TO);
    publish(&node, &motd("c"), "").exits(0);
    for _ in 0..2 {
        node.save(TO, &published);
        undo(&node, "").exits(0);
        assert_eq!(followed(&node, ""), "a");
    }
}

#[test]
fn undo_signs_nothing_that_was_put_there_without_the_key() {
    let node = laptop();
    new_key(&node, "key");
    for text in ["good", "bad"] {
        publish(&node, &motd(text), "--key key").exits(0);
    }
    let (published, previous) = (read(&node, TO), read(&node, PREVIOUS));
    let unsigned = previous[previous.find('{').unwrap()..].to_owned();
    for forged in [
        previous.replace("good", "evil"),
        unsigned,
        published.clone(),
    ] {
        node.save(PREVIOUS, forged);
        undo(&node, "--key key").exits(1).says("cannot undo");
        assert_eq!(read(&node, TO), published);
    }
    node.save(TO, published.replace("content: bad", "content: evil"));
    publish(&node, &motd("fixed"), "--key key --force").exits(0);
    undo(&node, "--key key")
        .exits(1)
        .says("the previous config");
}

#[test]
fn of_publishers_to_one_file_the_later_one_is_told() {
    let node = laptop();
    publish(&node, &motd("a"), "").exits(0);
    let lock = fs::File::create(node.beside("www/.fleet.yaml.lock")).unwrap();
    let whole = nix::libc::flock {
        l_type: nix::libc::F_WRLCK as _,
        l_whence: 0,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    nix::fcntl::fcntl(&lock, nix::fcntl::FcntlArg::F_SETLK(&whole)).unwrap();
    let mut child = node
        .configure(&motd("b"))
        .start(&format!("publish --to {TO}"));
    // The diff comes after the read, and before the write.
    std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    node.save(TO, format!("{HEADER}{}", motd("rival")));
    drop(lock);
    Ran::wait_for(child)
        .exits(1)
        .says("somebody else published");
    assert!(followed(&node, "") == "rival" && !node.beside(PREVIOUS).exists());
}

#[test]
fn a_web_server_that_refuses_the_condition_shows_the_race() {
    let (node, server) = (laptop(), Server::http());
    let text = |word| format!("{HEADER}{}", motd(word));
    let tagged = |word| Reply::ok(text(word)).header("ETag", format!("\"{word}\""));
    let (first, rival) = (tagged("first"), tagged("rival"));
    let url = server.script("/c.yaml", [first.clone(), first, Reply::status(412), rival]);
    let url = url.replace("://", "://me:hunter2@");
    // With the same body, only the config itself is written.
    let ran = (node.configure(&motd("first"))).run(&format!("publish --emergency --to {url}"));
    ran.exits(1)
        .says("somebody else published")
        .never_says("hunter2");
    let write = server
        .requests()
        .into_iter()
        .find(|it| it.method == "PUT")
        .unwrap();
    assert_eq!(write.header("if-match"), Some("\"first\""));
    assert!(write.header("authorization").is_some());
}

#[test]
fn a_wait_that_could_not_work_is_refused_before_anything_changes() {
    let node = laptop();
    let with_plugin = "{current-context: a, contexts: [{name: a, context: {cluster: a, user: a}}], \
        clusters: [{name: a, cluster: {server: 'https://a.test'}}], users: [{name: a, user: {exec: {}}}]}";
    fs::write(node.beside("plugin.kubeconfig"), with_plugin).unwrap();
    for (file, words) in [
        ("absent", "there is no"),
        ("plugin.kubeconfig", "runs no credential plugin"),
    ] {
        let flags = format!("--wait --kubeconfig {file}");
        publish(&node, &motd("a"), &flags).exits(2).says(words);
        node.run(&format!("nodes --kubeconfig {file}"))
            .exits(2)
            .says(words);
    }
    assert!(!node.beside(TO).exists());
    node.run("apply --wait").exits(2).says("takes no --root");
    assert!(!node.has("/etc/motd"));
}

#[test]
fn what_is_published_is_never_an_input() {
    let node = laptop();
    node.save("www/base.yaml", format!("{HEADER}{}", motd("a")));
    std::os::unix::fs::symlink("www", node.beside("link")).unwrap();
    for (config, to) in [
        ("www", TO),
        ("link", TO),
        ("link/base.yaml", "www/base.yaml"),
    ] {
        node.run(&format!("publish --config {config} --to {to}"))
            .exits(2)
            .says("as part of --config");
    }
    assert_eq!(fs::read_dir(node.beside("www")).unwrap().count(), 1);
    node.run("publish --config www --to www/fleet.out").exits(0);
}

#[test]
fn a_likely_mistake_in_the_flags_writes_nothing() {
    let node = laptop();
    let (_, other) = (new_key(&node, "key"), new_key(&node, "other"));
    publish(&node, &motd("a"), "--key key").exits(0);
    let files = || [TO, "key"].map(|name| read(&node, name));
    let before = files();
    node.configure(&motd("b"))
        .run("publish --to key --key key")
        .exits(2)
        .says("no config, which would be lost");
    (publish(&node, &motd("b"), "--key other").exits(2)).says("another key");
    (publish(&node, &motd("b"), "--key key --dry-run").exits(0))
        .says("content: b")
        .says("would be published");
    node.save("bare.yaml", "{}");
    node.run(&format!("publish --config bare.yaml --to {TO} --key key"))
        .exits(2)
        .says("bare.yaml:1: kind");
    assert_eq!(files(), before);
    node.run(&format!("publish --to {TO}{other} --key other"))
        .exits(0);
}

#[test]
fn no_kind_of_secret_becomes_readable_to_every_user_unasked() {
    for secret in [
        "files: [{path: /a, mode: '0640', content: damson}]",
        "hooks: [{name: h, script: 'true', environment: {A: damson}}]",
        "files: [{path: /a, sensitive: true, content: damson}]\n---\nfiles: [{path: /a, content: {from: /b}}]",
    ] {
        let node = laptop();
        publish(&node, secret, "").exits(0);
        assert_eq!(mode(&node, TO), 0o600, "{secret}");

        let node = laptop();
        publish(&node, &motd("a"), "").exits(0);
        (publish(&node, secret, "").exits(2)).says("every user can read");
        publish(&node, secret, "--force").exits(0);
        publish(&node, &motd("b"), "").exits(0);
        assert_eq!([mode(&node, TO), mode(&node, PREVIOUS)], [0o644, 0o640]);
    }
}

#[test]
fn nodes_with_a_runtime_of_their_own_can_be_given_only_kubelet_or_its_settings() {
    let (node, mirror) = (laptop(), mirror());
    let settings = "kubelet: {config: {maxPods: 50}}\n";
    publish(&node, settings, "").exits(0);
    assert!(!read(&node, TO).contains("assets"));

    let versions = |rest: &str| {
        let url = mirror.url("");
        format!("versions: {{kubernetes: 1.34.3, mirrors: ['{url}']{rest}}}\n")
    };
    let alone = versions(", containerd: none, runc: none, cni: none, crictl: none");
    for config in [alone.clone(), alone + settings] {
        publish(&node, &config, "")
            .exits(0)
            .never_says("the defaults");
        let published = read(&node, TO);
        assert_eq!(published.matches("name: ").count(), 1, "{published}");
        assert!(published.contains("name: kubelet"));
    }
    let warning = "containerd 2.0.11, runc 1.4.3";
    publish(&node, &versions(""), "").exits(0).says(warning);
    let again = publish(&node, &(versions("") + settings), "");
    again.exits(0).never_says(warning);
}
