//! Layers whose path holds a [`Pointer`], read on demand.
//!
//! ```text
//! Layer -> Remote -> Blob -> Memory, Cache -- miss --> Flights -> peers, else Origins -> registry, repository
//!            |        ^ ^
//!         read-ahead -+ +- background: fill, and checks of whole blobs
//! ```
//!
//! Everything is synchronous, and a miss is fetched on the reader's own thread. No thread, runtime
//! or directory exists before the first remote read.

mod ahead;
mod background;
mod blob;
mod cache;
mod chunk;
mod flight;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod keeper;
mod memory;
mod origins;
mod peers;
mod remote;
#[cfg(test)]
mod tests;

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use aenv_oci::Digest;
use aenv_overlaybd::{Error, Layer, Source, Stack};
use parking_lot::{Mutex, RwLock, RwLockUpgradableReadGuard};

pub use self::keeper::Keeper;
use self::{cache::Cache, flight::Flights, memory::Memory, origins::Origins, remote::Remote};
use crate::{
    Access, Pointer,
    packed::{self, Packed, Remotes},
    peers::PeerClient,
};

/// How long a read waits for an origin that is out of reach, before it fails as `HostUnreachable`.
/// One that gets other bytes than the layer's fails as `InvalidData`.
const PATIENCE: Duration = Duration::from_secs(60);
/// The same for the block daemon, which asks again for as long as somebody still wants the bytes.
const SHORT_PATIENCE: Duration = Duration::from_secs(10);
/// How many remote layers one caller opens at a time.
const OPENERS: usize = 16;

/// Opens layers and pointers alike. Every call blocks. Clones share everything.
#[derive(Clone)]
pub struct Lazy(Arc<Shared>);

struct Shared {
    setup: RwLock<Arc<Setup>>,
    /// For how long an outage is waited out. A single request may take longer.
    outage_patience: Duration,
    memory: Memory,
    flights: Flights,
    background: Mutex<background::Work>,
    /// Requests that read-ahead has under way.
    reading_ahead: AtomicUsize,
}

/// What follows from an [`Access`].
struct Setup {
    access: Access,
    origins: Arc<Origins>,
    cache: Arc<Cache>,
    peer_client: Option<PeerClient>,
}

impl Setup {
    fn new(access: Access, origins: Arc<Origins>, cache: Arc<Cache>) -> Arc<Self> {
        Arc::new(Self { peer_client: access.peers.clone().map(PeerClient::new), access, origins, cache })
    }
}

impl Shared {
    fn setup(&self) -> Arc<Setup> {
        self.setup.read().clone()
    }
}

impl Lazy {
    /// For the one process that writes to the cache directory. It lists what is there, and brings
    /// that within the bound.
    pub fn caching(access: Access) -> io::Result<Self> {
        let cache = Cache::writer(&access.cache_dir, access.cache_bytes)?;
        Ok(Self::with_patience(access, cache, PATIENCE, SHORT_PATIENCE))
    }

    /// For any other process: it uses the cached chunks, and keeps the others only in memory.
    pub fn reading(access: Access) -> Self {
        let cache = Cache::reader(&access.cache_dir);
        Self::new(access, cache, PATIENCE)
    }

    fn new(access: Access, cache: Cache, patience: Duration) -> Self {
        Self::with_patience(access, cache, patience, patience)
    }

    fn with_patience(access: Access, cache: Cache, patience: Duration, outage_patience: Duration) -> Self {
        let origins = Arc::new(Origins::new(&access, patience));
        Self(Arc::new(Shared {
            setup: Setup::new(access, origins, cache.into()).into(),
            outage_patience,
            memory: Memory::default(),
            flights: Flights::default(),
            background: Mutex::default(),
            reading_ahead: 0.into(),
        }))
    }

    /// Applies new settings, also to the layers that are open. A lower bound holds on return.
    pub fn reconfigure(&self, access: Access) -> io::Result<()> {
        let old = self.0.setup.upgradable_read();
        let cache = if !old.cache.is_writer() {
            Cache::reader(&access.cache_dir).into()
        } else if access.cache_dir == old.access.cache_dir {
            old.cache.set_bound(access.cache_bytes);
            old.cache.clone()
        } else {
            Cache::writer(&access.cache_dir, access.cache_bytes)?.into()
        };
        let origins = match old.origins.serves(&access) {
            true => old.origins.clone(),
            false => Origins::new(&access, old.origins.patience).into(),
        };
        *RwLockUpgradableReadGuard::upgrade(old) = Setup::new(access, origins, cache);
        background::fill_all(&self.0);
        Ok(())
    }

