//! Upstream Firecracker, through its HTTP API.
//!
//! Its diff snapshots go to a device of the block daemon, which records exactly the pages
//! written. A sparse file would not do: filesystems differ in what they report as data.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::{
    BOOT_ARGUMENTS, CONSOLE, LOG, MEMORY, PATIENCE, Plan, SAVED_MEMORY, SAVED_STATE, SOCKET, Save, Start,
    Vmm, VmmError, disk, guest_mac,
};
use crate::{executor::network::TAP, home::socket_in};

const SOCKET_POLL: Duration = Duration::from_micros(500);
const LONGEST_REPLY: usize = 16 << 10;

pub(super) struct Firecracker;

impl Vmm for Firecracker {
    fn blank(&self) -> Option<super::Blank> {
        Some(blank)
    }

    fn command(&self, plan: &Plan) -> io::Result<Command> {
        blank(&plan.installed, &plan.dir, &plan.name)
    }

    fn start(&self, plan: &Plan, exited: &dyn Fn() -> bool) -> Result<(), VmmError> {
        let deadline = Instant::now() + PATIENCE;
        let mut api = loop {
            match Api::connect(&plan.dir) {
                Err(_) if !exited() && Instant::now() < deadline => std::thread::sleep(SOCKET_POLL),
                connected => break connected?,
            }
        };
        match &plan.start {
            Start::Boot { kernel, initramfs } => boot(&mut api, plan, kernel, initramfs),
            Start::Restore { vm_state } => {
                let load = json!({
                    "snapshot_path": vm_state.to_string_lossy(),
                    "mem_backend": { "backend_type": "File", "backend_path": MEMORY },
                    "track_dirty_pages": true,
                    "resume_vm": true,
                });
                api.call("PUT /snapshot/load", &load)
            }
        }
    }

    fn set_running(&self, dir: &Path, running: bool) -> Result<(), VmmError> {
        Api::connect(dir)?.call("PATCH /vm", &json!({ "state": if running { "Resumed" } else { "Paused" } }))
    }

    fn saves_raw_memory(&self) -> bool {
        true
    }

    fn buffers_disks(&self) -> bool {
        true
    }

    fn save(&self, save: &Save) -> Result<(), VmmError> {
        let kind = if save.full { "Full" } else { "Diff" };
        let create =
            json!({ "snapshot_type": kind, "snapshot_path": SAVED_STATE, "mem_file_path": SAVED_MEMORY });
        Api::connect(&save.dir)?.call("PUT /snapshot/create", &create)
    }
}

fn blank(installed: &super::Installed, dir: &Path, name: &str) -> io::Result<Command> {
    let mut command = Command::new(&installed.binary);
    command.args(["--id", name, "--api-sock", SOCKET, "--log-path", LOG, "--level", "warn"]);
    let log = File::options().create(true).append(true).open(dir.join(LOG))?;
    command.stdin(Stdio::null()).stdout(File::create(dir.join(CONSOLE))?).stderr(log);
    Ok(command)
}

fn boot(api: &mut Api, plan: &Plan, kernel: &Path, initramfs: &Path) -> Result<(), VmmError> {
    let machine = plan.machine;
    let size =
        json!({ "vcpu_count": machine.vcpus, "mem_size_mib": machine.memory_mib, "track_dirty_pages": true });
    api.call("PUT /machine-config", &size)?;
    let source = json!({
        "kernel_image_path": kernel.to_string_lossy(),
        "initrd_path": initramfs.to_string_lossy(),
        "boot_args": format!("{BOOT_ARGUMENTS} reboot=k pci=off"),
    });
    api.call("PUT /boot-source", &source)?;
    for name in (0..plan.disks).map(disk) {
        // With the default cache type, a guest's fsync never reaches the device.
        let drive = json!({ "drive_id": name, "path_on_host": name, "is_root_device": false, "cache_type": "Writeback" });
        api.call(&format!("PUT /drives/{name}"), &drive)?;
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
    fn connect(dir: &Path) -> io::Result<Self> {
        let stream = socket_in(dir, SOCKET, UnixStream::connect)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(stream))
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
