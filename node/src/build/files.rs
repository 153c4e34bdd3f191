//! The archives that clients upload for COPY steps, under names that the clients choose.
//!
//! A name is not the archive's digest, and is never checked against it. A file's modification time
//! is when a client or a build last wanted it.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    str::FromStr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use aenv_fs::unless_missing;
use axum::body::Body;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;

use crate::{blocking, failpoint};

const DRAFT: &str = ".draft";
const STALL: Duration = Duration::from_secs(60);
/// An archive that was wanted this lately may be about to be used, and is not evicted for room.
const GRACE: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, derive_more::Display, serde::Serialize)]
pub(crate) struct FilesHash(String);

impl FromStr for FilesHash {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let hash = (is_plain && (1..=128).contains(&text.len())).then(|| Self(text.into()));
        hash.ok_or("a hash of files is 1 to 128 letters, digits, - and _")
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum UploadError {
    #[error("the upload is larger than {} MiB ([build] files_max_mib)", .0 >> 20)]
    TooLarge(u64),
    #[error("the uploads of the last hour fill the {} MiB of [build] files_max_mib", .0 >> 20)]
    NoRoom(u64),
    #[error("the upload broke off, or sent nothing for 60 s")]
    BrokeOff,
    #[error("cannot store the upload: {0}")]
    Store(#[from] io::Error),
}

#[derive(Clone)]
pub(crate) struct Uploads {
    dir: PathBuf,
    capacity: u64,
    /// The bytes of the uploads under way.
    promised: Arc<Mutex<u64>>,
}

/// Room for one upload, until it is stored or has failed.
struct Room(Arc<Mutex<u64>>, u64);

impl Drop for Room {
    fn drop(&mut self) {
        *self.0.lock() -= self.1;
    }
}

impl Uploads {
    pub(super) fn open(dir: PathBuf, capacity: u64) -> io::Result<Self> {
        for entry in fs::read_dir(&dir)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(DRAFT) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(Self { dir, capacity, promised: Arc::default() })
    }

    /// Opens an archive, which counts as wanting it.
    pub(crate) fn get(&self, hash: &FilesHash) -> io::Result<File> {
        let file = File::open(self.dir.join(&hash.0))?;
        file.set_modified(SystemTime::now())?;
        Ok(file)
    }

    /// The archive appears whole and synced, or not at all. The server holds `body` to `length`.
    pub(crate) async fn put(&self, hash: &FilesHash, length: u64, mut body: Body) -> Result<(), UploadError> {
        let uploads = self.clone();
        let _room = blocking(move || uploads.make_room(length)).await?;
        let (file, draft) = tempfile::Builder::new().prefix(DRAFT).tempfile_in(&self.dir)?.into_parts();
        let mut file = tokio::fs::File::from_std(file);
        while let Some(frame) =
            tokio::time::timeout(STALL, body.frame()).await.map_err(|_| UploadError::BrokeOff)?
        {
            file.write_all(&frame.map_err(|_| UploadError::BrokeOff)?.into_data().unwrap_or_default())
                .await?;
        }
        failpoint::reached("upload-received");
        file.flush().await?;
        file.sync_all().await?;
        draft.persist(self.dir.join(&hash.0)).map_err(io::Error::from)?;
        let dir = self.dir.clone();
        Ok(blocking(move || aenv_fs::sync(&dir)).await?)
    }

    fn make_room(&self, length: u64) -> Result<Room, UploadError> {
        if length > self.capacity {
            return Err(UploadError::TooLarge(self.capacity));
        }
        let mut promised = self.promised.lock();
        let stored = self.oldest_first()?;
        let mut needed = *promised + length + stored.iter().map(|(_, bytes, _)| bytes).sum::<u64>();
        for (_, bytes, path) in stored.into_iter().take_while(|(age, ..)| *age > GRACE) {
            if needed > self.capacity {
                unless_missing(fs::remove_file(path))?;
                needed -= bytes;
            }
        }
        if needed > self.capacity {
            return Err(UploadError::NoRoom(self.capacity));
        }
        *promised += length;
        Ok(Room(self.promised.clone(), length))
    }

    /// Removes the archives that nobody has wanted for `keep`. Blocks.
    pub(super) fn collect(&self, keep: Duration) -> io::Result<()> {
        let mut old = self.oldest_first()?.into_iter().take_while(|(age, ..)| *age > keep);
        old.try_for_each(|(_, _, path)| unless_missing(fs::remove_file(path)))
    }

    fn oldest_first(&self) -> io::Result<Vec<(Duration, u64, PathBuf)>> {
        let mut stored = Vec::new();
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            // One that has no metadata has just been removed.
            if let (false, Ok(file)) =
                (entry.file_name().to_string_lossy().starts_with(DRAFT), entry.metadata())
            {
                stored.push((file.modified()?.elapsed().unwrap_or_default(), file.len(), entry.path()));
            }
        }
        stored.sort_by(|a, b| b.cmp(a));
        Ok(stored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn room_is_made_by_evicting_only_what_nobody_wanted_lately() {
        let dir = tempfile::tempdir().unwrap();
        let uploads = Uploads::open(dir.path().into(), 10).unwrap();
        let [a, b, c] = ["a", "b", "c"].map(|name| name.parse::<FilesHash>().unwrap());
        uploads.put(&a, 4, "aaaa".into()).await.unwrap();
        uploads.put(&b, 4, "bbbb".into()).await.unwrap();
        assert!(matches!(uploads.put(&c, 11, Body::empty()).await, Err(UploadError::TooLarge(_))));
        assert!(matches!(uploads.put(&c, 4, "cccc".into()).await, Err(UploadError::NoRoom(_))));
        uploads.get(&b).unwrap().set_modified(SystemTime::now() - 2 * GRACE).unwrap();
        uploads.put(&c, 4, "cccc".into()).await.unwrap();
        assert_eq!([a, b, c].map(|hash| uploads.get(&hash).is_ok()), [true, false, true]);
    }
}
