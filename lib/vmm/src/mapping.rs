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

/// Firecracker maps the memory between these offsets apart, as the guest's addresses have a gap at each.
pub(crate) const REGION_STARTS: [u64; 3] = [0, 3 << 30, 255 << 30];

/// A private mapping of a file. Firecracker puts anonymous memory in place of the parts that a guest gives back.
pub(crate) struct Mapping {
    pub(crate) pid: i32,
    pub(crate) bytes: u64,
    /// In order.
    pub(crate) regions: Vec<Region>,
}

/// A part of a file, and the address of its start.
#[derive(Clone)]
pub(crate) struct Region {
    pub(crate) run: Run,
    pub(crate) address: u64,
}

impl Region {
    /// Where `offset` would be if the region reached that far.
    fn address_of(&self, offset: u64) -> u64 {
        self.address.wrapping_add(offset).wrapping_sub(self.run.start)
    }

    fn within(&self, run: &Run) -> Option<Self> {
        let run = run.start.max(self.run.start)..run.end.min(self.run.end);
        (!run.is_empty()).then(|| Self { address: self.address_of(run.start), run })
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.address..self.address_of(self.run.end)
    }
}

impl Mapping {
    /// Where a process has mapped all `bytes` of `file`.
    pub(crate) fn find(pid: i32, file: &Path, bytes: u64) -> io::Result<Self> {
        let parts = parts(pid, file)?;
        let ends = REGION_STARTS[1..].iter().copied().filter(|it| *it < bytes).chain([bytes]);
        let region = |run: Run| {
            let found = parts.iter().find_map(|it| it.within(&run));
            let found = found.ok_or_else(|| io::Error::other("the VMM has not mapped its memory device"))?;
            Ok(Region { address: found.address_of(run.start), run })
        };
        let regions = REGION_STARTS.into_iter().zip(ends).map(|(start, end)| region(start..end));
        Ok(Self { pid, bytes, regions: regions.collect::<io::Result<_>>()? })
    }

    pub(crate) fn pieces(&self, run: Run) -> impl Iterator<Item = Region> {
        self.regions.iter().filter_map(move |it| it.within(&run))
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
        let strides =
            within.clone().step_by(STRIDE).map(|start| start..within.end.min(start + STRIDE as u64));
        for Region { run: part, address } in strides.flat_map(|it| self.pieces(it)) {
            let entries = &mut buffer[..length(&part) / PAGE * 8];
            pagemap.read_exact_at(entries, address / page * 8)?;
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

    /// Fills `buffer` with at most 1,000 runs, end to end. It copies once, and `/proc/PID/mem` twice.
    pub(crate) fn read(&self, runs: &[Run], buffer: &mut [u8]) -> io::Result<()> {
        let there = |piece: Region| libc::iovec {
            iov_base: ptr::without_provenance_mut(length(&(0..piece.address))),
            iov_len: length(&piece.run),
        };
        let remote: Vec<_> = runs.iter().flat_map(|run| self.pieces(run.clone())).map(there).collect();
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

/// Whether the host lets this process read another's memory. Yama and containers can forbid it.
pub(crate) fn is_readable(pid: i32) -> bool {
    let nothing = Region { run: 0..1, address: 0 };
    let read = Mapping { pid, bytes: 1, regions: vec![nothing.clone()] }.read(&[nothing.run], &mut [0]);
    read.is_err_and(|it| it.raw_os_error() == Some(libc::EFAULT))
}

/// Each part of `file` that a process has mapped.
pub(crate) fn parts(pid: i32, file: &Path) -> io::Result<Vec<Region>> {
    // These identify it from any mount namespace, which a path would not.
    let file = file.metadata()?;
    let device = format!("{:02x}:{:02x}", rustix::fs::major(file.dev()), rustix::fs::minor(file.dev()));
    let (inode, maps) = (file.ino().to_string(), fs::read(format!("/proc/{pid}/maps"))?);
    let part = |line: &str| {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let (address, end, offset) = (hex(start)?, hex(end)?, hex(fields.nth(1)?)?);
        let is_it = fields.next()? == device && fields.next()? == inode;
        is_it.then_some(Region { run: offset..offset + (end - address), address })
    };
    Ok(String::from_utf8_lossy(&maps).lines().filter_map(part).collect())
}

/// The ranges of `file` that a process has touched, or that the kernel has mapped beside those.
pub fn touched(pid: i32, file: &Path) -> io::Result<Vec<Range<u64>>> {
    let mut regions = parts(pid, file)?;
    regions.sort_unstable_by_key(|it| it.run.start);
    let mapping = Mapping { pid, bytes: regions.last().map_or(0, |it| it.run.end), regions };
    mapping.runs(&mapping.pagemap()?, 0..mapping.bytes, |entry| entry & PRESENT != 0)
}

pub(crate) fn length(run: &Run) -> usize {
    usize::try_from(run.end - run.start).expect("addresses have 64 bits")
}
