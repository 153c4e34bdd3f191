//! Turns the layers of an OCI image into overlaybd layers of one ext4 filesystem.

mod error;

use std::io::Read;
use std::path::{Path, PathBuf};

pub use error::ConvertError;

/// Raised whenever the same input would give other bytes. It is part of the cache's keys.
pub const VERSION: u32 = 1;

/// Applies one OCI layer on top of `parents`, and writes the difference to `output`.
///
/// `parents` are this function's earlier outputs, lowest first, and none for the first layer.
/// `archive` is a plain tar stream: the caller decompresses it and checks its digest. Scratch
/// files go beside `output`, and nothing is left on error.
pub fn convert(parents: &[PathBuf], archive: impl Read, output: &Path) -> Result<(), ConvertError> {
    let _ = (parents, archive, output);
    Err(ConvertError::Archive("the ext4 writer is not in this build".into()))
}
