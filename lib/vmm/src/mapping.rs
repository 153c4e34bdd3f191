//! A guest's memory, as its VMM has mapped it, seen from outside that process.

#![allow(unsafe_code)]

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
    ptr,
};

pub(crate) const PAGE: usize = 4096;
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;
/// How much memory's entries are read from `pagemap` at a time.
const STRIDE: usize = 64 << 20;

/// Whole pages, as offsets in the guest's memory.
pub(crate) type Run = Range<u64>;

/// A private mapping of a file.
pub(crate) struct Mapping {
    pub(crate) pid: i32,
    pub(crate) address: u64,
    pub(crate) bytes: u64,
}

impl Mapping {
    /// Where a process has mapped all `bytes` of `file`.
    pub(crate) fn find(pid: i32, file: &Path, bytes: u64) -> io::Result<Self> {
        let whole =
            Self::parts(pid, file)?.into_iter().map(|(_, part)| part).find(|part| part.bytes == bytes);
        whole.ok_or_else(|| io::Error::other("the VMM has not mapped its memory device"))
    }

    /// Each part of `file` that a process has mapped, with its offset there.
    fn parts(pid: i32, file: &Path) -> io::Result<Vec<(u64, Self)>> {
        // The inode identifies it from any mount namespace, which a path would not.
        let inode = file.metadata()?.ino().to_string();
        let maps = fs::read(format!("/proc/{pid}/maps"))?;
        let part = |line: &str| {
            let hex = |text| u64::from_str_radix(text, 16).ok();
            let mut fields = line.split_ascii_whitespace();
            let (start, end) = fields.next()?.split_once('-')?;
            let (address, end, offset) = (hex(start)?, hex(end)?, hex(fields.nth(1)?)?);
            let is_it = fields.nth(1)? == inode;
            is_it.then_some((offset, Self { pid, address, bytes: end - address }))
        };
        Ok(String::from_utf8_lossy(&maps).lines().filter_map(part).collect())
    }

    pub(crate) fn pagemap(&self) -> io::Result<File> {
        File::open(format!("/proc/{}/pagemap", self.pid))
    }

    /// What has been written since the mapping was made, and not given back since. A page turns
    /// anonymous at its first write. Nothing is reset by looking.
    pub(crate) fn private_runs(&self) -> io::Result<Vec<Run>> {
        self.private_in(&self.pagemap()?, 0..self.bytes)
    }

    pub(crate) fn private_in(&self, pagemap: &File, within: Run) -> io::Result<Vec<Run>> {
        self.runs(pagemap, within, |entry| entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0)
    }

    /// The pages whose entries in `pagemap` are wanted.
    fn runs(&self, pagemap: &File, within: Run, is_wanted: impl Fn(u64) -> bool) -> io::Result<Vec<Run>> {
        let (mut buffer, page) = (vec![0; length(&within).min(STRIDE) / PAGE * 8], PAGE as u64);
        let mut runs: Vec<Run> = Vec::new();
        for start in within.clone().step_by(STRIDE) {
            let part = start..within.end.min(start + STRIDE as u64);
            let entries = &mut buffer[..length(&part) / PAGE * 8];
            pagemap.read_exact_at(entries, (self.address + start) / page * 8)?;
            for (entry, offset) in entries.as_chunks().0.iter().zip(part.step_by(PAGE)) {
                if !is_wanted(u64::from_ne_bytes(*entry)) {
                    continue;
                }
                match runs.last_mut() {
                    Some(run) if run.end == offset => run.end += page,
                    _ => runs.push(offset..offset + page),
                }
            }
        }
        Ok(runs)
    }

    /// Fills `buffer` with at most 1,024 runs, end to end. It copies once, and `/proc/PID/mem` twice.
    pub(crate) fn read(&self, runs: &[Run], buffer: &mut [u8]) -> io::Result<()> {
        let there = |run: &Run| libc::iovec {
            iov_base: ptr::without_provenance_mut(length(&(0..self.address + run.start))),
            iov_len: length(run),
        };
        let remote: Vec<_> = runs.iter().map(there).collect();
        let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: the kernel writes to `buffer` alone. The other addresses are the other process's.
        let read = unsafe {
            libc::process_vm_readv(self.pid, &raw const local, 1, remote.as_ptr(), remote.len() as u64, 0)
        };
        match usize::try_from(read) {
            Ok(read) if read == buffer.len() => Ok(()),
            Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }
}

/// The ranges of `file` that a process has touched, or that the kernel has mapped beside those.
pub fn touched(pid: i32, file: &Path) -> io::Result<Vec<Range<u64>>> {
    let mut touched = Vec::new();
    for (offset, part) in Mapping::parts(pid, file)? {
        let runs = part.runs(&part.pagemap()?, 0..part.bytes, |entry| entry & PRESENT != 0)?;
        touched.extend(runs.into_iter().map(|run| offset + run.start..offset + run.end));
    }
    Ok(touched)
}

pub(crate) fn length(run: &Run) -> usize {
    usize::try_from(run.end - run.start).expect("addresses have 64 bits")
}
