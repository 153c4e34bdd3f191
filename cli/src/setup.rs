//! `aenv setup`.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;

pub(crate) fn run(deps: &Path) -> Result<()> {
    let start = Instant::now();
    aenv_image::setup(deps, |step| {
        eprintln!("[{:3} s] {step}", start.elapsed().as_secs());
    })?;
    println!("The guest kernel and `base` are in {}", deps.display());
    Ok(())
}
