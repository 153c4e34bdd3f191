//! One request and its redirects: which scheme, which proxy, and who sees the credentials.

use std::{
    collections::HashSet,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use ipnet::IpNet;
use parking_lot::Mutex;
use reqwest::{
    Method, Response, StatusCode, Url,
    header::{self, HeaderName, HeaderValue},
};
use serde_json::Value;

use super::{
    RegistryError, RegistrySettings,
    pool::{Pool, Route},
    reference::{HUB, HUB_API, canonical_host},
};
use crate::https::explain;

const STALL: Duration = Duration::from_secs(30);
/// A registry may hash and move a whole blob before it answers an upload.
const UPLOAD_STALL: Duration = Duration::from_secs(300);
const PROXY_ADVICE: &str = "; give the proxy's login in HTTPS_PROXY and HTTP_PROXY";
const MOST_REDIRECTS: usize = 10;
const MOST_HOSTS: usize = 4096;
const LARGEST_ERROR: usize = 16 << 10;

pub(super) struct Request<'a> {
    pub(super) what: &'a str,
    pub(super) method: Method,
    /// A path on the registry, or a URL that it gave.
    pub(super) target: String,
    pub(super) headers: Vec<(HeaderName, String)>,
    pub(super) body: Body<'a>,
}

pub(super) enum Body<'a> {
    None,
    Bytes(Bytes),
    /// A form with a secret, which no redirect may carry elsewhere.
    Secret(String),
    /// Opens the body anew for each attempt. The counter moves while it is being sent.
    Stream(&'a (dyn Fn() -> reqwest::Body + Sync), Arc<AtomicU64>),
}

impl<'a> Request<'a> {
    pub(super) fn new(what: &'a str, method: Method, target: impl Into<String>) -> Self {
        Self { what, method, target: target.into(), headers: Vec::new(), body: Body::None }
    }

