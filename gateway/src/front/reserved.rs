//! Room that the scheduler keeps for a request. It is given back however the request ends. If a client
//! hangs up while a remote scheduler is being asked, the room lapses instead.

use aenv_protocol::cluster::{Address, Share};

use super::Front;
use crate::scheduler::{Placement, Reservation, Scheduler, SchedulerError, Want};

pub(super) struct Placed {
    pub(super) shares: Vec<Share>,
    pub(super) room: Room,
    pub(super) claim: Option<String>,
}

pub(super) struct Room {
    scheduler: Scheduler,
    reservation: Reservation,
    taken_by: Vec<(String, Address)>,
}

impl Room {
    /// `sandboxes` are those that the request has started, resumed or moved.
    pub(super) fn settle(mut self, sandboxes: impl IntoIterator<Item = (String, Address)>) {
        self.taken_by.extend(sandboxes);
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.scheduler.settle(self.reservation, std::mem::take(&mut self.taken_by));
    }
}

impl Front {
    pub(super) async fn schedule(&self, want: Want) -> Result<Placed, SchedulerError> {
        let Placement { shares, reservation, claim } =
            self.across_restarts(&want.avoid, || self.scheduler.schedule(want.clone())).await?;
        let room = Room { scheduler: self.scheduler.clone(), reservation, taken_by: Vec::new() };
        Ok(Placed { shares, room, claim })
    }
}
