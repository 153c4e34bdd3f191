//! Devices whose layers are pointers, here into a repository in a directory.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{slice, thread};

use aenv_layerstore::{Access, RepositorySettings};
use aenv_overlaybd::{Packing, pack};
use aenv_ublkd::{DeviceSpec, FaultKind, Frontend, Role};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::host::{Host, PAGE, fill, page, wait_until};

fn access(host: &Host, cache_bytes: u64) -> Access {
    let repository = RepositorySettings::Posix(host.path("store"));
    Access { repository, cache_dir: host.path("cache"), cache_bytes, ..Access::default() }
}

fn configure(host: &Host, cache_bytes: u64) {
    host.runtime.block_on(host.client.configure(&access(host, cache_bytes))).unwrap();
}

/// Publishes `layer`, and renames a pointer over it.
fn swap_for_pointer(host: &Host, layer: &Path, origin: Value) {
    let (blobs, draft) = (host.path("store/layers/sha256"), host.path("draft"));
    fs::create_dir_all(&blobs).unwrap();
    pack(layer, &draft, Packing::PLAIN).unwrap();
    let blob = fs::read(&draft).unwrap();
    let hex = format!("{:x}", Sha256::digest(&blob));
    fs::rename(&draft, blobs.join(&hex)).unwrap();
    let pointer =
        json!({"version": 1, "digest": format!("sha256:{hex}"), "size": blob.len(), "origin": origin});
    fs::write(&draft, format!("aenv-pointer\n{pointer}")).unwrap();
    fs::rename(draft, layer).unwrap();
}

/// A pointer to a layer of 4 MiB in which every page is filled with 1.
fn remote_layer(host: &Host) -> PathBuf {
    let layer = host.layer("remote", &(0..1024).map(|index| (index, 1)).collect::<Vec<_>>());
    swap_for_pointer(host, &layer, json!("repository"));
    layer
}

#[test]
fn a_pointer_is_served_through_a_kill_of_the_server_with_no_node_to_ask() {
    let host = Host::start();
    let spec = host.spec("disk", Role::Disk, &[remote_layer(&host)]);
    assert!(host.try_open(&spec).unwrap_err().to_string().contains("has not been told"));
    configure(&host, 1 << 30);
    assert_eq!(host.dir.join("access.json").metadata().unwrap().mode() & 0o777, 0o600);

    let disk = host.open(&spec);
    fill(&disk, 1, 2);
    host.seal("disk", &host.path("sealed")).unwrap();
    swap_for_pointer(&host, &host.path("sealed"), json!("repository"));
    host.kill("server");
    host.seal("disk", &host.path("empty")).unwrap();
    assert_eq!([0, 1, 500].map(|index| page(&disk, index)), [1, 2, 1]);

    assert!((2..1024).all(|index| page(&disk, index) == 1));
    let cached_bytes = || -> u64 {
        let chunks = std::fs::read_dir(host.path("cache/v1")).unwrap();
        chunks.filter_map(|chunk| chunk.unwrap().metadata().ok()).map(|chunk| chunk.len()).sum()
    };
    assert!(cached_bytes() > 4 << 20);
    configure(&host, 1 << 20);
    assert!(cached_bytes() <= 1 << 20);
    host.runtime.block_on(host.client.shutdown()).unwrap();
    assert!(!host.dir.join("access.json").exists());
}

#[test]
fn a_restart_while_the_origin_is_away_breaks_no_device() {
    let host = Host::start();
    configure(&host, 0);
    let lowers = [remote_layer(&host)];
    let disk = host.open(&host.spec("disk", Role::Disk, &lowers));
    fill(&disk, 1, 2);
    // A missing blob fails at once, where a missing repository would be waited for.
    fs::rename(host.path("store/layers"), host.path("away")).unwrap();
    host.kill("server");
    assert!(disk.read_at(&mut [0; PAGE], 0).is_err());
    assert_eq!(host.faults("disk"), [FaultKind::Io]);
    assert!(host.seal("disk", &host.path("sealed")).is_err());

    fs::rename(host.path("away"), host.path("store/layers")).unwrap();
    assert_eq!([0, 1].map(|index| page(&disk, index)), [1, 2]);
}

#[test]
fn a_device_that_waits_for_its_origin_holds_up_no_other() {
    let host = Host::start();
    configure(&host, 1 << 30);
    let (silent, slow) = (TcpListener::bind("127.0.0.1:0").unwrap(), host.layer("slow", &[]));
    swap_for_pointer(&host, &slow, json!({"registry": format!("{}/image", silent.local_addr().unwrap())}));
    let (client, spec) = (host.client.clone(), host.spec("slow", Role::Disk, slice::from_ref(&slow)));
    let opening = host.runtime.spawn(async move { client.open(&spec).await });
    let _unanswered = silent.accept().unwrap();

    let other = host.open(&host.spec("other", Role::Disk, &[remote_layer(&host)]));
    assert_eq!(page(&other, 700), 1);
    assert!(!opening.is_finished());
    opening.abort();
    let _ = host.runtime.block_on(opening);
    // A shutdown would wait for the open to give up.
    host.kill("server");
}

