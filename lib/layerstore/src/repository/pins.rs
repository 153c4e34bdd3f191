//! What a node keeps from being collected.
//!
//! Each commit and find writes a pin as an object of its own, because some services take only one
//! write a second to a key. `hold` writes `held.json`, and then deletes the pins that it covers. So a
//! collector that reads the pins before `held.json` cannot miss one.
//!
//! ```text
//! live --dropped--> released --hold begins--> covered --held.json is written--> deleted
//! ```
//!
//! `active.json` had these pins in version 1, whose collectors look nowhere else. A node writes it in
//! version 2 before its first pin, and that stops them.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
};

use aenv_oci::Digest;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::{
    Inner, document,
    error::{RepositoryError, Result, each, joined},
    layout,
    store::{AT_ONCE, Store},
};

const ACTIVE_VERSION: u32 = 2;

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

    pub(super) fn remove(&mut self, other: &Self) {
        self.layers.retain(|digest| !other.layers.contains(digest));
        self.snapshots.retain(|id| !other.snapshots.contains(id));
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

#[derive(Clone, Default)]
struct Purpose {
    /// The snapshot that it was for, unless it is an earlier run's.
    snapshot: Option<String>,
    /// It stays while any of these does: their collectors have yet to read the pins for the last time.
    drafts: Vec<String>,
}

/// The pins that have been dropped, by key.
type Released = Arc<parking_lot::Mutex<HashMap<String, Purpose>>>;

/// Stays durable until it has been dropped and a `hold` has begun and ended.
pub(super) struct Pin {
    key: String,
    purpose: Purpose,
    released: Released,
}

impl Pin {
    pub(super) fn outlast(&mut self, draft: String) {
        self.purpose.drafts.push(draft);
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.released.lock().insert(std::mem::take(&mut self.key), std::mem::take(&mut self.purpose));
    }
}

/// `active.json` or `held.json`.
struct PinFile {
    key: String,
    version: u32,
    /// Unknown after a write that failed, which may yet have landed.
    content: Option<Holdings>,
}

impl PinFile {
    async fn set(&mut self, store: &Store, content: Holdings) -> Result<()> {
        if self.content.as_ref() != Some(&content) {
            self.content = None;
            store.put(&self.key, document::encode_as(self.version, &content).into()).await?;
            self.content = Some(content);
        }
        Ok(())
    }

    fn is_within(&self, other: &Holdings) -> bool {
        self.content.as_ref().is_some_and(|content| content.is_within(other))
    }
}

pub(super) struct Pins {
    released: Released,
    /// `held.json` and `active.json`, locked for the whole of a `hold`.
    files: Mutex<[PinFile; 2]>,
    /// Whether this node may have left garbage since its last collection began.
    pub(super) has_let_go: AtomicBool,
    pub(super) failed_collections: AtomicU32,
}

impl Pins {
    pub(super) fn new(node: &str) -> Self {
        let held = PinFile { key: layout::held_pins(node), version: document::VERSION, content: None };
        let active = PinFile { key: layout::active_pins(node), version: ACTIVE_VERSION, content: None };
        Self {
            released: Arc::default(),
            files: Mutex::new([held, active]),
            has_let_go: true.into(),
            failed_collections: 0.into(),
        }
    }
}

impl Inner {
    /// Takes over the pins of earlier runs, which may have had to outlast any of `drafts`. A damaged
    /// file, which stops every collection and so pins everything, stays until the first `hold`.
    pub(super) async fn recover_pins(&self, drafts: Vec<String>) -> Result<()> {
        for file in self.pins.files.lock().await.iter_mut() {
            match read_file(&self.store, &file.key, file.version).await {
                Ok(Some((version, content))) if version == file.version => file.content = Some(content),
                Ok(older) => {
                    file.content = None;
                    file.set(&self.store, older.unwrap_or_default().1).await?;
                }
                Err(RepositoryError::Damaged { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        let (keys, purpose) = (pin_keys(&self.store, &self.node).await?, Purpose { snapshot: None, drafts });
        for key in &keys {
            match self.store.read::<Holdings>(key).await {
                Ok(_) | Err(RepositoryError::Damaged { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        self.pins.released.lock().extend(keys.into_iter().map(|key| (key, purpose.clone())));
        self.store.sync(&layout::node(&self.node)).await
    }

    pub(super) async fn pin(&self, wanted: &Holdings) -> Result<Pin> {
        let purpose = Purpose { snapshot: wanted.snapshots.first().cloned(), drafts: Vec::new() };
        // It comes first, because a write that fails may have landed.
        let pin = Pin { key: layout::new_pin(&self.node), purpose, released: self.pins.released.clone() };
        self.store.write(&pin.key, wanted).await?;
        Ok(pin)
    }

    pub(super) async fn hold(
        &self,
        holdings: impl FnOnce() -> io::Result<Holdings> + Send + 'static,
    ) -> Result<()> {
        let [held, active] = &mut *self.pins.files.lock().await;
        // Only a pin that was dropped before `holdings` began is sure to have its pointers seen.
        let mut covered = self.pins.released.lock().clone();
        if covered.values().any(|pin| !pin.drafts.is_empty()) {
            let live = self.live_lists().await?;
            covered.retain(|_, pin| !pin.drafts.iter().any(|draft| live.contains(draft)));
        }
        let holdings = joined(tokio::task::spawn_blocking(holdings)).await?;
        let holdings = holdings.map_err(RepositoryError::Holdings)?;
        // What was pinned for a snapshot that the node still has is let go of with that snapshot.
        let is_kept = |pin: &Purpose| pin.snapshot.as_ref().is_some_and(|id| holdings.snapshots.contains(id));
        if !(held.is_within(&holdings) && active.is_within(&holdings) && covered.values().all(is_kept)) {
            self.pins.has_let_go.store(true, SeqCst);
        }
        held.set(&self.store, holdings).await?;
        active.set(&self.store, Holdings::default()).await?;
        self.store.delete(covered.keys().cloned().collect()).await?;
        self.pins.released.lock().retain(|key, _| !covered.contains_key(key));
        Ok(())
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
    let (_, mut all) =
        read_file(store, &layout::active_pins(node), ACTIVE_VERSION).await?.unwrap_or_default();
    let keys = pin_keys(store, node).await?;
    let pins = each(AT_ONCE, keys.iter().map(|key| store.read(key)).collect()).await?;
    pins.into_iter().flatten().for_each(|pin| all.add(pin));
    all.add(store.read(&layout::held_pins(node)).await?.unwrap_or_default());
    Ok(all)
}

async fn read_file(store: &Store, key: &str, newest: u32) -> Result<Option<(u32, Holdings)>> {
    store.get(key).await?.map(|bytes| document::decode_up_to(newest, key, &bytes)).transpose()
}

async fn pin_keys(store: &Store, node: &str) -> Result<Vec<String>> {
    let directory = layout::node(node);
    let pins = store.list(&directory).await?.into_iter().filter(|entry| layout::is_pin(&entry.name));
    Ok(pins.map(|entry| format!("{directory}/{}", entry.name)).collect())
}
