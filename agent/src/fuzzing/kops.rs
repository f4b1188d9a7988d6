//! What nodeboot reads when it replaces kOps's nodeup.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::SystemTime;

use serde_json::json;

use super::{Parser, Target, document, texts};
use crate::cli::go_flags;
use crate::compat::kops::{self, Answer, Boot, Inputs, Question};
use crate::facts::Facts;
use crate::types::PodCapacity;

pub const KOPS: Target = Target {
    name: "kops",
    parsers: &[
        Parser::new(configs, || vec![worker()]),
        Parser::new(flags, || {
            texts(&["-conf\0a.yaml\0--v=8\0-dryrun=F\0-logtostderr\0-log_dir\0/x"])
        }),
    ],
};

fn worker() -> Vec<u8> {
    let boot = "CloudProvider: aws\nClusterName: demo.test\nConfigBase: s3://store/demo\n\
                InstanceGroupName: nodes\nInstanceGroupRole: Node\n";
    let assets = [
        "kubelet",
        "kubectl",
        "runc.amd64",
        "ecr-credential-provider-linux-amd64",
        "containerd-2.1.0.tar.gz",
    ]
    .map(|name| format!("{}@https://mirror.test/{name}", "a".repeat(64)));
    let config = json!({
        "Assets": {"amd64": assets},
        "CAs": {"kubernetes-ca": include_str!("../../../tests/golden/ca.pem")},
        "FileAssets": [{"name": "a", "path": "/etc/a", "content": "YQ==", "isBase64": true}],
        "Hooks": [[{"name": "a", "manifest": "ExecStart=/bin/true", "before": ["b.service"]}]],
        "KeypairIDs": {"kubernetes-ca": "1"},
        "KubeletConfig": {"nodeLabels": {"a": "b"}, "taints": ["a=b:NoSchedule"], "maxPods": 9},
        "KubeProxy": {"image": "proxy", "cpuRequest": "100m"},
        "KubernetesVersion": "1.35.0",
        "Networking": {"serviceClusterIPRange": "10.96.0.0/12", "amazonVPC": {}},
        "SysctlParameters": ["vm.swappiness=1"],
        "configStore": {"secrets": "s3://store/demo/secrets"},
        "containerdConfig": {"version": "2.1.0", "configAdditions": {"a.\"b.c\".d": 1}},
    });
    format!("{boot}\0{config}").into()
}

/// The boot config, the node config, and the answer for every object of the store.
fn configs(data: &[u8]) -> Option<()> {
    let mut parts = data.split(|byte| *byte == 0);
    let (boot, config, object) = (parts.next()?, parts.next()?, parts.next());
    Boot::is_in(&document(boot));
    let boot = Boot::parse(&document(boot)).ok()?;
    let instance = json!({
        "provider": "aws", "id": "i-1", "name": "i-1", "providerId": "aws:///z/i-1",
        "addresses": ["192.0.2.1"], "region": "eu-west-1", "instanceType": "m5.large",
    });
    let os = json!({"id": "debian", "versionId": "13"});
    let mut inputs = Inputs {
        facts: Facts {
            cloud: serde_json::from_value(instance).unwrap(),
            os: serde_json::from_value(os).unwrap(),
            ..Facts::example()
        },
        now: SystemTime::now(),
        served_secrets: None,
        kept: None,
        variables: Vec::new(),
        answers: Default::default(),
        open: Default::default(),
        is_early: Default::default(),
    };
    let translation = loop {
        let outcome = kops::translate(&boot, &document(config), &inputs);
        let open = inputs.open.take();
        if open.is_empty() {
            break outcome.ok()?;
        }
        for question in open {
            let answer = match question {
                Question::PodCapacity => Answer::PodCapacity(PodCapacity {
                    interfaces: 3,
                    addresses_per_interface: 10,
                    cpus: 2,
                    takes_prefixes: true,
                }),
                Question::HasGpu => Answer::HasGpu(true),
                Question::PrimaryInterface => Answer::Bytes(Some("ens5".into())),
                Question::Metadata(_) => Answer::Bytes(Some("192.0.2.1".into())),
                _ => Answer::Bytes(object.map(Vec::from)),
            };
            inputs.answers.insert(question, answer);
        }
    };
    crate::node::render(&translation.loaded, &inputs.facts)
        .ok()
        .map(drop)
}

fn flags(data: &[u8]) -> Option<()> {
    // Each `nodeup` among the words costs a parse of those before it.
    let words = data.split(|byte| *byte == 0).take(16);
    let words = words.map(|word| OsString::from_vec(word.into()));
    let given = Vec::from_iter(["./nodeup".into()].into_iter().chain(words));
    let rewritten = go_flags::rewritten(given.clone());
    assert_eq!(rewritten[..2], ["nodeboot", "nodeup"]);
    assert!(rewritten.len() <= given.len() + 1);
    Some(())
}
