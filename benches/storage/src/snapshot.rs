//! `layer_snapshot`: the parts of a snapshot and a resume that are storage's, without a VM.

use std::fs::{self, File};
use std::path::Path;
use std::time::Instant;

use aenv_overlaybd::{LayerWriter, Stack};
use aenv_ublkd::{Frontend, Role};
use anyhow::Result;

use crate::Bench;
use crate::daemon::Daemon;
use crate::image::PAGE;
use crate::layers::empty_file;
use crate::load::{Target, compare, each};

const MIB: usize = 1 << 20;

pub(crate) fn run(bench: &Bench) -> Result<()> {
    let Bench { image, dir, .. } = bench;
    let (daemon, layer, len) = (Daemon::start(dir)?, dir.join("sealed"), 4 * image.bytes.len());
    let piece = |offset: usize, len| &image.bytes[offset % image.bytes.len()..][..len];
    let fill = |file: &File, len| (0..len).step_by(MIB).try_for_each(|at| file.write(piece(at, MIB), at));
    let raw = || synced(&layer, || fill(&empty_file(&layer, 0)?, len));
    let case = |name: &str, sample: &dyn Fn(bool) -> Result<f64>| {
        let name = format!("layer_snapshot/{name}");
        if bench.wants(&name) { compare(&name, || (), |(), ours| sample(ours)) } else { Ok(()) }
    };

    // Beside the same after a 64th of the writes.
    case("seal", &|ours| {
        daemon.with((Frontend::Fuse, Role::Disk), &[], len as u64, |disk| {
            fill(disk, if ours { len } else { len / 64 })?;
            synced(&layer, || daemon.seal(&layer))
        })
    })?;
    case("capture", &|ours| match ours {
        true => daemon.with((Frontend::Fuse, Role::Capture), &[], len as u64, |capture| {
            synced(&layer, || fill(capture, len).and_then(|()| daemon.seal(&layer)))
        }),
        false => raw(),
    })?;
    case("writer", &|ours| match ours {
        true => synced(&layer, || {
            let mut writer = LayerWriter::create(&layer, len as u64)?;
            (0..len).step_by(PAGE).try_for_each(|at| writer.write(at as u64, piece(at, PAGE)))?;
            Ok(writer.finish()?)
        }),
        false => raw(),
    })?;
    // Beside opening the files alone.
    let layers = image.layers(128)?;
    case("open_128", &|ours| {
        let started = Instant::now();
        match ours {
            true => drop(Stack::open(&layers)?),
            false => drop(layers.iter().map(File::open).collect::<Result<Vec<_>, _>>()?),
        }
        Ok(each(started.elapsed(), 1))
    })
}

/// Microseconds to make the file at `path` and sync it. It is removed afterwards.
fn synced(path: &Path, make: impl FnOnce() -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    make()?;
    let file = File::options().write(true).open(path)?;
    file.sync_all()?;
    let time = each(started.elapsed(), 1);
    fs::remove_file(path)?;
    file.set_len(0)?;
    file.sync_all()?;
    Ok(time)
}
