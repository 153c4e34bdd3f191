//! Puts blobs and manifests in a registry.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use reqwest::{Method, StatusCode, header};

use super::{
    Client, Reference, RegistryError, Repository,
    auth::Scope,
    media,
    transport::{Body, Request, text},
};
use crate::Digest;

const PIECE: u64 = 1 << 20;

impl Client {
    pub async fn has_blob(&self, target: &Repository, digest: Digest) -> Result<bool, RegistryError> {
        let what = format!("{target}@{digest}");
        let request = Request::new(&what, Method::HEAD, format!("/v2/{}/blobs/{digest}", target.path));
        let scope = Scope::push(target, None);
        match self.retry(|| self.call(&scope, &request)).await {
            Ok(_) => Ok(true),
            Err(RegistryError::NotFound { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Asks the registry to share a blob of another of its repositories, and says whether it did.
    pub async fn mount(&self, target: &Repository, digest: Digest, from: &Repository) -> bool {
        if target.host != from.host {
            return false;
        }
        let what = format!("{target}@{digest}");
        let path = format!("/v2/{}/blobs/uploads/?mount={digest}&from={}", target.path, from.path);
        let request = Request::new(&what, Method::POST, path).header(header::CONTENT_LENGTH, 0);
        let reply = self.call(&Scope::push(target, Some(from)), &request).await;
        reply.is_ok_and(|reply| reply.status() == StatusCode::CREATED)
    }

    pub async fn upload(
        &self,
        target: &Repository,
        digest: Digest,
        size: u64,
        file: File,
        progress: Arc<dyn Fn(u64) + Send + Sync>,
    ) -> Result<(), RegistryError> {
        let what = format!("{target}@{digest}");
        let (scope, file, sent) = (Scope::push(target, None), Arc::new(file), Arc::new(AtomicU64::new(0)));
        let open = || {
            let (file, sent, progress) = (file.clone(), sent.clone(), progress.clone());
            reqwest::Body::wrap_stream(futures_util::stream::try_unfold(0, move |offset| {
                sent.fetch_add(1, Ordering::Relaxed);
                progress(offset);
                read_piece(file.clone(), offset, size)
            }))
        };
        self.retry(|| async {
            let start = Request::new(&what, Method::POST, format!("/v2/{}/blobs/uploads/", target.path));
            let reply = self.call(&scope, &start.header(header::CONTENT_LENGTH, 0)).await?;
            let mut url = text(&reply, header::LOCATION)
                .and_then(|it| reply.url().join(it).ok())
                .ok_or_else(|| RegistryError::refused(&what, "the registry did not say where to upload"))?;
            url.query_pairs_mut().append_pair("digest", &digest.to_string());
            let put =
                Request { body: Body::Stream(&open, sent.clone()), ..Request::new(&what, Method::PUT, url) }
                    .header(header::CONTENT_TYPE, "application/octet-stream")
                    .header(header::CONTENT_LENGTH, size);
            self.call(&scope, &put).await.map(drop)
        })
        .await
    }

    pub async fn put_manifest(&self, target: &Reference, manifest: Bytes) -> Result<(), RegistryError> {
        let what = target.to_string();
        let path = format!("/v2/{}/manifests/{}", target.repository.path, target.version);
        let request = Request { body: Body::Bytes(manifest), ..Request::new(&what, Method::PUT, path) }
            .header(header::CONTENT_TYPE, media::OCI_MANIFEST);
        let scope = Scope::push(&target.repository, None);
        self.retry(|| self.call(&scope, &request)).await.map(drop)
    }
}

async fn read_piece(file: Arc<File>, offset: u64, size: u64) -> io::Result<Option<(Vec<u8>, u64)>> {
    let len = (size - offset).min(PIECE);
    if len == 0 {
        return Ok(None);
    }
    let read = move || {
        let mut piece = vec![0; usize::try_from(len).map_err(io::Error::other)?];
        file.read_exact_at(&mut piece, offset)?;
        Ok(Some((piece, offset + len)))
    };
    tokio::task::spawn_blocking(read).await?
}
