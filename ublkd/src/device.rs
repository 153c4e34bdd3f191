//! What a device does with a request, whichever frontend it came through.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use aenv_overlaybd::{Disk, Stack};
use parking_lot::{Mutex, RwLock};
use rustix::io::Errno;

use crate::log::log;
use crate::{DeviceSpec, Error, Role, write_back};

pub(crate) enum Content {
    ReadOnly(RwLock<Arc<Stack>>),
    Writable(Box<Disk>),
    /// Its files could not be opened again after a restart. Every request fails.
    Broken,
}

pub(crate) type OpenLowers = Box<dyn Fn() -> Result<Arc<Stack>, Error> + Send>;

pub(crate) struct Device {
    pub(crate) spec: DeviceSpec,
    pub(crate) inode: u64,
    pub(crate) content: Content,
    /// A new server opens remote layers at the first request, and at each until that has worked.
    /// Until then `content` stands on no layers.
    deferred: Mutex<Option<OpenLowers>>,
    /// Whether `deferred` is empty, which a request can see without waiting for its lock.
    is_ready: AtomicBool,
    failures: AtomicU64,
}

impl Device {
    pub(crate) fn new(spec: DeviceSpec, inode: u64, content: Content) -> Self {
        Self { spec, inode, content, deferred: None.into(), is_ready: true.into(), failures: 0.into() }
    }

    pub(crate) fn deferring(self, open: Option<OpenLowers>) -> Self {
        Self { is_ready: open.is_none().into(), deferred: open.into(), ..self }
    }

    /// Opens the lower layers, if that is still to be done.
    pub(crate) fn ready(&self) -> Result<(), Error> {
        if self.is_ready() {
            return Ok(());
        }
        let mut deferred = self.deferred.lock();
        if let Some(open) = &*deferred {
            self.stand_on(open()?);
            *deferred = None;
        }
        self.is_ready.store(true, Ordering::Release);
        Ok(())
    }

    fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Acquire)
    }

    /// Continues on `lowers`, which read the same as the present ones.
    pub(crate) fn rebase(&self, lowers: Arc<Stack>) {
        // The lock is held only if the device serves nothing yet: freeing the old layers is slow.
        let mut deferred = self.deferred.lock();
        let _held = deferred.take().is_some().then_some(deferred);
        self.stand_on(lowers);
    }

    fn stand_on(&self, lowers: Arc<Stack>) {
        match &self.content {
            Content::ReadOnly(stack) => {
                let replaced = std::mem::replace(&mut *stack.write(), lowers);
                drop(replaced);
            }
            Content::Writable(disk) => disk.rebase(lowers),
            Content::Broken => {}
        }
    }

    fn ready_for_request(&self) -> Result<(), Errno> {
        self.ready().map_err(|error| {
            self.log_failure(&error);
            Errno::IO
        })
    }

    /// Reads if that takes no wait for the host's disk or an origin. Returns whether it did.
    pub(crate) fn try_read(&self, buf: &mut [u8], offset: u64) -> bool {
        self.is_ready()
            && match &self.content {
                Content::ReadOnly(stack) => {
                    let stack = stack.read().clone();
                    stack.try_read_at(buf, offset)
                }
                Content::Writable(disk) => disk.try_read_at(buf, offset),
                Content::Broken => false,
            }
    }

    /// Whether a write would now wait for the host's disk or an origin.
    pub(crate) fn writes_wait(&self) -> bool {
        !self.is_ready()
            || matches!(&self.content, Content::Writable(disk) if write_back::is_behind(disk, self.spec.role))
    }

    pub(crate) fn read(&self, buf: &mut [u8], offset: u64) -> Result<(), Errno> {
        self.ready_for_request()?;
        self.report(match &self.content {
            Content::ReadOnly(stack) => {
                // A read may wait for an origin, and must not hold up a rebase meanwhile.
                let stack = stack.read().clone();
                stack.read_at(buf, offset)
            }
            Content::Writable(disk) => disk.read_at(buf, offset),
            Content::Broken => return Err(Errno::IO),
        })
    }

    pub(crate) fn write(&self, data: &[u8], offset: u64) -> Result<(), Errno> {
        let disk = self.disk(offset, data.len() as u64)?;
        write_back::before_write(disk, self.spec.role);
        self.report(match self.spec.role {
            Role::Capture => disk.write_sparse(data, offset),
            Role::Disk | Role::Memory => disk.write_at(data, offset),
        })
    }

    pub(crate) fn discard(&self, offset: u64, len: u64) -> Result<(), Errno> {
        self.report(self.disk(offset, len)?.discard(offset, len))
    }

    /// A capture becomes durable as a layer, so flushing it earlier would only hold the guest up.
    pub(crate) fn flush(&self) -> Result<(), Errno> {
        match &self.content {
            Content::Writable(disk) if self.spec.role == Role::Disk => self.report(disk.flush()),
            Content::Broken => Err(Errno::IO),
            _ => Ok(()),
        }
    }

    fn disk(&self, offset: u64, len: u64) -> Result<&Disk, Errno> {
        match &self.content {
            Content::ReadOnly(_) => Err(Errno::ROFS),
            Content::Broken => Err(Errno::IO),
            Content::Writable(_) if offset.saturating_add(len) > self.spec.size => Err(Errno::NOSPC),
            Content::Writable(disk) => self.ready_for_request().map(|()| &**disk),
        }
    }

    fn report(&self, outcome: Result<(), aenv_overlaybd::Error>) -> Result<(), Errno> {
        outcome.map_err(|error| {
            self.log_failure(&error);
            Errno::from_raw_os_error(error.errno())
        })
    }

    /// Logs failures 1, 2, 4, 8 and so on, so that a guest cannot flood the log.
    fn log_failure(&self, error: &dyn Display) {
        let count = self.failures.fetch_add(1, Ordering::Relaxed) + 1;
        if count.is_power_of_two() {
            log(format_args!("device {}, failure {count}: {error}", self.spec.name));
        }
    }
}
