//! Keeping the host's tables loaded, though reloading its firewall often flushes every table.
//!
//! | Table | Holds | Lasts |
//! |---|---|---|
//! | The home's | The guard, NAT, and the count of each sandbox's connections | Beyond the node, until a flush |
//! | [`FENCE`] | The fence between the host's links, for all of its nodes | The same |
//! | This process's own | The guard, NAT and the fence again | As long as its socket. Nobody else can flush it |

use std::io;

use super::{
    EgressError,
    forwarding::Forwarding,
    link::PREFIX,
    netlink::Socket,
    nftables::{self, Transaction},
    rules::HostRules,
};

const FENCE: &str = "aenv-fence";

pub(crate) struct Tables {
    socket: Socket,
    rules: HostRules,
    of_home: String,
    own: String,
    /// What the fences were made for.
    forwarding: Option<Forwarding>,
    /// The host's tables that have been warned of.
    dropping: Vec<String>,
}

impl Tables {
    pub(crate) fn load(rules: HostRules) -> Result<Self, EgressError> {
        let of_home = format!("aenv-{:08x}", rules.group);
        // During a takeover, the predecessor still has its own.
        let own = format!("{of_home}-{:08x}", getrandom::u32().unwrap_or(std::process::id()));
        let socket = Socket::netfilter().map_err(EgressError::Rules)?;
        let mut tables = Self { socket, rules, of_home, own, forwarding: None, dropping: Vec::new() };
        tables.load_of_home().map_err(EgressError::Rules)?;
        tables.keep().map(|()| tables)
    }

    /// Loads what has been flushed or is out of date, and has forwarding on.
    pub(crate) fn keep(&mut self) -> Result<(), EgressError> {
        let mut forwarding = Forwarding::read().map_err(EgressError::Forwarding)?;
        self.mend(&forwarding).map_err(EgressError::Rules)?;
        forwarding.turn_on().map_err(EgressError::Forwarding)?;
        self.forwarding = Some(forwarding);
        self.warn_of_drops();
        Ok(())
    }

    /// A Docker that starts after the node adds such a table.
    fn warn_of_drops(&mut self) {
        let Ok(dropping) = nftables::dropping_forwards(&mut self.socket) else { return };
        for table in dropping.iter().filter(|table| !self.dropping.contains(table)) {
            tracing::warn!(
                "the host's table {table:?} drops forwarded packets by default: sandboxes have no way out \
                 unless it accepts those from and to the links {PREFIX}* (see docs/network.md)"
            );
        }
        self.dropping = dropping;
    }

    fn mend(&mut self, forwarding: &Forwarding) -> io::Result<()> {
        let has_changed = self.forwarding.as_ref() != Some(forwarding);
        if has_changed {
            let mut table = Transaction::replacing_own(&self.own);
            self.rules.guard(&mut table);
            forwarding.fence(&mut table, true);
            table.commit(&mut self.socket)?;
        }
        if has_changed || !nftables::has_rules(&mut self.socket, FENCE)? {
            let mut table = Transaction::replacing(FENCE);
            forwarding.fence(&mut table, false);
            table.commit(&mut self.socket)?;
        }
        if !nftables::has_rules(&mut self.socket, &self.of_home)? {
            self.load_of_home()?;
            tracing::warn!("the table {} was flushed, and is loaded again", self.of_home);
        }
        Ok(())
    }

    fn load_of_home(&mut self) -> io::Result<()> {
        let mut table = Transaction::replacing(&self.of_home);
        self.rules.guard(&mut table);
        self.rules.count_connections(&mut table);
        table.commit(&mut self.socket)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        fs,
        net::UdpSocket,
        os::fd::{AsFd, AsRawFd},
        process::Command,
    };

    use super::*;
    use crate::{Network, forwarding::SYSCTL, ranges::Ranges};

    fn run(script: &str) {
        assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
    }

    /// A machine on the link `ethN` of the test's host, which is 198.18.N.1 to it.
    struct Neighbour {
        network: Network,
        number: u8,
        socket: UdpSocket,
    }

    impl Neighbour {
        fn new(number: u8) -> Self {
            let network = Network::create().unwrap();
            let place = format!("/proc/{}/fd/{}", std::process::id(), network.as_fd().as_raw_fd());
            run(&format!(
                "ip link add eth{number} up type veth peer name eth netns {place}
                ip address add 198.18.{number}.1/24 dev eth{number}"
            ));
            let socket = network.inside(|| {
                run(&format!(
                    "ip link set eth up; ip address add 198.18.{number}.2/24 dev eth
                    ip route add default via 198.18.{number}.1"
                ));
                UdpSocket::bind(format!("198.18.{number}.2:7"))
            });
            Self { number, socket: socket.unwrap(), network }
        }

        fn run(&self, script: &str) {
            self.network.inside(|| Command::new("sh").args(["-ec", script]).status()).unwrap();
        }

        /// A second datagram, which the host passes on by hand, shows that the first will not come.
        fn reaches(&self, other: &Self) -> bool {
            let (host, to) = (UdpSocket::bind("0.0.0.0:7").unwrap(), other.socket.local_addr().unwrap());
            self.socket.send_to(b"routed", to).unwrap();
            self.socket.send_to(b"", format!("198.18.{}.1:7", self.number)).unwrap();
            host.recv(&mut []).unwrap();
            host.send_to(b"", to).unwrap();
            std::iter::repeat_with(|| other.socket.recv(&mut [0; 8]).unwrap())
                .take_while(|it| *it > 0)
                .count()
                > 0
        }
    }

    fn on_a_host_of_its_own(test: impl FnOnce()) {
        let host = Network::create().expect("these tests need root");
        host.inside(|| fs::write(SYSCTL, "0").map(|()| test())).unwrap();
    }

    fn start_node() -> Tables {
        let (pool, opened) = (Ranges::default(), Ranges::default());
        Tables::load(HostRules { group: 1, pool, opened, max_connections: 16 }).unwrap()
    }

    #[test]
    fn host_routes_between_its_other_links_only_once_somebody_asks_for_that() {
        on_a_host_of_its_own(|| {
            let (a, b) = (Neighbour::new(1), Neighbour::new(2));
            let node = start_node();
            assert_ne!(fs::read_to_string(SYSCTL).unwrap().trim(), "0");
            assert!(!a.reaches(&b) && !a.reaches(&Neighbour::new(3)));
            drop(node);
            assert!(!a.reaches(&b), "the fence outlasts the node");
            assert!(Neighbour::new(4).reaches(&b), "a Docker that starts now must work");

            let mut node = start_node();
            run("nft flush ruleset");
            assert!(!a.reaches(&b));
            fs::write(SYSCTL, "1").unwrap();
            node.keep().unwrap();
            assert!(a.reaches(&b));
            drop((node, start_node()));
            assert!(a.reaches(&b));
        });
    }

    #[test]
    fn link_that_routed_and_a_bridge_go_on_as_before() {
        on_a_host_of_its_own(|| {
            let [a, b, c, d] = [1, 2, 3, 4].map(Neighbour::new);
            fs::write("/proc/sys/net/ipv4/conf/eth1/forwarding", "1").unwrap();
            run("ip link add br0 up type bridge
                for n in 3 4; do
                    ip address flush eth$n; ip link set eth$n master br0; ip address add 198.18.$n.1/24 dev br0
                done");
            c.run("ip route add 198.18.4.2 dev eth");
            let mut node = start_node();
            node.keep().unwrap();
            assert!(a.reaches(&b) && !b.reaches(&a));
            assert!(c.reaches(&d) && !c.reaches(&b));
        });
    }
}
