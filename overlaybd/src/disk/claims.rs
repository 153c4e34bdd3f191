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

#[derive(Default)]
struct Queue {
    /// Running and waiting requests in order of arrival, so that none starves.
    requests: Vec<Request>,
    next_ticket: u64,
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
        let blocks = bytes.start / BLOCK..bytes.end.div_ceil(BLOCK);
        let mut queue = self.queue.lock();
        let ticket = queue.next_ticket;
        queue.next_ticket += 1;
        queue.requests.push(Request { ticket, blocks: blocks.clone(), access });
        self.released.wait_while(&mut queue, |queue| {
            queue.requests.iter().take_while(|other| other.ticket != ticket).any(|other| {
                (access == Access::Exclusive || other.access == Access::Exclusive)
                    && other.blocks.start < blocks.end
                    && blocks.start < other.blocks.end
            })
        });
        Claim { claims: self, ticket }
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
