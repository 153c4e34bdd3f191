//! What a new server needs in order to bring a device back: one JSON file in `DIR/devices`.
//!
//! | File           | Meaning                                 | A new server              |
//! |----------------|-----------------------------------------|---------------------------|
//! | `NAME.json`    | the device is open                      | reopens it                |
//! | `NAME.closing` | a close has begun                       | completes the close       |
//! | `NAME.draft`   | an update that had no effect            | removes the file          |
//! | not JSON       | written just before the power was cut   | removes the file          |
//! | newer version  | written by a newer aenv                 | refuses, removing nothing |

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aenv_overlaybd::Disk;
use serde::{Deserialize, Serialize};

use crate::dir::{self, Dir};
use crate::protocol::Versioned;
use crate::{DeviceSpec, Error};

const VERSION: u32 = 1;
const OPEN: &str = "json";
const CLOSING: &str = "closing";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DeviceRecord {
    version: u32,
    /// A copy of the directory must not remove the upper layers that the original is using.
    dir: PathBuf,
    pub(crate) spec: DeviceSpec,
    /// Of the FUSE file.
    pub(crate) inode: u64,
    pub(crate) ublk_id: Option<u32>,
    /// Layers sealed since the device was opened, lowest first.
    pub(crate) sealed: Vec<PathBuf>,
    sealing: Option<Sealing>,
}

/// A seal that was about to start. It took effect if `layer` exists and the upper layer is another
/// inode. The inode of `layer` cannot tell: a pointer or a merged layer may have taken its place.
#[derive(Clone, Serialize, Deserialize)]
struct Sealing {
    layer: PathBuf,
    upper_inode: u64,
}

impl DeviceRecord {
    pub(crate) fn new(dir: &Dir, spec: DeviceSpec, inode: u64) -> Self {
        let dir = dir.path.clone();
        Self { version: VERSION, dir, spec, inode, ublk_id: None, sealed: vec![], sealing: None }
    }

    pub(crate) fn lowers(&self) -> Vec<PathBuf> {
        [&self.spec.lowers[..], &self.sealed].concat()
    }

    /// With `lowers` in place of the chain up to their last path, if that is in the chain.
    pub(crate) fn rebased(&self, lowers: &[PathBuf]) -> Option<Self> {
        let (chain, (top, beneath)) = (self.lowers(), lowers.split_last()?);
        // Of a path that occurs twice, the lower place is safe: a run that is laid on again over
        // itself changes nothing.
        let place = match chain.starts_with(lowers) {
            true => beneath.len(),
            false => chain.iter().position(|path| path == top)?,
        };
        // What was sealed stays so, for a seal that is repeated.
        let (opened_with, sealed) = chain[place..].split_at(self.spec.lowers.len().saturating_sub(place));
        let spec = DeviceSpec { lowers: [beneath, opened_with].concat(), ..self.spec.clone() };
        Some(Self { spec, sealed: sealed.into(), ..self.clone() })
    }

    pub(crate) fn save(&self, dir: &Dir) -> Result<(), Error> {
        let path = self.path(dir, OPEN);
        dir::replace(&path, serde_json::to_vec(self).map_err(Error::file("encode", &path))?)
    }

    /// Saves the intent to seal. The outcome needs no second write: the files show it.
    pub(crate) fn save_sealing(&self, dir: &Dir, upper: &Path, layer: &Path) -> Result<(), Error> {
        let upper_inode = fs::metadata(upper).map_err(Error::file("find", upper))?.ino();
        let sealing = Some(Sealing { layer: layer.into(), upper_inode });
        Self { sealing, ..self.clone() }.save(dir)
    }

    /// From here on no server brings the device back.
    pub(crate) fn mark_closing(&self, dir: &Dir) -> Result<(), Error> {
        let path = self.path(dir, OPEN);
        // A full disk may refuse the new name, and closing has to work then most of all.
        fs::rename(&path, self.path(dir, CLOSING)).or_else(|_| dir::remove(&path))
    }

    /// Removes the upper layer, and then the record.
    pub(crate) fn remove(&self, dir: &Dir) -> Result<(), Error> {
        if let Some(upper) = self.spec.upper.as_ref().filter(|_| self.dir == dir.path) {
            Disk::remove(upper)?;
        }
        dir::remove(&self.path(dir, OPEN))?;
        dir::remove(&self.path(dir, CLOSING))
    }

    fn path(&self, dir: &Dir, extension: &str) -> PathBuf {
        dir.records().join(format!("{}.{extension}", self.spec.name))
    }
}

/// The records of the open devices, after applying the table above.
pub(crate) fn load(dir: &Dir) -> Result<Vec<DeviceRecord>, Error> {
    let folder = dir.records();
    let entries = aenv_fs::unless_missing(fs::read_dir(&folder).map(Some));
    let mut files = Vec::new();
    for entry in entries.map_err(Error::file("list", &folder))?.into_iter().flatten() {
        let path = entry.map_err(Error::file("list", &folder))?.path();
        let bytes = fs::read(&path).map_err(Error::file("read", &path))?;
        if let Ok(Versioned { version }) = serde_json::from_slice(&bytes)
            && version > VERSION
        {
            return Err(Error::NewerRecord { path, version });
        }
        files.push((path, serde_json::from_slice::<DeviceRecord>(&bytes).ok()));
    }

    let mut records = Vec::new();
    for (path, record) in files {
        match record {
            Some(mut record) if path == record.path(dir, OPEN) => {
                if let Some(Sealing { layer, upper_inode }) = record.sealing.take()
                    && layer.exists()
                    && let Some(upper) = &record.spec.upper
                    && !fs::metadata(upper).is_ok_and(|file| file.ino() == upper_inode)
                {
                    record.sealed.push(layer);
                }
                records.push(record);
            }
            Some(record) if path == record.path(dir, CLOSING) => record.remove(dir)?,
            _ => dir::remove(&path)?,
        }
    }
    Ok(records)
}
