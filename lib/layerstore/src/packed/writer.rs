//! Packing a file: each page becomes the cheapest of a copy, a difference, and the page itself.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read, Seek},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use aenv_overlaybd::{Layer, Source, Stack, Wait};
use rustix::fs::{MemfdFlags, memfd_create};

use super::{
    DEEPEST, FRAME_PAGES, LARGEST, LARGEST_WHOLE, PAGE, Packed, Page, Remotes, ZEROS,
    format::{Entry, HEADER_LEN, Index, LEVEL, Reference, is_base_name, unpacked_size},
    reader::Base,
    uncached::leaving_cache_as_it_is,
    xor,
};
use crate::{lazy::LayerFile, memo::Memo};

/// A plain base has to be read whole before it can be searched, which a small file does not pay for.
const MOST_READ_PER_BYTE: u64 = 1024;
const MOST_BASES: usize = 1024;
/// How much is read at a time.
const STEP: usize = 256 * PAGE;
/// So that no other file's fsync finds much of this one in the drive's cache.
const FLUSH_STEP: u64 = 16 << 20;

/// The layers that a layer may refer to. They are beside it, lowest first.
#[derive(Default)]
pub struct Bases {
    /// Those beneath it in its own chain, which have its pages' last versions.
    pub below: Vec<PathBuf>,
    /// Others, which may have copies.
    pub others: Vec<PathBuf>,
}

/// A base's pages, as their checksums and numbers, sorted.
type Catalog = Arc<[(u32, u32)]>;

/// A file's device, inode, size and time. An image's layer has another name in each chain.
type Stamp = (u64, u64, u64, SystemTime);

/// Packs files, and remembers what their bases hold.
pub struct Packer {
    catalogs: Memo<Stamp, Catalog>,
    remotes: Remotes,
}

struct Candidate {
    name: String,
    base: Arc<Base>,
    catalog: Catalog,
}

impl Packer {
    pub fn new(remotes: Remotes) -> Self {
        Self { catalogs: Memo::new(32 << 20), remotes }
    }

    /// Writes the plain file `input`, packed, to the new file `output`, syncs that, and reads it back.
    /// Returns the names of the bases that it needs, or nothing if it saves too little to be used.
    ///
    /// Without `bases`, `input` need not be a layer. Pointers among them are passed over, so nothing
    /// is fetched. It fails as `Interrupted` once `is_wanted` says no.
    pub fn pack(
        &self,
        input: &LayerFile,
        bases: &Bases,
        output: &Path,
        is_wanted: &dyn Fn() -> bool,
    ) -> io::Result<Option<Vec<String>>> {
        let size = input.file.metadata()?.len();
        if size > LARGEST {
            return Ok(None);
        }
        let (mut candidates, mut below) = (Vec::new(), Vec::new());
        for (place, path) in bases.below.iter().chain(&bases.others).enumerate().take(MOST_BASES) {
            let file = LayerFile::open(path).map_err(io::Error::other)?;
            if !file.is_pointer() {
                let own = file.file.try_clone()?;
                let (name, base) = (name_of(path)?, Base::open(file, &self.remotes)?);
                let catalog = self.catalog(&own, &base, size, is_wanted)?;
                if place < bases.below.len() {
                    below.push(Arc::new(Layer::from_source(path, base.clone()).map_err(io::Error::other)?));
                }
                candidates.push(Candidate { name, base, catalog });
            }
        }
        let last_versions = last_versions(input, &below)?;

        let file = File::options().read(true).write(true).create_new(true).open(output)?;
        let mut job = Job::new(&input.file, &file, candidates)?;
        each_page(&input.file, is_wanted, |number, page| job.add(page, last_versions.get(&number).copied()))?;
        // The bases stay open for the check.
        let (index, _candidates) = job.finish(size)?;
        index.write(&file)?;
        // A disk gives out whole blocks.
        if file.metadata()?.len().next_multiple_of(PAGE as u64) > size - size / 8 {
            return Ok(None);
        }
        file.sync_all()?;
        let (packed, mut read) = (Packed::open_alone(&input.path, file, self.remotes.clone())?, [0; PAGE]);
        each_page(&input.file, is_wanted, |number, page| {
            let offset = u64::from(number) * PAGE as u64;
            let len = usize::try_from(size - offset).map_or(PAGE, |left| left.min(PAGE));
            packed.read_into(&mut read[..len], offset)?;
            (read[..len] == page[..len]).then_some(()).ok_or_else(|| io::Error::other("it reads back wrong"))
        })?;
        Ok(Some(index.bases))
    }

