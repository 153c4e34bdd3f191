//! Upper layers on a small filesystem, which fills up.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::thread;

use aenv_layerstore::Access;
use aenv_ublkd::{ClientError, DeviceSpec, FaultKind, Frontend, Role};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::host::{Host, PAGE, fill, first_pages, page, wait_until};

const RESERVE: usize = 1 << 20;

struct Small {
    host: Host,
    dir: PathBuf,
    disk: File,
}

impl Small {
    /// A disk on a filesystem that has room for all of it, until [`Small::leave`].
    fn new(frontend: Frontend, reserve: usize) -> Self {
        let host = Host::start();
        let dir = host.path("small");
        fs::create_dir(&dir).unwrap();
        mount("tmpfs", &dir, "tmpfs", MountFlags::empty(), c"size=16m").unwrap();
        let access =
            Access { cache_dir: host.path("cache"), reserved_bytes: reserve as u64, ..Access::default() };
        host.runtime.block_on(host.client.configure(&access)).unwrap();
        let upper = Some(dir.join("upper"));
        let disk = host.open(&DeviceSpec { upper, frontend, ..host.spec("disk", Role::Disk, &[]) });
        Self { host, dir, disk }
    }

    fn free(&self) -> usize {
        aenv_fs::space(&self.dir).unwrap().free.try_into().unwrap()
    }

    fn leave(&self, bytes: usize) {
        fs::write(self.dir.join("ballast"), vec![1; self.free() - bytes]).unwrap();
    }

    fn clear(&self) {
        fs::remove_file(self.dir.join("ballast")).unwrap();
    }

    fn wait_until_held(&self) {
        wait_until(|| self.host.faults("disk") == [FaultKind::DiskFull]);
    }

    fn drain(&self) -> Result<(), ClientError> {
        self.host.runtime.block_on(self.host.client.drain("disk"))
    }

    fn write_out(&self, pages: std::ops::Range<usize>) -> std::io::Result<()> {
        pages.into_iter().try_for_each(|index| self.disk.write_all_at(&[7; PAGE], (index * PAGE) as u64))?;
        self.disk.sync_all()
    }
}

impl Drop for Small {
    fn drop(&mut self) {
        self.host.close("disk");
        unmount(&self.dir, UnmountFlags::DETACH).unwrap();
    }
}

pub(crate) fn write_through_a_full_disk(frontend: Frontend) {
    let it = Small::new(frontend, RESERVE);
    it.leave(2 * RESERVE);
    thread::scope(|scope| {
        let writing = scope.spawn(|| it.write_out(0..1024));
        it.wait_until_held();
        assert!(it.free() >= RESERVE - 4 * PAGE, "{}", it.free());
        it.host.kill("server");
        it.wait_until_held();
        assert!(it.free() >= RESERVE - 4 * PAGE, "a new server keeps the reserve too");
        it.host.seal("disk", &it.dir.join("first")).unwrap();
        assert!(!writing.is_finished());
        it.clear();
        writing.join().unwrap().unwrap();
    });
    it.host.seal("disk", &it.dir.join("second")).unwrap();
    assert_eq!(first_pages(&["first", "second"].map(|name| it.dir.join(name))), [7; 1024]);
}

#[test]
fn writes_wait_above_the_reserve_through_a_seal_and_a_new_server_until_there_is_room() {
    write_through_a_full_disk(Frontend::Fuse);
}

#[test]
fn a_drain_takes_from_the_reserve_but_never_all_of_it_and_a_close_fails_what_is_held() {
    let it = Small::new(Frontend::Fuse, RESERVE);
    it.leave(RESERVE / 2);
    thread::scope(|scope| {
        let first = scope.spawn(|| it.write_out(0..1));
        wait_until(|| it.drain().is_ok() && first.is_finished());
        assert_eq!(page(&it.disk, 0), 7);
        let rest = scope.spawn(|| it.write_out(1..1024));
        wait_until(|| matches!(it.drain(), Err(ClientError::DiskFull(_))));
        assert!((RESERVE / 16..RESERVE / 4).contains(&it.free()), "{}", it.free());
        it.host.close("disk");
        assert_eq!(rest.join().unwrap().unwrap_err().raw_os_error(), Some(libc::EIO));
    });
}

#[test]
fn more_held_writes_than_there_are_threads_hold_up_no_read() {
    let it = &Small::new(Frontend::Fuse, RESERVE);
    it.leave(0);
    thread::scope(|scope| {
        for sector in 0..1100 {
            scope.spawn(move || it.disk.write_all_at(&[7; 512], sector * 512).unwrap());
        }
        it.wait_until_held();
        assert_eq!(page(&it.disk, 1023), 0);
        it.clear();
    });
    assert!((0..1100 / 8).all(|index| page(&it.disk, index) == 7));
}

#[test]
fn a_disk_with_no_room_at_all_fails_seals_and_holds_discards_and_loses_nothing() {
    let it = Small::new(Frontend::Fuse, 0);
    fill(&it.disk, 1023, 7);
    it.leave(0);
    let (layer, server) = (it.dir.join("layer"), it.host.pid("server"));
    assert!(
        matches!(it.host.seal("disk", &layer), Err(ClientError::DiskFull(it)) if it.contains("No space"))
    );
    assert!(!layer.exists());
    thread::scope(|scope| {
        // Each takes a record in the log, and no room for data.
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let disk = &it.disk;
        scope.spawn(move || (0..8000).for_each(|sector| fallocate(disk, punch, sector * 512, 512).unwrap()));
        it.wait_until_held();
        assert_eq!(it.host.pid("server"), server);
        it.host.kill("server");
        it.clear();
    });
    it.host.seal("disk", &layer).unwrap();
    assert_eq!(page(&it.disk, 1023), 7);
}
