//! Who a guest may reach, and who may reach it. The API checks the entries; the executor enforces them.

use crate::{Decided, Decision, SandboxEvent, SandboxId, State};

/// A guest's way out. By default it is open, within what the node allows.
#[derive(serde::Serialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct Egress {
    /// Addresses, CIDRs and domains that pass whatever is denied.
    pub allow: Vec<String>,
    /// Addresses and CIDRs that do not pass.
    pub deny: Vec<String>,
    /// The resolvers that pass when a domain is allowed, if the client named any.
    pub dns_servers: Option<Vec<String>>,
}

/// The proxy's way in.
#[derive(serde::Serialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct Ingress {
    /// Whether its ports demand the traffic token.
    pub private: bool,
    /// What replaces `Host`, with `${PORT}` for the port.
    pub mask_host: Option<String>,
    /// The ports that speak TLS.
    pub https_ports: Vec<u16>,
    /// Whether servers bound to the guest's loopback stay out of reach.
    pub hide_loopback: bool,
}

pub(crate) fn decide(state: &State, sandbox: SandboxId, egress: Egress, offline: bool) -> Decided {
    state.staying(sandbox)?;
    Ok(Decision::done([SandboxEvent::EgressSet { sandbox, egress: Box::new(egress), offline }]))
}

#[cfg(test)]
mod tests {
    use crate::{testing::World, *};

    #[test]
    fn policy_is_replaced_while_running_and_goes_to_forks() {
        let mut world = World::new();
        let (parent, paused) = (world.create(), world.create_paused());
        let egress = Egress { deny: vec!["192.0.2.0/24".into()], ..Egress::default() };
        let set = |sandbox| SandboxCommand::SetEgress { sandbox, egress: egress.clone(), offline: true };
        assert_eq!(world.submit(set(paused)).unwrap_err(), Refusal::Paused(paused));
        world.finish(set(parent));
        let (children, fork) = world.fork_command(parent, false);
        world.finish(fork);
        let spec = &world.sandbox(children[0]).spec;
        assert_eq!((&spec.egress, spec.offline), (&egress, true));
    }
}
