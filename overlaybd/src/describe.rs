//! What a layer file consists of, for people.

use std::path::Path;
use std::sync::Arc;

use serde::Serialize;
use uuid::Uuid;

use crate::blob::Blob;
use crate::extent::{Extent, in_memory};
use crate::lsmt::{self, LABEL_LEN, Label};
use crate::{Codec, Error, Source, tar, zfile};

/// The wrappers and the index of a layer. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Description {
    /// Of the file, wrappers included.
    pub size: u64,
    /// Whether the outermost wrapper is tar.
    pub tar: bool,
    pub zfile: Option<Compression>,
    /// Of the LSMT file inside the wrappers.
    pub lsmt_size: u64,
    /// Of the disk, or 0 if the layer leaves that to those beneath.
    pub virtual_size: u64,
    /// As the trailer counts them, filler included.
    pub records: u64,
    /// How much of the disk the layer holds data for.
    pub data_bytes: u64,
    /// How much of the disk it makes read as zeros.
    pub zeroed_bytes: u64,
    pub uuid: Option<String>,
    /// That of the layer beneath, which nothing checks.
    pub parent_uuid: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Compression {
    pub codec: Codec,
    /// The bytes in a block before compression.
    pub block_size: u64,
    pub blocks: u64,
    pub checksums: bool,
}

impl Description {
    /// Describes the layer at `path`, after checking its structures and every compressed block.
    pub fn of(path: &Path) -> Result<Self, Error> {
        Self::of_blob(Blob::open(path)?)
    }

    /// Like [`Description::of`], for bytes kept elsewhere. Errors use `name`.
    pub fn of_source(name: &Path, source: impl Source + 'static) -> Result<Self, Error> {
        Self::of_blob(Blob::new(name, Arc::new(source))?)
    }

    fn of_blob(file: Blob) -> Result<Self, Error> {
        let size = file.len;
        let payload = tar::unwrap(file)?;
        let tar = payload.len != size;
        let (blob, zfile) = zfile::unwrap(payload)?;
        let (virtual_size, extents) = lsmt::read_index(&blob)?;
        let trailer = Label::read(&blob, blob.len - LABEL_LEN)?;
        if zfile.is_some() {
            const STEP: u64 = 1 << 20;
            let mut buffer = vec![0; in_memory(STEP)];
            for offset in (0..blob.len).step_by(buffer.len()) {
                blob.read_at(&mut buffer[..in_memory(STEP.min(blob.len - offset))], offset)?;
            }
        }
        let total = |zeroed| extents.iter().filter(|it| it.is_zeroed() == zeroed).map(Extent::len).sum();
        let uuid = |text| Uuid::try_parse_ascii(text).ok().filter(|it| !it.is_nil()).map(String::from);
        Ok(Self {
            size,
            tar,
            zfile,
            lsmt_size: blob.len,
            virtual_size,
            records: trailer.records,
            data_bytes: total(false),
            zeroed_bytes: total(true),
            uuid: uuid(&trailer.uuid),
            parent_uuid: uuid(&trailer.parent_uuid),
        })
    }
}
