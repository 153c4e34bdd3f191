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

use std::sync::Arc;

pub(crate) use error::RegistryError;
pub(crate) use fetch::{LARGEST_MANIFEST, media};
pub use login::Login;
pub(crate) use reference::{Reference, Repository, Version};

use crate::RegistrySettings;

/// A handle on connections, tokens and redirect targets, which its clones share.
#[derive(Clone)]
pub(crate) struct Client {
    transport: Arc<transport::Transport>,
    settings: Arc<RegistrySettings>,
    login: Option<Login>,
    grants: Arc<auth::Grants>,
    targets: Arc<range::Targets>,
}

impl Client {
    pub(crate) fn new(settings: RegistrySettings) -> Result<Self, RegistryError> {
        Ok(Self {
            transport: Arc::new(transport::Transport::new(&settings.insecure)?),
            settings: Arc::new(settings),
            login: None,
            grants: Arc::default(),
            targets: Arc::default(),
        })
    }

    /// A client that uses `login` instead of Docker's, and shares nothing that it earns with it.
    pub(crate) fn with_login(&self, login: Option<Login>) -> Self {
        match login {
            Some(_) => Self { login, grants: Arc::default(), targets: Arc::default(), ..self.clone() },
            None => self.clone(),
        }
    }

    pub(crate) fn settings(&self) -> &RegistrySettings {
        &self.settings
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}
