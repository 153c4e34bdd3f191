//! Orders requests that touch the same blocks, and lets all others run side by side.
//!
//! Without it, a rewrite racing with a discard could land in space already given to another block.

use std::ops::Range;

use parking_lot::{Condvar, Mutex};

use crate::extent::BLOCK;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Shared,
    Exclusive,
}

struct Request {
    ticket: u64,
    blocks: Range<u64>,
    access: Access,
}

impl Request {
    fn conflicts_with(&self, other: &Self) -> bool {
        (self.access == Access::Exclusive || other.access == Access::Exclusive)
            && other.blocks.start < self.blocks.end
            && self.blocks.start < other.blocks.end
    }
}

#[derive(Default)]
struct Queue {
    /// Running and waiting requests in order of arrival, so that none starves.
    requests: Vec<Request>,
    next_ticket: u64,
}

impl Queue {
    fn join(&mut self, bytes: &Range<u64>, access: Access) -> u64 {
        self.next_ticket += 1;
        let blocks = bytes.start / BLOCK..bytes.end.div_ceil(BLOCK);
        self.requests.push(Request { ticket: self.next_ticket, blocks, access });
        self.next_ticket
    }

    fn holds_up(&self, ticket: u64) -> bool {
        let place = self.requests.iter().rposition(|it| it.ticket == ticket).expect("it has joined");
        self.requests[..place].iter().any(|earlier| earlier.conflicts_with(&self.requests[place]))
    }
}

#[derive(Default)]
pub(super) struct Claims {
    queue: Mutex<Queue>,
    released: Condvar,
}

pub(super) struct Claim<'a> {
    claims: &'a Claims,
    ticket: u64,
}

impl Claims {
    /// Waits for every earlier request that conflicts with this one.
    pub(super) fn claim(&self, bytes: &Range<u64>, access: Access) -> Claim<'_> {
        let mut queue = self.queue.lock();
        let ticket = queue.join(bytes, access);
        self.released.wait_while(&mut queue, |queue| queue.holds_up(ticket));
        Claim { claims: self, ticket }
    }

    /// `None` if that would take a wait.
    pub(super) fn try_claim(&self, bytes: &Range<u64>, access: Access) -> Option<Claim<'_>> {
        let mut queue = self.queue.lock();
        let ticket = queue.join(bytes, access);
        if queue.holds_up(ticket) {
            queue.requests.pop();
            return None;
        }
        Some(Claim { claims: self, ticket })
    }

    pub(super) fn claim_all(&self) -> Claim<'_> {
        self.claim(&(0..u64::MAX), Access::Exclusive)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.claims.queue.lock().requests.retain(|request| request.ticket != self.ticket);
        self.claims.released.notify_all();
    }
}
