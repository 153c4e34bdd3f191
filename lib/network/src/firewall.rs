//! One VM's egress: its rules, its link to the host, and its relay.
//!
//! The caller keeps the policy. It is asked for under the firewall's lock, so the last one stored is the
//! last one loaded. If it cannot be loaded, the link is removed. Every call blocks.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    EgressError, Entries, HostNetwork, Network, Policy, cut, link,
    netlink::{Socket, discard},
    policy::Lookups,
    relay::Relay,
    rules,
};

/// One VM's egress.
pub struct Firewall {
    network: Network,
    host: Option<Arc<HostNetwork>>,
    held: Mutex<Held>,
}

/// The part that ends with this process.
#[derive(Default)]
struct Held {
    policy: watch::Sender<Arc<Policy>>,
    relay: Option<AbortOnDropHandle<()>>,
    is_over: bool,
}

/// A firewall whose policy is loaded, and that lets nothing through yet.
pub struct Gate(Socket, Arc<Policy>, Arc<Firewall>);

impl Gate {
    /// To be called once the guest has its identity. This is all of egress that a launch waits for.
    pub fn open(self) -> Result<(), EgressError> {
        let Self(mut socket, policy, firewall) = self;
        firewall.held.lock().policy.send_replace(policy);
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
    pub fn new(network: Network, host: Option<Arc<HostNetwork>>) -> Arc<Self> {
        Arc::new(Self { network, host, held: Mutex::default() })
    }

    /// Loads a first policy, with the gate closed. There is no gate if nothing can pass.
    pub fn prepare(
        self: Arc<Self>,
        policy: Policy,
        uplink: Option<Uplink>,
    ) -> Result<Option<Gate>, EgressError> {
        let Some(host) = &self.host else { return Ok(None) };
        let policy = Arc::new(host.narrow(policy));
        let (mut held, routing) = (self.held.lock(), host.routing(&policy));
        if held.is_over {
            return Ok(None);
        }
        self.relay_if_needed(&mut held, host, &policy, &routing)?;
        let socket = match uplink {
            Some(uplink) if uplink.routing == routing => uplink.socket,
            Some(Uplink { mut socket, .. }) => {
                rules::sandbox(&routing, true).commit(&mut socket).map_err(EgressError::Rules)?;
                socket
            }
            None => Uplink::new(host, &self.network, routing)?.socket,
        };
        Ok(Some(Gate(socket, policy, self.clone())))
    }

    /// Puts the policy that `wanted` gives in force. After [`EgressError::Stopped`] from it, nothing is touched.
    pub fn enforce(
        &self,
        wanted: impl FnOnce() -> Result<Option<Policy>, EgressError>,
    ) -> Result<(), EgressError> {
        let mut held = self.held.lock();
        let wanted = match wanted() {
            Err(stopped @ EgressError::Stopped) => return Err(stopped),
            wanted => wanted,
        };
        let Some(host) = &self.host else {
            return link::disconnect(&self.network).map_err(EgressError::Link);
        };
        let replace = || {
            let Some(policy) = wanted?.map(|it| Arc::new(host.narrow(it))) else { return Ok(()) };
            let mut socket = self.network.inside(Socket::netfilter).map_err(EgressError::Rules)?;
            held.policy.send_replace(policy.clone());
            let routing = host.routing(&policy);
            if !held.is_over {
                self.relay_if_needed(&mut held, host, &policy, &routing)?;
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
            held.relay = None;
            link::disconnect(&self.network).map_err(EgressError::Link)?;
        }
        replaced
    }

    /// Whether the namespace is known to have no link to the host.
    pub fn is_cut_off(&self) -> bool {
        link::is_connected(&self.network).is_ok_and(|is| !is)
    }

    /// Once started it stays, as it may carry connections that later policies still allow.
    fn relay_if_needed(
        &self,
        held: &mut Held,
        host: &Arc<HostNetwork>,
        policy: &Policy,
        routing: &rules::Routing,
    ) -> Result<(), EgressError> {
        let is_needed =
            policy.has_domains() || (policy.lookups == Lookups::Any && routing.resolver.is_none());
        if is_needed && held.relay.is_none() {
            let (host, network, policy) = (host.clone(), self.network.clone(), held.policy.subscribe());
            held.relay = Some(Relay { host, network, policy }.start().map_err(EgressError::Relay)?);
        }
        Ok(())
    }

    /// Ends the relay and the link of a VM that is gone. A namespace takes its link with it, but
    /// the node's last connections to a dead guest can keep a namespace for minutes.
    pub fn close(&self) -> std::io::Result<()> {
        let mut held = self.held.lock();
        (held.relay, held.is_over) = (None, true);
        link::disconnect(&self.network)
    }
}
