//! Measures layers and the block daemon beside what they cannot beat: a raw file, zstd alone, and
//! a passthrough on the same frontend. `docs/storage.md` describes the cases.

mod compressed;
mod daemon;
mod device;
mod image;
mod layers;
mod load;
mod many;
mod passthrough;
mod snapshot;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::image::Image;

const USAGE: &str = "usage: aenv-bench-storage SCRATCH_DIR [ROW[/START_OF_CASE]...]";

type Run = fn(&Bench) -> Result<()>;
const ROWS: [(&str, Run); 5] = [
    ("layer_read", layers::reads),
    ("layer_write", layers::writes),
    ("layer_zstd", compressed::reads),
    ("device", device::run),
    ("many_devices", many::run),
];
/// It runs only when it is named.
const EXTRA: (&str, Run) = ("layer_snapshot", snapshot::run);

/// What every row works with.
struct Bench {
    dir: PathBuf,
    image: Image,
    wanted: Vec<String>,
}

impl Bench {
    /// Whether any case whose name starts with `prefix` was asked for.
    fn wants(&self, prefix: &str) -> bool {
        self.wanted.iter().any(|wanted| prefix.starts_with(wanted) || wanted.starts_with(prefix))
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [daemon::FLAG, dir] => Ok(aenv_ublkd::run(dir.as_ref())?),
        [passthrough::FLAG, frontend, raw] => passthrough::serve(frontend, raw.as_ref()),
        [scratch, names @ ..] if !scratch.starts_with('-') => measure(scratch.as_ref(), names),
        _ => bail!(USAGE),
    }
}

fn measure(scratch: &Path, names: &[&str]) -> Result<()> {
    let rows = [&ROWS[..], &[EXTRA]].concat();
    if let Some(name) = names.iter().find(|name| rows.iter().all(|row| name.split('/').next() != Some(row.0)))
    {
        let known: Vec<_> = rows.iter().map(|row| row.0).collect();
        bail!("no row {name:?}: choose from {}", known.join(", "));
    }
    let names = if names.is_empty() { &ROWS.map(|row| row.0)[..] } else { names };
    let dir = tempfile::tempdir_in(std::path::absolute(scratch)?)
        .with_context(|| format!("cannot work in {}", scratch.display()))?;
    let wanted = names.iter().map(ToString::to_string).collect();
    let bench = Bench { dir: dir.path().into(), image: Image::generate(dir.path())?, wanted };
    rows.iter().filter(|row| bench.wants(row.0)).try_for_each(|(name, run)| run(&bench).context(*name))
}
