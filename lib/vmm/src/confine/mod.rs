//! Starting a VMM so that a guest which breaks out of it has gained next to nothing.
//!
//! | What it gets | From |
//! |---|---|
//! | A root with the host's programs, its own directory, and the files lent to it | [`root`], [`lend`] |
//! | A user of its own, without groups or capabilities | [`spawn`] |
//! | No new processes, and no sockets but local ones | [`filter`] |
//! | A share of the processors, memory and threads | [`cgroup`] |
//!
//! All of it belongs to the process, so it outlives the node, and adoption has nothing to restore.

mod cgroup;
mod filter;
mod keeper;
mod lend;
mod root;
mod spawn;

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Read},
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    thread,
};

use aenv_network::Network;
pub use cgroup::describe as describe_cgroups;
pub(crate) use cgroup::outer as outer_cgroups;
pub(crate) use filter::Filter;
pub use keeper::{find_keeper, spawn_keeper};
pub use lend::{Lent, set_mode, writable};
use rustix::{
    process::{Pid, WaitOptions},
    thread::{CapabilitySet, ThreadNameSpaceType, UnshareFlags},
};
use serde::{Deserialize, Serialize};

use self::{
    cgroup::{Cgroup, Parent},
    root::Root,
};
use crate::{
    Gauge, Host, Machine, Process,
    settings::{CgroupChoice, ConfinementSettings},
};

/// A VMM may use the files in its directory, and can neither list nor add to them.
pub const DIRECTORY_MODE: u32 = 0o711;
/// When the host is out of memory, a VM goes before the node, and before the host's other programs.
const OOM_SCORE: &str = "500";

#[derive(Debug, thiserror::Error)]
pub enum ConfineError {
    #[error("cannot confine VMMs: {0}. Set [confinement] enabled = false to run them as root")]
    Isolation(io::Error),
    #[error("cannot give VMMs cgroups: {0}. Set [confinement] cgroups = \"auto\" to go on without")]
    Cgroups(io::Error),
}

/// A VMM's process, before it is spawned.
#[derive(Default)]
pub struct Program {
    /// Absolute, or in the VM's directory.
    pub(crate) path: PathBuf,
    /// From its name on.
    pub(crate) arguments: Vec<OsString>,
    /// From standard input on. It inherits no other.
    pub(crate) descriptors: Vec<Descriptor>,
    pub(crate) lent: Vec<Lent>,
    pub(crate) filter: Filter,
    /// Whether it opens its tap by name, which it must not do before it is asked.
    pub(crate) opens_tap: bool,
}

#[derive(derive_more::From)]
pub(crate) enum Descriptor {
    #[from(forward)]
    Open(OwnedFd),
    /// A lent file, opened for reading as the VMM sees it.
    Lent(&'static str),
}

/// How one VMM is confined.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cell {
    /// Present if it is isolated.
    user: Option<u32>,
    cgroup: Cgroup,
}

impl Cell {
    /// Gives a VMM that was spawned without a guest its share of the host.
    pub(crate) fn fit(&self, machine: Machine) -> io::Result<()> {
        self.cgroup.bound(machine)
    }

    /// Shows a running VMM more files, until their links are removed from its directory.
    pub fn lend(&self, process: &Process, dir: &Path, files: &[Lent]) -> io::Result<()> {
        if self.user.is_none() {
            return Ok(());
        }
        let mounts = lend::detach(dir, files)?;
        on_own_thread(|| {
            rustix::thread::move_into_thread_name_spaces(process.as_fd(), ThreadNameSpaceType::MOUNT)?;
            rustix::process::chdir(root::VM)?;
            mounts.attach()
        })
    }
}

/// What all VMMs of a node are confined by.
pub struct Confinement {
    /// With the first user's ID.
    isolation: Option<(Root, u32)>,
    cgroups: Option<Parent>,
    pub gauge: Gauge,
}

impl Confinement {
    /// Runs the preferred VMM once, so that a host which cannot confine it is known at the start.
    /// No VMM sees `home`, of which `run` is a directory to work in. All of them together get the gauge's budget.
    pub fn open(
        wanted: &ConfinementSettings,
        home: &Path,
        run: &Path,
        host: &Host,
        gauge: Gauge,
    ) -> Result<Self, ConfineError> {
        let mut confinement = Self { isolation: None, cgroups: None, gauge };
        #[cfg(feature = "simulated")]
        if host.is_simulated() {
            return Ok(confinement);
        }
        if wanted.cgroups != CgroupChoice::Off {
            match Parent::open(home, confinement.gauge.read().map(|it| it.budget)) {
                Ok(parent) => {
                    confinement.gauge.vmms = parent.memory().map(PathBuf::from);
                    confinement.cgroups = Some(parent);
                }
                Err(error) if wanted.cgroups == CgroupChoice::Required => {
                    return Err(ConfineError::Cgroups(error));
                }
                Err(error) => {
                    tracing::warn!(%error, "VMMs get no cgroups, so only their guests' sizes bound them")
                }
            }
        }
        if wanted.enabled {
            let root = check_capabilities().and_then(|()| Root::create(home, run, host));
            confinement.isolation = Some((root.map_err(ConfineError::Isolation)?, wanted.first_uid));
            confinement.rehearse(run, host).map_err(ConfineError::Isolation)?;
        } else {
            tracing::warn!("VMMs run as root, and see all of this host: [confinement] enabled is false");
        }
        Ok(confinement)
    }

