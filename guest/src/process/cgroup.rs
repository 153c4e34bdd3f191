//! A cgroup for each command, `/sys/fs/cgroup/aenv/N`, by which its whole tree is limited and killed.
//!
//! A command starts inside a cgroup that was made ahead, and cgroups are made and removed a moment
//! after commands end, so a command waits for neither. None is used twice, since a command may have
//! changed its cgroup's settings.

use std::collections::HashSet;
use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{Access, AtFlags, CWD, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::OpenTreeFlags;
use rustix::process::{Pid, Resource, Rlimit, Signal};
use tokio::sync::Notify;

use crate::agent::blocking;

const MOUNT: &str = "/sys/fs/cgroup";
const PARENT: &str = "aenv";
/// With `cpu`, a command of a thousand processes gets no more time than a command of one.
const CONTROLLERS: [&str; 2] = ["+pids", "+cpu"];
const MADE_AHEAD: usize = 8;
/// Long enough for a command's end to have reached its client.
const TIDY_DELAY: Duration = Duration::from_millis(20);
/// A pause often follows a command. Work that it catches under way is done as the guest resumes, where a
/// client waits for it. So while half of the cgroups are left, tidying waits for this long without commands.
const QUIET: Duration = Duration::from_secs(1);

pub(super) struct Cgroups {
    /// A mount of our own, attached nowhere, so the guest may unmount or cover its one.
    root: OwnedFd,
    /// How many processes and threads the kernel allows.
    max_tasks: u64,
    state: Mutex<State>,
    untidy: Notify,
}

#[derive(Default)]
struct State {
    last_number: u64,
    /// The names of those that are made ahead or belong to a running command.
    held: HashSet<String>,
    ready: Vec<(String, OwnedFd)>,
}

impl Cgroups {
    pub(super) fn open() -> io::Result<Arc<Self>> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let limit = |name| -> io::Result<u64> {
            fs::read_to_string(format!("/proc/sys/kernel/{name}"))?.trim().parse().map_err(io::Error::other)
        };
        let cgroups = Arc::new(Self {
            root: rustix::mount::open_tree(CWD, MOUNT, flags)?,
            max_tasks: limit("threads-max")?.min(limit("pid_max")?),
            state: Mutex::default(),
            untidy: Notify::new(),
        });
        cgroups.make_parent()?;
        // Under a limit for each user, one command could keep that user's next from starting.
        rustix::process::setrlimit(Resource::Nproc, Rlimit { current: None, maximum: None })?;
        cgroups.tidy();
        tokio::spawn(cgroups.clone().keep_tidy());
        Ok(cgroups)
    }

    /// An empty cgroup, unless the guest has made that impossible. This may block.
    pub(super) fn take(self: &Arc<Self>) -> Option<Cgroup> {
        loop {
            let ready = self.state.lock().ready.pop();
            let is_new = ready.is_none();
            let (name, directory) = ready.or_else(|| self.make().ok())?;
            let cgroup = Cgroup { owner: self.clone(), name, directory };
            // The guest may have removed one that was waiting.
            if is_new
                || rustix::fs::accessat(&cgroup, "cgroup.procs", Access::EXISTS, AtFlags::empty()).is_ok()
            {
                return Some(cgroup);
            }
        }
    }

    async fn keep_tidy(self: Arc<Self>) {
        loop {
            self.untidy.notified().await;
            while (MADE_AHEAD / 2..MADE_AHEAD).contains(&self.state.lock().ready.len())
                && tokio::time::timeout(QUIET, self.untidy.notified()).await.is_ok()
            {}
            tokio::time::sleep(TIDY_DELAY).await;
            let cgroups = self.clone();
            blocking(move || cgroups.tidy()).await;
        }
    }

    /// Tidies now, and ends the wait for quiet. This blocks.
    pub(super) fn settle(&self) {
        self.tidy();
        self.untidy.notify_one();
    }

    /// Makes cgroups ahead, and removes those of finished commands that have emptied. This blocks.
    fn tidy(&self) {
        while self.state.lock().ready.len() < MADE_AHEAD {
            let Ok(made) = self.make() else { break };
            self.state.lock().ready.push(made);
        }
        let Ok(parent) = open_directory(&self.root, PARENT) else { return };
        for name in children(&parent) {
            let Ok(name) = name.into_string() else { continue };
            let is_finished = name.parse::<u64>().is_ok() && !self.state.lock().held.contains(&name);
            let events = || read(&parent, &format!("{name}/cgroup.events"));
            if is_finished && events().is_ok_and(|events| events.contains("populated 0")) {
                let _ = remove(&parent, &*name);
            }
        }
    }

    fn make_parent(&self) -> io::Result<()> {
        match rustix::fs::mkdirat(&self.root, PARENT, Mode::from(0o755)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        // A controller may be in use by a cgroup v1 mount. Killing needs none.
        for controller in CONTROLLERS {
            let _ = write(&self.root, "cgroup.subtree_control", controller);
            let _ = write(&self.root, &format!("{PARENT}/cgroup.subtree_control"), controller);
        }
        // The rest is for the agent's threads and the kernel's.
        let _ = write(&self.root, &format!("{PARENT}/pids.max"), &(self.max_tasks / 8 * 7).to_string());
        Ok(())
    }

    fn make(&self) -> io::Result<(String, OwnedFd)> {
        loop {
            let name = {
                let mut state = self.state.lock();
                state.last_number += 1;
                let name = state.last_number.to_string();
                state.held.insert(name.clone());
                name
            };
            let path = format!("{PARENT}/{name}");
            let made = rustix::fs::mkdirat(&self.root, &path, Mode::from(0o755));
            let error = match made.and_then(|()| open_directory(&self.root, &path)) {
                Ok(directory) => {
                    // The kernel allows a task for each 128 KiB, and a forked shell takes twice that.
                    // A bomb must stop short of memory, or the next command would wait for pages.
                    let _ = write(&directory, "pids.max", &(self.max_tasks / 4).to_string());
                    return Ok((name, directory));
                }
                Err(error) => error,
            };
            self.state.lock().held.remove(&name);
            match error {
                // It is from before the server restarted.
                Errno::EXIST => {}
                Errno::NOENT => self.make_parent()?,
                error => return Err(error.into()),
            }
        }
    }
}

/// One command's cgroup. Once this is dropped, the cgroup lasts for as long as it has processes.
pub(super) struct Cgroup {
    owner: Arc<Cgroups>,
    name: String,
    directory: OwnedFd,
}

impl Cgroup {
    /// Signals every process. None escapes `KILL` by forking.
    pub(super) fn signal(&self, signal: Signal) -> io::Result<()> {
        if signal == Signal::KILL && write(self, "cgroup.kill", "1").is_ok() {
            return Ok(());
        }
        signal_each(&self.directory, signal)
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.owner.state.lock().held.remove(&self.name);
        self.owner.untidy.notify_one();
    }
}

fn signal_each(cgroup: &OwnedFd, signal: Signal) -> io::Result<()> {
    for pid in read(cgroup, "cgroup.procs")?.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
        // It may have ended meanwhile.
        let _ = rustix::process::kill_process(pid, signal);
    }
    let mut inner = children(cgroup).into_iter().filter_map(|name| open_directory(cgroup, name).ok());
    inner.try_for_each(|inner| signal_each(&inner, signal))
}

