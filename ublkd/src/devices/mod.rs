//! The open devices, and opening, sealing, rebasing and closing them.
//!
//! Operations on one name take turns. Nothing else waits: the table is locked only for lookups.

mod recovery;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use aenv_daemon::log;
use aenv_layerstore::{Access, Pointer};
use aenv_overlaybd::Disk;
use parking_lot::{Condvar, Mutex, RwLock};

use crate::cache::Cache;
use crate::device::{Content, Device};
use crate::link::Shared;
use crate::record::DeviceRecord;
use crate::{DeviceSpec, Error, Fault, FaultKind, Frontend, hold, ublk};

#[derive(Clone)]
struct Entry {
    record: Arc<DeviceRecord>,
    device: Arc<Device>,
}

#[derive(Default)]
struct Table {
    by_name: BTreeMap<String, Entry>,
    /// The devices served through FUSE.
    by_inode: HashMap<u64, Arc<Device>>,
    /// The name of the device that has each upper layer.
    by_upper: HashMap<PathBuf, String>,
}

#[derive(Default)]
struct Turns {
    taken: HashSet<String>,
    stopping: bool,
}

pub(crate) struct Devices {
    shared: Arc<Shared>,
    cache: Arc<Cache>,
    table: RwLock<Table>,
    turns: Mutex<Turns>,
    turn_ended: Condvar,
    next_inode: AtomicU64,
    /// The inodes of the devices that could not be recovered.
    broken: Mutex<HashSet<u64>>,
}

impl Devices {
    pub(crate) fn open(&self, spec: DeviceSpec) -> Result<PathBuf, Error> {
        spec.validate()?;
        let name = spec.name.clone();
        let _turn = self.turn(&name)?;
        if let Some(entry) = self.entry(&name) {
            // The lower layers are not compared: seals have added to them.
            let essence = |it: &DeviceSpec| (it.size, it.upper.clone(), it.frontend, it.role);
            if essence(&entry.device.spec) != essence(&spec) {
                let problem = "it is open with another size, upper layer, frontend or role";
                return Err(Error::refused(&name, problem));
            }
            return self.path(&entry);
        }
        for path in spec.lowers.iter().chain(&spec.upper) {
            self.check_path(&name, path)?;
        }
        if let Some(other) =
            spec.upper.as_ref().and_then(|upper| self.table.read().by_upper.get(upper).cloned())
        {
            let problem = format!("its upper layer belongs to {other:?}");
            return Err(Error::refused(&name, problem));
        }

        let lowers = self.cache.stack(&name, &spec.lowers)?;
        let content = match &spec.upper {
            Some(upper) => Content::Writable(Disk::create(lowers, upper, spec.size)?.into()),
            None => Content::ReadOnly(lowers.into()),
        };
        let inode = self.next_inode.fetch_add(1, Ordering::Relaxed);
        let device = Arc::new(Device::new(spec.clone(), inode, content));
        let mut record = DeviceRecord::new(&self.shared.dir, spec, inode);
        if let Err(error) = self.publish(&mut record, &device) {
            self.dismantle(&record).unwrap_or_else(log);
            return Err(error);
        }
        self.path(&self.insert(record, device))
    }

    fn publish(&self, record: &mut DeviceRecord, device: &Arc<Device>) -> Result<(), Error> {
        if record.spec.frontend == Frontend::Ublk {
            record.ublk_id = Some(ublk::add(self.shared.lock.owner_tag(), device.clone())?);
        }
        record.save(&self.shared.dir)
    }

    pub(crate) fn seal(&self, name: &str, layer: &Path) -> Result<(), Error> {
        self.check_path(name, layer)?;
        let _turn = self.turn(name)?;
        let Entry { record, device } = self.entry(name).ok_or_else(|| Error::UnknownDevice(name.into()))?;
        if record.sealed.iter().any(|sealed| sealed == layer) {
            return Ok(());
        }
        let (disk, upper) = match (&device.content, &device.spec.upper) {
            (Content::Writable(disk), Some(upper)) => (disk, upper),
            (Content::Broken, _) => return Err(Error::Broken(name.into())),
            _ => return Err(Error::refused(name, "it has no upper layer to seal")),
        };
        if layer.symlink_metadata().is_ok() {
            return Err(Error::refused(name, format!("{} exists already", layer.display())));
        }
        device.ready()?;
        record.save_sealing(&self.shared.dir, upper, layer)?;
        let stack = disk.seal(layer)?;
        let mut record = DeviceRecord::clone(&record);
        record.sealed.push(layer.into());
        self.cache.offer(layer, stack);
        self.insert(record, device.clone());
        Ok(())
    }

