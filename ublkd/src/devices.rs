//! The open devices, and opening, sealing and closing them.
//!
//! Operations on one name take turns. Nothing else waits: the table is locked only for lookups.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use aenv_overlaybd::Disk;
use parking_lot::{Condvar, Mutex, RwLock};
use rustix::time::{ClockId, clock_gettime};

use crate::cache::Cache;
use crate::device::{Content, Device};
use crate::link::Shared;
use crate::log::log;
use crate::record::{self, Record};
use crate::{DeviceSpec, Error, Frontend, ublk};

#[derive(Clone)]
struct Entry {
    record: Arc<Record>,
    device: Arc<Device>,
}

#[derive(Default)]
struct Table {
    by_name: BTreeMap<String, Entry>,
    /// The devices served through FUSE.
    by_inode: HashMap<u64, Arc<Device>>,
}

#[derive(Default)]
struct Turns {
    taken: HashSet<String>,
    stopping: bool,
}

pub(crate) struct Devices {
    shared: Arc<Shared>,
    cache: Cache,
    table: RwLock<Table>,
    turns: Mutex<Turns>,
    turn_ended: Condvar,
    next_inode: AtomicU64,
    /// The inodes of the devices that could not be recovered.
    broken: Mutex<HashSet<u64>>,
}

struct Turn<'a>(&'a Devices, &'a str);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.turns.lock().taken.remove(self.1);
        self.0.turn_ended.notify_all();
    }
}

impl Devices {
    /// Reopens what the last server had open. A device that fails to does not hold up the others.
    pub(crate) fn recover(shared: Arc<Shared>) -> Result<Self, Error> {
        // The kernel may remember any inode of an earlier server. Counting on from the time in
        // nanoseconds stays clear of them all.
        let now = clock_gettime(ClockId::Boottime);
        let first_inode = (now.tv_sec * 1_000_000_000 + now.tv_nsec).unsigned_abs();
        let devices = Self {
            shared,
            cache: Cache::default(),
            table: RwLock::default(),
            turns: Mutex::default(),
            turn_ended: Condvar::new(),
            next_inode: first_inode.into(),
            broken: Mutex::default(),
        };
        for record in record::load(&devices.shared.dir)? {
            let reopened = devices.cache.stack(&record.lowers()).and_then(|lowers| {
                Ok(match &record.spec.upper {
                    Some(upper) => Content::Writable(Disk::reopen(lowers, upper)?.into()),
                    None => Content::ReadOnly(lowers),
                })
            });
            let content = reopened.unwrap_or_else(|error| {
                log(format_args!("device {} is broken: {error}", record.spec.name));
                devices.broken.lock().insert(record.inode);
                Content::Broken
            });
            let device = Device::new(record.spec.clone(), record.inode, content);
            devices.insert(record, Arc::new(device));
        }
        Ok(devices)
    }

    /// Takes the ublk devices over, and removes those that no record names or that cannot go on.
    pub(crate) fn recover_ublk(&self) {
        let mut orphans = ublk::owned_by(self.shared.lock.owner_tag());
        let entries: Vec<Entry> = self.table.read().by_name.values().cloned().collect();
        thread::scope(|scope| {
            for entry in &entries {
                let Some(id) = entry.record.ublk_id else { continue };
                let exists = orphans.remove(&id);
                scope.spawn(move || self.recover_ublk_device(entry, exists.then_some(id)));
            }
        });
        for id in orphans {
            ublk::remove(id).unwrap_or_else(log);
        }
    }

    fn recover_ublk_device(&self, Entry { record, device }: &Entry, id: Option<u32>) {
        if let Some(id) = id {
            let Err(error) = ublk::recover(id, device.clone()) else { return };
            log(format_args!("device {} is broken: {error}", record.spec.name));
            ublk::remove(id).unwrap_or_else(log);
        }
        self.broken.lock().insert(record.inode);
        // The ID is free for another device now.
        let mut record = Record::clone(record);
        record.ublk_id = None;
        record.save(&self.shared.dir).unwrap_or_else(log);
        self.insert(record, device.clone());
    }

