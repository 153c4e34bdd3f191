//! The kernel's settings of a sandbox's namespace.

use std::{fs::File, io, os::fd::OwnedFd};

use rustix::{
    fs::{Mode, OFlags, StatVfsMountFlags, statvfs},
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen},
};

/// A `/proc` of its own, which is mounted nowhere. In the usual one, the kernel would cache a path
/// once for each namespace, all in one list, and search that list at every lookup.
pub(crate) struct Sysctl(OwnedFd);

impl Sysctl {
    pub(crate) fn open() -> io::Result<Self> {
        let own = || {
            let proc = fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
            fsconfig_create(&proc)?;
            fsmount(&proc, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
        };
        // A container may forbid the mount. If it has made the settings read-only, they are to stay so.
        let is_writable =
            statvfs("/proc/sys/net").is_ok_and(|it| !it.f_flag.contains(StatVfsMountFlags::RDONLY));
        match is_writable.then(own) {
            Some(Ok(proc)) => Ok(Self(proc)),
            _ => Ok(Self(File::open("/proc")?.into())),
        }
    }

    /// Sets one of `/proc/sys/net`, in the calling thread's namespace.
    pub(crate) fn set(&self, name: &str, value: &str) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.0, format!("sys/net/{name}"), flags, Mode::empty())?;
        Ok(rustix::io::write(file, value.as_bytes()).map(drop)?)
    }
}