    fn rehearse(&self, run: &Path, host: &Host) -> io::Result<()> {
        // A node has to start on a full disk too.
        let dir = tempfile::tempdir_in(run).or_else(|_| tempfile::tempdir())?;
        set_mode(dir.path(), DIRECTORY_MODE)?;
        let (mut output, written) = io::pipe()?;
        let mut program = host.preferred.kind.vmm().program(&host.preferred, dir.path())?;
        program.arguments.push("--version".into());
        program.descriptors =
            vec![File::open("/dev/null")?.into(), written.try_clone()?.into(), written.into()];
        let cgroup = self.cgroups.as_ref().map(Parent::trial).transpose()?.unwrap_or_default();
        let ended = self.start(program, dir.path(), &cgroup, None).and_then(|pid| {
            let mut said = String::new();
            output.read_to_string(&mut said)?;
            let status = rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
            let succeeded = status.is_some_and(|(_, status)| status.exit_status() == Some(0));
            let failed = || io::Error::other(format!("the VMM does not run confined: {:?}", said.trim()));
            succeeded.then_some(()).ok_or_else(failed)
        });
        ended.and(cgroup.remove())
    }

    /// Spawns a VMM in its directory and network, in a cgroup of this `name`.
    /// Without a `machine`, [`Cell::fit`] has to follow.
    pub fn spawn(
        &self,
        program: Program,
        name: &str,
        dir: &Path,
        network: &Network,
        machine: Option<Machine>,
    ) -> io::Result<(Process, Cell)> {
        let cgroup = self.cgroups.as_ref().map(|parent| parent.create(name)).transpose()?.unwrap_or_default();
        let opens_tap = program.opens_tap;
        machine.map_or(Ok(()), |machine| cgroup.bound(machine))?;
        let pid = self.start(program, dir, &cgroup, Some(network))?;
        let process = Process::of_child(pid)?;
        // This fails only if it has exited, which its watcher finds out.
        let _ = fs::write(format!("/proc/{}/oom_score_adj", pid.as_raw_pid()), OOM_SCORE);
        let user = self.isolation.as_ref().map(|(_, first_uid)| spawn::user_of(pid, *first_uid));
        if opens_tap {
            network.give_tap(user.unwrap_or_else(|| rustix::process::geteuid().as_raw()))?;
        }
        Ok((process, Cell { user, cgroup }))
    }

    fn start(
        &self,
        program: Program,
        dir: &Path,
        cgroup: &Cgroup,
        network: Option<&Network>,
    ) -> io::Result<Pid> {
        let entrance = cgroup.entrance()?;
        let isolation = self.isolation.as_ref().map(|(root, first_uid)| {
            io::Result::Ok((root, *first_uid, lend::directory(dir)?, lend::detach(dir, &program.lent)?))
        });
        let isolation = isolation.transpose()?;
        on_own_thread(|| {
            network.map_or(Ok(()), Network::enter)?;
            let Some((root, first_uid, directory, mounts)) = isolation else {
                rustix::process::chdir(dir)?;
                return spawn::spawn(program, &entrance, None);
            };
            root.enter_copy()?;
            directory.attach()?;
            rustix::process::chdir(root::VM)?;
            mounts.attach()?;
            spawn::spawn(program, &entrance, Some(first_uid))
        })
    }

    /// Removes the cgroup of a VMM that has exited. `cell` is absent if its manifest was never written.
    pub fn clear(&self, name: &str, cell: Option<&Cell>) -> io::Result<()> {
        match (cell, &self.cgroups) {
            (Some(cell), _) => cell.cgroup.remove(),
            (None, Some(parent)) => parent.child(name).remove(),
            (None, None) => Ok(()),
        }
    }

    /// Removes the cgroups that hold no process. Only the journal's holder may, while it spawns nothing.
    pub fn sweep(&self) {
        self.cgroups.iter().for_each(Parent::sweep);
    }
}

/// A rehearsal would not show that a VMM of another user can be neither saved nor ended.
pub fn check_capabilities() -> io::Result<()> {
    let to_confine = CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_CHROOT | CapabilitySet::MKNOD;
    let to_demote = CapabilitySet::SETUID | CapabilitySet::SETGID | CapabilitySet::SETPCAP;
    let to_reach = CapabilitySet::SYS_PTRACE | CapabilitySet::KILL | CapabilitySet::DAC_OVERRIDE;
    let needed = to_confine | to_demote | to_reach;
    let lacking = needed - rustix::thread::capabilities(None)?.effective;
    match lacking.iter_names().next() {
        Some((name, _)) => Err(io::Error::other(format!("the node lacks CAP_{name}"))),
        None => Ok(()),
    }
}

/// Runs `work` on a thread that may change its namespaces and working directory, and then ends.
fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("confine".into());
        let running = thread.spawn_scoped(scope, || root::unshare(UnshareFlags::FS).and_then(|()| work()))?;
        running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Says which step failed, and on what.
fn failed<E: Into<io::Error>>(step: &'static str, path: &Path) -> impl FnOnce(E) -> io::Error {
    move |cause| {
        let cause: io::Error = cause.into();
        io::Error::new(cause.kind(), format!("cannot {step} {}: {cause}", path.display()))
    }
}

#[cfg(test)]
mod tests;