/// Eight reads of a disk wait for its origin, each on a thread called `waiter`, while others work.
pub(crate) fn work_beside_waiting_reads(frontend: Frontend, waiter: &str) {
    let host = Host::start();
    configure(&host, 0);
    let disk = &host.open(&DeviceSpec { frontend, ..host.spec("disk", Role::Disk, &[remote_layer(&host)]) });
    let waiters = || {
        let threads = fs::read_dir(format!("/proc/{}/task", host.pid("server"))).unwrap().flatten();
        let names = threads.filter_map(|thread| fs::read_to_string(thread.path().join("comm")).ok());
        names.filter(|name| name.trim() == waiter).count()
    };
    // A missing blob fails at once. One that cannot be opened is waited for.
    fs::rename(host.path("store"), host.path("away")).unwrap();
    symlink("store", host.path("store")).unwrap();
    thread::scope(|scope| {
        let reads = [2, 3, 4, 5, 6, 7, 8, 9].map(|chunk| scope.spawn(move || page(disk, chunk * 64)));
        wait_until(|| waiters() >= reads.len() || reads.iter().any(|read| read.is_finished()));
        fill(disk, 1, 2);
        disk.sync_all().unwrap();
        host.seal("disk", &host.path("sealed")).unwrap();
        assert_eq!(page(disk, 1), 2);
        assert!(reads.iter().all(|read| !read.is_finished()));
        symlink("away", host.path("back")).unwrap();
        fs::rename(host.path("back"), host.path("store")).unwrap();
        assert_eq!(reads.map(|read| read.join().unwrap()), [1; 8]);
    });
}

#[test]
fn reads_that_wait_for_the_origin_hold_up_no_other_request_and_no_seal() {
    work_beside_waiting_reads(Frontend::Fuse, "fuse");
}

#[test]
#[ignore = "waits the 10 s after which a wait is a fault"]
fn reads_outlast_an_outage_unless_their_device_is_closed() {
    let host = Host::start();
    configure(&host, 0);
    let lowers = [remote_layer(&host)];
    let [memory, disk] = [("memory", Role::Memory), ("disk", Role::Disk)]
        .map(|(name, role)| host.open(&host.spec(name, role, &lowers)));
    fs::rename(host.path("store"), host.path("away")).unwrap();
    symlink("store", host.path("store")).unwrap();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| page(&memory, 500));
        let abandoned = scope.spawn(|| disk.read_at(&mut [0; PAGE], 300 * PAGE as u64));
        wait_until(|| {
            ["memory", "disk"].map(|name| host.faults(name)) == [[FaultKind::OriginUnreachable]; 2]
        });
        host.close("disk");
        assert!(abandoned.join().unwrap().is_err());
        symlink("away", host.path("back")).unwrap();
        fs::rename(host.path("back"), host.path("store")).unwrap();
        assert_eq!(waiting.join().unwrap(), 1);
    });
}

#[test]
fn a_layer_that_fails_its_digest_after_it_was_read_is_a_fault_of_its_devices_alone() {
    let host = Host::start();
    configure(&host, 1 << 30);
    let layer = remote_layer(&host);
    let blob = fs::read_dir(host.path("store/layers/sha256")).unwrap().next().unwrap().unwrap().path();
    File::options().write(true).open(blob).unwrap().write_all_at(&[9], 2 << 20).unwrap();
    let disk = host.open(&host.spec("disk", Role::Disk, &[layer]));
    host.open(&host.spec("other", Role::Disk, &[]));
    disk.read_exact_at(&mut vec![0; 1024 * PAGE], 0).unwrap();
    wait_until(|| host.faults("disk") == [FaultKind::Damaged]);
    assert_eq!(host.faults("other"), []);
}

#[test]
fn version_1_settings_are_read_and_newer_ones_are_refused() {
    let host = Host::start();
    let spec = host.spec("disk", Role::Disk, &[remote_layer(&host)]);
    let settings = include_str!("../fixtures/access-v1.json")
        .replace("@STORE@", host.path("store").to_str().unwrap())
        .replace("@CACHE@", host.path("cache").to_str().unwrap());
    fs::write(host.dir.join("access.json"), settings.replace("\"version\":1", "\"version\":2")).unwrap();
    assert!(host.try_open(&spec).unwrap_err().to_string().contains("from a newer aenv"));
    fs::write(host.dir.join("access.json"), settings).unwrap();
    assert_eq!(page(&File::open(host.try_open(&spec).unwrap()).unwrap(), 0), 1);
}
