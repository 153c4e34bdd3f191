//! The guest's interfaces and its own names.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write};

use aenv_protocol::agent::{GUEST_ADDRESS, HOST_ADDRESS, PREFIX_LEN};
use anyhow::{Context, Result};

use crate::sys::interface::Interfaces;

const HOSTNAME: &str = "sandbox";
const HOSTS: &str = "/etc/hosts";

pub(super) fn configure() -> Result<()> {
    super::await_device("/sys/class/net/eth0", "virtio_net")?;
    // The link carries no IPv6, so soliciting routers would only wake an idle guest. A kernel
    // without IPv6 has no such file.
    let _ = fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");

    let interfaces = Interfaces::open().context("cannot open a socket")?;
    interfaces.bring_up("lo").context("cannot bring up lo")?;
    interfaces
        .set_address("eth0", GUEST_ADDRESS, PREFIX_LEN)
        .and_then(|()| interfaces.bring_up("eth0"))
        .with_context(|| format!("cannot bring up eth0 as {GUEST_ADDRESS}"))?;
    interfaces
        .add_default_route(HOST_ADDRESS)
        .with_context(|| format!("cannot add the default route via {HOST_ADDRESS}"))?;

    rustix::system::sethostname(HOSTNAME.as_bytes()).context("cannot set the hostname")?;
    // A full disk must still boot, or nobody could free space on it.
    if let Err(error) = complete_hosts() {
        eprintln!("aenv-guest: cannot update {HOSTS}: {error}");
    }
    Ok(())
}

/// Makes the guest's own names resolve without DNS, on which `sudo` would otherwise wait.
fn complete_hosts() -> io::Result<()> {
    let hosts = match fs::read(HOSTS) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        hosts => hosts?,
    };
    let missing = missing_hosts(&String::from_utf8_lossy(&hosts));
    if missing.is_empty() {
        return Ok(());
    }
    fs::create_dir_all("/etc")?;
    OpenOptions::new().create(true).append(true).open(HOSTS)?.write_all(missing.as_bytes())
}

/// The text to append to a hosts file. Both families are answered, as resolvers ask for both.
fn missing_hosts(hosts: &str) -> String {
    let mut missing = String::new();
    for (address, name) in
        [("127.0.0.1", "localhost"), ("::1", "localhost"), ("127.0.1.1", HOSTNAME), ("::1", HOSTNAME)]
    {
        let listed = hosts.lines().any(|line| {
            let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
            words.next() == Some(address) && words.any(|word| word == name)
        });
        if !listed {
            missing += &format!("{address}\t{name}\n");
        }
    }
    if !missing.is_empty() && !hosts.is_empty() && !hosts.ends_with('\n') {
        missing.insert(0, '\n');
    }
    missing
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_missing_names_are_added_to_hosts_and_only_once() {
        let image = "127.0.0.1 box localhost\n::1 ip6-localhost # localhost";
        let added = missing_hosts(image);
        assert_eq!(added, "\n::1\tlocalhost\n127.0.1.1\tsandbox\n::1\tsandbox\n");
        assert_eq!(missing_hosts(&format!("{image}{added}")), "");
    }
}
