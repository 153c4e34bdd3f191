//! Makes whichever dependencies are missing, one process at a time, each all or nothing.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use crate::layout::{BASE_DIR, FORMAT, FORMAT_FILE, KERNEL_DIR, MODULES_LAYER, check_format};
use crate::tool::{self, Tools};
use crate::{Deps, DepsError, SetupError, kernel, modules, rootfs};

/// Fills a directory with one part of the dependencies.
type Recipe = fn(&Tools, &Path, &mut dyn FnMut(&str)) -> Result<(), SetupError>;

/// Fetches the guest kernel and builds the root filesystem of `base` in `deps`, telling
/// `progress` of each step. What is already there is left alone.
///
/// Packages come from the Debian mirror in the host's apt configuration, or in the file that
/// `AENV_APT_SOURCES` names, or else from mmdebstrap's default. Nothing is installed on the host.
pub fn setup(deps: &Path, mut progress: impl FnMut(&str)) -> Result<Deps, SetupError> {
    let lacks_modules = || !deps.join(KERNEL_DIR).join(MODULES_LAYER).exists();
    if !missing_parts(deps)?.is_empty() || lacks_modules() {
        if !rustix::process::geteuid().is_root() {
            return Err(SetupError::NotRoot);
        }
        tool::check_installed()?;
        locked(deps, &mut progress, |deps, tools, progress| {
            for (name, recipe) in missing_parts(deps)? {
                staged(tools, || make(tools, recipe, &deps.join(name), progress))?;
            }
            if lacks_modules() {
                progress("kernel: making its modules into a disk");
                staged(tools, || modules::pack(tools, &deps.join(KERNEL_DIR)))?;
            }
            Ok(())
        })?;
    }
    Ok(Deps::open(deps)?)
}

/// Gives `work` the absolute path of `deps`, once no other setup works there.
pub(crate) fn locked(
    deps: &Path,
    progress: &mut dyn FnMut(&str),
    work: impl FnOnce(&Path, &Tools, &mut dyn FnMut(&str)) -> Result<(), SetupError>,
) -> Result<(), SetupError> {
    fs::create_dir_all(deps).map_err(SetupError::file("create", deps))?;
    let deps = fs::canonicalize(deps).map_err(SetupError::file("resolve", deps))?;
    let lock = lock(&deps.join("setup.lock"), progress)?;
    work(&deps, &Tools { dir: &deps.join("staging"), lock: &lock }, progress)
}

/// Works in an empty directory, and leaves none.
pub(crate) fn staged(tools: &Tools, work: impl FnOnce() -> Result<(), SetupError>) -> Result<(), SetupError> {
    remove_tree(tools.dir)?;
    work().and(remove_tree(tools.dir))
}

fn missing_parts(deps: &Path) -> Result<Vec<(&'static str, Recipe)>, DepsError> {
    let parts: [(_, Recipe); 2] = [(KERNEL_DIR, kernel::fetch), (BASE_DIR, rootfs::build)];
    let mut missing = Vec::new();
    for (name, recipe) in parts {
        match check_format(&deps.join(name)) {
            Err(DepsError::Missing { .. }) => missing.push((name, recipe)),
            other => other?,
        }
    }
    Ok(missing)
}

fn lock(path: &Path, progress: &mut dyn FnMut(&str)) -> Result<File, SetupError> {
    let file = File::options()
        .read(true)
        .append(true)
        .create(true)
        .open(path)
        .map_err(SetupError::file("create", path))?;
    match file.try_lock() {
        Ok(()) => Ok(()),
        Err(TryLockError::WouldBlock) => {
            progress("waiting for another `aenv setup`");
            file.lock()
        }
        Err(TryLockError::Error(cause)) => Err(cause),
    }
    .map_err(SetupError::file("lock", path))?;
    Ok(file)
}

fn make(
    tools: &Tools,
    recipe: Recipe,
    destination: &Path,
    progress: &mut dyn FnMut(&str),
) -> Result<(), SetupError> {
    let out = tools.dir.join("out");
    fs::create_dir_all(&out).map_err(SetupError::file("create", &out))?;
    recipe(tools, &out, progress)?;
    let format = out.join(FORMAT_FILE);
    fs::write(&format, format!("{FORMAT}\n")).map_err(SetupError::file("write", &format))?;
    sync_tree(&out).map_err(SetupError::file("sync", &out))?;
    fs::rename(&out, destination).map_err(SetupError::file("create", destination))
}

/// Without this, a power cut could keep the rename and lose the files.
pub(crate) fn sync_tree(dir: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let kind = entry.file_type()?;
        if kind.is_dir() {
            sync_tree(&entry.path())?;
        } else if kind.is_file() {
            File::open(entry.path())?.sync_all()?;
        }
    }
    File::open(dir)?.sync_all()
}

fn remove_tree(dir: &Path) -> Result<(), SetupError> {
    aenv_fs::unless_missing(fs::remove_dir_all(dir)).map_err(SetupError::file("remove", dir))
}
