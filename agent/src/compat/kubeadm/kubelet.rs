//! kubelet's config file and command line, as the `kubelet` section that means the same.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::config::kubelet::{REMOVED_FLAGS, holds_map, is_replaced_by_flag};
use crate::types::{Fragment, Version, quoted};

/// Each flag's values, in the order in which they were given.
#[derive(Debug, Default, PartialEq)]
pub struct Flags(pub BTreeMap<String, Vec<String>>);

impl Flags {
    /// Reads the words as kubelet does. It takes no word that is not a flag or a flag's value.
    pub fn parse(words: &[String]) -> Result<Self, String> {
        let is_flag = |word: &str| word.starts_with("--") || word.starts_with("-v");
        let (mut flags, mut words) = (Self::default(), words.iter().peekable());
        while let Some(word) = words.next() {
            let (name, value) = match (word.strip_prefix("--"), word.strip_prefix("-v")) {
                (Some(flag), _) => flag
                    .split_once('=')
                    .map_or((flag, None), |(name, value)| (name, Some(value))),
                (None, Some("")) => ("v", None),
                (None, Some(level)) => ("v", Some(level.trim_start_matches('='))),
                (None, None) => return Err(format!("{} is not a flag", quoted(word))),
            };
            let next = || words.next_if(|it| !is_flag(it)).map(String::as_str);
            flags.add(name, value.or_else(next).unwrap_or("true"));
        }
        Ok(flags)
    }

    pub fn add(&mut self, name: &str, value: &str) {
        let values = self.0.entry(name.replace('_', "-")).or_default();
        values.push(value.into());
    }

    /// Removes the flag, and returns the value that counts.
    pub fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)?.pop()
    }
}

pub fn section(mut config: Fragment, mut flags: Flags) -> Result<Value, String> {
    // A NodeConfig moves a flag that holds a map into the file, where these would add to it.
    let merges_defaults = config.get("mergeDefaultEvictionSettings") == Some(&json!(true));
    for flag in flags.0.keys().filter(|it| holds_map(it)) {
        let other = match flags.0.contains_key("config-dir") {
            true => "--config-dir",
            false if merges_defaults && flag == "eviction-hard" => "mergeDefaultEvictionSettings",
            false => continue,
        };
        return Err(format!(
            "kubelet's flag --{flag} overrides {other}; give its value in kubelet's config instead"
        ));
    }
    // It has had no effect since 1.29, and would stop an upgrade to 1.35.
    flags.take("pod-infra-container-image");
    config.retain(|field, value| {
        // kubeadm writes these even for a kubelet that is too old to know them.
        let is_unset =
            ["crashLoopBackOff", "memorySwap"].contains(&&**field) && *value == json!({});
        // In a NodeConfig a flag would add to the field.
        let is_replaced = (flags.0.keys()).any(|flag| is_replaced_by_flag(field, value, flag));
        !["apiVersion", "kind"].contains(&&**field) && !is_unset && !is_replaced
    });
    let flags = flags.0.into_iter().map(|(name, values)| match &values[..] {
        [only] => (name, json!(only)),
        _ => (name, json!(values)),
    });
    Ok(json!({"config": config, "flags": Value::from_iter(flags)}))
}

/// The text of an environment file without the flags that this kubelet would not start with.
pub fn without_removed_flags(text: &str, kubelet: &Version) -> String {
    let mut text = text.to_owned();
    for (flag, _) in REMOVED_FLAGS.iter().filter(|it| it.1 <= kubelet.series()) {
        while let Some(start) = text.find(&format!("--{flag}=")) {
            let length = text[start..].find([' ', '"', '\'', '\n']);
            text.replace_range(start..length.map_or(text.len(), |it| start + it), "");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(line: &str) -> Result<Flags, String> {
        Flags::parse(&Vec::from_iter(line.split(' ').map(String::from)))
    }

    #[test]
    fn every_spelling_of_a_flag_is_read_as_kubelet_reads_it() {
        let read = flags(
            "--fail-swap-on --oom-score-adj -999 -v 2 --max_pods=50 -v=3 -v4 \
             --node-labels=a=b --node-labels c=d --cloud-provider= --rotate-certificates",
        );
        let expected = json!({
            "fail-swap-on": "true",
            "oom-score-adj": "-999",
            "v": ["2", "3", "4"],
            "max-pods": "50",
            "node-labels": ["a=b", "c=d"],
            "cloud-provider": "",
            "rotate-certificates": "true",
        });
        assert_eq!(
            section(Fragment::new(), read.unwrap()).unwrap()["flags"],
            expected
        );
        assert!(flags("--a=1 stray").unwrap_err().contains("stray"));
    }

    #[test]
    fn a_flag_replaces_a_map_of_the_file_but_adds_to_its_feature_gates() {
        let file = json!({
            "kind": "KubeletConfiguration",
            "evictionHard": {"nodefs.available": "5%"},
            "kubeReserved": {"cpu": "1"},
            "featureGates": {"A": true},
            "containerRuntimeEndpoint": "",
        });
        let given = flags(
            "--eviction-hard=memory.available<1Gi --feature-gates=B=true \
             --container-runtime-endpoint=unix:///a --pod-infra-container-image=pause",
        );
        let section = section(file.as_object().unwrap().clone(), given.unwrap()).unwrap();
        let kept = json!({"kubeReserved": {"cpu": "1"}, "featureGates": {"A": true}});
        assert_eq!(section["config"], kept);
        assert!(section["flags"]["pod-infra-container-image"].is_null());
        let given = flags("--config-dir=/a --kube-reserved=cpu=1").unwrap();
        assert!(
            super::section(Fragment::new(), given)
                .unwrap_err()
                .contains("--kube-reserved")
        );
    }

    #[test]
    fn only_the_flags_that_a_version_has_lost_leave_kubeadms_file() {
        let text = "KUBELET_KUBEADM_ARGS=\"--v=2 --pod-infra-container-image=a/pause:3.10\"\n";
        assert_eq!(without_removed_flags(text, &Version::new(1, 34, 3)), text);
        let later = without_removed_flags(text, &Version::new(1, 35, 0));
        assert_eq!(later, "KUBELET_KUBEADM_ARGS=\"--v=2 \"\n");
    }
}
