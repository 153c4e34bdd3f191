//! A sandbox's way in, as clients state it.

use aenv_protocol::{
    agent::{CONTROL_PORT, ENVD_PORT},
    rest::Other,
};
use aenv_statemachine::{Ingress, Spec};
use http::{HeaderValue, uri::Authority};
use serde_json::{Value, json};

use super::{ApiError, input};

const MOST_HTTPS_PORTS: usize = 128;
/// A DNS name and a port.
const LONGEST_MASK: usize = 260;

/// Takes the ingress fields out of a `network` object, and leaves the others.
pub(super) fn take(network: &mut Other) -> Result<Ingress, ApiError> {
    let mut ingress = Ingress::default();
    ingress.private = input::take(network, "allowPublicTraffic")? == Some(false);
    ingress.hide_loopback = input::take(network, "exposeLocalhostPorts")? == Some(false);

    ingress.mask_host = input::take(network, "maskRequestHost")?.filter(|mask: &String| !mask.is_empty());
    if ingress
        .mask_host
        .as_ref()
        .is_some_and(|mask| mask.len() > LONGEST_MASK || masked(mask, u16::MAX).is_none())
    {
        return Err(ApiError::invalid(format!(
            "maskRequestHost must be a host of up to {LONGEST_MASK} characters, such as localhost:${{PORT}}"
        )));
    }

    ingress.https_ports = input::take(network, "httpsPorts")?.unwrap_or_default();
    if ingress.https_ports.len() > MOST_HTTPS_PORTS {
        return Err(ApiError::invalid(format!("httpsPorts has more than {MOST_HTTPS_PORTS} ports")));
    }
    match ingress.https_ports.iter().find(|port| [0, CONTROL_PORT, ENVD_PORT].contains(port)) {
        Some(port) => Err(ApiError::invalid(format!("httpsPorts cannot have the port {port}"))),
        None => Ok(ingress),
    }
}

/// The `Host` that a mask gives a request for `port`, if that is a host.
pub(super) fn masked(mask: &str, port: u16) -> Option<HeaderValue> {
    let host = mask.replace("${PORT}", &port.to_string());
    let authority: Authority = host.parse().ok()?;
    let is_host_and_port = match authority.port() {
        Some(port) => host == format!("{}:{}", authority.host(), port.as_str()),
        None => host == authority.host(),
    };
    host.parse().ok().filter(|_| is_host_and_port && !authority.host().is_empty())
}

/// A sandbox's `network` object, both ways.
pub(super) fn network(Spec { ingress, egress, .. }: &Spec) -> Value {
    let mut network = json!({
        "allowOut": egress.allow,
        "denyOut": egress.deny,
        "allowPublicTraffic": !ingress.private,
        "exposeLocalhostPorts": !ingress.hide_loopback,
        "httpsPorts": ingress.https_ports,
    });
    if let Some(servers) = &egress.dns_servers {
        network["dnsServers"] = json!(servers);
    }
    if let Some(mask) = &ingress.mask_host {
        network["maskRequestHost"] = json!(mask);
    }
    network
}

#[cfg(test)]
mod tests {
    use super::masked;

    #[test]
    fn mask_is_a_host_and_nothing_more() {
        assert_eq!(masked("p${PORT}.example:${PORT}", 80).unwrap(), "p80.example:80");
        assert_eq!(masked("[::1]", 80).unwrap(), "[::1]");
        for mask in ["a\r\nb: c", "a b", "a/b", "user@a", "a:b", ":80", "a:${HOST}", "http://a"] {
            assert_eq!(masked(mask, 80), None, "{mask}");
        }
    }
}
