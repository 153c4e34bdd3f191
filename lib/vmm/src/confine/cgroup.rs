//! A cgroup for each VMM, below one for all of a home's.
//!
//! | Version | The home's cgroup is | Because |
//! |---|---|---|
//! | 1 | below the node's, in `cpu`, `memory` and `pids` | the node's own limits should cover its VMs |
//! | 2 | beside the node's | one that has children takes no process, so systemd could not start the next node in it |

use std::{
    fs::{self, File},
    io, mem,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{Machine, gauge, settings::CgroupChoice};
use aenv_fs::unless_missing;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::failed;

const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
/// The kernel's default, in microseconds.
const PERIOD: u64 = 100_000;
/// For the VMM's own code and heap, and its translated code.
const OVERHEAD_MIB: u64 = 256;
/// QEMU has up to 64 for its disks.
const SPARE_THREADS: u32 = 128;
/// A process leaves its cgroup a moment after its exit is announced.
const REMOVAL_ATTEMPTS: u32 = 100;

/// Its directory in version 2, or one for each of [`CONTROLLERS`] in version 1. Without any it does nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Cgroup(Vec<PathBuf>);

/// How a new process gets in. Moving a whole process would wait for an RCU grace period, and neither does.
pub(super) enum Entrance {
    /// It is born there.
    Unified(File),
    /// Its one thread moves itself.
    Tasks(Vec<File>),
}

impl Cgroup {
    pub(super) fn bound(&self, machine: Machine) -> io::Result<()> {
        // Half a processor is for the VMM's devices.
        let quota = u64::from(machine.vcpus) * PERIOD + PERIOD / 2;
        let pids = match &self.0[..] {
            [unified] => set(unified, "cpu.max", format!("{quota} {PERIOD}")).map(|()| unified)?,
            [cpu, _, pids] => match set(cpu, "cpu.cfs_quota_us", quota) {
                // The node's own quota is lower still.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => pids,
                result => result.map(|()| pids)?,
            },
            _ => return Ok(()),
        };
        set(pids, "pids.max", machine.vcpus + SPARE_THREADS)?;
        // A page that siblings share is charged to whichever reads it first, and so is its copy once written.
        // Without room for both, one guest's growth would evict them for all. Page tables grow with the guest too.
        let guest = u64::from(machine.memory_mib);
        self.bound_memory(2 * guest + guest / 32 + OVERHEAD_MIB)
    }

    fn bound_memory(&self, mib: u64) -> io::Result<()> {
        match &self.0[..] {
            [unified] => set(unified, "memory.max", mib << 20),
            [_, memory, _] => set(memory, "memory.limit_in_bytes", mib << 20),
            _ => Ok(()),
        }
    }

    pub(super) fn entrance(&self) -> io::Result<Entrance> {
        let tasks = |dir: &PathBuf| File::options().write(true).open(dir.join("tasks"));
        match &self.0[..] {
            [unified] => File::open(unified).map(Entrance::Unified),
            dirs => dirs.iter().map(tasks).collect::<io::Result<_>>().map(Entrance::Tasks),
        }
    }

    fn make(&self) -> io::Result<()> {
        self.0.iter().try_for_each(|dir| make(dir))
    }

    pub(super) fn remove(&self) -> io::Result<()> {
        for dir in &self.0 {
            let mut attempts = 1..REMOVAL_ATTEMPTS;
            while let Err(error) = unless_missing(fs::remove_dir(dir)) {
                if error.kind() != io::ErrorKind::ResourceBusy || attempts.next().is_none() {
                    return Err(failed("remove", dir)(error));
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }
}

/// The cgroup of all of a home's VMMs.
pub(super) struct Parent {
    cgroup: Cgroup,
    /// What has to hand its controllers down, from the root on, in version 2.
    ancestry: Vec<PathBuf>,
    most_mib: Option<u64>,
    /// From this node's first VM on. Held while the parent may be half made.
    is_bounded: Mutex<bool>,
}

impl Parent {
    pub(super) fn open(home: &Path, most_mib: Option<u64>) -> io::Result<Self> {
        let name = format!("aenv-{}", hex::encode(&Sha256::digest(home.as_os_str().as_bytes())[..6]));
        let (cgroup, ancestry) = match Own::find()? {
            Own::Split(dirs) => (Cgroup(dirs.iter().map(|dir| dir.join(&name)).collect()), Vec::new()),
            Own::Unified { root, dir } => {
                let dir = above(&root, &dir).join(name);
                let ancestry = dir.ancestors().take_while(|it| it.starts_with(&root)).map(PathBuf::from);
                (Cgroup(vec![dir.clone()]), Vec::from_iter(ancestry).into_iter().rev().collect())
            }
        };
        let parent = Self { cgroup, ancestry, most_mib, is_bounded: false.into() };
        parent.prepare()?;
        let trial = parent.trial()?;
        trial.bound(Machine { vcpus: 1, memory_mib: 128 }).and(trial.remove()).map(|()| parent)
    }

    /// A cgroup for no VM. Making it changes nothing for those of a node that is still running.
    pub(super) fn trial(&self) -> io::Result<Cgroup> {
        let trial = self.child(&uuid::Uuid::new_v4().to_string());
        trial.make().map(|()| trial)
    }

    fn prepare(&self) -> io::Result<()> {
        self.cgroup.make()?;
        for (depth, dir) in self.ancestry.iter().enumerate() {
            let hand_down =
                || set(dir, "cgroup.subtree_control", CONTROLLERS.map(|it| format!("+{it}")).join(" "));
            match hand_down() {
                Err(error) if depth == 0 && error.kind() == io::ErrorKind::ResourceBusy => {
                    vacate(dir).and_then(|()| hand_down())?;
                }
                result => result?,
            }
        }
        Ok(())
    }

    /// Bounds the memory of all VMMs together, unless they use about that much already. Version 2
    /// would kill some to make them fit, and so they keep the bound that they have.
    fn bound(&self) {
        let Some(most_mib) = self.most_mib else { return };
        let bounded = match self.memory().and_then(gauge::used).unwrap_or(0) {
            used if used + used / 8 > most_mib => Err(io::Error::other(format!("they use {used} MiB"))),
            _ => self.cgroup.bound_memory(most_mib),
        };
        if let Err(error) = bounded {
            tracing::warn!(%error, "cannot hold all VMMs together to {most_mib} MiB");
        }
    }

    /// Its directory that has the `memory` controller.
    pub(super) fn memory(&self) -> Option<&Path> {
        match &self.cgroup.0[..] {
            [dir] | [_, dir, _] => Some(dir),
            _ => None,
        }
    }

    pub(super) fn child(&self, name: &str) -> Cgroup {
        Cgroup(self.cgroup.0.iter().map(|dir| dir.join(name)).collect())
    }

    pub(super) fn create(&self, name: &str) -> io::Result<Cgroup> {
        let (child, mut is_bounded) = (self.child(name), self.is_bounded.lock());
        match child.make() {
            // A sweep has found the parent empty.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                *is_bounded = false;
                self.prepare().and_then(|()| child.make())?;
            }
            made => made?,
        }
        if !mem::replace(&mut *is_bounded, true) {
            self.bound();
        }
        Ok(child)
    }

    /// The kernel refuses to remove what is in use, which is all the care that this needs.
    pub(super) fn sweep(&self) {
        for dir in &self.cgroup.0 {
            let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
            entries.chain([dir.clone()]).for_each(|path| drop(fs::remove_dir(path)));
        }
    }
}

/// A node that did not get as far as starting leaves nothing behind.
impl Drop for Parent {
    fn drop(&mut self) {
        self.cgroup.0.iter().for_each(|dir| drop(fs::remove_dir(dir)));
    }
}

/// Where the VMMs' cgroup goes in version 2, for a node in `dir`.
fn above<'a>(root: &'a Path, dir: &'a Path) -> &'a Path {
    dir.parent().filter(|_| dir != root).unwrap_or(root)
}

/// The root of a container's cgroups holds its processes, which have to leave for it to have children.
fn vacate(root: &Path) -> io::Result<()> {
    let leaf = root.join("aenv-node");
    make(&leaf)?;
    for pid in fs::read_to_string(root.join("cgroup.procs"))?.lines() {
        // It may have exited. If it is still there, the next step fails.
        let _ = set(&leaf, "cgroup.procs", pid);
    }
    Ok(())
}

fn make(dir: &Path) -> io::Result<()> {
    match fs::create_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made.map_err(failed("make", dir)),
    }
}

fn set(dir: &Path, name: &str, value: impl ToString) -> io::Result<()> {
    let path = dir.join(name);
    let file = File::options().write(true).open(&path);
    file.and_then(|mut file| io::Write::write_all(&mut file, value.to_string().as_bytes()))
        .map_err(failed("write", &path))
}

/// Which version VMMs would get, or why none. It changes nothing.
pub fn describe() -> io::Result<&'static str> {
    let (version, dirs) = match Own::find()? {
        Own::Split(dirs) => ("v1", dirs),
        Own::Unified { root, .. } => ("v2", vec![root]),
    };
    for dir in &dirs {
        if rustix::fs::statvfs(dir)?.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY) {
            return Err(io::Error::other(format!("{} is read-only", dir.display())));
        }
    }
    Ok(version)
}

