//! HTTP to one node: its REST API, and the transport for calls into its sandboxes.

use std::{cell::Cell, sync::OnceLock, time::Duration};

use aenv_protocol::api::{
    API_KEY_HEADER, MISSING_NODES_HEADER, NEXT_TOKEN_HEADER, NODE_HEADER, Page, Reply,
    routes::{self, Answer, Given, Route},
};
use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, request};
use http_body_util::{BodyExt, Limited};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use rustls::{ClientConfig, RootCertStore};
use serde::de::DeserializeOwned;

use super::body::{Outgoing, Unread, whole};
use super::credentials::Credentials;
use super::terminal::printable;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
/// A guest may have written an answer that is read whole.
const LARGEST_ANSWER: usize = 256 << 20;

/// An answer that is not a success.
#[derive(Debug, thiserror::Error)]
#[error("HTTP {}: {message}", status.as_u16())]
pub(super) struct Refused {
    status: StatusCode,
    message: String,
}

impl Refused {
    pub(super) fn is(error: &anyhow::Error, status: StatusCode) -> bool {
        error.downcast_ref::<Self>().is_some_and(|refused| refused.status == status)
    }
}

/// Nothing, in place of a 404.
pub(super) fn if_found<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(error) if Refused::is(&error, StatusCode::NOT_FOUND) => Ok(None),
        found => found.map(Some),
    }
}

pub(super) struct Api {
    http: Client<HttpsConnector<HttpConnector>, Outgoing>,
    url: String,
    key: HeaderValue,
    /// Behind a gateway, the node that has the image for this command.
    node: OnceLock<HeaderValue>,
    /// Whether a gateway has left unreachable nodes out of a list.
    pub(super) has_missed_nodes: Cell<bool>,
}

impl Api {
    /// Checks the credentials' form. Nothing is sent yet.
    pub(super) fn new(credentials: &Credentials) -> Result<Self> {
        let url = credentials.url.trim_end_matches('/').to_owned();
        let uri: Uri = url.parse().with_context(|| format!("{url:?} is not a URL"))?;
        ensure!(
            matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none(),
            "{url:?} is not a node's URL, which looks like http://localhost:8000"
        );
        let key = HeaderValue::from_str(&credentials.api_key)
            .context("the API key has characters that HTTP cannot carry")?;

        let mut connector = HttpConnector::new();
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        connector.set_nodelay(true);
        connector.enforce_http(false);
        let connector = HttpsConnector::from((connector, tls(uri.scheme_str() == Some("https"))?));
        let http = Client::builder(TokioExecutor::new()).build(connector);
        Ok(Self { http, url, key, node: OnceLock::new(), has_missed_nodes: Cell::new(false) })
    }

    /// `segments` are the variables of the route's path.
    pub(super) async fn call<R: Route<Reply: Reply>>(
        &self,
        _: R,
        segments: &[&str],
        given: &Given<R>,
    ) -> Result<Answer<R>> {
        parse::<R::Reply>(&self.promptly(routes::request::<R>(segments, given)?).await?)
    }

    /// The same for a call that may take any time.
    pub(super) async fn wait_for<R: Route<Reply: Reply>>(
        &self,
        route: R,
        segments: &[&str],
        given: &Given<R>,
    ) -> Result<Answer<R>> {
        parse::<R::Reply>(&read(self.stream(route, segments, given, None).await?).await?)
    }

    /// Reads every page of a list.
    pub(super) async fn list<T: DeserializeOwned, R: Route<Reply = Page<T>>>(
        &self,
        _: R,
        filter: &Given<R>,
    ) -> Result<Vec<T>> {
        let (mut rows, mut next) = (Vec::new(), None);
        loop {
            let mut request = routes::request::<R>(&[], filter)?;
            let query = Vec::from_iter(request.uri().query().into_iter().chain(next.as_deref())).join("&");
            *request.uri_mut() = format!("{}?{query}", request.uri().path()).parse()?;
            let page = self.promptly(request).await?;
            rows.extend(parse::<Page<T>>(&page)?);
            let Some(token) = page.headers().get(NEXT_TOKEN_HEADER) else { return Ok(rows) };
            next = Some(format!("nextToken={}", routes::escape(token.to_str()?)));
        }
    }

