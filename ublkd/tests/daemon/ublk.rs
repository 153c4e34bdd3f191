//! The ignored tests need a host with ublk: `cargo test -p aenv-ublkd -- --ignored`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use aenv_ublkd::{DeviceSpec, Frontend, Role, ublk_available};

use crate::full_disk::write_through_a_full_disk;
use crate::host::{Host, PAGE, SIZE, fill, image, page, wait_until};
use crate::recovery::kill_under_writes;
use crate::remote::work_beside_waiting_reads;
use crate::sys::Mapping;

fn on_ublk(spec: DeviceSpec) -> DeviceSpec {
    DeviceSpec { frontend: Frontend::Ublk, ..spec }
}

#[test]
fn ublk_opens_exactly_where_it_is_available() {
    let host = Host::start();
    let opened = host.try_open(&on_ublk(host.spec("disk", Role::Disk, &[])));
    assert_eq!(opened.is_ok(), ublk_available());
    assert_eq!(host.path("disk.upper").exists(), opened.is_ok());
    if !Path::new("/dev/ublk-control").exists() {
        let advice = "no /dev/ublk-control: load ublk_drv";
        assert_eq!(opened.unwrap_err().to_string(), advice);
    }
}

#[test]
#[ignore = "needs /dev/ublk-control"]
fn a_ublk_disk_keeps_its_id_and_its_writes_across_kills() {
    let host = Host::start();
    let spec = on_ublk(host.spec("disk", Role::Disk, &[]));
    let path = host.try_open(&spec).unwrap();
    let disk = host.open(&spec);
    let expected = kill_under_writes(&host, &disk);
    assert_eq!(host.try_open(&spec).unwrap(), path);
    disk.sync_all().unwrap();
    host.seal("disk", &host.path("layer")).unwrap();
    assert!(image(&[host.path("layer")]) == expected);
}

#[test]
#[ignore = "needs /dev/ublk-control"]
fn ublk_memory_can_be_mapped_and_goes_away_when_closed() {
    let host = Host::start();
    let spec = on_ublk(host.spec("memory", Role::Memory, &[host.layer("base", &[(1, 7)])]));
    let file = File::open(host.try_open(&spec).unwrap()).unwrap();
    assert_eq!(Mapping::new(&file, SIZE).bytes()[PAGE], 7);
    assert_eq!(page(&file, 0), 0);
    host.close("memory");
    wait_until(|| !matches!(file.read_at(&mut [0; PAGE], SIZE as u64 / 2), Ok(1..)));
}

#[test]
#[ignore = "needs /dev/ublk-control"]
fn a_ublk_disk_works_on_while_some_reads_wait_for_the_origin() {
    work_beside_waiting_reads(Frontend::Ublk, "ublk-wait");
}

#[test]
#[ignore = "needs /dev/ublk-control"]
fn writes_to_a_ublk_disk_wait_until_there_is_room() {
    write_through_a_full_disk(Frontend::Ublk);
}

#[test]
#[ignore = "needs /dev/ublk-control"]
fn users_of_a_lost_ublk_disk_get_errors() {
    let host = Host::start();
    let disk = host.open(&on_ublk(host.spec("disk", Role::Disk, &[])));
    fill(&disk, 0, 1);
    host.kill_both();
    host.runtime.block_on(host.client.lost());
    assert!(disk.write_all_at(&[2; PAGE], 0).and_then(|()| disk.sync_all()).is_err());
}

#[test]
#[ignore = "needs /dev/ublk-control"]
fn ublk_disks_share_threads_and_buffers_and_keep_their_own_data_across_a_kill() {
    let host = Host::start();
    let open = |index: u8| {
        let disk = host.open(&on_ublk(host.spec(&format!("disk{index}"), Role::Disk, &[])));
        disk.write_all_at(&vec![index; SIZE / 4], 0).and_then(|()| disk.sync_all()).unwrap();
        disk
    };
    let mut disks = Vec::from_iter((1..=10).map(open));
    let (threads, kib) = (host.status("Threads:"), host.status("RssAnon:"));
    disks.extend((11..=70).map(open));
    let per_core = 4 * std::thread::available_parallelism().unwrap().get();
    wait_until(|| host.status("Threads:") <= threads + per_core);
    wait_until(|| host.status("RssAnon:") <= kib + 60 * 64 + per_core * 512);

    host.kill("server");
    host.close("disk1");
    for (disk, index) in disks.iter().zip(1..).skip(1) {
        rustix::fs::fadvise(disk, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        assert_eq!([0, SIZE / 4 / PAGE].map(|at| page(disk, at)), [index, 0]);
    }
}
