//! What a client's entries mean. The API checks them with the parser that the executor enforces.

use std::net::Ipv4Addr;

use super::ranges::{Cidr, NotCidr, Ranges};

const MOST_ENTRIES: usize = 1000;
const MOST_DNS_SERVERS: usize = 10;
const LONGEST_NAME: usize = 253;
const LONGEST_LABEL: usize = 63;

#[derive(Debug, thiserror::Error)]
pub enum PolicyError {
    #[error("{0} has more than {1} entries")]
    TooMany(&'static str, usize),
    #[error("allowOut: {0:?} is not an address, a CIDR, a domain or *.domain (write domains in ASCII)")]
    Allow(String),
    #[error("allowOut: {0:?} is IPv6, and sandboxes have only IPv4")]
    Ipv6(String),
    #[error("denyOut takes no domains, and {0}")]
    Deny(#[from] NotCidr),
    #[error("dnsServers: {0:?} is not an IPv4 address")]
    DnsServer(String),
    #[error("when allowOut names a domain, denyOut must include 0.0.0.0/0 (ALL_TRAFFIC)")]
    DomainWithoutDenyAll,
}

/// A host's name in lower case, with no final dot.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Name(String);

impl Name {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let text = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            (1..=LONGEST_LABEL).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Otherwise a mistyped address would pass as a name.
        let is_numeric = text.rsplit('.').next()?.bytes().all(|byte| byte.is_ascii_digit());
        (text.len() <= LONGEST_NAME && text.split('.').all(is_label) && !is_numeric)
            .then(|| Self(text.to_ascii_lowercase()))
    }

    pub(crate) fn labels(&self) -> impl Iterator<Item = &str> {
        self.0.split('.')
    }
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
enum Domain {
    Exactly(Name),
    Below(Name),
}

/// Which names a guest's resolver answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Lookups {
    #[default]
    None,
    AllowedDomains,
    Any,
}

/// A policy as a client spells it. By default everything passes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entries<'a> {
    /// Addresses, CIDRs and domains that pass whatever is denied.
    pub allow: &'a [String],
    /// Addresses and CIDRs that do not pass.
    pub deny: &'a [String],
    /// The resolvers that pass when a domain is allowed.
    pub dns_servers: Option<&'a [String]>,
    pub offline: bool,
}

/// By default nothing passes. Its JSON goes to the front, which may be of an earlier release.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Policy {
    /// What the client lets its guest reach. The node's own denials come on top.
    pub(crate) addresses: Ranges,
    pub(crate) lookups: Lookups,
    domains: Vec<Domain>,
}

impl Policy {
    pub fn parse(egress: Entries) -> Result<Self, PolicyError> {
        let servers = egress.dns_servers;
        for (field, entries, most) in [
            ("allowOut", egress.allow.len(), MOST_ENTRIES),
            ("denyOut", egress.deny.len(), MOST_ENTRIES),
            ("dnsServers", servers.map_or(0, <[_]>::len), MOST_DNS_SERVERS),
        ] {
            if entries > most {
                return Err(PolicyError::TooMany(field, most));
            }
        }
        let mut denied = egress.deny.iter().map(|entry| entry.parse()).collect::<Result<Vec<Cidr>, _>>()?;
        denied.extend(egress.offline.then_some(Cidr::v4([0; 4], 0)));
        let denied = Ranges::of(&denied);

        let (mut allowed, mut domains) = (Vec::new(), Vec::new());
        for entry in egress.allow {
            let name = |text| Name::parse(text).ok_or_else(|| PolicyError::Allow(entry.clone()));
            match (entry.parse::<Cidr>(), entry.strip_prefix("*.")) {
                (Ok(cidr), _) if cidr.bounds().is_some() => allowed.push(cidr),
                (Ok(_), _) => return Err(PolicyError::Ipv6(entry.clone())),
                (_, Some(parent)) => domains.push(Domain::Below(name(parent)?)),
                (_, None) => domains.push(Domain::Exactly(name(entry)?)),
            }
        }
        if !domains.is_empty() && !denied.is_everything() {
            return Err(PolicyError::DomainWithoutDenyAll);
        }
        for entry in servers.unwrap_or_default() {
            let server: Ipv4Addr = entry.parse().map_err(|_| PolicyError::DnsServer(entry.clone()))?;
            allowed.extend((!domains.is_empty()).then_some(Cidr::v4(server.octets(), 32)));
        }

        let addresses = denied.others().with(&Ranges::of(&allowed));
        let lookups = if !denied.is_everything() || addresses.is_everything() {
            Lookups::Any
        } else if domains.is_empty() || servers.is_some_and(<[_]>::is_empty) {
            Lookups::None
        } else {
            Lookups::AllowedDomains
        };
        Ok(Self { addresses, lookups, domains })
    }

    pub(crate) fn has_domains(&self) -> bool {
        !self.domains.is_empty()
    }

    pub(crate) fn allows(&self, name: &Name) -> bool {
        self.domains.iter().any(|domain| match domain {
            Domain::Exactly(allowed) => name == allowed,
            Domain::Below(parent) => name.0.strip_suffix(&parent.0).is_some_and(|rest| rest.ends_with('.')),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(allow: &[&str], deny: &[&str], servers: Option<&[&str]>) -> Result<Policy, PolicyError> {
        let owned = |entries: &[&str]| Vec::from_iter(entries.iter().map(ToString::to_string));
        let (allow, deny, servers) = (&owned(allow), &owned(deny), servers.map(owned));
        Policy::parse(Entries { allow, deny, dns_servers: servers.as_deref(), offline: false })
    }

    #[test]
    fn wildcard_covers_every_depth_but_not_the_apex_or_a_lookalike() {
        let policy = parse(&["*.Example.test", "one.test."], &["0.0.0.0/0"], None).unwrap();
        let allows = |name| policy.allows(&Name::parse(name).unwrap());
        assert!(["a.example.test", "A.b.EXAMPLE.test.", "one.test"].into_iter().all(allows));
        assert!(!["example.test", "badexample.test", "a.one.test", "one.test.bad"].into_iter().any(allows));
    }

    #[test]
    fn lookups_are_off_with_the_internet_however_that_is_spelled() {
        let lookups = |allow, deny, servers| parse(allow, deny, servers).unwrap().lookups;
        assert_eq!(lookups(&[], &["192.0.2.1", "::/0"], None), Lookups::Any);
        assert_eq!(lookups(&["0.0.0.0/0"], &["0.0.0.0/0"], None), Lookups::Any);
        assert_eq!(lookups(&["192.0.2.1"], &["0.0.0.0/1", "128.0.0.0/1"], None), Lookups::None);
        assert_eq!(lookups(&["a.test"], &["0.0.0.0/0"], None), Lookups::AllowedDomains);
        assert_eq!(lookups(&["a.test"], &["0.0.0.0/0"], Some(&[])), Lookups::None);
    }

    #[test]
    fn dns_servers_pass_only_beside_a_domain() {
        let passes = |allow| {
            let policy = parse(allow, &["0.0.0.0/0"], Some(&["192.0.2.53"])).unwrap();
            policy.addresses.contains(Ipv4Addr::new(192, 0, 2, 53))
        };
        assert!(passes(&["a.test"]) && !passes(&[]));
    }
}