    pub(crate) fn rebase(&self, name: &str, lowers: &[PathBuf]) -> Result<(), Error> {
        lowers.iter().try_for_each(|path| self.check_path(name, path))?;
        let _turn = self.turn(name)?;
        let Entry { record, device } = self.entry(name).ok_or_else(|| Error::UnknownDevice(name.into()))?;
        if matches!(device.content, Content::Broken) {
            return Err(Error::Broken(name.into()));
        }
        let record = record.rebased(lowers).ok_or_else(|| match lowers.last() {
            Some(top) => Error::refused(name, format!("{} is not one of its layers", top.display())),
            None => Error::refused(name, "a rebase needs at least one layer"),
        })?;
        let stack = self.cache.stack(name, &record.lowers())?;
        // This also settles the last seal, which the file so far holds only as an intent.
        record.save(&self.shared.dir)?;
        device.rebase(stack);
        self.insert(record, device);
        Ok(())
    }

    /// A device that fails to keeps its files, and holds up no other.
    pub(crate) fn reopen_layers(&self, layers: &[PathBuf]) -> Result<(), Error> {
        let reads = |Entry { record, device }: &Entry| {
            !matches!(device.content, Content::Broken)
                && record.spec.lowers.iter().chain(&record.sealed).any(|it| layers.contains(it))
        };
        let names: Vec<_> = self
            .table
            .read()
            .by_name
            .iter()
            .filter(|(_, it)| reads(it))
            .map(|(name, _)| name.clone())
            .collect();
        let reopen = |name: &String| {
            let _turn = self.turn(name)?;
            let Some(Entry { record, device }) = self.entry(name).filter(reads) else { return Ok(()) };
            self.cache.stack(name, &record.lowers()).map(|stack| device.rebase(stack))
        };
        names.iter().map(reopen).fold(Ok(()), Result::and)
    }

    pub(crate) fn configure(&self, access: Access) -> Result<(), Error> {
        if !self.is_usable(&access.cache_dir) {
            let cause = io::Error::other("it is relative, or inside the daemon's own mount");
            return Err(Error::file("keep a cache in", &access.cache_dir)(cause));
        }
        hold::set_reserve(access.reserved_bytes);
        self.cache.remote.configure(access)
    }

    pub(crate) fn drain(&self, name: &str) -> Result<(), Error> {
        self.entry(name).ok_or_else(|| Error::UnknownDevice(name.into()))?.device.drain()
    }

    pub(crate) fn faults(&self, names: &[String]) -> Vec<Fault> {
        let (failed_digests, mut faults) = (self.cache.remote.failed_digests(), Vec::new());
        for Entry { record, device } in names.iter().filter_map(|name| self.entry(name)) {
            for (digest, at) in &failed_digests {
                let is_it =
                    |path: &PathBuf| matches!(Pointer::read(path), Ok(Some(it)) if it.digest == *digest);
                if record.lowers().iter().any(is_it) {
                    let cause = format!("the origin has sent other bytes than those of the layer {digest}");
                    device.faults.note(&device.spec, FaultKind::Damaged, *at, cause);
                }
            }
            // No request need have met a write-back that failed.
            if let Content::Writable(disk) = &device.content
                && let Err(error) = disk.check_flushes()
            {
                device.note(FaultKind::Io, error);
            }
            faults.extend(device.faults.list(&device.spec));
        }
        faults
    }

    /// The devices that are waiting for remote layers to open.
    pub(crate) fn fetching(&self) -> Vec<String> {
        self.cache.remote.waiting()
    }

