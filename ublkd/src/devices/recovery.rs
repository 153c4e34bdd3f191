//! How a new server brings back the devices of a dead one.

use std::sync::Arc;

use aenv_daemon::log;
use aenv_overlaybd::Disk;
use parking_lot::{Condvar, Mutex, RwLock};
use rustix::time::{ClockId, clock_gettime};

use super::{Devices, Entry};
use crate::cache::Cache;
use crate::device::{Content, Device, OpenLowers};
use crate::link::Shared;
use crate::record::{self, DeviceRecord};
use crate::remote::Remote;
use crate::{Error, hold, ublk};

impl Devices {
    /// Reopens what the last server had open. A device that fails to does not hold up the others.
    pub(crate) fn recover(shared: Arc<Shared>) -> Result<Self, Error> {
        // The kernel may remember any inode of an earlier server. Counting on from the time in
        // nanoseconds stays clear of them all.
        let now = clock_gettime(ClockId::Boottime);
        let first_inode = (now.tv_sec * 1_000_000_000 + now.tv_nsec).unsigned_abs();
        let devices = Self {
            cache: Cache::new(Remote::new(shared.dir.access())).into(),
            shared,
            table: RwLock::default(),
            turns: Mutex::default(),
            turn_ended: Condvar::new(),
            next_inode: first_inode.into(),
            broken: Mutex::default(),
        };
        hold::set_reserve(devices.cache.remote.saved_reserve());
        for record in record::load(&devices.shared.dir)? {
            let device = devices.reopen(&record).unwrap_or_else(|error| {
                log(format_args!("device {} is broken: {error}", record.spec.name));
                devices.broken.lock().insert(record.inode);
                Device::new(record.spec.clone(), record.inode, Content::Broken)
            });
            devices.insert(record, Arc::new(device));
        }
        Ok(devices)
    }

    /// It waits for no origin: one that is down would hold up every device, and break this one.
    fn reopen(&self, record: &DeviceRecord) -> Result<Device, Error> {
        let (name, paths) = (record.spec.name.clone(), record.lowers());
        let chain = self.cache.chain(&paths)?;
        let (lowers, deferred) = if chain.is_remote() {
            let cache = self.cache.clone();
            (Arc::default(), Some(Box::new(move || cache.stack(&name, &paths)) as OpenLowers))
        } else {
            (self.cache.load(&name, chain)?, None)
        };
        let content = match &record.spec.upper {
            Some(upper) => Content::Writable(Disk::reopen(lowers, upper)?.into()),
            None => Content::ReadOnly(lowers.into()),
        };
        Ok(Device::new(record.spec.clone(), record.inode, content).deferring(deferred))
    }

    /// Takes the ublk devices over, and removes those that no record names or that cannot go on.
    pub(crate) fn recover_ublk(&self) {
        let mut orphans = ublk::owned_by(self.shared.lock.owner_tag());
        let entries: Vec<Entry> = self.table.read().by_name.values().cloned().collect();
        let wanted = entries.iter().filter_map(|entry| Some((entry, orphans.take(&entry.record.ublk_id?))));
        ublk::at_once(wanted, |(entry, id)| self.recover_ublk_device(entry, *id));
        ublk::at_once(orphans, |id| ublk::remove(*id).unwrap_or_else(log));
    }

    fn recover_ublk_device(&self, Entry { record, device }: &Entry, id: Option<u32>) {
        if let Some(id) = id {
            let Err(error) = ublk::recover(id, device.clone()) else { return };
            log(format_args!("device {} is broken: {error}", record.spec.name));
            ublk::remove(id).unwrap_or_else(log);
        }
        self.broken.lock().insert(record.inode);
        // The ID is free for another device now.
        let mut record = DeviceRecord::clone(record);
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
}
