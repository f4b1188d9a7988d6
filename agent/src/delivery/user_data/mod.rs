//! User data that fetches nodeboot and runs `install`. No I/O.

mod formats;
mod script;

pub use formats::Format;

use super::parts::{self, Part};
use super::secrets::{self, Exposure};
use crate::config::Problems;
use crate::config::values::{HttpUrl, Sha256};
use crate::source::Location;

const EC2_LIMIT: usize = 16 << 10;
const READABLE: &str = "anything on the instance, and many in its account, can read user data";

pub struct Recipe {
    pub parts: Vec<Part>,
    pub mirrors: Vec<HttpUrl>,
    pub sha256: Sha256,
    /// Further arguments of `install`.
    pub flags: Vec<String>,
}

#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Rendered {
    pub user_data: String,
    pub warnings: Vec<String>,
}

pub fn render(recipe: &Recipe, format: Format) -> Result<Rendered, Problems> {
    let referenced = recipe.parts.iter().filter_map(|part| match part {
        Part::Referenced(pinned) => Some(pinned.location.clone()),
        Part::Carried(_) => None,
    });
    let mirrors = (recipe.mirrors.iter()).map(|url| Location::Http(url.0.clone()));
    for location in referenced.chain(mirrors) {
        if matches!(&location, Location::Http(url) if url.password().is_some() || !url.username().is_empty())
        {
            return Err(Problems::one(format!(
                "{location} is given with a credential, and {READABLE}; \
                 use a store that the instance's role can read"
            )));
        }
    }
    let mut warnings = Vec::new();
    for document in parts::carried(&recipe.parts) {
        let Some(exposure) = secrets::exposure(document) else {
            continue;
        };
        let message = format!(
            "{} holds {}, and {READABLE}; refer to it instead, as in {{from: ssm://NAME}}",
            document.name,
            exposure.describe()
        );
        match exposure {
            Exposure::PrivateKey => return Err(Problems::one(message)),
            _ => warnings.push(message),
        }
    }
    let user_data = format.wrap(&script::write(recipe));
    if user_data.len() > EC2_LIMIT {
        warnings.push(format!(
            "the user data has {} bytes, over EC2's limit of 16 KiB; \
             put the config in a store and pass its URL",
            user_data.len()
        ));
    }
    Ok(Rendered {
        user_data,
        warnings,
    })
}
