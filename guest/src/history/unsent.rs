//! The output that no reader has been sent, which goes to the next one that connects.

use aenv_protocol::connect::{Code, Error};
use aenv_protocol::envd::process::process_event::EndEvent;
use aenv_protocol::envd::process::process_event::data_event::Output;
use aenv_protocol::envd::process::process_selector::Selector;
use bytes::Bytes;

use super::{CommandId, History, stream_of};

/// As much as one read of a pipe gives, so that clients meet no larger message than usual.
const CHUNK_LEN: usize = 64 << 10;
/// In the order of a record's tails.
const LABELS: [fn(Bytes) -> Output; 3] = [Output::Stdout, Output::Stderr, Output::Pty];

/// How far one reader has been sent each of a command's streams.
pub(crate) struct Cursor {
    id: CommandId,
    offsets: [u64; 3],
}

impl Cursor {
    pub(crate) fn at_start(id: CommandId) -> Self {
        Self { id, offsets: [0; 3] }
    }
}

impl History {
    /// The newest finished command that matches, with its pid and its end.
    pub(crate) fn finished(&self, selector: &Selector) -> Option<(CommandId, u32, EndEvent)> {
        let state = self.0.lock();
        let mut matches = state.records.iter().rev().filter(|(_, record)| match selector {
            Selector::Pid(pid) => record.pid == *pid,
            Selector::Tag(tag) => record.tag.as_ref() == Some(tag),
        });
        matches.find_map(|(id, record)| Some((*id, record.pid, record.end.as_ref()?.0.clone())))
    }

    /// What is kept of the unsent output, and where it starts.
    ///
    /// A reader joins a running command in mid-stream anyway. But it would take what it gets of a
    /// finished one for the whole, so the first to ask is told of a loss.
    pub(crate) fn unsent(&self, id: CommandId) -> Result<(Cursor, Vec<Output>), Error> {
        let mut state = self.0.lock();
        let Some(record) = state.records.get_mut(&id) else { return Ok((Cursor::at_start(id), Vec::new())) };
        let offsets = std::array::from_fn(|stream| record.sent[stream].max(record.tails[stream].first()));
        let lost = offsets.iter().sum::<u64>() - record.sent.iter().sum::<u64>();
        if let (1.., Some((end, _))) = (lost, &record.end) {
            record.sent = offsets;
            let message = format!(
                "process {} ended with {}, and the first {lost} bytes that nobody read are gone: \
                 connect again for the rest",
                record.pid, end.status
            );
            return Err(Error::new(Code::DataLoss, message));
        }
        let mut chunks = Vec::new();
        for ((tail, offset), label) in record.tails.iter().zip(offsets).zip(LABELS) {
            let bytes = Bytes::from(tail.since(offset));
            chunks.extend(bytes.chunks(CHUNK_LEN).map(|chunk| label(bytes.slice_ref(chunk))));
        }
        Ok((Cursor { id, offsets }, chunks))
    }

    /// Notes that a reader has been sent its next chunk.
    pub(crate) fn advance(&self, cursor: &mut Cursor, chunk: &Output) {
        let (stream, bytes) = stream_of(chunk);
        cursor.offsets[stream] += bytes.len() as u64;
        if let Some(record) = self.0.lock().records.get_mut(&cursor.id) {
            record.sent[stream] = record.sent[stream].max(cursor.offsets[stream]);
        }
    }
}
