//! `aenv node`: a cluster's nodes, through its gateway.

use aenv_protocol::api::{DrainLine, MoveTarget, NoParameters, routes, word};
use anyhow::{Context, Result, bail};
use clap::Subcommand;

use super::{api::Api, body::Lines, completion, ids};
use crate::{listing::Listing, progress};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List the nodes
    #[command(visible_alias = "ls")]
    List(Listing),
    /// Give a node nothing new, and move all its sandboxes to the others
    Drain { node: String },
    /// Let a drained node take new sandboxes again
    Undrain { node: String },
    /// Move a sandbox to another node. It stays running or paused
    Move {
        #[arg(add = completion::sandboxes(None))]
        id: String,
        /// Its new node [default: the scheduler's choice]
        node: Option<String>,
    },
}

pub(super) async fn run(api: &Api, command: Command) -> Result<()> {
    match command {
        Command::List(listing) => {
            let headings = ["ID", "URL", "STATE", "RUNNING", "PAUSED", "MEM (MiB)", "RELEASE"];
            listing.print(&api.call(routes::ListFleet, &[], &NoParameters {}).await?, headings, |it| {
                [
                    it.id.clone(),
                    it.url.clone(),
                    word(&it.state),
                    format!("{}/{}", it.running, it.max_running),
                    it.paused.to_string(),
                    format!("{}/{}", it.memory_mb, it.max_memory_mb),
                    it.release.clone(),
                ]
            })?;
        }
        Command::Drain { node } => drain(api, &node).await?,
        Command::Undrain { node } => {
            api.call(routes::Undrain, &[&node], &NoParameters {}).await?;
            say!("Node {node} takes new sandboxes")?;
        }
        Command::Move { id, node } => {
            let (id, target) = (ids::sandbox(api, &id).await?, MoveTarget { node });
            // A move takes as long as its upload.
            let moved =
                progress::during("Moving", api.wait_for(routes::MoveSandbox, &[&id], &target)).await?;
            say!("Moved {id} to node {}", moved.to)?;
        }
    }
    Ok(())
}

async fn drain(api: &Api, node: &str) -> Result<()> {
    const CUT: &str = "the drain was cut off: the node is still draining, and it is safe to ask again";
    let mut lines = Lines::of(api.stream(routes::Drain, &[node], &NoParameters {}, None).await?);
    loop {
        match lines.next().await.context(CUT)? {
            DrainLine::Drained { drained, moved } => {
                return Ok(say!("Drained node {drained}: {moved} moved")?);
            }
            DrainLine::Failed { error } => bail!("the node is not empty: {error}"),
            DrainLine::Stuck { sandbox_id, left, failure } => {
                eprintln!("Cannot move {sandbox_id} ({left} left): {failure}")
            }
            DrainLine::Moved { sandbox_id, left, to } => {
                eprintln!("Moved {sandbox_id} to node {to} ({left} left)")
            }
            DrainLine::Waiting { waiting_for } => eprintln!("Waiting for {waiting_for}"),
        }
    }
}

/// A node has none of these routes.
pub(super) fn hint(error: anyhow::Error) -> anyhow::Error {
    if error.to_string().contains("there is no route") {
        return error.context("`aenv node` needs the URL of a gateway");
    }
    error
}
