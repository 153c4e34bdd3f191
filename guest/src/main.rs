//! The agent inside each VM: one static binary that is both init and E2B's envd.
//!
//! ```text
//! /init (PID 1): boots, reaps orphans, restarts the server
//!   `- aenv-agent serve: envd on 49983, the node's control protocol on 49982
//!        `- commands, each in a session of its own
//! ```
//!
//! The server is apart from PID 1 so that its death is not the sandbox's. `aenv-guest local` runs
//! the server alone on a host's loopback interface, for tests. The kernel runs the same binary to load
//! a module.

mod accounts;
mod agent;
mod build;
mod control;
mod disks;
mod envd;
mod files;
mod filesystem;
mod history;
mod identity;
mod init;
mod metrics;
mod modules;
mod probe;
mod process;
mod rpc;
mod server;
mod settings;
mod setup;
mod sys;
mod systemd;
mod tunnel;
mod web;

use anyhow::{Result, bail};

use crate::settings::Settings;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    match args[..] {
        // The kernel passes init whatever it does not understand on its command line.
        ["/init", ..] if std::process::id() == 1 => init::run(),
        [init::SERVER_NAME, "serve"] => server::run(Settings::guest()),
        [init::SERVER_NAME, init::handover::SUPERVISE, server] => match init::handover::watch(server)? {},
        [modules::load::HELPER, "-q", "--", name] => modules::load::run(name),
        _ if args == aenv_protocol::step::PROGRAM => build::main(),
        [_, "local", ref options @ ..] => server::run(Settings::local(options)?),
        _ => bail!(settings::USAGE),
    }
}
