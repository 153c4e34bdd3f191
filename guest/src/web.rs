//! Requests, responses and errors of plain HTTP.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use aenv_protocol::connect::{self, Code};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::header::{AsHeaderName, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use serde::Serialize;
use socket2::SockRef;
use tokio::net::TcpStream;

pub(crate) type Request = http::Request<RequestBody>;
pub(crate) type Response = http::Response<Body>;
pub(crate) type Body = UnsyncBoxBody<Bytes, io::Error>;

/// How long the rest of a refused request is read and thrown away.
const DISCARD_FOR: Duration = Duration::from_secs(30);

/// A request's body. Dropped unread, it is discarded rather than cut off: most clients do not look
/// at a response until they have sent everything, and would see a broken pipe instead of our error.
pub(crate) struct RequestBody(Option<Incoming>);

impl RequestBody {
    pub(crate) fn new(body: Incoming) -> Self {
        Self(Some(body))
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Bytes>, connect::Error> {
        while let Some(body) = &mut self.0 {
            match body.frame().await.transpose() {
                Ok(Some(frame)) => {
                    if let Ok(data) = frame.into_data() {
                        return Ok(Some(data));
                    }
                }
                Ok(None) => self.0 = None,
                Err(error) => return Err(invalid(format!("the request was cut off: {error}"))),
            }
        }
        Ok(None)
    }

    /// Reads a whole body of at most `limit` bytes.
    pub(crate) async fn collect(mut self, limit: usize) -> Result<Bytes, connect::Error> {
        let mut whole = Vec::new();
        let mut len = self.0.as_ref().map_or(0, |body| body.size_hint().lower());
        while len <= limit as u64 {
            let Some(piece) = self.next().await? else {
                return Ok(whole.into());
            };
            whole.extend_from_slice(&piece);
            len = whole.len() as u64;
        }
        let message = format!("the request is over the limit of {limit} bytes");
        Err(connect::Error::new(Code::ResourceExhausted, message))
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        if let Some(mut body) = self.0.take().filter(|body| !body.is_end_stream()) {
            tokio::spawn(tokio::time::timeout(DISCARD_FOR, async move {
                while let Some(Ok(_)) = body.frame().await {}
            }));
        }
    }
}

/// A failure outside RPC, where `code` is the HTTP status.
#[derive(Debug, Serialize)]
pub(crate) struct HttpError {
    code: u16,
    pub(crate) message: String,
}

impl HttpError {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { code: status.as_u16(), message: message.into() }
    }

    pub(crate) fn no_route(request: &Request) -> Self {
        let message = format!("no route for {} {}", request.method(), request.uri().path());
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(crate) fn into_response(self) -> Response {
        json(status(self.code), &self)
    }
}

impl From<connect::Error> for HttpError {
    fn from(error: connect::Error) -> Self {
        Self { code: error.code.http_status(), message: error.message }
    }
}

pub(crate) fn bad_request(message: impl Into<String>) -> HttpError {
    HttpError::new(StatusCode::BAD_REQUEST, message)
}

/// For `map_err` on a step whose failure is not the client's fault.
pub(crate) fn failed<E: Display>(step: impl Display) -> impl FnOnce(E) -> HttpError {
    move |error| HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("cannot {step}: {error}"))
}

pub(crate) fn status(code: u16) -> StatusCode {
    StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}

pub(crate) fn no_content() -> Response {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}

pub(crate) fn json(status: StatusCode, value: &impl Serialize) -> Response {
    let text = serde_json::to_vec(value).expect("replies hold only strings and numbers");
    respond(status, "application/json", whole(text.into()))
}

pub(crate) fn respond(status: StatusCode, content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub(crate) fn whole(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}

/// A body sent piece by piece. An error aborts the connection.
pub(crate) fn streamed(pieces: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync()
}

/// A header's text. One that is not UTF-8 reads as U+FFFD, so it is refused rather than missed.
pub(crate) fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| str::from_utf8(value.as_bytes()).unwrap_or("\u{fffd}"))
}

/// The `Content-Type` in lower case, without its parameters.
pub(crate) fn media_type(headers: &HeaderMap) -> String {
    let value = header(headers, CONTENT_TYPE).unwrap_or_default();
    value.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

pub(crate) fn invalid(message: impl Into<String>) -> connect::Error {
    connect::Error::new(Code::InvalidArgument, message)
}

pub(crate) fn reset_on_close(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}
