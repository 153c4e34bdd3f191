//! `aenv setup` and `aenv doctor`: getting a host ready.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::Instant,
};

use aenv_node::{Config, Finding, Verdict};
use anyhow::Result;

use crate::{listing::Listing, progress};

#[derive(clap::Args)]
pub(crate) struct SetupArgs {
    /// Also install upstream's release of Firecracker, which is used in place of one on PATH
    #[arg(long)]
    firecracker: bool,
    /// Then write the result to a file, for hosts without apt or a network
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
    /// Take what is missing from a file that another host has exported
    #[arg(long, value_name = "FILE")]
    import: Option<PathBuf>,
}

pub(super) fn run(SetupArgs { firecracker, export, import }: &SetupArgs, config: &Config) -> Result<()> {
    let (start, spinner) = (Instant::now(), progress::spinner("Setting up"));
    let tell = |step: &str| spinner.suspend(|| eprintln!("[{:3} s] {step}", start.elapsed().as_secs()));
    if let Some(file) = import {
        aenv_deps::import(&config.deps, file, tell)?;
    }
    aenv_deps::setup(&config.deps, tell)?;
    drop(spinner);
    say!("The guest kernel and `base` are in {}", config.deps.display())?;

    let release = config.firecracker();
    if *firecracker || release.is_lacking() {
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
    if let Some(file) = export {
        aenv_deps::export(&config.deps, file)?;
        say!("On another host, run `aenv setup --import {}`", file.display())?;
    }
    Ok(())
}

#[derive(clap::Args)]
pub(crate) struct DoctorArgs {
    /// Also create, fork, pause and resume a sandbox on a throwaway node, kill that node, and print the times
    #[arg(long)]
    exercise: bool,
    /// What that sandbox fetches, to try its egress
    #[arg(long, requires = "exercise", default_value = "https://example.com")]
    url: String,
    #[command(flatten)]
    listing: Listing,
}

pub(super) fn doctor(
    DoctorArgs { exercise, url, listing }: &DoctorArgs,
    config: &Config,
    file: Option<&Path>,
) -> Result<ExitCode> {
    let mut findings = aenv_node::diagnose(config);
    let has_problem = |findings: &[Finding]| findings.iter().any(|it| it.verdict == Verdict::Problem);
    if *exercise && has_problem(&findings) {
        eprintln!("Nothing is exercised, since a node would not start");
    } else if *exercise {
        let _spinner = progress::spinner("Exercising a throwaway node");
        findings.extend(super::exercise::run(config, file, url)?);
    }
    listing.print(&findings, ["CHECK", "VERDICT", "DETAIL"], |it| {
        [it.check.into(), format!("{:?}", it.verdict).to_lowercase(), it.detail.clone()]
    })?;
    Ok(ExitCode::from(u8::from(has_problem(&findings))))
}
