//! What differs between the server in a guest and the server on a host's loopback interface.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::time::Duration;

use aenv_protocol::agent::{CONTROL_PORT, ENVD_PORT, GUEST_ADDRESS, HOST_ADDRESS};
use anyhow::{Context, Result, bail};

pub(crate) const USAGE: &str = "\
aenv-guest runs as /init in a sandbox. To serve envd on this machine's loopback interface:

  aenv-guest local [--envd-port PORT] [--control-port PORT] [--identity FILE]
                   [--accounts DIR] [--kernel-log FILE] [--stall-ms MS]
                   [--devices DIR] [--login-hook DIR]";

/// A tmpfs of its own, which only root writes to, so that a full disk cannot fail a resume. It is
/// below `/dev`, where no image has files.
pub(crate) const STATE_DIR: &str = "/dev/.aenv";
pub(crate) const IDENTITY_FILE: &str = "/dev/.aenv/identity.json";

pub(crate) struct Settings {
    /// Whether the machine is ours, so that its clock and random generator are ours to set.
    pub(crate) in_guest: bool,
    pub(crate) envd: SocketAddrV4,
    pub(crate) control: SocketAddrV4,
    /// The only address that may connect to `control`.
    pub(crate) node: Ipv4Addr,
    /// Where the identity outlives the server.
    pub(crate) identity: Option<PathBuf>,
    /// The directory that holds `passwd` and `group`.
    pub(crate) accounts: PathBuf,
    /// Where the kernel reports the victims of its OOM killer.
    pub(crate) kernel_log: Option<PathBuf>,
    /// The directory that holds the drives' devices, `vdb` and so on.
    pub(crate) devices: Option<PathBuf>,
    /// The directory for the script by which `PATH` holds in login shells. In a guest it takes no
    /// new file once the server has started.
    pub(crate) login_hook: Option<PathBuf>,
    /// How long a reader that takes nothing may hold up a process.
    pub(crate) stall: Duration,
}

impl Settings {
    pub(crate) fn guest() -> Self {
        Self {
            in_guest: true,
            envd: SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, ENVD_PORT),
            control: SocketAddrV4::new(GUEST_ADDRESS, CONTROL_PORT),
            node: HOST_ADDRESS,
            identity: Some(IDENTITY_FILE.into()),
            accounts: "/etc".into(),
            kernel_log: Some("/dev/kmsg".into()),
            devices: Some("/dev".into()),
            login_hook: Some(STATE_DIR.into()),
            stall: Duration::from_secs(15),
        }
    }

    pub(crate) fn local(options: &[&str]) -> Result<Self> {
        let mut settings = Self {
            in_guest: false,
            envd: SocketAddrV4::new(Ipv4Addr::LOCALHOST, ENVD_PORT),
            control: SocketAddrV4::new(Ipv4Addr::LOCALHOST, CONTROL_PORT),
            node: Ipv4Addr::LOCALHOST,
            identity: None,
            kernel_log: None,
            devices: None,
            login_hook: None,
            ..Self::guest()
        };
        for option in options.chunks(2) {
            let invalid = || format!("invalid option `{}`", option.join(" "));
            match *option {
                ["--envd-port", port] => settings.envd.set_port(port.parse().with_context(invalid)?),
                ["--control-port", port] => settings.control.set_port(port.parse().with_context(invalid)?),
                ["--identity", file] => settings.identity = Some(file.into()),
                ["--accounts", dir] => settings.accounts = dir.into(),
                ["--kernel-log", file] => settings.kernel_log = Some(file.into()),
                ["--devices", dir] => settings.devices = Some(dir.into()),
                ["--login-hook", dir] => settings.login_hook = Some(dir.into()),
                ["--stall-ms", ms] => {
                    settings.stall = Duration::from_millis(ms.parse().with_context(invalid)?)
                }
                _ => bail!("{}\n\n{USAGE}", invalid()),
            }
        }
        Ok(settings)
    }
}
