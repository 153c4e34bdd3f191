//! A sandbox's egress and ingress, as clients state them.

use aenv_network::check_allowed;
use aenv_protocol::{
    agent::{CONTROL_PORT, ENVD_PORT},
    api::{Destinations, LONGEST_MASK, MOST_HTTPS_PORTS, Network, NewEgress, Resolvers},
};
use aenv_statemachine::{Egress, Ingress, SandboxCommand, Spec};
use http::{HeaderValue, uri::Authority};

use super::*;
use crate::executor::policy;

pub(super) async fn set_egress(
    caller: Caller,
    executor: Part<Executor>,
    settings: Part<Settings>,
    Id(sandbox): Id,
    Body(body): Body<NewEgress>,
) -> Result<Empty> {
    let NewEgress { allow_out, deny_out, dns_servers, allow_internet_access } = body;
    let offline = allow_internet_access == Some(false);
    let (egress, _) =
        read(Network { allow_out, deny_out, dns_servers, ..Network::default() }, offline, &settings)?;
    // A client that hangs up must not leave a policy journalled and not in force.
    let replacing = tokio::spawn(async move {
        caller.submit(SandboxCommand::SetEgress { sandbox, egress, offline }).await?;
        let enforced = executor.enforce_egress(sandbox).await;
        enforced
            .map_err(|error| ApiError::internal(format!("the policy is saved, but is not in force: {error}")))
    });
    replacing.await.map_err(ApiError::internal)?.map(|()| Empty)
}

pub(super) fn read(network: Network, offline: bool, settings: &Settings) -> Result<(Egress, Ingress)> {
    let egress = Egress {
        allow: network.allow_out.unwrap_or_default().0,
        deny: network.deny_out.unwrap_or_default().0,
        dns_servers: network.dns_servers.map(|it| it.0),
    };
    policy(&egress, offline).map_err(ApiError::invalid)?;
    check_allowed(&egress.allow, &settings.network).map_err(ApiError::invalid)?;

    let ingress = Ingress {
        private: network.allow_public_traffic == Some(false),
        hide_loopback: network.expose_localhost_ports == Some(false),
        mask_host: network.mask_request_host.filter(|mask| !mask.is_empty()),
        https_ports: network.https_ports.unwrap_or_default(),
    };
    let is_bad = |mask: &str| mask.len() > LONGEST_MASK || masked(mask, u16::MAX).is_none();
    if ingress.mask_host.as_deref().is_some_and(is_bad) {
        return Err(ApiError::invalid(format!(
            "maskRequestHost must be a host of up to {LONGEST_MASK} characters, such as localhost:${{PORT}}"
        )));
    }

    if ingress.https_ports.len() > MOST_HTTPS_PORTS {
        return Err(ApiError::invalid(format!("httpsPorts has more than {MOST_HTTPS_PORTS} ports")));
    }
    match ingress.https_ports.iter().find(|port| [0, CONTROL_PORT, ENVD_PORT].contains(port)) {
        Some(port) => Err(ApiError::invalid(format!("httpsPorts cannot have the port {port}"))),
        None => Ok((egress, ingress)),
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

pub(super) fn render(Spec { ingress, egress, .. }: &Spec) -> Network {
    Network {
        allow_out: Some(Destinations(egress.allow.clone())),
        deny_out: Some(Destinations(egress.deny.clone())),
        dns_servers: egress.dns_servers.clone().map(Resolvers),
        allow_public_traffic: Some(!ingress.private),
        expose_localhost_ports: Some(!ingress.hide_loopback),
        mask_request_host: ingress.mask_host.clone(),
        https_ports: Some(ingress.https_ports.clone()),
    }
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
