//! Builds the root filesystem of `base` from Debian's packages, into `base/`.

use std::path::Path;
use std::process::Command;

use crate::SetupError;
use crate::apt::{Mirror, SUITE};
use crate::layout::BASE_LAYER;
use crate::tool::Tools;

const PACKAGES: &str = "bash,ca-certificates,curl,git,iproute2,procps,python-is-python3,python3,sudo";
const DPKG_OPTIONS: [&str; 5] = [
    "force-unsafe-io",
    "path-exclude=/usr/share/doc/*",
    "path-include=/usr/share/doc/*/copyright",
    "path-exclude=/usr/share/locale/*",
    "path-exclude=/usr/share/man/*/*",
];
const CUSTOMIZE: &str = include_str!("customize.sh");
const DISK_SIZE: &str = "4G";

pub(crate) fn build(tools: &Tools, out: &Path, progress: &mut dyn FnMut(&str)) -> Result<(), SetupError> {
    let tree = tools.dir.join("root");
    tools.follow("mmdebstrap", bootstrap(&Mirror::of_host(tools)?, &tree), |line| {
        // mmdebstrap announces each long phase as `I: installing essential packages...`.
        let phase = line.strip_prefix("I: ").and_then(|l| l.strip_suffix("..."));
        if let Some(phase) = phase {
            progress(&format!("base: {phase}"));
        }
    })?;

    progress("base: making the filesystem");
    let raw = tools.dir.join("rootfs.ext4");
    tools.output(
        Command::new("mke2fs")
            .args(["-q", "-t", "ext4", "-b", "4096", "-m", "0"])
            // Whatever is left to initialise lazily, every guest would write to its own layer.
            .args(["-E", "lazy_itable_init=0,lazy_journal_init=0", "-d"])
            .args([&tree, &raw])
            .arg(DISK_SIZE),
    )?;

    progress("base: writing the layer");
    aenv_overlaybd::import_raw(&raw, &out.join(BASE_LAYER)).map_err(SetupError::ImportLayer)
}

fn bootstrap(mirror: &Mirror, tree: &Path) -> Command {
    // mmdebstrap mounts parts of the host's /dev in the tree. In a namespace of their own they
    // cannot outlive it, so removing the tree after an interruption never reaches the host.
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "--propagation=private", "mmdebstrap"])
        .args(["--mode=root", "--format=directory", "--variant=minbase"])
        .args(["--architectures=amd64", "--include", PACKAGES])
        .args(DPKG_OPTIONS.map(|option| format!("--dpkgopt={option}")))
        .arg("--aptopt=Acquire::Retries \"3\";")
        .args(mirror.options.iter().map(|line| format!("--aptopt={line}")))
        .env("AENV_CUSTOMIZE", CUSTOMIZE)
        .arg("--customize-hook=chroot \"$1\" sh -c \"$AENV_CUSTOMIZE\"")
        .arg(SUITE)
        .arg(tree)
        .args(&mirror.sources);
    command
}
