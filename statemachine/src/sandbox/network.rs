//! Who a guest may reach, and who may reach it. The API checks the entries; the executor enforces them.

use crate::{Decided, Decision, SandboxEvent, SandboxId, Spec, State};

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

/// All of a sandbox's network options. A snapshot keeps its source's, for the sandboxes that start from it.
#[derive(serde::Serialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct NetworkPolicy {
    pub offline: bool,
    pub egress: Egress,
    pub ingress: Ingress,
}

impl Spec {
    pub fn network(&self) -> NetworkPolicy {
        NetworkPolicy { offline: self.offline, egress: self.egress.clone(), ingress: self.ingress.clone() }
    }
}

impl From<NetworkPolicy> for Spec {
    fn from(NetworkPolicy { offline, egress, ingress }: NetworkPolicy) -> Self {
        Self { offline, egress, ingress, ..Self::default() }
    }
}

pub(crate) fn decide(state: &State, sandbox: SandboxId, egress: Egress, offline: bool) -> Decided {
    state.staying(sandbox)?;
    Ok(Decision::done([SandboxEvent::EgressSet { sandbox, egress: Box::new(egress), offline }]))
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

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

    #[test]
    fn snapshot_and_its_tags_keep_the_policy_of_its_instant() {
        let mut world = World::new();
        (world.spec.offline, world.spec.ingress.private) = (true, true);
        let (sandbox, then) = (world.create(), world.spec.network());
        let (snapshot, seed) = (world.snapshot(sandbox, None), world.id());
        world.finish(SandboxCommand::SetEgress { sandbox, egress: Egress::default(), offline: false });
        world.finish(SnapshotCommand::Tag { snapshot, seed, names: vec![name("tagged")] });
        world.restart();
        assert_eq!(world.state.snapshot(snapshot).unwrap().network, then);
        assert_eq!(world.state.snapshot_named(&name("tagged")).unwrap().network, then);
    }

    #[test]
    fn replay_agrees_with_a_checkpoint_from_before_snapshots_had_a_policy() {
        let mut world = World::new();
        world.spec.offline = true;
        let sandbox = world.create();
        world.snapshot(sandbox, None);
        let mut older = State::clone(&world.state);
        older.stored.snapshots.values_mut().for_each(|it| it.network = NetworkPolicy::default());
        assert!(world.state.agrees_with(&older) && !older.agrees_with(&world.state));
    }
}
