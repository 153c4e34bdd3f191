use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::{slice, thread};

use aenv_overlaybd::Disk;
use aenv_ublkd::{ClientError, Role};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::mount::{UnmountFlags, unmount};

use crate::host::{Host, PAGE, SIZE, fill, image, page, wait_until};
use crate::sys::Mapping;

/// Ends the load on every way out of the code that holds it.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Runs each of `loads` over and over, killing the server `kills` times while they make progress.
pub(crate) fn kill_under_load(host: &Host, kills: usize, loads: Vec<Box<dyn FnMut(usize) + Send + '_>>) {
    let (stop, steps) = (&AtomicBool::new(false), &AtomicUsize::new(0));
    thread::scope(|scope| {
        let _stop = StopOnDrop(stop);
        let count = loads.len();
        for mut load in loads {
            scope.spawn(move || {
                let _stop = StopOnDrop(stop);
                for step in (0..).take_while(|_| !stop.load(Ordering::Relaxed)) {
                    load(step);
                    steps.fetch_add(1, Ordering::Relaxed);
                }
            });
        }
        for round in 0..kills {
            // Every third kill follows at once, and hits a server that is still recovering.
            let goal = steps.load(Ordering::Relaxed) + round % 3 * count;
            wait_until(|| steps.load(Ordering::Relaxed) >= goal || stop.load(Ordering::Relaxed));
            host.kill("server");
        }
    });
}

/// Four threads write, discard and check quarters of `disk`. Returns what it must hold.
pub(crate) fn kill_under_writes(host: &Host, disk: &File) -> Vec<u8> {
    const QUARTER: usize = SIZE / 4;
    let mut expected = vec![0; SIZE];
    let loads = expected.chunks_mut(QUARTER).enumerate().map(|(quarter, model)| {
        Box::new(move |step: usize| {
            let len = (1 + step * 7 % 40) * PAGE;
            let at = step * 37 * PAGE % (QUARTER - len);
            let offset = (quarter * QUARTER + at) as u64;
            let mut found = vec![0; len];
            disk.read_exact_at(&mut found, offset).unwrap();
            assert!(found == model[at..at + len], "an acknowledged change was lost");
            if step % 5 == 4 {
                model[at..at + len].fill(0);
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                fallocate(disk, punch, offset, len as u64).unwrap();
            } else {
                model[at..at + len].fill(step.to_le_bytes()[0] | 1);
                disk.write_all_at(&model[at..at + len], offset).unwrap();
            }
            if step.is_multiple_of(4) {
                disk.sync_data().unwrap();
            }
        }) as Box<dyn FnMut(usize) + Send>
    });
    kill_under_load(host, 30, loads.collect());
    expected
}

#[test]
fn killing_the_server_under_load_fails_no_request_and_loses_no_write() {
    let host = Host::start();
    let spec = host.spec("disk", Role::Disk, &[]);
    let disk = host.open(&spec);
    let expected = kill_under_writes(&host, &disk);
    assert_eq!(host.open(&spec).metadata().unwrap().ino(), disk.metadata().unwrap().ino());
    host.seal("disk", &host.path("layer")).unwrap();
    assert!(image(&[host.path("layer")]) == expected);
}

#[test]
fn page_faults_carry_on_across_kills() {
    let host = Host::start();
    let pages: Vec<_> = (0..SIZE / PAGE).map(|index| (index, index.to_le_bytes()[0])).collect();
    let base = [host.layer("base", &pages)];
    let fault_in = |step| {
        let name = format!("memory-{step}");
        let mut mapping = Mapping::new(&host.open(&host.spec(&name, Role::Memory, &base)), SIZE);
        assert!(pages.iter().all(|&(index, byte)| mapping.bytes()[index * PAGE] == byte));
        host.close(&name);
    };
    kill_under_load(&host, 20, vec![Box::new(fault_in)]);
    assert!(host.list().is_empty());
}

#[test]
fn each_seal_takes_effect_exactly_once_across_kills() {
    let host = Host::start();
    let disk = host.open(&host.spec("disk", Role::Disk, &[]));
    let mut layers: Vec<PathBuf> = Vec::new();
    let seal_next = |step: usize| {
        fill(&disk, step % 1024, 1);
        layers.push(host.path(&format!("layer-{step}")));
        host.seal("disk", &layers[step]).unwrap();
    };
    kill_under_load(&host, 60, vec![Box::new(seal_next)]);
    for (step, layer) in layers.iter().enumerate() {
        assert_eq!(layer.metadata().unwrap().len(), 4 * 4096, "header, a page, index, trailer");
        assert_eq!(image(slice::from_ref(layer))[step % 1024 * PAGE], 1);
        assert_eq!(page(&disk, step % 1024), 1);
    }
}

