//! The commands that talk to a node over HTTP, as any E2B client does.

mod api;
mod body;
pub(crate) mod completion;
mod credentials;
mod dockerfile;
mod envd;
mod exec;
mod ids;
mod image;
mod kill;
mod metadata;
mod node;
mod sandbox;
mod shell;
mod snapshot;
mod template;
mod terminal;
mod transfer;

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

use self::api::Api;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Save a node's URL and API key for the other commands
    Auth,
    #[command(flatten)]
    Sandbox(sandbox::Command),
    #[command(flatten)]
    Transfer(transfer::Command),
    /// Create, list and delete snapshots
    #[command(subcommand, visible_alias = "snap")]
    Snapshot(snapshot::Command),
    #[command(flatten)]
    Template(template::Command),
    #[command(flatten)]
    Image(image::Command),
    /// List and drain the nodes behind a gateway, and move sandboxes between them
    #[command(subcommand)]
    Node(node::Command),
    /// Print the script that completes commands and IDs: source <(aenv completion bash)
    Completion {
        #[arg(value_parser = ["bash", "zsh", "fish"])]
        shell: String,
    },
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    let api = || Api::new(&credentials::load()?);
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        match command {
            Command::Auth => credentials::ask_and_save()?,
            Command::Sandbox(command) => return sandbox::run(&api()?, command).await,
            Command::Transfer(command) => transfer::run(&api()?, command).await?,
            Command::Completion { shell } => completion::print_script(&shell)?,
            Command::Snapshot(command) => snapshot::run(&api()?, command).await?,
            Command::Template(command) => template::run(api, command).await?,
            Command::Image(command) => image::run(&api()?, command).await?,
            Command::Node(command) => node::run(&api()?, command).await.map_err(node::hint)?,
        }
        Ok(ExitCode::SUCCESS)
    })
}
