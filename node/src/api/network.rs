//! A sandbox's egress and ingress, as clients state them.

use aenv_network::check_allowed;
use aenv_protocol::{
    agent::{CONTROL_PORT, ENVD_PORT},
    api::{Destinations, LONGEST_MASK, MOST_HTTPS_PORTS, Network, NewEgress, Resolvers},
};
use aenv_proxy::masked;
use aenv_statemachine::{Egress, Ingress, NetworkPolicy, SandboxCommand};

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
    let network = Network { allow_out, deny_out, dns_servers, ..Network::default() };
    let NetworkPolicy { egress, offline, .. } =
        read(network, allow_internet_access, NetworkPolicy::default(), &settings)?;
    // A client that hangs up must not leave a policy journalled and not in force.
    let replacing = tokio::spawn(async move {
        caller.submit(SandboxCommand::SetEgress { sandbox, egress, offline }).await?;
        let enforced = executor.enforce_egress(sandbox).await;
        enforced
            .map_err(|error| ApiError::internal(format!("the policy is saved, but is not in force: {error}")))
    });
    replacing.await.map_err(ApiError::internal)?.map(|()| Empty)
}

/// What a client gave, over what is `inherited`. Egress is replaced whole, since its parts have a meaning
/// only together, and ingress option by option.
pub(super) fn read(
    network: Network,
    internet: Option<bool>,
    inherited: NetworkPolicy,
    settings: &Settings,
) -> Result<NetworkPolicy> {
    let NetworkPolicy { mut offline, mut egress, ingress } = inherited;
    let is_given = internet.is_some() || network.allow_out.is_some() || network.deny_out.is_some();
    if is_given {
        let (allow, deny) = (network.allow_out.unwrap_or_default().0, network.deny_out.unwrap_or_default().0);
        (offline, egress) = (internet == Some(false), Egress { allow, deny, dns_servers: None });
    }
    egress.dns_servers = network.dns_servers.map(|it| it.0).or(egress.dns_servers);
    policy(&egress, offline).map_err(ApiError::invalid)?;
    // An inherited entry may be from a node that denies less. Here it opens nothing.
    if is_given {
        check_allowed(&egress.allow, &settings.network).map_err(ApiError::invalid)?;
    }

    let ingress = Ingress {
        private: network.allow_public_traffic.map_or(ingress.private, |allowed| !allowed),
        hide_loopback: network.expose_localhost_ports.map_or(ingress.hide_loopback, |exposed| !exposed),
        mask_host: network.mask_request_host.or(ingress.mask_host).filter(|mask| !mask.is_empty()),
        https_ports: network.https_ports.unwrap_or(ingress.https_ports),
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
        None => Ok(NetworkPolicy { offline, egress, ingress }),
    }
}

pub(super) fn render(NetworkPolicy { ingress, egress, .. }: NetworkPolicy) -> Network {
    Network {
        allow_out: Some(Destinations(egress.allow)),
        deny_out: Some(Destinations(egress.deny)),
        dns_servers: egress.dns_servers.map(Resolvers),
        allow_public_traffic: Some(!ingress.private),
        expose_localhost_ports: Some(!ingress.hide_loopback),
        mask_request_host: ingress.mask_host,
        https_ports: Some(ingress.https_ports),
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
