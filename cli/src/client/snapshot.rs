//! `aenv snapshot`.

use aenv_protocol::rest::{NewSnapshot, Snapshot};
use anyhow::Result;
use clap::Subcommand;

use super::api::{Api, escape};
use super::listing::Listing;
use super::sandbox;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Save a sandbox's memory and disk as a template. The sandbox runs on
    Create {
        id: String,
        /// A name to start it by
        #[arg(long)]
        name: Option<String>,
    },
    /// List snapshots
    #[command(visible_alias = "ls")]
    List {
        /// Only those taken of this sandbox
        #[arg(long, value_name = "ID")]
        sandbox_id: Option<String>,
        #[command(flatten)]
        listing: Listing,
    },
    /// Delete a snapshot, by its ID or name
    #[command(visible_alias = "rm")]
    Delete { snapshot: String },
}

pub(super) async fn run(api: &Api, command: Command) -> Result<()> {
    match command {
        Command::Create { id, name } => {
            let body = NewSnapshot { name, ..NewSnapshot::default() };
            let route = sandbox::path(&id) + "/snapshots";
            let snapshot: Snapshot = api.post(&route, &body).await?;
            say!("Created snapshot {}", snapshot.snapshot_id)?;
        }
        Command::List { sandbox_id, listing } => {
            let filter = sandbox_id.map(|id| format!("sandboxID={}", escape(&id)));
            let snapshots: Vec<Snapshot> = api.list("/snapshots", filter.as_slice()).await?;
            listing.print(&snapshots, ["SNAPSHOT ID", "NAMES"], |snapshot| {
                [snapshot.snapshot_id.clone(), snapshot.names.join(", ")]
            })?;
        }
        Command::Delete { snapshot } => {
            let route = format!("/templates/{}", escape(&snapshot));
            api.delete(&route).await?;
            say!("Deleted snapshot {snapshot}")?;
        }
    }
    Ok(())
}
