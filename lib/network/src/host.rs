//! The host's part: forwarding, the node's tables, and what the operator denies to every guest.

use std::{io, os::unix::ffi::OsStrExt, path::Path, sync::Arc, time::Duration};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::{
    EgressError, denied,
    dns::Resolvers,
    link::{self, Pool},
    netlink::{Socket, discard},
    policy::{Lookups, Policy},
    ranges::Ranges,
    rules::{self, DNS, HostRules, Routing},
    sysctl::Sysctl,
    tables::Tables,
};
use crate::{NetworkSettings, namespace::Network};

const CHECK_EVERY: Duration = Duration::from_secs(2);

/// A host that is ready to carry guests' traffic.
pub struct HostNetwork {
    settings: NetworkSettings,
    rules: HostRules,
    pool: Pool,
    /// Those that are closed to guests. Each sandbox's rules deny them too, since the host's can be
    /// flushed while no node runs.
    own_addresses: Mutex<Ranges>,
    denied: Ranges,
    resolvers: Resolvers,
    /// Whether the operator denies everything and names no resolver, so that DNS is off too.
    is_closed: bool,
}

impl HostNetwork {
    /// Prepares the host, or says in the log why guests will have no egress. It lets go of it when `ended`.
    pub fn open(
        settings: &NetworkSettings,
        home: &Path,
        ended: impl Future<Output = ()> + Send + 'static,
    ) -> Option<Arc<Self>> {
        let host = Arc::new(Self::new(settings, home));
        match host.prepare() {
            Ok(tables) => {
                let keeping = host.clone().keep(tables);
                tokio::spawn(async move {
                    tokio::select! { () = keeping => {}, () = ended => {} }
                });
                Some(host)
            }
            Err(error) => {
                tracing::warn!(
                    "sandboxes have no way out: {error}. The node needs a writable /proc/sys/net, and a kernel \
                     with veth, nf_tables, connection tracking and NAT (see docs/network.md)"
                );
                None
            }
        }
    }

    fn new(settings: &NetworkSettings, home: &Path) -> Self {
        let (egress, internal) = (&settings.egress, settings.internal.veth_cidr);
        let hash = Sha256::digest(home.as_os_str().as_bytes());
        let group = u32::from_be_bytes([0x40 | (hash[0] & 0x3f), hash[1], hash[2], hash[3]]);
        Self {
            settings: settings.clone(),
            rules: HostRules {
                group,
                pool: Ranges::of([&internal]),
                opened: denied::opened(settings),
                max_connections: egress.max_connections,
            },
            pool: Pool::new(settings.pool()),
            own_addresses: Mutex::default(),
            denied: denied::addresses(settings),
            resolvers: settings.resolvers(),
            is_closed: egress.resolvers.is_empty()
                && Ranges::of(&egress.always_denied_cidrs).others().as_slice().is_empty(),
        }
    }

    fn prepare(&self) -> Result<Tables, EgressError> {
        let tables = Tables::load(self.rules.clone(), self.settings.clone())?;
        self.note_addresses()?;
        self.rehearse()?;
        Ok(tables)
    }

    /// Uses all that a sandbox can, so that a missing module is found now and loaded before a launch.
    fn rehearse(&self) -> Result<(), EgressError> {
        let network = Network::create().map_err(EgressError::Link)?;
        let mut socket = network.inside(Socket::netfilter).map_err(EgressError::Rules)?;
        let (direct, by_name) = (self.rules.pool.clone(), self.rules.pool.clone());
        let routing =
            Routing { direct, by_name, resolver: Some(DNS), max_connections: self.rules.max_connections };
        rules::sandbox(&routing, true).commit(&mut socket).map_err(EgressError::Rules)?;
        super::cut::denied(&network, &mut socket, &routing).map_err(EgressError::Cut)?;
        let connected = self.connect(&network);
        discard((socket, network));
        match connected {
            // Adopted sandboxes may hold every address for now.
            Err(EgressError::Link(error)) if error.kind() == io::ErrorKind::AddrInUse => Ok(()),
            connected => connected,
        }
    }

