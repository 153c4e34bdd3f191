use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::{slice, thread};

use aenv_ublkd::{Client, ClientError, DeviceSpec, Frontend, Role};
use rustix::fs::{FallocateFlags, fallocate};

use crate::host::{Host, PAGE, SIZE, fill, first_pages, has_ended, page, wait_until};
use crate::sys::Mapping;

const PUNCH: FallocateFlags = FallocateFlags::PUNCH_HOLE.union(FallocateFlags::KEEP_SIZE);

#[test]
fn disks_on_one_chain_share_its_files_and_not_their_writes() {
    let host = Host::start();
    let base = [host.layer("base", &[(0, 1), (1, 2), (2, 3)])];
    let [a, b] = ["a", "b"].map(|name| host.open(&host.spec(name, Role::Disk, &base)));
    fill(&a, 0, 9);
    fallocate(&a, PUNCH, 4096, 4096).unwrap();
    fallocate(&b, FallocateFlags::ZERO_RANGE, 8192, 4096).unwrap();
    a.sync_all().unwrap();
    assert_eq!([0, 1, 2].map(|index| page(&a, index)), [9, 0, 3]);
    assert_eq!([0, 1, 2].map(|index| page(&b, index)), [1, 2, 0]);

    let descriptors = fs::read_dir(format!("/proc/{}/fd", host.pid("server"))).unwrap();
    let targets = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    assert_eq!(targets.filter(|target| target.ends_with("base")).count(), 1);
    assert_eq!(fs::read_dir(host.dir.join("mnt")).unwrap().count(), 2);
}

#[test]
fn a_device_keeps_its_size() {
    let host = Host::start();
    let disk = host.open(&host.spec("disk", Role::Disk, &[]));
    let end = SIZE as u64;
    assert_eq!(disk.write_at(&[1; 2], end - 1).unwrap_err().kind(), ErrorKind::StorageFull);
    assert_eq!(disk.set_len(0).unwrap_err().kind(), ErrorKind::PermissionDenied);
    assert_eq!(disk.read_at(&mut [0; 100], end - 10).unwrap(), 10);
    assert_eq!(disk.read_at(&mut [0; 100], end + 10).unwrap(), 0);
    assert_eq!(disk.metadata().unwrap().len(), end);
}

#[test]
fn a_seal_freezes_the_disk_once_and_the_disk_goes_on() {
    let host = Host::start();
    let [base, first, second] = [host.layer("base", &[(0, 1), (1, 1)]), host.path("1"), host.path("2")];
    let disk = host.open(&host.spec("disk", Role::Disk, slice::from_ref(&base)));
    fill(&disk, 1, 2);
    host.seal("disk", &first).unwrap();
    fill(&disk, 1, 3);
    host.seal("disk", &first).unwrap();
    assert_eq!(first_pages(&[base.clone(), first.clone()]), [1, 2]);
    assert_eq!(page(&disk, 1), 3);

    let fork = host.open(&host.spec("fork", Role::Disk, &[base.clone(), first.clone()]));
    host.close("disk");
    host.seal("fork", &second).unwrap();
    assert_eq!(page(&fork, 1), 2);
    assert_eq!(first_pages(&[base.clone(), first, second]), [1, 2]);
    assert!(host.seal("fork", &base).unwrap_err().to_string().contains("exists already"));
}

