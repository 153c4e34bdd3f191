//! Uploads of layers to a bucket, in bounded memory.
//!
//! The parts of an unfinished upload take room and show in no listing of objects. So each upload
//! has a note under `uploads/` from before its first part, by which a later run aborts it.

use std::{fs::File, io, os::unix::fs::FileExt, sync::Arc};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::multipart::MultipartStore;
use serde::{Deserialize, Serialize};
use tokio::sync::SemaphorePermit;

use super::{Backend, Store, s3::S3};
use crate::repository::{
    error::{RepositoryError, Result, joined},
    layout,
};

const PART: u64 = 8 << 20;
/// S3's limit. The parts of a layer above 78 GiB are larger.
const MOST_PARTS: u64 = 10_000;
/// For the whole node.
pub(super) const PARTS_IN_MEMORY: usize = 6;

#[derive(Serialize, Deserialize)]
pub(in crate::repository) struct Note {
    pub(in crate::repository) key: String,
    pub(in crate::repository) upload: String,
}

impl S3 {
    async fn load(&self, file: &Arc<File>, start: u64, len: u64) -> io::Result<(Bytes, SemaphorePermit<'_>)> {
        let permit = self.buffers.acquire().await.expect("it is never closed");
        let (file, len) = (file.clone(), usize::try_from(len).map_err(io::Error::other)?);
        let read = tokio::task::spawn_blocking(move || {
            let mut bytes = vec![0; len];
            file.read_exact_at(&mut bytes, start).map(|()| bytes)
        });
        Ok((joined(read).await.map_err(io::Error::other)??.into(), permit))
    }
}

impl Store {
    pub(super) async fn upload(&self, s3: &S3, key: &str, file: &Arc<File>, size: u64) -> Result<()> {
        if size <= PART {
            let put = async {
                let (bytes, _permit) = s3.load(file, 0, size).await?;
                s3.put(key, bytes).await
            };
            return self.request("write", key, put).await;
        }
        let start = async { Ok(s3.client.create_multipart(&s3.path(key)?).await?) };
        let note = Note { key: key.into(), upload: self.request("start to upload", key, start).await? };
        let note_key = layout::scratch(layout::UPLOADS, &self.node);
        let outcome = async {
            self.write(&note_key, &note).await?;
            self.send_parts(s3, &note, file, size).await?;
            self.delete(vec![note_key.clone()]).await
        };
        let outcome = outcome.await;
        if outcome.is_err() && self.abort(s3, &note_key, &note).await.is_err() {
            s3.abandoned.lock().push((note_key, note));
        }
        outcome
    }

    async fn send_parts(&self, s3: &S3, note: &Note, file: &Arc<File>, size: u64) -> Result<()> {
        let Note { key, upload } = note;
        let part = PART.max(size.div_ceil(MOST_PARTS));
        let starts = (0..size.div_ceil(part)).map(|index| index * part).enumerate();
        let parts = stream::iter(starts).map(|(index, start)| {
            self.request("upload a part of", key, async move {
                let (bytes, _permit) = s3.load(file, start, part.min(size - start)).await?;
                Ok(s3.client.put_part(&s3.path(key)?, upload, index, bytes.into()).await?)
            })
        });
        let parts = parts.buffered(PARTS_IN_MEMORY).try_collect().await?;
        let finish = async { Ok(s3.client.complete_multipart(&s3.path(key)?, upload, parts).await?) };
        self.request("finish uploading", key, finish).await.map(drop)
    }

    async fn abort(&self, s3: &S3, note_key: &str, note: &Note) -> Result<()> {
        let abort = async {
            match s3.client.abort_multipart(&s3.path(&note.key)?, &note.upload).await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
                Err(error) => Err(error.into()),
            }
        };
        self.request("abort the upload of", &note.key, abort).await?;
        self.delete(vec![note_key.into()]).await
    }

    pub(super) async fn abort_noted(&self, s3: &S3, note_key: String) -> Result<()> {
        match self.read(&note_key).await {
            Ok(Some(note)) => self.abort(s3, &note_key, &note).await,
            Ok(None) | Err(RepositoryError::Damaged { .. }) => self.delete(vec![note_key]).await,
            Err(error) => Err(error),
        }
    }

    /// Tries again to abort the uploads that failed in this run.
    pub(in crate::repository) async fn abort_abandoned(&self) -> Result<()> {
        let Backend::S3(s3) = &self.backend else { return Ok(()) };
        loop {
            let Some((note_key, note)) = s3.abandoned.lock().pop() else { return Ok(()) };
            if let Err(error) = self.abort(s3, &note_key, &note).await {
                s3.abandoned.lock().push((note_key, note));
                return Err(error);
            }
        }
    }
}
