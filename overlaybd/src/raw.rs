//! Conversions between layers and sparse raw images.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::blob::{Source, open_file};
use crate::extent::{self, BLOCK, SECTOR, in_memory};
use crate::writer::Draft;
use crate::{Error, LayerWriter, Stack};

const CHUNK: u64 = 1 << 20;

/// Makes a bottom layer from a raw image, leaving out its holes and its blocks of zeros.
/// An image that ends inside a sector is padded with zeros.
pub fn import_raw(raw: &Path, layer: &Path) -> Result<(), Error> {
    let file = open_file(raw)?;
    let size = file.size().map_err(Error::open(raw))?;
    refuse_input_as_output(layer, [raw])?;
    let mut writer = LayerWriter::create(layer, size.next_multiple_of(SECTOR))?;
    let mut buffer = vec![0; in_memory(CHUNK)];
    let mut next = 0;
    while let Some(data) = next_data(&file, next, size).map_err(Error::read(raw, next))? {
        next = data.end;
        for offset in data.step_by(buffer.len()) {
            let len = CHUNK.min(next - offset);
            let chunk = &mut buffer[..in_memory(len.next_multiple_of(SECTOR))];
            let (content, padding) = chunk.split_at_mut(in_memory(len));
            file.read_exact_at(content, offset).map_err(Error::read(raw, offset))?;
            padding.fill(0);
            for run in runs(chunk, offset).filter(|run| !run.zeros) {
                writer.write(run.offset, run.bytes)?;
            }
        }
    }
    writer.finish()
}

/// The next range at or after `from` that is not a hole, widened to whole blocks.
pub(crate) fn next_data(file: &File, from: u64, size: u64) -> io::Result<Option<Range<u64>>> {
    if from >= size {
        return Ok(None);
    }
    let (start, end) = match seek(file, SeekFrom::Data(from)) {
        Ok(start) => (start, seek(file, SeekFrom::Hole(start))?),
        Err(Errno::NXIO) => return Ok(None),
        // Block devices cannot tell.
        Err(Errno::INVAL) => (from, size),
        Err(other) => return Err(other.into()),
    };
    Ok((start < size).then(|| start - start % BLOCK..end.next_multiple_of(BLOCK).min(size)))
}

pub(crate) fn export(stack: &Stack, output: &Path) -> Result<(), Error> {
    refuse_input_as_output(output, stack.layers.iter().map(|layer| layer.blob.path.as_path()))?;
    let draft = Draft::create(output)?;
    let mut buffer = vec![0; in_memory(CHUNK)];
    let mut next = 0;
    while let Some(first) = extent::overlapping(&stack.extents, next..stack.size()).next() {
        // One chunk takes in all the small extents near this one.
        let window = first.start..stack.size().min(first.start + CHUNK);
        next = extent::overlapping(&stack.extents, window).last().unwrap_or(first).end;
        let chunk = &mut buffer[..in_memory(next - first.start)];
        stack.read_at(chunk, first.start)?;
        for run in runs(chunk, first.start).filter(|run| !run.zeros) {
            draft.write_at(run.bytes, run.offset)?;
        }
    }
    draft.publish(stack.size())
}

fn refuse_input_as_output<'a>(
    output: &Path,
    inputs: impl IntoIterator<Item = &'a Path>,
) -> Result<(), Error> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let target = identity(output);
    if target.is_some() && inputs.into_iter().any(|input| identity(input) == target) {
        return Err(Error::create(output)(io::Error::other("it is also an input")));
    }
    Ok(())
}

/// Consecutive blocks that are all zeros, or of which none is.
pub(crate) struct Run<'a> {
    pub(crate) offset: u64,
    pub(crate) bytes: &'a [u8],
    pub(crate) zeros: bool,
}

/// Splits `bytes`, which lie at `offset` on the disk, into runs at the disk's block boundaries.
pub(crate) fn runs(mut bytes: &[u8], mut offset: u64) -> impl Iterator<Item = Run<'_>> {
    static ZEROS: [u8; 4096] = [0; 4096];
    let is_zeros = |block: &[u8]| block == &ZEROS[..block.len()];
    std::iter::from_fn(move || {
        if bytes.is_empty() {
            return None;
        }
        let (first, others) = bytes.split_at(bytes.len().min(in_memory(BLOCK - offset % BLOCK)));
        let zeros = is_zeros(first);
        let alike = others.chunks(ZEROS.len()).take_while(|block| is_zeros(block) == zeros);
        let (run, rest) = bytes.split_at(first.len() + alike.map(<[u8]>::len).sum::<usize>());
        let run = Run { offset, bytes: run, zeros };
        offset += run.bytes.len() as u64;
        bytes = rest;
        Some(run)
    })
}
