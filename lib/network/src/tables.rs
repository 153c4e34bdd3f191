//! Keeping the host's tables loaded, though reloading its firewall often flushes every table.
//!
//! | Table | Holds | Lasts |
//! |---|---|---|
//! | The home's | The guard, NAT, and the count of each sandbox's connections | Beyond the node, until a flush |
//! | [`FENCE`] | The fence between the host's links, for all of its nodes | The same |
//! | This process's own | The guard, NAT and the fence again | As long as its socket. Nobody else can flush it |

use std::{io, mem};

use super::{
    EgressError, NetworkSettings, Outlook,
    forwarding::Forwarding,
    link::PREFIX,
    netlink::Socket,
    nftables::{self, Chain, Transaction},
    passage::Backend,
    rules::HostRules,
};

const FENCE: &str = "aenv-fence";
/// The old back end of `iptables` cannot say whether it has changed, so it is read at one check in this many.
pub(crate) const LEGACY_EVERY: u32 = 3;

pub(crate) struct Tables {
    socket: Socket,
    rules: HostRules,
    of_home: String,
    own: String,
    /// What the fences were made for.
    forwarding: Option<Forwarding>,
    settings: NetworkSettings,
    checks: u32,
    /// What the host's own firewall was when it was last looked at.
    generation: Option<Vec<u8>>,
    chains: Option<Vec<Chain>>,
}

impl Tables {
    pub(crate) fn load(rules: HostRules, settings: NetworkSettings) -> Result<Self, EgressError> {
        let of_home = format!("aenv-{:08x}", rules.group);
        // During a takeover, the predecessor still has its own.
        let own = format!("{of_home}-{:08x}", getrandom::u32().unwrap_or(std::process::id()));
        let socket = Socket::netfilter().map_err(EgressError::Rules)?;
        let mut tables = Self {
            socket,
            rules,
            of_home,
            own,
            forwarding: None,
            settings,
            checks: 0,
            generation: None,
            chains: None,
        };
        tables.load_of_home().map_err(EgressError::Rules)?;
        tables.keep().map(|()| tables)
    }

    /// Loads what has been flushed or is out of date, and has forwarding on.
    pub(crate) fn keep(&mut self) -> Result<(), EgressError> {
        let mut forwarding = Forwarding::read().map_err(EgressError::Forwarding)?;
        self.mend(&forwarding).map_err(EgressError::Rules)?;
        forwarding.turn_on().map_err(EgressError::Forwarding)?;
        self.forwarding = Some(forwarding);
        self.pass_firewall().map_err(EgressError::Rules)?;
        Ok(())
    }

    /// A firewall may start after the node, or be reloaded. What is wrong with it leaves other egress as it is.
    fn pass_firewall(&mut self) -> io::Result<()> {
        let generation = nftables::generation(&mut self.socket)?;
        let has_changed = mem::replace(&mut self.generation, generation) != self.generation;
        let due = [(Backend::Nft, has_changed), (Backend::Legacy, self.checks.is_multiple_of(LEGACY_EVERY))];
        self.checks = self.checks.wrapping_add(1);
        let backends =
            due.into_iter().filter(|(_, is_due)| *is_due && self.settings.egress.add_firewall_rules);
        for place in backends.filter_map(|(backend, _)| backend.place()) {
            match place.open() {
                Ok(()) => tracing::info!("let sandboxes through the host's chain {place}"),
                Err(error) => tracing::warn!(%error, "cannot let sandboxes through the host's chain {place}"),
            }
        }
        if !has_changed {
            return Ok(());
        }
        let mut chains = nftables::forward_chains(&mut self.socket)?;
        chains.retain(|it| !it.table.starts_with(PREFIX));
        if self.chains.replace(chains) != self.chains {
            match crate::probe(&self.settings) {
                Ok(Outlook::Blocked(cure)) => tracing::warn!("{cure}"),
                Ok(_) => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot try whether the host's firewall lets sandboxes out")
                }
            }
        }
        Ok(())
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
pub(crate) mod tests {
    use std::{
        fs,
        net::{TcpListener, TcpStream, UdpSocket},
        os::fd::{AsFd, AsRawFd},
        process::Command,
    };

    use super::*;
    use crate::{Network, forwarding::SYSCTL, ranges::Ranges};

    pub(crate) fn run(script: &str) {
        assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
    }

    /// A machine on the link `ethN` of the test's host, which is 198.18.N.1 to it.
    pub(crate) struct Neighbour {
        network: Network,
        number: u8,
        socket: UdpSocket,
    }

    impl Neighbour {
        pub(crate) fn new(number: u8) -> Self {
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

    pub(crate) fn on_a_host_of_its_own(test: impl FnOnce()) {
        let host = Network::create().expect("these tests need root");
        host.inside(|| fs::write(SYSCTL, "0").map(|()| test())).unwrap();
    }

    pub(crate) fn start_node() -> Tables {
        let (pool, opened) = (Ranges::default(), Ranges::default());
        Tables::load(HostRules { group: 1, pool, opened, max_connections: 16 }, NetworkSettings::default())
            .unwrap()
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
    fn guests_offer_and_are_offered_no_larger_segments_than_the_hosts_link_carries() {
        on_a_host_of_its_own(|| {
            let (server, guest) = (Neighbour::new(1), Network::create().unwrap());
            let pool = crate::link::Pool::new(NetworkSettings::default().pool());
            let _node = start_node();
            pool.connect(&guest, 1).unwrap();
            run("ip link set eth1 mtu 1400");
            let listener = server.network.inside(|| TcpListener::bind("198.18.1.2:80")).unwrap();
            let _stream = guest.inside(|| TcpStream::connect("198.18.1.2:80")).unwrap();
            let _accepted = listener.accept().unwrap();
            for end in [&guest, &server.network] {
                // Less 40 bytes of headers, and 12 of time stamps.
                let clamped = || {
                    run("ss --tcp --info | grep -q ' mss:1348 '");
                    Ok(())
                };
                end.inside(clamped).unwrap();
            }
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
