//! The files of an upper layer at `PATH`, and the order in which they change.
//!
//! The data is `PATH` and the index log is `PATH.index`. A seal prepares a successor as
//! `PATH.next` and `PATH.next.index`, appends index and trailer to the data, renames `PATH` to the
//! layer's name, and then renames the successor's index and data. After a crash:
//!
//! | `PATH`  | `PATH.next` | The seal      | Reopening                                    |
//! |---------|-------------|---------------|----------------------------------------------|
//! | present | either      | had no effect | replays the log, ignoring an appended ending |
//! | absent  | present     | took effect   | completes the successor's renames            |
//! | absent  | absent      |               | fails: there is no upper layer               |

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{CWD, FallocateFlags, RenameFlags, fallocate, fstatfs, renameat_with};

use super::layout::Layout;
use super::log::Log;
use crate::Error;
use crate::blob::Blob;
use crate::extent::Extent;
use crate::lsmt::{self, LABEL_LEN, Label, RECORD_LEN};

pub(super) struct Paths {
    pub(super) data: PathBuf,
    pub(super) log: PathBuf,
}

pub(super) struct Files {
    pub(super) data: Arc<File>,
    pub(super) log: Log,
    pub(super) header: Label,
}

fn remove(path: &Path) -> Result<(), Error> {
    aenv_fs::unless_missing(fs::remove_file(path)).map_err(|cause| Error::Remove { path: path.into(), cause })
}

fn create(path: &Path, content: &[u8]) -> Result<File, Error> {
    remove(path)?;
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path);
    let file = file.map_err(Error::create(path))?;
    file.write_all_at(content, 0).map_err(Error::write(path, 0))?;
    Ok(file)
}

fn encode_log(header: &Label, extents: &[Extent]) -> Vec<u8> {
    let flags = header.flags & !lsmt::DATA_FILE;
    let mut log = Label { flags, index_position: LABEL_LEN, ..*header }.encode();
    log.extend_from_slice(&lsmt::encode_records(extents));
    log
}

impl Files {
    /// Only saves time, and only on ext4. The file's length stays, and a seal frees what is left.
    pub(super) fn reserve(&self, room: &Range<u64>) {
        if fstatfs(&self.data).is_ok_and(|system| system.f_type == libc::EXT4_SUPER_MAGIC) {
            let _ = fallocate(&self.data, FallocateFlags::KEEP_SIZE, room.start, room.end - room.start);
        }
    }
}

impl Paths {
    pub(super) fn new(data: &Path) -> Self {
        Self { data: data.into(), log: data.with_added_extension("index") }
    }

    /// Exists once the host has failed to write some of the data.
    pub(super) fn failed(&self) -> PathBuf {
        self.data.with_added_extension("failed")
    }

    fn successor(&self) -> Self {
        Self::new(&self.data.with_added_extension("next"))
    }

    pub(super) fn create(&self, size: u64) -> Result<Files, Error> {
        remove(&self.failed())?;
        let header = Label::header(lsmt::DATA_FILE | lsmt::HYBRID, size);
        let files = create(&self.log, &encode_log(&header, &[]))
            .map(|log| Log::new(log, LABEL_LEN))
            .and_then(|log| Ok(Files { data: Arc::new(create(&self.data, &header.encode())?), log, header }));
        files.inspect_err(|_| drop(self.remove_pair()))
    }

    /// Returns the files, their layout, and where the next log record goes.
    pub(super) fn reopen(&self) -> Result<(Files, Layout, u64), Error> {
        self.settle()?;
        let open = |path| File::options().read(true).write(true).open(path);
        let data = Arc::new(open(&self.data).map_err(Error::open(&self.data))?);
        let log = open(&self.log).map_err(Error::open(&self.log))?;
        let (data_blob, log_blob) = (Blob::new(&self.data, data.clone())?, Blob::open(&self.log)?);
        let (header, extents) = lsmt::replay_log(&data_blob, &log_blob)?;
        if header.flags & lsmt::HYBRID == 0 {
            let feature = "an append-only upper layer for writing".into();
            return Err(Error::Unsupported { path: self.data.clone(), feature });
        }
        let layout = Layout::rebuild(extents)
            .ok_or_else(|| log_blob.damaged(LABEL_LEN, "the records disagree on a block's place"))?;
        // A torn record is cut off: a later record past it would make it look whole.
        let log_end = log_blob.len - log_blob.len % RECORD_LEN as u64;
        log.set_len(log_end).map_err(Error::write(&self.log, log_end))?;
        Ok((Files { data, log: Log::new(log, log_end), header }, layout, log_end))
    }

    /// Finishes the data file and names it `layer`. Returns the successor and the layer's length.
    /// On error nothing has changed.
    pub(super) fn seal(
        &self,
        files: &Files,
        extents: &[Extent],
        data_end: u64,
        layer: &Path,
    ) -> Result<(Files, u64), Error> {
        self.settle()?;
        let successor = self.successor();
        let fresh = successor.create(files.header.virtual_size)?;
        let ending = files.header.encode_ending(extents, data_end);
        let len = data_end + ending.len() as u64;
        let finished = files.data.write_all_at(&ending, data_end);
        let finished = finished.and_then(|()| files.data.set_len(len));
        let sealed = finished.map_err(Error::write(&self.data, data_end)).and_then(|()| {
            renameat_with(CWD, &self.data, CWD, layer, RenameFlags::NOREPLACE)
                .map_err(|errno| Error::publish(layer)(errno.into()))
        });
        if let Err(error) = sealed {
            // These only give space back: neither leftover affects the disk.
            let _ = files.data.set_len(data_end);
            let _ = successor.remove_pair();
            return Err(error);
        }
        // The seal has taken effect, and the successor works under either name. Whatever needs
        // the final names settles first, and reports it if that still fails.
        let _ = self.settle();
        Ok((fresh, len))
    }

    /// Replaces the log by one that holds only `extents`. Returns the new files and log length.
    pub(super) fn compact(&self, files: &Files, extents: &[Extent]) -> Result<(Files, u64), Error> {
        self.settle()?;
        let draft = self.successor().log;
        let content = encode_log(&files.header, extents);
        let replaced = create(&draft, &content).and_then(|log| {
            fs::rename(&draft, &self.log).map_err(Error::publish(&self.log))?;
            Ok(Files {
                data: files.data.clone(),
                log: Log::new(log, content.len() as u64),
                header: files.header,
            })
        });
        Ok((replaced.inspect_err(|_| drop(remove(&draft)))?, content.len() as u64))
    }

    pub(super) fn remove(&self) -> Result<(), Error> {
        self.successor().remove_pair().and(self.remove_pair())
    }

    fn remove_pair(&self) -> Result<(), Error> {
        remove(&self.data).and(remove(&self.log)).and(remove(&self.failed()))
    }

    /// Completes the renames of a seal that took effect.
    fn settle(&self) -> Result<(), Error> {
        let exists = |path: &Path| path.try_exists().map_err(Error::open(path));
        let successor = self.successor();
        if exists(&self.data)? || !exists(&successor.data)? {
            return Ok(());
        }
        if exists(&successor.log)? {
            fs::rename(&successor.log, &self.log).map_err(Error::publish(&self.log))?;
        }
        fs::rename(&successor.data, &self.data).map_err(Error::publish(&self.data))
    }
}
