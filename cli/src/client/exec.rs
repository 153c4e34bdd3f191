//! `aenv exec`: one command, with no shell, input or terminal.

use std::process::ExitCode;

use aenv_protocol::envd::process::{ProcessConfig, StartRequest};
use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::api::Api;
use super::{envd::Envd, sandbox};

/// What a shell reports for a program that SIGINT ended.
pub(super) const INTERRUPTED: u8 = 130;

/// `command` has at least the program's name.
pub(super) async fn run(api: &Api, id: &str, mut command: Vec<String>) -> Result<ExitCode> {
    let sandbox = sandbox::running(api, id).await?;
    let request = StartRequest {
        process: Some(ProcessConfig { cmd: command.remove(0), args: command, ..ProcessConfig::default() }),
        stdin: Some(false),
        ..StartRequest::default()
    };
    let (process, events) = Envd { api, sandbox: &sandbox, user: None }.start(&request).await?;
    let mut interrupts = signal(SignalKind::interrupt())?;
    tokio::select! {
        status = events.relay() => status,
        _ = interrupts.recv() => {
            // A dropped stream alone would leave the command running.
            tokio::select! {
                sent = process.terminate() => sent?,
                _ = interrupts.recv() => {}
            }
            Ok(ExitCode::from(INTERRUPTED))
        }
    }
}
