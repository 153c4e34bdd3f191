//! How fast a relay may open connections for its guest. It is the limit that the kernel puts on the guest's own.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// A token bucket that is full again after this long.
const REFILL: Duration = Duration::from_secs(30);

pub(crate) struct Pace {
    interval: Duration,
    /// When the turns that were taken have been earned back.
    full_at: Mutex<Instant>,
}

impl Pace {
    /// Allows `most` at once, and twice that in a minute.
    pub(crate) fn new(most: u32) -> Self {
        Self { interval: REFILL / most.max(1), full_at: Mutex::new(Instant::now()) }
    }

    pub(crate) async fn turn(&self) {
        let now = Instant::now();
        let owed = {
            let mut full_at = self.full_at.lock();
            *full_at = now.max(*full_at) + self.interval;
            *full_at - now
        };
        if let Some(wait) = owed.checked_sub(REFILL) {
            sleep_until(now + wait).await;
        }
    }
}
