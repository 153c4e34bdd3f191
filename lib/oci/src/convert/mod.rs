//! Turns the layers of an OCI image into overlaybd layers of one ext4 filesystem.
//!
//! ```text
//! tar stream -> archive (entries) -> apply (OCI's rules) -> ext4 (blocks) -> overlaybd layer
//! ```
//!
//! Nothing is mounted, and no name from an archive reaches the host's filesystem. The bytes of
//! the disk depend on the archives alone, so a child stays valid when its parent is converted again.

mod apply;
mod archive;
mod error;
mod ext4;
mod limits;
mod resolve;

use std::io::Read;
use std::path::{Path, PathBuf};

use archive::Archive;
pub use error::ConvertError;
use ext4::Filesystem;

/// Raised whenever the same input would give other bytes. It is part of the cache's keys.
pub const VERSION: u32 = 1;

/// Applies one OCI layer on top of `parents`, and writes the difference to `output`.
///
/// `parents` are this function's earlier outputs, lowest first, and none for the first layer.
/// `archive` is a plain tar stream, and is read to its end: the caller decompresses it and checks
/// its digest. Scratch files go beside `output`, and nothing is left on error. Making `output`
/// durable is up to the caller.
pub fn convert(parents: &[PathBuf], archive: impl Read, output: &Path) -> Result<(), ConvertError> {
    let mut filesystem = Filesystem::open(parents, output)?;
    let mut archive = Archive::new(archive);
    while let Some(entry) = archive.next_entry()? {
        apply::entry(&mut filesystem, &entry, &mut archive).map_err(|error| error.at(&entry.path))?;
    }
    filesystem.finish()
}
