//! A guest's way out.
//!
//! ```text
//!            the sandbox's namespace            |     the host's
//! guest -- tap0 -- its policy, NAT ----- out0 --+-- aenvXXXXXXXX -- guard, NAT -- the internet
//!                    \-- the node's relay --/   |
//! ```
//!
//! The kernel holds all of it but the relay, so it outlives the node and ends with the namespace.
//! The journal holds the policy. Whoever enforces it reads it there, under the VM's lock, so the
//! last one journalled is the last one loaded. If it cannot be loaded, the link is removed.

mod cut;
mod denied;
mod dns;
mod greeting;
mod host;
mod link;
mod netlink;
mod nftables;
mod policy;
mod ranges;
mod relay;
mod rules;

use std::{io, sync::Arc};

use aenv_statemachine::{Egress, SandboxId};
pub(crate) use denied::check_allowed;
pub(super) use host::Gateway;
use netlink::Socket;
use parking_lot::Mutex;
use policy::Lookups;
pub(crate) use policy::Policy;
pub(crate) use ranges::Cidr;
use relay::Relay;
use tokio::sync::{Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;

use super::{Executor, Vm, blocking, failpoint, network::Network};
use crate::engine::Handle;

#[derive(Debug, thiserror::Error)]
pub(crate) enum EgressError {
    #[error("cannot read the network policy: {0}")]
    Policy(#[from] policy::PolicyError),
    #[error("cannot load nftables rules: {0}")]
    Rules(io::Error),
    #[error("cannot turn on forwarding: {0}")]
    Forwarding(io::Error),
    #[error("cannot link a namespace to the host: {0}")]
    Link(io::Error),
    #[error("cannot listen for the guest's DNS and web traffic: {0}")]
    Relay(io::Error),
    #[error("cannot reset the connections that a policy denies: {0}")]
    Cut(io::Error),
    #[error("the node is stopping, and the next one will enforce the policy")]
    Stopped,
}

/// One VM's way out.
pub(super) struct Outlet {
    sandbox: SandboxId,
    network: Network,
    gateway: Option<Arc<Gateway>>,
    engine: Handle,
    held: Mutex<Held>,
}

/// The node's part of an outlet.
#[derive(Default)]
struct Held {
    policy: watch::Sender<Arc<Policy>>,
    relay: Option<AbortOnDropHandle<()>>,
    is_over: bool,
}

/// An outlet whose policy is loaded, and that lets nothing through yet.
pub(super) struct Gate(Option<(Socket, Arc<Policy>, Arc<Outlet>)>);

impl Gate {
    /// To be called once the guest has its identity. This is all of egress that a launch waits for.
    pub(super) async fn open(self) -> Result<(), EgressError> {
        let Some((mut socket, policy, outlet)) = self.0 else { return Ok(()) };
        blocking(move || {
            outlet.held.lock().policy.send_replace(policy);
            let opened = rules::open_gate().commit(&mut socket);
            discard(socket);
            opened.map_err(EgressError::Rules)
        })
        .await
    }
}

/// A namespace's rules and link, behind a closed gate.
pub(super) struct Wiring {
    socket: Socket,
    routing: rules::Routing,
}

impl Wiring {
    /// For a sandbox that is not known yet, and will most likely have no policy of its own. Blocks.
    pub(super) fn usual(gateway: &Gateway, network: &Network) -> Result<Self, EgressError> {
        Self::new(
            gateway,
            network,
            gateway.routing(&gateway.narrow(Policy::parse(&Egress::default(), false)?)),
        )
    }

    /// A new namespace has no link until its rules are in place.
    fn new(gateway: &Gateway, network: &Network, routing: rules::Routing) -> Result<Self, EgressError> {
        let mut socket = network.inside(Socket::netfilter).map_err(EgressError::Rules)?;
        rules::sandbox(&routing, true).commit(&mut socket).map_err(EgressError::Rules)?;
        gateway.connect(network)?;
        Ok(Self { socket, routing })
    }
}

impl Outlet {
    /// Loads the sandbox's policy, with the gate closed.
    pub(super) async fn prepare(self: Arc<Self>, wiring: Option<Wiring>) -> Result<Gate, EgressError> {
        blocking(move || {
            let (Some(gateway), Some(policy)) = (&self.gateway, self.journalled()?) else {
                return Ok(Gate(None));
            };
            let (mut held, routing) = (self.held.lock(), gateway.routing(&policy));
            if held.is_over {
                return Ok(Gate(None));
            }
            self.relay_if_needed(&mut held, gateway, &policy, &routing)?;
            let socket = match wiring {
                Some(wiring) if wiring.routing == routing => wiring.socket,
                Some(Wiring { mut socket, .. }) => {
                    rules::sandbox(&routing, true).commit(&mut socket).map_err(EgressError::Rules)?;
                    socket
                }
                None => Wiring::new(gateway, &self.network, routing)?.socket,
            };
            Ok(Gate(Some((socket, policy, self.clone()))))
        })
        .await
    }

    /// Makes the journal's policy the one in force. Blocks.
    fn enforce(&self) -> Result<(), EgressError> {
        let mut held = self.held.lock();
        if self.engine.has_ended() {
            return Err(EgressError::Stopped);
        }
        let Some(gateway) = &self.gateway else {
            return link::disconnect(&self.network).map_err(EgressError::Link);
        };
        let mut replace = || {
            let Some(policy) = self.journalled()? else { return Ok(None) };
            let mut socket = self.network.inside(Socket::netfilter).map_err(EgressError::Rules)?;
            held.policy.send_replace(policy.clone());
            let routing = self.load(&mut held, gateway, &policy, &mut socket)?;
            Ok(Some((socket, routing)))
        };
        match replace() {
            Ok(Some((mut socket, routing))) => {
                if let Err(error) = cut::denied(&self.network, &mut socket, &routing) {
                    tracing::warn!(sandbox = %self.sandbox, "{}", EgressError::Cut(error));
                }
                discard(socket);
                Ok(())
            }
            Ok(None) => Ok(()),
            Err(error) => {
                held.relay = None;
                link::disconnect(&self.network).map_err(EgressError::Link)?;
                Err(error)
            }
        }
    }

    fn journalled(&self) -> Result<Option<Arc<Policy>>, EgressError> {
        let state = self.engine.state();
        let Some(sandbox) = state.sandbox(self.sandbox) else { return Ok(None) };
        let policy = Policy::parse(&sandbox.spec.egress, sandbox.spec.offline)?;
        Ok(self.gateway.as_ref().map(|gateway| Arc::new(gateway.narrow(policy))))
    }

    fn load(
        &self,
        held: &mut Held,
        gateway: &Arc<Gateway>,
        policy: &Policy,
        socket: &mut Socket,
    ) -> Result<rules::Routing, EgressError> {
        let routing = gateway.routing(policy);
        if held.is_over {
            return Ok(routing);
        }
        self.relay_if_needed(held, gateway, policy, &routing)?;
        rules::sandbox(&routing, false).commit(socket).map_err(EgressError::Rules)?;
        if !link::is_connected(&self.network).map_err(EgressError::Link)? {
            // A crash may have left half of a link.
            link::disconnect(&self.network).map_err(EgressError::Link)?;
            gateway.connect(&self.network)?;
        }
        Ok(routing)
    }

    /// Once started it stays, as it may carry connections that later policies still allow.
    fn relay_if_needed(
        &self,
        held: &mut Held,
        gateway: &Arc<Gateway>,
        policy: &Policy,
        routing: &rules::Routing,
    ) -> Result<(), EgressError> {
        let is_needed =
            policy.has_domains() || (policy.lookups == Lookups::Any && routing.resolver.is_none());
        if is_needed && held.relay.is_none() {
            let (gateway, network, policy) = (gateway.clone(), self.network.clone(), held.policy.subscribe());
            held.relay = Some(Relay { gateway, network, policy }.start().map_err(EgressError::Relay)?);
        }
        Ok(())
    }

    /// Ends the relay and the link of a VM that is gone. A namespace takes its link with it, but
    /// the node's last connections to a dead guest can keep a namespace for minutes.
    pub(super) async fn close(self: Arc<Self>) {
        /// Each removal takes the kernel's lock on all links, for which launches must not queue long.
        static REMOVING: Semaphore = Semaphore::const_new(4);
        let _turn = REMOVING.acquire().await;
        blocking(move || {
            let mut held = self.held.lock();
            (held.relay, held.is_over) = (None, true);
            if let Err(error) = link::disconnect(&self.network) {
                tracing::warn!(sandbox = %self.sandbox, %error, "a link stays until its namespace ends");
            }
        })
        .await;
    }
}

impl Executor {
    pub(super) fn outlet(&self, sandbox: SandboxId, network: &Network) -> Arc<Outlet> {
        let (network, gateway, engine) = (network.clone(), self.gateway.clone(), self.engine.clone());
        Arc::new(Outlet { sandbox, network, gateway, engine, held: Mutex::default() })
    }

    /// Returns once the sandbox's journalled policy is in force, or after an error, once nothing passes.
    pub(crate) async fn enforce_egress(&self, sandbox: SandboxId) -> Result<(), EgressError> {
        failpoint::reached("egress-journalled");
        let vm = self.engine.state().sandbox(sandbox).and_then(|sandbox| sandbox.vm);
        // Without one it has since been paused or rewound, and its next launch reads the policy.
        let Some(vm) = vm.and_then(|vm| self.vm(vm)) else { return Ok(()) };
        enforce(vm).await
    }
}

pub(super) async fn enforce(vm: Arc<Vm>) -> Result<(), EgressError> {
    blocking(move || {
        let result = vm.outlet.enforce();
        let is_cut_off = || link::is_connected(&vm.network).is_ok_and(|is| !is);
        if !matches!(result, Ok(()) | Err(EgressError::Stopped)) && !is_cut_off() {
            tracing::error!(vm = %vm.id, "ending a VM that can be neither given its policy nor cut off");
            vm.process.kill();
        }
        result
    })
    .await
}

/// Drops a netfilter socket where nobody waits for that.
fn discard(socket: impl Send + 'static) {
    tokio::task::spawn_blocking(move || drop(socket));
}
