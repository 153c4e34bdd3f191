//! The files that a build's steps take from this machine, as archives to upload.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek};
use std::path::Path;

use aenv_context::{Context, Found, Owners, Rules};
use aenv_protocol::api::{Mount, Step};
use anyhow::{Context as _, Result, ensure};
use sha2::{Digest, Sha256};

use super::download::download;
use crate::client::dockerfile::{Local, is_url};

/// A node takes no larger upload, unless it is set to.
pub(super) const LARGEST_ARCHIVE: u64 = 20 << 30;

/// Each with its hash.
pub(super) type Archives = Vec<(File, String)>;

pub(super) struct Packer {
    pub(super) context: Context,
    /// Whether URLs are fetched. If not, a step has its URL for a source, and no hash.
    pub(super) downloads: bool,
    pub(super) archives: Archives,
}

impl Packer {
    /// The steps that do what a COPY or an ADD does. There are none if its patterns match nothing.
    pub(super) async fn copy(&mut self, mut step: Step, local: &Local) -> Result<Vec<Step>> {
        let exclude = Rules::new(local.exclude.iter().map(String::as_str))?;
        let (mut steps, mut plain) = (Vec::new(), Vec::new());
        if local.sources.len() > 1
            && local.sources.iter().any(|it| is_url(it))
            && !step.args[1].ends_with('/')
        {
            step.args[1].push('/');
        }
        for source in &local.sources {
            if is_url(source) {
                steps.extend(self.plain(&step, &std::mem::take(&mut plain), &exclude)?);
                steps.push(self.url(&step, source, local).await.with_context(|| redacted(source))?);
                continue;
            }
            for found in self.context.find(source, local.parents)? {
                let unpacked = if local.unpack == Some(false) { None } else { as_tar(&found.path)? };
                match unpacked {
                    Some(tar) if self.context.select(std::slice::from_ref(&found), &exclude)?.is_some() => {
                        steps.extend(self.plain(&step, &std::mem::take(&mut plain), &exclude)?);
                        steps
                            .push(self.unpack(&step, tar).with_context(|| found.path.display().to_string())?);
                    }
                    _ => plain.push(found),
                }
            }
        }
        steps.extend(self.plain(&step, &plain, &exclude)?);
        if steps.len() > 1 {
            steps.iter_mut().filter(|it| !it.args[1].ends_with('/')).for_each(|it| it.args[1].push('/'));
        }
        Ok(steps)
    }

    /// Fills in the files of a RUN's bind mounts of the context.
    pub(super) fn bind(&mut self, step: &mut Step) -> Result<()> {
        for mount in step.mounts.iter_mut().flatten() {
            if let Mount::Bind { source, stage: None, files_hash, .. } = mount {
                let found = self.context.find(source, false)?;
                let packed = self.pack(&found, &Rules::default())?.filter(|_| found.len() == 1);
                let (name, hash) =
                    packed.with_context(|| format!("{source} is not one file or directory"))?;
                (*source, *files_hash) = (name, Some(hash));
            }
        }
        Ok(())
    }

    fn plain(&mut self, step: &Step, found: &[Found], exclude: &Rules) -> Result<Option<Step>> {
        Ok(self.pack(found, exclude)?.map(|(source, hash)| with_files(step, "COPY", &source, Some(hash))))
    }

    /// The source that a step then names, and the hash.
    fn pack(&mut self, found: &[Found], exclude: &Rules) -> Result<Option<(String, String)>> {
        let Some(selection) = self.context.select(found, exclude)? else { return Ok(None) };
        let file = selection.pack(BufWriter::new(temporary()?), Owners::Root)?.into_inner()?;
        Ok(Some((selection.source, self.keep(file)?)))
    }

