//! Why a VMM is gone, from what it left behind. It works as well for one that this node did not start.
//!
//! | Evidence, first match wins | Reason |
//! |---|---|
//! | Its block daemon, or one of its devices, is gone | `BlockDaemonLost` |
//! | The host kernel's log names it as killed for memory | `HostOutOfMemory` |
//! | No signal is known to have ended it, and the console ends with a halt or panic | `GuestStopped` |
//! | Anything else | `VmCrashed` |

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::Duration,
};

use aenv_statemachine::EndReason;
use aenv_vmm::{CONSOLE, Identity, LOG};
use rustix::fs::FallocateFlags;

const TAIL_BYTES: u64 = 8192;
const CONSOLE_BYTES: u64 = 1 << 20;
const LONGEST_LINE: usize = 300;
/// The kernel prints these at a level that `quiet` lets through.
const LAST_WORDS: [&str; 2] = ["] Kernel panic - not syncing", "] reboot: "];

pub(super) fn explain(
    dir: &Path,
    process: &Identity,
    devices_lost: bool,
    status: Option<String>,
) -> (EndReason, Option<String>) {
    if devices_lost {
        return (EndReason::BlockDaemonLost, None);
    }
    if was_killed_for_memory(process) {
        return (EndReason::HostOutOfMemory, None);
    }
    let signalled = status.as_ref().is_some_and(|status| status.contains("signal"));
    if let Some(line) = last_line(&dir.join(CONSOLE), is_farewell)
        && !signalled
    {
        return (EndReason::GuestStopped, Some(line));
    }
    let status = format!("the VMM {}", status.as_deref().unwrap_or("is gone"));
    let said = vmm_said(dir).map(|line| format!(": {line}"));
    (EndReason::VmCrashed, Some(status + &said.unwrap_or_default()))
}

/// The last thing that the VMM and the guest each said, for the message of a failed start.
/// A kernel gives the cause of a panic some lines before its last.
pub(super) fn last_words(dir: &Path) -> String {
    let console = dir.join(CONSOLE);
    let guest = last_line(&console, is_farewell).or_else(|| last_line(&console, |_| true));
    let said = [("VMM", vmm_said(dir)), ("console", guest)];
    said.into_iter().filter_map(|(who, line)| Some(format!("; {who}: {}", line?))).collect()
}

fn vmm_said(dir: &Path) -> Option<String> {
    last_line(&dir.join(LOG), |line| !aenv_vmm::is_routine(line))
}

fn is_farewell(line: &str) -> bool {
    LAST_WORDS.iter().any(|words| line.contains(words))
}

fn last_line(path: &Path, wanted: impl Fn(&str) -> bool) -> Option<String> {
    let tail = tail(path, TAIL_BYTES)?;
    tail.lines().rfind(|line| !line.trim().is_empty() && wanted(line)).map(printable)
}

pub(super) fn tail(path: &Path, bytes: u64) -> Option<String> {
    let mut file = File::open(path).ok()?;
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(bytes))).ok()?;
    let mut tail = Vec::new();
    file.take(bytes).read_to_end(&mut tail).ok()?;
    Some(String::from_utf8_lossy(&tail).into_owned())
}

/// The guest writes these bytes, so they are bounded and stripped of control characters.
pub(super) fn printable(line: &str) -> String {
    line.chars().filter(|c| !c.is_control()).take(LONGEST_LINE).collect()
}

/// Frees all but the end of the console's log and of the VMM's, which a guest can fill for ever.
pub(super) fn trim_console(dir: &Path) {
    let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let trim = |file: File| match file.metadata()?.len().saturating_sub(CONSOLE_BYTES) {
        0 => Ok(()),
        excess => Ok(rustix::fs::fallocate(file, hole, 0, excess)?),
    };
    // The VM may just have been released.
    for name in [CONSOLE, LOG] {
        let _ = File::options().write(true).open(dir.join(name)).and_then(trim);
    }
}

/// Whether a record of the kernel's log, `level,sequence,microseconds,flags;text`, tells of this
/// process, and not of an earlier one with its PID.
fn is_verdict_on(process: &Identity, record: &str) -> bool {
    let at = record.split(',').nth(2).and_then(|micros| micros.parse().ok()).map(Duration::from_micros);
    record.contains(&format!("Killed process {} (", process.pid)) && at >= Some(process.started_after_boot())
}

fn was_killed_for_memory(process: &Identity) -> bool {
    let Ok(mut log) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg") else {
        return false;
    };
    let mut record = [0; 8192];
    loop {
        match log.read(&mut record) {
            Ok(length) if is_verdict_on(process, &String::from_utf8_lossy(&record[..length])) => return true,
            Ok(1..) => {}
            // The ring has overwritten records that we had not read.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            _ => return false,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn process() -> Identity {
        serde_json::from_str(r#"{"pid": 99999999, "started": 500, "boot_id": ""}"#).unwrap()
    }

    #[test]
    fn earlier_victim_with_the_same_pid_is_not_this_vmm() {
        let record =
            |micros| format!("3,7,{micros},-;Out of memory: Killed process 99999999 (qemu) total-vm:1kB");
        assert!(is_verdict_on(&process(), &record(6_000_000)));
        assert!(!is_verdict_on(&process(), &record(4_000_000)));
    }

    #[test]
    fn flooded_console_keeps_its_end_and_little_disk() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(CONSOLE), "y\n".repeat(4 << 20) + "last\n").unwrap();
        trim_console(dir.path());
        assert!(dir.path().join(CONSOLE).metadata().unwrap().blocks() * 512 < 2 * CONSOLE_BYTES);
        assert_eq!(last_words(dir.path()), "; console: last");
    }

    #[test]
    fn failed_start_quotes_the_cause_of_a_panic() {
        let dir = tempfile::tempdir().unwrap();
        let cause = "[ 2.1] Kernel panic - not syncing: Fatal exception";
        std::fs::write(dir.path().join(CONSOLE), format!("{cause}\r\n[ 2.2] Kernel Offset: disabled\r\n"))
            .unwrap();
        assert_eq!(last_words(dir.path()), format!("; console: {cause}"));
    }

    #[test]
    fn guest_is_blamed_only_when_it_halted_and_no_signal_came() {
        let dir = tempfile::tempdir().unwrap();
        let reason =
            |lost, status: Option<&str>| explain(dir.path(), &process(), lost, status.map(String::from)).0;
        assert_eq!(reason(false, None), EndReason::VmCrashed);
        std::fs::write(dir.path().join(CONSOLE), "[    9.1] reboot: Power down\r\n").unwrap();
        assert_eq!(reason(false, None), EndReason::GuestStopped);
        assert_eq!(reason(false, Some("was killed by signal 9")), EndReason::VmCrashed);
        assert_eq!(reason(true, None), EndReason::BlockDaemonLost);
    }
}
