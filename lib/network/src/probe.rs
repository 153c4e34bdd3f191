//! Finding out, with a real packet, whether the host's firewall lets guests out.
//!
//! The packet comes from a namespace that is linked as a guest's is, and takes the default route. A rule that comes
//! after every firewall's sends it back with an error that none of them uses, so it never leaves the host.

use std::{
    fs, io,
    net::{Ipv4Addr, SocketAddrV4, UdpSocket},
    time::Duration,
};

use crate::{
    Network, NetworkSettings,
    link::{PREFIX, Pool},
    netlink::Socket,
    nftables::{self, Hook, Stage, Step::*, Transaction},
    passage::Backend,
    rules::source_towards,
};

/// It is kept for documentation, and is no host's.
const TARGET: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 99), 443);
/// A new link drops packets for a moment. After that the kernel answers within the call that sends.
const ATTEMPTS: usize = 10;
const PATIENCE: Duration = Duration::from_millis(30);

/// What a guest's packet for the internet meets on this host.
#[derive(Debug, PartialEq)]
pub enum Outlook {
    Passes,
    /// Nothing would be sent anywhere, whatever the firewall says.
    NoRoute,
    /// It is dropped, until a node has put its rules in these chains.
    NeedsRules(String),
    /// With what to do about it.
    Blocked(String),
}

/// Needs no node, and leaves nothing behind. Blocks.
pub fn probe(settings: &NetworkSettings) -> io::Result<Outlook> {
    if source_towards(TARGET).is_none() {
        return Ok(Outlook::NoRoute);
    }
    let mut socket = Socket::netfilter()?;
    if passes(&mut socket, &Pool::new(settings.pool()))? {
        return Ok(Outlook::Passes);
    }
    let places = [Backend::Nft, Backend::Legacy].into_iter().flat_map(Backend::places);
    let places =
        Vec::from_iter(places.filter(|_| settings.egress.add_firewall_rules).map(|it| it.to_string()));
    Ok(if places.is_empty() {
        Outlook::Blocked(cure(&mut socket)?)
    } else {
        Outlook::NeedsRules(places.join(" and "))
    })
}

fn passes(socket: &mut Socket, pool: &Pool) -> io::Result<bool> {
    // No node's group is this low.
    let group = 1 + getrandom::u32().unwrap_or_default() % 0x3fff_0000;
    let name = format!("aenv-probe-{group:08x}");
    let mut table = Transaction::replacing_own(&name);
    table.chain("last", Hook::Forward, Stage::Last);
    table.rule(&[FromGroup(group), UnknownProtocol]);
    table.commit(socket)?;

    let network = Network::create()?;
    let send = || {
        // A link's own setting decides about what comes in by it, so the host's can stay off.
        fs::write(format!("/proc/sys/net/ipv4/conf/{}/forwarding", pool.connect(&network, group)?), "1")?;
        let sender = network.inside(|| UdpSocket::bind("0.0.0.0:0"))?;
        sender.set_read_timeout(Some(PATIENCE))?;
        sender.connect(TARGET)?;
        let mut errors =
            (0..ATTEMPTS).filter_map(|_| sender.send(&[]).and_then(|_| sender.recv(&mut [])).err());
        Ok(errors.any(|error| error.raw_os_error() == Some(libc::ENOPROTOOPT)))
    };
    let passed: io::Result<bool> = send();
    crate::link::disconnect(&network).and(passed)
}

