//! `aenv snapshot`.

use aenv_protocol::api::{NewSnapshot, SandboxState, SnapshotFilter, routes};
use anyhow::Result;
use clap::Subcommand;

use super::api::Api;
use super::{completion, ids};
use crate::{listing::Listing, progress::during};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Save a sandbox's memory and disk as a template. The sandbox runs on
    Create {
        #[arg(add = completion::sandboxes(Some(SandboxState::Running)))]
        id: String,
        /// A name to start it by
        #[arg(long)]
        name: Option<String>,
    },
    /// List snapshots
    #[command(visible_alias = "ls")]
    List {
        /// Only those taken of this sandbox
        #[arg(long, value_name = "ID", add = completion::sandboxes(None))]
        sandbox_id: Option<String>,
        #[command(flatten)]
        listing: Listing,
    },
    /// Delete a snapshot, by its ID or name
    #[command(visible_alias = "rm")]
    Delete {
        #[arg(add = completion::templates())]
        snapshot: String,
    },
}

pub(super) async fn run(api: &Api, command: Command) -> Result<()> {
    match command {
        Command::Create { id, name } => {
            let body = NewSnapshot { name, ..NewSnapshot::default() };
            let id = ids::sandbox(api, &id).await?;
            let snapshot = during("Saving", api.call(routes::TakeSnapshot, &[&id], &body)).await?;
            say!("Created snapshot {}", snapshot.snapshot_id)?;
            snapshot.image_ref.map_or(Ok(()), |image| say!("Image: {image}"))?;
        }
        Command::List { sandbox_id, listing } => {
            let sandbox_id = ids::sandboxes(api, sandbox_id.as_slice()).await?.pop();
            let snapshots =
                api.list(routes::ListSnapshots, &SnapshotFilter { sandbox_id, ..<_>::default() }).await?;
            listing.print(&snapshots, ["SNAPSHOT ID", "NAMES", "IMAGE REF"], |it| {
                [it.snapshot_id.clone(), it.names.join(", "), it.image_ref.clone().unwrap_or_default()]
            })?;
        }
        Command::Delete { snapshot } => {
            let snapshot = ids::template(api, &snapshot).await?;
            api.call(routes::DeleteTemplate, &[&snapshot], &()).await?;
            say!("Deleted snapshot {snapshot}")?;
        }
    }
    Ok(())
}