    /// Starts a request to the node, without the API key.
    pub(super) fn request(&self, method: Method, path: &str) -> request::Builder {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        self.node.get().into_iter().fold(request, |request, node| request.header(NODE_HEADER, node))
    }

    /// Asks a gateway to give later work to the node that gave this answer.
    pub(super) fn stay_with(&self, answer: Unread) -> Unread {
        answer.headers().get(NODE_HEADER).map(|node| self.node.set(node.clone()));
        answer
    }

    /// A call that may take any time, and whose answer streams. So does `upload`, which is then its body.
    pub(super) async fn stream<R: Route>(
        &self,
        _: R,
        segments: &[&str],
        given: &Given<R>,
        upload: Option<Outgoing>,
    ) -> Result<Unread> {
        self.send_keyed(routes::request::<R>(segments, given)?, upload).await
    }

    async fn send_keyed(&self, request: Request<Bytes>, upload: Option<Outgoing>) -> Result<Unread> {
        let (head, body) = request.into_parts();
        let request = self.request(head.method, &head.uri.to_string()).header(API_KEY_HEADER, &self.key);
        let request = head.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        self.send(request, upload.unwrap_or(whole(body))).await
    }

    /// Sends a request, and returns the reply if it is a success.
    pub(super) async fn send(&self, request: request::Builder, body: Outgoing) -> Result<Unread> {
        let reply = self.http.request(request.body(body)?).await;
        let reply = reply.map_err(|error| {
            let cause = anyhow!(error).root_cause().to_string();
            anyhow!("no answer from the node at {}: {cause}", self.url)
        })?;
        if reply.status().is_success() {
            return Ok(reply);
        }
        let reply = read(reply).await?;
        Err(refusal(reply.status(), reply.body()).into())
    }

    async fn promptly(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        let exchange = async { read(self.send_keyed(request, None).await?).await };
        let answer = tokio::time::timeout(ANSWER_TIMEOUT, exchange).await;
        let answer = answer.map_err(|_| {
            let (url, seconds) = (&self.url, ANSWER_TIMEOUT.as_secs());
            anyhow!("no answer from {url} in {seconds} s: the operation may still finish")
        })??;
        if let Some(nodes) = answer.headers().get(MISSING_NODES_HEADER)
            && !self.has_missed_nodes.replace(true)
        {
            eprintln!("warning: these nodes are unreachable, and left out: {}", nodes.to_str()?);
        }
        Ok(answer)
    }
}

pub(super) async fn read(reply: Unread) -> Result<Response<Bytes>> {
    let (head, body) = reply.into_parts();
    let body = Limited::new(body, LARGEST_ANSWER).collect().await;
    let body = body.map_err(|error| anyhow!("the answer was cut off: {error}"))?;
    Ok(Response::from_parts(head, body.to_bytes()))
}

fn parse<R: Reply>(reply: &Response<Bytes>) -> Result<R::Value> {
    R::read(reply.body()).context("the answer is not what E2B's API gives: is the URL a node's?")
}

fn refusal(status: StatusCode, body: &[u8]) -> Refused {
    let json = serde_json::from_slice::<serde_json::Value>(body).unwrap_or_default();
    let message = match json["message"].as_str() {
        Some(message) => message.to_owned(),
        None if body.is_empty() => status.canonical_reason().unwrap_or_default().to_owned(),
        None => String::from_utf8_lossy(body).trim().to_owned(),
    };
    let hint = match status {
        StatusCode::UNAUTHORIZED => " (run `aenv auth`, or check AENV_API_KEY)",
        _ => "",
    };
    Refused { status, message: printable(&message) + hint }
}

/// The system's roots, or those in `SSL_CERT_FILE`. Reading them takes a while, so only `https` does.
pub(super) fn tls(is_needed: bool) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    if is_needed {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        ensure!(
            !roots.is_empty(),
            "this machine trusts no certificate: install ca-certificates, or set SSL_CERT_FILE"
        );
    }
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is slow to build")]
    let provider = rustls::crypto::ring::default_provider();
    let versions =
        ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    Ok(versions.with_root_certificates(roots).with_no_client_auth())
}
