//! Idempotency keys: a repeated request gets its first answer, and does nothing.

use crate::{Answer, Decided, Decision, OpId, Outcome, Refusal, Seconds, State, Timestamp};

/// How long a key is remembered, at least.
const KEPT_FOR: Seconds = Seconds(24 * 60 * 60);

/// A client's name for one request.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Idempotency {
    pub key: String,
    /// A keyed hash of the request.
    #[serde(skip)]
    pub fingerprint: [u8; 32],
}

#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub(crate) struct Receipt {
    pub(crate) request: Idempotency,
    pub(crate) at: Timestamp,
    pub(crate) outcome: Option<Outcome>,
}

impl State {
    /// The decision for a request whose key has been seen.
    pub(crate) fn repeat(&self, request: &Idempotency) -> Option<Decided> {
        let op = *self.index.keys.get(&request.key)?;
        let receipt = self.stored.receipts.get(&op)?;
        if receipt.request != *request {
            return Some(Err(Refusal::KeyMismatch));
        }
        let answer = receipt.outcome.clone().map_or(Answer::When(op), Answer::Now);
        Some(Ok(Decision { events: Vec::new(), answer }))
    }

    /// Whether a request with this key is remembered.
    pub fn knows_key(&self, key: &str) -> bool {
        self.index.keys.contains_key(key)
    }

    pub(crate) fn open_receipt(&mut self, op: OpId, request: Option<&Idempotency>, at: Timestamp) {
        let Some(request) = request else { return };
        let receipt = Receipt { request: request.clone(), at, outcome: None };
        self.index.add_receipt(op, &receipt);
        self.stored.receipts.insert(op, receipt);
    }

    pub(crate) fn close_receipt(&mut self, op: OpId, outcome: &Outcome) {
        if let Some(receipt) = self.stored.receipts.get_mut(&op) {
            receipt.outcome = Some(outcome.clone());
        }
    }

    pub(crate) fn expire_receipts(&mut self, now: Timestamp) {
        while let Some(&(at, op)) = self.index.receipt_ages.first()
            && at + KEPT_FOR < now
        {
            self.index.receipt_ages.pop_first();
            if let Some(receipt) = self.stored.receipts.remove(&op) {
                self.index.keys.remove(&receipt.request.key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::World;

    fn key(fingerprint: u8) -> Option<Idempotency> {
        Some(Idempotency { key: "k".into(), fingerprint: [fingerprint; 32] })
    }

    #[test]
    fn repeated_create_gives_the_first_sandbox_even_after_its_end() {
        let mut world = World::new();
        let (sandbox, first) = world.create_command(key(1));
        let answer = world.finish(first);
        world.kill(sandbox);
        let (_, again) = world.create_command(key(1));
        assert_eq!(world.finish(again), answer);
        assert_eq!(world.state.sandboxes().count(), 0);
    }

    #[test]
    fn key_reused_for_another_request_is_refused_for_a_day() {
        let mut world = World::new();
        let (_, first) = world.create_command(key(1));
        world.finish(first);
        let (_, other) = world.create_command(key(2));
        assert_eq!(world.submit(other.clone()).unwrap_err(), Refusal::KeyMismatch);
        world.now = world.now + KEPT_FOR + Seconds(1);
        world.create();
        assert!(matches!(world.finish(other), Outcome::Started(_)));
    }
}
