//! systemd as the manager of an image's services.
//!
//! It has to be PID 1, or the numbers in its output and in pid files would not be those that commands
//! see. So at the first `/init`, when the clock is right and the drives are mounted, the agent's PID 1
//! [hands over](crate::init::handover). The server and the commands belong to no unit, and what
//! would end them or take their files is masked. Everything here blocks.

use std::fs::{self, File, FileTimes};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use aenv_protocol::templates::INIT_LABEL;
use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::MountFlags;

use crate::init::handover;
use crate::web::{HttpError, bad_request, failed};

const PLACES: [&str; 2] = ["/usr/lib/systemd/systemd", "/lib/systemd/systemd"];
const SOCKET: &str = "/run/systemd/private";
const POLL: Duration = Duration::from_millis(10);
/// A service that takes longer than this goes on starting in the sandbox.
const SERVICES_PATIENCE: Duration = Duration::from_secs(20);

const MASKED: [&str; 23] = [
    // These would end the sandbox, or its commands.
    "halt.target",
    "kexec.target",
    "poweroff.target",
    "reboot.target",
    "soft-reboot.target",
    "sleep.target",
    "systemd-oomd.service",
    // It would hide the image's files.
    "tmp.mount",
    // The agent sets up devices, the clock and the network, and nobody is at the console.
    "kmod-static-nodes.service",
    "systemd-timesyncd.service",
    "systemd-networkd-wait-online.service",
    "NetworkManager-wait-online.service",
    "systemd-firstboot.service",
    "getty.target",
    // A resume moves the clock, so these would fire in the middle of a task, and take its locks or files.
    "apt-daily.timer",
    "apt-daily-upgrade.timer",
    "dnf-makecache.timer",
    "dpkg-db-backup.timer",
    "e2scrub_all.timer",
    "fstrim.timer",
    "man-db.timer",
    "motd-news.timer",
    "systemd-tmpfiles-clean.timer",
];

/// Below `/run`, where they override the distribution's and leave the image as it is.
const SETTINGS: [(&str, &str); 3] = [
    ("tmpfiles.d/tmp.conf", "d /tmp 1777 root root -\nd /var/tmp 1777 root root -\n"),
    ("systemd/network/00-aenv.network", "[Match]\nName=eth0\n[Link]\nUnmanaged=yes\n"),
    ("NetworkManager/conf.d/00-aenv.conf", "[keyfile]\nunmanaged-devices=interface-name:eth0\n"),
];

/// An image's systemd, with `/run` ready for it.
pub(crate) struct Systemd(&'static str);

impl Systemd {
    /// `init` is the value of the label. An empty one undoes that of a parent image.
    pub(crate) fn prepare(init: Option<&str>) -> Result<Option<Self>, HttpError> {
        let refused = |problem: &str| {
            bad_request(format!("the label {INIT_LABEL} is {:?}, {problem}", init.unwrap_or_default()))
        };
        match init {
            None | Some("") => return Ok(None),
            Some("systemd") => {}
            Some(_) => return Err(refused("but only \"systemd\" is known")),
        }
        let program = PLACES.into_iter().find(|path| Path::new(path).is_file()).ok_or_else(|| {
            refused("but the image has no /usr/lib/systemd/systemd: install systemd, or remove the label")
        })?;
        move_run_to_memory().map_err(failed("copy /run into memory, as systemd needs"))?;
        configure().map_err(failed("configure systemd"))?;
        Ok(Some(Self(program)))
    }

    /// Returns once the machine is set up, and its services have started or had their time.
    pub(crate) fn start(&self) -> Result<(), HttpError> {
        handover::request(self.0).map_err(failed("start systemd"))?;
        while !Path::new(SOCKET).exists() {
            sleep(POLL);
        }
        await_boot().map_err(failed("boot with systemd"))
    }
}

/// systemd takes whatever is in `/run` for this boot's.
fn move_run_to_memory() -> io::Result<()> {
    let on_disk = File::open("/run")?;
    rustix::mount::mount("tmpfs", "/run", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?;
    copy_contents(Path::new(&format!("/proc/self/fd/{}", on_disk.as_raw_fd())), Path::new("/run"))
}

fn copy_contents(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to, original) = (entry.path(), to.join(entry.file_name()), entry.metadata()?);
        let kind = FileType::from_raw_mode(original.mode());
        match kind {
            FileType::Directory => fs::create_dir(&to).and_then(|()| copy_contents(&from, &to))?,
            FileType::RegularFile => drop(fs::copy(&from, &to)?),
            FileType::Symlink => symlink(from.read_link()?, &to)?,
            _ => rustix::fs::mknodat(CWD, &to, kind, Mode::empty(), original.rdev())?,
        }
        lchown(&to, Some(original.uid()), Some(original.gid()))?;
        if kind != FileType::Symlink {
            fs::set_permissions(&to, original.permissions())?;
        }
        if matches!(kind, FileType::Directory | FileType::RegularFile) {
            File::open(&to)?.set_times(FileTimes::new().set_modified(original.modified()?))?;
        }
    }
    Ok(())
}

fn configure() -> io::Result<()> {
    let run = Path::new("/run");
    let vacate = |name: &str| {
        let path = run.join(name);
        let _ = fs::remove_file(&path);
        path.parent().map_or(Ok(()), fs::create_dir_all).map(|()| path)
    };
    // Ubuntu's images say here that they run in Docker.
    vacate("systemd/container")?;
    for unit in MASKED {
        symlink("/dev/null", vacate(&format!("systemd/system/{unit}"))?)?;
    }
    SETTINGS.into_iter().try_for_each(|(name, text)| fs::write(vacate(name)?, text))
}

fn await_boot() -> io::Result<()> {
    let systemctl = |args: [&str; 2]| {
        let mut command = Command::new("systemctl");
        command.args(args).env("PATH", "/usr/bin:/bin").stdin(Stdio::null()).stdout(Stdio::null());
        command
    };
    let basic = systemctl(["start", "basic.target"]).output()?;
    if !basic.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&basic.stderr).trim().to_owned()));
    }
    // A service that fails is for the task to find, so the answer does not matter.
    let mut waiting = systemctl(["is-system-running", "--wait"]).spawn()?;
    let deadline = Instant::now() + SERVICES_PATIENCE;
    while waiting.try_wait()?.is_none() && Instant::now() < deadline {
        sleep(POLL);
    }
    waiting.kill().and_then(|()| waiting.wait()).map(drop)
}
