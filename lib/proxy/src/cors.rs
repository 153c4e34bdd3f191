//! The preflights that the proxy must answer itself, since a browser sends them without the
//! headers that would route or admit them.

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;

/// A browser's question whether it may send a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Preflight {
    method: HeaderValue,
    headers: Option<HeaderValue>,
}

impl Preflight {
    pub fn of<B>(request: &Request<B>) -> Option<Self> {
        let asked = |name| request.headers().get(name).cloned();
        (request.method() == Method::OPTIONS).then_some(())?;
        Some(Self {
            method: asked(header::ACCESS_CONTROL_REQUEST_METHOD)?,
            headers: asked(header::ACCESS_CONTROL_REQUEST_HEADERS),
        })
    }

    pub(crate) fn announces(&self, name: &str) -> bool {
        let list = self.headers.as_ref().and_then(|list| list.to_str().ok()).unwrap_or_default();
        list.split(',').any(|announced| announced.trim().eq_ignore_ascii_case(name))
    }

    /// Lets any origin go ahead, without cookies. The request itself still needs its tokens.
    pub fn response(self) -> Response<Full<Bytes>> {
        let mut response = Response::default();
        *response.status_mut() = StatusCode::NO_CONTENT;
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
        headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, self.method);
        headers.extend(self.headers.map(|list| (header::ACCESS_CONTROL_ALLOW_HEADERS, list)));
        headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
        response
    }
}
