//! COPY and ADD: from an archive that the node sends, or from an earlier stage's disk.

use std::fs;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::thread;

use aenv_context::{Context, Owners, Rules};
use aenv_protocol::step::{Copy, Files};
use anyhow::{Context as _, Result};
use rustix::thread::UnshareFlags;

use super::input::Part;
use super::mounts;
use super::unpack::Target;
use crate::settings::STATE_DIR;
use crate::sys::namespace::unshare;

const BUFFER: usize = 256 << 10;
/// What a boot adds to an empty disk, and so to a stage that starts from `scratch`.
const BOOT_PATHS: [&str; 13] = [
    "/dev",
    "/proc",
    "/sys",
    "/tmp",
    "/run",
    "/run/lock",
    "/lib",
    "/lib/modules",
    "/etc",
    "/etc/hosts",
    "/etc/hostname",
    "/etc/mtab",
    "/etc/resolv.conf",
];

pub(super) fn run(job: &Copy) -> Result<()> {
    let owner = job.owner.as_deref().map(owner).transpose()?;
    let stage = match job.files {
        Files::Disk { disk, .. } => {
            mounts::begin_staging()?;
            Some(mounts::detached(&mounts::disk(disk)?, "")?)
        }
        Files::Archive { .. } => None,
    };
    if job.as_docker {
        // Files for `/dev` or `/sys` go on the disk, below what is mounted there.
        enter(&mounts::detached(Path::new("/"), "")?).context("cannot enter the root disk")?;
    }
    match (&job.files, stage) {
        (Files::Archive { source }, _) => {
            Target::new(job, source, owner)?.unpack(BufReader::with_capacity(BUFFER, Part::next()))
        }
        (Files::Disk { sources, parents, exclude, from_scratch, .. }, stage) => {
            let stage = stage.context("the stage is not mounted")?;
            let (reader, writer) = io::pipe()?;
            let (chosen, source) = std::sync::mpsc::channel();
            thread::scope(|scope| {
                let packing = scope.spawn(move || -> Result<()> {
                    // The stage's links lead to the stage's files.
                    enter(&stage).context("cannot enter the stage")?;
                    let added =
                        BOOT_PATHS.into_iter().filter(|it| *from_scratch && is_from_boot(it.as_ref()));
                    let tree = Context::new(Path::new("/"), Rules::new(added)?)?;
                    let mut found = Vec::new();
                    for source in sources {
                        found.extend(tree.find(source, *parents)?);
                    }
                    let exclude = Rules::new(exclude.iter().map(String::as_str))?;
                    let Some(selection) = tree.select(&found, &exclude)? else { return Ok(()) };
                    chosen.send(selection.source.clone())?;
                    Ok(selection.pack(BufWriter::with_capacity(BUFFER, writer), Owners::Kept)?.flush()?)
                });
                let unpacked = source.recv().map_or(Ok(()), |source| {
                    let mut reader = BufReader::with_capacity(BUFFER, reader);
                    let unpacked = Target::new(job, &source, owner).and_then(|it| it.unpack(&mut reader));
                    // The packer can then only fail for a reason of its own, which is the better one.
                    io::copy(&mut reader, &mut io::sink())?;
                    unpacked
                });
                packing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(unpacked)
            })
        }
    }
}

/// Whether no step has put anything at or below `path`.
fn is_from_boot(path: &Path) -> bool {
    let is_listed = BOOT_PATHS.iter().any(|it| path == Path::new(it));
    match (path.read_link(), fs::read_dir(path)) {
        (Ok(original), _) => original.starts_with(STATE_DIR) || original.starts_with("/proc"),
        (_, Ok(entries)) => {
            let is_usual = is_listed || path.parent() == Some(Path::new("/lib/modules"));
            is_usual && entries.flatten().all(|entry| is_from_boot(&entry.path()))
        }
        // A boot keeps the lines that are there.
        _ if path.ends_with("hosts") => {
            is_listed && fs::read(path).is_ok_and(|it| it == crate::init::missing_hosts("").as_bytes())
        }
        _ => is_listed,
    }
}

/// Makes a mount this thread's root.
fn enter(root: &OwnedFd) -> io::Result<()> {
    unshare(UnshareFlags::FS)?;
    rustix::process::fchdir(root)?;
    std::os::unix::fs::chroot(".")
}

/// As in Docker, a lone number is the group's too.
fn owner(name: &str) -> Result<(u32, u32)> {
    let (user, _) = super::account(name)?;
    Ok((user.uid, name.parse().unwrap_or(user.gid)))
}