fn cure(socket: &mut Socket) -> io::Result<String> {
    let chains = nftables::forward_chains(socket)?;
    let iptables = |program: Backend| {
        format!(
            "`{program} -I FORWARD -i {PREFIX}+ -j ACCEPT` and the same with -o, and save that with your other rules"
        )
    };
    let foreign = Vec::from_iter(chains.iter().filter(|it| !it.table.starts_with(PREFIX)));
    let command = match foreign.iter().max_by_key(|it| (it.table == "firewalld", it.drops)) {
        Some(it) if it.table == "firewalld" => {
            format!(
                "`firewall-cmd --permanent --zone=trusted --add-interface={PREFIX}+` and `firewall-cmd --reload`"
            )
        }
        found if Backend::Legacy.is_in_use() && !found.is_some_and(|it| it.drops) => {
            iptables(Backend::Legacy)
        }
        Some(it) if it.name == "FORWARD" => iptables(Backend::Nft),
        Some(nftables::Chain { family, table, name, .. }) => format!(
            "`nft insert rule {family} {table} {name} iifname '\"{PREFIX}*\"' accept` and the same with oifname, and add both to \
             its configuration"
        ),
        None => format!("whatever has it forward packets from and to the links {PREFIX}*"),
    };
    Ok(format!("the host's firewall drops sandboxes' packets, so they have no internet. Run {command}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tables::tests::{Neighbour, on_a_host_of_its_own, run, start_node};

    fn behind(firewall: &str, test: impl FnOnce()) {
        on_a_host_of_its_own(|| {
            let _gateway = Neighbour::new(1);
            run(&format!("ip link delete tap0; ip route add default via 198.18.1.2; {firewall}"));
            test();
        });
    }

    fn outlook() -> Outlook {
        probe(&NetworkSettings::default()).unwrap()
    }

    #[test]
    fn host_without_a_firewall_passes_and_is_left_as_it_was() {
        on_a_host_of_its_own(|| assert_eq!(outlook(), Outlook::NoRoute));
        behind("true", || {
            assert_eq!(outlook(), Outlook::Passes);
            run(
                "test -z \"$(nft list ruleset; ip -o link | grep aenv)\"; grep -q 0 /proc/sys/net/ipv4/ip_forward",
            );
        });
    }

    #[test]
    fn node_gets_through_docker_and_ufw_in_both_back_ends_also_if_they_come_later_or_reload() {
        for (program, chain) in [
            ("iptables-nft", "DOCKER-USER"),
            ("iptables-legacy", "DOCKER-USER"),
            ("iptables-nft", "ufw-user-forward"),
        ] {
            let fill = format!(
                "{program} -F {chain}; {program} -A {chain} -d 198.51.100.7 -j DROP; {program} -A {chain} -j RETURN"
            );
            behind("true", || {
                let mut node = start_node();
                run(&format!(
                    "{program} -P FORWARD DROP; {program} -N {chain}; {program} -A FORWARD -j {chain}"
                ));
                for _ in 0..2 {
                    run(&fill);
                    assert_eq!(outlook(), Outlook::NeedsRules(chain.into()));
                    (0..2 * crate::tables::LEGACY_EVERY).for_each(|_| node.keep().unwrap());
                    assert_eq!(outlook(), Outlook::Passes);
                    run(&format!(
                        "test \"$({program} -S {chain} | grep -o '[A-Z]*$' | tail -4 | xargs)\" = 'DROP ACCEPT ACCEPT RETURN'"
                    ));
                }
            });
        }
    }

    #[test]
    fn firewall_with_no_place_for_our_rules_is_found_and_its_cure_works() {
        let chain = |table, rest| {
            format!(
                "nft add table inet {table}; nft 'add chain inet {table} f {{ type filter hook forward priority 10; {rest}; }}'"
            )
        };
        for (firewall, program) in [
            ("iptables-legacy -P FORWARD DROP".into(), "iptables-legacy -I"),
            ("iptables-nft -A FORWARD -j REJECT".into(), "iptables-nft -I"),
            (chain("mine", "policy drop"), "nft insert rule inet mine f"),
            (chain("firewalld", "reject with icmpx admin-prohibited"), "firewall-cmd"),
        ] {
            behind(&firewall, || {
                let _node = start_node();
                let Outlook::Blocked(cure) = outlook() else { panic!("{firewall} lets it pass") };
                let command = cure.split('`').nth(1).filter(|it| it.starts_with(program)).expect(&cure);
                if program != "firewall-cmd" {
                    run(command);
                    assert_eq!(outlook(), Outlook::Passes);
                }
            });
        }
    }
}
