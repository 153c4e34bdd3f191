//! What Firecracker's guide to production hosts asks of the host itself. All of it holds for QEMU too.
//! What it asks of a VMM's launcher is [confinement](aenv_vmm::Confinement).

use std::{fs, path::Path};

use super::{Judged, ok, warning};

/// KVM's default, in microseconds.
const USUAL_TIMER_PERIOD: u32 = 200;
/// Above this level, a line is written to the console for each tap.
const QUIET_CONSOLE: u32 = 6;

/// Of the host whose files are under `root`.
pub(super) fn checks(root: &Path) -> [(&'static str, Judged); 7] {
    let read = |path| fs::read_to_string(root.join(path)).unwrap_or_default().trim().to_owned();
    let judge = |is_fine, fine, advice| if is_fine { ok(fine) } else { warning(advice) };
    let first_number = |path| read(path).split_whitespace().next().and_then(|it| it.parse::<u32>().ok());
    // Its first line is a heading. What is compressed in memory reaches no disk.
    let swaps = read("proc/swaps").lines().skip(1).any(|line| !line.starts_with("/dev/zram"));
    let is_chatty = read("proc/consoles").lines().any(|line| line.starts_with("ttyS"))
        && first_number("proc/sys/kernel/printk") > Some(QUIET_CONSOLE);
    // From Linux 6.13, the thread that KVM makes for each VM no longer changes its cgroup.
    let moves_threads = aenv_protocol::platform::series(&read("proc/sys/kernel/osrelease"))
        .is_some_and(|series| ((6, 0)..(6, 13)).contains(&series));
    let waits_for_cgroups = moves_threads
        && !["", "never"].contains(&&*read("sys/module/kvm/parameters/nx_huge_pages"))
        && !read("proc/self/mounts").contains("favordynmods");
    [
        (
            "swap",
            judge(
                !swaps,
                "none",
                "guests' memory may stay behind on a disk: run `swapoff -a`, or encrypt it",
            ),
        ),
        (
            "smt",
            judge(
                read("sys/devices/system/cpu/smt/active") != "1",
                "off",
                "guests that share a core can spy on each other: if that matters, boot with `nosmt`",
            ),
        ),
        (
            "ksm",
            judge(
                read("sys/kernel/mm/ksm/run") != "1",
                "off",
                "merged pages tell a guest what others hold: write 2 to /sys/kernel/mm/ksm/run",
            ),
        ),
        ("mitigations", mitigations(&root.join("sys/devices/system/cpu/vulnerabilities"))),
        (
            "timers",
            judge(
                first_number("sys/module/kvm/parameters/min_timer_period_us")
                    .is_none_or(|it| it >= USUAL_TIMER_PERIOD),
                "a guest's timers are no faster than KVM's default allows",
                "a guest's timer can keep a processor busy outside its cgroup: raise kvm.min_timer_period_us to 200",
            ),
        ),
        (
            "console",
            judge(
                !is_chatty,
                "quiet",
                "each start waits for the kernel to write to a serial line: boot with `quiet loglevel=1`",
            ),
        ),
        (
            "starts",
            judge(
                !waits_for_cgroups,
                "KVM does not wait for cgroups",
                "KVM waits for cgroups at each start: run `mount -o remount,favordynmods /sys/fs/cgroup`, or on \
             cgroups v1 boot with `cgroup_favordynmods=true`",
            ),
        ),
    ]
}

fn mitigations(dir: &Path) -> Judged {
    // A state can name several flaws. What is open through SMT alone has a check of its own.
    let is_open = |path: &Path| {
        let state = fs::read_to_string(path).unwrap_or_default().to_lowercase();
        state.replace("smt vulnerable", "").contains("vulnerable")
    };
    let flaws = fs::read_dir(dir).into_iter().flatten().flatten().filter(|flaw| is_open(&flaw.path()));
    let mut open = Vec::from_iter(flaws.map(|flaw| flaw.file_name().to_string_lossy().into_owned()));
    open.sort();
    match open.is_empty() {
        true => ok("the kernel knows of no open flaw in the processor"),
        false => warning(format!(
            "open to {}: update the microcode, and boot without `mitigations=off`",
            open.join(", ")
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Verdict, *};

    #[test]
    fn each_departure_from_the_guide_is_named_alone() {
        let kvm = "proc/sys/kernel/osrelease=6.1.0-9-amd64;sys/module/kvm/parameters/nx_huge_pages";
        for (files, expected) in [
            ("proc/swaps=Filename\n/swap.img file 9", "swap"),
            ("proc/swaps=Filename\n/dev/zram0 partition 9", ""),
            ("sys/devices/system/cpu/smt/active=1\n", "smt"),
            ("sys/kernel/mm/ksm/run=1\n", "ksm"),
            ("sys/devices/system/cpu/vulnerabilities/mds=Vulnerable: no microcode", "mitigations"),
            ("sys/devices/system/cpu/vulnerabilities/mds=Mitigation: Clear CPU buffers, SMT vulnerable", ""),
            (
                "sys/devices/system/cpu/vulnerabilities/spectre_v2=Mitigation: IBRS, BHI: Vulnerable",
                "mitigations",
            ),
            ("sys/module/kvm/parameters/min_timer_period_us=50", "timers"),
            ("proc/consoles=ttyS0 -W-;proc/sys/kernel/printk=7\t4\t1\t7", "console"),
            ("proc/consoles=ttyS0 -W-;proc/sys/kernel/printk=4\t4\t1\t7", ""),
            (&format!("{kvm}=N"), "starts"),
            (&format!("{kvm}=never"), ""),
            (&format!("{kvm}=Y;proc/self/mounts=cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods"), ""),
        ] {
            let root = tempfile::tempdir().unwrap();
            for (path, text) in files.split(';').map(|file| file.split_once('=').unwrap()) {
                fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
                fs::write(root.path().join(path), text).unwrap();
            }
            let warned = checks(root.path()).into_iter().filter(|(_, (verdict, _))| *verdict != Verdict::Ok);
            assert_eq!(String::from_iter(warned.map(|it| it.0)), expected, "{files}");
        }
    }
}
