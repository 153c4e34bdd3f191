//! The node's saved kernels: guests that have booted, and have yet to read a disk.
//!
//! They are a cache, of which the journal knows nothing. Each has a directory, `RECIPE.VCPUS.MIB.DISKS.OP`, with
//! files that are named as layers are. Its VMM's state is written last and removed first, so one that has it is whole.
//! A *retired* one serves no more starts, and goes once the last device that reads it has closed.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use aenv_fs::unless_missing;
use aenv_statemachine::{Backoff, Disk, Image, LayerId, Machine, Memory, OpId, Part, Retry, SnapshotId};
use aenv_vmm::{BOOT_ARGUMENTS, Stamp};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::Notify;

use super::{Executor, stamp, vm::twin};
use crate::{blocking, engine::now};

/// To be raised by a change to a VMM's devices or arguments that the stamp does not show.
const VERSION: u32 = 1;
/// How many are kept that no template or sandbox has a link to. The others take no space of their own.
const MOST_UNSHARED: usize = 4;
const COLLECT_EVERY: Duration = Duration::from_secs(10);

/// A fingerprint of what a guest boots from.
pub(crate) fn kernel_recipe<'a>(
    initramfs: &[u8],
    files: impl Iterator<Item = &'a PathBuf>,
) -> io::Result<[u8; 32]> {
    let words = format!("{VERSION} {} {BOOT_ARGUMENTS}", env!("CARGO_PKG_VERSION"));
    let mut hash = Sha256::new().chain_update(words).chain_update(initramfs);
    for file in files {
        let file = file.metadata()?;
        hash.update(format!(" {} {}.{}", file.len(), file.mtime(), file.mtime_nsec()));
    }
    Ok(hash.finalize().into())
}

/// What a booted kernel has seen of its machine, and cannot be told anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    vcpus: u32,
    memory_mib: u32,
    disks: usize,
}

impl Shape {
    pub(super) fn of(image: &Image) -> Self {
        let Machine { vcpus, memory_mib } = image.machine;
        Self { vcpus, memory_mib, disks: image.disks.len() }
    }

    /// What it boots as: its disks have no size.
    pub(super) fn blank(self) -> Image {
        let (Self { vcpus, memory_mib, disks }, disk) = (self, Disk { bytes: 0, layers: Vec::new() });
        Image { machine: Machine { vcpus, memory_mib }, disks: vec![disk; disks], memory: None }
    }
}

/// A directory's name.
#[derive(Clone, Debug, PartialEq, derive_more::Display)]
#[display("{recipe}.{}.{}.{}.{op}", shape.vcpus, shape.memory_mib, shape.disks)]
pub(super) struct Name {
    pub(super) recipe: String,
    pub(super) shape: Shape,
    /// Each making has its own, so that no two share the name of a device.
    pub(super) op: OpId,
}

impl Name {
    fn parse(text: &str) -> Option<Self> {
        let [recipe, vcpus, memory_mib, disks, op] = text.split('.').collect::<Vec<_>>()[..] else {
            return None;
        };
        let shape = Shape {
            vcpus: vcpus.parse().ok()?,
            memory_mib: memory_mib.parse().ok()?,
            disks: disks.parse().ok()?,
        };
        Some(Self { recipe: recipe.into(), shape, op: op.parse().ok()? })
    }
}

pub(super) struct SavedKernel {
    pub(super) name: Name,
    pub(super) dir: PathBuf,
    /// Its memory's files are in `dir`.
    pub(super) image: Image,
}

impl SavedKernel {
    /// What its standbys go by.
    pub(super) fn template(&self) -> SnapshotId {
        twin(self.name.op)
    }

    pub(super) fn file(&self, layer: LayerId) -> PathBuf {
        self.dir.join(layer.to_string())
    }

    pub(super) fn vm_state(&self) -> PathBuf {
        self.file(self.name.op.layer(Part::VmState))
    }

    fn is_shared(&self) -> bool {
        self.file(self.name.op.kernel_layer()).metadata().is_ok_and(|file| file.nlink() > 1)
    }
}

#[derive(Default)]
struct Known {
    /// What the last node left, least recently used first, until it has been looked at.
    found: Vec<Name>,
    /// Least recently used first.
    usable: Vec<Arc<SavedKernel>>,
    retired: Vec<Arc<SavedKernel>>,
    /// Held while one is made, so that a burst of first starts has one boot.
    turns: HashMap<Shape, Arc<tokio::sync::Mutex<()>>>,
    /// The shapes whose kernel could not be made or used.
    rests: HashMap<Shape, Backoff>,
}