    /// Leaves out copies, since their originals are found, and pages that are too deep to refer to.
    fn catalog(
        &self,
        file: &File,
        base: &Base,
        size: u64,
        is_wanted: &dyn Fn() -> bool,
    ) -> io::Result<Catalog> {
        let stat = file.metadata()?;
        let stamp = (stat.dev(), stat.ino(), stat.len(), stat.modified()?);
        if let Some(known) = self.catalogs.get(&stamp) {
            return Ok(known);
        }
        let (mut pages, len) = (Vec::new(), base.size()?);
        match base {
            Base::Plain(_) if len / MOST_READ_PER_BYTE > size => return Ok(Catalog::default()),
            Base::Plain(_) => leaving_cache_as_it_is(file, || {
                each_page(base, is_wanted, |number, page| {
                    let is_whole = (u64::from(number) + 1) * PAGE as u64 <= len;
                    pages.extend(is_whole.then(|| (crc32c::crc32c(page), number)));
                    Ok(())
                })
            })?,
            Base::Packed(_) => {
                let entries = (0..).map_while(|number| Some((base.entry(number)?, number)));
                let originals = entries.filter(|(it, _)| it.stored.is_some() && it.depth < DEEPEST);
                pages.extend(originals.map(|(entry, number)| (entry.crc, number)));
            }
        }
        pages.sort_unstable();
        pages.dedup_by_key(|(crc, _)| *crc);
        let catalog = Catalog::from(pages);
        self.catalogs.insert(stamp, catalog.clone(), size_of_val(&*catalog) as u64 + 256);
        Ok(catalog)
    }
}

/// The bytes of a small file, packed on no bases, whether or not it is so already. A large one stays plain.
pub fn read_packed(path: &Path) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    if unpacked_size(&file)?.is_none() && file.metadata()?.len() <= LARGEST_WHOLE {
        let output = File::from(memfd_create("packed", MemfdFlags::CLOEXEC)?);
        let mut job = Job::new(&file, &output, Vec::new())?;
        each_page(&file, &|| true, |_, page| job.add(page, None))?;
        job.finish(file.metadata()?.len())?.0.write(&output)?;
        file = output;
    }
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map(|_| bytes)
}

fn name_of(path: &Path) -> io::Result<String> {
    let name = path.file_name().and_then(|name| name.to_str()).filter(|name| is_base_name(name));
    name.map(String::from).ok_or_else(|| io::Error::other(format!("{} cannot be a base", path.display())))
}

/// The last page is filled up with zeros.
fn each_page(
    source: &dyn Source,
    is_wanted: &dyn Fn() -> bool,
    mut visit: impl FnMut(u32, &Page) -> io::Result<()>,
) -> io::Result<()> {
    let (size, mut buffer, mut numbers) = (source.size()?, vec![0; STEP], 0..u32::MAX);
    for offset in (0..size).step_by(STEP) {
        if !is_wanted() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let len = usize::try_from(size - offset).map_or(STEP, |left| left.min(STEP));
        source.read_into(&mut buffer[..len], offset)?;
        buffer[len..len.next_multiple_of(PAGE)].fill(0);
        for (page, number) in buffer[..len.next_multiple_of(PAGE)].as_chunks().0.iter().zip(&mut numbers) {
            visit(number, page)?;
        }
    }
    Ok(())
}

/// For pages of a layer's file, where the layers beneath have the same block of the disk.
fn last_versions(input: &LayerFile, below: &[Arc<Layer>]) -> io::Result<HashMap<u32, Reference>> {
    let mut found = HashMap::new();
    if below.is_empty() {
        return Ok(found);
    }
    let layer = Layer::from_source(&input.path, input.file.try_clone()?).map_err(io::Error::other)?;
    let (stack, page) =
        (Stack::default().with_layers(below), |position: u64| u32::try_from(position / PAGE as u64).ok());
    for (block, position) in layer.blocks() {
        let pair = |(layer, theirs)| Some((page(position)?, (u16::try_from(layer).ok()?, page(theirs)?)));
        found.extend(stack.locate_block(block).and_then(pair));
    }
    Ok(found)
}

/// References here are to places among the candidates, until [`Job::finish`].
struct Job<'a> {
    input: &'a File,
    output: &'a File,
    candidates: Vec<Candidate>,
    entries: Vec<Entry>,
    /// The pages that have been stored, by their checksums.
    seen: HashMap<u32, usize>,
    stored: u32,
    frame: Vec<u8>,
    frames: Vec<u64>,
    zstd: zstd::bulk::Compressor<'static>,
}

impl<'a> Job<'a> {
    fn new(input: &'a File, output: &'a File, candidates: Vec<Candidate>) -> io::Result<Self> {
        let (entries, seen, stored, frame) = Default::default();
        let (frames, zstd) = (vec![HEADER_LEN as u64], zstd::bulk::Compressor::new(LEVEL)?);
        Ok(Self { input, output, candidates, entries, seen, stored, frame, frames, zstd })
    }

