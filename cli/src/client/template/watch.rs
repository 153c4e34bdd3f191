//! Following a build: its log on standard error, and how it ended on standard output.

use std::time::Duration;

use aenv_protocol::templates::LogEntry;
use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::Value;

use crate::client::api::{Api, escape};

const POLL: Duration = Duration::from_millis(100);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    status: String,
    log_entries: Vec<LogEntry>,
    reason: Option<Reason>,
}

#[derive(Deserialize)]
struct Reason {
    message: String,
    step: Option<String>,
}

pub(super) async fn latest(api: &Api, template: &str) -> Result<()> {
    let builds: Value = api.get(&format!("/templates/{}/builds?limit=1", escape(template))).await?;
    follow(api, template, builds[0]["buildID"].as_str().context("the template has no build")?).await
}

pub(super) async fn follow(api: &Api, template: &str, build: &str) -> Result<()> {
    let route = format!("/templates/{}/builds/{}/status", escape(template), escape(build));
    let mut offset = 0;
    loop {
        let Status { status, log_entries, reason } = api.get(&format!("{route}?logsOffset={offset}")).await?;
        offset += log_entries.len();
        // The error is told once, at the end.
        for entry in log_entries.iter().filter(|entry| entry.level != "error") {
            eprintln!("{}", printable(&entry.message));
        }
        if !log_entries.is_empty() {
            continue;
        }
        if matches!(&*status, "waiting" | "building") {
            tokio::time::sleep(POLL).await;
            continue;
        }
        say!("Build status: {status}")?;
        let Some(Reason { message, step }) = reason else { return Ok(()) };
        let place = step.map(|step| format!(" at step {step}")).unwrap_or_default();
        bail!("the build failed{place}: {}", printable(&message));
    }
}

/// A guest wrote it, and must not drive the terminal.
fn printable(text: &str) -> String {
    let mut shown = String::new();
    let mut rest = text.chars().peekable();
    while let Some(c) = rest.next() {
        if c == '\x1b' && rest.next_if_eq(&'[').is_some() {
            rest.find(|c| ('@'..='~').contains(c));
        } else if !c.is_control() || matches!(c, '\t' | '\n') {
            shown.push(c);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn guest_cannot_drive_the_terminal() {
        assert_eq!(super::printable("\x1b[1;31mred\x1b[0m\t\x1b]0;title\x07\u{9b}"), "red\t]0;title");
    }
}
