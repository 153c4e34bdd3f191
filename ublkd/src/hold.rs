//! Holds a guest's changes to its disk while the host's is full. A guest times no request out, and
//! cannot recover from one that fails.
//!
//! | The host's disk has | A write | A discard |
//! |---|---|---|
//! | more than the reserve | is done | is done |
//! | more than an eighth of it | is held, unless the device is being drained | is done |
//! | less | is held | is held if it fails for want of space |
//!
//! A held request keeps no thread, so any number of them hold up no other.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;

use crate::device::Device;
use crate::{Error, FaultKind};

/// A device's answer to a request that its frontend must not answer, but give to [`Device::hold`].
pub(crate) const HELD: Errno = Errno::AGAIN;
/// How much a device may write between two looks at the host's disk.
const CREDIT: u64 = 1 << 20;
/// A shorter wait is no more than a slow disk would cause.
const FAULT_AFTER: Duration = Duration::from_secs(5);

static RESERVE: AtomicU64 = AtomicU64::new(0);

pub(crate) fn set_reserve(bytes: u64) {
    RESERVE.store(bytes, Relaxed);
}

/// Tries a request again. Returns whether it has been answered.
type Retry = Box<dyn FnMut(&Arc<Device>) -> bool + Send>;

#[derive(Default)]
pub(crate) struct Held {
    /// Each with the time since which it waits.
    requests: Mutex<VecDeque<(Instant, Retry)>>,
    credit: AtomicU64,
    /// How many drains are under way.
    drains: AtomicUsize,
}

impl Held {
    pub(crate) fn has_requests(&self) -> bool {
        !self.requests.lock().is_empty()
    }

    /// Whether `len` more bytes may be written to `upper`.
    pub(crate) fn has_room(&self, upper: &Path, len: u64) -> bool {
        if self.credit.fetch_update(Relaxed, Relaxed, |credit| credit.checked_sub(len)).is_ok() {
            return true;
        }
        let floor = RESERVE.load(Relaxed) / if self.drains.load(SeqCst) > 0 { 8 } else { 1 };
        // The file's own name is missing for a moment in a seal.
        let space = upper.parent().and_then(|dir| aenv_fs::space(dir).ok());
        let left = space.map_or(u64::MAX, |it| it.free).saturating_sub(floor).checked_sub(len);
        self.credit.store(left.unwrap_or(0).min(CREDIT), Relaxed);
        left.is_some()
    }
}

impl Device {
    pub(crate) fn hold(self: &Arc<Self>, retry: impl FnMut(&Arc<Self>) -> bool + Send + 'static) {
        self.held.requests.lock().push_back((Instant::now(), Box::new(retry)));
        self.start_rounds();
        if self.is_closed() {
            self.retry_held();
        }
    }

    /// Tries the held requests in order, up to the first that stays held. Returns whether none did.
    pub(crate) fn retry_held(self: &Arc<Self>) -> bool {
        let requests = &self.held.requests;
        // Only those that are there now, so that a busy guest cannot keep this thread.
        let count = requests.lock().len();
        for (since, mut retry) in std::iter::from_fn(|| requests.lock().pop_front()).take(count) {
            if retry(self) {
                continue;
            }
            if since.elapsed() >= FAULT_AFTER {
                self.note(FaultKind::DiskFull, "the host's disk is full, and writes wait for room");
            }
            requests.lock().push_front((since, retry));
            // A round may have found none while a drain had this one.
            self.start_rounds();
            // A close that came just now has not seen this request.
            return self.is_closed() && self.retry_held();
        }
        true
    }

    /// Lets the writes that are held now use the reserve, since a VMM stops only once it has no request under way.
    pub(crate) fn drain(self: &Arc<Self>) -> Result<(), Error> {
        self.held.drains.fetch_add(1, SeqCst);
        let is_drained = self.retry_held();
        self.held.drains.fetch_sub(1, SeqCst);
        is_drained.then_some(()).ok_or(Error::NoRoom)
    }
}
