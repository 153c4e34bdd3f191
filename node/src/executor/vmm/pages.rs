//! Saving the pages that a QEMU guest has changed, from outside its process.
//!
//! A page of a private file mapping turns anonymous at its first write, and `/proc/PID/pagemap`
//! shows which have. Those that the chain already holds, from an earlier capture of the same VM,
//! are left out. Nothing is reset by looking, so this can be repeated.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use aenv_image::Pointer;
use aenv_overlaybd::LayerWriter;

use super::{MEMORY, SAVED_MEMORY, Save, VmmError};

const PAGE: usize = 4096;
const LONGEST_RUN: u64 = 1 << 20;
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;

pub(super) fn save_changed(save: &Save) -> Result<(), VmmError> {
    let address =
        mapping(save.pid, &save.dir.join(MEMORY), save.memory_bytes).map_err(VmmError::ReadMemory)?;
    let runs = written_runs(save.pid, address, save.memory_bytes).map_err(VmmError::ReadMemory)?;
    let memory = File::open(format!("/proc/{}/mem", save.pid)).map_err(VmmError::ReadMemory)?;
    // A stopped guest must not wait for a network, so only the local top of the chain is compared.
    let is_local = |path: &&PathBuf| Pointer::read(path).is_ok_and(|pointer| pointer.is_none());
    let remote = save.below.len() - save.below.iter().rev().take_while(is_local).count();
    let below = save.lazy.stack(&save.below[remote..])?;
    let mut layer = LayerWriter::create(save.dir.join(SAVED_MEMORY), save.memory_bytes)?;
    let (mut now, mut then) = (Vec::new(), Vec::new());
    for run in runs {
        let length = usize::try_from(run.end - run.start).expect("runs are short");
        now.resize(length, 0);
        then.resize(length, 0);
        memory.read_exact_at(&mut now, address + run.start).map_err(VmmError::ReadMemory)?;
        below.read_at(&mut then, run.start)?;
        for ((now, then), offset) in now.chunks(PAGE).zip(then.chunks(PAGE)).zip(run.step_by(PAGE)) {
            // Zeros in a part of the chain may be a gap in it.
            if now == then && (remote == 0 || now != [0; PAGE]) {
                continue;
            }
            if now == [0; PAGE] {
                layer.zero(offset, PAGE as u64)?;
            } else {
                layer.write(offset, now)?;
            }
        }
    }
    Ok(layer.finish()?)
}

/// The address at which a process has mapped all `bytes` of `file`.
fn mapping(pid: i32, file: &Path, bytes: u64) -> io::Result<u64> {
    // The inode and the size identify it from any mount namespace, which a path would not.
    let inode = file.metadata()?.ino().to_string();
    let maps = fs::read(format!("/proc/{pid}/maps"))?;
    let found = String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let mut fields = line.split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let (start, end) = (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
        (fields.nth(3)? == inode && end - start == bytes).then_some(start)
    });
    found.ok_or_else(|| io::Error::other("the VMM has not mapped its memory device"))
}

/// The byte ranges of a mapping that have been written since it was made.
fn written_runs(pid: i32, address: u64, bytes: u64) -> io::Result<Vec<Range<u64>>> {
    let page = PAGE as u64;
    let mut entries = vec![0; usize::try_from(bytes / page * 8).map_err(io::Error::other)?];
    File::open(format!("/proc/{pid}/pagemap"))?.read_exact_at(&mut entries, address / page * 8)?;
    let mut runs: Vec<Range<u64>> = Vec::new();
    for (entry, offset) in entries.as_chunks().0.iter().zip((0..bytes).step_by(PAGE)) {
        let entry = u64::from_ne_bytes(*entry);
        if entry & (PRESENT | SWAPPED) == 0 || entry & FILE_BACKED != 0 {
            continue;
        }
        match runs.last_mut() {
            Some(run) if run.end == offset && run.end - run.start < LONGEST_RUN => run.end += page,
            _ => runs.push(offset..offset + page),
        }
    }
    Ok(runs)
}
