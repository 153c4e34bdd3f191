//! Moving a saved guest's clock on by the time that it has slept, so that its timers go off when they were set to.
//!
//! | VMM | The guest reads | Which is moved |
//! |---|---|---|
//! | QEMU, emulated | The time stamp counter | In the saved state, as it is loaded |
//! | QEMU on KVM | kvm-clock | The same |
//! | Firecracker | kvm-clock | By KVM, to the present and no less |

use std::{fs, io, time::Duration};

use crate::{Kind, Stamp};

/// A section of QEMU's state begins with its name's length, its name, its instance and its version.
const TIMER: &[u8] = b"\x05timer\0\0\0\0\0\0\0\x02";
const KVM_CLOCK: &[u8] = b"\x08kvmclock\0\0\0\0\0\0\0\x01";
/// Unless this is set, QEMU works the time out from the guest's memory instead.
const KVM_CLOCK_COUNTS: &[u8] = b"kvmclock/clock_is_reliable\0\0\0\x01";

const NO_CLOCK: &str = "the guest's saved state has no clock that can be moved on";

/// Whether a VMM has failed to load a guest only because its clock was to be moved on.
pub fn is_about_the_clock(error: &str) -> bool {
    error.contains(NO_CLOCK) || error.contains("clock_realtime")
}

impl Kind {
    /// Whether the clock of a guest that it has saved can be moved on.
    pub fn moves_clocks(self, stamp: &Stamp) -> bool {
        let has_steady_counter = || {
            let source =
                fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource");
            source.is_ok_and(|it| it.contains("tsc"))
        };
        let release = Vec::from_iter(stamp.version.split('.').map_while(|it| it.parse::<u32>().ok()));
        self == Self::Qemu || (release >= vec![1, 16] && has_steady_counter())
    }
}

/// Changes the state that QEMU has saved. `tsc_khz` is the rate of an emulated guest's counter.
pub(crate) fn move_clock(state: &mut [u8], time: Duration, tsc_khz: Option<u128>) -> io::Result<()> {
    fn add(field: &mut [u8; 8], amount: u128) {
        *field = u64::from_be_bytes(*field).wrapping_add(amount.try_into().unwrap_or(0)).to_be_bytes();
    }
    if let Some(khz) = tsc_khz {
        let [ticks, _, nanos] = fields(state, TIMER)?;
        add(ticks, time.as_nanos() * khz / 1_000_000);
        add(nanos, time.as_nanos());
    } else {
        add(&mut fields::<8, 1>(state, KVM_CLOCK)?[0], time.as_nanos());
        *fields(state, KVM_CLOCK_COUNTS)? = [[1]];
    }
    Ok(())
}

/// The first `COUNT` fields of `WIDTH` bytes that follow a header.
fn fields<'a, const WIDTH: usize, const COUNT: usize>(
    state: &'a mut [u8],
    header: &[u8],
) -> io::Result<&'a mut [[u8; WIDTH]; COUNT]> {
    let start = state.windows(header.len()).position(|it| it == header);
    let found = start.and_then(|start| state[start + header.len()..].as_chunks_mut().0.first_chunk_mut());
    found.ok_or_else(|| io::Error::other(NO_CLOCK))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn section(header: &[u8], fields: &[u64]) -> Vec<u8> {
        [b"QEVM", header].concat().into_iter().chain(fields.iter().flat_map(|it| it.to_be_bytes())).collect()
    }

    #[test]
    fn only_the_clocks_that_the_guest_reads_are_moved() {
        let state = |timer, kvm, counts| {
            [section(TIMER, timer), section(KVM_CLOCK, &[kvm]), KVM_CLOCK_COUNTS.into(), vec![counts]]
                .concat()
        };
        let moved = |tsc_khz| {
            let mut state = state(&[10, 0, 20], 30, 0);
            move_clock(&mut state, Duration::from_micros(1), tsc_khz).map(|()| state).unwrap()
        };
        assert_eq!(moved(Some(3_000_000)), state(&[3010, 0, 1020], 30, 0));
        assert_eq!(moved(None), state(&[10, 0, 20], 1030, 1));
        assert!(move_clock(&mut section(TIMER, &[1, 2]), Duration::ZERO, Some(1)).is_err());
    }
}
