//! Host names of the form `{port}-{sandbox}.{domain}`.

use std::net::IpAddr;

use http::uri::Authority;

use crate::{Refusal, Target};

const MOST_DOMAINS: usize = 64;
/// What a DNS name's 253 bytes leave after the longest first label.
const LONGEST_DOMAIN: usize = 214;
/// Browsers and curl resolve every name under it to loopback, so it needs no DNS.
const LOCALHOST: &str = "localhost";
/// For a client that knows the server by an address, under which there are no names. It is reserved, so it
/// leads to nobody else, and it routes as a `Host`.
const NO_DOMAIN: &str = "no-domain.invalid";

#[derive(Debug, thiserror::Error)]
pub enum BadDomain {
    #[error("{0:?} is not a domain, which looks like sandboxes.example.com or sandboxes.example.com:8443")]
    Malformed(String),
    #[error("there are more than {MOST_DOMAINS} domains")]
    TooMany,
}

/// The domains under which sandboxes have host names. With none, any domain will do.
#[derive(Clone, Debug, Default)]
pub struct Domains(Vec<String>);

impl Domains {
    /// Each may end in the `:port` at which clients reach it, which routing ignores.
    pub fn new(domains: &[String]) -> Result<Self, BadDomain> {
        if domains.len() > MOST_DOMAINS {
            return Err(BadDomain::TooMany);
        }
        match domains.iter().find(|domain| !is_domain(domain)) {
            Some(bad) => Err(BadDomain::Malformed(bad.clone())),
            None => Ok(Self(domains.iter().map(|domain| domain.to_ascii_lowercase()).collect())),
        }
    }

    /// The domain for a client that has `asked` for this host. Told none, it would fall back on E2B's.
    pub fn told(&self, asked: Option<&Authority>) -> String {
        self.listed(asked).map(String::from).unwrap_or_else(|| {
            let port = asked.and_then(Authority::port_u16).map(|port| format!(":{port}"));
            asked.and_then(implied).unwrap_or(NO_DOMAIN.into()) + &port.unwrap_or_default()
        })
    }

    /// The listed domain that the client came by, or else the first.
    pub fn listed(&self, asked: Option<&Authority>) -> Option<&str> {
        let name = asked.map(name_of).unwrap_or_default();
        let port = asked.and_then(Authority::port_u16);
        // One that is only a parent, or has another port, is a weaker sign.
        let fit = |domain: &&String| {
            let (ours, our_port) = split_port(domain);
            let is_under = name.strip_suffix(ours).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
            is_under.then_some((ours.len(), our_port == port))
        };
        self.0.iter().rev().max_by_key(fit).map(String::as_str)
    }

    pub(crate) fn target(&self, host: &str) -> Result<Option<Target>, Refusal> {
        let name = split_port(host).0.trim_end_matches('.').to_ascii_lowercase();
        let parts = name.split_once('.').and_then(|(label, domain)| Some((label.split_once('-')?, domain)));
        let Some(((port, sandbox), domain)) = parts else { return Ok(None) };
        let is_listed = domain == LOCALHOST || self.0.iter().any(|ours| split_port(ours).0 == domain);
        // The node's own name may be `10-0-0-7.example.com`, but will not hold a sandbox's ID.
        let is_unmistakable = sandbox.len() == 32 && sandbox.bytes().all(|byte| byte.is_ascii_hexdigit());
        let is_number = !port.is_empty() && port.bytes().all(|byte| byte.is_ascii_digit());
        if !is_number || !(is_listed || (self.0.is_empty() && is_unmistakable)) {
            return Ok(None);
        }
        let port = port.parse().ok().filter(|port| *port != 0);
        let bad = Refusal::BadRoute("a sandbox's host is PORT-ID.DOMAIN, with a port from 1 to 65535");
        let port = port.filter(|_| is_label(sandbox)).ok_or(bad)?;
        Ok(Some(Target { sandbox: sandbox.into(), port }))
    }
}

fn name_of(host: &Authority) -> String {
    host.host().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase()
}

