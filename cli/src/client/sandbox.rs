//! The commands that act on sandboxes.

use std::process::ExitCode;

use aenv_protocol::rest::{
    ForkResult, Lifetime, ListedSandbox, NewForks, NewSandbox, Rewind, Sandbox, SandboxState,
};
use anyhow::{Result, ensure};
use clap::Subcommand;
use serde_json::json;

use super::api::{Api, escape};
use super::listing::Listing;
use super::{exec, image, shell};

const DEFAULT_TIMEOUT: u32 = 300;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Start a sandbox and open a shell in it
    Start {
        /// A template or snapshot, or with --cold an image
        #[arg(default_value = "base")]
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
        cold: image::Cold,
    },
    /// Run a command in a sandbox, and exit with its status
    Exec {
        id: String,
        /// The program and its arguments. No shell reads them
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// List running and paused sandboxes
    #[command(visible_alias = "ls")]
    List(Listing),
    /// Save a sandbox's memory and disk, and stop its VM
    Pause { id: String },
    /// Wake a paused sandbox
    Resume {
        id: String,
        /// Seconds until it expires
        #[arg(long, default_value_t = DEFAULT_TIMEOUT, value_name = "SECS")]
        timeout: u32,
    },
    /// Clone a running or paused sandbox, and print the clones' IDs
    Fork {
        id: String,
        /// How many clones
        #[arg(short = 'n', long, default_value_t = 1)]
        count: u32,
        /// Seconds until they expire
        #[arg(long, default_value_t = DEFAULT_TIMEOUT, value_name = "SECS")]
        timeout: u32,
    },
    /// Take a sandbox back to one of its snapshots, keeping its ID and token
    Rewind { id: String, snapshot: String },
    /// Set the seconds from now until a sandbox expires
    Timeout { id: String, secs: u32 },
    /// Kill a sandbox, running or paused
    #[command(visible_alias = "rm")]
    Delete { id: String },
}

pub(super) async fn run(api: &Api, command: Command) -> Result<ExitCode> {
    match command {
        Command::Start { target, timeout, detach, secure: _, cold } => {
            let sandbox = match cold.is_wanted() {
                true => cold.start(api, &target, timeout).await?,
                false => create(api, target, timeout).await?,
            };
            if !detach {
                say!("Started sandbox {}", sandbox.sandbox_id)?;
                return shell::run(api, &sandbox, timeout).await;
            }
            say!("{}", sandbox.sandbox_id)?;
        }
        Command::Exec { id, command } => return exec::run(api, &id, command).await,
        Command::List(listing) => list(api, &listing).await?,
        Command::Pause { id } => {
            api.post::<()>(&(path(&id) + "/pause"), &json!({})).await?;
            say!("Paused {id}")?;
        }
        Command::Resume { id, timeout } => {
            connect(api, &id, timeout).await?;
            say!("Resumed {id}")?;
        }
        Command::Fork { id, count, timeout } => fork(api, &id, count, timeout).await?,
        Command::Rewind { id, snapshot } => {
            let body = Rewind { snapshot_id: snapshot, ..Rewind::default() };
            let route = format!("/aenv{}/rewind", path(&id));
            api.post::<()>(&route, &body).await?;
            say!("Rewound {id} to {}", body.snapshot_id)?;
        }
        Command::Timeout { id, secs } => {
            let route = path(&id) + "/timeout";
            api.post::<()>(&route, &lifetime(secs)).await?;
            say!("Timeout for {id} set to {secs}s")?;
        }
        Command::Delete { id } => {
            api.delete(&path(&id)).await?;
            say!("Deleted sandbox {id}")?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub(super) fn path(id: &str) -> String {
    format!("/sandboxes/{}", escape(id))
}

/// Neither wakes the sandbox nor extends its life.
pub(super) async fn get(api: &Api, id: &str) -> Result<ListedSandbox> {
    api.get(&path(id)).await
}

/// Leaves the sandbox running, with at least `timeout` seconds to live.
pub(super) async fn connect(api: &Api, id: &str, timeout: u32) -> Result<Sandbox> {
    api.post(&(path(id) + "/connect"), &lifetime(timeout)).await
}

fn lifetime(seconds: u32) -> Lifetime {
    Lifetime { timeout: Some(seconds.into()), ..Lifetime::default() }
}

async fn create(api: &Api, template_id: String, timeout: u32) -> Result<Sandbox> {
    let body = NewSandbox { template_id, timeout: Some(timeout.into()), ..NewSandbox::default() };
    api.post("/v2/sandboxes", &body).await
}

async fn fork(api: &Api, id: &str, count: u32, timeout: u32) -> Result<()> {
    let body = NewForks { count: Some(count.into()), timeout: Some(timeout.into()), ..NewForks::default() };
    let results: Vec<ForkResult> = api.post(&format!("/aenv{}/fork", path(id)), &body).await?;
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

async fn list(api: &Api, listing: &Listing) -> Result<()> {
    let sandboxes: Vec<ListedSandbox> = api.list("/v2/sandboxes", &[]).await?;
    let headings = ["SANDBOX ID", "TEMPLATE", "STATE", "CPU", "MEM (MiB)", "DISK (MiB)", "STARTED"];
    listing.print(&sandboxes, headings, |listed| {
        let sandbox = &listed.sandbox;
        let template = sandbox.alias.as_ref().unwrap_or(&sandbox.template_id);
        let state = match listed.state {
            SandboxState::Running => "running",
            SandboxState::Paused => "paused",
        };
        [
            sandbox.sandbox_id.clone(),
            template.clone(),
            state.to_owned(),
            sandbox.cpu_count.to_string(),
            sandbox.memory_mb.to_string(),
            listed.disk_size_mb.to_string(),
            format!("{:.0}", listed.started_at),
        ]
    })
}