    pub(super) fn header(mut self, name: HeaderName, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

pub(super) struct Transport {
    pool: Pool,
    insecure: Vec<String>,
    /// The registries that are known to speak plain HTTP.
    plain: Mutex<HashSet<String>>,
    /// Those that have been reached, so that their names are right.
    answered: Mutex<HashSet<String>>,
}

impl Transport {
    pub(super) fn new(settings: &RegistrySettings, plain: HashSet<String>) -> Self {
        let bare =
            |it: &str| canonical_host(it.split_once("://").map_or(it, |it| it.1).trim_end_matches('/'));
        let insecure = settings.insecure.iter().chain(&plain).map(|it| bare(it)).collect();
        let pool = Pool::new(settings.certs_dirs.clone());
        Self { pool, insecure, plain: plain.into(), answered: Mutex::default() }
    }

    /// Where the registry `host` is, as far as is known.
    pub(super) fn base(&self, host: &str, what: &str) -> Result<Url, RegistryError> {
        let scheme = if self.plain.lock().contains(host) { "http" } else { "https" };
        Url::parse(&format!("{scheme}://{}/", if host == HUB { HUB_API } else { host }))
            .map_err(|error| RegistryError::refused(what, format!("its registry's address is bad: {error}")))
    }

    /// Sends `request` on behalf of the registry `host`. `authorization` goes to the request's own
    /// origin, and to no other that it is redirected to.
    pub(super) async fn send(
        &self,
        host: &str,
        request: &Request<'_>,
        authorization: Option<&HeaderValue>,
    ) -> Result<Response, RegistryError> {
        let what = request.what;
        let base = self.base(host, what)?;
        let may_be_plain = is_loopback(&base) || self.is_insecure(host);
        let follow = |from: &Url, to: &str| {
            let url =
                from.join(to).map_err(|_| RegistryError::refused(what, "the registry gave a bad URL"))?;
            match self.objection(&base, may_be_plain, &url) {
                Some(problem) => Err(RegistryError::refused(what, problem)),
                None => Ok(url),
            }
        };
        let mut url = follow(&base, &request.target)?;
        let mut outcome = self.exchange(host, &url, request, authorization).await;
        let probing = may_be_plain && url.scheme() == "https" && request.target.starts_with('/');
        if probing && let Err(Failure::Connect(over_tls)) = &outcome {
            let over_tls = over_tls.clone();
            url = follow(&base, &format!("http://{host}{}", request.target))?;
            outcome = self.exchange(host, &url, request, authorization).await;
            match &outcome {
                // This is how a TLS server answers plain HTTP, so the first failure is the real one.
                Ok(reply) if reply.status() == StatusCode::BAD_REQUEST => {
                    outcome = Err(Failure::Connect(over_tls));
                }
                // This may be a proxy's answer, for a registry that speaks HTTPS and is down.
                Ok(reply) if matches!(reply.status().as_u16(), 403 | 407 | 500..) => {}
                Ok(_) => drop(self.plain.lock().insert(host.into())),
                Err(_) => {}
            }
        }
        let origin = url.origin();
        for _ in 0..=MOST_REDIRECTS {
            let reply =
                outcome.map_err(|it| it.into_error(what, host, self.answered.lock().contains(host)))?;
            let location = text(&reply, header::LOCATION).filter(|_| reply.status().is_redirection());
            let Some(location) = location else { return Ok(reply) };
            url = follow(&url, location)?;
            let at_home = url.origin() == origin;
            if !at_home && matches!(request.body, Body::Secret(_)) {
                return Err(RegistryError::refused(what, "its token service redirects to another host"));
            }
            outcome = self.exchange(host, &url, request, authorization.filter(|_| at_home)).await;
        }
        Err(RegistryError::refused(what, "the registry redirects more than 10 times"))
    }

    /// Why the registry at `base` may not send us to `url`.
    fn objection(&self, base: &Url, may_be_plain: bool, url: &Url) -> Option<String> {
        let address = address(url);
        match url.scheme() {
            _ if is_loopback(url) && !is_loopback(base) => {
                Some(format!("the registry points to {address}, which is this host"))
            }
            "https" => None,
            "http" if may_be_plain || self.is_insecure(&address) => None,
            _ => Some(format!("the registry points to {address} without HTTPS: list that as insecure")),
        }
    }

    /// Whether `address`, a `host[:port]`, is listed. A range covers addresses, and no name.
    fn is_insecure(&self, address: &str) -> bool {
        let ip = Url::parse(&format!("http://{address}")).ok().and_then(|url| ip(&url));
        let covers =
            |entry: &str| entry.parse::<IpNet>().is_ok_and(|net| ip.is_some_and(|ip| net.contains(&ip)));
        self.insecure.iter().any(|entry| entry == address || covers(entry))
    }

    async fn exchange(
        &self,
        registry: &str,
        url: &Url,
        request: &Request<'_>,
        authorization: Option<&HeaderValue>,
    ) -> Result<Response, Failure> {
        let verifies = !(is_loopback(url) || self.is_insecure(registry) || self.is_insecure(&address(url)));
        let route = Route { registry: registry.into(), verifies, may_use_proxy: !is_loopback(url) };
        let client = self.pool.client(route).map_err(Failure::Setup)?;
        let mut builder = client.request(request.method.clone(), url.clone());
        for (name, value) in &request.headers {
            builder = builder.header(name, value);
        }
        if let Some(value) = authorization {
            builder = builder.header(header::AUTHORIZATION, value);
        }
        let (builder, stall, sent) = match &request.body {
            Body::None => (builder, STALL, Arc::default()),
            Body::Bytes(bytes) => (builder.body(bytes.clone()), STALL, Arc::default()),
            Body::Secret(form) => (builder.body(form.clone()), STALL, Arc::default()),
            Body::Stream(open, sent) => (builder.body(open()), UPLOAD_STALL, sent.clone()),
        };
        let mut reply = std::pin::pin!(builder.send());
        loop {
            let before = sent.load(Ordering::Relaxed);
            match tokio::time::timeout(stall, &mut reply).await {
                Ok(Ok(reply)) => {
                    let mut answered = self.answered.lock();
                    if answered.len() < MOST_HOSTS && !answered.contains(registry) {
                        answered.insert(registry.into());
                    }
                    return Ok(reply);
                }
                Ok(Err(error)) if error.is_connect() => return Err(Failure::Connect(explain(error))),
                Ok(Err(error)) => return Err(Failure::Other(explain(error))),
                Err(_) if sent.load(Ordering::Relaxed) != before => {}
                Err(_) => return Err(Failure::Other(format!("no answer in {} s", stall.as_secs()))),
            }
        }
    }
}

enum Failure {
    Setup(String),
    Connect(String),
    Other(String),
}

impl Failure {
    fn into_error(self, what: &str, host: &str, has_answered: bool) -> RegistryError {
        let problem = match self {
            Self::Setup(problem) => return RegistryError::lasting(what, problem),
            Self::Connect(problem) | Self::Other(problem) => problem,
        };
        let certs = format!("/etc/docker/certs.d/{host}");
        let advice = if problem.contains("corrupt message") {
            "; if the registry speaks plain HTTP, list it as insecure".into()
        } else if problem.contains("invalid peer certificate") {
            format!("; add the registry's CA as {certs}/ca.crt")
        } else if problem.contains("Certificate") {
            format!("; give it a client.cert and a client.key in {certs}")
        } else if problem.contains("proxy authorization required") {
            PROXY_ADVICE.into()
        } else if problem.contains("dns error") && !has_answered {
            "; check the registry's name".into()
        } else {
            return RegistryError::unreachable(what, problem);
        };
        RegistryError::lasting(what, problem + &advice)
    }
}

/// `host[:port]`.
fn address(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default();
    url.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"))
}

fn ip(url: &Url) -> Option<IpAddr> {
    url.host_str()?.trim_matches(['[', ']']).parse::<IpAddr>().ok().map(|it| it.to_canonical())
}

fn is_loopback(url: &Url) -> bool {
    url.host_str() == Some("localhost") || ip(url).is_some_and(|it| it.is_loopback())
}

pub(super) fn text(reply: &Response, name: HeaderName) -> Option<&str> {
    reply.headers().get(name)?.to_str().ok()
}

pub(super) async fn next(reply: &mut Response, what: &str) -> Result<Option<Bytes>, RegistryError> {
    let piece = tokio::time::timeout(STALL, reply.chunk()).await;
    let piece = piece.map_err(|_| RegistryError::unreachable(what, "the reply stalled for 30 s"))?;
    piece.map_err(|error| RegistryError::unreachable(what, explain(error)))
}

/// The whole body, which is at most `limit` bytes.
pub(super) async fn collect(mut reply: Response, limit: usize, what: &str) -> Result<Bytes, RegistryError> {
    let mut body = Vec::new();
    while let Some(piece) = next(&mut reply, what).await? {
        if body.len() + piece.len() > limit {
            return Err(RegistryError::refused(what, format!("the reply is larger than {limit} bytes")));
        }
        body.extend_from_slice(&piece);
    }
    Ok(body.into())
}

/// Turns a reply that is not a success into the error that it stands for.
pub(super) async fn success(reply: Response, what: &str) -> Result<Response, RegistryError> {
    let status = reply.status();
    if status.is_success() {
        return Ok(reply);
    }
    let retry_after = text(&reply, header::RETRY_AFTER).and_then(|it| match it.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => httpdate::parse_http_date(it).ok()?.duration_since(SystemTime::now()).ok(),
    });
    // Only the registry's own message is repeated: an object store's page quotes the signed URL.
    let body = collect(reply, LARGEST_ERROR, what).await.unwrap_or_default();
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let mut problem = status.to_string();
    if let Some(message) = body["errors"][0]["message"].as_str() {
        problem.extend(", ".chars().chain(message.chars().filter(|c| !c.is_control()).take(300)));
    }
    if let Some(wait) = retry_after {
        problem += &format!("; try again in {} s", wait.as_secs());
    }
    if status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
        problem += PROXY_ADVICE;
    }
    let what = what.into();
    Err(match status.as_u16() {
        401 | 403 => RegistryError::Denied { what, problem },
        404 => RegistryError::NotFound { what, problem },
        408 | 429 | 500 | 502.. => {
            RegistryError::Unreachable { what, problem, retry_after, is_lasting: false }
        }
        _ => RegistryError::Refused { what, problem },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn transport(insecure: &[&str]) -> Transport {
        let insecure = insecure.iter().map(|&it| it.into()).collect();
        Transport::new(&RegistrySettings { insecure, ..RegistrySettings::default() }, HashSet::new())
    }

    #[test]
    fn an_insecure_registry_is_listed_as_for_docker() {
        let transport = transport(&["http://A.test:5000/", "192.0.2.0/24", "2001:db8::/32"]);
        for address in ["a.test:5000", "192.0.2.7", "192.0.2.7:5000", "[2001:db8::1]:5000"] {
            assert!(transport.is_insecure(address), "{address}");
        }
        for address in ["a.test", "a.test:5001", "198.51.100.1:5000", "192.0.2.7.a.test"] {
            assert!(!transport.is_insecure(address), "{address}");
        }
    }

    #[test]
    fn a_name_that_has_never_resolved_is_not_waited_for() {
        let is_lasting = |has_answered| {
            let error = Failure::Connect("dns error: no such name".into()).into_error("", "", has_answered);
            matches!(error, RegistryError::Unreachable { is_lasting: true, .. })
        };
        assert!(is_lasting(false) && !is_lasting(true));
    }

    #[test]
    fn a_remote_registry_cannot_point_to_plain_http_or_to_this_host() {
        let transport = transport(&["store.test:9000"]);
        let base = transport.base("registry.test", "").unwrap();
        let may_go = |url: &str| transport.objection(&base, false, &url.parse().unwrap()).is_none();
        assert!(may_go("https://cdn.test/a") && may_go("http://store.test:9000/a"));
        for url in ["http://cdn.test/a", "https://localhost/", "https://[::1]/", "file:///a"] {
            assert!(!may_go(url), "{url}");
        }
    }
}
