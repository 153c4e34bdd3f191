//! How a call to a node fails.

use std::error::Error;

use aenv_protocol::api::ApiError;
use http::StatusCode;

#[derive(Debug, thiserror::Error)]
pub(crate) enum NodeError {
    /// Nothing of the request left this process.
    #[error("cannot connect to {url}: {cause}")]
    Unsent { url: String, cause: String },
    /// The node may have acted on the request.
    #[error("the connection to {url} broke: {cause}")]
    Broken { url: String, cause: String },
    #[error("{0} did not answer in time")]
    Silent(String),
    /// A cluster route answered with an error.
    #[error("{url} answered {status}: {message}")]
    Refused { url: String, status: StatusCode, message: String, error_code: Option<String> },
    #[error("cannot read the answer of {url}: {cause}")]
    Malformed { url: String, cause: String },
}

impl NodeError {
    pub(super) fn unsent(url: &str, error: &dyn Error) -> Self {
        Self::Unsent { url: url.into(), cause: root_cause(error) }
    }

    pub(super) fn broken(url: &str, error: &dyn Error) -> Self {
        Self::Broken { url: url.into(), cause: root_cause(error) }
    }

    pub(super) fn malformed(url: &str, cause: impl ToString) -> Self {
        Self::Malformed { url: url.into(), cause: cause.to_string() }
    }

    pub(super) fn refused(url: &str, status: StatusCode, body: &[u8]) -> Self {
        let (message, error_code) = match serde_json::from_slice::<ApiError>(body) {
            Ok(body) => (body.message, body.error_code),
            Err(_) => (String::from_utf8_lossy(body).chars().take(200).collect(), None),
        };
        Self::Refused { url: url.into(), status, message, error_code }
    }
}

/// hyper's own messages name only the stage that failed.
pub(crate) fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
