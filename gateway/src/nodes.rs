//! Calls to nodes, over one pool of connections.

mod error;
mod feed;
mod key;

use std::{path::Path, time::Duration};

use aenv_protocol::{
    api::{
        Reply,
        routes::{self, Answer, Given, Route},
    },
    cluster::KEY_HEADER,
};
use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response, Uri, Version};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper_rustls::HttpsConnector;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, pem::PemObject},
};

pub(crate) use self::{
    error::{NodeError, root_cause},
    feed::Position,
    key::ClusterKey,
};
use crate::ServeError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
/// Ends a stream to a host that has vanished, after four of these.
const KEEPALIVE: Duration = Duration::from_secs(5);
const LONGEST_ANSWER: usize = 16 << 20;

/// The HTTP client for all nodes. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Nodes {
    client: Client<HttpsConnector<HttpConnector>, Body>,
    pub(crate) key: ClusterKey,
}

impl Nodes {
    /// An `https` node needs a certificate from the PEM file `ca`, or without one from the system's roots.
    pub(crate) fn new(key: ClusterKey, ca: Option<&Path>) -> Result<Self, ServeError> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE));
        tcp.set_keepalive_retries(Some(3));
        let tls = ClientConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions()
            .expect("ring has the default versions")
            .with_root_certificates(roots(ca)?)
            .with_no_client_auth();
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(HttpsConnector::from((tcp, tls)));
        Ok(Self { client, key })
    }

    /// Sends a request's path, query, headers and body as they are, over HTTP/1.1, upgrades too.
    /// It adds no key, and has no deadline but that for connecting.
    pub(crate) async fn send(
        &self,
        url: &str,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, NodeError> {
        // Anything but a path, such as the `*` of OPTIONS, would become part of the host.
        let path = request.uri().path_and_query().map(|it| it.as_str()).filter(|it| it.starts_with('/'));
        let target = format!("{}{}", url.trim_end_matches('/'), path.unwrap_or("/"));
        *request.uri_mut() = target.parse().map_err(|error| NodeError::unsent(url, &error))?;
        *request.version_mut() = Version::HTTP_11;
        self.client.request(request).await.map_err(|error| {
            if error.is_connect() { NodeError::unsent(url, &error) } else { NodeError::broken(url, &error) }
        })
    }

    /// Calls a cluster route, with the key. The caller sets the deadline, since a move takes as long as its upload.
    pub(crate) async fn call<R: Route<Reply: Reply>>(
        &self,
        url: &str,
        route: R,
        segments: &[&str],
        given: &Given<R>,
    ) -> Result<Answer<R>, NodeError> {
        let answer = read(url, self.open(url, route, segments, given).await?).await?;
        R::Reply::read(&answer).map_err(|error| NodeError::malformed(url, error))
    }

    /// The body of a cluster route's successful answer.
    async fn open<R: Route>(
        &self,
        url: &str,
        _: R,
        segments: &[&str],
        given: &Given<R>,
    ) -> Result<Incoming, NodeError> {
        let mut request =
            routes::request::<R>(segments, given).map_err(|error| NodeError::unsent(url, &error))?;
        request.headers_mut().insert(KEY_HEADER, self.key.header());
        let (head, body) = self.send(url, request.map(Body::from)).await?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        Err(NodeError::refused(url, head.status, &read(url, body).await?))
    }
}

/// `url`, if it is http or https, and has a host but no login, path or query.
pub(crate) fn origin(url: &str) -> Option<Uri> {
    url.parse().ok().filter(|uri: &Uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.authority().is_some_and(|it| !it.host().is_empty() && !it.as_str().contains('@'))
            && (uri.path(), uri.query()) == ("/", None)
    })
}

async fn read(url: &str, body: Incoming) -> Result<Bytes, NodeError> {
    let whole = Limited::new(body, LONGEST_ANSWER).collect().await;
    Ok(whole.map_err(|error| NodeError::broken(url, &*error))?.to_bytes())
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the other provider is slow to build")]
pub(crate) fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn roots(ca: Option<&Path>) -> Result<RootCertStore, ServeError> {
    let mut roots = RootCertStore::empty();
    let Some(path) = ca else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        return Ok(roots);
    };
    let failed =
        |problem: &dyn ToString| ServeError::Authority { path: path.into(), problem: problem.to_string() };
    let pem = std::fs::read(path).map_err(|error| failed(&error))?;
    for certificate in CertificateDer::pem_slice_iter(pem.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&pem)) {
        roots.add(certificate.map_err(|error| failed(&error))?).map_err(|error| failed(&error))?;
    }
    if roots.is_empty() { Err(failed(&"it holds no PEM certificate")) } else { Ok(roots) }
}
