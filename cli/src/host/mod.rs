//! The commands that run a node or a gateway, or work on a node's files.

mod exercise;
mod gateway;
mod journal;
mod key;
mod layer;
mod process;
mod serve;
mod setup;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use aenv_node::Config;
use anyhow::Result;
use clap::{Subcommand, ValueEnum};

const USUAL_CONFIG: &str = "/etc/aenv/config.toml";

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Say what this host has, which backends a node gets, and how to get the faster ones
    Doctor(setup::DoctorArgs),
    /// Fetch the guest kernel and build the root filesystem of `base`
    Setup(setup::SetupArgs),
    /// Run a node
    Serve(serve::ServeArgs),
    /// Make, list and revoke a node's API keys, on its host
    #[command(subcommand)]
    Key(key::Command),
    /// Serve the API of many nodes at one address
    Gateway(gateway::GatewayArgs),
    /// Run a scheduler that several gateways share
    Scheduler(gateway::SchedulerArgs),
    /// Read, verify and export a node's journal
    Journal(journal::JournalArgs),
    /// Work on overlaybd layer files
    #[command(subcommand)]
    Layer(layer::Command),
    /// Serve a node's disks and memory images. The node starts this itself
    #[command(hide = true)]
    BlockDaemon { dir: PathBuf },
    /// Hold a node's port. The node starts this itself
    #[command(hide = true)]
    Front { dir: PathBuf },
    /// Find out whether this kernel survives a ublk device. The node starts this itself
    #[command(hide = true)]
    UblkTrial { home: PathBuf },
}

#[derive(ValueEnum, Clone, Copy)]
pub(crate) enum Output {
    Text,
    Json,
}

/// Each command makes its own runtime, since a daemon must start with a single thread.
pub(crate) fn run(command: Command, file: Option<&Path>) -> Result<ExitCode> {
    let config = || Config::load(file.or(Some(Path::new(USUAL_CONFIG)).filter(|usual| usual.exists())));
    match command {
        Command::Doctor(args) => return setup::doctor(&args, &config()?, file),
        Command::Setup(args) => setup::run(&args, &config()?)?,
        Command::Serve(args) => return serve::run(&args, config()?),
        Command::Key(command) => key::run(command, &config()?.api_keys)?,
        Command::Gateway(args) => gateway::gateway(args, file)?,
        Command::Scheduler(args) => gateway::scheduler(args, file)?,
        Command::Journal(args) => journal::run(args, &config()?.home)?,
        Command::Layer(command) => layer::run(command)?,
        Command::BlockDaemon { dir } => aenv_ublkd::run(&dir)?,
        Command::Front { dir } => aenv_front::run(&dir)?,
        Command::UblkTrial { home } => aenv_node::try_ublk(&home)?,
    }
    Ok(ExitCode::SUCCESS)
}
