//! The kernel's record of which pages a guest has written since its last capture.
//!
//! It is userfaultfd's asynchronous write protection, of Linux 6.7: the first write to a protected
//! page lifts the protection, and nobody is woken. `PAGEMAP_SCAN` lists the unprotected pages and
//! protects them again. The descriptor lives in the VMM, and the record in its page tables, so both
//! outlive the node, and the kernel can be asked whether there is a record.
//!
//! Tracking starts at the first capture after which the guest runs on, and not at its launch,
//! because the kernel maps no neighbours of a faulting page in a tracked mapping.

#![allow(unsafe_code)]

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::{
    inject::{self, Tracee},
    mapping::{Mapping, Region, Run},
};

// From `linux/userfaultfd.h`, which the `libc` crate lacks.
const UFFD_USER_MODE_ONLY: i32 = 1;
const UFFD_API: u64 = 0xaa;
const UFFD_FEATURE_WP_UNPOPULATED: u64 = 1 << 13;
const UFFD_FEATURE_WP_ASYNC: u64 = 1 << 15;
const UFFDIO_REGISTER_MODE_WP: u64 = 1 << 1;
const UFFDIO_API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x3f);
const UFFDIO_REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0);

const RUNS_PER_SCAN: usize = 4096;
const FLAGS: i32 = libc::O_CLOEXEC | libc::O_NONBLOCK | UFFD_USER_MODE_ONLY;

/// Leaves a userfaultfd in a VMM that has just been spawned. One serves only the process that made it.
///
/// Its launch must not be journalled yet.
pub fn prepare(pid: i32) {
    if let Err(error) =
        Tracee::stop(pid).and_then(|it| it.call(libc::SYS_userfaultfd, [FLAGS.cast_unsigned().into()]))
    {
        tracing::debug!(%error, "cannot give a VMM a userfaultfd, so its captures will compare");
    }
}

/// Lets [`take_written`] keep a record. At first every private page counts as written.
pub(crate) fn start(mapping: &Mapping) -> io::Result<()> {
    let mut api = [UFFD_API, UFFD_FEATURE_WP_ASYNC | UFFD_FEATURE_WP_UNPOPULATED, 0];
    // SAFETY: the array has the layout of `struct uffdio_api`.
    inject::checked(
        unsafe { libc::ioctl(descriptor(mapping.pid)?.as_raw_fd(), UFFDIO_API, &raw mut api) }.into(),
    )
}

/// The pages written since the last call. It fails before a [`start`].
///
/// **This resets the record**, even if it fails. The guest must be stopped.
pub(crate) fn take_written(mapping: &Mapping) -> io::Result<Vec<Run>> {
    let (descriptor, pagemap, mut runs) = (descriptor(mapping.pid)?, mapping.pagemap()?, Vec::new());
    for region in &mapping.regions {
        // Each time, since memory that Firecracker has mapped anew is not registered. All of its pages count as written.
        let mut register = [region.address, region.run.end - region.run.start, UFFDIO_REGISTER_MODE_WP, 0];
        // SAFETY: the array has the layout of `struct uffdio_register`.
        let registered = unsafe { libc::ioctl(descriptor.as_raw_fd(), UFFDIO_REGISTER, &raw mut register) };
        inject::checked(registered.into())?;
        runs.extend(scan(&pagemap, region, libc::PM_SCAN_WP_MATCHING | libc::PM_SCAN_CHECK_WPASYNC)?);
    }
    Ok(runs)
}

/// Whether a region that is not tracked is known to have no private page. It looks at no absent one.
pub(crate) fn is_unwritten(pagemap: &File, region: &Region) -> bool {
    scan(pagemap, region, 0).is_ok_and(|runs| runs.is_empty())
}

fn scan(pagemap: &File, region: &Region, flags: u32) -> io::Result<Vec<Run>> {
    let (Range { start, end }, offset) = (region.addresses(), |it| it - region.address + region.run.start);
    let mut regions = vec![libc::page_region { start: 0, end: 0, categories: 0 }; RUNS_PER_SCAN];
    let mut scan = libc::pm_scan_arg {
        size: size_of::<libc::pm_scan_arg>() as u64,
        flags: flags.into(),
        start,
        end,
        walk_end: 0,
        vec: regions.as_mut_ptr().expose_provenance() as u64,
        vec_len: RUNS_PER_SCAN as u64,
        max_pages: 0,
        // A page that is absent, or is the file's, also counts as written until it is protected.
        category_inverted: libc::PAGE_IS_FILE.into(),
        category_mask: (libc::PAGE_IS_WRITTEN | libc::PAGE_IS_FILE).into(),
        category_anyof_mask: (libc::PAGE_IS_PRESENT | libc::PAGE_IS_SWAPPED).into(),
        return_mask: libc::PAGE_IS_WRITTEN.into(),
    };
    let mut runs = Vec::new();
    while scan.start < scan.end {
        // SAFETY: the kernel writes to `scan`, and to at most `vec_len` elements of `regions`.
        let found = unsafe { libc::ioctl(pagemap.as_raw_fd(), libc::PAGEMAP_SCAN, &raw mut scan) };
        let found = usize::try_from(found).map_err(|_| io::Error::last_os_error())?;
        runs.extend(regions[..found].iter().map(|it| offset(it.start)..offset(it.end)));
        scan.start = scan.walk_end;
    }
    Ok(runs)
}

/// A copy of what [`prepare`] left.
fn descriptor(pid: i32) -> io::Result<OwnedFd> {
    let number = fs::read_dir(format!("/proc/{pid}/fd"))?.find_map(|entry| {
        let entry = entry.ok()?;
        let is_it = fs::read_link(entry.path()).ok()? == Path::new("anon_inode:[userfaultfd]");
        entry.file_name().to_str().filter(|_| is_it)?.parse().ok()
    });
    let number = number.ok_or_else(|| io::Error::other("the VMM has no userfaultfd"))?;
    let process = pidfd_open(Pid::from_raw(pid).ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty())?;
    Ok(pidfd_getfd(process, number, PidfdGetfdFlags::empty())?)
}
