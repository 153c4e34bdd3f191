//! The work that is done for disks in the background, when the filesystem under one of them hangs.

use std::process::Command;
use std::thread;

use aenv_layerstore::Access;
use aenv_ublkd::{DeviceSpec, FaultKind, Role};

use crate::host::{Host, fill, page, wait_until};

#[test]
fn a_disk_whose_filesystem_hangs_holds_up_no_other() {
    let host = Host::start();
    let run = |script| {
        let status = Command::new("sh").args(["-ec", script]).current_dir(host.path("")).status();
        assert!(status.unwrap().success(), "{script}");
    };
    let reserve = |reserved_bytes| {
        let access = Access { cache_dir: host.path("cache"), reserved_bytes, ..Access::default() };
        host.runtime.block_on(host.client.configure(&access)).unwrap();
    };
    run("mkdir slow; mkfs.ext4 -q image 32M; mount -o loop image slow");
    let _mounted = scopeguard::guard((), |()| run("umount --lazy slow"));
    let upper = Some(host.path("slow/upper"));
    let stuck = host.open(&DeviceSpec { upper, ..host.spec("first", Role::Disk, &[]) });
    let other = host.open(&host.spec("second", Role::Disk, &[]));

    reserve(u64::MAX);
    thread::scope(|scope| {
        let [stuck, other] = [&stuck, &other].map(|disk| scope.spawn(|| fill(disk, 0, 7)));
        wait_until(|| ["first", "second"].iter().all(|it| host.faults(it) == [FaultKind::DiskFull]));
        run("fsfreeze --freeze slow");
        let _frozen = scopeguard::guard((), |()| run("fsfreeze --unfreeze slow"));
        reserve(0);
        wait_until(|| other.is_finished());
        assert!(!stuck.is_finished());
    });
    assert_eq!([&stuck, &other].map(|disk| page(disk, 0)), [7, 7]);
}
