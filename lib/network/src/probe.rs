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
    nftables::{self, Chain, Hook, Stage, Step::*, Transaction},
    passage::Backend,
    rules::source_towards,
};

/// It is kept for documentation, and is no host's.
const TARGET: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 99), 443);
const FIREWALLD: &str = "firewalld";
/// A new link drops packets for a moment. After that the kernel answers within the call that sends.
const ATTEMPTS: usize = 10;
const PATIENCE: Duration = Duration::from_millis(30);

/// What a guest's packet for the internet meets on this host.
#[derive(Debug, PartialEq)]
pub enum Outlook {
    Passes,
    /// Nothing would be sent anywhere, whatever the firewall says.
    NoRoute,
    /// It is dropped, until a node has put its rules in this chain. Whether that is enough is not known yet.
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
    let mut chains = nftables::forward_chains(&mut socket)?;
    chains.retain(|it| !it.table.starts_with(PREFIX));
    let has_other = chains.iter().any(|it| it.table == FIREWALLD || (it.drops && it.name != "FORWARD"));
    let places = [Backend::Nft, Backend::Legacy]
        .into_iter()
        .filter(|_| settings.egress.add_firewall_rules && !has_other);
    Ok(match places.filter_map(Backend::place).next() {
        Some(place) => Outlook::NeedsRules(place.to_string()),
        None => Outlook::Blocked(cure(&chains)),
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

/// Any of the host's firewalls may be the one, and each has to let the packets pass.
fn cure(chains: &[Chain]) -> String {
    let iptables = |program| format!("`{program} -I FORWARD -i {PREFIX}+ -j ACCEPT` and the same with -o");
    let command = |Chain { family, table, name, .. }: &Chain| match (&**table, &**name) {
        (FIREWALLD, _) => {
            format!(
                "`firewall-cmd --permanent --zone=trusted --add-interface={PREFIX}+` and `firewall-cmd --reload`"
            )
        }
        ("filter", "FORWARD") => iptables(Backend::Nft),
        _ => format!(
            "`nft insert rule {family} {table} {name} iifname '\"{PREFIX}*\"' accept` and the same with oifname"
        ),
    };
    let legacy = Backend::Legacy.is_in_use().then(|| iptables(Backend::Legacy));
    let mut commands = Vec::from_iter(chains.iter().map(command).chain(legacy));
    commands.dedup();
    format!(
        "the host's firewall drops sandboxes' packets, so they have no internet. Have it forward from and to the links \
         {PREFIX}*, and save that with your other rules: {}",
        commands.join("; or ")
    )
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
    fn operators_own_denials_still_bind_guests_whenever_they_are_added() {
        let [deny, allow] =
            ["-A", "-D"].map(|it| format!("iptables-nft {it} ufw-user-forward -d {} -j DROP", TARGET.ip()));
        let both = "for it in DOCKER-USER ufw-user-forward; do iptables-nft -N $it; iptables-nft -A FORWARD -j $it; done";
        behind(both, || {
            let mut node = start_node();
            run("test $(iptables-nft -S | grep -c aenv) = 0; iptables-nft -P FORWARD DROP");
            for (change, passes) in [("true", true), (&deny, false), (&allow, true)] {
                run(change);
                node.keep().unwrap();
                assert_eq!(outlook() == Outlook::Passes, passes, "{change}");
            }
            run("test $(iptables-nft -S | grep -c aenv) = 2");
        });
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
