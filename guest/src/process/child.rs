//! A started process, and what a client can do to it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use aenv_protocol::connect::{Code, Error};
use aenv_protocol::envd::process::process_input::Input;
use aenv_protocol::envd::process::{ProcessInfo, ProcessInput};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitIdStatus};
use rustix::termios::Winsize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use super::cgroup::Cgroup;
use super::output::Broadcast;
use crate::history::CommandId;
use crate::web::invalid;

/// The agent's end of a pipe or terminal.
pub(super) type Channel = Arc<AsyncFd<OwnedFd>>;

pub(super) struct Process {
    pub(super) id: CommandId,
    pub(super) info: ProcessInfo,
    pub(super) has_terminal: bool,
    pub(super) output: Broadcast,
    /// Tells the supervisor that a signal was sent.
    pub(super) signalled: Notify,
    /// Whether it has been sent `TERM`.
    is_terminated: AtomicBool,
    /// Signals go through this, so they never reach a later process with the same pid.
    pidfd: Mutex<Option<Channel>>,
    /// Held until the command ends.
    cgroup: Mutex<Option<Cgroup>>,
    input: Mutex<Option<Channel>>,
    /// Held for the whole of a write, so that inputs keep their order and never interleave.
    input_turn: tokio::sync::Mutex<()>,
}

impl Process {
    pub(super) fn new(
        id: CommandId,
        info: ProcessInfo,
        pidfd: AsyncFd<OwnedFd>,
        cgroup: Option<Cgroup>,
        input: Option<Channel>,
        has_terminal: bool,
    ) -> Self {
        Self {
            id,
            info,
            cgroup: Mutex::new(cgroup),
            has_terminal,
            output: Broadcast::default(),
            signalled: Notify::new(),
            is_terminated: AtomicBool::new(false),
            pidfd: Mutex::new(Some(Arc::new(pidfd))),
            input: Mutex::new(input),
            input_turn: tokio::sync::Mutex::default(),
        }
    }

    /// Returns once the pipe or terminal has taken all of the input.
    pub(super) async fn write(&self, input: Option<ProcessInput>) -> Result<(), Error> {
        let bytes = match (input.and_then(|input| input.input), self.has_terminal) {
            (Some(Input::Stdin(bytes)), false) | (Some(Input::Pty(bytes)), true) => bytes,
            (Some(Input::Stdin(_)), true) => {
                return Err(self.failure("has a terminal: send pty input, not stdin"));
            }
            (Some(Input::Pty(_)), false) => {
                return Err(self.failure("has no terminal: send stdin, not pty input"));
            }
            (None, _) => return Err(invalid("input must hold stdin or pty")),
        };
        let _turn = self.input_turn.lock().await;
        let channel = self.input.lock().clone();
        let channel =
            channel.ok_or_else(|| self.failure("has its stdin closed, or was started without one"))?;
        tokio::select! {
            biased;
            written = write_all(&channel, &bytes) => {
                written.map_err(|error| self.failure(&format!("does not take input: {error}")))
            }
            () = self.output.ended() => Err(self.failure("ended before it read all of its input")),
        }
    }

    pub(super) async fn close_stdin(&self) -> Result<(), Error> {
        if self.has_terminal {
            return Err(self.failure("has a terminal, which cannot be closed: send Ctrl+D (0x04)"));
        }
        let _turn = self.input_turn.lock().await;
        self.input.lock().take();
        Ok(())
    }

    /// The command has ended. What it left in the background is no longer its to kill.
    pub(super) fn release(&self) {
        if let Some(cgroup) = self.cgroup.lock().take().filter(|_| self.is_terminated.load(Relaxed)) {
            let _ = cgroup.signal(Signal::TERM);
        }
        self.input.lock().take();
    }

    pub(super) fn resize(&self, size: Winsize) -> Result<(), Error> {
        let master = self.input.lock().clone().filter(|_| self.has_terminal);
        let master = master.ok_or_else(|| self.failure("has no terminal to resize"))?;
        rustix::termios::tcsetwinsize(master, size)
            .map_err(|error| self.failure(&format!("cannot be resized: {error}")))
    }

    /// `KILL` reaches all that the process started. `TERM` reaches those once the process has ended,
    /// so that it can stop them in its own order. A process that has exited, but whose children hold
    /// its output open, accepts signals too.
    pub(super) fn signal(&self, signal: Signal) -> Result<(), Error> {
        self.signalled.notify_one();
        self.is_terminated.fetch_or(signal == Signal::TERM, Relaxed);
        let pidfd = self.pidfd.lock().clone();
        // It goes first, or a shell could report its child's death as its own status.
        let sent = pidfd.as_ref().map(|pidfd| rustix::process::pidfd_send_signal(pidfd, signal));
        match (signal, &*self.cgroup.lock(), Pid::from_raw(self.info.pid.cast_signed())) {
            // These fail only if nothing is left to kill.
            (Signal::KILL, Some(cgroup), _) => drop(cgroup.signal(signal)),
            // Until the process is reaped, its group's number cannot be another's.
            (Signal::KILL, None, Some(group)) if pidfd.is_some() => {
                let _ = rustix::process::kill_process_group(group, signal);
            }
            _ => {}
        }
        match sent {
            None | Some(Ok(()) | Err(Errno::SRCH)) => Ok(()),
            Some(Err(error)) => Err(self.failure(&format!("cannot be signalled: {error}"))),
        }
    }

    /// Waits for the process to exit, and reaps it.
    pub(super) async fn reap(&self) -> io::Result<WaitIdStatus> {
        let pidfd = self.pidfd.lock().clone().ok_or(Errno::CHILD)?;
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let status = pidfd
            .async_io(Interest::READABLE, |fd| {
                Ok(rustix::process::waitid(WaitId::PidFd(fd.as_fd()), options)?.ok_or(Errno::AGAIN)?)
            })
            .await;
        self.pidfd.lock().take();
        status
    }

    fn failure(&self, what: &str) -> Error {
        Error::new(Code::Internal, format!("process {} {what}", self.info.pid))
    }
}

async fn write_all(channel: &AsyncFd<OwnedFd>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let mut ready = channel.writable().await?;
        let hung_up = ready.ready().is_write_closed();
        match ready.try_io(|fd| Ok(rustix::io::write(fd, bytes)?)) {
            Ok(written) => bytes = &bytes[written?..],
            // A full terminal that has hung up polls as ready for ever.
            Err(_would_block) if hung_up => return Err(Errno::PIPE.into()),
            Err(_would_block) => {}
        }
    }
    Ok(())
}
