//! Manifests, referrers and whole blobs, each checked against its digest.

use std::{
    io,
    path::Path,
    time::{Duration, Instant},
};

use bytes::Bytes;
use reqwest::{Method, Response, header};
use sha2::{Digest as _, Sha256};
use tokio::io::{AsyncWriteExt, BufWriter};

use super::{
    Client, Reference, RegistryError, Repository, Version,
    auth::Scope,
    cache::{Meaning, Name},
    transport::{Request, collect, text},
};
use crate::Digest;

/// What registries themselves accept.
pub(crate) const LARGEST_MANIFEST: usize = 4 << 20;

/// A mirror that is silent must leave the registry time to answer, before an older answer is used.
const MIRROR_PATIENCE: Duration = Duration::from_secs(5);
/// Likewise a registry that had no API for referrers must leave time for the tag that stands in for it.
const MISSING_API_PATIENCE: Duration = Duration::from_secs(3);

pub(crate) mod media {
    pub(crate) const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
    pub(crate) const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
    pub(crate) const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
    pub(crate) const DOCKER_INDEX: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
}

fn manifest_request<'a>(what: &'a str, method: Method, place: &Repository, version: &Version) -> Request<'a> {
    let accept = [media::OCI_MANIFEST, media::OCI_INDEX, media::DOCKER_MANIFEST, media::DOCKER_INDEX];
    Request::new(what, method, format!("/v2/{}/manifests/{version}", place.path))
        .header(header::ACCEPT, accept.join(", "))
}

fn stated_digest(reply: &Response) -> Option<Digest> {
    text(reply, header::HeaderName::from_static("docker-content-digest"))?.parse().ok()
}

