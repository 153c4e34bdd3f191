//! Letting guests' packets through a host's own firewall, where that keeps a chain for others' rules.
//!
//! A packet has to pass every table, so no rule in ours can outvote Docker's or ufw's default of dropping it.
//! Those chains belong to `iptables`, in either of its two back ends, so its programs are what writes to them.

use std::{fs, io, process::Command};

use crate::{FORKING, link::PREFIX};

/// Docker's, and ufw's.
const CHAINS: [&str; 2] = ["DOCKER-USER", "ufw-user-forward"];

#[derive(Clone, Copy, Debug, PartialEq, derive_more::Display)]
pub(crate) enum Backend {
    #[display("iptables-nft")]
    Nft,
    #[display("iptables-legacy")]
    Legacy,
}

/// A chain for others' rules that lacks one of ours.
#[derive(derive_more::Display)]
#[display("{chain}")]
pub(crate) struct Place {
    backend: Backend,
    chain: &'static str,
    /// After the operator's rules, which may deny guests something.
    position: usize,
    lacking: Vec<&'static str>,
}

impl Backend {
    /// Asking the old one would load it.
    pub(crate) fn is_in_use(self) -> bool {
        let tables = || fs::read_to_string("/proc/thread-self/net/ip_tables_names").unwrap_or_default();
        self == Self::Nft || tables().lines().any(|it| it == "filter")
    }

    fn run(self, arguments: &[&str]) -> io::Result<String> {
        let mut command = Command::new(self.to_string());
        command
            .args(["--wait", "5"])
            .args(arguments)
            .stdout(std::process::Stdio::piped())
            .stderr(std::process::Stdio::piped());
        let child = {
            let _forking = FORKING.read();
            command.spawn()?
        };
        let output = child.wait_with_output()?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() {
            Ok(text(&output.stdout))
        } else {
            Err(io::Error::other(text(&output.stderr)))
        }
    }

    /// Without the program, or the chain, there is no place.
    pub(crate) fn places(self) -> impl Iterator<Item = Place> {
        CHAINS.into_iter().filter(move |_| self.is_in_use()).filter_map(move |chain| {
            let listing = self.run(&["--list-rules", chain]).ok()?;
            let rules = Vec::from_iter(
                listing.lines().filter_map(|line| line.strip_prefix("-A ")?.strip_prefix(chain)),
            );
            let is_lacking = |way: &&str| !rules.contains(&&*format!(" {way} {PREFIX}+ -j ACCEPT"));
            let lacking = Vec::from_iter(["-i", "-o"].into_iter().filter(is_lacking));
            // Docker before 28 ends its chain so.
            let position = 1 + rules.iter().position(|it| *it == " -j RETURN").unwrap_or(rules.len());
            (!lacking.is_empty()).then_some(Place { backend: self, chain, position, lacking })
        })
    }
}

impl Place {
    /// What comes in unasked is still dropped, by our own table.
    pub(crate) fn open(&self) -> io::Result<()> {
        let (position, links) = (self.position.to_string(), format!("{PREFIX}+"));
        let insert = |way: &&str| {
            self.backend.run(&["-I", self.chain, &position, way, &links, "-j", "ACCEPT"]).map(drop)
        };
        self.lacking.iter().try_for_each(insert)
    }
}