    /// Returns the device, so that the caller chooses when to pay for freeing it.
    pub(crate) fn close(&self, name: &str) -> Result<Option<Arc<Device>>, Error> {
        let _turn = self.turn(name)?;
        self.close_in_turn(name)
    }

    /// Waits for the operations under way, and refuses all later ones.
    pub(crate) fn close_all(&self) {
        let mut turns = self.turns.lock();
        turns.stopping = true;
        self.turn_ended.wait_while(&mut turns, |turns| !turns.taken.is_empty());
        drop(turns);
        ublk::at_once(self.names(), |name| self.close_in_turn(name).map(drop).unwrap_or_else(log));
    }

    fn close_in_turn(&self, name: &str) -> Result<Option<Arc<Device>>, Error> {
        let Some(Entry { record, device }) = self.entry(name) else {
            return Ok(None);
        };
        record.mark_closing(&self.shared.dir)?;
        let mut table = self.table.write();
        table.by_name.remove(name);
        table.by_inode.remove(&device.inode);
        device.spec.upper.as_ref().and_then(|upper| table.by_upper.remove(upper));
        drop(table);
        device.close();
        self.dismantle(&record)?;
        Ok(Some(device))
    }

    fn dismantle(&self, record: &DeviceRecord) -> Result<(), Error> {
        let removed = record.ublk_id.map_or(Ok(()), ublk::remove);
        removed.and(record.remove(&self.shared.dir))
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.table.read().by_name.keys().cloned().collect()
    }

    /// In order of name.
    pub(crate) fn all(&self) -> Vec<Arc<Device>> {
        self.table.read().by_name.values().map(|entry| entry.device.clone()).collect()
    }

    pub(crate) fn file_named(&self, name: &str) -> Option<Arc<Device>> {
        self.file(self.entry(name)?.device.inode)
    }

    pub(crate) fn file(&self, inode: u64) -> Option<Arc<Device>> {
        self.table.read().by_inode.get(&inode).cloned()
    }

    fn entry(&self, name: &str) -> Option<Entry> {
        self.table.read().by_name.get(name).cloned()
    }

    fn insert(&self, record: DeviceRecord, device: Arc<Device>) -> Entry {
        let entry = Entry { record: Arc::new(record), device };
        let mut table = self.table.write();
        if entry.device.spec.frontend == Frontend::Fuse {
            table.by_inode.insert(entry.device.inode, entry.device.clone());
        }
        let DeviceSpec { name, upper, .. } = &entry.device.spec;
        table.by_upper.extend(upper.clone().map(|upper| (upper, name.clone())));
        table.by_name.insert(name.clone(), entry.clone());
        entry
    }

    fn path(&self, Entry { record, device }: &Entry) -> Result<PathBuf, Error> {
        match (&device.content, device.spec.frontend, record.ublk_id) {
            (Content::Broken, ..) | (_, Frontend::Ublk, None) => Err(Error::Broken(device.spec.name.clone())),
            (_, Frontend::Ublk, Some(id)) => Ok(ublk::path(id)),
            (_, Frontend::Fuse, _) => Ok(self.shared.dir.mount().join(&device.spec.name)),
        }
    }

    fn is_usable(&self, path: &Path) -> bool {
        path.is_absolute() && !path.starts_with(self.shared.dir.mount())
    }

    fn check_path(&self, name: &str, path: &Path) -> Result<(), Error> {
        if self.is_usable(path) {
            return Ok(());
        }
        let problem = format!("{} is relative, or inside the daemon's own mount", path.display());
        Err(Error::refused(name, problem))
    }

    fn turn(&self, name: &str) -> Result<impl Drop, Error> {
        let mut turns = self.turns.lock();
        self.turn_ended.wait_while(&mut turns, |turns| turns.taken.contains(name));
        if turns.stopping {
            return Err(Error::refused(name, "the block daemon is shutting down"));
        }
        turns.taken.insert(name.into());
        Ok(scopeguard::guard(self, move |devices| {
            devices.turns.lock().taken.remove(name);
            devices.turn_ended.notify_all();
        }))
    }
}
