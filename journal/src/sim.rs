//! A disk in memory that fails the way real ones do, reproducibly from a seed.
//!
//! Each file has the bytes that reads see and the bytes that a crash leaves; so has the directory.
//!
//! | Event          | Unsynced sectors                            | Unsynced directory changes |
//! |----------------|---------------------------------------------|----------------------------|
//! | sync           | become durable                              | become durable             |
//! | failed sync    | some become durable; the rest stay readable | stay unsynced              |
//! |                | but no later sync writes them, as on Linux  |                            |
//! | crash          | any subset survives, one perhaps in part    | any subset survives        |

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::format::SECTOR;
use crate::{Access, Area, Disk, DiskFile};

/// SplitMix64, written out so that a seed means the same run in every build.
#[derive(Default)]
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut z = self.0;
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        index((z ^ (z >> 31)) % bound as u64)
    }

    /// How many in four changes survive. All and none must be common, or a large write would
    /// hardly ever survive whole.
    fn luck(&mut self) -> usize {
        self.below(5)
    }

    fn survives(&mut self, luck: usize) -> bool {
        self.below(4) < luck
    }
}

fn index(offset: u64) -> usize {
    usize::try_from(offset).expect("a simulated file fits in memory")
}

/// Lengthens with zeros, or shortens, at `memcpy` speed even in an unoptimised build.
fn resize(bytes: &mut Vec<u8>, len: usize) {
    match len.checked_sub(bytes.len()) {
        Some(more) => bytes.extend_from_slice(&vec![0; more]),
        None => bytes.truncate(len),
    }
}

#[derive(Default)]
struct Inode {
    visible: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Range<usize>>,
}

impl Inode {
    fn persist(&mut self, range: Range<usize>) {
        let end = range.end.min(self.visible.len()).min(self.durable.len());
        if range.start < end {
            self.durable[range.start..end].copy_from_slice(&self.visible[range.start..end]);
        }
    }

    fn sync(&mut self) {
        resize(&mut self.durable, self.visible.len());
        for range in std::mem::take(&mut self.unsynced) {
            self.persist(range);
        }
    }

    fn sync_partly(&mut self, random: &mut Random) {
        let luck = random.luck();
        if random.survives(luck) {
            resize(&mut self.durable, self.visible.len());
        }
        let mut may_split = random.below(4) == 0;
        for range in std::mem::take(&mut self.unsynced) {
            for start in (range.start / SECTOR * SECTOR..range.end).step_by(SECTOR) {
                if random.survives(luck) {
                    self.persist(start..start + SECTOR);
                } else if std::mem::take(&mut may_split) {
                    self.persist(start..start + random.below(SECTOR));
                }
            }
        }
    }
}

type Name = (Area, String);
type Node = Arc<Mutex<Inode>>;

/// One atomic change to the directories: a creation, a removal, or both for a rename.
struct Change {
    unlink: Option<Name>,
    link: Option<(Name, Node)>,
}

impl Change {
    fn apply(&self, names: &mut BTreeMap<Name, Node>) {
        if let Some(name) = &self.unlink {
            names.remove(name);
        }
        if let Some((name, node)) = &self.link {
            names.insert(name.clone(), Arc::clone(node));
        }
    }

    fn touches(&self, area: Area) -> bool {
        let mut names = self.unlink.iter().chain(self.link.iter().map(|l| &l.0));
        names.any(|name| name.0 == area)
    }
}

#[derive(Default)]
struct Machine {
    random: Random,
    visible: BTreeMap<Name, Node>,
    durable: BTreeMap<Name, Node>,
    unsynced: Vec<Change>,
    /// Counts crashes. Files and locks from an earlier boot are dead.
    boot: u64,
    locked: bool,
    down: bool,
    full: bool,
    fail_next_sync: bool,
    countdown: Option<u64>,
}

impl Machine {
    fn check_up(&self) -> io::Result<()> {
        if self.down {
            return Err(io::Error::other("the simulated disk is down"));
        }
        Ok(())
    }

    /// Counts one operation that changes the disk.
    fn operate(&mut self) -> io::Result<()> {
        match &mut self.countdown {
            Some(0) => self.down = true,
            Some(left) => *left -= 1,
            None => {}
        }
        self.check_up()
    }

    fn check_sync(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.fail_next_sync) {
            return Err(io::Error::other("simulated sync failure"));
        }
        Ok(())
    }

    fn find(&self, name: &Name) -> io::Result<Node> {
        let node = self.visible.get(name).cloned();
        node.ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn change(&mut self, unlink: Option<Name>, link: Option<(Name, Node)>) {
        let change = Change { unlink, link };
        change.apply(&mut self.visible);
        self.unsynced.push(change);
    }
}

/// A handle on a simulated disk. Clones share it.
#[derive(Clone)]
pub struct SimDisk(Arc<Mutex<Machine>>);

