//! The task that follows one process: reads its output, enforces its deadline and reports its end.
//!
//! The end is reported once the process has exited and:
//!
//! | The process | Its output |
//! |---|---|
//! | ran undisturbed | is at end of file, so a child that inherited the pipes delays the end |
//! | was signalled, passed its deadline, or has a terminal | has given what was already written |

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use aenv_protocol::envd::process::process_event::EndEvent;
use aenv_protocol::envd::process::process_event::data_event::Output;
use bytes::Bytes;
use rustix::io::Errno;
use rustix::pipe::{fcntl_getpipe_size, fcntl_setpipe_size};
use rustix::process::{Signal, WaitIdStatus};
use tokio::time::{Instant, sleep_until};

use super::Call;
use super::child::{Channel, Process};
use super::oom::Mark;
use crate::history::stream_of;

/// The capacity of a pipe, unless its user has enlarged it.
pub(super) const CHUNK_LEN: usize = 64 << 10;
/// What a pipe is enlarged to once it has been found full, so that the writer and the agent take turns less often.
const BUSY_PIPE_LEN: usize = 512 << 10;
/// Enough reads to empty the largest pipe, yet finite against a child that goes on writing.
const FINAL_READS: usize = 32;

/// One of a process's outputs.
pub(super) struct Source {
    channel: Channel,
    label: fn(Bytes) -> Output,
    is_enlarged: bool,
}

impl Source {
    pub(super) fn new(channel: Channel, label: fn(Bytes) -> Output) -> Self {
        Self { channel, label, is_enlarged: false }
    }

    /// `Ready(None)` at end of file, which a terminal reports as an error.
    fn read_now(&self) -> Poll<Option<Output>> {
        let mut buffer = [MaybeUninit::uninit(); CHUNK_LEN];
        match rustix::io::read(&self.channel, &mut buffer) {
            Err(Errno::AGAIN) => Poll::Pending,
            Ok(([], _)) | Err(_) => Poll::Ready(None),
            Ok((bytes, _)) => Poll::Ready(Some((self.label)(Bytes::copy_from_slice(bytes)))),
        }
    }

    /// It stays as it is if its user has made it larger, or there is no memory.
    fn enlarge(&mut self) {
        self.is_enlarged = true;
        if fcntl_getpipe_size(&self.channel).is_ok_and(|len| len < BUSY_PIPE_LEN) {
            let _ = fcntl_setpipe_size(&self.channel, BUSY_PIPE_LEN);
        }
    }

    fn poll_read(&self, context: &mut Context<'_>) -> Poll<Option<Output>> {
        loop {
            let Ok(mut guard) = ready!(self.channel.poll_read_ready(context)) else {
                return Poll::Ready(None);
            };
            match self.read_now() {
                // A hang-up stays ready for ever, even if the terminal is opened again.
                Poll::Pending if guard.ready().is_read_closed() => return Poll::Ready(None),
                Poll::Pending => guard.clear_ready(),
                read => return read,
            }
        }
    }
}

/// The next chunk from any source, each in turn. Sources at end of file are removed.
async fn read_any(sources: &mut Vec<Source>) -> Option<Output> {
    poll_fn(|context| {
        let mut index = 0;
        while let Some(source) = sources.get_mut(index) {
            match source.poll_read(context) {
                Poll::Ready(Some(chunk)) => {
                    if !source.is_enlarged && stream_of(&chunk).1.len() == CHUNK_LEN {
                        source.enlarge();
                    }
                    sources.rotate_left(index + 1);
                    return Poll::Ready(Some(chunk));
                }
                Poll::Ready(None) => drop(sources.remove(index)),
                Poll::Pending => index += 1,
            }
        }
        if sources.is_empty() { Poll::Ready(None) } else { Poll::Pending }
    })
    .await
}

pub(super) async fn supervise(call: Call, process: Arc<Process>, mut sources: Vec<Source>, oom_mark: Mark) {
    let Call { agent, service: processes, mut deadline, .. } = call;
    let publish = |chunk: &Output| {
        agent.history.append(process.id, chunk);
        process.output.publish(chunk);
    };
    let mut exit = Box::pin(process.reap());
    let mut status = None;
    let mut await_eof = !process.has_terminal;
    let status = loop {
        if let Some(status) = status.take_if(|_| sources.is_empty() || !await_eof) {
            break status;
        }
        let reading = !sources.is_empty();
        let read = async {
            process.output.wanted(processes.stall).await;
            read_any(&mut sources).await
        };
        tokio::select! {
            biased;
            exited = &mut exit, if status.is_none() => status = Some(exited),
            () = process.signalled.notified() => await_eof = false,
            () = async { sleep_until(deadline.unwrap_or_else(Instant::now)).await }, if deadline.is_some() => {
                deadline = None;
                if status.is_some() {
                    // Only what it left in the background holds its output, and that runs on.
                    await_eof = false;
                } else if let Err(error) = process.signal(Signal::KILL) {
                    eprintln!("aenv-guest: at its deadline, {error}");
                }
            }
            chunk = read, if reading => if let Some(chunk) = chunk {
                publish(&chunk);
            },
        }
    };
    for source in &sources {
        for _ in 0..FINAL_READS {
            let Poll::Ready(Some(chunk)) = source.read_now() else { break };
            publish(&chunk);
        }
    }

    let mut end = describe(&status);
    if let Ok(status) = status
        && processes.oom.explains(oom_mark, process.info.pid, status)
    {
        end.error = Some(format!("{}: the sandbox ran out of memory", end.status));
    }
    process.release();
    processes.remove(&process);
    agent.history.finish(process.id, end.clone());
    process.output.finish(end);

    // Closing a terminal hangs up on what is left. Pipes stay open, so that a daemon which
    // inherited them does not die of SIGPIPE.
    if !process.has_terminal {
        // That may be for ever, and a command line can be long.
        drop(exit);
        drop(process);
        while read_any(&mut sources).await.is_some() {}
    }
}

/// The wording is Go's, which E2B's clients match on.
fn describe(status: &io::Result<WaitIdStatus>) -> EndEvent {
    let code = status.as_ref().ok().and_then(WaitIdStatus::exit_status);
    let text = match (status, code) {
        (_, Some(code)) => format!("exit status {code}"),
        (Ok(status), None) => {
            let core = if status.dumped() { " (core dumped)" } else { "" };
            format!("signal: {}{core}", signal_name(status.terminating_signal().unwrap_or_default()))
        }
        (Err(error), None) => format!("cannot wait for the process: {error}"),
    };
    EndEvent {
        exit_code: code.unwrap_or(-1),
        exited: code.is_some(),
        error: (code != Some(0)).then(|| text.clone()),
        status: text,
    }
}

fn signal_name(signal: i32) -> String {
    let name = match signal {
        libc::SIGHUP => "hangup",
        libc::SIGINT => "interrupt",
        libc::SIGQUIT => "quit",
        libc::SIGILL => "illegal instruction",
        libc::SIGTRAP => "trace/breakpoint trap",
        libc::SIGABRT => "aborted",
        libc::SIGBUS => "bus error",
        libc::SIGFPE => "floating point exception",
        libc::SIGKILL => "killed",
        libc::SIGUSR1 => "user defined signal 1",
        libc::SIGSEGV => "segmentation fault",
        libc::SIGUSR2 => "user defined signal 2",
        libc::SIGPIPE => "broken pipe",
        libc::SIGALRM => "alarm clock",
        libc::SIGTERM => "terminated",
        _ => return format!("signal {signal}"),
    };
    name.into()
}