    fn add(&mut self, page: &Page, last_version: Option<Reference>) -> io::Result<()> {
        let crc = crc32c::crc32c(page);
        let entry = match self.copy(page, crc)? {
            Some(entry) => entry,
            None => self.store(page, crc, last_version)?,
        };
        self.entries.push(entry);
        Ok(())
    }

    /// A checksum only says where to look.
    fn copy(&self, page: &Page, crc: u32) -> io::Result<Option<Entry>> {
        let mut other = [0; PAGE];
        if *page == ZEROS {
            return Ok(Some(Entry { crc, ..Entry::default() }));
        }
        if let Some(&earlier) = self.seen.get(&crc) {
            self.input.read_exact_at(&mut other, (earlier * PAGE) as u64)?;
            if other == *page {
                return Ok(Some(self.entries[earlier]));
            }
        }
        for (place, Candidate { base, catalog, .. }) in (0..).zip(&self.candidates) {
            let Ok(found) = catalog.binary_search_by_key(&crc, |(crc, _)| *crc) else { continue };
            base.page(catalog[found].1, &mut other, DEEPEST, Wait::Yes)?;
            if other == *page {
                return Ok(Some(self.referring(crc, (place, catalog[found].1))));
            }
        }
        Ok(None)
    }

    fn referring(&self, crc: u32, to: Reference) -> Entry {
        let depth = self.entry(to).map_or(0, |it| it.depth) + 1;
        Entry { crc, stored: None, base: Some(to), depth }
    }

    fn entry(&self, (place, number): Reference) -> Option<Entry> {
        self.candidates[usize::from(place)].base.entry(number)
    }

    /// A page that is too deep gives way to the version that it began from.
    fn shallow(&self, mut version: Reference) -> Option<Reference> {
        if self.entry(version).is_none_or(|it| it.depth < DEEPEST) {
            return Some(version);
        }
        for _ in 0..DEEPEST {
            let Base::Packed(contents) = &*self.candidates[usize::from(version.0)].base else { break };
            let Some((base, number)) = contents.index.entry(version.1)?.base else { break };
            let name = contents.index.bases.get(usize::from(base))?;
            version = ((0..).zip(&self.candidates).find(|(_, it)| it.name == *name)?.0, number);
        }
        Some(version)
    }

    fn store(&mut self, page: &Page, crc: u32, last_version: Option<Reference>) -> io::Result<Entry> {
        let (mut entry, mut difference) = (Entry { crc, ..Entry::default() }, [0; PAGE]);
        if let Some(version @ (place, number)) = last_version.and_then(|it| self.shallow(it)) {
            self.candidates[usize::from(place)].base.page(number, &mut difference, DEEPEST, Wait::Yes)?;
            xor(&mut difference, page);
            if difference == ZEROS {
                return Ok(self.referring(crc, version));
            }
            // A word of a difference compresses worse than a word of a page.
            if words_in_use(&difference) * 3 < words_in_use(page) * 2 {
                entry = self.referring(crc, version);
            }
        }
        self.frame.extend_from_slice(if entry.base.is_some() { &difference } else { page });
        (entry.stored, self.stored) = (Some(self.stored), self.stored + 1);
        self.seen.insert(crc, self.entries.len());
        if self.frame.len() == FRAME_PAGES * PAGE {
            self.end_frame()?;
        }
        Ok(entry)
    }

    fn end_frame(&mut self) -> io::Result<()> {
        let (compressed, at) = (self.zstd.compress(&self.frame)?, self.frames[self.frames.len() - 1]);
        let end = at + compressed.len() as u64;
        self.output.write_all_at(&compressed, at)?;
        self.frames.push(end);
        self.frame.clear();
        if at / FLUSH_STEP == end / FLUSH_STEP { Ok(()) } else { self.output.sync_data() }
    }

    /// The index names only the candidates that were used.
    fn finish(mut self, size: u64) -> io::Result<(Index, Vec<Candidate>)> {
        if !self.frame.is_empty() {
            self.end_frame()?;
        }
        let (mut names, mut places) = (Vec::new(), vec![None; self.candidates.len()]);
        for (place, _) in self.entries.iter_mut().filter_map(|it| it.base.as_mut()) {
            let old = usize::from(*place);
            *place = *places[old].get_or_insert_with(|| {
                names.push(self.candidates[old].name.clone());
                u16::try_from(names.len() - 1).expect("there are fewer bases")
            });
        }
        Ok((Index::new(size, names, self.frames, &self.entries), self.candidates))
    }
}

fn words_in_use(page: &Page) -> usize {
    page.as_chunks::<8>().0.iter().filter(|word| u64::from_ne_bytes(**word) != 0).count()
}
