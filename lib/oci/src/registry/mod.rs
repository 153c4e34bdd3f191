//! A client for OCI registries.
//!
//! It is ours because `oci-client` hides `Retry-After`, and lengthens the build.
//!
//! ```text
//! lookup, cache             what need not be asked again, and what stands in an outage
//!   fetch, range, upload    what is asked, and whether the reply is right; they try again
//!     mirror                who is asked
//!       auth                answers a challenge with a login or a token, and keeps the result
//!         transport         HTTPS or plain HTTP, proxies, redirects, stalls
//!           pool, tls       connections and their certificates
//! ```

mod auth;
mod cache;
mod error;
mod fetch;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod login;
mod lookup;
mod mirror;
mod pool;
mod range;
mod reference;
mod retry;
mod tls;
mod transport;
mod upload;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::Digest;

pub use error::RegistryError;
pub(crate) use fetch::{LARGEST_MANIFEST, media};
pub use login::Login;
pub use reference::{Reference, Repository, Version};

/// How to reach registries.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RegistrySettings {
    /// Docker's `config.json`, for logins. It need not exist, and is read again when it changes.
    pub docker_config: Option<PathBuf>,
    /// The registries, as `host[:port][/prefix]`, in which a name without one is sought, in order.
    /// None means Docker Hub.
    pub search: Vec<String>,
    /// If set, the only registries, as `host[:port]`, that images may name.
    pub allowed: Option<Vec<String>>,
    /// Registries, as `host[:port]` or a range of addresses, that may show any certificate or speak plain
    /// HTTP. Those on loopback may without being listed.
    pub insecure: Vec<String>,
    /// Directories like Docker's `certs.d`. They need not exist.
    pub certs_dirs: Vec<PathBuf>,
    /// For a registry, the `[http[s]://]host[:port][/prefix]` that are asked before it, in order.
    pub mirrors: BTreeMap<String, Vec<String>>,
    /// The `host[:port][/path]` in and below which an overlaybd referrer may stand in for an image's layers.
    pub referrer_prefixes: Option<Vec<String>>,
}

/// A handle on connections, tokens and redirect targets, which its clones share.
#[derive(Clone)]
pub struct Client {
    transport: Arc<transport::Transport>,
    /// A mirror that is given with `http://` makes its host insecure as a mirror, and not as a registry.
    mirror_transport: Arc<transport::Transport>,
    settings: Arc<RegistrySettings>,
    login: Option<Login>,
    /// In a pull, a digest of its logins. What the registry has told one caller is not told to another.
    caller: Digest,
    is_brief: bool,
    asks_mirrors: bool,
    mirrors: Arc<mirror::Mirrors>,
    cache: Option<Arc<cache::ManifestCache>>,
    flights: Arc<lookup::Flights>,
    grants: Arc<auth::Grants>,
    targets: Arc<range::Targets>,
}

impl Client {
    /// Connects to nothing yet.
    pub fn new(settings: RegistrySettings) -> Result<Self, RegistryError> {
        let mirrors = mirror::Mirrors::new(&settings.mirrors)?;
        Ok(Self {
            transport: Arc::new(transport::Transport::new(&settings, Default::default())),
            mirror_transport: Arc::new(transport::Transport::new(&settings, mirrors.plain().collect())),
            settings: Arc::new(settings),
            login: None,
            caller: Digest::of(b""),
            is_brief: false,
            asks_mirrors: true,
            mirrors: Arc::new(mirrors),
            cache: None,
            flights: Arc::default(),
            grants: Arc::default(),
            targets: Arc::default(),
        })
    }

    /// Keeps manifests, configs and what names mean in `directory`.
    #[must_use]
    pub fn with_cache(self, directory: PathBuf) -> Self {
        Self { cache: Some(Arc::new(cache::ManifestCache::new(directory))), ..self }
    }

    /// A client that gives up after a few attempts, for a caller that asks again or has another way.
    #[must_use]
    pub fn briefly(&self) -> Self {
        Self { is_brief: true, ..self.clone() }
    }

    /// A client that uses `login` instead of Docker's, and shares nothing that it earns with it.
    pub fn with_login(&self, login: Option<Login>) -> Self {
        match login {
            Some(_) => Self { login, grants: Arc::default(), targets: Arc::default(), ..self.clone() },
            None => self.clone(),
        }
    }

    pub fn settings(&self) -> &RegistrySettings {
        &self.settings
    }
}
