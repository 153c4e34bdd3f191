//! What a device does with a request, whichever frontend it came through.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use aenv_overlaybd::{Disk, Stack};
use parking_lot::{Mutex, RwLock};
use rustix::io::Errno;

use crate::faults::Faults;
use crate::hold::{HELD, Held};
use crate::remote::ORIGIN_PAUSE;
use crate::{DeviceSpec, Error, FaultKind, Role, write_back};

/// How long a request waits for an origin. A guest that gets an error for its memory is lost.
const ORIGIN_PATIENCE: Duration = Duration::from_secs(3600);
const HUGE_PAGE: u64 = 2 << 20;
/// Each hole costs a start two round trips and a system call.
const SMALLEST_HOLE: u64 = 8 << 20;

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
    is_closed: AtomicBool,
    pub(crate) held: Held,
    pub(crate) rounds: Arc<write_back::Rounds>,
    pub(crate) faults: Faults,
}

impl Device {
    pub(crate) fn new(spec: DeviceSpec, inode: u64, content: Content) -> Self {
        let (deferred, is_closed, held, rounds, faults) = Default::default();
        Self { spec, inode, content, deferred, is_ready: true.into(), is_closed, held, rounds, faults }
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

    /// Fails the requests that wait, for room or for an origin, so that their VMM can exit.
    pub(crate) fn close(self: &Arc<Self>) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.retry_held();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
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

    /// The same for a write. One that fails is left to [`write`](Self::write), which says why.
    pub(crate) fn try_write(self: &Arc<Self>, data: &[u8], offset: u64) -> bool {
        let Ok(disk) = self.disk(offset, data.len() as u64) else { return false };
        let is_written = self.spec.role == Role::Disk
            && self.is_ready()
            && !write_back::is_behind(disk)
            && self.has_room(data)
            && disk.try_write_at(data, offset);
        if is_written {
            self.after_write(disk);
        }
        is_written
    }

    fn has_room(&self, data: &[u8]) -> bool {
        self.spec.upper.as_ref().is_none_or(|upper| self.held.has_room(upper, data.len() as u64))
    }

    pub(crate) fn read(&self, buf: &mut [u8], offset: u64) -> Result<(), Errno> {
        match &self.content {
            Content::ReadOnly(stack) => self.perform(|| {
                // A read may wait for an origin, and must not hold up a rebase meanwhile.
                let stack = stack.read().clone();
                stack.read_at(buf, offset)
            }),
            Content::Writable(disk) => self.perform(|| disk.read_at(buf, offset)),
            Content::Broken => Err(Errno::IO),
        }
    }

    /// The first large range of zeros in a guest's memory from `offset` on, in whole huge pages.
    pub(crate) fn next_hole(&self, offset: u64) -> Option<Range<u64>> {
        let Content::ReadOnly(stack) = &self.content else { return None };
        // Until it is ready, it has no layers.
        let stack = (self.spec.role == Role::Memory && self.is_ready()).then(|| stack.read().clone())?;
        let whole = |gap: Range<u64>| gap.start.next_multiple_of(HUGE_PAGE)..gap.end / HUGE_PAGE * HUGE_PAGE;
        stack.gaps(offset..self.spec.size).map(whole).find(|it| it.start + SMALLEST_HOLE <= it.end)
    }

    /// May answer [`HELD`].
    pub(crate) fn write(self: &Arc<Self>, data: &[u8], offset: u64) -> Result<(), Errno> {
        let disk = self.disk(offset, data.len() as u64)?;
        if self.spec.role == Role::Capture {
            return self.perform(|| disk.write_sparse(data, offset)).inspect(|()| self.after_write(disk));
        }
        if !self.has_room(data) {
            return Err(self.without_room());
        }
        write_back::before_write(disk);
        self.perform(|| disk.write_at(data, offset)).inspect(|()| self.after_write(disk))
    }

    /// May answer [`HELD`].
    pub(crate) fn discard(&self, offset: u64, len: u64) -> Result<(), Errno> {
        let disk = self.disk(offset, len)?;
        self.perform(|| disk.discard(offset, len))
    }

    pub(crate) fn flush(&self) -> Result<(), Errno> {
        match &self.content {
            Content::Writable(disk) if self.spec.role == Role::Disk => {
                disk.flush().map_err(|error| self.failed(&error.into()))
            }
            Content::Broken => Err(Errno::IO),
            _ => Ok(()),
        }
    }

    fn disk(&self, offset: u64, len: u64) -> Result<&Disk, Errno> {
        match &self.content {
            Content::ReadOnly(_) => Err(Errno::ROFS),
            Content::Broken => Err(Errno::IO),
            Content::Writable(_) if offset.saturating_add(len) > self.spec.size => Err(Errno::NOSPC),
            Content::Writable(disk) => Ok(disk),
        }
    }

    /// Repeats `request` while an origin is out of reach.
    fn perform(&self, mut request: impl FnMut() -> Result<(), aenv_overlaybd::Error>) -> Result<(), Errno> {
        let mut failing_since = None;
        loop {
            let Err(error) = self.ready().and_then(|()| Ok(request()?)) else { return Ok(()) };
            if error.is_disk_full() && self.spec.role == Role::Disk {
                return Err(self.without_room());
            }
            let waited = failing_since.get_or_insert_with(Instant::now).elapsed();
            if !error.is_outage() || self.is_closed() || waited >= ORIGIN_PATIENCE {
                return Err(self.failed(&error));
            }
            self.note(FaultKind::OriginUnreachable, &error);
            thread::sleep(ORIGIN_PAUSE);
        }
    }

    fn without_room(&self) -> Errno {
        if self.is_closed() { Errno::IO } else { HELD }
    }

    fn failed(&self, error: &Error) -> Errno {
        self.note(if error.is_damage() { FaultKind::Damaged } else { FaultKind::Io }, error);
        if let Error::Layer(cause) = error { Errno::from_raw_os_error(cause.errno()) } else { Errno::IO }
    }

    pub(crate) fn note(&self, kind: FaultKind, cause: impl Display) {
        self.faults.note(&self.spec, kind, Instant::now(), cause);
    }
}
