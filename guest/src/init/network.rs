//! The guest's interfaces, its own names and its name server.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use aenv_protocol::agent::{GUEST_ADDRESS, HOST_ADDRESS, PREFIX_LEN};
use anyhow::{Context, Result};

use crate::sys::interface::Interfaces;

const HOSTNAME: &str = "sandbox";
const HOSTNAME_FILE: &str = "/etc/hostname";
const HOSTS: &str = "/etc/hosts";
const RESOLV_CONF: &str = "/etc/resolv.conf";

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

    rustix::system::sethostname(HOSTNAME.as_bytes()).context("cannot set the hostname")
}

pub(super) fn write_files() {
    for (path, outcome) in [
        ("/etc", super::root::make_directory("/etc")),
        (HOSTNAME_FILE, set_hostname_file()),
        (HOSTS, complete_hosts()),
        (RESOLV_CONF, set_name_server()),
    ] {
        super::warn(format_args!("update {path}"), outcome);
    }
}

/// A plain file on the disk, since editors and `sed -i` cannot replace a mounted one. If it asks
/// the node first already, it keeps whatever else a sandbox has put in it.
fn set_name_server() -> io::Result<()> {
    let ours = format!("nameserver {HOST_ADDRESS}");
    let present = if Path::new(RESOLV_CONF).is_file() { fs::read(RESOLV_CONF)? } else { Vec::new() };
    if String::from_utf8_lossy(&present).lines().find(|line| line.starts_with("nameserver")) == Some(&ours) {
        return Ok(());
    }
    replace(RESOLV_CONF, &ours)
}

/// An image has the name of the machine that built it there, which systemd would go by.
fn set_hostname_file() -> io::Result<()> {
    let is_ours =
        Path::new(HOSTNAME_FILE).is_file() && fs::read(HOSTNAME_FILE)?.trim_ascii() == HOSTNAME.as_bytes();
    if is_ours { Ok(()) } else { replace(HOSTNAME_FILE, HOSTNAME) }
}

fn replace(path: &str, line: &str) -> io::Result<()> {
    // Removed first, since a link may lead anywhere. If that fails, the write says why.
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
    fs::write(path, format!("{line}\n"))
}

/// Makes the guest's own names resolve without DNS, on which `sudo` would otherwise wait.
fn complete_hosts() -> io::Result<()> {
    let hosts = match fs::read(HOSTS) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            // It may be a dangling link.
            let _ = fs::remove_file(HOSTS);
            Vec::new()
        }
        hosts => hosts?,
    };
    let missing = missing_hosts(&String::from_utf8_lossy(&hosts));
    if missing.is_empty() {
        return Ok(());
    }
    OpenOptions::new().create(true).append(true).open(HOSTS)?.write_all(missing.as_bytes())
}

/// The text to append to a hosts file. Both families are answered, as resolvers ask for both.
pub(crate) fn missing_hosts(hosts: &str) -> String {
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
