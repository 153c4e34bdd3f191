//! Turning on forwarding for guests, without making the host a router between its other links.
//!
//! The kernel takes any `ip_forward` but 0 for on, and the node writes 2. So the value itself tells every
//! later node whether the host was meant to route: Docker, libvirt and operators write 1.

use std::{fs, io};

use super::{
    link::PREFIX,
    nftables::{Hook, Stage, Step::*, Transaction},
};

pub(crate) const SYSCTL: &str = "/proc/sys/net/ipv4/ip_forward";
const LINKS: &str = "/proc/sys/net/ipv4/conf";
const OFF: &str = "0";
const FOR_GUESTS: &str = "2";

/// One of the host's own links.
#[derive(Clone, PartialEq)]
struct Link {
    name: String,
    /// Whether its operator has turned on forwarding for it alone.
    routes: bool,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Forwarding {
    is_on: bool,
    /// The links to keep apart. A host that is meant to route has none.
    fenced: Option<Vec<Link>>,
}

impl Forwarding {
    pub(crate) fn read() -> io::Result<Self> {
        let value = fs::read_to_string(SYSCTL)?;
        let fenced = is_for_guests_at_most(&value).then(links).transpose()?;
        Ok(Self { is_on: value.trim() != OFF, fenced })
    }

    /// To be called once the fence is in place.
    pub(crate) fn turn_on(&mut self) -> io::Result<()> {
        // Writing it resets other settings of every link, even if it was on.
        if !self.is_on {
            fs::write(SYSCTL, FOR_GUESTS)?;
            for link in self.fenced.iter().flatten().filter(|link| link.routes) {
                fs::write(of_link(&link.name), "1")?;
            }
            tracing::info!("turned on net.ipv4.ip_forward, for sandboxes alone");
            self.is_on = true;
        }
        Ok(())
    }

    /// Drops what would pass between the host's links. A table that outlasts the node must not be `strict`,
    /// which covers links yet to come: nobody would lift that for a Docker that starts later.
    pub(crate) fn fence(&self, table: &mut Transaction<'_>, strict: bool) {
        const TO_KNOWN: &str = "to-known";
        let links = self.fenced.as_deref().unwrap_or_default();
        table.subchain(TO_KNOWN);
        links.iter().for_each(|link| table.rule(&[To(&link.name), Discard]));

        table.chain("fence", Hook::Forward, Stage::Filter);
        table.rule(&[FromAny(PREFIX), Accept]);
        table.rule(&[ToAny(PREFIX), Accept]);
        for Link { name, routes } in links {
            if *routes {
                table.rule(&[From(name), Accept]);
            } else {
                // With `br_netfilter`, what a bridge switches comes this way too.
                table.rule(&[From(name), To(name), BetweenBridges, Accept]);
                table.rule(&[From(name), Jump(TO_KNOWN)]);
            }
        }
        if strict && self.fenced.is_some() {
            table.rule(&[BetweenBridges, Accept]);
            table.rule(&[Discard]);
        }
    }
}

fn is_for_guests_at_most(value: &str) -> bool {
    [OFF, FOR_GUESTS].contains(&value.trim())
}

fn of_link(name: &str) -> String {
    format!("{LINKS}/{name}/forwarding")
}

fn links() -> io::Result<Vec<Link>> {
    let names = fs::read_dir(LINKS)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let names =
        names.filter(|name| !name.starts_with(PREFIX) && !["all", "default", "lo"].contains(&&**name));
    // One that cannot be read has just been deleted.
    let link = |name: String| {
        Some(Link { routes: !is_for_guests_at_most(&fs::read_to_string(of_link(&name)).ok()?), name })
    };
    Ok(names.filter_map(link).collect())
}