impl SimDisk {
    /// An empty disk whose faults follow from `seed`.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Machine { random: Random(seed), ..Machine::default() })))
    }

    /// Cuts the power and brings the disk back. Open files and the lock are dead, and faults that
    /// were set to come are cancelled. A full disk stays full.
    pub fn crash(&self) {
        let machine = &mut *self.0.lock();
        let luck = machine.random.luck();
        for change in machine.unsynced.drain(..) {
            if machine.random.survives(luck) {
                change.apply(&mut machine.durable);
            }
        }
        machine.visible.clone_from(&machine.durable);
        // The archive is never written, and passing over it keeps a crash cheap.
        let live = machine.durable.iter().take_while(|(n, _)| n.0 == Area::Live);
        for (_, node) in live {
            let inode = &mut *node.lock();
            inode.sync_partly(&mut machine.random);
            inode.visible.clone_from(&inode.durable);
        }
        machine.boot += 1;
        machine.countdown = None;
        (machine.locked, machine.down, machine.fail_next_sync) = (false, false, false);
    }

    /// Lets `operations` more changes and syncs succeed. The next one fails, and so does
    /// everything after it until [`crash`](Self::crash).
    pub fn crash_after(&self, operations: u64) {
        self.0.lock().countdown = Some(operations);
    }

    /// Makes the next sync of a file or directory fail.
    pub fn fail_next_sync(&self) {
        self.0.lock().fail_next_sync = true;
    }

    /// While the disk is full, no file can be created or grow.
    pub fn set_full(&self, full: bool) {
        self.0.lock().full = full;
    }

    /// Whether the failure set by [`crash_after`](Self::crash_after) has come.
    pub fn is_down(&self) -> bool {
        self.0.lock().down
    }
}

/// The writer's lock on a [`SimDisk`].
pub struct SimLock {
    disk: SimDisk,
    boot: u64,
}

impl Drop for SimLock {
    fn drop(&mut self) {
        let mut machine = self.disk.0.lock();
        if machine.boot == self.boot {
            machine.locked = false;
        }
    }
}

impl Disk for SimDisk {
    type File = SimFile;
    type Lock = SimLock;

    fn lock(&self) -> io::Result<Option<SimLock>> {
        let mut machine = self.0.lock();
        machine.check_up()?;
        let was_locked = std::mem::replace(&mut machine.locked, true);
        Ok((!was_locked).then(|| SimLock { disk: self.clone(), boot: machine.boot }))
    }

    fn path(&self, area: Area) -> PathBuf {
        PathBuf::from(match area {
            Area::Live => "sim",
            Area::Archive => "sim/archive",
        })
    }

    fn list(&self, area: Area) -> io::Result<Vec<String>> {
        let machine = self.0.lock();
        machine.check_up()?;
        let names = machine.visible.range((area, String::new())..);
        let names = names.take_while(|(name, _)| name.0 == area);
        Ok(names.map(|(name, _)| name.1.clone()).collect())
    }

    fn open(&self, area: Area, name: &str, access: Access) -> io::Result<SimFile> {
        let mut machine = self.0.lock();
        machine.check_up()?;
        let name = (area, name.to_owned());
        if access == Access::Create {
            machine.operate()?;
            if machine.full {
                return Err(io::ErrorKind::StorageFull.into());
            }
            if machine.visible.contains_key(&name) {
                return Err(io::ErrorKind::AlreadyExists.into());
            }
            machine.change(None, Some((name.clone(), Node::default())));
        }
        Ok(SimFile { disk: self.clone(), boot: machine.boot, node: machine.find(&name)? })
    }

    fn rename(&self, from: (Area, &str), to: (Area, &str)) -> io::Result<()> {
        let mut machine = self.0.lock();
        machine.operate()?;
        let from = (from.0, from.1.to_owned());
        let node = machine.find(&from)?;
        machine.change(Some(from), Some(((to.0, to.1.to_owned()), node)));
        Ok(())
    }

    fn remove(&self, area: Area, name: &str) -> io::Result<()> {
        let mut machine = self.0.lock();
        machine.check_up()?;
        let name = (area, name.to_owned());
        machine.find(&name)?;
        machine.operate()?;
        machine.change(Some(name), None);
        Ok(())
    }

    fn sync_dir(&self, area: Area) -> io::Result<()> {
        let machine = &mut *self.0.lock();
        machine.operate()?;
        machine.check_sync()?;
        for change in machine.unsynced.extract_if(.., |c| c.touches(area)) {
            change.apply(&mut machine.durable);
        }
        Ok(())
    }
}

/// An open file of a [`SimDisk`].
pub struct SimFile {
    disk: SimDisk,
    boot: u64,
    node: Node,
}

impl SimFile {
    fn with<T>(&self, f: impl FnOnce(&mut Machine, &mut Inode) -> io::Result<T>) -> io::Result<T> {
        let mut machine = self.disk.0.lock();
        if machine.boot != self.boot {
            return Err(io::Error::other("the file was opened before a crash"));
        }
        machine.check_up()?;
        f(&mut machine, &mut self.node.lock())
    }
}

impl DiskFile for SimFile {
    fn size(&self) -> io::Result<u64> {
        self.with(|_, inode| Ok(inode.visible.len() as u64))
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.with(|_, inode| {
            let rest = inode.visible.get(index(offset)..).unwrap_or_default();
            let len = rest.len().min(buffer.len());
            buffer[..len].copy_from_slice(&rest[..len]);
            Ok(len)
        })
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.with(|machine, inode| {
            machine.operate()?;
            let range = index(offset)..index(offset) + bytes.len();
            if range.end > inode.visible.len() {
                if machine.full {
                    return Err(io::ErrorKind::StorageFull.into());
                }
                resize(&mut inode.visible, range.end);
            }
            inode.visible[range.clone()].copy_from_slice(bytes);
            inode.unsynced.push(range);
            Ok(())
        })
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.with(|machine, inode| {
            machine.operate()?;
            inode.visible.truncate(index(size));
            Ok(())
        })
    }

    fn sync(&self) -> io::Result<()> {
        self.with(|machine, inode| {
            machine.operate()?;
            let outcome = machine.check_sync();
            match outcome {
                Ok(()) => inode.sync(),
                Err(_) => inode.sync_partly(&mut machine.random),
            }
            outcome
        })
    }
}
