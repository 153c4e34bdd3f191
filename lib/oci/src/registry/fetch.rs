//! Manifests, referrers and whole blobs, each checked against its digest.

use std::{io, path::Path};

use bytes::Bytes;
use reqwest::{Method, header};
use sha2::{Digest as _, Sha256};
use tokio::io::{AsyncWriteExt, BufWriter};

use super::{
    Client, Reference, RegistryError, Repository, Version,
    auth::Scope,
    retry::{Backoff, retry},
    transport::{Request, collect, text},
};
use crate::Digest;

/// What registries themselves accept.
pub(crate) const LARGEST_MANIFEST: usize = 4 << 20;

pub(crate) mod media {
    pub(crate) const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
    pub(crate) const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
    pub(crate) const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
    pub(crate) const DOCKER_INDEX: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
}

impl Client {
    /// A manifest or an index.
    pub(crate) async fn manifest(&self, reference: &Reference) -> Result<Bytes, RegistryError> {
        let Reference { repository, version } = reference;
        let what = reference.to_string();
        let accept = [media::OCI_MANIFEST, media::OCI_INDEX, media::DOCKER_MANIFEST, media::DOCKER_INDEX];
        let request =
            Request::new(&what, Method::GET, format!("/v2/{}/manifests/{version}", repository.path))
                .header(header::ACCEPT, accept.join(", "));
        retry(|| async {
            let reply = self.call(&Scope::pull(repository), &request).await?;
            // Its digest leaves out its signature, so it would look damaged.
            if text(&reply, header::CONTENT_TYPE).is_some_and(|it| it.contains("manifest.v1+prettyjws")) {
                let problem = "it has a schema 1 manifest: push it again with a current tool";
                return Err(RegistryError::refused(&what, problem));
            }
            let expected = match version {
                Version::Digest(digest) => Some(*digest),
                Version::Tag(_) => text(&reply, header::HeaderName::from_static("docker-content-digest"))
                    .and_then(|it| it.parse().ok()),
            };
            let bytes = collect(reply, LARGEST_MANIFEST, &what).await?;
            if expected.is_some_and(|it| it != Digest::of(&bytes)) {
                return Err(RegistryError::Mismatch { what: what.clone() });
            }
            Ok(bytes)
        })
        .await
    }

    /// The index of what refers to a manifest. The API is asked once, as an image works without it.
    pub(crate) async fn referrers(
        &self,
        repository: &Repository,
        of: Digest,
    ) -> Result<Bytes, RegistryError> {
        let what = format!("the referrers of {repository}@{of}");
        let request = Request::new(&what, Method::GET, format!("/v2/{}/referrers/{of}", repository.path))
            .header(header::ACCEPT, media::OCI_INDEX);
        match self.call(&Scope::pull(repository), &request).await {
            Ok(reply) => collect(reply, LARGEST_MANIFEST, &what).await,
            Err(error) if error.is_permanent() => {
                self.manifest(&repository.at(Version::Tag(format!("sha256-{}", of.hex())))).await
            }
            Err(error) => Err(error),
        }
    }

    /// A blob of at most `limit` bytes.
    pub(crate) async fn small_blob(
        &self,
        repository: &Repository,
        digest: Digest,
        limit: usize,
    ) -> Result<Bytes, RegistryError> {
        let what = format!("{repository}@{digest}");
        let request = Request::new(&what, Method::GET, format!("/v2/{}/blobs/{digest}", repository.path));
        retry(|| async {
            let bytes = collect(self.call(&Scope::pull(repository), &request).await?, limit, &what).await?;
            if Digest::of(&bytes) != digest {
                return Err(RegistryError::Mismatch { what: what.clone() });
            }
            Ok(bytes)
        })
        .await
    }

    /// Writes a blob to `path`, going on from where it was whenever a connection breaks.
    pub async fn download(
        &self,
        repository: &Repository,
        digest: Digest,
        size: u64,
        path: &Path,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<(), RegistryError> {
        let what = format!("{repository}@{digest}");
        let disk = |error: io::Error| RegistryError::Disk { what: what.clone(), error };
        retry(|| async {
            let file = tokio::fs::File::create(path).await.map_err(disk)?;
            let mut file = BufWriter::with_capacity(1 << 20, file);
            let (mut hasher, mut done, mut backoff) = (Sha256::new(), 0, Backoff::default());
            while done < size {
                let before = done;
                let rest = async {
                    let mut window = self.window(repository, digest, done..size, &what).await?;
                    while let Some(piece) = window.next(&what).await? {
                        file.write_all(&piece).await.map_err(disk)?;
                        hasher.update(&piece);
                        done += piece.len() as u64;
                        progress(done);
                    }
                    Ok(())
                };
                if let Err(error) = rest.await {
                    if done - before >= 1 << 20 {
                        backoff = Backoff::default();
                    }
                    // This has had its attempts, so it must not look like a failure to `retry`.
                    if let Err(error) = backoff.after(error).await {
                        return Ok(Err(error));
                    }
                }
            }
            file.flush().await.map_err(disk)?;
            if Digest::from(hasher) != digest {
                return Err(RegistryError::Mismatch { what: what.clone() });
            }
            Ok(Ok(()))
        })
        .await?
    }
}
