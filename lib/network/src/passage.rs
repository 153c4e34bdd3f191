//! Letting guests' packets through a host's own firewall, where that keeps a chain for others' rules.
//!
//! A packet has to pass every table, so no rule in ours can outvote Docker's or ufw's default of dropping it.
//! Those chains belong to `iptables`, in either of its two back ends, so its programs are what writes to them.

use std::{env, fs, io, process::Command};

use crate::link::PREFIX;

/// The first that exists is used. Docker's comes before ufw's in a packet's way, so a rule there would overrule ufw's.
const CHAINS: [&str; 2] = ["ufw-user-forward", "DOCKER-USER"];
const WAYS: [&str; 2] = ["-i", "-o"];

#[derive(Clone, Copy, Debug, PartialEq, derive_more::Display)]
pub(crate) enum Backend {
    #[display("iptables-nft")]
    Nft,
    #[display("iptables-legacy")]
    Legacy,
}

/// A chain for others' rules that does not end with ours.
#[derive(derive_more::Display)]
#[display("{chain}")]
pub(crate) struct Place {
    backend: Backend,
    chain: &'static str,
    /// After the operator's rules, which may deny guests something.
    position: usize,
    /// Those of ours that it has, ahead of one of the operator's or twice.
    misplaced: Vec<&'static str>,
}

impl Backend {
    /// Asking the old one would load it.
    pub(crate) fn is_in_use(self) -> bool {
        let tables = || fs::read_to_string("/proc/thread-self/net/ip_tables_names").unwrap_or_default();
        self == Self::Nft || tables().lines().any(|it| it == "filter")
    }

    fn run(self, arguments: &[&str]) -> io::Result<String> {
        let (mut command, mut path) =
            (Command::new(self.to_string()), env::var_os("PATH").unwrap_or_default());
        // `su` without a login leaves these out.
        path.push(":/usr/sbin:/sbin");
        command.env("PATH", path);
        let output = command.args(["--wait", "1"]).args(arguments).output()?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() {
            Ok(text(&output.stdout))
        } else {
            Err(io::Error::other(text(&output.stderr)))
        }
    }

    /// A firewall that forwards by default needs none. Without the program, or such a chain, there is none.
    pub(crate) fn place(self) -> Option<Place> {
        let list = |chain| self.run(&["--list-rules", chain]).ok();
        if !self.is_in_use() || !list("FORWARD")?.starts_with("-P FORWARD DROP") {
            return None;
        }
        let (chain, listing) = CHAINS.into_iter().find_map(|chain| Some((chain, list(chain)?)))?;
        let rules = listing.lines().filter_map(|line| line.strip_prefix("-A ")?.strip_prefix(chain));
        // Docker before 28 ends its chain so.
        let reached = rules.take_while(|it| *it != " -j RETURN");
        let ours = |rule: &str| WAYS.into_iter().find(|way| rule == format!(" {way} {PREFIX}+ -j ACCEPT"));
        let found = Vec::from_iter(reached.map(ours));
        let misplaced = Vec::from_iter(found.iter().flatten().copied());
        let is_right = found.ends_with(&WAYS.map(Some)) && misplaced.len() == WAYS.len();
        (!is_right).then_some(Place { backend: self, chain, position: found.len() + 1, misplaced })
    }
}

impl Place {
    /// What comes in unasked is still dropped, by our own table.
    pub(crate) fn open(&self) -> io::Result<()> {
        let (position, links) = (self.position.to_string(), format!("{PREFIX}+"));
        let change =
            |how: &[&str], way| self.backend.run(&[how, &[way, &links, "-j", "ACCEPT"]].concat()).map(drop);
        WAYS.into_iter().rev().try_for_each(|way| change(&["-I", self.chain, &position], way))?;
        // This deletes the first that matches.
        self.misplaced.iter().try_for_each(|way| change(&["-D", self.chain], way))
    }
}
