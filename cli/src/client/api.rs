//! HTTP to one node: its REST API, and the transport for calls into its sandboxes.

use std::{cell::Cell, sync::OnceLock, time::Duration};

use aenv_protocol::rest::{MISSING_NODES_HEADER, NODE_HEADER};
use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, request};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::{ClientConfig, RootCertStore};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::body::{Outgoing, whole};
use super::credentials::Credentials;
use super::terminal::printable;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
/// A guest may have written an answer that is read whole.
const LARGEST_ANSWER: usize = 256 << 20;

/// Makes `text` one path segment or query value, whatever it holds.
pub(super) fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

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

    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        parse(&self.call(Method::GET, path, None).await?)
    }

    /// Reads every page of a list. `filters` are `name=value` pairs, already escaped.
    pub(super) async fn list<T: DeserializeOwned>(&self, path: &str, filters: &[String]) -> Result<Vec<T>> {
        let (mut rows, mut query) = (Vec::new(), filters.to_vec());
        loop {
            let path = format!("{path}?{}", query.join("&"));
            let page = self.call(Method::GET, &path, None).await?;
            if let Some(nodes) = page.headers().get(MISSING_NODES_HEADER).filter(|_| rows.is_empty()) {
                eprintln!("warning: these nodes are unreachable, and left out: {}", nodes.to_str()?);
                self.has_missed_nodes.set(true);
            }
            rows.extend(parse::<Vec<T>>(&page)?);
            let Some(token) = page.headers().get("x-next-token") else {
                return Ok(rows);
            };
            query.truncate(filters.len());
            query.push(format!("nextToken={}", escape(token.to_str()?)));
        }
    }

    /// A POST that is answered with a `T`, or with nothing if `T` is `()`.
    pub(super) async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        let body = serde_json::to_vec(body)?;
        parse(&self.call(Method::POST, path, Some(body)).await?)
    }

    pub(super) async fn delete(&self, path: &str) -> Result<()> {
        parse(&self.call(Method::DELETE, path, None).await?)
    }

    /// Starts a request to the node, without the API key.
    pub(super) fn request(&self, method: Method, path: &str) -> request::Builder {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        self.node.get().into_iter().fold(request, |request, node| request.header(NODE_HEADER, node))
    }

    /// Asks a gateway to give later work to the node that gave this answer.
    pub(super) fn stay_with(&self, answer: Response<Incoming>) -> Response<Incoming> {
        answer.headers().get(NODE_HEADER).map(|node| self.node.set(node.clone()));
        answer
    }

    /// Sends a request, and returns the reply with its body unread if it is a success.
    pub(super) async fn send(&self, request: request::Builder, body: Bytes) -> Result<Response<Incoming>> {
        self.exchange(request, whole(body)).await
    }

    /// A POST to the API that may take any time, and whose bodies are streams.
    pub(super) async fn stream(&self, path: &str, body: Outgoing) -> Result<Response<Incoming>> {
        self.exchange(self.request(Method::POST, path).header("x-api-key", &self.key), body).await
    }

    pub(super) async fn exchange(
        &self,
        request: request::Builder,
        body: Outgoing,
    ) -> Result<Response<Incoming>> {
        let reply = self.http.request(request.body(body)?).await;
        let reply = reply.map_err(|error| {
            let cause = anyhow!(error).root_cause().to_string();
            anyhow!("no answer from the node at {}: {cause}", self.url)
        })?;
        if reply.status().is_success() {
            Ok(reply)
        } else {
            let reply = read(reply).await?;
            Err(refusal(reply.status(), reply.body()).into())
        }
    }

    async fn call(&self, method: Method, path: &str, json: Option<Vec<u8>>) -> Result<Response<Bytes>> {
        let mut request = self.request(method, path).header("x-api-key", &self.key);
        if json.is_some() {
            request = request.header(CONTENT_TYPE, "application/json");
        }
        let body = json.unwrap_or_default().into();
        let exchange = async { read(self.send(request, body).await?).await };
        let answer = tokio::time::timeout(ANSWER_TIMEOUT, exchange).await;
        answer.map_err(|_| {
            let (url, seconds) = (&self.url, ANSWER_TIMEOUT.as_secs());
            anyhow!("no answer from {url} in {seconds} s: the operation may still finish")
        })?
    }
}

pub(super) async fn read(reply: Response<Incoming>) -> Result<Response<Bytes>> {
    let (head, body) = reply.into_parts();
    let body = Limited::new(body, LARGEST_ANSWER).collect().await;
    let body = body.map_err(|error| anyhow!("the answer was cut off: {error}"))?;
    Ok(Response::from_parts(head, body.to_bytes()))
}

fn parse<T: DeserializeOwned>(reply: &Response<Bytes>) -> Result<T> {
    let body: &[u8] = reply.body();
    serde_json::from_slice(if body.is_empty() { b"null" } else { body })
        .context("the answer is not what E2B's API gives: is the URL a node's?")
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
