//! Captures of a mapping in this process, which stands for a VMM's.

#![allow(unsafe_code)]

use std::{
    fs::{self, File},
    os::fd::OwnedFd,
    ptr, slice,
    sync::Arc,
};

use aenv_layerstore::lazy::Lazy;
use rustix::mm::{
    Advice, MapFlags, ProtFlags, UserfaultfdFlags, madvise, mmap, mmap_anonymous, munmap, userfaultfd,
};

use super::*;

/// Enough for more runs than one scan returns.
const PAGES: usize = 10_000;
const BYTES: usize = PAGES * PAGE;
const BASE: u8 = 0xba;

struct Guest {
    dir: tempfile::TempDir,
    address: *mut u8,
    chain: Vec<PathBuf>,
    /// The pages that were given back and not written since, whose content is nobody's concern.
    free: Vec<bool>,
}

impl Guest {
    /// Half of its memory starts as zeros.
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (base, data) = (dir.path().join("base"), vec![BASE; BYTES / 2]);
        let mut layer = LayerWriter::create(&base, BYTES as u64).unwrap();
        layer.write(0, &data).and_then(|()| layer.finish()).unwrap();
        let chain = vec![base];
        Stack::open(&chain).unwrap().flatten(&dir.path().join(MEMORY)).unwrap();
        let file = File::open(dir.path().join(MEMORY)).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address.
        let address = unsafe { mmap(ptr::null_mut(), BYTES, access, MapFlags::PRIVATE, file, 0) }.unwrap();
        Self { dir, address: address.cast(), chain, free: vec![false; PAGES] }
    }

    fn page(&mut self, page: usize) -> &mut [u8] {
        // SAFETY: the mapping lives as long as `self`, which is borrowed.
        &mut (unsafe { slice::from_raw_parts_mut(self.address, BYTES) })[page * PAGE..][..PAGE]
    }

    fn write(&mut self, page: usize, byte: u8) {
        self.page(page).copy_from_slice(&[byte; PAGE]);
        self.free[page] = false;
    }

    fn give_back(&mut self, page: usize) {
        // SAFETY: the page stays mapped, and nothing borrows it.
        unsafe { madvise(self.page(page).as_mut_ptr().cast(), PAGE, Advice::LinuxDontNeed) }.unwrap();
        self.free[page] = true;
    }

    /// As Firecracker gives pages back.
    fn replace(&mut self, page: usize) {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: the page stays mapped, and nothing borrows it.
        unsafe { mmap_anonymous(self.page(page).as_mut_ptr().cast(), PAGE, access, flags) }.unwrap();
        self.free[page] = true;
    }

    /// Returns how many pages of data the new layer has, to within its index.
    fn capture(&mut self, full: bool) -> u64 {
        let save = Save {
            dir: self.dir.path().into(),
            pid: std::process::id().cast_signed(),
            memory_bytes: BYTES as u64,
            below: self.chain.clone(),
            lazy: Arc::new(Lazy::reading(Default::default())),
            full,
            descriptors: None,
            runs_on: true,
        };
        save_changed(&save).unwrap();
        let layer = self.dir.path().join(self.chain.len().to_string());
        fs::rename(self.dir.path().join(SAVED_MEMORY), &layer).unwrap();
        self.chain.push(layer.clone());

        let (stack, mut saved) = (Stack::open(&self.chain).unwrap(), [0; PAGE]);
        for page in 0..PAGES {
            stack.read_at(&mut saved, (page * PAGE) as u64).unwrap();
            assert!(self.free[page] || self.page(page) == saved, "page {page} of {layer:?}");
        }
        layer.metadata().unwrap().len() / PAGE as u64
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        unsafe { munmap(self.address.cast(), BYTES) }.unwrap();
    }
}

fn exercise(guest: &mut Guest) {
    let mut random = fastrand::Rng::with_seed(6);
    for byte in [1, 2] {
        (0..PAGES).step_by(2).for_each(|page| guest.write(page, byte));
        guest.capture(false);
    }
    assert!(guest.capture(false) < 8, "nothing has changed");

    (0..1000).for_each(|page| guest.write(page, 0));
    (1000..2000).for_each(|page| guest.write(page, 3));
    (1000..2000).for_each(|page| guest.give_back(page));
    assert!(guest.capture(false) < 8, "zeros and free pages take no room");

    (0..100).for_each(|page| guest.replace(page));
    (0..50).for_each(|page| guest.write(page, 4));
    assert!((50..58).contains(&guest.capture(false)), "the mapping is found without its start");

    let mut full = false;
    for _ in 0..8 {
        for _ in 0..300 {
            let first = random.usize(..PAGES - 16);
            let (action, byte) = (random.u8(..5), random.choice([0, 1, 2, BASE]).unwrap());
            for page in first..first + random.usize(1..16) {
                match action {
                    0 => guest.give_back(page),
                    1 => drop(std::hint::black_box(guest.page(page)[0])),
                    2 => guest.replace(page),
                    _ => guest.write(page, byte),
                }
            }
        }
        guest.capture(full);
        // As if the capture had failed after it reset the record.
        full = random.u8(..3) == 0;
        if full {
            guest.chain.pop();
        }
    }
}

/// One test, since a process's userfaultfd would be found by both.
#[test]
fn chain_holds_every_page_in_use_whether_writes_are_tracked_or_compared() {
    exercise(&mut Guest::new());

    // SAFETY: it is only ever used for asynchronous write protection, which blocks nobody.
    let _descriptor: OwnedFd = unsafe { userfaultfd(UserfaultfdFlags::CLOEXEC) }.unwrap();
    exercise(&mut Guest::new());
}

#[test]
fn memory_that_is_mapped_in_two_regions_is_read_across_their_border() {
    use crate::mapping::REGION_STARTS;

    let (file, border) = (tempfile::NamedTempFile::new().unwrap(), REGION_STARTS[1]);
    let (bytes, page) = (border + 4 * PAGE as u64, PAGE as u64);
    file.as_file().set_len(bytes).unwrap();
    for (run, written, byte) in [(0..border, border - page, 1), (border..bytes, border, 2)] {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel chooses the address, and the page that is written is in the new mapping.
        unsafe {
            let address = mmap(ptr::null_mut(), length(&run), access, flags, &file, run.start).unwrap();
            address.cast::<u8>().add(length(&(run.start..written))).write_bytes(byte, PAGE);
        }
    }
    let mapping = Mapping::find(std::process::id().cast_signed(), file.path(), bytes).unwrap();
    let (runs, mut read) = (mapping.private_runs().unwrap(), vec![0; 2 * PAGE]);
    assert_eq!(runs, [Run { start: border - page, end: border + page }]);
    mapping.read(&runs, &mut read).unwrap();
    assert!(read == [[1; PAGE], [2; PAGE]].concat());
}
