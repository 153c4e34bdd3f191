//! QEMU's `microvm` machine, on KVM or emulated.
//!
//! Memory is a private mapping of the memory device. QEMU saves and loads device state only, and
//! the pages are read from its process. The devices below are part of every saved guest: a
//! release that changes them must keep this set for the guests saved with it, and say in the
//! stamp which set a guest has, as for the balloon and the modules.
//!
//! `microvm` has no versions, and QEMU does not promise that a later release loads its state. Each device
//! does read its earlier formats, and refuses one that it cannot, so a later release is left to try.

use std::{
    fs::File,
    io,
    os::{
        fd::OwnedFd,
        unix::{fs::FileTypeExt, net::UnixListener},
    },
    path::Path,
    time::{Duration, Instant},
};

use aenv_fs::socket_in;
use aenv_network::Network;
use serde_json::json;

use super::{
    BOOT_ARGUMENTS, CONSOLE, INITRAMFS, Installed, KERNEL, LOG, MEMORY, MODULES, Plan, Process, SAVED_STATE,
    SOCKET, Save, Start, Vmm, VmmError, disk, guest_mac, pages, qmp::Qmp,
};
use crate::{
    confine::{Descriptor, Filter, Program, writable},
    settings::DiskRateLimit,
};

/// The oldest model with the x86-64-v2 instructions and AES. Newer ones are slower to emulate.
pub(crate) const EMULATED_CPU: &str = "Westmere";

/// QEMU 7.2 can leave rubbish in the flags after it emulates `cmpxchg16b`, and an interrupt just then
/// is a double fault. The kernel's allocator uses the instruction all the time, unless it is told
/// not to. Programs still see it in `cpuid`, as x86-64-v2 demands.
const AVOID_CMPXCHG16B: &str = " clearcpuid=cx16";

const PIPE_BYTES: usize = 256 << 10;
const LOAD_POLL: Duration = Duration::from_millis(1);
static TSC_KHZ: std::sync::LazyLock<u128> = std::sync::LazyLock::new(tsc_khz);

pub(crate) struct Qemu;

impl Vmm for Qemu {
    fn program(&self, installed: &Installed, _dir: &Path) -> io::Result<Program> {
        let (path, arguments) = (installed.binary.clone(), vec![installed.binary.clone().into()]);
        Ok(Program { path, arguments, filter: Filter::MemoryOnStdin, ..Program::default() })
    }

    fn command(&self, plan: &Plan, network: &Network) -> io::Result<Program> {
        let mut program = self.program(&plan.installed, &plan.dir)?;
        let mut option = |name: &str, value: &str| program.arguments.extend([name.into(), value.into()]);
        let (kvm, memory) = (plan.installed.kvm, plan.machine.memory_mib);
        option("-name", &plan.name);
        option("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny");
        option("-display", "none");
        // Linux uses neither the PIT nor the PIC here, but they would tick in every idle VM.
        option("-machine", "microvm,acpi=on,pit=off,pic=off,suppress-vmdesc=on,memory-backend=ram");
        option("-accel", if kvm { "kvm" } else { "tcg,tb-size=64" });
        option("-cpu", &format!("{},check=off", if kvm { "host" } else { EMULATED_CPU }));
        option("-smp", &plan.machine.vcpus.to_string());
        option("-m", &format!("{memory}M"));
        option("-object", &format!("memory-backend-file,id=ram,size={memory}M,mem-path={MEMORY},share=off"));
        option("-global", "migration.send-configuration=off");
        option("-global", "migration.store-global-state=off");
        option("-global", "virtio-mmio.force-legacy=off");
        option("-serial", &format!("file:{CONSOLE}"));
        option("-netdev", "tap,id=net,fd=4");
        option("-device", &format!("virtio-net-device,netdev=net,mac={},guest_announce=off", guest_mac()));
        let throttling = plan.disk_rate_limit.map(throttling).unwrap_or_default();
        for name in (0..plan.disks).map(disk) {
            // A FUSE disk has no page cache anyway. Flushing buys nothing, as a running VM's disk
            // does not outlive the host, and it would lengthen every stop.
            let is_device = is_block_device(&plan.dir.join(&name))?;
            let cache = format!("cache.no-flush=on,cache.direct={}", if is_device { "on" } else { "off" });
            // On a full host disk the default would stop the guest, and nothing would start it again.
            let options = "if=none,format=raw,discard=unmap,file.locking=off,werror=report";
            option("-drive", &format!("id={name},file={name},{cache},{options}{throttling}"));
            option("-device", &format!("virtio-blk-device,drive={name}"));
        }
        if plan.installed.stamp.has_modules() {
            let options = "if=none,format=raw,file.locking=off,readonly=on";
            option("-drive", &format!("id={MODULES},file={MODULES},{options}"));
            option("-device", &format!("virtio-blk-device,drive={MODULES}"));
        }
        if plan.installed.has_balloon() {
            // A reported page reverts to the memory device's content, so no poison value can be kept.
            option("-device", "virtio-balloon-device,free-page-reporting=on,page-poison=off");
        }
        // With the socket bound already, nobody has to poll for it.
        option("-chardev", "socket,id=qmp,fd=3,server=on,wait=off");
        option("-mon", "chardev=qmp,mode=control");
        // QEMU writes nothing to standard output, which therefore carries the saved state.
        let state = match &plan.start {
            Start::Restore { vm_state, .. } => {
                option("-incoming", "fd:1");
                let mut state = aenv_layerstore::packed::read(vm_state)?;
                if let Some(slept) = plan.slept {
                    crate::clock::move_clock(&mut state, slept, (!kvm).then(|| *TSC_KHZ))?;
                }
                piped(state)?
            }
            Start::Boot { .. } => {
                let mut arguments = format!("{BOOT_ARGUMENTS} reboot=t");
                if !kvm {
                    // An emulated guest cannot calibrate its clock reliably, and has no speculation to mitigate.
                    arguments +=
                        &format!(" mitigations=off no_timer_check tsc=reliable tsc_early_khz={}", *TSC_KHZ);
                    arguments += AVOID_CMPXCHG16B;
                }
                option("-kernel", KERNEL);
                option("-initrd", INITRAMFS);
                option("-append", &arguments);
                File::open("/dev/null")?.into()
            }
        };
        program.arguments.extend(["-nodefaults", "-no-user-config", "-no-reboot"].map(Into::into));
        program.arguments.extend(plan.is_stopped().then(|| "-S".into()));
        writable(&plan.dir, CONSOLE)?;
        program.descriptors = vec![
            Descriptor::Lent(MEMORY),
            state.into(),
            File::create(plan.dir.join(LOG))?.into(),
            socket_in(&plan.dir, SOCKET, UnixListener::bind)?.into(),
            network.open_tap()?.into(),
        ];
        Ok(program)
    }

