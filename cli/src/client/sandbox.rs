//! The commands that act on sandboxes.

use std::process::ExitCode;

use aenv_protocol::api::{
    Commas, Extension, ForkResult, Int, ListedSandbox, NewForks, NewSandbox, NewTimeout, ResumeOptions,
    Rewind, Sandbox, SandboxFilter, SandboxOptions, SandboxState, Timeout, routes, word,
};
use anyhow::{Result, ensure};
use clap::Subcommand;

use super::api::Api;
use super::kill::Kill;
use super::metadata::Metadata;
use super::shell::{self, Shell};
use super::{completion, exec, ids, image};
use crate::{listing::Listing, progress::during};

const DEFAULT_TIMEOUT: u32 = 300;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Start a sandbox and open a shell in it
    Start {
        /// A template or snapshot, or with --cold an image
        #[arg(default_value = "base", add = completion::templates())]
        target: String,
        /// Seconds until the sandbox expires, counted from when the shell closes
        #[arg(long, default_value_t = DEFAULT_TIMEOUT, value_name = "SECS")]
        timeout: u32,
        /// Print the sandbox's ID and open no shell
        #[arg(short, long)]
        detach: bool,
        /// Require an access token, which every sandbox started here does anyway
        #[arg(long)]
        secure: bool,
        #[command(flatten)]
        metadata: Metadata,
        #[command(flatten)]
        cold: image::Cold,
    },
    /// Open a shell in a sandbox, which is resumed if it is paused. Enter ~ . leaves the shell running
    #[command(visible_alias = "cn")]
    Connect {
        #[arg(add = completion::sandboxes(None))]
        id: String,
        /// Seconds until the sandbox expires at the earliest, counted from when the shell closes
        #[arg(long, default_value_t = DEFAULT_TIMEOUT, value_name = "SECS")]
        timeout: u32,
        /// Go back to a shell that was left running [default: the latest]
        #[arg(short, long, value_name = "PID", require_equals = true)]
        reattach: Option<Option<u32>>,
    },
    /// Run a command in a sandbox, and exit with its status
    Exec {
        #[arg(add = completion::sandboxes(Some(SandboxState::Running)))]
        id: String,
        /// The program and its arguments. No shell reads them
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// List running and paused sandboxes
    #[command(visible_alias = "ls")]
    List {
        #[command(flatten)]
        metadata: Metadata,
        /// Only those in this state
        #[arg(long, value_parser = ["running", "paused"])]
        state: Option<String>,
        #[command(flatten)]
        listing: Listing,
    },
    /// Save a sandbox's memory and disk, and stop its VM
    Pause {
        #[arg(add = completion::sandboxes(Some(SandboxState::Running)))]
        id: String,
    },
    /// Wake a paused sandbox
    Resume {
        #[arg(add = completion::sandboxes(Some(SandboxState::Paused)))]
        id: String,
        /// Seconds until it expires
        #[arg(long, default_value_t = DEFAULT_TIMEOUT, value_name = "SECS")]
        timeout: u32,
    },
    /// Clone a running or paused sandbox, and print the clones' IDs
    Fork {
        #[arg(add = completion::sandboxes(None))]
        id: String,
        /// How many clones
        #[arg(short = 'n', long, default_value_t = 1)]
        count: u32,
        /// Seconds until they expire
        #[arg(long, default_value_t = DEFAULT_TIMEOUT, value_name = "SECS")]
        timeout: u32,
    },
    /// Take a sandbox back to one of its snapshots, keeping its ID and token
    Rewind {
        #[arg(add = completion::sandboxes(None))]
        id: String,
        #[arg(add = completion::templates())]
        snapshot: String,
    },
    /// Set the seconds from now until a sandbox expires
    Timeout {
        #[arg(add = completion::sandboxes(Some(SandboxState::Running)))]
        id: String,
        secs: u32,
    },
    /// Kill sandboxes, running or paused: by ID, or all that have some metadata
    #[command(visible_aliases = ["rm", "kill"])]
    Delete(Kill),
}

impl Command {
    /// The one sandbox that it is about.
    fn id(&mut self) -> Option<&mut String> {
        match self {
            Self::Connect { id, .. }
            | Self::Exec { id, .. }
            | Self::Pause { id }
            | Self::Resume { id, .. }
            | Self::Fork { id, .. }
            | Self::Rewind { id, .. }
            | Self::Timeout { id, .. } => Some(id),
            Self::Start { .. } | Self::List { .. } | Self::Delete(_) => None,
        }
    }
}

