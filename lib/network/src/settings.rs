//! Settings for guests' egress.

use std::net::{IpAddr, SocketAddr};

use serde::Deserialize;

use crate::{dns::Resolvers, ranges::Cidr};

const MOST_CIDRS: usize = 1000;
const CONNECTIONS: std::ops::RangeInclusive<u32> = 16..=1_000_000;
const MOST_RESOLVERS: usize = 10;
const PRIVATE: [Cidr; 8] = [
    Cidr::v4([10, 0, 0, 0], 8),
    Cidr::v4([100, 64, 0, 0], 10),
    Cidr::v4([127, 0, 0, 0], 8),
    // Azure's host serves each machine's configuration, with its secrets, at this public address.
    Cidr::v4([168, 63, 129, 16], 32),
    Cidr::v4([169, 254, 0, 0], 16),
    Cidr::v4([172, 16, 0, 0], 12),
    Cidr::v4([192, 168, 0, 0], 16),
    Cidr::v4([240, 0, 0, 0], 4),
];

aenv_config::tables! {
    /// `[network]` of the configuration.
    pub struct NetworkSettings {
        pub(crate) egress: NetworkEgress,
        pub(crate) internal: NetworkInternal,
    }

    pub(crate) struct NetworkEgress {
        /// What no sandbox's policy can allow.
        pub(crate) always_denied_cidrs: Vec<Cidr> = PRIVATE.into(),
        /// Exceptions to those.
        pub(crate) allowed_cidrs: Vec<Cidr>,
        /// None means the host's own.
        pub(crate) resolvers: Vec<Resolver>,
        /// Each sandbox's share of the host's connection table.
        pub(crate) max_connections: u32 = 8192,
        /// Whether the node lets sandboxes through the chains that Docker and ufw keep for that.
        pub(crate) add_firewall_rules: bool = true,
    }

    pub(crate) struct NetworkInternal {
        /// Each running sandbox has one address from here, which only the host sees.
        pub(crate) veth_cidr: Cidr = Cidr::v4([10, 12, 0, 0], 16),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Resolver(pub(crate) SocketAddr);

impl TryFrom<String> for Resolver {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let address = text.parse().or_else(|_| text.parse::<IpAddr>().map(|address| (address, 53).into()));
        address.map(Self).map_err(|_| format!("{text:?} is not an address, with or without a port"))
    }
}

impl NetworkSettings {
    /// How many addresses there are for the links of sandboxes.
    pub fn addresses(&self) -> u32 {
        self.internal.veth_cidr.bounds().map_or(0, |(first, last)| last - first + 1)
    }

    /// The first and the last of them.
    pub(crate) fn pool(&self) -> (u32, u32) {
        self.internal.veth_cidr.bounds().expect("the configuration was checked")
    }

    pub(crate) fn resolvers(&self) -> Resolvers {
        Resolvers::new(self.egress.resolvers.iter().map(|resolver| resolver.0).collect())
    }

    /// Says which key has a value that cannot be used.
    pub fn check(&self) -> Result<(), String> {
        for (key, entries, most) in [
            ("always_denied_cidrs", self.egress.always_denied_cidrs.len(), MOST_CIDRS),
            ("allowed_cidrs", self.egress.allowed_cidrs.len(), MOST_CIDRS),
            ("resolvers", self.egress.resolvers.len(), MOST_RESOLVERS),
        ] {
            if entries > most {
                return Err(format!("network.egress.{key} has more than {most} entries"));
            }
        }
        if !CONNECTIONS.contains(&self.egress.max_connections) {
            let (least, most) = CONNECTIONS.into_inner();
            return Err(format!("network.egress.max_connections must be from {least} to {most}"));
        }
        let is_usable = |(first, last): (u32, u32)| {
            let is_special = matches!(first.to_be_bytes(), [0 | 127 | 224.., ..]);
            let has_link_local = (first >> 16..=last >> 16).contains(&u32::from_be_bytes([0, 0, 169, 254]));
            last - first < 1 << 24 && !is_special && !has_link_local
        };
        if !self.internal.veth_cidr.bounds().is_some_and(is_usable) {
            return Err("network.internal.veth_cidr must be IPv4, /8 or smaller, and not loopback, \
                        link-local or multicast"
                .into());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<NetworkSettings, String> {
        let settings: NetworkSettings = toml::from_str(text).map_err(|error| error.to_string())?;
        settings.check().map(|()| settings)
    }

    #[test]
    fn bad_ranges_and_resolvers_are_named() {
        let good = "[egress]\nalways_denied_cidrs = ['fc00::/7']\nresolvers = ['::1', '192.0.2.1:54']";
        let resolvers = parse(good).unwrap().egress.resolvers;
        assert_eq!(resolvers.iter().map(|it| it.0.port()).collect::<Vec<_>>(), [53, 54]);
        for (text, named) in [
            ("egress.allowed_cidrs = ['10.0.0.0/33']", "10.0.0.0/33"),
            ("egress.resolvers = ['dns.test']", "dns.test"),
            ("egress.max_connections = 0", "max_connections"),
            ("internal.veth_cidr = '0.0.0.0/0'", "veth_cidr"),
            ("internal.veth_cidr = '169.0.0.0/8'", "veth_cidr"),
            ("internal.veth_cidr = 'fd00::/64'", "veth_cidr"),
        ] {
            assert!(parse(text).unwrap_err().contains(named), "{text}");
        }
    }
}
