//! A client for OCI registries.
//!
//! It is ours because `oci-client` hides `Retry-After`, and lengthens the build.
//!
//! ```text
//! fetch, range, upload    what is asked, and whether the reply is right; they try again
//!   auth                  answers a challenge with a login or a token, and keeps the result
//!     transport           HTTPS or plain HTTP, proxies, redirects, stalls
//! ```

mod auth;
mod error;
mod fetch;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod login;
mod range;
mod reference;
mod retry;
mod transport;
mod upload;

use std::{path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};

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
    /// Registries that speak plain HTTP. Those on loopback may without being listed.
    pub insecure: Vec<String>,
    /// The `host[:port][/path]` in and below which an overlaybd referrer may stand in for an image's layers.
    pub referrer_prefixes: Option<Vec<String>>,
}

/// A handle on connections, tokens and redirect targets, which its clones share.
#[derive(Clone)]
pub struct Client {
    transport: Arc<transport::Transport>,
    settings: Arc<RegistrySettings>,
    login: Option<Login>,
    grants: Arc<auth::Grants>,
    targets: Arc<range::Targets>,
}

impl Client {
    /// Connects to nothing yet.
    pub fn new(settings: RegistrySettings) -> Result<Self, RegistryError> {
        Ok(Self {
            transport: Arc::new(transport::Transport::new(&settings.insecure)?),
            settings: Arc::new(settings),
            login: None,
            grants: Arc::default(),
            targets: Arc::default(),
        })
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
