use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::blob::Wait;
use crate::extent::{self, BLOCK, Extent, in_memory};
use crate::streams::Streams;
use crate::{Error, Layer, raw};

/// Layers merged into one read-only image. A lookup is one binary search, however many there are.
#[derive(Default, derive_more::Debug)]
#[debug("Stack({layers:?})")]
pub struct Stack {
    pub(crate) layers: Vec<Arc<Layer>>,
    /// The data that shows through. Whatever it does not cover is zeros.
    pub(crate) extents: Vec<Extent>,
    size: u64,
    /// Followed only where there is something to decode ahead of them.
    streams: Option<Mutex<Streams>>,
}

impl Stack {
    /// Opens the layers at `paths`, lowest first. There may be none, or any number.
    pub fn open(paths: &[PathBuf]) -> Result<Self, Error> {
        let layers = paths.iter().map(|path| Layer::open(path).map(Arc::new));
        Ok(Self::default().with_layers(&layers.collect::<Result<Vec<_>, _>>()?))
    }

    /// This stack with more layers on top, lowest first. It reads nothing from any of them.
    #[must_use]
    pub fn with_layers(&self, layers: &[Arc<Layer>]) -> Self {
        let mut extents = merge(layers, self.layers.len());
        if !self.extents.is_empty() {
            extents = extent::overlay(&self.extents, &extents);
        }
        extents.retain(|extent| !extent.is_zeroed());
        extents.shrink_to_fit();
        let size = layers.iter().map(|layer| layer.size).rfind(|&size| size != 0);
        let layers = [&self.layers, layers].concat();
        let streams = layers.iter().any(|layer| layer.blob.is_compressed()).then(Mutex::default);
        Self { layers, extents, size: size.unwrap_or(self.size), streams }
    }

    /// The layers, lowest first.
    pub fn layers(&self) -> &[Arc<Layer>] {
        &self.layers
    }

    /// The size of the image in bytes: that of the highest layer which states one.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// How much data shows through, which is what a merge of its layers would hold.
    pub fn data_bytes(&self) -> u64 {
        self.extents.iter().map(Extent::len).sum()
    }

    /// The parts of `range` that no data covers, in order. Some may be empty.
    pub fn gaps(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let data = extent::overlapping(&self.extents, range.clone()).map(|it| it.start..it.end);
        let last = range.end..range.end;
        data.chain([last])
            .scan(range.start, |start, data| Some(std::mem::replace(start, data.end)..data.start))
    }

    /// Which layer has all of the 4 KiB at `offset`, and where in its LSMT file.
    pub fn locate_block(&self, offset: u64) -> Option<(usize, u64)> {
        let extent = extent::overlapping(&self.extents, offset..offset + BLOCK).next()?;
        (extent.len() == BLOCK).then_some((extent.layer, extent.position))
    }

    /// Fills `buf` from any offset. What no layer covers, or lies past the end, is zeros.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        self.read(buf, offset, Wait::Yes)
    }

    /// Like [`read_at`](Self::read_at), if that takes no wait for a disk or a network. Returns
    /// whether it worked. If not, `buf` holds anything, and `read_at` has the data or the error.
    pub fn try_read_at(&self, buf: &mut [u8], offset: u64) -> bool {
        self.read(buf, offset, Wait::No).is_ok()
    }

    fn read(&self, buf: &mut [u8], offset: u64, wait: Wait) -> Result<(), Error> {
        let inside = self.size.saturating_sub(offset).min(buf.len() as u64);
        let (inside, outside) = buf.split_at_mut(in_memory(inside));
        outside.fill(0);
        self.read_layers(inside, offset, wait)
    }

    /// Writes the image to `output` as a sparse raw file. On error, `output` is as it was.
    pub fn flatten(&self, output: &Path) -> Result<(), Error> {
        raw::export(self, output)
    }

    /// Reads without regard to the stack's size, for a disk that has a size of its own.
    pub(crate) fn read_layers(&self, buf: &mut [u8], offset: u64, wait: Wait) -> Result<(), Error> {
        let (range, mut filled) = (offset..offset + buf.len() as u64, 0);
        if let Some(ahead) = self.streams.as_ref().and_then(|streams| streams.lock().follow(&range)) {
            for extent in extent::overlapping(&self.extents, ahead) {
                self.layers[extent.layer].blob.expect(extent.position, extent.len());
            }
        }
        for extent in extent::overlapping(&self.extents, range) {
            let place = extent.within(offset);
            buf[filled..place.start].fill(0);
            filled = place.end;
            self.layers[extent.layer].blob.read(&mut buf[place], extent.position, wait)?;
        }
        buf[filled..].fill(0);
        Ok(())
    }
}

/// Merges by halves of equal weight, so that an extent is copied about log(layers) times, and
/// those of a large base only twice. Numbering starts at `first`.
pub(crate) fn merge(layers: &[Arc<Layer>], first: usize) -> Vec<Extent> {
    match layers {
        [] => Vec::new(),
        [only] => only.extents.iter().map(|&extent| Extent { layer: first, ..extent }).collect(),
        _ => {
            let weights = layers.iter().map(|layer| layer.extents.len() + 1);
            let (half, mut sum) = (weights.clone().sum::<usize>() / 2, 0);
            let light = weights.take_while(|weight| {
                sum += weight;
                sum <= half
            });
            let (lower, upper) = layers.split_at(light.count().max(1));
            extent::overlay(&merge(lower, first), &merge(upper, first + lower.len()))
        }
    }
}