pub(super) async fn run(api: &Api, mut command: Command) -> Result<ExitCode> {
    if let Some(id) = command.id() {
        *id = ids::sandbox(api, id).await?;
    }
    match command {
        Command::Start { target, timeout, detach, secure: _, metadata, cold } => {
            let (metadata, expiry) = (metadata.into_map(), Some(Timeout(timeout.into())));
            let options = SandboxOptions { metadata, timeout: expiry, ..SandboxOptions::default() };
            let sandbox = match cold.cold {
                true => cold.start(api, &target, options).await?,
                false => during("Starting", create(api, &target, options)).await?,
            };
            if !detach {
                say!("Started sandbox {}", sandbox.sandbox_id)?;
                return shell::run(api, &sandbox, timeout, Shell::New).await;
            }
            say!("{}", sandbox.sandbox_id)?;
        }
        Command::Connect { id, timeout, reattach } => {
            let sandbox = during("Resuming", connect(api, &id, timeout)).await?;
            let shell = reattach.map_or(Shell::New, |pid| pid.map_or(Shell::Latest, Shell::Pid));
            return shell::run(api, &sandbox, timeout, shell).await;
        }
        Command::Exec { id, command } => return exec::run(api, &id, command).await,
        Command::List { metadata, state, listing } => {
            let state =
                state.map(|it| if it == "paused" { SandboxState::Paused } else { SandboxState::Running });
            let filter = SandboxFilter { state: state.map(|it| Commas(vec![it])), ..metadata.filter() };
            list(api, &filter, &listing).await?;
        }
        Command::Pause { id } => {
            during("Pausing", api.call(routes::Pause, &[&id], &<_>::default())).await?;
            say!("Paused {id}")?;
        }
        Command::Resume { id, timeout } => {
            during("Resuming", connect(api, &id, timeout)).await?;
            say!("Resumed {id}")?;
        }
        Command::Fork { id, count, timeout } => fork(api, &id, count, timeout).await?,
        Command::Rewind { id, snapshot } => {
            let body = Rewind { snapshot_id: ids::template(api, &snapshot).await? };
            during("Rewinding", api.call(routes::RewindSandbox, &[&id], &body)).await?;
            say!("Rewound {id} to {}", body.snapshot_id)?;
        }
        Command::Timeout { id, secs } => {
            api.call(routes::SetTimeout, &[&id], &NewTimeout { timeout: secs.into() }).await?;
            say!("Timeout for {id} set to {secs}s")?;
        }
        Command::Delete(kill) => kill.run(api).await?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Neither wakes the sandbox nor extends its life.
pub(super) async fn get(api: &Api, id: &str) -> Result<ListedSandbox> {
    Ok(api.call(routes::GetSandbox, &[id], &()).await?.listed)
}

/// A sandbox that runs, with its token.
pub(super) async fn running(api: &Api, id: &str) -> Result<Sandbox> {
    let listed = get(api, id).await?;
    ensure!(listed.state == SandboxState::Running, "sandbox {id} is paused: run `aenv resume {id}`");
    Ok(listed.sandbox)
}

/// Leaves the sandbox running, with at least `timeout` seconds to live.
pub(super) async fn connect(api: &Api, id: &str, timeout: u32) -> Result<Sandbox> {
    let options = ResumeOptions { timeout: Some(Extension(timeout.into())), ..ResumeOptions::default() };
    api.call(routes::ConnectV1, &[id], &options).await
}

async fn create(api: &Api, template: &str, options: SandboxOptions) -> Result<Sandbox> {
    let template_id = ids::template(api, template).await?;
    api.call(routes::Create, &[], &NewSandbox { template_id, options }).await
}

async fn fork(api: &Api, id: &str, count: u32, timeout: u32) -> Result<()> {
    let body = NewForks { count: Some(Int(count)), timeout: Some(Timeout(timeout.into())) };
    let results = during("Forking", api.call(routes::ForkAny, &[id], &body)).await?;
    let mut failed = 0;
    for result in results {
        match result {
            ForkResult::Sandbox(child) => say!("{}", child.sandbox_id)?,
            ForkResult::Error(error) => {
                failed += 1;
                eprintln!("HTTP {}: {}", error.code, error.message);
            }
        }
    }
    ensure!(failed == 0, "{failed} of {count} clones did not start");
    Ok(())
}

async fn list(api: &Api, filter: &SandboxFilter, listing: &Listing) -> Result<()> {
    let sandboxes = api.list(routes::ListSandboxes, filter).await?;
    let headings = ["SANDBOX ID", "TEMPLATE", "STATE", "CPU", "MEM (MiB)", "DISK (MiB)", "STARTED"];
    listing.print(&sandboxes, headings, |listed| {
        let sandbox = &listed.sandbox;
        [
            sandbox.sandbox_id.clone(),
            sandbox.alias.as_ref().unwrap_or(&sandbox.template_id).clone(),
            word(&listed.state),
            sandbox.cpu_count.to_string(),
            sandbox.memory_mb.to_string(),
            listed.disk_size_mb.to_string(),
            format!("{:.0}", listed.started_at),
        ]
    })
}
