//! Reads a directory's archive, as a guest sends it.

use std::cell::Cell;
use std::io::{self, BufWriter, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use tar::EntryType;

use super::drafts::Drafts;
use crate::client::{body::PIECE, terminal::printable};

/// The `tar` crate holds an entry's long names and PAX records in memory, however large they claim to be.
const LARGEST_HEADERS: u64 = 64 << 10;
const CUT_OFF: &str = "it was cut off";

/// A reader that may give so many more bytes.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.get() == 0 {
            return Err(io::Error::other("a file's headers are too large"));
        }
        let count = self.0.by_ref().take(self.1.get()).read(buffer)?;
        self.1.set(self.1.get() - count as u64);
        Ok(count)
    }
}

/// Succeeds only if the archive says that it is whole: see [`aenv_context::pack_tree`].
pub(super) fn unpack(archive: impl Read, drafts: &mut Drafts) -> Result<()> {
    let ration = Cell::new(LARGEST_HEADERS);
    for entry in tar::Archive::new(Rationed(archive, &ration)).entries()? {
        let mut entry = entry.map_err(|error| io::Error::other(printable(&error.to_string())))?;
        let (kind, path) = (entry.header().entry_type(), entry.path_bytes().into_owned());
        let name = if path == b"." { &[] } else { &path[..] };
        let original = entry.link_name_bytes().unwrap_or_default().into_owned();
        let mode = entry.header().mode().ok().context("a file has no mode")?;
        match kind {
            EntryType::XGlobalHeader => {
                let record = io::read_to_string(entry).context(CUT_OFF)?;
                ensure!(record.ends_with('\n'), CUT_OFF);
                return aenv_context::tree_failure(&record).map_or(Ok(()), |it| bail!(printable(it)));
            }
            EntryType::Directory => drafts.directory(name, mode)?,
            _ if name.is_empty() => bail!("the sandbox sent something other than a directory"),
            EntryType::Regular => {
                ration.set(u64::MAX);
                let room = usize::try_from(entry.size()).map_or(PIECE, |size| size.min(PIECE));
                let mut file = BufWriter::with_capacity(room, drafts.file(name, mode)?);
                let written = io::copy(&mut entry, &mut file).and_then(|count| file.flush().map(|()| count));
                let failed = || format!("cannot copy {:?}", String::from_utf8_lossy(name));
                ensure!(written.with_context(failed)? == entry.size(), CUT_OFF);
            }
            EntryType::Symlink => drafts.symlink(name, &original)?,
            EntryType::Link => drafts.hard_link(name, &original)?,
            _ => bail!("{:?} is a special file", String::from_utf8_lossy(name)),
        }
        ration.set(LARGEST_HEADERS);
    }
    bail!(CUT_OFF)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{MetadataExt, symlink};
    use std::path::Path;

    use super::*;

    /// Each line has tar's letter for a kind, a name and perhaps a link's target, which nothing checks or tidies.
    fn archive(lines: &str) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for line in lines.split(',') {
            let (words, mut header) = (Vec::from_iter(line.split_whitespace()), tar::Header::new_gnu());
            let contents = match words[0] {
                "0" => "new".into(),
                "g" => "12 comment=\n".into(),
                "L" => "a".repeat(1 << 20),
                _ => String::new(),
            };
            header.set_entry_type(EntryType::new(words[0].as_bytes()[0]));
            header.as_old_mut().name[..words[1].len()].copy_from_slice(words[1].as_bytes());
            header.set_link_name_literal(words.get(2).unwrap_or(&"")).unwrap();
            header.set_mode(0o6755);
            header.set_size(contents.len() as u64);
            header.set_cksum();
            archive.append(&header, contents.as_bytes()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    fn download(archive: &[u8], target: &Path) -> Result<()> {
        let mut drafts = Drafts::new(target, true);
        unpack(archive, &mut drafts)?;
        drafts.commit()
    }

    fn names(root: &Path) -> Vec<String> {
        let mut names = Vec::new();
        let visit = |name: &Path, _: &Path, _: &_| {
            names.push(name.display().to_string());
            Ok(())
        };
        aenv_context::walk_tree(root, visit).unwrap();
        names.sort();
        names
    }

    #[test]
    fn no_name_or_link_leads_out_of_the_target_and_a_refusal_leaves_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let (old, outside) = (dir.path().join("old"), dir.path().join("outside"));
        fs::create_dir(&old).and(fs::create_dir(&outside)).unwrap();
        fs::write(outside.join("file"), "mine").and(symlink("../outside", old.join("mine"))).unwrap();
        let (before, absolute) = (names(dir.path()), format!("5 ., 0 {}/new", outside.display()));
        for lines in [
            &*absolute,
            "5 ., 0 /new",
            "5 ., 0 ../outside/new",
            "5 ., 5 .., 0 ../new",
            "5 ., 5 a, 5 a/.., 5 a/../.., 0 a/../../new",
            "5 ., 2 link ../outside, 0 link/new",
            "5 ., 2 link ../outside, 5 link, 0 link/new",
            "5 ., 2 link ../outside, 5 link/, 0 link//new",
            "5 ., 2 link ../outside/file, 0 link",
            "5 ., 5 a, 2 a ../outside, 0 a/new",
            "5 ., 0 mine/new",
            "5 ., 1 hard ../outside/file",
            "5 ., 2 link ../outside/file, 1 hard link",
            "2 . outside, 0 new",
            "0 new",
            "5 ., 0 new, 3 device",
            "5 ., L long, 0 new",
        ] {
            for target in [&old, &dir.path().join("absent")] {
                assert!(download(&archive(&format!("{lines}, g end")), target).is_err(), "{lines}");
                assert_eq!(names(dir.path()), before, "{lines}");
            }
        }
        assert!(download(&archive("5 ., 5 mine, 0 mine/file, g end"), &old).is_err());
        assert_eq!(fs::read_to_string(outside.join("file")).unwrap(), "mine");
    }

    #[test]
    fn only_a_whole_archive_is_kept_and_without_set_id_bits() {
        let dir = tempfile::tempdir().unwrap();
        let (target, whole) = (dir.path().join("copy"), archive("5 ., 5 a, 0 a/file, 1 hard a/file, g end"));
        for length in (0..whole.len() - 1536).step_by(64).chain([whole.len() - 1530]) {
            assert!(download(&whole[..length], &target).is_err(), "{length}");
            assert_eq!(names(dir.path()), ["."]);
        }
        download(&whole, &target).unwrap();
        let file = target.join("hard").metadata().unwrap();
        assert_eq!((file.mode() & 0o7777, file.nlink(), file.len()), (0o755, 2, 3));
    }
}