    fn start(&self, plan: &Plan, _process: &Process) -> Result<(), VmmError> {
        // The guest starts by itself. Once QEMU answers, its tap takes packets.
        let mut qmp = Qmp::connect(&plan.dir)?;
        while plan.is_stopped() && qmp.query("query-status", json!({}))?["status"] == "inmigrate" {
            std::thread::sleep(LOAD_POLL);
        }
        Ok(())
    }

    fn set_running(&self, dir: &Path, running: bool) -> Result<(), VmmError> {
        Qmp::connect(dir)?.execute(if running { "cont" } else { "stop" }, json!({}))
    }

    fn replace_disks(&self, dir: &Path, sizes: &[u64]) -> Result<(), VmmError> {
        let mut qmp = Qmp::connect(dir)?;
        let drives = qmp.query("query-block", json!({}))?;
        for (name, size) in (0..).map(disk).zip(sizes) {
            let (node, is_device) = (format!("{name}-image"), is_block_device(&dir.join(&name))?);
            let driver = if is_device { "host_device" } else { "file" };
            // As on the command line. The limits and the policy for errors are the drive's, and stay.
            let options = json!({
                "node-name": node,
                "driver": "raw",
                "discard": "unmap",
                "cache": { "no-flush": true, "direct": is_device },
                "file": { "driver": driver, "filename": name, "locking": "off" },
            });
            qmp.execute("blockdev-add", options)?;
            let drive = drives.as_array().into_iter().flatten().find(|drive| drive["device"] == name);
            let device = drive.map(|drive| &drive["qdev"]);
            qmp.execute("qom-set", json!({ "path": device, "property": "drive", "value": node }))?;
            // To the size that it has: this changes nothing, and is what makes QEMU tell the guest.
            qmp.execute("block_resize", json!({ "node-name": node, "size": size }))?;
        }
        Ok(())
    }

    fn save(&self, save: &Save) -> Result<(), VmmError> {
        // Despite its name, this needs no Xen. It is the only command that leaves memory out.
        let arguments = json!({ "filename": SAVED_STATE, "live": false });
        Qmp::connect(&save.dir)?.execute("xen-save-devices-state", arguments)?;
        pages::save_changed(save)
    }
}

fn is_block_device(path: &Path) -> io::Result<bool> {
    Ok(path.metadata()?.file_type().is_block_device())
}

/// A pipe that gives a state. Of the ways to give QEMU a state, this alone suits every release:
/// those before 8.2 lack `file:`, and those from 11.0 on refuse a plain file as `fd:`.
fn piped(state: Vec<u8>) -> io::Result<OwnedFd> {
    let (reader, mut writer) = io::pipe()?;
    // With room for all of it, the two need not take turns.
    let _ = rustix::pipe::fcntl_setpipe_size(&writer, PIPE_BYTES);
    // It ends with the state, or with QEMU, which fails on a state that is cut short.
    std::thread::Builder::new()
        .name("vmstate".into())
        .spawn(move || io::Write::write_all(&mut writer, &state))?;
    Ok(reader.into())
}

/// A drive's options. QEMU's bucket holds a second's worth of the highest rate.
fn throttling(limit: DiskRateLimit) -> String {
    let options = |(name, (rate, burst)): (&str, (u64, u64))| match rate {
        0 => String::new(),
        _ => format!(",throttling.{name}-total={rate},throttling.{name}-total-max={}", rate + burst),
    };
    [("bps", limit.bytes()), ("iops", limit.operations())].map(options).concat()
}

/// The rate of the host's time stamp counter, which an emulated guest reads as its own.
#[allow(unsafe_code)]
fn tsc_khz() -> u128 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    let counter = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of several readings, the one that was not interrupted is the quickest.
    let reading = || {
        let readings = (0..16).map(|_| (counter(), Instant::now(), counter()));
        readings.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).expect("there are 16")
    };
    let (first, start, _) = reading();
    std::thread::sleep(Duration::from_millis(50));
    let (last, end, _) = reading();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}