    fn note_addresses(&self) -> Result<(), EgressError> {
        let own = link::own_addresses().map_err(EgressError::Link)?;
        *self.own_addresses.lock() = own.without(&self.rules.opened);
        Ok(())
    }

    async fn keep(self: Arc<Self>, mut tables: Tables) {
        let mut has_failed = false;
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let this = self.clone();
            let checked =
                tokio::task::spawn_blocking(move || (this.note_addresses().and(tables.keep()), tables));
            let Ok((outcome, returned)) = checked.await else { return };
            if let (Err(error), false) = (&outcome, has_failed) {
                tracing::warn!("the host's network is not as sandboxes need it: {error}");
            }
            (tables, has_failed) = (returned, outcome.is_err());
        }
    }

    /// A sandbox's policy, less the lookups that the operator forbids.
    pub(crate) fn narrow(&self, mut policy: Policy) -> Policy {
        if self.is_closed {
            policy.lookups = Lookups::None;
        }
        policy
    }

    pub(crate) fn routing(&self, policy: &Policy) -> Routing {
        let rest = || policy.addresses.with(&self.denied).others();
        Routing {
            direct: policy.addresses.without(&self.denied.with(&self.own_addresses.lock())),
            by_name: if policy.has_domains() { rest() } else { Ranges::default() },
            resolver: (policy.lookups == Lookups::Any)
                .then(|| rules::reachable_by_nat(self.resolvers.first()))
                .flatten(),
            max_connections: self.rules.max_connections,
        }
    }

    /// Gives a namespace, whose rules are in place, its link to the host.
    pub(crate) fn connect(&self, network: &Network) -> Result<(), EgressError> {
        let tune = || {
            let sysctl = Sysctl::open()?;
            // Refusals must come at once, however many there are.
            sysctl.set("ipv4/icmp_ratemask", "0")?;
            // The two ends judge sequence numbers. A tracker that has missed a packet cannot.
            sysctl.set("netfilter/nf_conntrack_tcp_be_liberal", "1")?;
            sysctl.set("ipv4/ip_forward", "1")
        };
        network.inside(tune).map_err(EgressError::Forwarding)?;
        self.pool.connect(network, self.rules.group).map(drop).map_err(EgressError::Link)
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, time::Instant};

    use rustix::process::{Resource, Rlimit};

    use super::*;

    #[test]
    #[ignore = "slow"]
    fn thousands_of_sandboxes_each_get_a_link_that_ends_with_its_namespace() {
        const COUNT: usize = 2000;
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: Some(4096), maximum: Some(4096) })
            .unwrap();
        let links = || fs::read_to_string("/proc/thread-self/net/dev").unwrap().matches(link::PREFIX).count();
        let fill = || {
            let host = HostNetwork::new(&NetworkSettings::default(), Path::new("/"));
            let _tables = Tables::load(host.rules.clone(), host.settings.clone()).unwrap();
            let policy = Policy::parse(crate::Entries::default()).unwrap();
            let mut networks = Vec::new();
            for _ in 0..COUNT {
                let network = Network::create()?;
                let mut socket = network.inside(Socket::netfilter)?;
                rules::sandbox(&host.routing(&policy), true).commit(&mut socket)?;
                host.connect(&network).unwrap();
                rules::open_gate().commit(&mut socket)?;
                networks.push(network);
            }
            assert_eq!(links(), COUNT);
            drop(networks);
            let start = Instant::now();
            while links() > 0 {
                assert!(start.elapsed() < Duration::from_secs(300), "links outlive their namespaces");
                std::thread::sleep(Duration::from_millis(100));
            }
            Ok(())
        };
        // A namespace of the test's own stands for the host's.
        Network::create().unwrap().inside(fill).unwrap();
    }
}
