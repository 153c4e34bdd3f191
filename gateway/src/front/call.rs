//! A request to the API as the nodes will get it, and a node's whole answer.

use aenv_protocol::{
    api::{
        self, API_KEY_HEADER, ApiError, NODE_HEADER, Query, Result,
        routes::{self, Given, Route},
    },
    cluster::{CLAIM_HEADER, KEY_HEADER},
};
use axum::{body::Body, response::Response};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header, request::Parts};
use serde::{Serialize, de::DeserializeOwned};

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
        headers.remove(CLAIM_HEADER);
        headers.remove(header::EXPECT);
        // The router drops the body of an answer to HEAD, and lists cannot be merged without theirs.
        let method = if method == Method::HEAD { Method::GET } else { method };
        let (path, query) = (uri.path().into(), uri.query().map(String::from));
        Self { method, path, query, headers, body: Bytes::new() }
    }

    pub(super) async fn with_body(mut self, body: Body) -> Result<Self> {
        self.body = api::read_body(body).await?;
        self.headers.remove(header::CONTENT_LENGTH);
        self.headers.remove(header::TRANSFER_ENCODING);
        Ok(self)
    }

    /// A request to another route, with the same client's key.
    pub(super) fn to<R: Route>(&self, _: R, segments: &[&str], given: &Given<R>) -> Result<Self> {
        let (head, body) = routes::request::<R>(segments, given).map_err(ApiError::invalid)?.into_parts();
        let mut call = Self { body, ..Self::head(head) };
        self.headers.get(API_KEY_HEADER).map(|key| call.headers.insert(API_KEY_HEADER, key.clone()));
        Ok(call)
    }

    pub(super) fn request(&self, body: Body) -> Request<Body> {
        let target = self.query.as_ref().map_or(self.path.clone(), |query| format!("{}?{query}", self.path));
        let mut request = Request::new(body);
        // Only a target that has grown past 64 KiB fails, and a node has no route `/`.
        *request.uri_mut() = target.parse().unwrap_or_default();
        (*request.method_mut(), *request.headers_mut()) = (self.method.clone(), self.headers.clone());
        request
    }

    /// What the body says about where it should go. One that is invalid is for a node to refuse.
    pub(super) fn peek<T: Serialize + DeserializeOwned + Default>(&self) -> T {
        api::Body::<T, false>::parse(&self.body).unwrap_or_default()
    }

    /// The parameters that the gateway acts on. The nodes refuse those that they do not know.
    pub(super) fn parameters<T: Serialize + DeserializeOwned>(&self) -> Result<T> {
        Query::<T, false>::parse(self.query.as_deref())
    }

    /// The node that the client would like.
    pub(super) fn preferred_node(&self) -> Option<String> {
        self.headers.get(NODE_HEADER)?.to_str().ok().filter(|id| !id.is_empty()).map(String::from)
    }

    /// Removes a parameter, and returns what it was.
    pub(super) fn take_parameter(&mut self, name: &str) -> Option<String> {
        let query = self.query.take()?;
        let (taken, rest): (Vec<_>, Vec<_>) =
            form_urlencoded::parse(query.as_bytes()).partition(|it| it.0 == name);
        self.query = Some(form_urlencoded::Serializer::new(String::new()).extend_pairs(rest).finish());
        taken.into_iter().map(|(_, value)| value.into_owned()).find(|value| !value.is_empty())
    }

    /// The request for the page after `reply`, if there is one.
    pub(super) fn next_page(&self, reply: &Reply) -> Option<Self> {
        let (token, mut next) = (reply.header(api::NEXT_TOKEN_HEADER)?, self.clone());
        next.take_parameter("nextToken");
        next.query = Some(format!("nextToken={}&{}", routes::escape(token), next.query.unwrap_or_default()));
        Some(next)
    }

    /// For the gateway's own routes, which take none.
    pub(super) fn refuse_parameters(&self) -> Result<()> {
        Query::<api::NoParameters>::parse(self.query.as_deref()).map(drop)
    }
}

pub(super) struct Reply {
    /// The ID of the node that gave it.
    pub(super) node: String,
    pub(super) status: StatusCode,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
}

/// A node's own error, as it gave it.
pub(super) fn error_of(status: StatusCode, body: &[u8]) -> ApiError {
    let strange =
        |_| ApiError::internal(format!("a node answered {status}, which the API does not give here"));
    serde_json::from_slice(body).unwrap_or_else(strange)
}

impl Reply {
    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body).map_err(|error| {
            ApiError::internal(format!("cannot read the answer of node {}: {error}", self.node))
        })
    }

    /// Passes it on, with this change if it is a success.
    pub(super) fn edit<T: Serialize + DeserializeOwned>(
        mut self,
        change: impl FnOnce(&mut T),
    ) -> Result<Response> {
        if self.status.is_success() {
            let mut value = self.parse()?;
            change(&mut value);
            self.headers.remove(header::CONTENT_LENGTH);
            self.body = serde_json::to_vec(&value).map_err(ApiError::internal)?.into();
        }
        Ok(self.into())
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub(super) fn is_not_found(&self) -> bool {
        self.status == StatusCode::NOT_FOUND
    }

    /// Whether the node is full or draining, and so has done nothing.
    pub(super) fn is_no_room(&self) -> bool {
        self.is_coded(api::NO_ROOM)
    }

    pub(super) fn is_coded(&self, error_code: &str) -> bool {
        !self.status.is_success() && self.error().error_code.as_deref() == Some(error_code)
    }

    pub(super) fn error(&self) -> ApiError {
        error_of(self.status, &self.body)
    }

    pub(super) fn success(self) -> Result<Self> {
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
