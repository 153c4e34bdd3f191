//! `aenv upload` and `aenv download`: files, directories and links, with their modes but not their owners or times.
//!
//! A directory goes as one archive. A snapshot keeps the agent that it was made with, so if that has no route for
//! archives, it goes a file at a time.

mod archive;
mod download;
mod drafts;
mod upload;

use std::path::PathBuf;

use aenv_protocol::api::{SandboxState, routes::escape};
use aenv_protocol::envd::filesystem::{EntryInfo, StatRequest, StatResponse};
use anyhow::{Context, Result, ensure};
use clap::Subcommand;

use super::{
    api::{Api, if_found},
    completion,
    envd::Envd,
    ids, sandbox,
};

const FILES: &str = "/files";
const ARCHIVE: &str = "/aenv/archive";
/// The bits of a mode that are kept. The others would lend the powers of an owner that the file did not have.
const PERMISSIONS: u32 = 0o777;
const OLD_AGENT: &str = "which the sandbox's agent is too old to copy: build its template again, or use tar";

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

fn route(envd: Envd, service: &str, path: &str) -> String {
    let user = envd.user.map(|user| format!("&username={}", escape(user)));
    format!("{service}?path={}{}", escape(path), user.unwrap_or_default())
}