/// The cgroups of the `memory` controller that hold both this process and its VMMs, as far up as they can be seen.
pub(crate) fn outer(choice: CgroupChoice) -> Vec<PathBuf> {
    let own = match Own::find() {
        Ok(Own::Split(mut dirs)) => dirs.swap_remove(1),
        Ok(Own::Unified { root, dir }) if choice != CgroupChoice::Off && describe().is_ok() => {
            above(&root, &dir).into()
        }
        Ok(Own::Unified { dir, .. }) => dir,
        Err(_) => return Vec::new(),
    };
    own.ancestors().take_while(|dir| dir.join("cgroup.procs").exists()).map(PathBuf::from).collect()
}

/// Where this process's own cgroup is.
#[derive(Debug, PartialEq)]
enum Own {
    Split(Vec<PathBuf>),
    Unified { root: PathBuf, dir: PathBuf },
}

impl Own {
    fn find() -> io::Result<Self> {
        let read = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self::of(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?)
            .ok_or_else(|| io::Error::other("the cpu, memory and pids controllers are not all mounted"))
    }

    fn of(memberships: &str, mounts: &str) -> Option<Self> {
        let has = |list: &str, name: &str| list.split(',').any(|it| it == name);
        // Version 2 is the hierarchy with no controller's name.
        let locate = |controller: &str| {
            let member = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            let (_, path) = member.into_iter().find(|(names, _)| has(names, controller))?;
            mounts.lines().rev().find_map(|line| {
                let (mount, source) = line.split_once(" - ")?;
                let (mut mount, mut source) = (mount.split(' '), source.split(' '));
                let (root, point) = (mount.nth(3)?, PathBuf::from(mount.next()?));
                let is_it = match source.next()? {
                    "cgroup" => has(source.nth(1)?, controller),
                    kind => kind == "cgroup2" && controller.is_empty(),
                };
                let below = Path::new(path).strip_prefix(root).ok().filter(|_| is_it)?;
                Some((point.clone(), point.join(below)))
            })
        };
        match CONTROLLERS.map(locate) {
            [None, None, None] => locate("").map(|(root, dir)| Self::Unified { root, dir }),
            split => split.into_iter().map(|it| Some(it?.1)).collect::<Option<_>>().map(Self::Split),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn own_cgroup_is_found_in_either_version_and_in_a_container() {
        let unified = "30 24 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw,nsdelegate\n";
        let (root, dir) = ("/sys/fs/cgroup".into(), "/sys/fs/cgroup/system.slice/aenv.service".into());
        assert_eq!(Own::of("0::/system.slice/aenv.service\n", unified), Some(Own::Unified { root, dir }));

        let split = ["cpu,cpuacct", "memory", "pids"]
            .map(|names| format!("1 2 0:3 /docker/1 /c/{names} rw - cgroup cgroup rw,{names}\n"));
        let member = "4:cpuset:/\n3:cpu,cpuacct:/docker/1\n2:memory:/docker/1/a\n1:pids:/docker/1\n0::/\n";
        let dirs = ["/c/cpu,cpuacct", "/c/memory/a", "/c/pids"].map(PathBuf::from).to_vec();
        assert_eq!(Own::of(member, &(split.concat() + unified)), Some(Own::Split(dirs)));
        assert_eq!(Own::of(member, &(split[..2].concat() + unified)), None);
    }
}