/// Removes an empty cgroup, with any that its command made inside it.
fn remove(parent: &OwnedFd, name: impl rustix::path::Arg + Copy) -> Result<(), Errno> {
    let unlink = || rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR);
    unlink().or_else(|_| {
        let directory = open_directory(parent, name)?;
        children(&directory).iter().try_for_each(|child| remove(&directory, child.as_c_str()))?;
        unlink()
    })
}

fn children(directory: &OwnedFd) -> Vec<CString> {
    let entries = Dir::read_from(directory).into_iter().flatten().map_while(Result::ok);
    let directories = entries.filter(|entry| entry.file_type() == FileType::Directory);
    directories
        .map(|entry| entry.file_name().to_owned())
        .filter(|name| ![c".", c".."].contains(&&**name))
        .collect()
}

fn open_directory(parent: &OwnedFd, path: impl rustix::path::Arg) -> Result<OwnedFd, Errno> {
    rustix::fs::openat(parent, path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

fn read(directory: impl AsFd, path: &str) -> io::Result<String> {
    io::read_to_string(File::from(rustix::fs::openat(directory, path, OFlags::CLOEXEC, Mode::empty())?))
}

fn write(directory: impl AsFd, path: &str, value: &str) -> io::Result<()> {
    let file = rustix::fs::openat(directory, path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, value.as_bytes())?;
    Ok(())
}
