//! The HTTP client by which a node reaches another.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use aenv_oci::https::{self, explain};
use aenv_protocol::{
    api::{ApiError, NO_ROOM},
    cluster::KEY_HEADER,
};
use aenv_statemachine::{Destination, Failure, FailureKind};
use http::{HeaderValue, StatusCode, header};
use reqwest::{Certificate, Client, Url};

use super::{failure, wire::Message};
use crate::config::Settings;

const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
const LARGEST_ANSWER: usize = 64 << 10;
const LONGEST_URL: usize = 1024;
const LONGEST_NODE_ID: usize = 128;

#[derive(Debug, thiserror::Error)]
pub(crate) enum CourierError {
    #[error("cannot use cluster.ca_file {}: {problem}", path.display())]
    Authorities { path: PathBuf, problem: String },
    #[error("cannot set up the client for other nodes: {0}")]
    Client(String),
}

/// Empty on a node without a cluster key.
pub(crate) struct Courier(Option<(Client, HeaderValue)>);

impl Courier {
    pub(crate) fn new(settings: &Settings) -> Result<Self, CourierError> {
        let Some(key) = &settings.cluster.key else { return Ok(Self(None)) };
        let mut key =
            HeaderValue::from_str(key.expose()).map_err(|it| CourierError::Client(it.to_string()))?;
        key.set_sensitive(true);
        // The key goes to no proxy and follows no redirect. A kept connection could be to a node
        // that has since restarted, and would fail a move for nothing.
        let builder = || {
            let builder = Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
            builder.connect_timeout(CONNECT_PATIENCE).pool_max_idle_per_host(0)
        };
        let client = match &settings.cluster.ca_file {
            Some(path) => {
                let roots = authorities(path)?;
                https::client(|| builder().tls_certs_only(roots.clone()))
            }
            None => https::client(builder),
        };
        Ok(Self(Some((client.map_err(|error| CourierError::Client(explain(error)))?, key))))
    }

    /// Refuses an address that is not an ID and a URL of a scheme, a host and a port alone.
    pub(crate) fn destination(node: &str, url: &str) -> Result<Destination, &'static str> {
        if !(1..=LONGEST_NODE_ID).contains(&node.len()) || !node.bytes().all(|it| it.is_ascii_graphic()) {
            return Err("a node's ID is 1 to 128 printable ASCII characters");
        }
        let is_plain = |it: &Url| {
            ["http", "https"].contains(&it.scheme()) && it.as_str() == it.origin().ascii_serialization() + "/"
        };
        let url = Some(url).filter(|it| it.len() <= LONGEST_URL).and_then(|it| Url::parse(it).ok());
        let url = url.filter(is_plain).ok_or("a node's URL is http://HOST:PORT or https://HOST:PORT")?;
        Ok(Destination { node: node.into(), url: url.origin().ascii_serialization() })
    }

    pub(super) async fn send<M: Message>(
        &self,
        to: &Destination,
        message: &M,
        patience: Duration,
    ) -> Result<M::Answer, Failure> {
        let Destination { node, url } = to;
        let Some((client, key)) = &self.0 else {
            return Err(failure(FailureKind::Invalid, "this node reaches no other: set AENV_CLUSTER_KEY"));
        };
        let exchange = async {
            let request = client.post(format!("{url}{}", M::PATH)).timeout(patience).header(KEY_HEADER, key);
            let body = serde_json::to_vec(message).expect("strings and numbers are JSON");
            let mut response =
                request.header(header::CONTENT_TYPE, "application/json").body(body).send().await?;
            let mut answer = Vec::new();
            while answer.len() <= LARGEST_ANSWER
                && let Some(chunk) = response.chunk().await?
            {
                answer.extend(chunk);
            }
            Ok((response.status(), answer))
        };
        let (status, answer) = exchange.await.map_err(|error: reqwest::Error| {
            let cause = explain(error);
            failure(FailureKind::Unreachable, format!("node {node} does not answer at {url}: {cause}"))
        })?;
        let stranger =
            || failure(FailureKind::Unreachable, format!("what answers {status} at {url} is not a node"));
        if status == StatusCode::OK {
            return serde_json::from_slice(&answer).map_err(|_| stranger());
        }
        let ApiError { message, error_code, .. } = serde_json::from_slice(&answer).map_err(|_| stranger())?;
        let kind = match status {
            _ if error_code.as_deref() == Some(NO_ROOM) => FailureKind::NoRoom,
            StatusCode::INSUFFICIENT_STORAGE => FailureKind::DiskFull,
            StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE => FailureKind::Unreachable,
            _ if status.is_client_error() => FailureKind::Incompatible,
            _ => FailureKind::Internal,
        };
        Err(failure(kind, format!("node {node} at {url} does not take the sandbox: {message}")))
    }
}

fn authorities(path: &Path) -> Result<Vec<Certificate>, CourierError> {
    let unusable = |problem| CourierError::Authorities { path: path.into(), problem };
    let pem = fs::read(path).map_err(|error| unusable(error.to_string()))?;
    match Certificate::from_pem_bundle(pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem)) {
        Ok(found) if found.is_empty() => Err(unusable("it has no certificate in PEM".into())),
        found => found.map_err(|error| unusable(explain(error))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_is_an_origin_and_no_more() {
        assert_eq!(Courier::destination("b", "HTTP://[::1]:8000/").unwrap().url, "http://[::1]:8000");
        for url in ["", "b:8000", "ftp://b", "http://b/path", "http://b?x", "http://b#x", "http://user@b"] {
            assert!(Courier::destination("b", url).is_err(), "{url}");
        }
        assert!(Courier::destination("", "http://b").is_err());
    }
}
