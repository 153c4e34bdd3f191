//! A daemon in a directory and a mount namespace of its own, which is shut down however a test ends.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use aenv_overlaybd::{LayerWriter, Stack};
use aenv_ublkd::{Client, ClientError, DeviceSpec, FaultKind, Frontend, Role};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::runtime::Runtime;

pub(crate) const PAGE: usize = 4096;
pub(crate) const SIZE: usize = 4 << 20;

pub(crate) struct Host {
    pub(crate) client: Client,
    pub(crate) dir: PathBuf,
    pub(crate) runtime: Runtime,
    root: TempDir,
}

pub(crate) fn daemon(dir: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aenv-ublkd"));
    command.arg(dir);
    command
}

impl Host {
    pub(crate) fn start() -> Self {
        crate::sys::isolate_mounts();
        let root = TempDir::new().unwrap();
        // Too long for a socket address.
        let dir = root.path().canonicalize().unwrap().join("long".repeat(30));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.unwrap();
        let client = runtime.block_on(Client::attach(&dir, daemon(&dir))).unwrap();
        Self { client, dir, runtime, root }
    }

    pub(crate) fn attach(&self) -> Result<Client, ClientError> {
        self.runtime.block_on(Client::attach(&self.dir, daemon(&self.dir)))
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// Writes a layer in which each of `pages` is filled with its byte.
    pub(crate) fn layer(&self, name: &str, pages: &[(usize, u8)]) -> PathBuf {
        let mut writer = LayerWriter::create(self.path(name), SIZE as u64).unwrap();
        for &(page, byte) in pages {
            writer.write((page * PAGE) as u64, &[byte; PAGE]).unwrap();
        }
        writer.finish().unwrap();
        self.path(name)
    }

    pub(crate) fn spec(&self, name: &str, role: Role, lowers: &[PathBuf]) -> DeviceSpec {
        DeviceSpec {
            name: name.into(),
            size: SIZE as u64,
            lowers: lowers.into(),
            upper: (role != Role::Memory).then(|| self.path(&format!("{name}.upper"))),
            frontend: Frontend::Fuse,
            role,
        }
    }

    pub(crate) fn try_open(&self, spec: &DeviceSpec) -> Result<PathBuf, ClientError> {
        self.runtime.block_on(self.client.open(spec))
    }

    pub(crate) fn open(&self, spec: &DeviceSpec) -> File {
        File::options().read(true).write(true).open(self.try_open(spec).unwrap()).unwrap()
    }

    pub(crate) fn seal(&self, name: &str, layer: &Path) -> Result<(), ClientError> {
        self.runtime.block_on(self.client.seal(name, layer))
    }

    pub(crate) fn rebase(&self, name: &str, lowers: &[PathBuf]) -> Result<(), ClientError> {
        self.runtime.block_on(self.client.rebase(name, lowers))
    }

    pub(crate) fn close(&self, name: &str) {
        self.runtime.block_on(self.client.close(name)).unwrap();
    }

    pub(crate) fn list(&self) -> Vec<String> {
        self.runtime.block_on(self.client.list()).unwrap()
    }

    pub(crate) fn faults(&self, name: &str) -> Vec<FaultKind> {
        let faults = self.runtime.block_on(self.client.faults(vec![name.into()])).unwrap();
        faults.into_iter().map(|fault| fault.kind).collect()
    }

    pub(crate) fn pid(&self, part: &str) -> Pid {
        let text = fs::read_to_string(self.dir.join(format!("{part}.pid"))).unwrap();
        Pid::from_raw(text.trim().parse().unwrap()).unwrap()
    }

    /// A number in the server's `/proc/PID/status`.
    pub(crate) fn status(&self, field: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid("server"))).unwrap();
        status.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Kills the `"server"` or the `"supervisor"`, and waits until another one has started.
    pub(crate) fn kill(&self, part: &str) {
        let pid = self.pid(part);
        kill_process(pid, Signal::KILL).unwrap();
        wait_until(|| self.pid(part) != pid);
    }

    pub(crate) fn kill_both(&self) {
        let (supervisor, server) = (self.pid("supervisor"), self.pid("server"));
        // Stopped first, so that it does not replace the supervisor in between.
        kill_process(server, Signal::STOP).unwrap();
        wait_until(|| thread_states(server).iter().all(|&state| state == 'T'));
        kill_process(supervisor, Signal::KILL).unwrap();
        kill_process(server, Signal::KILL).unwrap();
    }

    pub(crate) fn is_mounted(&self) -> bool {
        let mounts = fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
        mounts.contains(self.dir.to_str().unwrap())
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.dir.join("daemon.log")).unwrap_or_default());
        }
        // A test may have started a later daemon than `self.client`'s.
        if let Ok(client) = self.runtime.block_on(Client::attach(&self.dir, Command::new("false"))) {
            self.runtime.block_on(client.shutdown()).unwrap();
        }
    }
}

fn thread_states(pid: Pid) -> Vec<char> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads
        .filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok())
        .filter_map(|stat| stat.rsplit_once(") ")?.1.chars().next())
        .collect()
}

pub(crate) fn has_ended(pid: Pid) -> bool {
    thread_states(pid).iter().all(|&state| state == 'Z')
}

#[track_caller]
pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(120), "the condition never came true");
        thread::sleep(Duration::from_millis(1));
    }
}

/// The byte that fills the page.
#[track_caller]
pub(crate) fn page(file: &File, index: usize) -> u8 {
    let mut bytes = [0; PAGE];
    file.read_exact_at(&mut bytes, (index * PAGE) as u64).unwrap();
    assert_eq!(bytes, [bytes[0]; PAGE]);
    bytes[0]
}

#[track_caller]
pub(crate) fn fill(file: &File, index: usize, byte: u8) {
    file.write_all_at(&[byte; PAGE], (index * PAGE) as u64).unwrap();
}

pub(crate) fn image(layers: &[PathBuf]) -> Vec<u8> {
    let mut bytes = vec![0; SIZE];
    Stack::open(layers).unwrap().read_at(&mut bytes, 0).unwrap();
    bytes
}

/// The first byte of each of the image's first pages.
pub(crate) fn first_pages<const N: usize>(layers: &[PathBuf]) -> [u8; N] {
    let image = image(layers);
    std::array::from_fn(|index| image[index * PAGE])
}
