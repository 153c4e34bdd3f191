//! `/run` is on the disk, as in a container, so it may hold what an earlier boot's daemons left.

use std::fs::{self, DirEntry, File};
use std::io::{self, Read};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use super::root::{make_directory, make_shared_directory};

const RUN: &str = "/run";
pub(crate) const LAST_PID: &str = "/proc/sys/kernel/ns_last_pid";
/// The processes of a boot have lower numbers.
pub(crate) const LEAST_PID: u32 = 1000;
/// Daemons keep their files near the top, and a boot must not wait for a walk of a large tree.
const DEEPEST: usize = 4;
const MOST_ENTRIES: usize = 10_000;

/// Sees to it that no file stands in the way of a daemon's next start.
pub(super) fn prepare() -> io::Result<()> {
    make_directory(RUN)?;
    let mut highest = None;
    for entry in entries(Path::new(RUN)) {
        let kind = entry.file_type()?;
        if kind.is_socket() {
            // Nothing listens there any more, and its name could not be bound again.
            fs::remove_file(entry.path())?;
        } else if kind.is_file() && entry.file_name().as_encoded_bytes().ends_with(b"pid") {
            match read_pid(&entry.path()) {
                // It names one of the kernel's threads, or the agent, and would pass for a live daemon.
                Some(pid @ 1..LEAST_PID) if Path::new(&format!("/proc/{pid}")).exists() => {
                    fs::remove_file(entry.path())?
                }
                pid => highest = highest.max(pid),
            }
        }
    }
    // A daemon does not start if its pid file names a live process, so no new one gets such a number.
    if let Some(pid) = highest.filter(|pid| Some(*pid) > read_pid(Path::new(LAST_PID))) {
        // The kernel refuses a number that no process can have.
        let _ = fs::write(LAST_PID, pid.to_string());
    }
    make_shared_directory("/run/lock")
}

fn read_pid(path: &Path) -> Option<u32> {
    let mut text = String::new();
    File::open(path).ok()?.take(16).read_to_string(&mut text).ok()?;
    text.split_whitespace().next()?.parse().ok()
}

/// What is below `top`, nearest first.
fn entries(top: &Path) -> Vec<DirEntry> {
    let list = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let (mut found, mut level): (Vec<_>, _) = (list(top).take(MOST_ENTRIES).collect(), 0);
    for _ in 1..DEEPEST {
        let dirs = found[level..].iter().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let below: Vec<_> = dirs.flat_map(|dir| list(&dir.path())).take(MOST_ENTRIES - found.len()).collect();
        level = found.len();
        found.extend(below);
    }
    found
}