pub(super) struct Kernels {
    dir: PathBuf,
    known: Mutex<Known>,
    changed: Notify,
}

impl Kernels {
    pub(super) fn open(dir: PathBuf) -> Self {
        let mut entries = Vec::from_iter(fs::read_dir(&dir).into_iter().flatten().flatten());
        entries.sort_by_cached_key(|entry| entry.metadata().and_then(|it| it.modified()).ok());
        let found = entries.iter().filter_map(|entry| Name::parse(entry.file_name().to_str()?)).collect();
        Self { dir, known: Mutex::new(Known { found, ..Known::default() }), changed: Notify::new() }
    }

    /// `stamp` is that of the guest as it will be restored.
    pub(super) fn describe(&self, name: Name, stamp: &Stamp) -> Arc<SavedKernel> {
        let op = name.op;
        let layers = stamp.has_modules().then(|| op.modules_layer()).into_iter().chain([op.kernel_layer()]);
        let (vm_state, vmm) = (op.layer(Part::VmState), stamp::journalled(stamp.clone()));
        let image =
            Image { memory: Some(Memory { layers: layers.collect(), vm_state, vmm }), ..name.shape.blank() };
        Arc::new(SavedKernel { dir: self.dir.join(name.to_string()), name, image })
    }

    pub(super) fn usable(&self) -> Vec<Arc<SavedKernel>> {
        self.known.lock().usable.clone()
    }

    /// Retires those that were made of anything else than `recipe`.
    fn review(&self, recipe: Option<&str>, stamp: &Stamp) {
        let Known { found, usable, retired, .. } = &mut *self.known.lock();
        for kernel in found.drain(..).map(|name| self.describe(name, stamp)) {
            if kernel.vm_state().exists() { usable.push(kernel) } else { retired.push(kernel) }
        }
        retired.extend(usable.extract_if(.., |it| Some(&*it.name.recipe) != recipe));
    }

    /// Counts as a use of it.
    pub(super) fn find(&self, shape: Shape) -> Option<Arc<SavedKernel>> {
        let usable = &mut self.known.lock().usable;
        let kernel = usable.remove(usable.iter().position(|it| it.name.shape == shape)?);
        usable.push(kernel.clone());
        // The order only has to outlast the node roughly.
        let _ = File::open(&kernel.dir).and_then(|dir| dir.set_modified(SystemTime::now()));
        Some(kernel)
    }

    pub(super) fn turn_to_make(&self, shape: Shape) -> Arc<tokio::sync::Mutex<()>> {
        let turns = &mut self.known.lock().turns;
        turns.retain(|_, turn| Arc::strong_count(turn) > 1);
        turns.entry(shape).or_default().clone()
    }

    pub(super) fn is_resting(&self, shape: Shape) -> bool {
        self.known.lock().rests.get(&shape).is_some_and(|rest| !rest.is_over(now()))
    }

    pub(super) fn add(&self, kernel: Arc<SavedKernel>) {
        self.known.lock().usable.push(kernel);
        self.changed.notify_one();
    }

    pub(super) fn has_served(&self, kernel: &SavedKernel) {
        self.known.lock().rests.remove(&kernel.name.shape);
    }

    /// Retires one that could not be made or used. Its shape boots for a while.
    pub(super) fn give_up(&self, kernel: Arc<SavedKernel>) {
        // If this fails, the next node tries it once more.
        let _ = fs::remove_file(kernel.vm_state());
        let Known { usable, retired, rests, .. } = &mut *self.known.lock();
        if retired.iter().all(|it| it.name != kernel.name) {
            let shape = kernel.name.shape;
            rests.insert(shape, Retry::COSTLY.back_off(rests.get(&shape).copied(), now()));
            usable.retain(|it| it.name != kernel.name);
            retired.push(kernel);
            self.changed.notify_one();
        }
    }

    /// Retires all but the `most` latest of the unshared. Returns the retired ones that nothing is about to open.
    fn trim(&self, most: usize) -> Vec<Arc<SavedKernel>> {
        let Known { usable, retired, .. } = &mut *self.known.lock();
        let unshared = Vec::from_iter(usable.iter().filter(|it| !it.is_shared()).map(|it| it.name.op));
        let surplus = &unshared[..unshared.len().saturating_sub(most)];
        retired.extend(usable.extract_if(.., |it| surplus.contains(&it.name.op)));
        retired.iter().filter(|it| Arc::strong_count(it) == 1).cloned().collect()
    }

