//! Several layers as one.

use std::io;
use std::path::Path;
use std::sync::Arc;

use crate::extent::SECTOR;
use crate::pack::{Content, Packing};
use crate::{Error, Layer, lsmt, stack};

/// Writes one plain layer that can stand for `layers`, lowest first, anywhere in a stack.
///
/// `output` may be the path of one of them. It is replaced by a rename, and is as it was on error.
/// Making it durable is up to the caller.
pub fn merge(layers: &[Arc<Layer>], output: &Path) -> Result<(), Error> {
    let extents = stack::merge(layers, 0);
    let size = layers.iter().map(|layer| layer.size).rfind(|&size| size != 0).unwrap_or(0);
    let layers: Vec<&Layer> = layers.iter().map(Arc::as_ref).collect();
    // What lies past the end of a disk that shrank shows again under a layer that makes it grow,
    // and one layer cannot say so.
    if size != 0 && extents.last().is_some_and(|last| last.end > size.next_multiple_of(SECTOR)) {
        let cause = io::Error::other("a layer makes the disk smaller than those beneath it");
        return Err(Error::create(output)(cause));
    }
    let header = lsmt::Label::header(lsmt::DATA_FILE | lsmt::SEALED, size);
    let content = Content { layers: &layers, extents: &extents, header };
    content.write(&content.index(0), output, Packing::PLAIN)
}