/// The domain that a client means by the host that it asks for.
fn implied(host: &Authority) -> Option<String> {
    let name = name_of(host);
    if let Ok(address) = name.parse::<IpAddr>().map(|it| it.to_canonical()) {
        return (address.is_loopback() || address.is_unspecified()).then(|| LOCALHOST.into());
    }
    // The SDKs ask for `api.` and their `E2B_DOMAIN`, which is no top-level domain.
    let chosen = name.strip_prefix("api.").filter(|rest| rest.contains('.') || *rest == LOCALHOST);
    Some(chosen.unwrap_or(&name).to_owned()).filter(|domain| is_domain(domain))
}

fn split_port(host: &str) -> (&str, Option<u16>) {
    let split = host.rsplit_once(':').and_then(|(name, port)| Some((name, Some(port.parse().ok()?))));
    split.unwrap_or((host, None))
}

fn is_label(text: &str) -> bool {
    (1..=63).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

fn is_domain(text: &str) -> bool {
    let (name, port) = split_port(text);
    name.len() <= LONGEST_DOMAIN && name.split('.').all(is_label) && port != Some(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "0123456789abcdef0123456789abcdef";

    fn port(domains: &Domains, host: &str) -> Option<u16> {
        domains.target(&host.replace("ID", ID)).unwrap().map(|target| target.port)
    }

    #[test]
    fn listed_domains_route_whatever_their_case_and_port_and_others_do_not() {
        let domains = Domains::new(&["Sbx.example:8443".into()]).unwrap();
        for host in ["80-ID.sbx.example", "80-ID.SBX.example.:1", "80-ID.localhost:8000"] {
            assert_eq!(port(&domains, host), Some(80), "{host}");
        }
        for host in ["80-ID.other.example", "80-ID.a.sbx.example", "api.sbx.example", "my-api.sbx.example"] {
            assert_eq!(port(&domains, host), None, "{host}");
        }
        for host in ["0-a.sbx.example", "65536-a.sbx.example", "80-.sbx.example"] {
            assert!(domains.target(host).is_err(), "{host}");
        }
    }

    #[test]
    fn without_a_list_any_domain_routes_but_a_nodes_own_name_does_not() {
        assert_eq!(port(&Domains::default(), "80-ID.any.example"), Some(80));
        for host in ["10-0-0-7.any.example", "127.0.0.1:8000", "[::1]:8000", ""] {
            assert_eq!(port(&Domains::default(), host), None, "{host}");
        }
    }

    #[test]
    fn client_is_told_the_listed_domain_that_it_came_by_or_else_the_first() {
        let listed =
            Domains::new(&["a.example:8443", "b.example", "b.example:81"].map(String::from)).unwrap();
        for (host, told) in [
            ("127.0.0.1:8000", "a.example:8443"),
            ("notb.example", "a.example:8443"),
            ("api.B.example", "b.example"),
            ("b.example:81", "b.example:81"),
        ] {
            assert_eq!(listed.told(Some(&host.parse().unwrap())), told);
        }
    }

    #[test]
    fn without_a_list_a_client_is_told_a_domain_that_routes_and_is_nobody_elses() {
        let domains = Domains::default();
        for (host, told) in [
            ("127.0.0.1:8000", "localhost:8000"),
            ("[::1]:8000", "localhost:8000"),
            ("api.localhost:8000", "localhost:8000"),
            ("api.sbx.example", "sbx.example"),
            ("api.example", "api.example"),
            ("Node.example.:81", "node.example:81"),
            ("192.0.2.1:8000", "no-domain.invalid:8000"),
        ] {
            assert_eq!(domains.told(Some(&host.parse().unwrap())), told);
            assert_eq!(port(&domains, &format!("80-ID.{told}")), Some(80));
        }
        assert_eq!(domains.told(None), NO_DOMAIN);
    }

    #[test]
    fn url_or_wildcard_is_not_a_domain() {
        for text in ["", "https://a.example", "*.a.example", "a..example", "a.example:0", "a.example:x"] {
            assert!(Domains::new(&[text.into()]).is_err(), "{text}");
        }
    }
}
