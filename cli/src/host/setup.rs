//! `aenv setup` and `aenv doctor`: getting a host ready.

use std::{process::ExitCode, time::Instant};

use aenv_node::{Config, Verdict};
use anyhow::Result;

use crate::{listing::Listing, progress};

pub(super) fn run(firecracker: bool, config: &Config) -> Result<()> {
    let (start, spinner) = (Instant::now(), progress::spinner("Setting up"));
    aenv_deps::setup(&config.deps, |step| {
        spinner.suspend(|| eprintln!("[{:3} s] {step}", start.elapsed().as_secs()));
    })?;
    drop(spinner);
    say!("The guest kernel and `base` are in {}", config.deps.display())?;

    let release = config.firecracker();
    if firecracker || release.is_lacking() {
        let bar = progress::bar("firecracker", "fetching");
        let installing = release.install(|done, total| {
            bar.set_length(total.unwrap_or(done));
            bar.set_position(done);
        });
        let installed =
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(installing);
        bar.finish_and_clear();
        say!("Firecracker is {}", installed?.display())?;
    }
    Ok(())
}

pub(super) fn doctor(listing: &Listing, config: &Config) -> Result<ExitCode> {
    let findings = aenv_node::diagnose(config);
    listing.print(&findings, ["CHECK", "VERDICT", "DETAIL"], |it| {
        [it.check.into(), format!("{:?}", it.verdict).to_lowercase(), it.detail.clone()]
    })?;
    Ok(ExitCode::from(u8::from(findings.iter().any(|it| it.verdict == Verdict::Problem))))
}
