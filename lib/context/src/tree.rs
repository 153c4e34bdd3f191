//! A whole directory, as `aenv upload` and `aenv download` copy it.

use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tar::{EntryType, Header};

use crate::{Error, Owners, Packer};

/// Visits `root` and all below it, with each one's name from there. Directories come before what they hold.
/// Only `root` is followed if it is a link, and a special file is an error.
pub fn walk_tree(
    root: &Path,
    mut visit: impl FnMut(&Path, &Path, &Metadata) -> io::Result<()>,
) -> Result<(), Error> {
    let mut visit = |name: &Path, path: &Path, file: io::Result<Metadata>| {
        let file = file.map_err(Error::file("read", path))?;
        if !(file.is_file() || file.is_dir() || file.is_symlink()) {
            return Err(Error::Special(path.into()));
        }
        visit(name, path, &file).map(|()| file.is_dir()).map_err(Error::file("read", path))
    };
    let is_directory = visit(Path::new("."), root, root.metadata())?;
    let mut unseen = Vec::from_iter(is_directory.then(PathBuf::new));
    while let Some(directory) = unseen.pop() {
        let whole = root.join(&directory);
        for entry in fs::read_dir(&whole).map_err(Error::file("list", &whole))? {
            let entry = entry.map_err(Error::file("list", &whole))?;
            let name = directory.join(entry.file_name());
            if visit(&name, &entry.path(), entry.metadata())? {
                unseen.push(name);
            }
        }
    }
    Ok(())
}

/// Writes a directory's archive as it walks, with the directory itself as `.`.
///
/// The last entry is a global PAX header, whose `comment` is empty, or says why the archive stops short.
/// A stream has no other way to give a cause, and a tar that is cut between two files looks whole.
pub fn pack_tree(root: &Path, out: impl Write) -> Result<(), Error> {
    let mut packer = Packer::new(out, Owners::Root);
    let walked = walk_tree(root, |name, path, file| packer.append(name, path, file, false));
    let closed = close(packer, &walked.as_ref().err().map(Error::to_string).unwrap_or_default());
    walked.and(closed.map_err(Error::file("pack", root)))
}

fn close(mut packer: Packer<impl Write>, failure: &str) -> io::Result<()> {
    let rest = format!(" comment={failure}\n");
    // A record starts with its own length, which counts those digits too.
    let digits = |length: usize| length.to_string().len();
    let record = format!("{}{rest}", rest.len() + digits(rest.len() + digits(rest.len())));
    let mut header = Header::new_ustar();
    header.set_entry_type(EntryType::XGlobalHeader);
    header.set_mode(0o644);
    header.set_size(record.len() as u64);
    packer.archive().append_data(&mut header, "pax_global_header", record.as_bytes())?;
    packer.finish()?.flush()
}

/// What the last entry of [`pack_tree`] says has failed, given its contents.
pub fn tree_failure(record: &str) -> Option<&str> {
    let failure = record.split_once(" comment=").map_or(record, |(_, failure)| failure).trim_end();
    (!failure.is_empty()).then_some(failure)
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixListener;

    use super::*;

    fn entries(root: &Path) -> Vec<(String, String)> {
        let mut packed = Vec::new();
        let _ = pack_tree(root, &mut packed);
        let read = |mut entry: tar::Entry<_>| {
            let mut contents = String::new();
            entry.read_to_string(&mut contents).unwrap();
            (entry.path().unwrap().display().to_string(), contents)
        };
        tar::Archive::new(&packed[..]).entries().unwrap().map(|entry| read(entry.unwrap())).collect()
    }

    #[test]
    fn archive_ends_by_saying_whether_it_is_whole() {
        let dir = tempfile::tempdir().unwrap();
        let large = "a".repeat(300_000);
        fs::write(dir.path().join("large"), &large).unwrap();
        let found = entries(dir.path());
        assert_eq!(found[..2], [(".".into(), String::new()), ("large".into(), large)]);
        assert_eq!((&*found[2].1, tree_failure(&found[2].1)), ("12 comment=\n", None));

        UnixListener::bind(dir.path().join("socket")).unwrap();
        let (_, last) = entries(dir.path()).pop().unwrap();
        assert!(tree_failure(&last).unwrap().contains("socket is a special file"));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn file_that_misstates_its_size_is_packed_whole() {
        let found = entries(Path::new("/proc/sys/fs/inotify"));
        let wanted = fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").unwrap();
        assert!(found.contains(&("max_user_watches".into(), wanted)));
    }
}
