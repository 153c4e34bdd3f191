//! The shell of `aenv start` and `aenv connect`: on a PTY if our input is a terminal, else on pipes.
//!
//! The shell is the sandbox's process, and outlives its connection. So it can be left and found again,
//! and on a terminal, a connection that breaks while the sandbox runs on is made anew.

use std::io::{self, IsTerminal, Read};
use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, future, mem, thread};

use aenv_protocol::api::{Sandbox, SandboxState};
use aenv_protocol::connect;
use aenv_protocol::envd::process::process_input::Input;
use aenv_protocol::envd::process::{ListRequest, ListResponse, ProcessConfig, StartRequest};
use anyhow::{Context, Result, ensure};
use http::StatusCode;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::api::{Api, Refused};
use super::envd::{Envd, Events, Lost, Process};
use super::exec::INTERRUPTED;
use super::sandbox;
use super::terminal::{self, Mode};

const ON_TERMINAL: [&str; 3] =
    ["/bin/sh", "-c", "if command -v bash >/dev/null; then exec bash -l; else exec sh -l; fi"];
/// The agent keeps logout files from the status of a script that it gives to bash itself, or to sh without bash.
const ON_PIPES: [&str; 3] = ["/bin/bash", "-l", "-s"];
const LEFT: &str = "The shell runs on";
const CTRL_C: u8 = 3;
const LAST_KEYS: Duration = Duration::from_secs(2);
const LONGEST_RENEWAL_PERIOD: Duration = Duration::from_secs(60);
/// Long enough for a node to be restarted.
const RETURN_PATIENCE: Duration = Duration::from_secs(30);
const RETURN_POLL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shell {
    New,
    Latest,
    Pid(u32),
}

/// While the shell is open, the sandbox keeps at least about `timeout` seconds to live.
pub(super) async fn run(api: &Api, sandbox: &Sandbox, timeout: u32, shell: Shell) -> Result<ExitCode> {
    let envd = Envd { api, sandbox, user: None };
    let (id, on_terminal) = (&sandbox.sandbox_id, io::stdin().is_terminal());
    ensure!(on_terminal || shell == Shell::New, "--reattach needs a terminal");
    let (mut process, mut events) = match shell {
        Shell::New => envd.start(&start_request(on_terminal)).await?,
        Shell::Latest => envd.attach(latest(envd).await?).await?,
        Shell::Pid(pid) => envd.attach(pid).await?,
    };
    if shell != Shell::New {
        eprintln!("Back in shell {}. Ctrl-L redraws it", process.pid);
    }
    let (raw, mut keys) = (Mode::raw()?, read_input());
    let (farewell, status) = loop {
        // It ends when the user leaves the shell, or when a script has lost a piece.
        let input = async {
            if !on_terminal {
                return Err(forward_script(&process, &mut keys).await);
            }
            forward_keys(&process, &mut keys).await;
            Ok(LEFT.to_owned())
        };
        let lost = tokio::select! {
            status = events.relay() => match status {
                Err(error) if error.is::<Lost>() => error,
                status => return status,
            },
            left = input => break (left?, 0),
            _ = follow_resizes(&process), if on_terminal => Lost.into(),
            () = keep_alive(api, id, timeout) => Lost.into(),
        };
        let returning = come_back(envd, id, Some(process.pid).filter(|_| on_terminal));
        let returned = tokio::select! {
            returned = tokio::time::timeout(RETURN_PATIENCE, returning) => returned.unwrap_or(Err(lost))?,
            // What is typed meanwhile is dropped, as nobody can see what it would do.
            () = read_keys(&mut keys, |keys| !keys.contains(&CTRL_C)), if on_terminal => {
                break (LEFT.into(), INTERRUPTED);
            }
        };
        match returned {
            Some(again) => (process, events) = again,
            None => break (format!("Sandbox {id} was paused"), INTERRUPTED),
        }
    };
    drop(raw);
    eprintln!("\n{farewell}");
    if on_terminal {
        eprintln!("To go back: aenv connect {id} --reattach={}", process.pid);
    }
    Ok(ExitCode::from(status))
}

async fn latest(envd: Envd<'_>) -> Result<u32> {
    let listed: ListResponse = envd.call("process.Process/List", &ListRequest {}).await?;
    let is_shell = |config: &ProcessConfig| [ON_TERMINAL, ON_PIPES].iter().any(|it| config.args == it[1..]);
    let shells = listed.processes.iter().filter(|it| it.config.as_ref().is_some_and(is_shell));
    shells.map(|it| it.pid).max().context("no shell was left running in this sandbox")
}

/// Attaches to `pid` again. Returns nothing if the sandbox is paused, which a node says a moment after
/// it has cut the streams.
async fn come_back<'a>(envd: Envd<'a>, id: &str, pid: Option<u32>) -> Result<Option<(Process<'a>, Events)>> {
    let mut is_told = pid.is_none();
    loop {
        tokio::time::sleep(RETURN_POLL).await;
        match (sandbox::get(envd.api, id).await, pid) {
            (Ok(listed), _) if listed.state == SandboxState::Paused => return Ok(None),
            (Ok(_), Some(pid)) => match envd.attach(pid).await {
                Ok(again) => return Ok(Some(again)),
                Err(error) if error.is::<connect::Error>() => return Err(error.context("the shell is gone")),
                Err(_) => {}
            },
            (Err(error), _) if Refused::is(&error, StatusCode::NOT_FOUND) => return Err(Lost.into()),
            (Err(_), _) if !mem::replace(&mut is_told, true) => {
                eprint!("\r\nThe node does not answer. Trying again: Ctrl-C gives up\r\n");
            }
            _ => {}
        }
    }
}

