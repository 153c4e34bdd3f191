//! Upstream Firecracker, through its HTTP API.
//!
//! The pages of a guest that was restored are read from the process, as QEMU's are. Those of one that was booted
//! are in anonymous memory, which cannot be told from the VMM's own. Its diff snapshots go to a device of the block
//! daemon, which records exactly the pages written. A sparse file would not do: filesystems differ in what they
//! report as data.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::{Duration, Instant},
};

use aenv_network::{Network, TAP};
use serde_json::{Value, json};

use super::{
    BOOT_ARGUMENTS, CONSOLE, INITRAMFS, Installed, KERNEL, LOG, MEMORY, MODULES, PATIENCE, Plan, Process,
    SAVED_MEMORY, SAVED_STATE, SOCKET, Save, Start, Vmm, VmmError, connect, disk, guest_mac, holes, mapping,
    pages,
};
use crate::confine::{DIRECTORY_MODE, Lent, Program, set_mode, writable};

pub(crate) const VM_STATE: &str = "vmstate";
const NOWHERE: &str = "nowhere/memory";
const BINARY: &str = "firecracker";
/// Firecracker makes its own socket, and may add to its directory until then. It has no guest yet.
const OPEN_DIRECTORY_MODE: u32 = 0o1733;
const SOCKET_POLL: Duration = Duration::from_micros(500);
const LONGEST_REPLY: usize = 16 << 10;

pub(crate) struct Firecracker;

impl Vmm for Firecracker {
    fn blank(&self) -> Option<super::Blank> {
        Some(blank)
    }

    fn program(&self, installed: &Installed, dir: &Path) -> io::Result<Program> {
        let arguments = vec![installed.binary.clone().into()];
        let lent = vec![Lent::link(&installed.binary, dir, BINARY)?];
        Ok(Program { path: BINARY.into(), arguments, lent, opens_tap: true, ..Program::default() })
    }

    fn command(&self, plan: &Plan, _network: &Network) -> io::Result<Program> {
        blank(&plan.installed, &plan.dir, &plan.name)
    }

    fn start(&self, plan: &Plan, process: &Process) -> Result<(), VmmError> {
        let (pid, deadline) = (process.identity.pid, Instant::now() + PATIENCE);
        let mut api = loop {
            match connect(&plan.dir) {
                Err(_) if !process.has_exited() && Instant::now() < deadline => {
                    std::thread::sleep(SOCKET_POLL)
                }
                connected => break Api(connected?),
            }
        };
        set_mode(&plan.dir, DIRECTORY_MODE)?;
        match &plan.start {
            Start::Boot { .. } => boot(&mut api, plan),
            Start::Restore { is_stopped, .. } => {
                let is_readable = mapping::is_readable(pid);
                let mut load = json!({
                    "track_dirty_pages": !is_readable,
                    "snapshot_path": VM_STATE,
                    "mem_backend": { "backend_type": "File", "backend_path": MEMORY },
                });
                if plan.slept.is_some() && plan.installed.kind.moves_clocks(&plan.installed.stamp) {
                    load["clock_realtime"] = true.into();
                }
                api.call("PUT /snapshot/load", &load)?;
                if is_readable {
                    holes::replace(pid, &plan.dir.join(MEMORY), u64::from(plan.machine.memory_mib) << 20)?;
                } else {
                    std::fs::remove_file(plan.dir.join(VM_STATE))?;
                }
                if !is_stopped {
                    api.set_running(true)?;
                }
                // The saved state has the limit of the node that saved it.
                (0..plan.disks).map(disk).try_for_each(|name| {
                    let drive = json!({ "drive_id": name, "rate_limiter": rate_limiter(plan) });
                    api.call(&format!("PATCH /drives/{name}"), &drive)
                })
            }
        }
    }

    fn set_running(&self, dir: &Path, running: bool) -> Result<(), VmmError> {
        Api(connect(dir)?).set_running(running)
    }

    fn replace_disks(&self, dir: &Path, sizes: &[u64]) -> Result<(), VmmError> {
        let mut api = Api(connect(dir)?);
        (0..sizes.len()).map(disk).try_for_each(|name| {
            api.call(&format!("PATCH /drives/{name}"), &json!({ "drive_id": name, "path_on_host": name }))
        })
    }

    fn save(&self, save: &Save) -> Result<(), VmmError> {
        let create = |kind, memory| {
            let body =
                json!({ "snapshot_type": kind, "snapshot_path": SAVED_STATE, "mem_file_path": memory });
            Api(connect(&save.dir)?).call("PUT /snapshot/create", &body)
        };
        if !is_read_from_outside(&save.dir) {
            return create(if save.full { "Full" } else { "Diff" }, SAVED_MEMORY);
        }
        // No request leaves memory out. But the state is saved first, and the guest is as it was after a failure.
        match create("Full", NOWHERE) {
            Err(VmmError::Refused { message, .. })
                if is_routine(&message) && save.dir.join(SAVED_STATE).metadata()?.len() > 0 =>
            {
                pages::save_changed(save)
            }
            other => other.and(Err(io::Error::other("Firecracker did not stop after its state").into())),
        }
    }
}

