//! Which sandbox and port a request is for.

use http::{HeaderMap, Method, Request, header};

use crate::{Domains, Preflight, Refusal, Signature};

pub(crate) const SANDBOX_HEADERS: [&str; 2] = ["e2b-sandbox-id", "x-agentenv-sandbox-id"];
pub(crate) const PORT_HEADERS: [&str; 2] = ["e2b-sandbox-port", "x-agentenv-target-port"];
const LONGEST_ID: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The sandbox, as the client wrote it.
    pub sandbox: String,
    pub port: u16,
}

#[derive(Debug)]
pub enum Route {
    Sandbox(Target),
    /// It goes to the agent of whichever sandbox's token made this signature.
    Signed(Box<Signature>),
    /// It asks about a request for a sandbox, and does not say which.
    Preflight(Preflight),
}

impl Domains {
    /// Routes by host, then by headers, then by signature. What has none of them is not for the proxy.
    ///
    /// Unless its host routes it, the request loses a leading `/proxy`.
    pub fn route<B>(&self, request: &mut Request<B>) -> Result<Option<Route>, Refusal> {
        if request.method() == Method::CONNECT {
            return Err(Refusal::BadRoute("CONNECT is not supported: send the request itself"));
        }
        let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
        if let Some(target) = self.target(host.unwrap_or_default())? {
            return Ok(Some(Route::Sandbox(target)));
        }
        let is_prefixed = strip_prefix(request)?;
        if let Some(target) = route(request.headers())? {
            return Ok(Some(Route::Sandbox(target)));
        }
        let is_files = request.uri().path() == "/files";
        if let Some(preflight) = Preflight::of(request)
            && (is_files || SANDBOX_HEADERS.iter().any(|name| preflight.announces(name)))
        {
            return Ok(Some(Route::Preflight(preflight)));
        }
        match Signature::of(request) {
            Some(signature) => Ok(Some(Route::Signed(Box::new(signature)))),
            None if is_files => Err(Refusal::BadSignature),
            None if is_prefixed => Err(Refusal::BadRoute("/proxy needs E2b-Sandbox-Id and E2b-Sandbox-Port")),
            None => Ok(None),
        }
    }
}

fn strip_prefix<B>(request: &mut Request<B>) -> Result<bool, Refusal> {
    let rest = request.uri().path_and_query().and_then(|path| path.as_str().strip_prefix("/proxy"));
    let Some(rest) = rest.filter(|rest| rest.is_empty() || rest.starts_with(['/', '?'])) else {
        return Ok(false);
    };
    let uri = format!("/{}", rest.strip_prefix('/').unwrap_or(rest)).parse();
    *request.uri_mut() = uri.map_err(|_| Refusal::BadRoute("the request's path is malformed"))?;
    Ok(true)
}

/// Reads the routing headers. A request that names no sandbox is not for the proxy.
pub fn route(headers: &HeaderMap) -> Result<Option<Target>, Refusal> {
    let first = |names: [&str; 2]| names.into_iter().find_map(|name| headers.get(name));
    let Some(sandbox) = first(SANDBOX_HEADERS) else { return Ok(None) };
    let sandbox = sandbox.to_str().ok().filter(|id| (1..=LONGEST_ID).contains(&id.len()));
    let port =
        first(PORT_HEADERS).and_then(|port| port.to_str().ok()?.parse().ok()).filter(|port| *port != 0);
    Ok(Some(Target {
        sandbox: sandbox.ok_or(Refusal::BadRoute("E2b-Sandbox-Id must be a sandbox ID"))?.to_owned(),
        port: port.ok_or(Refusal::BadRoute("E2b-Sandbox-Port must be a port from 1 to 65535"))?,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn routed(headers: &[(&'static str, &str)]) -> Result<Option<Target>, Refusal> {
        route(&headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect())
    }

    #[test]
    fn either_family_of_headers_routes_and_neither_means_the_api() {
        let target = Ok(Some(Target { sandbox: "abc".into(), port: 80 }));
        assert_eq!(routed(&[("E2b-Sandbox-Id", "abc"), ("E2b-Sandbox-Port", "80")]), target);
        assert_eq!(routed(&[("x-agentenv-sandbox-id", "abc"), ("x-agentenv-target-port", "80")]), target);
        assert_eq!(routed(&[("host", "localhost")]), Ok(None));
    }

    #[test]
    fn host_outranks_headers_and_only_headers_cost_the_path_its_prefix() {
        for (host, sent, sandbox, received) in [
            ("node", "/proxy", "b", "/"),
            ("node", "/proxy?q", "b", "/?q"),
            ("node", "/proxy//a%2F?q", "b", "//a%2F?q"),
            ("node", "/proxyx", "b", "/proxyx"),
            ("80-a.localhost", "/proxy/x", "a", "/proxy/x"),
        ] {
            let request = Request::get(sent).header("host", host).header("e2b-sandbox-id", "b");
            let mut request = request.header("e2b-sandbox-port", "80").body(()).unwrap();
            let Ok(Some(Route::Sandbox(target))) = Domains::default().route(&mut request) else { panic!() };
            assert_eq!((&*target.sandbox, &*request.uri().to_string()), (sandbox, received));
        }
    }

    #[test]
    fn missing_or_impossible_port_is_refused() {
        assert!(routed(&[("e2b-sandbox-id", "abc")]).is_err());
        for port in ["0", "65536", "-1", "http", ""] {
            assert!(routed(&[("e2b-sandbox-id", "abc"), ("e2b-sandbox-port", port)]).is_err(), "{port}");
        }
    }
}