#[test]
fn memory_is_private_to_each_mapping_and_ignores_hole_punching() {
    let host = Host::start();
    let spec = host.spec("memory", Role::Memory, &[host.layer("base", &[(1, 7)])]);
    let (first, second) = (host.open(&spec), host.open(&spec));
    let (mut a, mut b) = (Mapping::new(&first, SIZE), Mapping::new(&second, SIZE));
    a.bytes()[PAGE] = 8;
    fallocate(&second, PUNCH, 0, SIZE as u64).unwrap();
    assert_eq!((a.bytes()[PAGE], b.bytes()[PAGE], b.bytes()[SIZE - 1]), (8, 7, 0));
    assert_eq!(first.write_at(&[1; PAGE], 0).unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
    assert_eq!(page(&host.open(&host.spec("blank", Role::Memory, &[])), 5), 0);
}

#[test]
fn only_large_ranges_of_zeros_in_memory_are_holes() {
    use rustix::fs::SeekFrom::{Data, Hole};
    const MIB: u64 = 1 << 20;

    let host = Host::start();
    let path = host.path("sparse");
    let mut layer = aenv_overlaybd::LayerWriter::create(&path, 64 * MIB).unwrap();
    [0, 4, 21].into_iter().for_each(|at| layer.write(at * MIB, &[1; PAGE]).unwrap());
    layer.finish().unwrap();
    let open = |name, role| {
        let mut spec = host.spec(name, role, slice::from_ref(&path));
        spec.size = 64 * MIB;
        host.open(&spec)
    };
    let seeks = [Hole(0), Data(6 * MIB), Data(20 * MIB), Hole(20 * MIB), Data(22 * MIB)];
    let found = |file: File| seeks.map(|it| rustix::fs::seek(&file, it).ok().map(|at| at / MIB));
    assert_eq!(found(open("memory", Role::Memory)), [Some(6), Some(20), Some(20), Some(22), None]);
    assert_eq!(found(open("disk", Role::Disk)), [64, 6, 20, 64, 22].map(Some));
}

#[test]
fn opening_memory_again_keeps_its_cached_pages() {
    let host = Host::start();
    let base = host.layer("base", &[(0, 7)]);
    let spec = host.spec("memory", Role::Memory, slice::from_ref(&base));
    let first = host.open(&spec);
    let mut mapping = Mapping::new(&first, SIZE);
    assert_eq!(mapping.bytes()[0], 7);
    // Only a read that reached the daemon would see this.
    fill(&File::options().write(true).open(base).unwrap(), 1, 8);
    assert_eq!(page(&host.open(&spec), 0), 7);
}

#[test]
fn a_capture_holds_exactly_the_written_pages_and_stores_no_zeros() {
    let host = Host::start();
    let base = host.layer("base", &[(0, 1), (1, 1), (2, 1), (3, 1), (4, 1)]);
    let path = host.try_open(&host.spec("capture", Role::Capture, &[])).unwrap();
    let file = File::options().write(true).create(true).truncate(false).open(path).unwrap();
    file.set_len(SIZE as u64).unwrap();
    file.write_all_at(&[[5; PAGE], [0; PAGE], [6; PAGE]].concat(), PAGE as u64).unwrap();
    file.write_all_at(&vec![0; SIZE / 2], SIZE as u64 / 2).unwrap();
    file.sync_all().unwrap();
    let layer = host.path("layer");
    host.seal("capture", &layer).unwrap();
    assert_eq!(layer.metadata().unwrap().len(), 5 * 4096, "header, two pages, index, trailer");
    assert_eq!(first_pages(&[base, layer]), [1, 5, 0, 6, 1]);
}

#[test]
fn a_closed_device_leaves_nothing_and_its_name_is_free() {
    let host = Host::start();
    let spec = host.spec("disk", Role::Disk, &[]);
    let old = host.open(&spec);
    fill(&old, 0, 1);
    host.close("disk");
    host.close("disk");
    assert!(host.list().is_empty());
    assert!(!host.path("disk.upper").exists() && !host.path("disk.upper.index").exists());
    assert_eq!(fs::read_dir(host.dir.join("devices")).unwrap().count(), 0);
    assert!(!host.dir.join("mnt/disk").exists());

    let new = host.open(&spec);
    assert_eq!(page(&new, 0), 0);
    assert!(old.write_at(&[1; PAGE], 0).is_err(), "the old file must not reach the new device");
}

#[test]
fn concurrent_opens_of_one_name_give_one_device() {
    let host = Host::start();
    let spec = host.spec("disk", Role::Disk, &[]);
    let inodes = thread::scope(|scope| {
        let openers = [(); 8].map(|()| scope.spawn(|| host.open(&spec).metadata().unwrap().ino()));
        openers.map(|opener| opener.join().unwrap())
    });
    assert_eq!(inodes, [inodes[0]; 8]);
}

#[test]
fn bad_specs_are_refused_with_their_cause_and_change_nothing() {
    let host = Host::start();
    let taken = host.spec("taken", Role::Disk, &[]);
    host.open(&taken);
    fs::write(host.path("junk"), [1; 9000]).unwrap();
    let good = host.spec("disk", Role::Disk, &[]);
    let with = |change: &dyn Fn(&mut DeviceSpec)| {
        let mut spec = good.clone();
        change(&mut spec);
        host.try_open(&spec).unwrap_err().to_string()
    };
    for (message, cause) in [
        (with(&|spec| spec.name = "a/b".into()), "only letters"),
        (with(&|spec| spec.name = "a".repeat(201)), "1 to 200"),
        (with(&|spec| spec.name = "taken".into()), "open with another"),
        (with(&|spec| spec.size = 100), "multiple of 512"),
        (with(&|spec| spec.role = Role::Memory), "no upper layer"),
        (with(&|spec| (spec.role, spec.frontend) = (Role::Capture, Frontend::Ublk)), "FUSE"),
        (with(&|spec| spec.upper.clone_from(&taken.upper)), "belongs to \"taken\""),
        (with(&|spec| spec.upper = Some(host.path("absent/upper"))), "absent/upper"),
        (with(&|spec| spec.lowers = vec![host.path("absent")]), "No such file"),
        (with(&|spec| spec.lowers = vec![host.path("junk")]), "not an overlaybd layer"),
        (with(&|spec| spec.lowers = vec![host.dir.join("mnt/taken")]), "own mount"),
        (host.seal("disk", &host.path("layer")).unwrap_err().to_string(), "no device"),
    ] {
        assert!(message.contains(cause), "{message:?} lacks {cause:?}");
    }
    assert_eq!(host.list(), ["taken"]);
    assert!(!host.path("disk.upper").exists());
}

#[test]
fn attaching_again_finds_the_same_daemon_and_shutdown_ends_it() {
    let host = Host::start();
    fill(&host.open(&host.spec("disk", Role::Disk, &[])), 0, 1);
    let second = host.attach().unwrap();
    assert_eq!(second.generation(), host.client.generation());
    let pids = [host.pid("supervisor"), host.pid("server")];

    host.runtime.block_on(second.shutdown()).unwrap();
    assert!(!host.is_mounted() && !host.path("disk.upper").exists());
    wait_until(|| pids.into_iter().all(has_ended));
    host.runtime.block_on(host.client.lost());
    host.runtime.block_on(host.client.shutdown()).unwrap();
}

#[test]
fn a_daemon_that_cannot_start_says_why() {
    let dir = tempfile::tempdir().unwrap();
    let mut failing = Command::new("sh");
    failing.args(["-c", "echo no luck >&2"]);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let error = runtime.block_on(Client::attach(dir.path(), failing)).unwrap_err();
    assert!(matches!(error, ClientError::Start(reason) if reason == "no luck"));
}

#[test]
fn protocol_1_is_understood_and_later_versions_are_refused() {
    let host = Host::start();
    let dir = File::open(&host.dir).unwrap();
    let ask = |request: &str| {
        let socket = format!("/proc/self/fd/{}/control.sock", dir.as_raw_fd());
        let mut stream = UnixStream::connect(socket).unwrap();
        writeln!(stream, "{request}").unwrap();
        BufReader::new(stream).lines().next().unwrap().unwrap()
    };
    assert_eq!(ask(r#"{"version":1,"call":"list"}"#), r#"{"version":1,"answer":{"names":[]}}"#);
    assert!(ask(r#"{"version":2,"call":"new"}"#).contains("speaks protocol 1, not 2"));
    assert!(ask("{").contains("malformed"));
}

/// The server's descriptors and its private memory in KiB, after each of two runs of `cycles`.
fn usage_after(cycles: usize) -> [(usize, usize); 2] {
    let host = Host::start();
    let (base, process) = ([host.layer("base", &[(0, 1)])], format!("/proc/{}", host.pid("server")));
    [0, cycles].map(|first| {
        for cycle in first..first + cycles {
            let (name, layer) = (format!("disk-{cycle}"), host.path("sealed"));
            let disk = host.open(&host.spec(&name, Role::Disk, &base));
            fill(&disk, 1, page(&disk, 0));
            host.seal(&name, &layer).unwrap();
            host.close(&name);
            fs::remove_file(layer).unwrap();
        }
        let files = || fs::read_dir(format!("{process}/fd")).unwrap().flatten();
        // The last device is freed after the reply to its close.
        let is_removed =
            |file: fs::DirEntry| fs::metadata(file.path()).is_ok_and(|it| it.is_file() && it.nlink() == 0);
        wait_until(|| !files().any(is_removed));
        let status = fs::read_to_string(format!("{process}/status")).unwrap();
        let memory = status.split_whitespace().skip_while(|word| *word != "RssAnon:").nth(1);
        (files().count(), memory.unwrap().parse().unwrap())
    })
}

#[test]
#[ignore = "slow"]
fn thousands_of_devices_leave_no_descriptors_or_memory_behind() {
    let [before, after] = usage_after(2000);
    println!("descriptors and KiB: {before:?}, then {after:?}");
    // The last call's connection, and one thread with its buffer, may come and go.
    assert!(after.0 <= before.0 + 1 && after.1 <= before.1 + 1024);
}
