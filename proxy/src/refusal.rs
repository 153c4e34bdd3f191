//! The proxy's own answers. E2B's SDKs choose their exceptions by these exact words.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::Full;

use crate::Target;

/// Why a request did not reach a guest, or got no answer from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The routing headers are malformed.
    #[error("{0}")]
    BadRoute(&'static str),
    /// The sandbox is unknown, paused or has ended.
    #[error("The sandbox was not found")]
    NotFound,
    /// Nothing listens there.
    #[error("The sandbox is running but port is not open")]
    PortClosed,
    /// The guest took the connection, but gave no valid answer.
    #[error("The sandbox closed the connection without an answer")]
    NoAnswer,
    /// An operation on the sandbox has not finished.
    #[error("The sandbox is still changing state")]
    Changing,
    /// The port belongs to the node and its agent.
    #[error("This port is private to the platform")]
    PrivatePort,
}

impl Refusal {
    /// The HTTP answer: JSON about the target, or plain text where there is none.
    pub fn response(self, target: Option<&Target>) -> Response<Full<Bytes>> {
        let status = match self {
            Self::BadRoute(_) => StatusCode::BAD_REQUEST,
            Self::NotFound | Self::PortClosed | Self::NoAnswer => StatusCode::BAD_GATEWAY,
            Self::Changing => StatusCode::CONFLICT,
            Self::PrivatePort => StatusCode::NOT_FOUND,
        };
        let (kind, body) = match target {
            None => ("text/plain; charset=utf-8", self.to_string()),
            Some(Target { sandbox, port }) => {
                let mut body = serde_json::json!({ "sandboxId": sandbox, "message": self.to_string(), "code": status.as_u16() });
                if self == Self::PortClosed {
                    body["port"] = (*port).into();
                }
                ("application/json", body.to_string())
            }
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
        response
    }
}
