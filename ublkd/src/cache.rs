//! Shares open layers and merged indexes between devices, for as long as any device uses them.
//!
//! Files are told apart by inode, since a path may come to name another file at any moment: a
//! pointer or a packed file in place of its layer, or a merged layer in place of its top. An open layer keeps its
//! inode from being used again. Stacks are told apart by the layers that they hold.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::hash::Hash;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use aenv_layerstore::{lazy::LayerFile, packed::Remotes};
use aenv_overlaybd::{Layer, Stack};
use parking_lot::Mutex;

use crate::Error;
use crate::remote::{ORIGIN_PAUSE, Remote};

/// How long opening layers waits for their origin. A client is waiting for the start that needs them.
const OPEN_PATIENCE: Duration = Duration::from_secs(60);

type FileId = (u64, u64);
/// A stack's height and the address of its top layer. Two stacks may have the same.
type StackHint = (usize, usize);
type Slot<V> = Arc<Mutex<Weak<V>>>;

fn identify(file: &Metadata) -> FileId {
    (file.dev(), file.ino())
}

fn hint(layers: &[Arc<Layer>]) -> StackHint {
    (layers.len(), layers.last().map_or(0, |top| Arc::as_ptr(top).addr()))
}

fn consists_of(stack: &Stack, layers: &[Arc<Layer>]) -> bool {
    stack.layers().iter().map(Arc::as_ptr).eq(layers.iter().map(Arc::as_ptr))
}

/// Callers with one key wait for one load. Callers with different keys do not wait.
struct WeakMap<K, V>(Mutex<HashMap<K, Slot<V>>>);

impl<K: Hash + Eq, V> WeakMap<K, V> {
    /// Does not wait for a load that is under way.
    fn peek(&self, key: &K) -> Option<Arc<V>> {
        self.0.lock().get(key)?.try_lock()?.upgrade()
    }

    /// Keeps and returns what `choose` makes of the present value.
    fn settle<E>(
        &self,
        key: K,
        choose: impl FnOnce(Option<Arc<V>>) -> Result<Arc<V>, E>,
    ) -> Result<Arc<V>, E> {
        let mut slots = self.0.lock();
        if slots.len() == slots.capacity() {
            slots.retain(|_, slot| Arc::strong_count(slot) > 1 || slot.lock().strong_count() > 0);
            // Otherwise a map that stays nearly full would be swept at every call.
            let live = slots.len();
            slots.reserve(live);
        }
        let slot = slots.entry(key).or_default().clone();
        drop(slots);

        let mut slot = slot.lock();
        let value = choose(slot.upgrade())?;
        *slot = Arc::downgrade(&value);
        Ok(value)
    }
}

pub(crate) struct Cache {
    pub(crate) remote: Arc<Remote>,
    layers: WeakMap<FileId, Layer>,
    stacks: WeakMap<StackHint, Stack>,
}

/// A chain whose files are open. Nothing has been fetched yet.
pub(crate) struct Chain {
    /// `None` stands for the next of `files`.
    layers: Vec<Option<Arc<Layer>>>,
    files: Vec<LayerFile>,
}

impl Chain {
    /// Whether loading it may have to wait for an origin.
    pub(crate) fn is_remote(&self) -> bool {
        self.files.iter().any(LayerFile::is_pointer)
    }
}

impl Cache {
    pub(crate) fn new(remote: Remote) -> Self {
        Self { remote: remote.into(), layers: WeakMap(Mutex::default()), stacks: WeakMap(Mutex::default()) }
    }

    /// The stack of `paths`, for the device `name`.
    pub(crate) fn stack(&self, name: &str, paths: &[PathBuf]) -> Result<Arc<Stack>, Error> {
        let started = Instant::now();
        loop {
            match self.load(name, self.chain(paths)?) {
                Err(error) if error.is_outage() && started.elapsed() < OPEN_PATIENCE => {
                    let _waiting = self.remote.wait_as(name);
                    thread::sleep(ORIGIN_PAUSE);
                }
                stack => return stack,
            }
        }
    }

    pub(crate) fn chain(&self, paths: &[PathBuf]) -> Result<Chain, Error> {
        let mut chain = Chain { layers: Vec::new(), files: Vec::new() };
        for path in paths {
            let layer = self.layers.peek(&identify(&fs::metadata(path).map_err(Error::file("open", path))?));
            if layer.is_none() {
                chain.files.push(LayerFile::open(path)?);
            }
            chain.layers.push(layer);
        }
        Ok(chain)
    }

    pub(crate) fn load(&self, name: &str, chain: Chain) -> Result<Arc<Stack>, Error> {
        let _waiting = chain.is_remote().then(|| self.remote.wait_as(name));
        let mut loaded = LayerFile::open_all(chain.files, |file| self.layer(file))?.into_iter();
        let layers: Vec<_> = chain.layers.into_iter().filter_map(|it| it.or_else(|| loaded.next())).collect();
        self.stacks.settle(hint(&layers), |present| {
            Ok(present.filter(|stack| consists_of(stack, &layers)).unwrap_or_else(|| {
                let base = self.longest_prefix(&layers).unwrap_or_default();
                Arc::new(base.with_layers(&layers[base.layers().len()..]))
            }))
        })
    }

    fn layer(&self, file: LayerFile) -> Result<Arc<Layer>, Error> {
        let id = identify(&file.file.metadata().map_err(Error::file("open", &file.path))?);
        self.layers.settle(id, |present| match present {
            Some(layer) => Ok(layer),
            None if file.is_pointer() => Ok(self.remote.lazy(&file.path)?.layer_in(file)?.into()),
            None => {
                let remote = self.remote.clone();
                let remotes = Remotes::new(move |base| remote.lazy(base).map_err(std::io::Error::other));
                Ok(file.into_local_layer(remotes)?.into())
            }
        })
    }

    /// Offers the stack that a seal into `layer` made, which is what that disk's forks will ask for.
    pub(crate) fn offer(&self, layer: &Path, stack: Arc<Stack>) {
        // If the file is gone, nobody can ask for this stack.
        let Some((file, top)) = fs::metadata(layer).ok().zip(stack.layers().last()) else { return };
        let _ = self.layers.settle(identify(&file), |_| Ok::<_, ()>(top.clone()));
        let _ = self.stacks.settle(hint(stack.layers()), |_| Ok::<_, ()>(stack));
    }

    fn longest_prefix(&self, layers: &[Arc<Layer>]) -> Option<Arc<Stack>> {
        let mut prefixes = (1..layers.len()).rev().map(|len| &layers[..len]);
        prefixes.find_map(|prefix| self.stacks.peek(&hint(prefix)).filter(|it| consists_of(it, prefix)))
    }
}
