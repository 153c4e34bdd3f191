//! Why a VMM is gone, from what it left behind. It works as well for one that this node did not start.
//!
//! | Evidence, first match wins | Reason |
//! |---|---|
//! | Its block daemon is gone | `BlockDaemonLost` |
//! | The host kernel's log names it as killed for memory | `HostOutOfMemory` |
//! | No signal is known to have ended it, and the console ends with a halt or panic | `GuestStopped` |
//! | Anything else | `VmCrashed` |

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use aenv_statemachine::EndReason;

use super::vmm::{CONSOLE, LOG};

const TAIL_BYTES: u64 = 8192;
const LONGEST_LINE: usize = 300;
/// The kernel prints these at a level that `quiet` lets through.
const LAST_WORDS: [&str; 2] = ["] Kernel panic - not syncing", "] reboot: "];

pub(super) fn explain(
    dir: &Path,
    pid: i32,
    daemon_lost: bool,
    status: Option<String>,
) -> (EndReason, Option<String>) {
    if daemon_lost {
        return (EndReason::BlockDaemonLost, None);
    }
    if was_killed_for_memory(pid) {
        return (EndReason::HostOutOfMemory, None);
    }
    let signalled = status.as_ref().is_some_and(|status| status.contains("signal"));
    if let Some(line) =
        last_line(&dir.join(CONSOLE), |line| LAST_WORDS.iter().any(|words| line.contains(words)))
        && !signalled
    {
        return (EndReason::GuestStopped, Some(line));
    }
    let status = format!("the VMM {}", status.as_deref().unwrap_or("is gone"));
    (
        EndReason::VmCrashed,
        Some(status + &last_line(&dir.join(LOG), |_| true).map_or(String::new(), |line| format!(": {line}"))),
    )
}

/// The last thing that the VMM and the guest each said, for the message of a failed start.
pub(super) fn last_words(dir: &Path) -> String {
    let said = [("VMM", LOG), ("console", CONSOLE)].into_iter().filter_map(|(who, file)| {
        last_line(&dir.join(file), |_| true).map(|line| format!("; {who}: {line}"))
    });
    said.collect()
}

/// The guest writes these bytes, so they are bounded and stripped of control characters.
fn last_line(path: &Path, wanted: impl Fn(&str) -> bool) -> Option<String> {
    let mut file = File::open(path).ok()?;
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(TAIL_BYTES))).ok()?;
    let mut tail = Vec::new();
    file.take(TAIL_BYTES).read_to_end(&mut tail).ok()?;
    let tail = String::from_utf8_lossy(&tail);
    let line = tail.lines().rfind(|line| !line.trim().is_empty() && wanted(line))?;
    Some(line.chars().filter(|c| !c.is_control()).take(LONGEST_LINE).collect())
}

fn was_killed_for_memory(pid: i32) -> bool {
    let Ok(mut log) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg") else {
        return false;
    };
    let verdict = format!("Killed process {pid} (");
    let mut record = [0; 8192];
    loop {
        match log.read(&mut record) {
            Ok(length) if String::from_utf8_lossy(&record[..length]).contains(&verdict) => return true,
            Ok(1..) => {}
            // The ring has overwritten records that we had not read.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            _ => return false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guest_is_blamed_only_when_it_halted_and_no_signal_came() {
        let dir = tempfile::tempdir().unwrap();
        let reason =
            |lost, status: Option<&str>| explain(dir.path(), i32::MAX, lost, status.map(String::from)).0;
        assert_eq!(reason(false, None), EndReason::VmCrashed);
        std::fs::write(dir.path().join(CONSOLE), "[    9.1] reboot: Power down\r\n").unwrap();
        assert_eq!(reason(false, None), EndReason::GuestStopped);
        assert_eq!(reason(false, Some("was killed by signal 9")), EndReason::VmCrashed);
        assert_eq!(reason(true, None), EndReason::BlockDaemonLost);
    }
}
