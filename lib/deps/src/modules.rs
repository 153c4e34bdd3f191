//! Makes the kernel's modules into a disk for guests: ext4, in one layer.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::layout::{MODULES_DIR, MODULES_LAYER};
use crate::tool::Tools;
use crate::{Deps, SetupError};

/// Adds the layer to a directory that holds a kernel and its modules, whole or not at all.
pub(crate) fn pack(tools: &Tools, kernel: &Path) -> Result<(), SetupError> {
    let tree = tools.dir.join("indexed/lib/modules");
    fs::create_dir_all(&tree).map_err(SetupError::file("create", &tree))?;
    tools.output(Command::new("cp").arg("-aHT").arg(kernel.join(MODULES_DIR)).arg(&tree))?;
    for release in fs::read_dir(&tree).map_err(SetupError::file("list", &tree))? {
        let release = release.map_err(SetupError::file("list", &tree))?.file_name();
        tools.output(Command::new("depmod").args(["--basedir", "indexed"]).arg(release))?;
    }

    let (raw, layer) = (tools.dir.join("modules.ext4"), tools.dir.join(MODULES_LAYER));
    tools.output(
        Command::new("mke2fs")
            .args(["-q", "-t", "ext4", "-b", "4096", "-O", "^has_journal,^resize_inode", "-d"])
            .args([&tree, &raw])
            .arg(format!("{}k", Deps::MODULES_SIZE >> 10)),
    )?;
    aenv_overlaybd::import_raw(&raw, &layer).map_err(SetupError::ImportLayer)?;
    aenv_fs::sync(&layer).map_err(SetupError::file("sync", &layer))?;
    fs::rename(&layer, kernel.join(MODULES_LAYER)).map_err(SetupError::file("move", &layer))
}