#[test]
fn the_two_processes_replace_each_other() {
    let host = Host::start();
    let disk = host.open(&host.spec("disk", Role::Disk, &[]));
    for round in 1..4 {
        fill(&disk, 0, round);
        host.kill("supervisor");
        host.kill("server");
        assert_eq!(page(&disk, 0), round);
    }
    assert_eq!(host.attach().unwrap().generation(), host.client.generation());
}

#[test]
fn when_both_processes_die_users_get_errors_and_a_new_daemon_starts_clean() {
    let host = Host::start();
    let disk = host.open(&host.spec("disk", Role::Disk, &[]));
    let watcher = host.client.clone();
    let lost = host.runtime.spawn(async move { watcher.lost().await });
    host.kill("server");
    assert_eq!(host.list(), ["disk"]);
    assert!(!lost.is_finished());

    host.kill_both();
    assert!(disk.write_at(&[1; PAGE], 0).is_err());
    host.runtime.block_on(lost).unwrap();
    assert!(!host.is_mounted() && !host.path("disk.upper").exists());

    let next = host.attach().unwrap();
    assert_ne!(next.generation(), host.client.generation());
    assert!(host.runtime.block_on(next.list()).unwrap().is_empty());
    assert!(matches!(host.runtime.block_on(host.client.list()), Err(ClientError::Lost)));
}

#[test]
fn attaching_clears_up_after_a_daemon_that_nobody_saw_die() {
    let host = Host::start();
    let spec = host.spec("disk", Role::Disk, &[]);
    let disk = host.open(&spec);
    host.kill_both();
    assert!(disk.write_at(&[1; PAGE], 0).is_err());
    fs::write(host.dir.join("devices/torn.json"), "").unwrap();
    let next = host.attach().unwrap();
    assert!(!host.path("disk.upper").exists());
    assert_eq!(fs::read_dir(host.dir.join("devices")).unwrap().count(), 0);
    let path = host.runtime.block_on(next.open(&spec)).unwrap();
    assert_eq!(page(&File::open(path).unwrap(), 0), 0);
}

#[test]
fn a_daemon_whose_mount_is_taken_away_counts_as_lost() {
    let host = Host::start();
    unmount(host.dir.join("mnt"), UnmountFlags::DETACH | UnmountFlags::FORCE).unwrap();
    host.runtime.block_on(host.client.lost());
    assert_ne!(host.attach().unwrap().generation(), host.client.generation());
}

#[test]
fn a_device_that_cannot_be_reopened_fails_alone() {
    let host = Host::start();
    let base = host.layer("base", &[(0, 1)]);
    let broken = host.open(&host.spec("broken", Role::Disk, slice::from_ref(&base)));
    let whole = host.open(&host.spec("whole", Role::Disk, &[]));
    fs::remove_file(base).unwrap();
    host.kill("server");
    assert!(broken.read_at(&mut [0; PAGE], 0).is_err());
    assert_eq!(page(&whole, 0), 0);
    host.close("broken");
    assert_eq!(host.list(), ["whole"]);
    assert!(!host.path("broken.upper").exists());
}

#[test]
fn a_version_1_record_is_recovered_and_a_newer_one_is_refused_and_kept() {
    let host = Host::start();
    let upper = host.path("old.upper");
    Disk::create(Default::default(), &upper, 1 << 20).unwrap().write_at(&[4; PAGE], 0).unwrap();
    let record = include_str!("../fixtures/record-v1.json")
        .replace("@DIR@", host.dir.to_str().unwrap())
        .replace("@UPPER@", upper.to_str().unwrap());
    fs::write(host.dir.join("devices/old.json"), record).unwrap();
    host.kill("server");
    let old = File::open(host.dir.join("mnt/old")).unwrap();
    assert_eq!((old.metadata().unwrap().ino(), page(&old, 0)), (77, 4));

    host.runtime.block_on(host.client.shutdown()).unwrap();
    let newer = host.dir.join("devices/new.json");
    fs::write(&newer, r#"{"version":2}"#).unwrap();
    assert!(host.attach().unwrap_err().to_string().contains("from a newer aenv"));
    assert!(newer.exists());
}
