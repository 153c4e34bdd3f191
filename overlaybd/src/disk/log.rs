//! Appends to an upper layer's index log.
//!
//! A system call for each record would cost half as much as the write that it describes, so the
//! end of a busy log is mapped. A store to a shared mapping is in the page cache at once, and
//! outlives the process as a `pwrite` does. Replay skips the zeros that the log is extended with.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::blob::u64_at;
use crate::extent::in_memory;
use crate::lsmt::{FILLER, LABEL_LEN, RECORD_LEN};

/// A shorter log is not worth a mapping, and most stay shorter.
const MAPPED_FROM: u64 = 2 * LABEL_LEN;
const WINDOW: u64 = 32 << 10;

pub(super) struct Log {
    pub(super) file: File,
    tail: Mutex<Tail>,
}

struct Tail {
    /// Where the next record goes.
    end: u64,
    window: Option<Window>,
    may_map: Option<bool>,
}

impl Log {
    /// Continues `file` at `end`, past which it holds nothing.
    pub(super) fn new(file: File, end: u64) -> Self {
        Self { file, tail: Tail { end, window: None, may_map: None }.into() }
    }

    /// Hands one record to the kernel. If that fails, replay will not find it.
    pub(super) fn append(&self, record: &[u8; RECORD_LEN]) -> io::Result<()> {
        let mut tail = self.tail.lock();
        let end = tail.end;
        if end >= MAPPED_FROM
            && tail.window.as_ref().is_none_or(|window| end >= window.start + WINDOW)
            && *tail.may_map.get_or_insert_with(|| rewrites_in_place(&self.file))
        {
            // A nearly full disk may still have room for the record alone.
            tail.window = Window::open(&self.file, end).ok();
        }
        match &tail.window {
            Some(window) => window.store(end, record),
            // A record lies inside one block, so it is written whole or not at all.
            None => self.file.write_all_at(record, end)?,
        }
        tail.end += RECORD_LEN as u64;
        Ok(())
    }
}

/// Elsewhere, and on XFS once a file has been reflinked, a store may need a new block,
/// and a full disk would answer it with `SIGBUS`.
fn rewrites_in_place(file: &File) -> bool {
    let kinds = [libc::EXT4_SUPER_MAGIC, libc::TMPFS_MAGIC];
    rustix::fs::fstatfs(file).is_ok_and(|system| kinds.contains(&system.f_type))
}

/// `WINDOW` bytes of the log, from `start`.
struct Window {
    words: *mut AtomicU64,
    start: u64,
}

// SAFETY: the mapping belongs to this value alone, and to no thread in particular.
unsafe impl Send for Window {}

impl Window {
    /// Maps the part of the log that holds `end`, and has the file system set space aside for it.
    fn open(file: &File, end: u64) -> io::Result<Self> {
        let (start, access) = (end - end % WINDOW, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks an address that is not in use.
        let words =
            unsafe { mmap(ptr::null_mut(), in_memory(WINDOW), access, MapFlags::SHARED, file, start) };
        let window = Self { words: words?.cast(), start };
        file.write_all_at(&vec![0; in_memory(start + WINDOW - end)], end)?;
        Ok(window)
    }

    /// The process may die between any two stores, so the record is filler until the last one.
    fn store(&self, at: u64, record: &[u8; RECORD_LEN]) {
        // SAFETY: the range is aligned and mapped until `self` drops, and the file covers it.
        let words = unsafe { std::slice::from_raw_parts(self.words, in_memory(WINDOW / 8)) };
        let first = in_memory((at - self.start) / 8);
        for (word, value) in [(0, u64_at(&FILLER, 0)), (1, u64_at(record, 8)), (0, u64_at(record, 0))] {
            words[first + word].store(value.to_le(), Ordering::Release);
            // Keeps the compiler from dropping the first store as overwritten.
            std::sync::atomic::compiler_fence(Ordering::SeqCst);
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: no reference into the mapping outlives `self`.
        let _ = unsafe { munmap(self.words.cast(), in_memory(WINDOW)) };
    }
}
