//! Which sandbox and port a request is for.

use http::HeaderMap;

use crate::Refusal;

pub(crate) const SANDBOX_HEADERS: [&str; 2] = ["e2b-sandbox-id", "x-agentenv-sandbox-id"];
pub(crate) const PORT_HEADERS: [&str; 2] = ["e2b-sandbox-port", "x-agentenv-target-port"];
const LONGEST_ID: usize = 64;

/// Where a request is to go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The sandbox, as the client wrote it.
    pub sandbox: String,
    /// The guest's port.
    pub port: u16,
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
    fn missing_or_impossible_port_is_refused() {
        assert!(routed(&[("e2b-sandbox-id", "abc")]).is_err());
        for port in ["0", "65536", "-1", "http", ""] {
            assert!(routed(&[("e2b-sandbox-id", "abc"), ("e2b-sandbox-port", port)]).is_err(), "{port}");
        }
    }
}
