//! The ublk frontend: one queue for each device, on threads that all share.
//!
//! Control commands run on the caller's thread. The devices outlive the process: the kernel holds
//! their requests until a new server takes over or someone removes them.

mod queue;
mod ring;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io, thread};

use aenv_daemon::log;
use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::io::UblkDev;
use libublk::{UblkError, UblkFlags, sys};
use parking_lot::RwLock;

use self::queue::Queue;
use crate::device::{Content, Device};
use crate::{DeviceSpec, Error, Frontend, Role};

const CONTROL: &str = "/dev/ublk-control";
const LIMIT: &str = "/sys/module/ublk_drv/parameters/ublks_max";
/// As many as there are minor numbers.
const HIGHEST_LIMIT: u32 = 1 << 20;
const WAITING_THREADS: usize = 256;
const QUEUE_DEPTH: u16 = 16;
const LONGEST_TRANSFER: u32 = 256 << 10;
const LONGEST_DISCARD_SECTORS: u32 = 1 << 21;
/// Without `REISSUE`, the requests in flight when a server dies would fail. Without `USER_COPY`, which came with
/// Linux 6.5, each device would need buffers of its own.
const FEATURES: u32 = sys::UBLK_F_USER_RECOVERY | sys::UBLK_F_USER_RECOVERY_REISSUE | sys::UBLK_F_USER_COPY;

/// Whether this process can make ublk devices: the driver is loaded and new enough, and io_uring is allowed.
pub fn ublk_available() -> bool {
    // On a thread of its own, since libublk leaves a ring behind on the thread that calls it.
    let probe = || thread::Builder::new().spawn(UblkCtrl::get_features).ok()?.join().ok()?;
    Path::new(CONTROL).exists() && probe().is_some_and(|has| u64::from(FEATURES) & !has == 0)
}

pub(crate) fn path(id: u32) -> PathBuf {
    format!("/dev/ublkb{id}").into()
}

fn failed(step: &'static str) -> impl FnOnce(UblkError) -> Error {
    move |error| {
        let cause = match error {
            UblkError::UringIOError(code) | UblkError::OtherError(code) => {
                io::Error::from_raw_os_error(-code).to_string()
            }
            UblkError::IOError(cause) => cause.to_string(),
            other => other.to_string(),
        };
        Error::Ublk { step, cause }
    }
}

/// libublk reports EBUSY as a success with a negative value.
fn checked(outcome: Result<i32, UblkError>) -> Result<(), UblkError> {
    outcome.and_then(|code| if code < 0 { Err(UblkError::OtherError(code)) } else { Ok(()) })
}

fn builder() -> UblkCtrlBuilder<'static> {
    UblkCtrlBuilder::default()
        .name("aenv")
        .nr_queues(1)
        .depth(QUEUE_DEPTH)
        .io_buf_bytes(LONGEST_TRANSFER)
        .ctrl_flags(FEATURES.into())
}

/// Makes a block device, marked with `owner`, and returns its ID.
pub(crate) fn add(owner: u64, device: Arc<Device>) -> Result<u32, Error> {
    if !Path::new(CONTROL).exists() {
        return Err(Error::NoUblk);
    }
    let add = || builder().ctrl_target_flags(owner).dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV).build();
    let control = past_limit(LIMIT.as_ref(), add).map_err(failed("add"))?;
    control.disown();
    let id = control.dev_info().dev_id;
    start(&control, device).map_err(failed("start")).inspect_err(|_| remove(id).unwrap_or_else(log))?;
    Ok(id)
}

/// Up to Linux 6.14 the driver allows 64 devices. Later its limit is on those of other users, which is why it is
/// raised only once it is met. Before 6.7 it is read-only.
fn past_limit<T>(limit: &Path, add: impl Fn() -> Result<T, UblkError>) -> Result<T, UblkError> {
    add().or_else(|error| {
        let is_met = matches!(error, UblkError::UringIOError(code) if code == -libc::EACCES);
        if is_met && fs::write(limit, HIGHEST_LIMIT.to_string()).is_ok() { add() } else { Err(error) }
    })
}

