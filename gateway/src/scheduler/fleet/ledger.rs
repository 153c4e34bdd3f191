//! Room that is spoken for, but that a node's own load may not show yet.
//!
//! ```text
//! reserved --settled with a sandbox--> awaited --the node's feed shows it--> free
//!     \--settled with none, or lapsed--> free         \--lapsed--> free
//! ```
//!
//! A sandbox that is starting counts twice for a while, here and in its node's load. It never
//! counts in neither.

use std::{collections::BTreeMap, time::Duration};

use aenv_protocol::cluster::Load;
use tokio::time::Instant;

use super::{SandboxKey, Slot};

/// After this long, the gateway is taken to have died. A slower start is in its node's load by then.
pub(in crate::scheduler) const UNSETTLED: Duration = Duration::from_secs(60);
/// A feed may never tell of a sandbox that ended between two of its lines.
pub(super) const UNSHOWN: Duration = Duration::from_secs(10);
/// A sandbox that resumes where it was changes only its node's load, and so is never shown.
pub(super) const UNMOVED: Duration = Duration::from_secs(2);
const SWEEP: Duration = Duration::from_millis(100);

/// Some sandboxes of one size on one node.
#[derive(Clone, Copy, Debug)]
pub(super) struct Part {
    pub(super) node: Slot,
    pub(super) count: u32,
    pub(super) memory_mib: u64,
}

/// One sandbox that has been started.
pub(super) struct Awaited {
    pub(super) sandbox: SandboxKey,
    pub(super) serial: u64,
    pub(super) memory_mib: u64,
    pub(super) until: Instant,
}

#[derive(Default)]
struct Account {
    /// The sum of the node's parts and of what is awaited. Wide enough for any size that is asked for.
    sandboxes: u64,
    memory_mib: u128,
    awaited: Vec<Awaited>,
}

impl Account {
    fn charge(&mut self, count: u32, memory_mib: u64) {
        self.sandboxes += u64::from(count);
        self.memory_mib += u128::from(count) * u128::from(memory_mib);
    }

    fn refund(&mut self, count: u32, memory_mib: u64) {
        self.sandboxes -= u64::from(count);
        self.memory_mib -= u128::from(count) * u128::from(memory_mib);
    }

    fn release(&mut self, is_over: impl Fn(&Awaited) -> bool) {
        for awaited in self.awaited.extract_if(.., |it| is_over(it)).collect::<Vec<_>>() {
            self.refund(1, awaited.memory_mib);
        }
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    /// By serial, which is also the order in which they lapse.
    reserved: BTreeMap<u64, (Instant, Vec<Part>)>,
    accounts: Vec<Account>,
    swept: Option<Instant>,
    /// The slot after the one that was chosen last.
    pub(super) turn: usize,
    /// Tells its reservations from those of an earlier process. It is drawn for the first one.
    pub(super) issuer: Option<u64>,
}

impl Ledger {
    pub(super) fn pending(&self, node: Slot) -> Load {
        let Some(&Account { sandboxes, memory_mib, .. }) = self.accounts.get(node.index()) else {
            return Load::default();
        };
        Load { sandboxes, memory_mib: memory_mib.try_into().unwrap_or(u64::MAX) }
    }

    fn account(&mut self, node: Slot) -> &mut Account {
        self.accounts.resize_with(self.accounts.len().max(node.index() + 1), Account::default);
        &mut self.accounts[node.index()]
    }

    pub(super) fn reserve(&mut self, serial: u64, parts: Vec<Part>, now: Instant) {
        for part in &parts {
            self.account(part.node).charge(part.count, part.memory_mib);
        }
        self.reserved.insert(serial, (now + UNSETTLED, parts));
    }

    /// Frees a reservation, and gives what it held: nothing, if it has lapsed.
    pub(super) fn close(&mut self, serial: u64) -> Vec<Part> {
        let parts = self.reserved.remove(&serial).map(|(_, parts)| parts).unwrap_or_default();
        for part in &parts {
            self.account(part.node).refund(part.count, part.memory_mib);
        }
        parts
    }

    pub(super) fn wait_for(&mut self, node: Slot, awaited: Awaited) {
        let account = self.account(node);
        account.charge(1, awaited.memory_mib);
        account.awaited.push(awaited);
    }

    pub(super) fn release(&mut self, node: Slot, is_shown: impl Fn(&Awaited) -> bool) {
        self.account(node).release(is_shown);
    }

    pub(super) fn lapse(&mut self, now: Instant) {
        while let Some((&serial, (until, _))) = self.reserved.first_key_value()
            && *until <= now
        {
            self.close(serial);
        }
        if self.swept.is_none_or(|swept| swept + SWEEP <= now) {
            self.swept = Some(now);
            for account in self.accounts.iter_mut().filter(|account| !account.awaited.is_empty()) {
                account.release(|awaited| awaited.until <= now);
            }
        }
    }

    pub(super) fn forget(&mut self, node: Slot) {
        self.reserved.values_mut().for_each(|(_, parts)| parts.retain(|part| part.node != node));
        *self.account(node) = Account::default();
    }
}
