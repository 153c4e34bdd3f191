//! The secret that a cluster's members share.

use std::str::FromStr;

use http::HeaderValue;
use subtle::ConstantTimeEq;

use crate::ServeError;

/// `AENV_CLUSTER_KEY`. It has no `Debug`, so that no log can show it.
#[derive(Clone)]
pub(crate) struct ClusterKey(HeaderValue);

impl FromStr for ClusterKey {
    type Err = ServeError;

    fn from_str(text: &str) -> Result<Self, ServeError> {
        let is_url_safe = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte));
        let value =
            HeaderValue::from_str(text).ok().filter(|it| is_url_safe && (32..=256).contains(&it.len()));
        let mut value = value.ok_or(ServeError::ClusterKey)?;
        value.set_sensitive(true);
        Ok(Self(value))
    }
}

impl ClusterKey {
    /// The value of [`aenv_protocol::cluster::KEY_HEADER`].
    pub(crate) fn header(&self) -> HeaderValue {
        self.0.clone()
    }

    /// Compares in constant time.
    pub(crate) fn matches(&self, offered: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(offered).into()
    }
}