    /// The open devices that could not be recovered.
    pub(crate) fn broken(&self) -> Vec<String> {
        let (table, broken) = (self.table.read(), self.broken.lock());
        let entries = table.by_name.iter().filter(|(_, entry)| broken.contains(&entry.record.inode));
        entries.map(|(name, _)| name.clone()).collect()
    }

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
        if spec.upper.is_some()
            && let Some(other) = self.all().iter().find(|other| other.spec.upper == spec.upper)
        {
            let problem = format!("its upper layer belongs to {:?}", other.spec.name);
            return Err(Error::refused(&name, problem));
        }

        let lowers = self.cache.stack(&spec.lowers)?;
        let content = match &spec.upper {
            Some(upper) => Content::Writable(Disk::create(lowers, upper, spec.size)?.into()),
            None => Content::ReadOnly(lowers),
        };
        let inode = self.next_inode.fetch_add(1, Ordering::Relaxed);
        let device = Arc::new(Device::new(spec.clone(), inode, content));
        let mut record = Record::new(&self.shared.dir, spec, inode);
        if let Err(error) = self.publish(&mut record, &device) {
            self.dismantle(&record).unwrap_or_else(log);
            return Err(error);
        }
        self.path(&self.insert(record, device))
    }

    fn publish(&self, record: &mut Record, device: &Arc<Device>) -> Result<(), Error> {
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
        record.save_sealing(&self.shared.dir, upper, layer)?;
        let stack = disk.seal(layer)?;
        let mut record = Record::clone(&record);
        record.sealed.push(layer.into());
        self.cache.offer(&record.lowers(), stack);
        self.insert(record, device.clone());
        Ok(())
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
        for name in self.names() {
            self.close_in_turn(&name).map(drop).unwrap_or_else(log);
        }
    }

    fn close_in_turn(&self, name: &str) -> Result<Option<Arc<Device>>, Error> {
        let Some(Entry { record, device }) = self.entry(name) else {
            return Ok(None);
        };
        record.mark_closing(&self.shared.dir)?;
        let mut table = self.table.write();
        table.by_name.remove(name);
        table.by_inode.remove(&device.inode);
        drop(table);
        self.dismantle(&record)?;
        Ok(Some(device))
    }

    fn dismantle(&self, record: &Record) -> Result<(), Error> {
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

    fn insert(&self, record: Record, device: Arc<Device>) -> Entry {
        let entry = Entry { record: Arc::new(record), device };
        let mut table = self.table.write();
        if entry.device.spec.frontend == Frontend::Fuse {
            table.by_inode.insert(entry.device.inode, entry.device.clone());
        }
        table.by_name.insert(entry.device.spec.name.clone(), entry.clone());
        entry
    }

    fn path(&self, Entry { record, device }: &Entry) -> Result<PathBuf, Error> {
        match (&device.content, device.spec.frontend, record.ublk_id) {
            (Content::Broken, ..) | (_, Frontend::Ublk, None) => Err(Error::Broken(device.spec.name.clone())),
            (_, Frontend::Ublk, Some(id)) => Ok(ublk::path(id)),
            (_, Frontend::Fuse, _) => Ok(self.shared.dir.mount().join(&device.spec.name)),
        }
    }

    fn check_path(&self, name: &str, path: &Path) -> Result<(), Error> {
        if path.is_absolute() && !path.starts_with(self.shared.dir.mount()) {
            return Ok(());
        }
        let problem = format!("{} is relative, or inside the daemon's own mount", path.display());
        Err(Error::refused(name, problem))
    }

    fn turn<'a>(&'a self, name: &'a str) -> Result<Turn<'a>, Error> {
        let mut turns = self.turns.lock();
        self.turn_ended.wait_while(&mut turns, |turns| turns.taken.contains(name));
        if turns.stopping {
            return Err(Error::refused(name, "the block daemon is shutting down"));
        }
        turns.taken.insert(name.into());
        Ok(Turn(self, name))
    }
}
