//! The one retry policy: whatever fails is tried again after a wait that doubles, up to a limit.

use crate::{Millis, Timestamp};

/// The first and the longest wait for one kind of work.
#[derive(Clone, Copy, Debug)]
pub struct Retry(Millis, Millis);

impl Retry {
    /// For a step whose failure costs little.
    pub const STEP: Self = Self(Millis(50), Millis(5000));
    /// For work that stops or boots a guest, or rewrites layers.
    pub const COSTLY: Self = Self(Millis(1000), Millis(64_000));
    /// For asking whether there is room, on which a client waits.
    pub const ROOM: Self = Self(Millis(100), Millis(1000));

    /// The wait that follows a failure, given the one before it.
    pub fn wait(self, last: Option<Millis>) -> Millis {
        last.map_or(self.0, |last| Millis(last.0.saturating_mul(2)).min(self.1))
    }

    /// Notes a failure at `now`.
    pub fn back_off(self, last: Option<Backoff>, now: Timestamp) -> Backoff {
        let wait = self.wait(last.map(|it| it.wait));
        Backoff { wait, until: now + wait }
    }
}

/// The wait after the latest of a run of failures.
#[derive(serde::Serialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    pub wait: Millis,
    pub until: Timestamp,
}

impl Backoff {
    /// Its end, as seen at `now`. A clock that was set back does not put that off.
    pub fn end(self, now: Timestamp) -> Timestamp {
        if self.until > now + self.wait { Timestamp::AT_ONCE } else { self.until }
    }

    pub fn is_over(self, now: Timestamp) -> bool {
        self.end(now) <= now
    }
}
