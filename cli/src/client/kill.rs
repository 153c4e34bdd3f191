//! `aenv kill`: some sandboxes, or all of a training run's.

use aenv_protocol::api::routes;
use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use futures_util::{StreamExt, stream};
use http::StatusCode;

use super::{
    api::{Api, Refused},
    completion, ids,
    metadata::Metadata,
};
use crate::progress;

const AT_ONCE: usize = 32;

#[derive(Args)]
#[command(group = ArgGroup::new("which").required(true).args(["ids", "metadata", "all"]))]
pub(crate) struct Kill {
    #[arg(value_name = "ID", add = completion::sandboxes(None))]
    ids: Vec<String>,
    #[command(flatten)]
    metadata: Metadata,
    /// Every sandbox, whoever started it
    #[arg(long)]
    all: bool,
    /// Print their IDs, and kill none
    #[arg(long)]
    dry_run: bool,
}

impl Kill {
    pub(super) async fn run(self, api: &Api) -> Result<()> {
        let is_listed = self.ids.is_empty();
        let ids = if is_listed {
            let rows = api.list(routes::ListSandboxes, &self.metadata.filter()).await?;
            rows.into_iter().map(|row| row.sandbox.sandbox_id).collect()
        } else {
            ids::sandboxes(api, &self.ids).await?
        };
        if self.dry_run {
            return Ok(ids.iter().try_for_each(|id| say!("{id}"))?);
        }
        if ids.is_empty() {
            eprintln!("No sandbox matches");
        }
        let kill = async |id| (id, api.call(routes::Kill, &[id], &()).await);
        let mut answers = stream::iter(ids.iter().map(String::as_str)).map(kill).buffered(AT_ONCE);
        let (spinner, mut failed, mut printed) = (progress::spinner("Killing"), 0, Ok(()));
        while let Some((id, answer)) = answers.next().await {
            match answer {
                // A reader that has gone is no reason to leave the rest running.
                Ok(()) => printed = printed.and(spinner.suspend(|| say!("Deleted sandbox {id}"))),
                Err(error) if is_listed && Refused::is(&error, StatusCode::NOT_FOUND) => {}
                Err(error) if ids.len() == 1 => return Err(error),
                Err(error) => {
                    failed += 1;
                    spinner.suspend(|| eprintln!("{id}: {error:#}"));
                }
            }
        }
        ensure!(failed == 0, "{failed} of {} sandboxes were not killed", ids.len());
        ensure!(
            !(is_listed && api.has_missed_nodes.get()),
            "the unreachable nodes may have more: ask again later"
        );
        Ok(printed?)
    }
}
