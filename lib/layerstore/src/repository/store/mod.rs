//! Objects by key, in a directory or a bucket.
//!
//! Both promise the same: an object appears whole or not at all, a change is durable and seen by
//! every node once its call returns, and a listing holds every object that was there throughout.

mod directory;
mod multipart;
mod s3;

use std::{fs::File, io, ops::Range, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use object_store::{GetOptions, GetResult, ObjectStore};
use serde::{Serialize, de::DeserializeOwned};

#[cfg(test)]
pub(super) use self::multipart::Note;
use self::{directory::Directory, s3::S3};
use super::{
    document,
    error::{RepositoryError, Result, joined},
    layout,
};
use crate::RepositorySettings;

/// The largest object that is read whole: the pins of three million layers.
const LARGEST: u64 = 256 << 20;
/// How many small requests one call has under way.
pub(super) const AT_ONCE: usize = 16;
/// How many deletions are sent together.
pub(super) const DELETIONS_AT_ONCE: usize = 64;

/// An object in a listing.
pub(super) struct Entry {
    /// Its key, below the directory that was listed.
    pub(super) name: String,
    pub(super) size: u64,
    /// Changes when the object does.
    pub(super) stamp: String,
}

enum Backend {
    Directory(Arc<Directory>),
    S3(S3),
}

pub(super) struct Store {
    backend: Backend,
    /// Where it is, for messages.
    place: String,
    node: String,
    #[cfg(test)]
    pub(super) gate: super::tests::Gate,
}

impl Store {
    pub(super) fn new(settings: &RepositorySettings, node: &str, timeout: Duration) -> Result<Self> {
        let (backend, place) = match settings {
            RepositorySettings::Posix(root) => {
                (Backend::Directory(Arc::new(Directory::new(root, node))), root.display().to_string())
            }
            RepositorySettings::S3(bucket) => {
                (Backend::S3(S3::new(bucket, timeout)?), format!("s3://{}/{}", bucket.name, bucket.prefix))
            }
        };
        Ok(Self {
            backend,
            place,
            node: node.into(),
            #[cfg(test)]
            gate: Default::default(),
        })
    }

    /// Every request passes here, which is where tests stop, fail and reorder them.
    async fn request<T>(
        &self,
        action: &'static str,
        key: &str,
        request: impl Future<Output = io::Result<T>>,
    ) -> Result<T> {
        #[cfg(test)]
        let request = self.gate.pass(action, key, Box::pin(request));
        request.await.map_err(|cause| RepositoryError::Request {
            action,
            object: key.into(),
            repository: self.place.clone(),
            cause: s3::without_echo(&cause.to_string()),
        })
    }

    /// A request to a directory, which blocks.
    async fn local<T: Send + 'static>(
        &self,
        directory: &Arc<Directory>,
        action: &'static str,
        key: &str,
        work: impl FnOnce(&Directory, &str) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (directory, owned) = (directory.clone(), key.to_owned());
        let work = move || work(&directory, &owned);
        let request = async { joined(tokio::task::spawn_blocking(work)).await.map_err(io::Error::other)? };
        self.request(action, key, request).await
    }

    async fn fetch(&self, key: &str, options: GetOptions) -> io::Result<Option<GetResult>> {
        let outcome = match &self.backend {
            Backend::Directory(directory) => {
                let key = object_store::path::Path::parse(key).map_err(io::Error::other)?;
                directory.reader().await?.get_opts(&key, options).await
            }
            Backend::S3(s3) => s3.client.get_opts(&s3.path(key)?, options).await,
        };
        match outcome {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    pub(super) async fn size(&self, key: &str) -> Result<Option<u64>> {
        let head = self.fetch(key, GetOptions::new().with_head(true));
        Ok(self.request("look for", key, head).await?.map(|found| found.meta.size))
    }

    pub(super) async fn exists(&self, key: &str) -> Result<bool> {
        Ok(self.size(key).await?.is_some())
    }

    pub(super) async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        let get = async {
            Ok(match self.fetch(key, GetOptions::new()).await? {
                Some(found) if found.meta.size > LARGEST => {
                    Err(RepositoryError::damaged(key, format!("it is larger than {} MiB", LARGEST >> 20)))
                }
                Some(found) => Ok(Some(found.bytes().await?)),
                None => Ok(None),
            })
        };
        self.request("read", key, get).await?
    }

    pub(super) async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let get = async {
            match self.fetch(key, GetOptions::new().with_range(Some(range))).await? {
                Some(found) => Ok(Some(found.bytes().await?)),
                None => Ok(None),
            }
        };
        self.request("read", key, get).await
    }

    pub(super) async fn read<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.get(key).await?.map(|bytes| document::decode(key, &bytes)).transpose()
    }

    pub(super) async fn write(&self, key: &str, content: &(impl Serialize + Sync)) -> Result<()> {
        self.put(key, document::encode(content).into()).await
    }

    pub(super) async fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        match &self.backend {
            Backend::Directory(it) => self.local(it, "write", key, move |it, key| it.put(key, &bytes)).await,
            Backend::S3(s3) => self.request("write", key, s3.put(key, bytes)).await,
        }
    }

    /// Like [`Store::put`], but leaves an object that is there as it is.
    pub(super) async fn create(&self, key: &str, bytes: Bytes) -> Result<()> {
        match &self.backend {
            Backend::Directory(it) => {
                self.local(it, "create", key, move |it, key| it.create(key, &bytes)).await
            }
            Backend::S3(s3) => self.request("create", key, s3.create(key, bytes)).await,
        }
    }

    /// Stores a file that never changes, whatever has become of its name.
    pub(super) async fn put_file(&self, key: &str, file: Arc<File>, size: u64) -> Result<()> {
        match &self.backend {
            Backend::Directory(it) => {
                self.local(it, "write", key, move |it, key| it.put_file(key, &file)).await
            }
            Backend::S3(s3) => self.upload(s3, key, &file, size).await,
        }
    }

    /// Makes durable what is seen in `directory`: its writer may have been killed before it did.
    pub(super) async fn sync(&self, directory: &str) -> Result<()> {
        match &self.backend {
            Backend::Directory(it) => self.local(it, "sync", directory, Directory::sync).await,
            Backend::S3(_) => Ok(()),
        }
    }

    /// Deletes those of `keys` that exist, in any order.
    pub(super) async fn delete(&self, keys: Vec<String>) -> Result<()> {
        let Some(first) = keys.first().cloned() else { return Ok(()) };
        match &self.backend {
            Backend::Directory(it) => self.local(it, "delete", &first, move |it, _| it.delete(&keys)).await,
            Backend::S3(s3) => self.request("delete", &first, s3.delete(&keys)).await,
        }
    }

    /// The objects at any depth below `directory`.
    pub(super) async fn list(&self, directory: &str) -> Result<Vec<Entry>> {
        match &self.backend {
            Backend::Directory(it) => self.local(it, "list", directory, Directory::list).await,
            Backend::S3(s3) => self.request("list", directory, s3.list(directory)).await,
        }
    }

    /// The directories in `directory`. Unlike a listing, it cannot miss one whose object is being replaced.
    pub(super) async fn children(&self, directory: &str) -> Result<Vec<String>> {
        match &self.backend {
            Backend::Directory(it) => self.local(it, "list", directory, Directory::children).await,
            Backend::S3(s3) => self.request("list", directory, s3.children(directory)).await,
        }
    }

    /// Makes the root, if it is a directory.
    pub(super) async fn prepare(&self) -> Result<()> {
        match &self.backend {
            Backend::Directory(it) => self.local(it, "create", "the root", |it, _| it.prepare()).await,
            Backend::S3(_) => Ok(()),
        }
    }

    /// Removes what this node's unfinished writes left. None may be under way.
    pub(super) async fn discard_uploads(&self) -> Result<()> {
        for entry in self.list(layout::UPLOADS).await? {
            if layout::is_scratch_of(&entry.name, &self.node) {
                let key = format!("{}/{}", layout::UPLOADS, entry.name);
                match &self.backend {
                    Backend::Directory(_) => self.delete(vec![key]).await?,
                    Backend::S3(s3) => self.abort_noted(s3, key).await?,
                }
            }
        }
        Ok(())
    }

    pub(super) fn shares_file(&self, local: &Path) -> bool {
        matches!(&self.backend, Backend::Directory(directory) if directory.shares_file(local))
    }
}
