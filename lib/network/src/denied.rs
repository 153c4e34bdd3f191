//! What the node denies to every guest, whatever a client allows.

use std::net::{Ipv4Addr, SocketAddrV4};

use aenv_protocol::agent::{HOST_ADDRESS, PREFIX_LEN};

use super::ranges::{Cidr, Ranges};
use crate::{NetworkSettings, rules::source_towards};

/// No setting opens these: they are no other host's addresses.
const NOWHERE: [Cidr; 5] = [
    Cidr::v4([0, 0, 0, 0], 8),
    Cidr::v4([127, 0, 0, 0], 8),
    Cidr::v4([224, 0, 0, 0], 4),
    Cidr::v4([255; 4], 32),
    Cidr::v4(HOST_ADDRESS.octets(), PREFIX_LEN),
];

/// An entry of `allowOut` that would open nothing.
#[derive(Debug, thiserror::Error)]
#[error("allowOut: this node always denies {entry:?}, {why}")]
pub struct AlwaysDenied {
    entry: String,
    why: &'static str,
}

pub(crate) fn addresses(settings: &NetworkSettings) -> Ranges {
    let egress = &settings.egress;
    let configured = Ranges::of(&egress.always_denied_cidrs).without(&Ranges::of(&egress.allowed_cidrs));
    configured.with(&Ranges::of(NOWHERE.iter().chain([&settings.internal.veth_cidr])))
}

/// The single addresses that the operator opened, which may be the host's own.
pub(crate) fn opened(settings: &NetworkSettings) -> Ranges {
    Ranges::of(settings.egress.allowed_cidrs.iter().filter(|cidr| single(cidr).is_some()))
}

fn single(cidr: &Cidr) -> Option<Ipv4Addr> {
    cidr.bounds().filter(|(first, last)| first == last).map(|(only, _)| only.into())
}

/// Refuses an entry of which no address can be reached. One that is denied in part, as `0.0.0.0/0` is, passes.
pub fn check_allowed(allow: &[String], settings: &NetworkSettings) -> Result<(), AlwaysDenied> {
    let mut cidrs = allow.iter().filter_map(|entry| Some((entry, entry.parse::<Cidr>().ok()?))).peekable();
    if cidrs.peek().is_none() {
        return Ok(());
    }
    let (denied, opened) = (addresses(settings), opened(settings));
    let (nowhere, internal) = (Ranges::of(&NOWHERE), Ranges::of([&settings.internal.veth_cidr]));
    let is_own = |address| source_towards(SocketAddrV4::new(address, 9)) == Some(address.into());
    for (entry, cidr) in cidrs {
        let why = if nowhere.covers(&cidr) {
            "which is no other host's address: neither [network.egress] always_denied_cidrs nor allowed_cidrs opens it"
        } else if internal.covers(&cidr) {
            "which is in [network.internal] veth_cidr: no sandbox reaches another by its address"
        } else if denied.covers(&cidr) {
            "which is in [network.egress] always_denied_cidrs: its operator can add it to allowed_cidrs"
        } else if single(&cidr).is_some_and(|address| !opened.contains(address) && is_own(address)) {
            "which is its host's own: its operator can add that one address to [network.egress] allowed_cidrs"
        } else {
            continue;
        };
        return Err(AlwaysDenied { entry: entry.clone(), why });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entry_is_refused_only_if_all_of_it_is_denied() {
        let mut settings = NetworkSettings::default();
        settings.egress.allowed_cidrs = vec![Cidr::v4([192, 168, 1, 0], 24)];
        let check = |entry: &str| check_allowed(&[entry.into()], &settings).map_err(|it| it.to_string());
        for entry in ["0.0.0.0/0", "192.168.0.0/16", "192.168.1.0/25", "example.test"] {
            assert_eq!(check(entry), Ok(()));
        }
        for (entry, named) in [
            ("10.0.0.0/8", "in [network.egress] always_denied_cidrs"),
            ("192.168.2.1", "in [network.egress] always_denied_cidrs"),
            ("168.63.129.16", "in [network.egress] always_denied_cidrs"),
            ("10.12.0.5", "veth_cidr"),
            ("127.0.0.1", "no other host's"),
        ] {
            assert!(check(entry).unwrap_err().contains(named), "{entry}");
        }
    }
}
