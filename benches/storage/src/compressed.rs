//! `layer_zstd`: reads of packed layers, beside zstd alone on the same blocks.
//!
//! The baseline has the blocks in memory, checks no sum and copies nothing, and in a sequential
//! sample it decodes each block once. Each of our samples starts with nothing decoded.

use std::collections::HashSet;
use std::fs;
use std::hint::black_box;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Instant;

use aenv_overlaybd::{Disk, Packing, Stack, pack};
use anyhow::{Result, ensure};

use crate::Bench;
use crate::image::{HEIGHTS, Image, PAGE, has_stamp, recache};
use crate::layers::DEPTHS;
use crate::load::{Load, compare, each};

pub(crate) fn reads(bench: &Bench) -> Result<()> {
    let Bench { image, dir, .. } = bench;
    for height in HEIGHTS {
        let packed: Vec<_> = image.layers(height)?.iter().map(|it| packed(it)).collect::<Result<_>>()?;
        let blocks = Blocks::of(image, &packed)?;
        for load in Load::all(&DEPTHS) {
            let name = format!("layer_zstd/{load}_layers_{height}");
            let sample = |offsets: &Vec<usize>, ours: bool| {
                if !ours {
                    return blocks.decode(load, offsets);
                }
                let disk = Disk::create(Stack::open(&packed)?.into(), &dir.join("upper"), image.size())?;
                load.read(&disk, offsets, image)
            };
            if bench.wants(&name) {
                compare(&name, || load.offsets(image, 512, 128), sample)?;
            }
        }
    }
    Ok(())
}

fn block_size() -> usize {
    Packing::default().block_size as usize
}

fn packed(layer: &Path) -> Result<PathBuf> {
    let (output, mut packing) = (layer.with_extension("zstd"), Packing::default());
    packing.tar = false;
    pack(layer, &output, packing)?;
    recache(&output)?;
    Ok(output)
}

struct Blocks {
    /// Each layer's file, and its zstd frames.
    layers: Vec<(Vec<u8>, Vec<Range<usize>>)>,
    /// For each page of the disk, its layer and its offset in that layer's content.
    pages: Vec<(usize, usize)>,
}

impl Blocks {
    fn of(image: &Image, packed: &[PathBuf]) -> Result<Self> {
        let (mut pages, mut ends) = (Vec::new(), vec![PAGE; packed.len()]);
        for (run, layer) in image.runs(packed.len()) {
            pages.extend((0..run.len()).step_by(PAGE).map(|at| (layer, ends[layer] + at)));
            ends[layer] += run.len();
        }
        let mut layers = Vec::new();
        for path in packed {
            let file = fs::read(path)?;
            let number = |at: usize| u32::from_le_bytes([0, 1, 2, 3].map(|byte| file[at + byte])) as usize;
            // ZFile's header names a table of lengths, which count a checksum after each frame.
            let (table, count, mut next) = (number(40), number(48), 512);
            let frames = (0..count).map(|block| {
                let start = next;
                next += number(table + 4 * block);
                start..next - 4
            });
            let frames = frames.collect();
            layers.push((file, frames));
        }
        Ok(Self { layers, pages })
    }

    /// Microseconds for each request.
    fn decode(&self, load: Load, offsets: &[usize]) -> Result<f64> {
        let (mut seen, block_size) = (HashSet::new(), block_size());
        let pages = offsets.iter().flat_map(|&offset| (offset..offset + load.len).step_by(PAGE));
        let work: Vec<_> = pages
            .map(|offset| (offset, self.pages[offset / PAGE]))
            .filter(|&(_, (layer, at))| load.is_random() || seen.insert((layer, at / block_size)))
            .collect();
        let (mut zstd, mut block) = (zstd::bulk::Decompressor::new()?, vec![1; block_size]);
        let started = Instant::now();
        for (offset, (layer, at)) in work {
            let (file, frames) = &self.layers[layer];
            zstd.decompress_to_buffer(&file[frames[at / block_size].clone()], black_box(&mut block[..]))?;
            ensure!(has_stamp(&block[at % block_size..], offset), "the baseline decoded another block");
        }
        Ok(each(started.elapsed(), offsets.len()))
    }
}
