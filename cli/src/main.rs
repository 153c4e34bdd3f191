//! The `aenv` binary: a node, the tools for its files, and a client for its API.

mod client;
mod gateway;
mod journal;
mod layer;
mod serve;
mod setup;

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::ExitCode;

use aenv_node::Config;
use anyhow::Result;
use clap::{Parser, Subcommand};

/// What a shell reports for a program that SIGPIPE ended.
const BROKEN_PIPE: u8 = 141;

/// MicroVM sandboxes that pause, resume and fork, behind E2B's API.
#[derive(Parser)]
#[command(name = "aenv", version)]
struct Cli {
    /// The configuration of a node, or of a gateway and scheduler: a TOML file
    #[arg(long, global = true, env = "AENV_CONFIG_PATH", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Fetch the guest kernel and build the root filesystem of `base`
    Setup,
    /// Run a node
    Serve(serve::ServeArgs),
    /// Serve the API of many nodes at one address
    Gateway(gateway::GatewayArgs),
    /// Run a scheduler that several gateways share
    Scheduler(gateway::SchedulerArgs),
    #[command(flatten)]
    Client(client::Command),
    /// Read, verify and export a node's journal
    Journal(journal::JournalArgs),
    /// Work on overlaybd layer files
    #[command(subcommand)]
    Layer(layer::Command),
    /// Serve a node's disks and memory images. The node starts this itself
    #[command(hide = true)]
    BlockDaemon { dir: PathBuf },
}

fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) {
            return ExitCode::from(BROKEN_PIPE);
        }
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

/// Each command makes its own runtime, since the block daemon must start with a single thread.
fn run(cli: Cli) -> Result<ExitCode> {
    let config = || Config::load(cli.config.as_deref());
    match cli.command {
        Command::Setup => setup::run(config()?.deps_path())?,
        Command::Serve(args) => serve::run(&args, config()?)?,
        Command::Gateway(args) => gateway::gateway(args, cli.config.as_deref())?,
        Command::Scheduler(args) => gateway::scheduler(args, cli.config.as_deref())?,
        Command::Client(command) => return client::run(command),
        Command::Journal(args) => journal::run(args, config()?.home_path())?,
        Command::Layer(command) => layer::run(command)?,
        Command::BlockDaemon { dir } => aenv_ublkd::run(&dir)?,
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn no_two_flags_or_aliases_collide() {
        Cli::command().debug_assert();
    }
}
