//! The disk that every case reads, as a raw file and as stacks of layers.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use aenv_bench_row::is_quick;
use aenv_overlaybd::LayerWriter;
use anyhow::{Context, Result};
use rustix::fs::{Advice, fadvise};

pub(crate) const PAGE: usize = 4096;
pub(crate) const HEIGHTS: [usize; 2] = [1, 128];

pub(crate) struct Image {
    /// This program's code over and over, so that it compresses as a guest's does. Each page starts
    /// with its offset.
    pub(crate) bytes: Vec<u8>,
    dir: PathBuf,
}

impl Image {
    pub(crate) fn generate(dir: &Path) -> Result<Self> {
        let mib = match std::env::var("AENV_BENCH_IMAGE_MIB") {
            Ok(text) => {
                text.parse().ok().filter(|&mib| mib > 0).context("AENV_BENCH_IMAGE_MIB is no size")?
            }
            Err(_) if is_quick() => 2,
            Err(_) => 256,
        };
        let (code, size) = (fs::read("/proc/self/exe")?, mib << 20);
        let mut bytes = Vec::with_capacity(size);
        while bytes.len() < size {
            bytes.extend_from_slice(&code[..code.len().min(size - bytes.len())]);
        }
        for offset in (0..size).step_by(PAGE) {
            stamp(&mut bytes[offset..], offset);
        }
        Ok(Self { bytes, dir: dir.into() })
    }

    pub(crate) fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub(crate) fn raw(&self) -> Result<PathBuf> {
        let path = self.dir.join("raw");
        if !path.exists() {
            fs::write(&path, &self.bytes)?;
            recache(&path)?;
        }
        Ok(path)
    }

    /// Cuts the disk into runs of 4 KiB to 512 KiB, each power of two as often as any other, and
    /// deals them at random to `height` layers.
    pub(crate) fn runs(&self, height: usize) -> Vec<(Range<usize>, usize)> {
        let (mut random, mut runs, mut start) = (fastrand::Rng::with_seed(1), Vec::new(), 0);
        while start < self.bytes.len() {
            let end = self.bytes.len().min(start + (PAGE << random.u32(0..8)));
            runs.push((start..end, random.usize(0..height)));
            start = end;
        }
        runs
    }

    pub(crate) fn layers(&self, height: usize) -> Result<Vec<PathBuf>> {
        let runs = self.runs(height);
        let layer = |number| {
            let path = self.dir.join(format!("layer-{number}-of-{height}"));
            if !path.exists() {
                let mut writer = LayerWriter::create(&path, self.size())?;
                for (run, _) in runs.iter().filter(|run| run.1 == number) {
                    writer.write(run.start as u64, &self.bytes[run.clone()])?;
                }
                writer.finish()?;
                recache(&path)?;
            }
            Ok(path)
        };
        (0..height).map(layer).collect()
    }
}

pub(crate) fn stamp(page: &mut [u8], offset: usize) {
    page[..8].copy_from_slice(&(offset as u64).to_le_bytes());
}

pub(crate) fn has_stamp(page: &[u8], offset: usize) -> bool {
    page[..8] == (offset as u64).to_le_bytes()
}

/// Reads a file into the page cache afresh, since how it was written decides the size of its
/// pages there, and so the speed of reading it.
pub(crate) fn recache(path: &Path) -> Result<()> {
    let mut file = File::open(path)?;
    file.sync_all()?;
    fadvise(&file, 0, None, Advice::DontNeed)?;
    io::copy(&mut file, &mut io::sink())?;
    Ok(())
}
