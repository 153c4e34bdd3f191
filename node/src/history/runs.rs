//! Files of sorted postings, each for one stretch of the journal. They are searched where they lie.
//!
//! A file's name is `v3-FIRST-LAST-MARK-CRC`: its stretch, the mark of the last record, and the
//! CRC-32C of its content. Nothing is synced, since a file that fails its check is made again.
//! Neighbours are merged as the digits of a binary counter carry, so there are few.

use std::{
    cmp::Reverse,
    fs::{self, File},
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use aenv_journal::{Entry, Lsn, Reader};
use crc32c::{Crc32cReader, Crc32cWriter};

use super::{HistoryError, Posting, Prefix, RUN, journal_has, mark_of, position};

/// In records. Lookups wait for a merge, and retention drops only whole runs.
const LONGEST: u64 = 128 * RUN;
const POSTING_LEN: u64 = size_of::<Posting>() as u64;

pub(super) struct Runs {
    dir: PathBuf,
    /// Oldest first, with no gaps.
    runs: Vec<Run>,
    last: Lsn,
}

struct Run {
    path: PathBuf,
    first: Lsn,
    last: Lsn,
    mark: String,
    crc: u32,
}

impl Runs {
    /// Takes the files that are whole, from the journal's oldest record up to the first gap. Reads them all.
    pub(super) fn open(dir: &Path, reader: &Reader) -> Result<Self, HistoryError> {
        let mut found: Vec<_> = fs::read_dir(dir)?.flatten().filter_map(|it| Run::named(it.path())).collect();
        // A merge that was cut short leaves its parts beside their sum.
        found.sort_unstable_by_key(|run| (run.first, Reverse(run.last)));
        let (mut runs, oldest) = (Vec::<Run>::new(), reader.first()?);
        for run in found {
            let follows = match runs.last() {
                Some(previous) => run.first == previous.last.next(),
                None => (run.first..=run.last).contains(&oldest),
            };
            if follows && journal_has(reader, run.last, &run.mark) && run.is_whole() {
                runs.push(run);
            }
        }
        Ok(Self { dir: dir.into(), last: runs.last().map_or(Lsn(0), |run| run.last), runs })
    }

    /// The position up to which the journal has been made into runs.
    pub(super) fn last(&self) -> Lsn {
        self.last
    }

    pub(super) fn has(&self, path: &Path) -> bool {
        self.runs.iter().any(|run| run.path == path)
    }

    /// Adds the sorted postings of the records from `first` to `last`, which follow any run that is left.
    pub(super) fn add(&mut self, first: Lsn, postings: &[Posting], last: &Entry) -> io::Result<()> {
        let fill = |file: &mut dyn Write| file.write_all(postings.as_flattened());
        self.runs.push(Run::write(&self.dir, (first, last.lsn), &mark_of(last), fill)?);
        self.last = last.lsn;
        while let [.., older, newer] = &self.runs[..]
            && older.records() <= newer.records()
            && older.records() + newer.records() <= LONGEST
        {
            let fill = |file: &mut dyn Write| merge([older, newer], file);
            let merged = Run::write(&self.dir, (older.first, newer.last), &newer.mark, fill)?;
            let parts = self.runs.splice(self.runs.len() - 2.., [merged]).collect::<Vec<_>>();
            parts.iter().try_for_each(|part| fs::remove_file(&part.path))?;
        }
        Ok(())
    }

    pub(super) fn drop_before(&mut self, oldest: Lsn) -> io::Result<()> {
        self.runs.extract_if(.., |run| run.last < oldest).try_for_each(|run| fs::remove_file(run.path))
    }

    /// The positions under `prefix`, in order.
    pub(super) fn find(&self, prefix: &Prefix) -> io::Result<Vec<Lsn>> {
        let mut found = Vec::new();
        self.runs.iter().try_for_each(|run| run.find(prefix, &mut found))?;
        Ok(found)
    }
}

impl Run {
    fn named(path: PathBuf) -> Option<Self> {
        let ["v3", first, last, mark, crc] = path.file_name()?.to_str()?.split('-').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (first, last) = (Lsn(first.parse().ok()?), Lsn(last.parse().ok()?));
        let (mark, crc) = (mark.into(), crc.parse().ok()?);
        (first <= last).then_some(Self { path, first, last, mark, crc })
    }

    fn write(
        dir: &Path,
        (first, last): (Lsn, Lsn),
        mark: &str,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Self> {
        let draft = tempfile::NamedTempFile::new_in(dir)?;
        let mut file = BufWriter::new(Crc32cWriter::new(draft.as_file()));
        fill(&mut file)?;
        let crc = file.into_inner()?.crc32c();
        let path = dir.join(format!("v3-{}-{}-{mark}-{crc}", first.0, last.0));
        draft.persist(&path)?;
        Ok(Self { path, first, last, mark: mark.into(), crc })
    }

    fn records(&self) -> u64 {
        self.last.0 - self.first.0 + 1
    }

    fn read(&self) -> io::Result<Crc32cReader<File>> {
        File::open(&self.path).map(Crc32cReader::new)
    }

    fn is_whole(&self) -> bool {
        self.read()
            .is_ok_and(|mut file| io::copy(&mut file, &mut io::sink()).is_ok() && file.crc32c() == self.crc)
    }

    fn find(&self, prefix: &Prefix, found: &mut Vec<Lsn>) -> io::Result<()> {
        let file = File::open(&self.path)?;
        let count = file.metadata()?.len() / POSTING_LEN;
        let posting_at = |index| {
            let mut posting = Posting::default();
            file.read_exact_at(&mut posting, index * POSTING_LEN).map(|()| posting)
        };
        let (mut low, mut high) = (0, count);
        while low < high {
            let middle = low.midpoint(high);
            (low, high) =
                if posting_at(middle)?[..] < prefix[..] { (middle + 1, high) } else { (low, middle) };
        }
        for index in low..count {
            let posting = posting_at(index)?;
            if !posting.starts_with(prefix) {
                break;
            }
            found.extend(position(&posting));
        }
        Ok(())
    }
}

fn merge(parts: [&Run; 2], output: &mut dyn Write) -> io::Result<()> {
    let next = |file: &mut BufReader<_>| {
        let mut posting = Posting::default();
        match file.fill_buf()? {
            [] => Ok(None),
            _ => file.read_exact(&mut posting).map(|()| Some(posting)),
        }
    };
    let mut files = [BufReader::new(parts[0].read()?), BufReader::new(parts[1].read()?)];
    let mut heads = [next(&mut files[0])?, next(&mut files[1])?];
    while let Some((least, side)) = (0..2).filter_map(|side| Some((heads[side]?, side))).min() {
        output.write_all(&least)?;
        heads[side] = next(&mut files[side])?;
    }
    // The sum would give damage a valid checksum.
    if parts.iter().zip(&files).any(|(part, file)| file.get_ref().crc32c() != part.crc) {
        return Err(io::Error::other("a run fails its checksum"));
    }
    Ok(())
}