    fn unpack(&mut self, step: &Step, tar: impl Read) -> Result<Step> {
        let mut file = temporary()?;
        let size = io::copy(&mut tar.take(LARGEST_ARCHIVE + 1), &mut file).context("cannot unpack it")?;
        ensure!(size <= LARGEST_ARCHIVE, "it unpacks to more than 20 GiB");
        let mut step = with_files(step, "UNPACK", ".", Some(self.keep(file)?));
        // As in Docker, --chmod is not for what an archive holds.
        step.args[3].clear();
        Ok(step)
    }

    async fn url(&mut self, step: &Step, url: &str, local: &Local) -> Result<Step> {
        if !self.downloads {
            return Ok(with_files(step, "ADD", &redacted(url), None));
        }
        let fetched = download(url, local.checksum.as_deref()).await?;
        if local.unpack == Some(true)
            && let Some(tar) = as_tar(fetched.file.path())?
        {
            return self.unpack(step, tar);
        }
        let (mut archive, mut header) = (tar::Builder::new(temporary()?), tar::Header::new_gnu());
        header.set_mode(0o600);
        header.set_mtime(fetched.modified);
        header.set_size(fetched.file.as_file().metadata()?.len());
        archive.append_data(&mut header, &fetched.name, fetched.file.reopen()?)?;
        Ok(with_files(step, "COPY", &fetched.name, Some(self.keep(archive.into_inner()?)?)))
    }

    fn keep(&mut self, mut file: File) -> Result<String> {
        let mut hash = Sha256::new();
        file.rewind().and_then(|()| io::copy(&mut file, &mut hash)).and_then(|_| file.rewind())?;
        let hash = format!("{:x}", hash.finalize());
        if self.archives.iter().all(|(_, kept)| *kept != hash) {
            self.archives.push((file, hash.clone()));
        }
        Ok(hash)
    }
}

/// Up to one byte more than `most`, by which the caller can tell a file that is too large.
pub(super) fn read_start(path: impl AsRef<Path>, most: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let reading = File::open(&path).and_then(|file| file.take(most as u64 + 1).read_to_end(&mut bytes));
    reading.map(|_| bytes).with_context(|| format!("cannot read {}", path.as_ref().display()))
}

fn temporary() -> Result<File> {
    tempfile::tempfile().context("cannot make an archive")
}

fn with_files(step: &Step, kind: &str, source: &str, hash: Option<String>) -> Step {
    let mut step = step.clone();
    (step.kind, step.args[0], step.files_hash) = (kind.into(), source.into(), hash);
    step
}

/// A URL without its login and its query, which may be secret.
fn redacted(url: &str) -> String {
    let (scheme, rest) = url.split('?').next().unwrap_or(url).split_once("://").unwrap_or_default();
    let login = rest.split('/').next().and_then(|host| host.rfind('@')).map_or(0, |at| at + 1);
    format!("{scheme}://{}", &rest[login..])
}

/// The plain tar archive that a file is or decompresses to, if any. As in Docker, its name plays no part.
fn as_tar(path: &Path) -> Result<Option<impl Read + use<>>> {
    if !path.is_file() {
        return Ok(None);
    }
    let mut file =
        BufReader::new(File::open(path).with_context(|| format!("cannot open {}", path.display()))?);
    let mut plain: Box<dyn Read> = match file.fill_buf()? {
        [0x1f, 0x8b, 8, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [b'B', b'Z', b'h', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(file)),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(lzma_rust2::XzReader::new(file, true)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(file)?)
        }
        _ => Box::new(file),
    };
    let mut first = [0; 512];
    let is_tar = plain.read_exact(&mut first).is_ok() && {
        let mut entries = tar::Archive::new(&first[..]);
        entries.entries().is_ok_and(|it| it.raw(true).next().is_some_and(|first| first.is_ok()))
    };
    Ok(is_tar.then(|| io::Cursor::new(first).chain(plain)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn url_is_shown_without_what_may_be_secret() {
        assert_eq!(super::redacted("https://me:p@ss@files.test/a@b?key=1"), "https://files.test/a@b");
    }
}
