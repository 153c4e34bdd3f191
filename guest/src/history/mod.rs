//! What commands wrote and how they ended, for clients that were not listening.
//!
//! It is in the server's memory, so it travels with every snapshot. The OOM killer cannot reclaim
//! that memory, hence two budgets. They are apart so that running commands, however many, never
//! push out the result of one that has just finished.
//!
//! | Over the budget for | What goes |
//! |---|---|
//! | running commands | the older half of the largest tail |
//! | finished commands | the command that finished first |

mod routes;
mod tail;
mod unsent;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use aenv_protocol::envd::Timestamp;
use aenv_protocol::envd::process::ProcessInfo;
use aenv_protocol::envd::process::process_event::EndEvent;
use aenv_protocol::envd::process::process_event::data_event::Output;
use bytes::Bytes;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::Notify;

pub(crate) use self::routes::{list, read};
use self::tail::Tail;
pub(crate) use self::unsent::Cursor;

const RUNNING_BUDGET: usize = 8 << 20;
const FINISHED_BUDGET: usize = 8 << 20;
const MAX_FINISHED: usize = 4096;

/// Names one command, where its pid and its tag may be used again.
///
/// It is the time since boot in nanoseconds, so a restarted server repeats none.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CommandId(u64);

#[derive(Default)]
pub(crate) struct History(Mutex<State>);

#[derive(Default)]
struct State {
    records: BTreeMap<CommandId, LoggedCommand>,
    last_id: CommandId,
    /// In the order that they finished.
    finished: VecDeque<CommandId>,
    running_memory: usize,
    finished_memory: usize,
}

struct LoggedCommand {
    pid: u32,
    tag: Option<String>,
    cmd: String,
    args: Vec<String>,
    started_at: Timestamp,
    /// Standard output, standard error and the terminal.
    tails: [Tail; 3],
    /// How far any reader has been sent each of those.
    sent: [u64; 3],
    end: Option<(EndEvent, Timestamp)>,
    /// There is more output, or the end.
    changed: Arc<Notify>,
}

impl LoggedCommand {
    fn output_memory(&self) -> usize {
        self.tails.iter().map(Tail::memory).sum()
    }

    fn memory(&self) -> usize {
        let texts = self.args.iter().chain([&self.cmd]).chain(&self.tag);
        self.output_memory() + texts.map(|text| size_of::<String>() + text.len()).sum::<usize>()
    }
}

impl History {
    pub(crate) fn begin(&self, info: &ProcessInfo) -> CommandId {
        let (cmd, args) =
            info.config.as_ref().map(|config| (config.cmd.clone(), config.args.clone())).unwrap_or_default();
        let record = LoggedCommand {
            pid: info.pid,
            tag: info.tag.clone(),
            cmd,
            args,
            started_at: now(),
            tails: Default::default(),
            sent: [0; 3],
            end: None,
            changed: Arc::default(),
        };
        let uptime = clock_gettime(ClockId::Monotonic);
        let nanos = (uptime.tv_sec * 1_000_000_000 + uptime.tv_nsec).cast_unsigned();
        let mut state = self.0.lock();
        let id = CommandId(nanos.max(state.last_id.0 + 1));
        state.last_id = id;
        state.records.insert(id, record);
        id
    }

    pub(crate) fn append(&self, id: CommandId, chunk: &Output) {
        let State { records, running_memory, .. } = &mut *self.0.lock();
        let Some(record) = records.get_mut(&id) else { return };
        let (stream, bytes) = stream_of(chunk);
        let tail = &mut record.tails[stream];
        *running_memory -= tail.memory();
        tail.push(bytes);
        *running_memory += tail.memory();
        record.changed.notify_waiters();

        while *running_memory > RUNNING_BUDGET {
            let running = records.values_mut().filter(|record| record.end.is_none());
            let tails = running.flat_map(|record| &mut record.tails);
            let Some(largest) = tails.max_by_key(|tail| tail.memory()) else { break };
            *running_memory -= largest.memory();
            largest.halve();
            *running_memory += largest.memory();
        }
    }

