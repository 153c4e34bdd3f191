//! The agent as the kernel's `modprobe`, so that an image needs none.

use std::ffi::CStr;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::Advice;
use rustix::io::Errno;

use super::index::{Index, name_of};
use super::{MOUNT, of_this_kernel};

/// The path under which the kernel runs the agent, with the arguments `-q -- NAME`.
pub(crate) const HELPER: &str = "/dev/.aenv/modprobe";
/// Has the kernel decompress the file.
const MODULE_INIT_COMPRESSED_FILE: i32 = 4;

pub(crate) fn run(wanted: &str) -> Result<()> {
    let dir = of_this_kernel(MOUNT);
    let index = Index::read(&dir, wanted).context("cannot read the modules' indexes")?;
    let plan = index.plan(wanted);
    ensure!(!plan.is_empty(), "there is no module {wanted}");
    for (file, needed) in plan {
        let inserted = insert(&dir.join(file));
        if needed {
            inserted?;
        }
    }
    Ok(())
}

/// As systemd has them. Each driver would make an interface with the name that users ask for.
fn options(module: &str) -> &'static CStr {
    match module {
        "bonding" => c"max_bonds=0",
        "dummy" => c"numdummies=0",
        "ifb" => c"numifbs=0",
        _ => c"",
    }
}

pub(crate) fn insert(path: &Path) -> Result<()> {
    let name = name_of(path.to_str().unwrap_or_default()).replace('-', "_");
    // The kernel would decompress and verify it before it found that out.
    if std::fs::read(format!("/sys/module/{name}/initstate")).is_ok_and(|state| state == b"live\n") {
        return Ok(());
    }
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let flags = if path.extension().is_some_and(|it| it == "ko") { 0 } else { MODULE_INIT_COMPRESSED_FILE };
    let inserted = rustix::system::finit_module(&file, options(&name), flags);
    let _ = rustix::fs::fadvise(&file, 0, None, Advice::DontNeed);
    match inserted {
        // NODEV is a driver for hardware that this machine lacks, such as a CPU extension.
        Ok(()) | Err(Errno::EXIST | Errno::NODEV) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot load {}", path.display())),
    }
}
