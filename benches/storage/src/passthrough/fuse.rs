//! A FUSE mount that is a single file, with a thread for each core. Offsets are those of `linux/fuse.h`.

use std::ffi::CString;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;

use anyhow::Result;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

const LONGEST_TRANSFER: u32 = 512 << 10;
const GETATTR: u32 = 3;
const OPEN: u32 = 14;
const READ: u32 = 15;
const WRITE: u32 = 16;
const FSYNC: u32 = 20;
const INIT: u32 = 26;
/// `ASYNC_READ`, `BIG_WRITES`, `ASYNC_DIO` and `MAX_PAGES`.
const INIT_FLAGS: u32 = 1 | 1 << 5 | 1 << 15 | 1 << 22;
/// `DIRECT_IO`, `NOFLUSH` and `PARALLEL_DIRECT_WRITES`.
const OPEN_FLAGS: u32 = 1 | 1 << 5 | 1 << 6;

pub(super) fn serve(raw: File, path: &Path) -> Result<()> {
    let fuse = File::options().read(true).write(true).open("/dev/fuse")?;
    let fd = fuse.as_raw_fd();
    let options = format!("fd={fd},rootmode=100000,user_id=0,group_id=0,max_read={LONGEST_TRANSFER}");
    File::create(path)?;
    mount("passthrough", path, "fuse", MountFlags::empty(), &*CString::new(options)?)?;
    for _ in 0..thread::available_parallelism()?.get() {
        let (fuse, raw) = (fuse.try_clone()?, raw.try_clone()?);
        thread::Builder::new().name("passthrough".into()).spawn(move || answer(&fuse, &raw))?;
    }
    // Until the kernel has asked for the size, it takes every write to extend the file.
    path.metadata()?;
    super::lend(path);
    Ok(unmount(path, UnmountFlags::DETACH)?)
}

fn answer(mut fuse: &File, raw: &File) -> Result<()> {
    let mut request = vec![1; LONGEST_TRANSFER as usize + 4096];
    let mut reply = request.clone();
    loop {
        let end = fuse.read(&mut request)?;
        let word = |at: usize| u32::from_ne_bytes([0, 1, 2, 3].map(|byte| request[at + byte]));
        let (offset, len) = (u64::from(word(48)) | u64::from(word(52)) << 32, word(56));
        let (header, body) = reply.split_at_mut(16);
        let mut words = |len: u32, words: &[(usize, u32)]| {
            body[..len as usize].fill(0);
            words.iter().for_each(|&(at, word)| body[at..at + 4].copy_from_slice(&word.to_ne_bytes()));
            Some(len)
        };
        let answered = match word(4) {
            WRITE => raw.write_all_at(&request[80..end], offset).ok().and_then(|()| words(8, &[(0, len)])),
            FSYNC => raw.sync_data().ok().map(|()| 0),
            OPEN => words(16, &[(8, OPEN_FLAGS)]),
            INIT => {
                let background = 4096 | 4096 << 16;
                words(
                    64,
                    &[(0, 7), (4, 38), (12, INIT_FLAGS), (16, background), (20, LONGEST_TRANSFER), (28, 256)],
                )
            }
            GETATTR => {
                let (size, mode) = (u32::try_from(raw.metadata()?.len())?, libc::S_IFREG | 0o600);
                words(104, &[(0, u32::MAX), (16, 1), (24, size), (76, mode), (80, 1)])
            }
            READ => raw.read_exact_at(&mut body[..len as usize], offset).ok().map(|()| len),
            _ => None,
        };
        let (len, status) = answered.map_or((16, -libc::ENOSYS), |len| (16 + len, 0));
        header[..4].copy_from_slice(&len.to_ne_bytes());
        header[4..8].copy_from_slice(&status.to_ne_bytes());
        header[8..].copy_from_slice(&request[8..16]);
        // The kernel refuses an answer to what needs none.
        let _ = fuse.write(&reply[..len as usize]);
    }
}
