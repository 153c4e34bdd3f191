//! The layout of the dependencies on disk, and reading them.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::DepsError;
use crate::cpio::Archive;

pub(crate) const KERNEL_DIR: &str = "kernel";
pub(crate) const KERNEL_ELF: &str = "vmlinux";
pub(crate) const BOOT_MODULES_DIR: &str = "initramfs";
pub(crate) const MODULES_DIR: &str = "modules";
pub(crate) const MODULES_LAYER: &str = "modules.lsmt";
pub(crate) const BASE_DIR: &str = "base";
pub(crate) const BASE_LAYER: &str = "rootfs.lsmt";
pub(crate) const FORMAT_FILE: &str = "format";
pub(crate) const FORMAT: &str = "1";

/// The files that [`setup`](crate::setup) made.
#[derive(Debug, Clone)]
pub struct Deps {
    root: PathBuf,
}

impl Deps {
    /// The size of the disk in [`Deps::modules_layer`]. Saved guests depend on it.
    pub const MODULES_SIZE: u64 = 256 << 20;

    /// Checks that `path` holds a finished setup.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, DepsError> {
        let path = path.as_ref();
        let root = std::path::absolute(path).map_err(unreadable(path))?;
        check_format(&root.join(KERNEL_DIR))?;
        check_format(&root.join(BASE_DIR))?;
        let deps = Self { root };
        for file in [deps.kernel(), deps.base_layer()] {
            fs::metadata(&file).map_err(unreadable(&file))?;
        }
        Ok(deps)
    }

    /// The guest kernel, an ELF file. The path is absolute.
    pub fn kernel(&self) -> PathBuf {
        self.root.join(KERNEL_DIR).join(KERNEL_ELF)
    }

    /// The kernel's modules: ext4 in a sealed overlaybd layer, unless an older `setup` left it out.
    pub fn modules_layer(&self) -> Option<PathBuf> {
        Some(self.root.join(KERNEL_DIR).join(MODULES_LAYER)).filter(|layer| layer.is_file())
    }

    /// The root filesystem of `base`: ext4 in a sealed overlaybd layer. The path is absolute.
    pub fn base_layer(&self) -> PathBuf {
        self.root.join(BASE_DIR).join(BASE_LAYER)
    }

    /// An uncompressed initramfs with `agent` as `/init`, and the modules it has to load in
    /// `/modules`, whose names sort in load order. The same input gives the same bytes.
    pub fn initramfs(&self, agent: &[u8]) -> Result<Vec<u8>, DepsError> {
        let dir = self.root.join(KERNEL_DIR).join(BOOT_MODULES_DIR);
        let mut modules = fs::read_dir(&dir)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>())
            .map_err(unreadable(&dir))?;
        modules.sort();

        let mut archive = Archive::default();
        archive.directory("dev");
        archive.character_device("dev/console", 5, 1);
        archive.file("init", 0o755, agent);
        archive.directory("modules");
        for name in modules {
            let path = dir.join(&name);
            let module = fs::read(&path).map_err(unreadable(&path))?;
            archive.file(&format!("modules/{}", name.display()), 0o644, &module);
        }
        Ok(archive.finish())
    }
}

/// Succeeds if `part` exists in the layout this code knows.
pub(crate) fn check_format(part: &Path) -> Result<(), DepsError> {
    fs::metadata(part).map_err(unreadable(part))?;
    let path = part.join(FORMAT_FILE);
    let found = fs::read_to_string(&path).map_err(|cause| DepsError::Read { path, cause })?;
    if found.trim() == FORMAT {
        Ok(())
    } else {
        Err(DepsError::UnknownFormat { path: part.to_owned(), found: found.trim().to_owned() })
    }
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> DepsError {
    move |cause| {
        let path = path.to_owned();
        match cause.kind() {
            ErrorKind::NotFound => DepsError::Missing { path },
            _ => DepsError::Read { path, cause },
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn finished_setup() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, content) in [
            ("kernel/format", "1\n"),
            ("kernel/vmlinux", "elf"),
            ("kernel/initramfs/01-second.ko", "two"),
            ("kernel/initramfs/00-first.ko", "one"),
            ("kernel/modules.lsmt", "layer"),
            ("base/format", "1\n"),
            ("base/rootfs.lsmt", "layer"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        root
    }

    #[test]
    fn a_missing_part_says_to_run_setup() {
        let root = finished_setup();
        fs::remove_dir_all(root.path().join("base")).unwrap();
        let message = Deps::open(root.path()).unwrap_err().to_string();
        assert!(message.ends_with("base is missing: run `aenv setup`"));
    }

    #[test]
    fn a_setup_without_the_modules_layer_opens() {
        let root = finished_setup();
        assert!(Deps::open(root.path()).unwrap().modules_layer().is_some());
        fs::remove_file(root.path().join("kernel/modules.lsmt")).unwrap();
        assert_eq!(Deps::open(root.path()).unwrap().modules_layer(), None);
    }

    #[test]
    fn setup_does_nothing_when_everything_is_there() {
        let root = finished_setup();
        crate::setup(root.path(), |step| panic!("did something: {step}")).unwrap();
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 2);
    }

    #[test]
    fn a_newer_format_is_refused_and_kept() {
        let root = finished_setup();
        let format = root.path().join("kernel/format");
        fs::write(&format, "2\n").unwrap();
        assert!(matches!(Deps::open(root.path()), Err(DepsError::UnknownFormat { .. })));
        assert!(crate::setup(root.path(), |_| ()).is_err());
        assert_eq!(fs::read_to_string(format).unwrap(), "2\n");
    }

    #[test]
    fn the_initramfs_is_repeatable_and_keeps_the_load_order() {
        let [first, second] = [finished_setup(), finished_setup()].map(|root| {
            let deps = Deps::open(root.path()).unwrap();
            String::from_utf8(deps.initramfs(b"agent").unwrap()).unwrap()
        });
        assert_eq!(first, second);
        let positions = ["init\0", "agent", "modules/00-first.ko", "modules/01-second.ko"]
            .map(|text| first.find(text).unwrap());
        assert!(positions.is_sorted());
    }
}