    fn remove(&self, kernel: &SavedKernel) -> io::Result<()> {
        unless_missing(fs::remove_file(kernel.vm_state()))?;
        unless_missing(fs::remove_dir_all(&kernel.dir))?;
        self.known.lock().retired.retain(|it| it.name != kernel.name);
        Ok(())
    }
}

impl Executor {
    /// What a kernel that is saved now is made of, and its stamp. QEMU may be upgraded under a running node.
    pub(super) fn review_kernels(&self) -> Option<(String, Stamp)> {
        let stamp = self.host.booter().prebooted().stamp;
        let words = format!("{} {} {}", stamp.kind, stamp.version, stamp.cpu);
        let hash = |recipe| Sha256::new().chain_update(recipe).chain_update(words).finalize();
        let recipe = self.boot.recipe.map(|recipe| hex::encode(&hash(recipe)[..16]));
        self.kernels.review(recipe.as_deref(), &stamp);
        recipe.map(|recipe| (recipe, stamp))
    }

    /// Removes the stale and the surplus, for as long as the node runs.
    pub(crate) async fn collect_kernels(self: Arc<Self>) {
        while !self.engine.has_ended() {
            self.review_kernels();
            for kernel in self.kernels.trim(if self.is_short_of_disk() { 0 } else { MOST_UNSHARED }) {
                // The block daemon opens a device's layers again when it restarts.
                let (op, devices) = (kernel.name.op.to_string(), self.block.daemon().client.list().await);
                let executor = self.clone();
                if devices.is_ok_and(|names| !names.iter().any(|name| name.starts_with(&op)))
                    && let Err(error) = blocking(move || executor.kernels.remove(&kernel)).await
                {
                    tracing::warn!(%error, "cannot remove a saved kernel");
                }
            }
            let _ = tokio::time::timeout(COLLECT_EVERY, self.kernels.changed.notified()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp() -> Stamp {
        Stamp { kind: "test-prebooted".into(), version: "1".into(), cpu: "none".into() }
    }

    fn shape(disks: usize) -> Shape {
        Shape { vcpus: 1, memory_mib: 128, disks }
    }

    fn write(kernels: &Kernels, recipe: &str, disks: usize) -> Arc<SavedKernel> {
        let name = Name { recipe: recipe.into(), shape: shape(disks), op: crate::secrets::new_id() };
        let kernel = kernels.describe(name, &stamp());
        fs::create_dir(&kernel.dir).unwrap();
        kernel.image.layers().for_each(|layer| fs::write(kernel.file(layer), "").unwrap());
        kernel
    }

    fn going(kernels: &Kernels, most: usize) -> Vec<usize> {
        let mut disks = Vec::from_iter(kernels.trim(most).iter().map(|it| it.name.shape.disks));
        disks.sort_unstable();
        disks
    }

    #[test]
    fn next_node_uses_only_what_is_whole_and_of_its_own_recipe() {
        let dir = tempfile::tempdir().unwrap();
        let last = Kernels::open(dir.path().into());
        let [whole, torn, _] =
            [("now", 1), ("now", 2), ("then", 3)].map(|(it, disks)| write(&last, it, disks));
        fs::remove_file(torn.vm_state()).unwrap();
        let kernels = Kernels::open(dir.path().into());
        kernels.review(Some("now"), &stamp());
        assert_eq!(kernels.find(shape(1)).unwrap().image, whole.image);
        assert!(kernels.find(shape(2)).is_none() && kernels.find(shape(3)).is_none());
        assert_eq!(going(&kernels, 9), [2, 3]);
    }

    #[test]
    fn least_recently_used_goes_unless_a_template_shares_it_or_a_start_has_it() {
        let dir = tempfile::tempdir().unwrap();
        let kernels = Kernels::open(dir.path().into());
        (1..=4).for_each(|disks| kernels.add(write(&kernels, "now", disks)));
        let [shared, starting, ..] = [1, 4, 3, 2].map(|disks| kernels.find(shape(disks)).unwrap());
        fs::hard_link(shared.file(shared.name.op.kernel_layer()), dir.path().join("layer")).unwrap();
        assert_eq!(going(&kernels, 1), [3]);
        drop(starting);
        assert_eq!(going(&kernels, 1), [3, 4]);
        assert!(kernels.find(shape(1)).is_some() && kernels.find(shape(2)).is_some());
    }
}
