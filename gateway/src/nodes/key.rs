//! The secret that a cluster's members share.

use std::{fmt, str::FromStr, sync::Arc};

use http::HeaderValue;
use subtle::ConstantTimeEq;

/// `AENV_CLUSTER_KEY`. Made with `parse`.
#[derive(Clone)]
pub(crate) struct ClusterKey(Arc<str>);

#[derive(Debug, thiserror::Error)]
#[error("AENV_CLUSTER_KEY must be 32 to 256 letters, digits, -, _, . or ~")]
pub(crate) struct InvalidKey;

impl FromStr for ClusterKey {
    type Err = InvalidKey;

    fn from_str(text: &str) -> Result<Self, InvalidKey> {
        let is_url_safe = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte));
        if is_url_safe && (32..=256).contains(&text.len()) { Ok(Self(text.into())) } else { Err(InvalidKey) }
    }
}

impl ClusterKey {
    /// The value of [`aenv_protocol::cluster::KEY_HEADER`].
    pub(crate) fn header(&self) -> HeaderValue {
        let mut value = HeaderValue::from_str(&self.0).expect("the key is URL-safe");
        value.set_sensitive(true);
        value
    }

    /// Compares in constant time.
    pub(crate) fn matches(&self, offered: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(offered).into()
    }
}

impl fmt::Debug for ClusterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClusterKey(..)")
    }
}