/// Puts an empty device through its life, which some kernels do not survive.
pub fn add_and_remove_ublk() -> Result<(), Error> {
    let (name, lowers) = ("trial".into(), Vec::new());
    let spec =
        DeviceSpec { name, size: 1 << 20, lowers, upper: None, frontend: Frontend::Ublk, role: Role::Disk };
    add(0, Device::new(spec, 0, Content::ReadOnly(RwLock::default())).into()).and_then(remove)
}

/// Takes over the device of a dead server.
pub(crate) fn recover(id: u32, device: Arc<Device>) -> Result<(), Error> {
    let flags = UblkFlags::UBLK_DEV_F_RECOVER_DEV;
    let control = builder().id(id.cast_signed()).dev_flags(flags).build().map_err(failed("find"))?;
    checked(control.start_user_recover()).and_then(|()| start(&control, device)).map_err(failed("recover"))
}

/// Removes a device, served or not. Its users get errors.
pub(crate) fn remove(id: u32) -> Result<(), Error> {
    let control = UblkCtrl::new_simple(id.cast_signed()).map_err(failed("find"))?;
    // Once the ID is free, libublk's file for it may be the next device's.
    let _ = fs::remove_file(control.run_path());
    checked(control.kill_dev()).map_err(failed("stop"))?;
    // The plain deletion waits until the device's last user closes it. Old kernels have no other.
    checked(control.del_dev_async().or_else(|_| control.del_dev())).map_err(failed("delete"))
}

/// For work on many devices, which is mostly a wait for the kernel: some tens of milliseconds each.
pub(crate) fn at_once<T: Sync>(devices: impl IntoIterator<Item = T>, work: impl Fn(&T) + Sync) {
    let devices = Vec::from_iter(devices);
    thread::scope(|scope| {
        for share in devices.chunks(devices.len().div_ceil(WAITING_THREADS).max(1)) {
            let work = || share.iter().for_each(&work);
            if thread::Builder::new().spawn_scoped(scope, work).is_err() {
                work();
            }
        }
    });
}

/// The devices that were added with this `owner`.
pub(crate) fn owned_by(owner: u64) -> BTreeSet<u32> {
    let nodes = fs::read_dir("/dev").into_iter().flatten().flatten();
    nodes
        .filter_map(|node| node.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok())
        .filter(|id: &u32| {
            let control = UblkCtrl::new_simple(id.cast_signed());
            control.is_ok_and(|control| control.dev_info().ublksrv_flags == owner)
        })
        .collect()
}

fn start(control: &UblkCtrl, device: Arc<Device>) -> Result<(), UblkError> {
    let describe = |target: &mut UblkDev| {
        target.set_default_params(device.spec.size);
        set_abilities(&mut target.tgt.params, device.spec.upper.is_some());
        Ok(())
    };
    let target = Arc::new(UblkDev::new(control.get_name(), describe, control)?);
    let thread_id = ring::serve(Queue::new(target.clone(), device)?)?;
    control.configure_queue(&target, 0, thread_id)?;
    checked(control.start_dev(&target))
}

fn set_abilities(params: &mut sys::ublk_params, writable: bool) {
    if !writable {
        params.basic.attrs = sys::UBLK_ATTR_READ_ONLY;
        return;
    }
    params.types |= sys::UBLK_PARAM_TYPE_DISCARD;
    params.discard = sys::ublk_param_discard {
        discard_granularity: 4096,
        max_discard_sectors: LONGEST_DISCARD_SECTORS,
        max_write_zeroes_sectors: LONGEST_DISCARD_SECTORS,
        max_discard_segments: 1,
        ..Default::default()
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limit_is_raised_by_the_device_that_meets_it_and_by_no_other() {
        let dir = tempfile::tempdir().unwrap();
        let limit = dir.path().join("ublks_max");
        fs::write(&limit, "64").unwrap();
        let allowed = || fs::read_to_string(&limit).unwrap().parse::<u32>().unwrap();
        let add = |nth| if nth <= allowed() { Ok(()) } else { Err(UblkError::UringIOError(-libc::EACCES)) };
        assert!(past_limit(&limit, || add(64)).is_ok() && allowed() == 64);
        assert!(past_limit(dir.path(), || add(65)).is_err(), "it cannot be written");
        assert!(past_limit(&limit, || add(65)).is_ok() && add(5000).is_ok());
    }
}
