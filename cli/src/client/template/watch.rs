//! Following a build: its log on standard error, and how it ended on standard output.

use std::time::Duration;

use aenv_protocol::api::{
    BuildFailure, BuildFilter, BuildLogRange, BuildProgress, BuildStatus, Int, Level, routes, word,
};
use anyhow::{Context, Result, bail};

use crate::client::api::Api;
use crate::client::terminal::printable;
use crate::progress;

const POLL: Duration = Duration::from_millis(100);

pub(super) async fn latest(api: &Api, template: &str) -> Result<()> {
    let filter = BuildFilter { limit: Some(Int(1)), ..BuildFilter::default() };
    let builds = api.call(routes::ListBuilds, &[template], &filter).await?;
    follow(api, template, builds.first().map(|it| &it.build_id).context("the template has no build")?).await
}

pub(super) async fn follow(api: &Api, template: &str, build: &str) -> Result<()> {
    let (mut offset, spinner) = (0, progress::spinner(""));
    loop {
        let range = BuildLogRange { logs_offset: Some(offset), ..BuildLogRange::default() };
        let BuildProgress { status, log_entries, reason, .. } =
            api.call(routes::GetBuild, &[template, build], &range).await?;
        spinner.set_message(format!("Build status: {}", word(&status)));
        offset += log_entries.len();
        // The error is told once, at the end.
        for entry in log_entries.iter().filter(|entry| entry.level != Level::Error) {
            spinner.suspend(|| eprintln!("{}", printable(&entry.message)));
        }
        if !log_entries.is_empty() {
            continue;
        }
        if matches!(status, BuildStatus::Waiting | BuildStatus::Building) {
            tokio::time::sleep(POLL).await;
            continue;
        }
        drop(spinner);
        say!("Build status: {}", word(&status))?;
        let Some(BuildFailure { message, step }) = reason else { return Ok(()) };
        let place = step.map(|step| format!(" at step {step}")).unwrap_or_default();
        bail!("the build failed{place}: {}", printable(&message));
    }
}