    pub(crate) fn finish(&self, id: CommandId, end: EndEvent) {
        let state = &mut *self.0.lock();
        let Some(record) = state.records.get_mut(&id) else { return };
        record.end = Some((end, now()));
        record.changed.notify_waiters();
        state.running_memory -= record.output_memory();
        state.finished_memory += record.memory();
        state.finished.push_back(id);
        while state.finished_memory > FINISHED_BUDGET || state.finished.len() > MAX_FINISHED {
            state.forget_oldest();
        }
    }

    /// Drops the commands with this tag. One may be just short of being noted as finished.
    pub(crate) fn forget(&self, tag: &str) {
        let State { records, finished, running_memory, finished_memory, .. } = &mut *self.0.lock();
        for (id, record) in records.extract_if(.., |_, record| record.tag.as_deref() == Some(tag)) {
            match record.end {
                Some(_) => *finished_memory -= record.memory(),
                None => *running_memory -= record.output_memory(),
            }
            finished.retain(|other| *other != id);
        }
    }

    pub(crate) fn forget_finished(&self) {
        let mut state = self.0.lock();
        while !state.finished.is_empty() {
            state.forget_oldest();
        }
    }
}

impl State {
    fn forget_oldest(&mut self) {
        if let Some(record) = self.finished.pop_front().and_then(|id| self.records.remove(&id)) {
            self.finished_memory -= record.memory();
        }
    }
}

/// The index of a chunk's tail, and its bytes.
pub(crate) fn stream_of(chunk: &Output) -> (usize, &Bytes) {
    match chunk {
        Output::Stdout(bytes) => (0, bytes),
        Output::Stderr(bytes) => (1, bytes),
        Output::Pty(bytes) => (2, bytes),
    }
}

fn now() -> Timestamp {
    let now = clock_gettime(ClockId::Realtime);
    Timestamp { seconds: now.tv_sec, nanos: now.tv_nsec.try_into().unwrap_or_default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(history: &History, output_len: usize) -> CommandId {
        let id = history.begin(&ProcessInfo::default());
        history.append(id, &Output::Stdout(Bytes::from(vec![0; output_len])));
        id
    }

    fn kept(history: &History, id: CommandId) -> Option<usize> {
        history.0.lock().records.get(&id).map(|record| record.tails[0].since(0).len())
    }

    #[test]
    fn running_commands_share_their_budget_and_spare_the_quiet_and_the_finished() {
        let history = History::default();
        let (done, quiet) = (run(&history, 1 << 20), run(&history, 100));
        history.finish(done, EndEvent::default());
        let loud: Vec<_> = (0..30).map(|_| run(&history, 2 << 20)).collect();
        let lens: Vec<_> = loud.iter().map(|id| kept(&history, *id).unwrap()).collect();
        assert!(lens.iter().sum::<usize>() <= RUNNING_BUDGET && lens.iter().all(|len| *len >= 256 << 10));
        assert_eq!((kept(&history, done), kept(&history, quiet)), (Some(1 << 20), Some(100)));
    }

    #[test]
    fn the_first_to_finish_is_the_first_forgotten_by_size_and_by_count() {
        for (output_len, room) in [(1 << 20, 7), (0, MAX_FINISHED)] {
            let history = History::default();
            let long = run(&history, output_len);
            let short: Vec<_> = (0..room)
                .map(|_| run(&history, output_len))
                .inspect(|id| history.finish(*id, EndEvent::default()))
                .collect();
            assert!(kept(&history, short[0]).is_some());
            history.finish(long, EndEvent::default());
            let found = [short[0], short[1], long].map(|id| kept(&history, id));
            assert_eq!(found, [None, Some(output_len), Some(output_len)]);
        }
    }
}
