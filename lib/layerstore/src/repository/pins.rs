//! What a node keeps from being collected.
//!
//! It has two objects. `active.json` is small, and is written by each commit and find. `held.json`
//! may be large, and is written by `hold`. A pin moves from the first to the second, so a collector
//! that reads them in that order cannot miss it.
//!
//! ```text
//! live --dropped--> released --hold begins--> covering --held.json is written--> gone
//! ```

use std::{
    collections::{BTreeSet, HashMap},
    io,
    sync::Arc,
};

use aenv_oci::Digest;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::{
    error::{RepositoryError, Result, each, joined},
    layout,
    store::{AT_ONCE, Store},
};

/// What a node has of the repository's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holdings {
    /// The layers that its pointers name. They stay, even once their snapshots are withdrawn.
    pub layers: BTreeSet<Digest>,
    /// The snapshots that it has. Their tombstones stay until it has seen them.
    pub snapshots: BTreeSet<String>,
}

impl Holdings {
    pub(super) fn add(&mut self, other: Self) {
        self.layers.extend(other.layers);
        self.snapshots.extend(other.snapshots);
    }

    pub(super) fn len(&self) -> usize {
        self.layers.len() + self.snapshots.len()
    }

    fn is_within(&self, other: &Self) -> bool {
        self.layers.is_subset(&other.layers) && self.snapshots.is_subset(&other.snapshots)
    }

    pub(super) fn is_apart_from(&self, other: &Self) -> bool {
        self.layers.is_disjoint(&other.layers) && self.snapshots.is_disjoint(&other.snapshots)
    }
}

#[derive(Default)]
struct Active {
    next: u64,
    live: HashMap<u64, Holdings>,
    released: Holdings,
    covering: Holdings,
}

impl Active {
    fn all(&self) -> Holdings {
        let mut all = Holdings::default();
        self.live.values().chain([&self.released, &self.covering]).for_each(|it| all.add(it.clone()));
        all
    }
}

/// Stays durable until it has been dropped and a `hold` has begun and ended.
pub(super) struct Pin {
    active: Arc<parking_lot::Mutex<Active>>,
    number: u64,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut active = self.active.lock();
        let pinned = active.live.remove(&self.number).expect("only this removes it");
        active.released.add(pinned);
    }
}

/// One of the two objects.
struct PinFile {
    key: String,
    /// Unknown after a write that failed, which may yet have landed.
    content: Option<Holdings>,
}

impl PinFile {
    async fn set(&mut self, store: &Store, content: Holdings) -> Result<()> {
        if self.content.as_ref() != Some(&content) {
            self.content = None;
            store.write(&self.key, &content).await?;
            self.content = Some(content);
        }
        Ok(())
    }
}

pub(super) struct Pins {
    directory: String,
    active: Arc<parking_lot::Mutex<Active>>,
    active_file: Mutex<PinFile>,
    held_file: Mutex<PinFile>,
}

impl Pins {
    pub(super) fn new(node: &str) -> Self {
        let file = |key| Mutex::new(PinFile { key, content: None });
        Self {
            directory: format!("{}/{node}", layout::NODES),
            active: Arc::default(),
            active_file: file(layout::active_pins(node)),
            held_file: file(layout::held_pins(node)),
        }
    }

    /// Takes over the pins of earlier runs. A damaged file, which stops every collection and so
    /// pins everything, stays as it is until the first `hold` replaces it.
    pub(super) async fn recover(&self, store: &Store) -> Result<()> {
        let (mut held, mut active) = (self.held_file.lock().await, self.active_file.lock().await);
        match store.read(&held.key).await {
            Ok(Some(content)) => held.content = Some(content),
            Ok(None) => held.set(store, Holdings::default()).await?,
            Err(RepositoryError::Damaged { .. }) => {}
            Err(error) => return Err(error),
        }
        match store.read::<Holdings>(&active.key).await {
            Ok(Some(content)) => {
                self.active.lock().released.add(content.clone());
                active.content = Some(content);
            }
            Ok(None) => active.set(store, Holdings::default()).await?,
            // The next commit would write over it, so the other file takes on stopping collections.
            Err(RepositoryError::Damaged { .. }) => {
                held.content = None;
                store.put(&held.key, "unknown until this node lists what it holds\n".into()).await?;
            }
            Err(error) => return Err(error),
        }
        store.sync(&self.directory).await
    }

    pub(super) async fn pin(&self, store: &Store, wanted: &Holdings) -> Result<Pin> {
        let pin = {
            let mut active = self.active.lock();
            active.next += 1;
            let number = active.next;
            active.live.insert(number, wanted.clone());
            Pin { active: self.active.clone(), number }
        };
        let mut file = self.active_file.lock().await;
        // Calls that queued here share one write.
        if !file.content.as_ref().is_some_and(|content| wanted.is_within(content)) {
            let all = self.active.lock().all();
            file.set(store, all).await?;
        }
        Ok(pin)
    }

    pub(super) async fn hold(
        &self,
        store: &Store,
        holdings: impl FnOnce() -> io::Result<Holdings> + Send + 'static,
    ) -> Result<()> {
        let mut held = self.held_file.lock().await;
        // Only a pin that was dropped before `holdings` began is sure to have its pointers seen.
        {
            let mut active = self.active.lock();
            let released = std::mem::take(&mut active.released);
            active.covering.add(released);
        }
        let holdings = joined(tokio::task::spawn_blocking(holdings)).await?;
        held.set(store, holdings.map_err(RepositoryError::Holdings)?).await?;

        let mut file = self.active_file.lock().await;
        let all = {
            let mut active = self.active.lock();
            active.covering = Holdings::default();
            active.all()
        };
        file.set(store, all).await
    }
}

/// The pins of every node.
pub(super) async fn read_all(store: &Store) -> Result<Holdings> {
    let nodes = store.children(layout::NODES).await?;
    let reads = nodes.iter().filter(|node| layout::is_id(node)).map(|node| read_node(store, node)).collect();
    let mut all = Holdings::default();
    each(AT_ONCE, reads).await?.into_iter().for_each(|pins| all.add(pins));
    Ok(all)
}

async fn read_node(store: &Store, node: &str) -> Result<Holdings> {
    let mut pins: Holdings = store.read(&layout::active_pins(node)).await?.unwrap_or_default();
    pins.add(store.read(&layout::held_pins(node)).await?.unwrap_or_default());
    Ok(pins)
}
