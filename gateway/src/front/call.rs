//! A request to the API as the nodes will get it, and a node's whole answer.

use aenv_protocol::cluster::{KEY_HEADER, NODE_HEADER};
use axum::{body::Body, response::Response};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header, request::Parts};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::ApiError;

#[derive(Clone)]
pub(super) struct Call {
    pub(super) method: Method,
    pub(super) path: String,
    pub(super) query: Option<String>,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
}

impl Call {
    /// Without its body.
    pub(super) fn head(Parts { method, uri, mut headers, .. }: Parts) -> Self {
        aenv_proxy::strip_hop_by_hop(&mut headers, false);
        // Under other domains than the gateway's, a node could take this host for a sandbox's.
        if let Some(host) = headers.remove(header::HOST) {
            headers.entry("x-forwarded-host").or_insert(host);
        }
        headers.remove(KEY_HEADER);
        headers.remove(header::EXPECT);
        // The router drops the body of an answer to HEAD, and lists cannot be merged without theirs.
        let method = if method == Method::HEAD { Method::GET } else { method };
        Self {
            method,
            path: uri.path().into(),
            query: uri.query().map(String::from),
            headers,
            body: Bytes::new(),
        }
    }

    pub(super) async fn with_body(mut self, body: Body) -> Result<Self, ApiError> {
        self.body =
            aenv_proxy::read_body(body).await.map_err(|(status, message)| ApiError::new(status, message))?;
        self.headers.remove(header::CONTENT_LENGTH);
        self.headers.remove(header::TRANSFER_ENCODING);
        Ok(self)
    }

    /// A read of another route, with the same client's key.
    pub(super) fn get(&self, path: impl Into<String>) -> Self {
        let key = self.headers.get_all("x-api-key").iter().take(1);
        let headers = key.map(|key| (header::HeaderName::from_static("x-api-key"), key.clone())).collect();
        Self { method: Method::GET, path: path.into(), query: None, headers, body: Bytes::new() }
    }

    pub(super) fn request(&self, body: Body) -> Request<Body> {
        let target = self.query.as_ref().map_or(self.path.clone(), |query| format!("{}?{query}", self.path));
        let mut request = Request::new(body);
        // Only a target that has grown past 64 KiB fails, and a node has no route `/`.
        *request.uri_mut() = target.parse().unwrap_or_default();
        (*request.method_mut(), *request.headers_mut()) = (self.method.clone(), self.headers.clone());
        request
    }

    /// The body as a node reads it.
    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        serde_json::from_slice(aenv_proxy::json_of(&self.body))
            .map_err(|error| ApiError::invalid(format!("the body is invalid: {error}")))
    }

    /// Null if it is not JSON, which is for a node to refuse.
    pub(super) fn json(&self) -> Value {
        self.parse().unwrap_or_default()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The node that the client would like.
    pub(super) fn wished_node(&self) -> Option<String> {
        self.header(NODE_HEADER).filter(|id| !id.is_empty()).map(String::from)
    }

    pub(super) fn idempotency_key(&self) -> Result<Option<String>, ApiError> {
        let Some(key) = self.headers.get("idempotency-key") else { return Ok(None) };
        if !(1..=255).contains(&key.len()) || !key.as_bytes().iter().all(u8::is_ascii_graphic) {
            return Err(ApiError::invalid("Idempotency-Key must be 1 to 255 printable ASCII characters"));
        }
        Ok(key.to_str().ok().map(String::from))
    }

    /// As on a node, repeats are joined with commas, and an empty one counts as absent.
    pub(super) fn parameter(&self, name: &str) -> Option<String> {
        let pairs = form_urlencoded::parse(self.query.as_deref()?.as_bytes());
        let values: Vec<_> = pairs.filter(|(it, _)| it == name).map(|(_, value)| value).collect();
        Some(values.join(",")).filter(|value| !value.is_empty())
    }

    /// Removes a parameter, and returns what it was.
    pub(super) fn take_parameter(&mut self, name: &str) -> Option<String> {
        let (value, query) = (self.parameter(name), self.query.take()?);
        let is_other = |pair: &&str| form_urlencoded::parse(pair.as_bytes()).all(|(it, _)| it != name);
        self.query = Some(Vec::from_iter(query.split('&').filter(is_other)).join("&"));
        value
    }

    pub(super) fn set_parameter(&mut self, name: &str, value: &str) {
        self.take_parameter(name);
        let rest = self.query.take().filter(|rest| !rest.is_empty()).map(|rest| rest + "&");
        self.query = Some(format!("{}{name}={}", rest.unwrap_or_default(), escape(value)));
    }

    /// For the gateway's own routes, which take none.
    pub(super) fn refuse_parameters(&self) -> Result<(), ApiError> {
        match form_urlencoded::parse(self.query.as_deref().unwrap_or_default().as_bytes()).next() {
            Some((name, _)) => {
                Err(ApiError::invalid(format!("aenv does not support the parameter {name:?}")))
            }
            None => Ok(()),
        }
    }
}

/// Makes `text` one path segment or query value, whatever it holds.
pub(super) fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

pub(super) struct Reply {
    /// The ID of the node that gave it.
    pub(super) node: String,
    pub(super) status: StatusCode,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
}

impl Reply {
    pub(super) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub(super) fn rows(&self) -> Vec<Value> {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub(super) fn set_json(&mut self, json: &Value) {
        self.headers.remove(header::CONTENT_LENGTH);
        self.body = json.to_string().into();
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub(super) fn is_not_found(&self) -> bool {
        self.status == StatusCode::NOT_FOUND
    }

    /// Whether the node is full or draining, and so has done nothing.
    pub(super) fn is_no_room(&self) -> bool {
        !self.status.is_success() && self.error().is_no_room()
    }

    pub(super) fn error(&self) -> ApiError {
        ApiError::of_node(self.status, &self.body)
    }

    pub(super) fn success(self) -> Result<Self, ApiError> {
        if self.status.is_success() { Ok(self) } else { Err(self.error()) }
    }
}

impl From<Reply> for Response {
    fn from(Reply { node, status, headers, body }: Reply) -> Self {
        let mut response = Self::new(body.into());
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        served_by(&node, response)
    }
}

pub(super) fn served_by(node: &str, mut response: Response) -> Response {
    if let Ok(node) = HeaderValue::from_str(node) {
        response.headers_mut().insert(NODE_HEADER, node);
    }
    response
}
