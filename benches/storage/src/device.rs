//! `device`: a disk of the block daemon, beside a passthrough to a raw file on the same frontend.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Instant;

use aenv_ublkd::{Frontend, Role, ublk_available};
use anyhow::{Result, ensure};
use rustix::fs::{FallocateFlags, fallocate};

use crate::Bench;
use crate::daemon::Daemon;
use crate::image::HEIGHTS;
use crate::layers::{WRITES, empty_file, write_case};
use crate::load::{Load, compare, each};
use crate::passthrough::Passthrough;

const DEPTHS: [usize; 2] = [1, 64];

pub(crate) fn run(bench: &Bench) -> Result<()> {
    let has_ublk = ublk_available();
    let needs_ublk = bench.wanted.iter().any(|name| name.starts_with("device/ublk"));
    ensure!(has_ublk || !needs_ublk, "this host has no ublk");
    let daemon = Daemon::start(&bench.dir)?;
    for (frontend, name, exists) in [(Frontend::Fuse, "fuse", true), (Frontend::Ublk, "ublk", has_ublk)] {
        let rig = Rig { bench, daemon: &daemon, kind: (frontend, Role::Disk), name };
        if exists && bench.wants(&format!("device/{name}_read")) {
            rig.reads()?;
        }
        if exists && bench.wants(&format!("device/{name}_write")) {
            rig.writes()?;
        }
        if exists && bench.wants(&format!("device/{name}_stream")) {
            rig.streams()?;
        }
    }
    Ok(())
}

struct Rig<'a> {
    bench: &'a Bench,
    daemon: &'a Daemon,
    kind: (Frontend, Role),
    name: &'a str,
}

impl Rig<'_> {
    /// The pages of a random sample and the MiB of a sequential one. A small image means a slow host.
    fn sample_size(&self) -> (usize, usize) {
        let mib = self.bench.image.bytes.len() >> 20;
        (8 * mib, mib.div_ceil(4))
    }

    fn reads(&self) -> Result<()> {
        let (image, (pages, mib)) = (&self.bench.image, self.sample_size());
        let passthrough = Passthrough::start(self.name, &image.raw()?)?;
        for height in HEIGHTS {
            self.daemon.with(self.kind, &image.layers(height)?, image.size(), |disk| {
                for load in Load::all(&DEPTHS) {
                    let name = format!("device/{}_read_{load}_layers_{height}", self.name);
                    if self.bench.wants(&name) {
                        compare(
                            &name,
                            || load.offsets(image, pages, mib),
                            |offsets, ours| {
                                load.read(if ours { disk } else { &passthrough.file }, offsets, image)
                            },
                        )?;
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn writes(&self) -> Result<()> {
        let (image, (pages, mib)) = (&self.bench.image, self.sample_size());
        for (height, again) in WRITES {
            let layers = image.layers(height)?;
            for load in Load::all(&DEPTHS) {
                let case = format!("write_{}", write_case(load, height, again));
                let write = |disk: &File, offsets: &[usize]| load.write(disk, offsets, again);
                self.compare_writes(&case, &layers, || load.offsets(image, pages, mib), write)?;
            }
        }
        Ok(())
    }

    /// The whole disk is written, which is more than the daemon leaves unflushed.
    fn streams(&self) -> Result<()> {
        let (image, load) = (&self.bench.image, Load { len: 1 << 20, depth: 1 });
        for (case, flush) in [("stream", false), ("stream_flushed", true)] {
            let write = |disk: &File, offsets: &[usize]| {
                let (writing, written) = (load.write(disk, offsets, false)?, Instant::now());
                if flush {
                    // The daemon's own flush waits for no disk.
                    rustix::fs::sync();
                }
                Ok(writing + each(written.elapsed(), offsets.len()))
            };
            self.compare_writes(case, &[], || load.offsets(image, 0, image.bytes.len() >> 20), write)?;
        }
        Ok(())
    }

    /// Each sample starts on a disk that has had no writes.
    fn compare_writes(
        &self,
        case: &str,
        layers: &[PathBuf],
        offsets: impl Fn() -> Vec<usize>,
        write: impl Fn(&File, &[usize]) -> Result<f64>,
    ) -> Result<()> {
        let (name, size) = (format!("device/{}_{case}", self.name), self.bench.image.size());
        if !self.bench.wants(&name) {
            return Ok(());
        }
        let path = self.bench.dir.join("passed");
        let raw = empty_file(&path, size)?;
        let passthrough = Passthrough::start(self.name, &path)?;
        compare(&name, offsets, |offsets, ours| {
            if ours {
                return self.daemon.with(self.kind, layers, size, |disk| write(disk, offsets));
            }
            let time = write(&passthrough.file, offsets);
            fallocate(&raw, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, size)?;
            time
        })?;
        Ok(fs::remove_file(path)?)
    }
}
