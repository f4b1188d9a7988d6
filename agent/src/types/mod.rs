//! Checked values that every other layer uses: paths, names, digests and locations. No I/O.

mod addresses;
mod arch;
mod checked;
mod cipher_suites;
mod cloud;
mod digest;
mod flags;
mod forms;
pub mod go_duration;
mod gzip;
mod location;
mod mode;
mod names;
mod no_proxy;
mod object;
mod path;
mod proxy;
mod secret;
mod secret_name;
mod span;
mod text;
mod urls;
mod variables;
mod version;

pub use addresses::{Cidr, one_per_family};
pub use arch::{Arch, PerArch};
pub use checked::{Known, expect, is_not, made_of, quoted};
pub(crate) use checked::{checked_text, text_value};
pub use cipher_suites::{CIPHER_SUITES, STRONG_CIPHER_SUITES};
pub use cloud::{Cloud, Instance, PodCapacity, Region, Tags};
pub use digest::{Digest, Sha256, Sha512, ShortDigest};
pub use flags::Flags;
pub use forms::{OneOrMany, ShortOrLong};
pub use gzip::{NotInflated, inflate, is_gzip};
pub use location::Location;
pub use mode::Mode;
pub use names::{DnsName, Line, Name, UnitName, VariableName};
pub use no_proxy::NoProxy;
pub use object::{Encryption, Object, Scheme};
pub use path::AbsolutePath;
pub use proxy::{PROXY_FORM, Proxies, has_misplaced_password};
pub use secret::{Secret, Secrets};
pub use secret_name::{SecretKind, SecretName};
pub use span::Span;
pub use text::{shell_word, text, text_lossy};
pub use urls::{HttpUrl, Reference, Source};
pub use variables::Variables;
pub use version::Version;

/// Upstream settings that pass through to their program.
pub type Fragment = serde_json::Map<String, serde_json::Value>;
