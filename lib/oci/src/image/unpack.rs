//! One tar layer, from its blob to an overlaybd layer.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
};

use super::{Blob, Cause, Hashing, Member, PullError};
use crate::{Digest, convert};

/// Whether these are the first bytes of an overlaybd layer. In its tar wrapping it would convert
/// without complaint, to a filesystem of one useless file.
fn is_overlaybd(start: &[u8]) -> bool {
    let has_magic = |block: &[u8]| block.starts_with(b"LSMT\0\x01") || block.starts_with(b"ZFile\0\x01");
    let blocks: Vec<_> = start.chunks(512).collect();
    has_magic(start)
        || blocks.windows(2).any(|it| it[0].starts_with(b"overlaybd.commit\0") && has_magic(it[1]))
}

/// Converts one layer, and checks both of its digests.
pub fn convert_layer(
    parents: &[PathBuf],
    input: Member,
    blob: &Blob,
    diff_id: Digest,
    output: &Path,
    progress: impl Fn(u64),
) -> Result<(), PullError> {
    let invalid =
        |problem: &dyn std::fmt::Display| PullError::invalid(format!("layer {}", blob.digest), problem);
    let unreadable = |error: io::Error| invalid(&error);
    progress(0);
    let compression = input.compression().map_err(unreadable)?;
    let mut packed = Hashing::new(input, progress);
    let unpacked = {
        let mut tar = Hashing::new(compression.decode(&mut packed).map_err(unreadable)?, |_| ());
        let mut start = Vec::new();
        // A failure is kept in `tar`.
        let _ = (&mut tar).take(2048).read_to_end(&mut start);
        if is_overlaybd(&start) {
            let problem = "it is an overlaybd layer that has lost its annotations: copy the image without \
                           changing it, as `skopeo copy --preserve-digests` does";
            return Err(invalid(&problem));
        }
        let converted = convert::convert(parents, start.chain(&mut tar), output);
        if let Some(failure) = &tar.failure {
            return Err(invalid(&format_args!("it is damaged: {failure}")));
        }
        converted.map_err(|error| Cause::Convert { layer: blob.digest, error })?;
        // The converter reads to the end, and bounds what follows the archive.
        tar.finish(0).map_err(unreadable)?
    };
    if packed.finish(u64::MAX).map_err(unreadable)? != blob.digest && blob.member.is_none() {
        return Err(invalid(&"it is damaged: its bytes have another digest"));
    }
    if unpacked != diff_id {
        return Err(invalid(&format_args!(
            "its diff ID is {unpacked}, but the image's config says {diff_id}"
        )));
    }
    Ok(())
}
