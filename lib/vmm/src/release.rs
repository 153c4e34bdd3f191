//! Installing a release of upstream Firecracker. Nothing of it is unpacked before its checksum has matched.

use std::{
    fs,
    io::{self, Read},
    path::PathBuf,
    time::Duration,
};

use aenv_fs::write_durably;
use aenv_oci::https;
use flate2::read::GzDecoder;
use sha2::{Digest, Sha256};

use crate::{found, settings::FirecrackerSettings};

/// The checksums of upstream's archives for x86-64. The first is the default.
const PINNED: [(&str, &str); 2] = [
    ("1.16.1", "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6"),
    ("1.15.1", "d4a32ab2322d887ca1bc4a4e7afa9cc35393e6362dfc2b3becb389d362e4275a"),
];
const RELEASES: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";
const LARGEST: u64 = 128 << 20;
const PATIENCE: Duration = Duration::from_secs(30);

/// Why Firecracker was not installed. One that was there before still is.
#[derive(Debug, thiserror::Error)]
pub enum InstallError {
    #[error("no checksum is known for Firecracker {0}: set [firecracker] sha256 to that of its archive")]
    Unpinned(String),
    #[error(
        "cannot download Firecracker from {url}: {reason}. Set [firecracker] url to a mirror, or put it on PATH"
    )]
    Download { url: String, reason: String },
    #[error("the archive at {url} has the checksum {found}, and not {wanted}: nothing was installed")]
    Checksum { url: String, found: String, wanted: String },
    #[error("cannot unpack Firecracker's archive: {0}")]
    Unpack(io::Error),
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
}

impl FirecrackerSettings {
    /// Whether the configuration names a release, and a node would not find it.
    pub fn is_lacking(&self) -> bool {
        let found = self.binary().and_then(|binary| found::version(&binary).ok());
        (self.version().is_some() || self.url.is_some()) && !found.is_some_and(|it| self.accepts(&it))
    }

    /// Puts that release, or the default one, where a node finds it, unless it is there. `progress` is told
    /// of the bytes so far, and in all.
    pub async fn install(&self, progress: impl FnMut(u64, Option<u64>)) -> Result<PathBuf, InstallError> {
        let (path, version) = (&self.installed, self.version().unwrap_or(PINNED[0].0));
        if found::version(path).is_ok_and(|found| found == version) {
            return Ok(path.into());
        }
        let pinned = PINNED.iter().find(|(known, _)| *known == version).map(|(_, sum)| *sum);
        let wanted =
            self.sha256.as_deref().or(pinned).ok_or_else(|| InstallError::Unpinned(version.into()))?;
        let name = format!("firecracker-v{version}-x86_64");
        let url = self.url.clone().unwrap_or_else(|| format!("{RELEASES}/v{version}/{name}.tgz"));
        let archive = download(&url, progress).await;
        // A mirror's URL may hold a password or a signature.
        let shown = url.parse::<reqwest::Url>().map(|it| it.origin().ascii_serialization() + it.path());
        let url = shown.unwrap_or_else(|_| "[firecracker] url".into());
        let archive = archive.map_err(|reason| InstallError::Download { url: url.clone(), reason })?;
        let found = hex::encode(Sha256::digest(&archive));
        if !found.eq_ignore_ascii_case(wanted) {
            return Err(InstallError::Checksum { url, found, wanted: wanted.into() });
        }
        let binary = unpack(&archive, &name).map_err(InstallError::Unpack)?;
        let written = path.parent().map_or(Ok(()), fs::create_dir_all);
        let written = written.and_then(|()| write_durably(path, &binary, 0o755));
        written.map(|()| path.into()).map_err(|cause| InstallError::Write { path: path.into(), cause })
    }
}

async fn download(url: &str, mut progress: impl FnMut(u64, Option<u64>)) -> Result<Vec<u8>, String> {
    let explain = https::explain;
    let client =
        https::client(|| reqwest::Client::builder().connect_timeout(PATIENCE).read_timeout(PATIENCE));
    let sent = client.map_err(explain)?.get(url).send().await;
    let mut answer = sent.and_then(reqwest::Response::error_for_status).map_err(explain)?;
    let (mut archive, total) = (Vec::new(), answer.content_length());
    while let Some(piece) = answer.chunk().await.map_err(explain)? {
        archive.extend(piece);
        if total.max(Some(archive.len() as u64)) > Some(LARGEST) {
            return Err("it is larger than 128 MiB".into());
        }
        progress(archive.len() as u64, total);
    }
    Ok(archive)
}

fn unpack(archive: &[u8], name: &str) -> io::Result<Vec<u8>> {
    for entry in tar::Archive::new(GzDecoder::new(archive)).entries()? {
        let (mut entry, mut binary) = (entry?, Vec::new());
        if entry.path()?.ends_with(name) && entry.header().entry_type().is_file() && entry.size() <= LARGEST {
            return entry.read_to_end(&mut binary).map(|_| binary);
        }
    }
    Err(io::Error::other(format!("it holds no {name}")))
}
