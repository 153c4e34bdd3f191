//! The `aenv` binary: a client for the API, and on Linux a node and the tools for its files.

/// `println!` that fails, and does not panic, when the reader has gone.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write;
        writeln!(std::io::stdout(), $($text)*)
    }};
}

mod client;
#[cfg(host)]
mod host;
mod listing;
mod progress;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// What a shell reports for a program that SIGPIPE ended.
const BROKEN_PIPE: u8 = 141;

/// MicroVM sandboxes that pause, resume and fork, behind E2B's API.
#[derive(Parser)]
#[command(name = "aenv", version)]
struct Cli {
    /// The TOML file of a node [default: /etc/aenv/config.toml, if there is one], or of a gateway
    #[cfg(host)]
    #[arg(long, global = true, env = "AENV_CONFIG_PATH", value_name = "FILE", display_order = 1000)]
    config: Option<std::path::PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Client(client::Command),
    #[cfg(host)]
    #[command(flatten)]
    Host(host::Command),
}

fn main() -> ExitCode {
    client::completion::answer(Cli::command);
    let cli = Cli::parse();
    let result = match cli.command {
        Command::Client(command) => client::run(command),
        #[cfg(host)]
        Command::Host(command) => host::run(command, cli.config.as_deref()),
    };
    result.unwrap_or_else(|error| {
        if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) {
            return ExitCode::from(BROKEN_PIPE);
        }
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_or_aliases_collide() {
        Cli::command().debug_assert();
    }

    #[test]
    fn every_spelling_of_agentenvs_commands_is_taken() {
        for line in [
            "auth",
            "pull i --name n --cpu-count 1 --memory-mb 1 --start-cmd s --ready-cmd r --detach",
            "pull i --cpu 1 --mem 1 --probe 80 --timeout 1",
            "build Dockerfile --name n --cpu 1 --memory 1 --user-image i",
            "start i --cold --secure --timeout 1 -d --cpu-count 1 --mem 1 --disk-mb 1024",
            "exec id -- ls -l",
            "cn id",
            "upload id a b --user u",
            "download id a --user u --force",
            "pause id",
            "resume id --timeout 1",
            "timeout id 1",
            "rm id",
            "ls --output json",
            "snap create id --name n",
            "snapshot ls --sandbox-id id --output table",
            "templates ls --output json",
            "template watch t",
            "template rm t",
            "completion fish",
        ] {
            assert!(Cli::try_parse_from(format!("aenv {line}").split(' ')).is_ok(), "{line}");
        }
    }
}
