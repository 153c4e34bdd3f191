//! `layer_read` and `layer_write`: a disk in this process, beside a raw file.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use aenv_overlaybd::{Disk, Stack};
use anyhow::Result;

use crate::Bench;
use crate::image::HEIGHTS;
use crate::load::{Load, Target, compare};

pub(crate) const DEPTHS: [usize; 3] = [1, 8, 64];
/// The height of the stack, and whether the places were written before. Rewrites find their place
/// in the upper layer, whatever is beneath.
pub(crate) const WRITES: [(usize, bool); 3] = [(1, false), (128, false), (1, true)];

pub(crate) fn write_case(load: Load, height: usize, again: bool) -> String {
    format!("{}{load}_layers_{height}", if again { "again_" } else { "" })
}

/// A file that is all hole.
pub(crate) fn empty_file(path: &Path, size: u64) -> Result<File> {
    let file = File::options().read(true).write(true).create_new(true).open(path)?;
    file.set_len(size)?;
    Ok(file)
}

pub(crate) fn reads(bench: &Bench) -> Result<()> {
    let Bench { image, dir, .. } = bench;
    let raw = File::open(image.raw()?)?;
    for height in HEIGHTS {
        let disk =
            Disk::create(Stack::open(&image.layers(height)?)?.into(), &dir.join("upper"), image.size())?;
        for load in Load::all(&DEPTHS) {
            let name = format!("layer_read/{load}_layers_{height}");
            if bench.wants(&name) {
                compare(
                    &name,
                    || load.offsets(image, 32768, 128),
                    |offsets, ours| load.read(if ours { &disk as &dyn Target } else { &raw }, offsets, image),
                )?;
            }
        }
    }
    Ok(())
}

pub(crate) fn writes(bench: &Bench) -> Result<()> {
    let Bench { image, dir, .. } = bench;
    let path = dir.join("written");
    for (height, again) in WRITES {
        let stack = Arc::new(Stack::open(&image.layers(height)?)?);
        for load in Load::all(&DEPTHS) {
            let name = format!("layer_write/{}", write_case(load, height, again));
            let sample = |offsets: &Vec<usize>, ours| {
                let time = match ours {
                    true => load.write(&Disk::create(stack.clone(), &path, image.size())?, offsets, again),
                    false => load.write(&empty_file(&path, image.size())?, offsets, again),
                };
                fs::remove_file(&path)?;
                time
            };
            if bench.wants(&name) {
                compare(&name, || load.offsets(image, 8192, 64), sample)?;
            }
        }
    }
    Ok(())
}