fn start_request(on_terminal: bool) -> StartRequest {
    let term = env::var("TERM").unwrap_or_else(|_| "xterm-256color".into());
    let [cmd, args @ ..] = if on_terminal { ON_TERMINAL } else { ON_PIPES }.map(String::from);
    StartRequest {
        process: Some(ProcessConfig {
            cmd,
            args: args.into(),
            envs: [("TERM".into(), term), ("LANG".into(), "C.UTF-8".into())].into(),
            cwd: None,
        }),
        pty: on_terminal.then(terminal::size),
        stdin: Some(!on_terminal),
        tag: None,
    }
}

/// A read of standard input cannot be cancelled, so it gets a thread that nobody waits for.
fn read_input() -> mpsc::Receiver<Vec<u8>> {
    let (sender, chunks) = mpsc::channel(1);
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(len @ 1..) = io::stdin().read(&mut buffer)
            && sender.blocking_send(buffer[..len].to_vec()).is_ok()
        {}
    });
    chunks
}

async fn forward_keys(process: &Process<'_>, chunks: &mut mpsc::Receiver<Vec<u8>>) {
    // Keys are read while a call hangs, since the user may want to leave just then.
    let (typed, mut unsent) = mpsc::unbounded_channel();
    let send = async {
        while let Some(keys) = unsent.recv().await {
            // Whatever makes this fail also ends the output, which says why.
            let _ = process.send(Input::Pty(keys)).await;
        }
    };
    let mut send = pin!(send);
    tokio::select! {
        () = read_keys(chunks, |keys| typed.send(keys.into()).is_ok()) => drop(typed),
        () = &mut send => return,
    }
    let _ = tokio::time::timeout(LAST_KEYS, send).await;
}

async fn forward_script(process: &Process<'_>, chunks: &mut mpsc::Receiver<Vec<u8>>) -> anyhow::Error {
    let feed = async {
        while let Some(chunk) = chunks.recv().await {
            process.send(Input::Stdin(chunk.into())).await?;
        }
        process.close_stdin().await
    };
    let Err(error) = feed.await else { return future::pending().await };
    // Most likely the shell has exited, and its output is about to say so.
    tokio::time::sleep(RETURN_PATIENCE).await;
    let _ = process.terminate().await;
    error.context("a part of the script did not arrive")
}

/// Gives `take` what is typed for the shell, until it says no or the user leaves.
async fn read_keys(chunks: &mut mpsc::Receiver<Vec<u8>>, mut take: impl FnMut(Vec<u8>) -> bool) {
    let mut escape = Escape::LineStart;
    while escape != Escape::Leave
        && let Some(chunk) = chunks.recv().await
    {
        let keys = escape.filter(&chunk);
        if !keys.is_empty() && !take(keys) {
            return;
        }
    }
}

/// As in `ssh`, `~.` at the start of a line leaves, and `~~` there is one tilde.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Escape {
    LineStart,
    Tilde,
    InLine,
    Leave,
}

impl Escape {
    /// The keys that are for the shell.
    fn filter(&mut self, typed: &[u8]) -> Vec<u8> {
        let mut keys = Vec::new();
        for &key in typed {
            *self = match (*self, key) {
                (Self::Leave, _) | (Self::Tilde, b'.') => Self::Leave,
                (Self::LineStart, b'~') => Self::Tilde,
                (before, _) => {
                    keys.extend((before == Self::Tilde && key != b'~').then_some(b'~'));
                    keys.push(key);
                    if matches!(key, b'\r' | b'\n') { Self::LineStart } else { Self::InLine }
                }
            };
        }
        keys
    }
}

/// Starts with the size of now, since the shell may last have had another terminal.
async fn follow_resizes(process: &Process<'_>) -> io::Result<()> {
    let mut resizes = signal(SignalKind::window_change())?;
    loop {
        let _ = process.resize(terminal::size()).await;
        resizes.recv().await;
    }
}

async fn keep_alive(api: &Api, id: &str, timeout: u32) {
    let period = (Duration::from_secs(timeout.into()) / 3).clamp(RETURN_POLL, LONGEST_RENEWAL_PERIOD);
    loop {
        tokio::time::sleep(period).await;
        // Connecting only ever extends a lifetime, but would also undo somebody's pause.
        if sandbox::running(api, id).await.is_ok() {
            let _ = sandbox::connect(api, id, timeout).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tilde_and_a_dot_that_start_a_line_leave() {
        let mut escape = Escape::LineStart;
        assert_eq!(escape.filter(b"~/a ~.\r~~.\r~"), b"~/a ~.\r~.\r");
        assert_eq!((escape.filter(b".rest"), escape), (Vec::new(), Escape::Leave));
    }
}
