//! One VM's egress: its rules, its link to the host, and what its relay is told.
//!
//! The caller keeps the policy. It is asked for under the firewall's lock, so the last one stored is the
//! last one loaded. If it cannot be loaded, the link is removed. Every call blocks.

use std::{io, sync::Arc};

use parking_lot::Mutex;

use crate::{
    EgressError, Entries, HostNetwork, Network, Policy, cut, link,
    netlink::{Socket, discard},
    policy::Lookups,
    rules,
};

/// Returns once the VM's relay goes by a policy. If it has none, one is started only if it `is_needed`. Once
/// started it stays, as it may carry connections that later policies still allow.
pub type TellRelay = Box<dyn Fn(&Policy, bool) -> io::Result<()> + Send + Sync>;

/// One VM's egress.
pub struct Firewall {
    network: Network,
    host: Option<Arc<HostNetwork>>,
    tell_relay: TellRelay,
    /// Whether the VM is gone.
    is_over: Mutex<bool>,
}

/// A firewall whose policy is loaded, and that lets nothing through yet.
pub struct Gate(Socket);

impl Gate {
    /// To be called once the guest has its identity. This is all of egress that a launch waits for.
    pub fn open(self) -> Result<(), EgressError> {
        let Self(mut socket) = self;
        let opened = rules::open_gate().commit(&mut socket);
        discard(socket);
        opened.map_err(EgressError::Rules)
    }
}

/// A namespace's rules and link, behind a closed gate.
pub struct Uplink {
    socket: Socket,
    routing: rules::Routing,
}

impl Uplink {
    /// For a sandbox that is not known yet, and will most likely have no policy of its own.
    pub fn usual(host: &HostNetwork, network: &Network) -> Result<Self, EgressError> {
        Self::new(host, network, host.routing(&host.narrow(Policy::parse(Entries::default())?)))
    }

    /// A new namespace has no link until its rules are in place.
    fn new(host: &HostNetwork, network: &Network, routing: rules::Routing) -> Result<Self, EgressError> {
        let mut socket = network.inside(Socket::netfilter).map_err(EgressError::Rules)?;
        rules::sandbox(&routing, true).commit(&mut socket).map_err(EgressError::Rules)?;
        host.connect(network)?;
        Ok(Self { socket, routing })
    }
}

impl Firewall {
    /// Changes nothing yet. Without `host`, nothing ever passes.
    pub fn new(network: Network, host: Option<Arc<HostNetwork>>, tell_relay: TellRelay) -> Arc<Self> {
        Arc::new(Self { network, host, tell_relay, is_over: Mutex::default() })
    }

    /// Loads a first policy, with the gate closed. There is no gate if nothing can pass.
    pub fn prepare(&self, policy: Policy, uplink: Option<Uplink>) -> Result<Option<Gate>, EgressError> {
        let Some(host) = &self.host else { return Ok(None) };
        let policy = host.narrow(policy);
        let (is_over, routing) = (self.is_over.lock(), host.routing(&policy));
        if *is_over {
            return Ok(None);
        }
        if needs_relay(&policy, &routing) {
            (self.tell_relay)(&policy, true).map_err(EgressError::Relay)?;
        }
        let socket = match uplink {
            Some(uplink) if uplink.routing == routing => uplink.socket,
            Some(Uplink { mut socket, .. }) => {
                rules::sandbox(&routing, true).commit(&mut socket).map_err(EgressError::Rules)?;
                socket
            }
            None => Uplink::new(host, &self.network, routing)?.socket,
        };
        Ok(Some(Gate(socket)))
    }

    /// Puts the policy that `wanted` gives in force. After [`EgressError::Stopped`] from it, nothing is touched.
    pub fn enforce(
        &self,
        wanted: impl FnOnce() -> Result<Option<Policy>, EgressError>,
    ) -> Result<(), EgressError> {
        let is_over = self.is_over.lock();
        let wanted = match wanted() {
            Err(stopped @ EgressError::Stopped) => return Err(stopped),
            wanted => wanted,
        };
        let Some(host) = &self.host else {
            return self.cut_off();
        };
        let replace = || {
            let Some(policy) = wanted?.map(|it| host.narrow(it)) else { return Ok(()) };
            let mut socket = self.network.inside(Socket::netfilter).map_err(EgressError::Rules)?;
            let routing = host.routing(&policy);
            if !*is_over {
                (self.tell_relay)(&policy, needs_relay(&policy, &routing)).map_err(EgressError::Relay)?;
                rules::sandbox(&routing, false).commit(&mut socket).map_err(EgressError::Rules)?;
                if !link::is_connected(&self.network).map_err(EgressError::Link)? {
                    // A crash may have left half of a link.
                    link::disconnect(&self.network).map_err(EgressError::Link)?;
                    host.connect(&self.network)?;
                }
            }
            if let Err(error) = cut::denied(&self.network, &mut socket, &routing) {
                tracing::warn!("{}", EgressError::Cut(error));
            }
            discard(socket);
            Ok(())
        };
        let replaced = replace();
        if replaced.is_err() {
            self.cut_off()?;
        }
        replaced
    }

    /// A relay asks resolvers from the host's namespace, which needs no link.
    fn cut_off(&self) -> Result<(), EgressError> {
        link::disconnect(&self.network).map_err(EgressError::Link)?;
        (self.tell_relay)(&Policy::default(), false).map_err(EgressError::Relay)
    }

    /// Whether the namespace is known to have no link to the host.
    pub fn is_cut_off(&self) -> bool {
        link::is_connected(&self.network).is_ok_and(|is| !is)
    }

    /// Ends the link of a VM that is gone. A namespace takes its link with it, but
    /// the last connections to a dead guest can keep a namespace for minutes.
    pub fn close(&self) -> io::Result<()> {
        let mut is_over = self.is_over.lock();
        *is_over = true;
        link::disconnect(&self.network)
    }
}

fn needs_relay(policy: &Policy, routing: &rules::Routing) -> bool {
    policy.has_domains() || (policy.lookups == Lookups::Any && routing.resolver.is_none())
}
