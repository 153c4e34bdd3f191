//! Keeping time across a sleep on KVM, which can move kvm-clock on, but not the processors' own counters.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io, thread};

use rustix::thread::{CpuSet, clock_nanosleep_absolute, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, Timespec};

const CLOCKS: &str = "/sys/devices/system/clocksource/clocksource0";
const KVM_CLOCK: &str = "kvm-clock";

static USES_KVM_CLOCK: AtomicBool = AtomicBool::new(false);

pub(super) fn use_kvm_clock() -> io::Result<()> {
    let (read, current) = (|name| fs::read_to_string(Path::new(CLOCKS).join(name)), "current_clocksource");
    if read("available_clocksource")?.contains(KVM_CLOCK) {
        USES_KVM_CLOCK.store(true, Ordering::Relaxed);
        if read(current)?.trim() != KVM_CLOCK {
            fs::write(Path::new(CLOCKS).join(current), KVM_CLOCK)?;
        }
    }
    Ok(())
}

/// Each processor's next interrupt is as far off as it was, although its time has passed, and the kernel sets it
/// anew only for an earlier timer. So each gets one that is long overdue.
pub(crate) fn rearm_timers() {
    let rearm = || {
        let Ok(all) = sched_getaffinity(None) else { return };
        for processor in (0..CpuSet::MAX_CPU).filter(|it| all.is_set(*it)) {
            let mut one = CpuSet::new();
            one.set(processor);
            let overdue = Timespec { tv_sec: 0, tv_nsec: 1 };
            let _ = sched_setaffinity(None, &one)
                .and_then(|()| clock_nanosleep_absolute(ClockId::Monotonic, &overdue));
        }
    };
    if USES_KVM_CLOCK.load(Ordering::Relaxed) {
        // Without it, timers are late until that interrupt.
        let _ = thread::Builder::new().spawn(rearm);
    }
}