/// Whether the node reads a guest's pages itself, which is so while the state that it was restored from is there.
/// The previous release left only a link to that, and had KVM log the writes of every guest.
pub(crate) fn is_read_from_outside(dir: &Path) -> bool {
    dir.join(VM_STATE).symlink_metadata().is_ok_and(|it| it.is_file())
}

/// Whether a VMM says this at every capture, so that it explains no failure.
pub fn is_routine(said: &str) -> bool {
    said.contains("Cannot perform open on the memory backing file: No such file")
}

fn blank(installed: &Installed, dir: &Path, name: &str) -> io::Result<Program> {
    let mut program = Firecracker.program(installed, dir)?;
    let arguments = ["--id", name, "--api-sock", SOCKET, "--log-path", LOG, "--level", "warn"];
    program.arguments.extend(arguments.map(Into::into));
    program.descriptors = vec![
        File::open("/dev/null")?.into(),
        File::create(dir.join(CONSOLE))?.into(),
        writable(dir, LOG)?.into(),
    ];
    set_mode(dir, OPEN_DIRECTORY_MODE).map(|()| program)
}

/// A bucket of no size is no limit.
fn rate_limiter(plan: &Plan) -> Value {
    let limit = plan.disk_rate_limit.unwrap_or_default();
    let bucket = |(rate, burst)| json!({ "size": rate, "one_time_burst": burst, "refill_time": 1000 });
    json!({ "bandwidth": bucket(limit.bytes()), "ops": bucket(limit.operations()) })
}

fn boot(api: &mut Api, plan: &Plan) -> Result<(), VmmError> {
    let machine = plan.machine;
    let size =
        json!({ "vcpu_count": machine.vcpus, "mem_size_mib": machine.memory_mib, "track_dirty_pages": true });
    api.call("PUT /machine-config", &size)?;
    if let Some(template) = &plan.installed.cpu_template {
        api.call("PUT /cpu-config", &template.json)?;
    }
    let source = json!({
        "kernel_image_path": KERNEL,
        "initrd_path": INITRAMFS,
        // Firecracker does not save the registers of a shadow stack.
        "boot_args": format!("{BOOT_ARGUMENTS} reboot=k pci=off nousershstk"),
    });
    api.call("PUT /boot-source", &source)?;
    for name in (0..plan.disks).map(disk) {
        // With the default cache type, a guest's fsync never reaches the device.
        let drive = json!({
            "drive_id": name,
            "path_on_host": name,
            "is_root_device": false,
            "cache_type": "Writeback",
            "rate_limiter": rate_limiter(plan),
        });
        api.call(&format!("PUT /drives/{name}"), &drive)?;
    }
    if plan.installed.stamp.has_modules() {
        let drive = json!({ "drive_id": MODULES, "path_on_host": MODULES, "is_root_device": false, "is_read_only": true });
        api.call(&format!("PUT /drives/{MODULES}"), &drive)?;
    }
    let interface = json!({ "iface_id": "eth0", "host_dev_name": TAP, "guest_mac": guest_mac() });
    api.call("PUT /network-interfaces/eth0", &interface)?;
    // It is never inflated: the device is there for the guest to report its free pages to.
    let balloon = json!({ "amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true });
    api.call("PUT /balloon", &balloon)?;
    api.call("PUT /actions", &json!({ "action_type": "InstanceStart" }))
}

struct Api(UnixStream);

impl Api {
    fn set_running(&mut self, running: bool) -> Result<(), VmmError> {
        self.call("PATCH /vm", &json!({ "state": if running { "Resumed" } else { "Paused" } }))
    }

    fn call(&mut self, request: &str, body: &Value) -> Result<(), VmmError> {
        let body = body.to_string();
        let headers = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
        self.0.write_all(format!("{request} HTTP/1.1\r\n{headers}\r\n\r\n{body}").as_bytes())?;
        let (mut reply, mut filled) = (vec![0; LONGEST_REPLY], 0);
        loop {
            match self.0.read(&mut reply[filled..])? {
                0 => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                read => filled += read,
            }
            let mut headers = [httparse::EMPTY_HEADER; 16];
            let mut head = httparse::Response::new(&mut headers);
            let httparse::Status::Complete(start) = head.parse(&reply[..filled]).map_err(io::Error::other)?
            else {
                continue;
            };
            if head.code == Some(204) {
                return Ok(());
            }
            // Every other answer is a JSON object, so it has all arrived once it parses.
            if let Ok(fault) = serde_json::from_slice::<Value>(&reply[start..filled]) {
                let message = fault["fault_message"].as_str().unwrap_or_default().to_owned();
                return Err(VmmError::Refused { request: request.into(), message });
            }
        }
    }
}
