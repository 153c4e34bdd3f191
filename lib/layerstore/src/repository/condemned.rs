//! The lists of what collectors are about to delete, and waiting them out.
//!
//! A collector writes each list twice. The draft stands while it reads all snapshots, which takes longer
//! as the repository grows, so nobody waits for a draft: whoever needs some of it keeps a pin until it is
//! gone. The list itself stands while the collector reads the pins once more, and deletes.
//!
//! A list whose collector died must not block commits for ever, so it lapses. Each node times a list
//! from when it first saw it, on its own clock, so nodes need not agree on the time.

use std::{
    collections::HashMap,
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Holdings, Inner,
    error::{RepositoryError, Result},
    layout,
    pins::Pin,
};

const LEASE: Duration = Duration::from_secs(120);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// A collector sends deletions in the first quarter of its lease only. That leaves each the time of
/// a whole request with its retries, and more, before another node takes the list for dead.
pub(super) struct Leases {
    pub(super) length: Mutex<Duration>,
    first_seen: Mutex<HashMap<String, Instant>>,
}

impl Default for Leases {
    fn default() -> Self {
        Self { length: Mutex::new(LEASE), first_seen: Mutex::default() }
    }
}

impl Leases {
    /// Until when a collector that is about to write its list may delete.
    pub(super) fn deadline(&self) -> Instant {
        Instant::now() + *self.length.lock() / 4
    }

    /// Notes the lists that there are, and parts the lapsed from the rest.
    fn sort(&self, names: Vec<String>) -> (Vec<String>, Vec<String>) {
        let (length, mut first_seen) = (*self.length.lock(), self.first_seen.lock());
        first_seen.retain(|name, _| names.contains(name));
        let mut age = |name: &String| first_seen.entry(name.clone()).or_insert_with(Instant::now).elapsed();
        names.into_iter().partition(|name| age(name) >= length)
    }
}

fn key(name: &str) -> String {
    format!("{}/{name}", layout::CONDEMNED)
}

impl Inner {
    /// Pins `wanted`. Once this returns, whatever of it is there stays there.
    pub(super) async fn protect(&self, wanted: &Holdings) -> Result<Pin> {
        let mut pin = self.pin(wanted).await?;
        // The collector of a list that comes after this listing sees the pin.
        let mut threats = Vec::new();
        for name in self.live_lists().await? {
            match self.store.read::<Holdings>(&key(&name)).await {
                Ok(None) => {}
                Ok(Some(list)) if list.is_apart_from(wanted) => {}
                Ok(Some(_)) | Err(RepositoryError::Damaged { .. }) if layout::is_draft(&name) => {
                    pin.outlast(name)
                }
                Ok(Some(_)) | Err(RepositoryError::Damaged { .. }) => threats.push(name),
                Err(error) => return Err(error),
            }
        }
        let mut pause = Duration::from_millis(5);
        while !threats.is_empty() {
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
            let live = self.live_lists().await?;
            threats.retain(|name| live.contains(name));
        }
        Ok(pin)
    }

    /// Removes the lists that have lapsed, and returns the others.
    pub(super) async fn live_lists(&self) -> Result<Vec<String>> {
        let names = self.store.list(layout::CONDEMNED).await?.into_iter().map(|entry| entry.name).collect();
        let (lapsed, live) = self.leases.sort(names);
        for name in lapsed {
            // Its collector has left the work undone.
            self.pins.has_let_go.store(true, SeqCst);
            match self.store.read::<Holdings>(&key(&name)).await {
                Ok(_) | Err(RepositoryError::Damaged { .. }) => self.store.delete(vec![key(&name)]).await?,
                Err(error) => return Err(error),
            }
        }
        Ok(live)
    }

    /// Removes the lists that have lapsed, and this node's own, and returns the others. It must not be
    /// collecting.
    pub(super) async fn remove_dead_lists(&self) -> Result<Vec<String>> {
        let live = self.live_lists().await?;
        let (own, others): (Vec<_>, _) =
            live.into_iter().partition(|it| layout::is_scratch_of(it, &self.node));
        self.store.delete(own.iter().map(|name| key(name)).collect()).await?;
        Ok(others)
    }
}
