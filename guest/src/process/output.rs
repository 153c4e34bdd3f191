//! Hands one process's output to any number of listeners, in bounded memory.
//!
//! The process runs at the pace of its fastest listener.
//!
//! | A listener that | Holds up the process | Loses output |
//! |---|---|---|
//! | is slow, and the fastest | yes, once [`WINDOW`] behind | never |
//! | takes nothing | for a [`MOMENT`]; for the stall limit, once [`RESERVE`] behind | once [`MAX_BACKLOG`] behind |
//! | is slower than another | never | once [`MAX_BACKLOG`] behind |
//!
//! A listener never sees a gap: if it loses output, its stream ends with an error.

use std::collections::VecDeque;
use std::mem::discriminant;
use std::sync::Arc;
use std::time::Duration;

use aenv_protocol::connect::{Code, Error};
use aenv_protocol::envd::process::process_event::data_event::Output;
use aenv_protocol::envd::process::process_event::{DataEvent, EndEvent, Event};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::supervisor::CHUNK_LEN;
use crate::history::stream_of;

const WINDOW: usize = 256 << 10;
/// What is held for a listener that has stopped, before the process waits to see if it resumes.
const RESERVE: usize = 4 << 20;
const MAX_BACKLOG: usize = 8 << 20;
const MOMENT: Duration = Duration::from_millis(100);
/// What a queued chunk costs besides its bytes.
const CHUNK_OVERHEAD: usize = 96;

#[derive(Default)]
pub(super) struct Broadcast(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    /// There is output, or the end.
    published: Notify,
    /// A listener took output, came or left.
    consumed: Notify,
}

#[derive(Default)]
struct State {
    queues: Vec<Queue>,
    next_id: u64,
    end: Option<EndEvent>,
}

struct Queue {
    id: u64,
    chunks: VecDeque<Output>,
    backlog: usize,
    /// When the listener last took a chunk, or had none to take.
    progressed: Instant,
}

fn cost(chunk: &Output) -> usize {
    chunk.encoded_len() + CHUNK_OVERHEAD
}

impl Queue {
    /// Small chunks of one stream that have piled up are joined, since a reader pays for each message.
    fn pop(&mut self) -> Option<Output> {
        let (kind, mut len) = (discriminant(self.chunks.front()?), 0);
        let fits = |chunk: &&Output| {
            len += stream_of(chunk).1.len();
            discriminant(*chunk) == kind && len <= CHUNK_LEN
        };
        let count = self.chunks.iter().take_while(fits).count().max(1);
        let mut chunks = Vec::from_iter(self.chunks.drain(..count));
        self.backlog -= chunks.iter().map(cost).sum::<usize>();
        let joined =
            (count > 1).then(|| Vec::from_iter(chunks.iter().map(|it| &stream_of(it).1[..])).concat());
        let mut chunk = chunks.pop()?;
        if let (Some(joined), Output::Stdout(bytes) | Output::Stderr(bytes) | Output::Pty(bytes)) =
            (joined, &mut chunk)
        {
            *bytes = joined.into();
        }
        Some(chunk)
    }
}

impl Broadcast {
    /// Listens from now on.
    pub(super) fn listen(&self) -> Listener {
        let mut state = self.0.state.lock();
        let id = state.next_id;
        state.next_id += 1;
        state.queues.push(Queue { id, chunks: VecDeque::new(), backlog: 0, progressed: Instant::now() });
        self.0.consumed.notify_one();
        Listener { shared: self.0.clone(), id, finished: false }
    }

    /// Waits until a listener has room for more output, or none is worth waiting for.
    pub(super) async fn wanted(&self, stall: Duration) {
        while let Some(until) = self.held_until(stall) {
            let _ = timeout_at(until, self.0.consumed.notified()).await;
        }
    }

    fn held_until(&self, stall: Duration) -> Option<Instant> {
        let state = self.0.state.lock();
        if state.queues.iter().any(|queue| queue.backlog < WINDOW) {
            return None;
        }
        let has_reserve = state.queues.iter().all(|queue| queue.backlog < RESERVE);
        let patience = if has_reserve { MOMENT.min(stall) } else { stall };
        let until = state.queues.iter().map(|queue| queue.progressed + patience).max()?;
        (until > Instant::now()).then_some(until)
    }

    pub(super) fn publish(&self, chunk: &Output) {
        self.0.state.lock().queues.retain_mut(|queue| {
            if queue.chunks.is_empty() {
                queue.progressed = Instant::now();
            }
            queue.chunks.push_back(chunk.clone());
            queue.backlog += cost(chunk);
            queue.backlog <= MAX_BACKLOG
        });
        self.0.published.notify_waiters();
    }

    pub(super) fn finish(&self, end: EndEvent) {
        self.0.state.lock().end = Some(end);
        self.0.published.notify_waiters();
    }

    pub(super) fn has_ended(&self) -> bool {
        self.0.state.lock().end.is_some()
    }

    pub(super) async fn ended(&self) {
        loop {
            let published = self.0.published.notified();
            if self.has_ended() {
                return;
            }
            published.await;
        }
    }
}

pub(super) struct Listener {
    shared: Arc<Shared>,
    id: u64,
    finished: bool,
}

impl Listener {
    /// Data, then the end or an error, then `None`.
    pub(super) async fn next(&mut self) -> Option<Result<Event, Error>> {
        while !self.finished {
            let published = self.shared.published.notified();
            if let Some(event) = self.take() {
                self.finished = !matches!(event, Ok(Event::Data(_)));
                return Some(event);
            }
            published.await;
        }
        None
    }

    fn take(&self) -> Option<Result<Event, Error>> {
        let mut state = self.shared.state.lock();
        let Some(queue) = state.queues.iter_mut().find(|queue| queue.id == self.id) else {
            let message = format!(
                "this reader fell more than {} MiB behind the process, which went on without it",
                MAX_BACKLOG >> 20
            );
            return Some(Err(Error::new(Code::DataLoss, message)));
        };
        let Some(chunk) = queue.pop() else {
            return state.end.as_ref().map(|end| Ok(Event::End(end.clone())));
        };
        queue.progressed = Instant::now();
        self.shared.consumed.notify_one();
        Some(Ok(Event::Data(DataEvent { output: Some(chunk) })))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shared.state.lock().queues.retain(|queue| queue.id != self.id);
        self.shared.consumed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_that_pile_up_are_joined_within_a_stream_and_keep_their_order() {
        let (out, err) = (|it: &str| Output::Stdout(it.to_owned().into()), Output::Stderr("c".into()));
        let (broadcast, full) = (Broadcast::default(), out(&"e".repeat(CHUNK_LEN)));
        let listener = broadcast.listen();
        [out("a"), out("b"), err.clone(), out("d"), full.clone()].iter().for_each(|it| broadcast.publish(it));
        let wanted =
            [out("ab"), err, out("d"), full].map(|it| Ok(Event::Data(DataEvent { output: Some(it) })));
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| listener.take())), wanted);
        assert_eq!(broadcast.0.state.lock().queues[0].backlog, 0);
    }
}
