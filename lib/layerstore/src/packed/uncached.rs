//! Reading a whole file without leaving it in the page cache, and without dropping what guests use of it.

#![allow(unsafe_code)]

use std::{fs::File, io, num::NonZero, ptr};

use rustix::{
    fs::{Advice, fadvise},
    mm::{MapFlags, ProtFlags, mmap, munmap},
};

use super::PAGE;

/// Drops the pages of `file` that have come into the page cache while `read` ran.
pub(super) fn leaving_cache_as_it_is<T>(file: &File, read: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let (was_cached, result, mut start) = (cached_pages(file).unwrap_or_default(), read(), 0);
    for run in was_cached.chunk_by(|a, b| a == b) {
        let bytes = (run.len() * PAGE) as u64;
        if run[0] == 0 {
            let _ = fadvise(file, start, NonZero::new(bytes), Advice::DontNeed);
        }
        start += bytes;
    }
    result
}

/// A byte for each page, which is 0 unless it is cached.
fn cached_pages(file: &File) -> io::Result<Vec<u8>> {
    let len = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
    let mut pages = vec![0; len.div_ceil(PAGE)];
    // SAFETY: the kernel chooses the address, nothing reads the mapping, and `pages` has a byte for each page of it.
    unsafe {
        let address = mmap(ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, 0)?;
        let found = libc::mincore(address, len, pages.as_mut_ptr());
        let found = if found == 0 { Ok(pages) } else { Err(io::Error::last_os_error()) };
        munmap(address, len)?;
        found
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write, os::unix::fs::FileExt};

    use super::*;

    #[test]
    fn only_the_pages_that_were_cached_stay() {
        const HALF: usize = 4 << 20;
        // /tmp may be in memory, where nothing can be dropped.
        let (mut file, mut bytes) = (tempfile::tempfile_in("/var/tmp").unwrap(), vec![1; 2 * HALF]);
        file.write_all(&bytes).and_then(|()| file.sync_all()).unwrap();
        fadvise(&file, HALF as u64, None, Advice::DontNeed).unwrap();
        leaving_cache_as_it_is(&file, || file.read_exact_at(&mut bytes, 0)).unwrap();
        assert!(cached_pages(&file).unwrap() == [[1; HALF / PAGE], [0; HALF / PAGE]].concat());
    }
}
