//! The two secrets, which come from the environment alone.

use std::env;

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::nodes::ClusterKey;

#[derive(Debug, thiserror::Error)]
pub(crate) enum KeyError {
    #[error("{0} is not set: give it the value that the nodes have")]
    Missing(&'static str),
    #[error("{0}")]
    Invalid(String),
}

pub(crate) fn cluster_key() -> Result<ClusterKey, KeyError> {
    variable("AENV_CLUSTER_KEY")?.parse::<ClusterKey>().map_err(|error| KeyError::Invalid(error.to_string()))
}

/// The API key's hash.
pub(crate) struct ApiKey([u8; 32]);

impl ApiKey {
    pub(crate) fn from_env() -> Result<Self, KeyError> {
        Self::new(&variable("AENV_API_KEY")?)
    }

    pub(crate) fn new(key: &str) -> Result<Self, KeyError> {
        if key.len() > 256 || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            let rule = "AENV_API_KEY must be 1 to 256 printable ASCII characters, without spaces";
            return Err(KeyError::Invalid(rule.into()));
        }
        Ok(Self(Sha256::digest(key).into()))
    }

    /// Compares hashes, so that the time taken reveals neither the key nor its length.
    pub(crate) fn matches(&self, offered: &[u8]) -> bool {
        Sha256::digest(offered).ct_eq(&self.0).into()
    }
}

/// A secret that was read from a file often ends in a newline.
fn variable(name: &'static str) -> Result<String, KeyError> {
    let value = env::var_os(name).map(|value| value.to_string_lossy().trim().to_owned());
    value.filter(|value| !value.is_empty()).ok_or(KeyError::Missing(name))
}
