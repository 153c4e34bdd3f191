//! A pointer as a [`Source`]: reads are cut into chunks, and sequential ones start read-ahead.

use std::{
    fs::File,
    io,
    ops::Range,
    sync::{Arc, atomic::Ordering},
    thread,
};

use aenv_oci::digest::CHUNK;
use aenv_overlaybd::Source;
use parking_lot::Mutex;

use super::{
    Setup, Shared,
    ahead::Streams,
    background,
    blob::{Blob, LONGEST_RUN},
    cache::Need,
    memory,
};
use crate::Pointer;

/// The most requests that read-ahead has under way, over all blobs.
const MOST_READING_AHEAD: usize = 16;

/// The [`Source`] that a layer holds. The blob counts as open for as long as this lives.
pub(super) struct Remote {
    blob: Arc<Blob>,
    streams: Mutex<Streams>,
    _open: Arc<()>,
    /// The pointer's file. Holding it keeps its inode from naming another layer.
    _file: File,
}

impl Remote {
    pub(super) fn open(shared: &Arc<Shared>, pointer: Pointer, file: File) -> Self {
        let open = Arc::new(());
        let blob = Arc::new(Blob::new(shared.clone(), pointer, Arc::downgrade(&open)));
        background::opened(&blob);
        Self { blob, streams: Mutex::default(), _open: open, _file: file }
    }

    fn read_ahead(&self, setup: &Setup, read: Range<u64>) {
        let blob = &self.blob;
        // What is read ahead must still be there when the reader comes.
        let most = || match setup.cache.capacity() {
            0 => memory::CAPACITY / 4,
            capacity => (capacity / 4).min(2 * LONGEST_RUN),
        };
        let ahead = self.streams.lock().note(read, most);
        let mut ahead = ahead.start..ahead.end.min(blob.chunks());
        let busy = &blob.shared.reading_ahead;
        while busy.load(Ordering::Relaxed) < MOST_READING_AHEAD
            && let Some(mut run) = blob.claim_next(setup, &mut ahead)
        {
            busy.fetch_add(1, Ordering::Relaxed);
            let blob = blob.clone();
            let fetch = move || {
                // The reader reports a failure, if it comes this far and fails too.
                let _ = blob.attempt(&blob.shared.setup(), &mut run, Need::Wanted);
                blob.shared.reading_ahead.fetch_sub(1, Ordering::Relaxed);
            };
            if thread::Builder::new().name("lazy-ahead".into()).spawn(fetch).is_err() {
                busy.fetch_sub(1, Ordering::Relaxed);
            }
        }
    }
}

impl Source for Remote {
    fn size(&self) -> io::Result<u64> {
        Ok(self.blob.pointer.size)
    }

    fn try_read_into(&self, mut buf: &mut [u8], offset: u64) -> bool {
        if buf.is_empty()
            || offset.checked_add(buf.len() as u64).is_none_or(|end| end > self.blob.pointer.size)
        {
            return false;
        }
        let (setup, chunks) = (self.blob.shared.setup(), covering(offset, buf.len() as u64));
        let mut at = usize::try_from(offset % CHUNK as u64).expect("it is inside a chunk");
        for index in chunks.clone() {
            let (part, rest) = buf.split_at_mut(buf.len().min(CHUNK - at));
            if !self.blob.read_held(&setup, index, at, part) {
                return false;
            }
            (buf, at) = (rest, 0);
        }
        self.read_ahead(&setup, chunks);
        true
    }

    fn read_into(&self, mut buf: &mut [u8], offset: u64) -> io::Result<()> {
        if offset.checked_add(buf.len() as u64).is_none_or(|end| end > self.blob.pointer.size) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if buf.is_empty() {
            return Ok(());
        }
        let (setup, chunks) = (self.blob.shared.setup(), covering(offset, buf.len() as u64));
        self.read_ahead(&setup, chunks.clone());
        let mut at = usize::try_from(offset % CHUNK as u64).expect("it is inside a chunk");
        // What this read fetched is used directly, as a small cache may have dropped it already.
        let mut fetched = Vec::new().into_iter();
        for index in chunks.clone() {
            let (part, rest) = buf.split_at_mut(buf.len().min(CHUNK - at));
            while fetched.as_slice().is_empty() && !self.blob.read_held(&setup, index, at, part) {
                fetched = self.blob.obtain(&setup, index..chunks.end)?.into_iter();
            }
            if let Some(chunk) = fetched.next() {
                part.copy_from_slice(&chunk[at..][..part.len()]);
            }
            (buf, at) = (rest, 0);
        }
        Ok(())
    }

    fn forget(&self, offset: u64, len: u64) -> bool {
        let blob = &self.blob;
        // Chunks that match their hashes are the blob's own, so the damage is in the blob.
        if blob.pointer.chunks.is_some() {
            return false;
        }
        let (cache, chunks) = (&blob.shared.setup().cache, covering(offset, len));
        blob.shared.memory.forget(|key| key.blob == blob.key && chunks.contains(&key.index));
        match chunks.end - chunks.start {
            count if count >= blob.chunks() && cache.is_writer() => cache.remove_blob(blob.key),
            _ if cache.is_writer() => chunks.for_each(|index| _ = cache.remove(blob.key.chunk(index))),
            _ => blob.distrusted.store(true, Ordering::Relaxed),
        }
        true
    }
}

fn covering(offset: u64, len: u64) -> Range<u64> {
    offset / CHUNK as u64..offset.saturating_add(len).div_ceil(CHUNK as u64)
}
