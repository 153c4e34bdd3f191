//! The proxy's own answers. E2B's SDKs choose their exceptions by these exact words.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::Full;

use crate::Target;

/// How long the refusal for a sandbox that has ended waits to learn why.
pub const EXPLANATION: Duration = Duration::from_secs(2);

/// Why a request did not reach a guest, or got no answer from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum Refusal {
    #[error("{0}")]
    #[serde(skip)]
    BadRoute(#[serde(skip)] &'static str),
    /// The sandbox is unknown, paused or has ended.
    #[error("The sandbox was not found")]
    NotFound,
    #[error("The sandbox is running but port is not open")]
    PortClosed,
    /// The guest took the connection, but gave no valid answer.
    #[error("The sandbox closed the connection without an answer")]
    NoAnswer,
    /// An operation on the sandbox has not finished.
    #[error("The sandbox is still changing state")]
    Changing,
    #[error("This port is private to the platform")]
    PrivatePort,
    /// The route is one that E2B keeps between its orchestrator and envd.
    #[error("This route is private to the platform")]
    PrivateRoute,
    #[error("The e2b-traffic-access-token header is missing or wrong: send the sandbox's trafficAccessToken")]
    BadTrafficToken,
    /// The request would resume the sandbox, and its agent would then refuse it.
    #[error(
        "The sandbox is paused, and only a request with its access token or a valid signature resumes it"
    )]
    MayNotResume,
    #[error("The sandbox could not be resumed: its logs say why")]
    ResumeFailed,
    /// The guest neither took the connection nor refused it.
    #[error("The sandbox does not answer on this port")]
    Silent,
    #[error("The port is in the sandbox's httpsPorts, but the TLS handshake failed")]
    NoHandshake,
    /// A `/files` URL names no sandbox, and none signed it.
    #[error("invalid signature: it is missing, or no sandbox's token made it")]
    BadSignature,
    #[error("Too many signed URLs are being checked: try again, or use the sandbox's own host name")]
    Busy,
    /// Traffic would have resumed the sandbox, on a node that is full or draining.
    #[error("The sandbox is paused, and its node has reached its maximum number of concurrent sandboxes")]
    NoRoom,
    /// Only the node knows where the sandbox is, and it has been away for too long. Or the host is out of descriptors.
    #[error("The sandbox's node cannot reach it for now")]
    Unavailable,
}

impl Refusal {
    /// The HTTP answer: JSON about the target, or plain text for a bad route. Any origin may read it.
    pub fn response(self, target: Option<&Target>) -> Response<Full<Bytes>> {
        self.saying(&self.to_string(), target)
    }

    /// The answer for [`Self::NotFound`], which goes on to name the reason if the sandbox is known to have ended.
    pub fn not_found(target: &Target, reason: Option<String>) -> Response<Full<Bytes>> {
        let ending = reason.map(|it| format!(": it ended as {it}")).unwrap_or_default();
        Self::NotFound.saying(&format!("{}{ending}", Self::NotFound), Some(target))
    }

    fn saying(self, message: &str, target: Option<&Target>) -> Response<Full<Bytes>> {
        let status = match self {
            Self::BadRoute(_) => StatusCode::BAD_REQUEST,
            Self::NotFound | Self::PortClosed | Self::NoAnswer => StatusCode::BAD_GATEWAY,
            Self::ResumeFailed | Self::Silent | Self::NoHandshake => StatusCode::BAD_GATEWAY,
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Self::Changing => StatusCode::CONFLICT,
            Self::PrivatePort | Self::PrivateRoute => StatusCode::NOT_FOUND,
            Self::BadTrafficToken | Self::MayNotResume => StatusCode::FORBIDDEN,
            Self::BadSignature => StatusCode::UNAUTHORIZED,
            Self::Busy | Self::NoRoom => StatusCode::TOO_MANY_REQUESTS,
        };
        let mut body = serde_json::json!({ "message": message, "code": status.as_u16() });
        if self == Self::NoRoom {
            body["error_code"] = "sandbox_capacity_unavailable".into();
        }
        let (kind, body) = match target {
            None if matches!(self, Self::BadSignature | Self::Busy) => ("application/json", body.to_string()),
            None => ("text/plain; charset=utf-8", message.into()),
            Some(Target { sandbox, port }) => {
                body["sandboxId"] = sandbox.as_str().into();
                if self == Self::PortClosed {
                    body["port"] = (*port).into();
                }
                ("application/json", body.to_string())
            }
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
        if self == Self::NoRoom {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
