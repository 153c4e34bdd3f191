//! Shares open layers and merged indexes between devices, for as long as any device uses them.
//!
//! Files are told apart by inode, since a path may come to name another layer. An open layer
//! keeps its inode from being used again.

use std::collections::HashMap;
use std::fs;
use std::hash::Hash;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use aenv_overlaybd::{Layer, Stack};
use parking_lot::Mutex;

use crate::Error;

type FileId = (u64, u64);
type Slot<V> = Arc<Mutex<Weak<V>>>;

fn identify(path: &Path) -> Result<FileId, Error> {
    let file = fs::metadata(path).map_err(Error::file("open", path))?;
    Ok((file.dev(), file.ino()))
}

fn identify_all(paths: &[PathBuf]) -> Result<Vec<FileId>, Error> {
    paths.iter().map(|path| identify(path)).collect()
}

/// Callers with one key wait for one load. Callers with different keys do not wait.
struct WeakMap<K, V>(Mutex<HashMap<K, Slot<V>>>);

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V> WeakMap<K, V> {
    fn get_or_load(&self, key: K, load: impl FnOnce() -> Result<Arc<V>, Error>) -> Result<Arc<V>, Error> {
        let mut slots = self.0.lock();
        if slots.len() == slots.capacity() {
            slots.retain(|_, slot| Arc::strong_count(slot) > 1 || slot.lock().strong_count() > 0);
        }
        let slot = slots.entry(key).or_default().clone();
        drop(slots);

        let mut slot = slot.lock();
        let value = slot.upgrade().map_or_else(load, Ok)?;
        *slot = Arc::downgrade(&value);
        Ok(value)
    }
}

#[derive(Default)]
pub(crate) struct Cache {
    layers: WeakMap<FileId, Layer>,
    stacks: WeakMap<Vec<FileId>, Stack>,
}

impl Cache {
    pub(crate) fn stack(&self, paths: &[PathBuf]) -> Result<Arc<Stack>, Error> {
        let ids = identify_all(paths)?;
        self.stacks.get_or_load(ids.clone(), || {
            let base = self.longest_prefix(&ids).unwrap_or_default();
            let missing = paths.iter().zip(&ids).skip(base.layers().len());
            let layers = missing
                .map(|(path, &id)| self.layers.get_or_load(id, || Ok(Arc::new(Layer::open(path)?))))
                .collect::<Result<Vec<_>, _>>()?;
            Ok(Arc::new(base.with_layers(&layers)))
        })
    }

    /// Offers the stack that a seal made, which is what the forks of that disk will ask for.
    pub(crate) fn offer(&self, paths: &[PathBuf], stack: Arc<Stack>) {
        // If a file is gone, nobody can ask for this stack.
        let Ok(ids) = identify_all(paths) else { return };
        if let Some((&id, top)) = ids.last().zip(stack.layers().last()) {
            let _ = self.layers.get_or_load(id, || Ok(top.clone()));
        }
        let _ = self.stacks.get_or_load(ids, || Ok(stack));
    }

    fn longest_prefix(&self, ids: &[FileId]) -> Option<Arc<Stack>> {
        let stacks = self.stacks.0.lock();
        (1..ids.len()).rev().find_map(|len| stacks.get(&ids[..len])?.try_lock()?.upgrade())
    }
}