impl Client {
    /// What `reference` names, if a HEAD tells. If it is refused, a GET has the reason, or succeeds.
    pub(super) async fn digest_of(
        &self,
        reference: &Reference,
        is_known: bool,
    ) -> Result<Option<Digest>, RegistryError> {
        let (Reference { repository, version }, what) = (reference, &reference.to_string());
        let ask = |client: Self, place: Repository| async move {
            let (scope, request) =
                (Scope::pull(&place), manifest_request(what, Method::HEAD, &place, version));
            let patience = if place == *repository { Duration::MAX } else { MIRROR_PATIENCE };
            let reply = tokio::time::timeout(patience, client.call(&scope, &request)).await;
            reply.map_err(|_| RegistryError::unreachable(what, "no answer in 5 s"))?
        };
        let fits = |digest: &Digest| !matches!(version, Version::Digest(wanted) if wanted != digest);
        match self.retry(|| self.ask_around(repository, is_known, ask)).await {
            Ok(reply) => Ok(stated_digest(&reply).filter(fits)),
            Err(error) if error.is_permanent() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// A manifest or an index.
    pub(super) async fn fetch_manifest(
        &self,
        reference: &Reference,
        is_known: bool,
    ) -> Result<Bytes, RegistryError> {
        let (Reference { repository, version }, what) = (reference, &reference.to_string());
        let ask = |client: Self, place: Repository| async move {
            let request = manifest_request(what, Method::GET, &place, version);
            let reply = client.call(&Scope::pull(&place), &request).await?;
            // Its digest leaves out its signature, so it would look damaged.
            if text(&reply, header::CONTENT_TYPE).is_some_and(|it| it.contains("manifest.v1+prettyjws")) {
                let problem = "it has a schema 1 manifest: push it again with a current tool";
                return Err(RegistryError::refused(what, problem));
            }
            let expected = match version {
                Version::Digest(digest) => Some(*digest),
                Version::Tag(_) => stated_digest(&reply),
            };
            let bytes = collect(reply, LARGEST_MANIFEST, what).await?;
            if expected.is_some_and(|it| it != Digest::of(&bytes)) {
                return Err(RegistryError::Mismatch { what: what.clone() });
            }
            Ok(bytes)
        };
        self.retry(|| self.ask_around(repository, is_known, ask)).await
    }

    /// The index of what refers to a manifest. The API is asked once, as an image works without it.
    pub(crate) async fn referrers(
        &self,
        repository: &Repository,
        of: Digest,
    ) -> Result<Bytes, RegistryError> {
        let what = format!("the referrers of {repository}@{of}");
        let request = &Request::new(&what, Method::GET, format!("/v2/{}/referrers/{of}", repository.path))
            .header(header::ACCEPT, media::OCI_INDEX);
        let name = &Name { caller: self.caller, repository: repository.clone(), text: what.clone() };
        let ask = |client: Self| async move {
            let reply = client.call(&Scope::pull(repository), request).await?;
            let index = collect(reply, LARGEST_MANIFEST, request.what).await?;
            client.add_document(repository, &index).await;
            client.remember(name.clone(), Some(Digest::of(&index))).await;
            Ok(index)
        };
        let had_no_api = matches!(self.last_meaning(name.clone()).await, Some(Meaning::Absent));
        let patience = if had_no_api { MISSING_API_PATIENCE } else { Duration::MAX };
        let index = tokio::time::timeout(patience, self.or_last(name, ask)).await;
        let index = match index.unwrap_or_else(|_| Err(RegistryError::unreachable(&what, "no answer in 3 s")))
        {
            Err(error) if error.is_permanent() || had_no_api => {
                self.remember(name.clone(), None).await;
                // The operator trusts those who push to the registry, and has said nothing of its mirrors.
                let client = Self { asks_mirrors: false, ..self.briefly() };
                client
                    .named(&repository.at(Version::Tag(format!("sha256-{}", of.hex()))), Instant::now())
                    .await
            }
            index => index,
        };
        Ok(index?.bytes)
    }

    pub(super) async fn fetch_small_blob(
        &self,
        repository: &Repository,
        digest: Digest,
        limit: usize,
    ) -> Result<Bytes, RegistryError> {
        let what = &format!("{repository}@{digest}");
        let ask = |client: Self, place: Repository| async move {
            let request = Request::new(what, Method::GET, format!("/v2/{}/blobs/{digest}", place.path));
            let bytes = collect(client.call(&Scope::pull(&place), &request).await?, limit, what).await?;
            if Digest::of(&bytes) != digest {
                return Err(RegistryError::Mismatch { what: what.clone() });
            }
            Ok(bytes)
        };
        self.retry(|| self.ask_around(repository, true, ask)).await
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
        let disk = |error: io::Error| RegistryError::Disk { what: what.clone(), error: error.into() };
        self.retry(|| async {
            let file = tokio::fs::File::create(path).await.map_err(disk)?;
            let mut file = BufWriter::with_capacity(1 << 20, file);
            let (mut hasher, mut done, mut backoff) = (Sha256::new(), 0, self.backoff());
            while done < size {
                let before = done;
                let rest = async {
                    let mut window = self.window(repository, digest, done..size, &what).await?;
                    while let Some(piece) =
                        window.next(&what).await.inspect_err(|_| self.suspect(repository, digest))?
                    {
                        file.write_all(&piece).await.map_err(disk)?;
                        hasher.update(&piece);
                        done += piece.len() as u64;
                        progress(done);
                    }
                    Ok(())
                };
                if let Err(error) = rest.await {
                    if done - before >= 1 << 20 {
                        backoff = self.backoff();
                    }
                    // This has had its attempts, so it must not look like a failure to `retry`.
                    if let Err(error) = backoff.after(error).await {
                        return Ok(Err(error));
                    }
                }
            }
            file.flush().await.map_err(disk)?;
            if Digest::from(hasher) != digest {
                self.suspect(repository, digest);
                return Err(RegistryError::Mismatch { what: what.clone() });
            }
            Ok(Ok(()))
        })
        .await?
    }
}
