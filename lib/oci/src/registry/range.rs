//! Pieces of blobs, for layers that are read on demand.

use std::{collections::HashMap, ops::Range};

use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::{Method, Response, StatusCode, Url, header};

use super::{
    Client, RegistryError, Repository,
    auth::Scope,
    transport::{Request, next, success, text},
};
use crate::Digest;

const MOST_TARGETS: usize = 4096;

/// Where registries last redirected us for each blob. Going there saves a round trip, until the
/// URL's signature expires.
#[derive(Default)]
pub(super) struct Targets(Mutex<HashMap<(Repository, Digest), Url>>);

/// The bytes of a range, whether the server sends just those or the whole blob.
pub(super) struct Window {
    reply: Response,
    skip: u64,
    left: u64,
}

impl Client {
    /// Exactly the bytes `range` of a blob in `repository`, which is `host[:port]/path`.
    pub async fn read_range(
        &self,
        repository: &str,
        digest: Digest,
        range: Range<u64>,
    ) -> Result<Bytes, RegistryError> {
        let repository = Repository::parse(repository)?;
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let what = format!("bytes {}..{} of {repository}@{digest}", range.start, range.end);
        self.retry(|| async {
            let mut window = self.window(&repository, digest, range.clone(), &what).await?;
            let mut bytes = Vec::with_capacity(window.left.min(16 << 20) as usize);
            while let Some(piece) =
                window.next(&what).await.inspect_err(|_| self.suspect(&repository, digest))?
            {
                bytes.extend_from_slice(&piece);
            }
            Ok(bytes.into())
        })
        .await
    }

    /// Whether the registry gives this client a blob, and in ranges. It takes one byte of it.
    pub async fn serves_ranges(&self, repository: &Repository, digest: Digest) -> bool {
        let what = format!("{repository}@{digest}");
        let Ok(mut window) = self.window(repository, digest, 0..1, &what).await else { return false };
        window.reply.status() == StatusCode::PARTIAL_CONTENT && window.next(&what).await.is_ok()
    }

    /// Has the next attempt at a blob go another way, after a reply that began well.
    pub fn suspect(&self, repository: &Repository, digest: Digest) {
        self.mirrors.suspect(repository);
        self.targets.0.lock().remove(&(repository.clone(), digest));
    }

    pub(super) async fn window(
        &self,
        repository: &Repository,
        digest: Digest,
        range: Range<u64>,
        what: &str,
    ) -> Result<Window, RegistryError> {
        let range = &range;
        let ask = |client: Self, place: Repository| async move {
            let window = client.window_at(&place, digest, range, what).await?;
            // A mirror that sends the whole blob for each piece is the last resort.
            if window.skip > 0 && place != *repository {
                client.mirrors.demote(place.to_string());
            }
            Ok(window)
        };
        self.ask_around(repository, true, ask).await
    }

    async fn window_at(
        &self,
        repository: &Repository,
        digest: Digest,
        range: &Range<u64>,
        what: &str,
    ) -> Result<Window, RegistryError> {
        let request = |target: String| {
            Request::new(what, Method::GET, target)
                .header(header::RANGE, format!("bytes={}-{}", range.start, range.end - 1))
        };
        let key = (repository.clone(), digest);
        let known = self.targets.0.lock().get(&key).cloned();
        if let Some(url) = known {
            if let Ok(reply) = self.transport.send(&repository.host, &request(url.into()), None).await
                && let Ok(reply) = success(reply, what).await
                && let Ok(window) = Window::new(reply, range, what)
            {
                return Ok(window);
            }
            self.targets.0.lock().remove(&key);
        }
        let path = format!("/v2/{}/blobs/{digest}", repository.path);
        let reply = self.call(&Scope::pull(repository), &request(path)).await?;
        if reply.url().origin() != self.transport.base(&repository.host, what)?.origin() {
            let mut targets = self.targets.0.lock();
            if targets.len() >= MOST_TARGETS {
                targets.clear();
            }
            targets.insert(key, reply.url().clone());
        }
        Window::new(reply, range, what)
    }
}

impl Window {
    fn new(reply: Response, range: &Range<u64>, what: &str) -> Result<Self, RegistryError> {
        let mut skip = range.start;
        if reply.status() == StatusCode::PARTIAL_CONTENT {
            let sent = text(&reply, header::CONTENT_RANGE).and_then(|it| {
                let (first, last) = it.strip_prefix("bytes ")?.split_once('/')?.0.split_once('-')?;
                Some(first.parse::<u64>().ok()?..last.parse::<u64>().ok()?.checked_add(1)?)
            });
            let sent = sent
                .filter(|it| it.start <= range.start && range.end <= it.end)
                .filter(|it| reply.content_length().is_none_or(|len| len == it.end - it.start))
                .ok_or_else(|| RegistryError::unreachable(what, "the registry sent another range"))?;
            skip -= sent.start;
        }
        Ok(Self { reply, skip, left: range.end - range.start })
    }

    /// The next piece. A reply that ends before the range does is an error.
    pub(super) async fn next(&mut self, what: &str) -> Result<Option<Bytes>, RegistryError> {
        let at_most = |count: u64, piece: &Bytes| piece.len().min(count.try_into().unwrap_or(usize::MAX));
        while self.left > 0 {
            let piece = next(&mut self.reply, what).await?;
            let mut piece = piece.ok_or_else(|| RegistryError::unreachable(what, "the reply ended early"))?;
            self.skip -= piece.split_to(at_most(self.skip, &piece)).len() as u64;
            piece.truncate(at_most(self.left, &piece));
            self.left -= piece.len() as u64;
            if !piece.is_empty() {
                return Ok(Some(piece));
            }
        }
        // A connection is used again only if its reply was read to the end.
        if self.reply.status() == StatusCode::PARTIAL_CONTENT {
            let _ = next(&mut self.reply, what).await;
        }
        Ok(None)
    }
}
