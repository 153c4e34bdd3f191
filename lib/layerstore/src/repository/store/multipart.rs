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
            self.send_parts(s3, &note, file, size).await
        };
        let outcome = outcome.await;
        if outcome.is_ok() {
            // The note may be too new to delete, where a key takes one change a second.
            s3.notes.lock().push((note_key, None));
        } else if self.abort(s3, &note_key, &note).await.is_err() {
            s3.notes.lock().push((note_key, Some(note)));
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

    /// Deletes the notes of this run's uploads that are over, and tries again to abort those that failed.
    pub(in crate::repository) async fn finish_uploads(&self) -> Result<()> {
        let Backend::S3(s3) = &self.backend else { return Ok(()) };
        let mut notes = std::mem::take(&mut *s3.notes.lock());
        let finish = async {
            while let Some((note_key, failed)) = notes.last() {
                match failed {
                    Some(note) => self.abort(s3, note_key, note).await?,
                    None => self.delete(vec![note_key.clone()]).await?,
                }
                notes.pop();
            }
            Ok(())
        };
        let outcome = finish.await;
        s3.notes.lock().extend(notes);
        outcome
    }
}
