//! Giving a sealed layer its final labels.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::Error;
use crate::blob::Blob;
use crate::lsmt::{self, LABEL_LEN, Label};

/// Sets the virtual size of a plain layer that nothing uses yet, and makes its UUID from
/// `identity`, so that the same writes give the same file. The size must cover its data.
///
/// A [`Disk`](crate::Disk) takes its size before the first write, and a maker of filesystems
/// knows it only after the last. This saves copying the data.
pub fn restate(layer: &Path, virtual_size: u64, identity: [u8; 16]) -> Result<(), Error> {
    lsmt::check_size(layer, virtual_size)?;
    let blob = Blob::open(layer)?;
    let file = File::options().write(true).open(layer).map_err(Error::open(layer))?;
    for offset in [0, blob.len.saturating_sub(LABEL_LEN)] {
        let mut label = Label { virtual_size, ..Label::read(&blob, offset)? };
        uuid::Builder::from_custom_bytes(identity).into_uuid().hyphenated().encode_lower(&mut label.uuid);
        file.write_all_at(&label.encode(), offset).map_err(Error::write(layer, offset))?;
    }
    Ok(())
}
