//! The `containerd` section.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::assets::ImageName;
use super::values::{AbsolutePath, Fragment, HttpUrl, ShortOrLong, checked_text, expect, made_of};
use super::{Findings, at};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Containerd {
    /// A containerd that is already on the machine, in place of the asset `containerd`.
    pub binary: Option<AbsolutePath>,
    /// By default the one that the Kubernetes version was released with.
    pub pause_image: Option<ImageName>,
    pub registries: Vec<Registry>,
    /// Laid over the generated config: a map, or TOML text.
    pub config: Option<ShortOrLong<String, Fragment>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Registry {
    pub name: RegistryName,
    /// Tried in order, before the registry itself.
    #[serde(default)]
    pub mirrors: Vec<HttpUrl>,
}

checked_text!(
    /// A registry's host, such as `docker.io`, or `_default` for all others.
    RegistryName,
    |text| expect(
        made_of(text, "._-:[]", 255) && !text.starts_with('.'),
        text,
        "a registry's host, such as `docker.io`"
    )
);

impl Containerd {
    /// The operator's settings, in whichever form they were written.
    pub fn fragment(&self) -> Result<Fragment, String> {
        match &self.config {
            None => Ok(Fragment::new()),
            Some(ShortOrLong::Long(fragment)) => Ok(fragment.clone()),
            // The parser's own display would quote the line, which may hold a password.
            Some(ShortOrLong::Short(text)) => toml::from_str(text).map_err(|cause| {
                let before = cause.span().and_then(|span| text.get(..span.start));
                let line = before.unwrap_or_default().matches('\n').count() + 1;
                format!("not valid TOML on its line {line}: {}", cause.message())
            }),
        }
    }

    pub(super) fn check(&self, findings: &mut Findings) {
        if let Err(message) = self.fragment() {
            findings.add(at!["containerd", "config"], message);
        }
        for (index, registry) in self.registries.iter().enumerate() {
            if (registry.mirrors.iter()).any(|mirror| mirror.0.password().is_some()) {
                let message = "containerd does not read a password from a mirror's URL";
                findings.add(at!["containerd", "registries", index, "mirrors"], message);
            }
        }
    }
}
