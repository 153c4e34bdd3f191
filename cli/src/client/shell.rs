//! The shell that `aenv start` opens: on a PTY if our input is a terminal, else on pipes.

use std::io::{self, IsTerminal, Read};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, future, thread};

use aenv_protocol::envd::process::process_input::Input;
use aenv_protocol::envd::process::{ProcessConfig, Pty, StartRequest, pty};
use aenv_protocol::rest::{Sandbox, SandboxState};
use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;

use super::api::Api;
use super::envd::{self, Process};
use super::exec::INTERRUPTED;
use super::sandbox;
use super::terminal::{self, Mode};

const BASH_OR_SH: &str = "if command -v bash >/dev/null; then exec bash -l; else exec sh -l; fi";
const LONGEST_RENEWAL_PERIOD: Duration = Duration::from_secs(60);
const PAUSE_PATIENCE: Duration = Duration::from_secs(30);
const PAUSE_POLL: Duration = Duration::from_millis(50);

/// While the shell is open, the sandbox keeps at least about `timeout` seconds to live.
pub(super) async fn run(api: &Api, sandbox: &Sandbox, timeout: u32) -> Result<ExitCode> {
    let on_terminal = io::stdin().is_terminal();
    let resizes = signal(SignalKind::window_change())?;
    let (process, events) = envd::start(api, sandbox, &start_request(on_terminal)).await?;
    let id = &sandbox.sandbox_id;

    let raw = Mode::raw()?;
    let side_work = async {
        // Whatever makes one of these fail also ends the output, which says why.
        let _ = tokio::join!(
            forward_input(&process, on_terminal),
            follow_resizes(&process, resizes),
            keep_alive(api, id, timeout),
        );
        future::pending().await
    };
    let status = tokio::select! {
        status = events.relay() => status,
        never = side_work => never,
    };
    drop(raw);

    if status.is_err() && turns_out_paused(api, id).await {
        eprintln!("\nSandbox {id} was paused");
        return Ok(ExitCode::from(INTERRUPTED));
    }
    status
}

/// A pause cuts the sandbox's streams a moment before the node lists it as paused.
async fn turns_out_paused(api: &Api, id: &str) -> bool {
    let watch = async {
        while let Ok(listed) = sandbox::get(api, id).await {
            if listed.state == SandboxState::Paused {
                return true;
            }
            tokio::time::sleep(PAUSE_POLL).await;
        }
        false
    };
    tokio::time::timeout(PAUSE_PATIENCE, watch).await == Ok(true)
}

fn start_request(on_terminal: bool) -> StartRequest {
    let term = env::var("TERM").unwrap_or_else(|_| "xterm-256color".into());
    StartRequest {
        process: Some(ProcessConfig {
            cmd: "/bin/sh".into(),
            args: vec!["-c".into(), BASH_OR_SH.into()],
            envs: [("TERM".into(), term), ("LANG".into(), "C.UTF-8".into())].into(),
            cwd: None,
        }),
        pty: on_terminal.then(our_size),
        stdin: Some(!on_terminal),
        tag: None,
    }
}

fn our_size() -> Pty {
    let (cols, rows) = terminal::size();
    Pty { size: Some(pty::Size { cols, rows }) }
}

async fn forward_input(process: &Process<'_>, on_terminal: bool) -> Result<()> {
    // A read of standard input cannot be cancelled, so it gets a thread that nobody waits for.
    let (sender, mut chunks) = mpsc::channel(1);
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(len @ 1..) = io::stdin().read(&mut buffer)
            && sender.blocking_send(buffer[..len].to_vec()).is_ok()
        {}
    });
    let input = if on_terminal { Input::Pty } else { Input::Stdin };
    while let Some(chunk) = chunks.recv().await {
        process.send(input(chunk.into())).await?;
    }
    process.close_stdin().await
}

async fn follow_resizes(process: &Process<'_>, mut resizes: Signal) -> Result<()> {
    while resizes.recv().await.is_some() {
        process.resize(our_size()).await?;
    }
    Ok(())
}

async fn keep_alive(api: &Api, id: &str, timeout: u32) -> Result<()> {
    let period = LONGEST_RENEWAL_PERIOD.min(Duration::from_secs(timeout.into()) / 3);
    loop {
        tokio::time::sleep(period).await;
        // Connecting only ever extends a lifetime, but would also undo somebody's pause.
        if sandbox::get(api, id).await?.state == SandboxState::Running {
            sandbox::connect(api, id, timeout).await?;
        }
    }
}