    /// The open layers that have failed their digest after reads of them had succeeded, and when.
    pub fn failed_digests(&self) -> Vec<(Digest, Instant)> {
        let blobs = background::open_blobs(&self.0);
        blobs.iter().filter_map(|blob| Some((blob.pointer.digest, (*blob.failed_at.lock())?))).collect()
    }

    /// The layer that `path` holds or points to.
    pub fn layer(&self, path: &Path) -> Result<Layer, Error> {
        self.layer_in(LayerFile::open(path)?)
    }

    /// Like [`Lazy::layer`]. The layer keeps the file open, be it a pointer or not.
    pub fn layer_in(&self, mut file: LayerFile) -> Result<Layer, Error> {
        match file.pointer.take() {
            Some(pointer) => Layer::from_source(file.path, self.remote(pointer, file.file)),
            None => file.into_local_layer(self.clone().into()),
        }
    }

    /// The bytes that `pointer`, which is in `file`, stands for.
    pub(crate) fn remote(&self, pointer: Pointer, file: File) -> impl Source + use<> {
        Remote::open(&self.0, pointer, file)
    }

    /// The layers at `paths`, lowest first. Remote ones are opened in parallel.
    pub fn stack(&self, paths: &[PathBuf]) -> Result<Stack, Error> {
        let files = paths.iter().map(|path| LayerFile::open(path)).collect::<Result<_, _>>()?;
        let layers = LayerFile::open_all(files, |file| self.layer_in(file).map(Arc::new))?;
        Ok(Stack::default().with_layers(&layers))
    }
}

/// The file that was at a layer's path when it was opened. The path may since name another.
#[derive(Debug)]
pub struct LayerFile {
    pub path: PathBuf,
    pub file: File,
    /// What the file holds, unless that is the layer itself.
    pub pointer: Option<Pointer>,
    pub is_packed: bool,
}

impl LayerFile {
    /// Opens the file, and reads it if it is a pointer. It fetches nothing.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = aenv_overlaybd::open_file(path)?;
        let failed = |cause| Error::Open { path: path.into(), cause };
        let pointer = Pointer::from_reader(&file).map_err(failed)?;
        let is_packed = packed::unpacked_size(&file).map_err(failed)?.is_some();
        Ok(Self { path: path.into(), file, pointer, is_packed })
    }

    /// Whether the layer's bytes are elsewhere.
    pub fn is_pointer(&self) -> bool {
        self.pointer.is_some()
    }

    /// The layer in the file itself, which fails for a pointer. `remotes` is for a packed one's bases.
    pub fn into_local_layer(self, remotes: Remotes) -> Result<Layer, Error> {
        if !self.is_packed {
            return Layer::from_source(self.path, self.file);
        }
        match Packed::open(&self.path, self.file, remotes) {
            Ok(packed) => Layer::from_source(self.path, packed),
            Err(cause) => Err(Error::Open { path: self.path, cause }),
        }
    }

    /// Applies `open` to each of `files`, on as many threads as their pointers make worthwhile.
    /// The results keep their order. After a failure no more files are begun.
    pub fn open_all<T: Send + Sync, E: Send + Sync>(
        files: Vec<Self>,
        open: impl Fn(Self) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let threads = files.iter().filter(|file| file.is_pointer()).count().min(OPENERS);
        let results: Vec<OnceLock<Result<T, E>>> = files.iter().map(|_| OnceLock::new()).collect();
        let queue = Mutex::new(files.into_iter().zip(&results));
        let failed = AtomicBool::new(false);
        let next = || (!failed.load(Ordering::Relaxed)).then(|| queue.lock().next()).flatten();
        let work = || {
            while let Some((file, result)) = next() {
                failed.fetch_or(result.get_or_init(|| open(file)).is_err(), Ordering::Relaxed);
            }
        };
        thread::scope(|scope| {
            for _ in 1..threads {
                // If it fails, the threads there are get through the queue.
                let _ = thread::Builder::new().name("lazy-open".into()).spawn_scoped(scope, work);
            }
            work();
        });
        drop(queue);
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }
}
