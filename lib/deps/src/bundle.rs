//! A finished setup as one file, for hosts that have no apt or no network: a tar archive in zstd.
//!
//! Its first entry is [`MARK`], which holds the format's version. The parts follow, as they are on disk.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use crate::{
    Deps, SetupError,
    layout::{BASE_DIR, KERNEL_DIR},
    setup::{locked, staged, sync_tree},
};

const MARK: &str = "aenv-setup";
const VERSION: &str = "1\n";
/// The last is there only if it has been installed.
const PARTS: [&str; 3] = [KERNEL_DIR, BASE_DIR, "firecracker"];

/// `file` is replaced only once the new one is whole.
pub fn export(deps: &Path, file: &Path) -> Result<(), SetupError> {
    Deps::open(deps)?;
    let draft = file.with_added_extension("draft");
    let write = || {
        let mut compressed = zstd::Encoder::new(File::create(&draft)?, 0)?;
        compressed.include_checksum(true)?;
        let (mut archive, mut mark) = (tar::Builder::new(compressed), tar::Header::new_gnu());
        archive.follow_symlinks(false);
        mark.set_size(VERSION.len() as u64);
        archive.append_data(&mut mark, MARK, VERSION.as_bytes())?;
        for part in PARTS.into_iter().filter(|part| deps.join(part).exists()) {
            match deps.join(part) {
                path if path.is_dir() => archive.append_dir_all(part, path)?,
                path => archive.append_file(part, &mut File::open(path)?)?,
            }
        }
        archive.into_inner()?.finish()?.sync_all()?;
        fs::rename(&draft, file)
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft))).map_err(SetupError::file("write", file))
}

/// Adds the parts that `deps` lacks, once all of `file` has passed its checksum.
pub fn import(deps: &Path, file: &Path, mut progress: impl FnMut(&str)) -> Result<(), SetupError> {
    let opened = File::open(file).map_err(SetupError::file("read", file))?;
    locked(deps, &mut progress, |deps, tools, progress| {
        staged(tools, || {
            unpack(opened, tools.dir).map_err(SetupError::file("import", file))?;
            Deps::open(tools.dir).map_err(|cause| SetupError::Bundle { path: file.into(), cause })?;
            sync_tree(tools.dir).map_err(SetupError::file("sync", tools.dir))?;
            for part in PARTS.into_iter().filter(|part| tools.dir.join(part).exists()) {
                let place = deps.join(part);
                if place.exists() {
                    progress(&format!("{part}: it is there already, and is left alone"));
                } else {
                    fs::rename(tools.dir.join(part), &place).map_err(SetupError::file("create", &place))?;
                }
            }
            Ok(())
        })
    })
}

fn unpack(file: File, dir: &Path) -> io::Result<()> {
    let foreign = || io::Error::other("it is not a file of `aenv setup --export`");
    let mut archive = tar::Archive::new(zstd::Decoder::new(file)?);
    let mut entries = archive.entries()?;
    let mark = entries.next().and_then(Result::ok).filter(|it| *it.path_bytes() == *MARK.as_bytes());
    if io::read_to_string(mark.ok_or_else(foreign)?.take(16))? != VERSION {
        return Err(io::Error::other("a newer aenv exported it: upgrade this one"));
    }
    fs::create_dir_all(dir)?;
    for entry in entries {
        entry?.unpack_in(dir)?.then_some(()).ok_or_else(foreign)?;
    }
    // The checksum is at the end.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::tests::finished_setup;

    const VERSION_1: &[u8] = include_bytes!("../fixtures/setup-v1.tar.zst");

    fn imported(bytes: &[u8]) -> (tempfile::TempDir, Result<(), String>) {
        let (deps, file) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
        fs::write(&file, bytes).unwrap();
        let result = import(deps.path(), file.path(), |_| {}).map_err(|error| error.to_string());
        (deps, result)
    }

    #[test]
    fn export_and_version_1_import_as_a_setup_that_needs_no_tool() {
        let (source, file) = (finished_setup(), tempfile::NamedTempFile::new().unwrap());
        fs::write(source.path().join("firecracker"), "elf").unwrap();
        export(source.path(), file.path()).unwrap();
        if std::env::var_os("UPDATE_FIXTURES").is_some() {
            fs::copy(&file, concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/setup-v1.tar.zst")).unwrap();
        }
        for bytes in [&fs::read(&file).unwrap(), VERSION_1] {
            let (deps, result) = imported(bytes);
            assert_eq!((result, deps.path().join("firecracker").is_file()), (Ok(()), true));
            let made = crate::setup(deps.path(), |step| panic!("did something: {step}")).unwrap();
            assert_eq!(made.initramfs(b"").unwrap(), Deps::open(&source).unwrap().initramfs(b"").unwrap());
        }
    }

    #[test]
    fn file_that_is_cut_damaged_foreign_or_newer_leaves_nothing() {
        let mut damaged = VERSION_1.to_vec();
        *damaged.last_mut().unwrap() ^= 1;
        let mut newer = zstd::decode_all(VERSION_1).unwrap();
        newer[512] = b'2';
        for (bytes, said) in [
            (&VERSION_1[..VERSION_1.len() - 2], "cannot import"),
            (&damaged, "cannot import"),
            (b"text", "not a file of"),
            (&zstd::encode_all(&newer[..], 0).unwrap(), "upgrade"),
        ] {
            let (deps, result) = imported(bytes);
            assert!(result.as_ref().is_err_and(|it| it.contains(said)), "{result:?}");
            assert_eq!(fs::read_dir(&deps).unwrap().count(), 1, "only the lock is there");
        }
    }
}
