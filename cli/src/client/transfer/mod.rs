//! `aenv upload` and `aenv download`: files and directories, without their modes, owners or times.
//!
//! Each first lists all that it would copy, so a link or a file in the way stops it before it has begun.

mod download;
mod upload;

use std::path::PathBuf;

use aenv_protocol::api::{SandboxState, routes::escape};
use aenv_protocol::envd::filesystem::{EntryInfo, StatRequest, StatResponse};
use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use indicatif::ProgressBar;

use super::{
    api::{Api, if_found},
    completion,
    envd::Envd,
    ids, sandbox,
};
use crate::progress;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Copy a file or a directory into a sandbox
    Upload {
        #[arg(add = completion::sandboxes(Some(SandboxState::Running)))]
        id: String,
        local: PathBuf,
        /// If it ends in / or is a directory, the copy goes inside. Absolute for a directory
        remote: String,
        /// Who owns it, and whose home a relative path starts in. For a single file
        #[arg(long)]
        user: Option<String>,
    },
    /// Copy a file or a directory out of a sandbox
    Download {
        #[arg(add = completion::sandboxes(Some(SandboxState::Running)))]
        id: String,
        /// Absolute for a directory
        remote: String,
        /// If it ends in / or is a directory, the copy goes inside
        #[arg(default_value = ".")]
        local: PathBuf,
        /// Whose home a relative path starts in. For a single file
        #[arg(long)]
        user: Option<String>,
        /// Replace files that are there
        #[arg(long)]
        force: bool,
    },
}

/// One file or directory to copy.
struct Item {
    local: PathBuf,
    remote: String,
    /// Absent for a directory.
    bytes: Option<u64>,
}

pub(super) async fn run(api: &Api, command: Command) -> Result<()> {
    let (Command::Upload { id, user, .. } | Command::Download { id, user, .. }) = &command;
    let id = ids::sandbox(api, id).await?;
    let sandbox = sandbox::running(api, &id).await?;
    let envd = Envd { api, sandbox: &sandbox, user: user.as_deref() };
    match &command {
        Command::Upload { local, remote, .. } => {
            let remote = upload::run(envd, local, remote).await?;
            say!("Uploaded {} to {id}:{remote}", local.display())?;
        }
        Command::Download { remote, local, force, .. } => {
            let local = download::run(envd, remote, local, *force).await?;
            say!("Downloaded {id}:{remote} to {}", local.display())?;
        }
    }
    Ok(())
}

fn check_directory(envd: Envd, remote: &str) -> Result<()> {
    ensure!(
        remote.starts_with('/'),
        "a directory needs an absolute path in the sandbox, and {remote:?} is not one"
    );
    ensure!(envd.user.is_none(), "--user is for single files");
    Ok(())
}

async fn stat(envd: Envd<'_>, path: &str) -> Result<Option<EntryInfo>> {
    let answer = envd.call("filesystem.Filesystem/Stat", &StatRequest { path: path.into() }).await;
    let entry = |found: StatResponse| found.entry.context("the sandbox did not describe the file");
    if_found(answer)?.map(entry).transpose()
}

fn inside(directory: &str, name: &str) -> String {
    format!("{}/{name}", directory.trim_end_matches('/'))
}

fn file_route(envd: Envd, path: &str) -> String {
    let user = envd.user.map(|user| format!("&username={}", escape(user)));
    format!("/files?path={}{}", escape(path), user.unwrap_or_default())
}

fn bar(items: &[Item], stage: &str) -> ProgressBar {
    let sizes = Vec::from_iter(items.iter().filter_map(|item| item.bytes));
    let bar =
        progress::bar(&format!("{} file{}", sizes.len(), if sizes.len() == 1 { "" } else { "s" }), stage);
    bar.set_length(sizes.into_iter().fold(0, u64::saturating_add));
    bar
}
