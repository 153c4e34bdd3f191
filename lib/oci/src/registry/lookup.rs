//! What a name means, in as few requests as can tell. Docker Hub counts each GET of a manifest
//! against a quota, and no HEAD.
//!
//! | Name   | What this caller was last told | What is sent                                      |
//! |--------|--------------------------------|---------------------------------------------------|
//! | digest | that it has it                 | nothing                                           |
//! | tag    | a digest                       | a HEAD, and a GET if it has moved. In an outage,  |
//! |        |                                | that digest stands                                |
//! | either | nothing                        | a HEAD, and a GET unless the manifest is cached   |

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{
    Client, LARGEST_MANIFEST, Login, Reference, RegistryError, Repository, Version,
    cache::{ManifestCache, Meaning, Name},
    login,
};
use crate::Digest;

/// How long a registry has to answer, when there is an earlier answer to go by.
const PATIENCE: Duration = Duration::from_secs(15);

/// A manifest, an index or a config.
#[derive(Clone)]
pub(crate) struct Document {
    pub(crate) bytes: Bytes,
    /// Why the registry could not say whether its name still means this.
    pub(crate) outage: Option<RegistryError>,
}

impl From<Bytes> for Document {
    fn from(bytes: Bytes) -> Self {
        Self { bytes, outage: None }
    }
}

type Outcome = Result<Document, RegistryError>;
/// The last outcome, which is good for whoever asked before that time.
type Turn = tokio::sync::Mutex<Option<(Instant, Outcome)>>;

/// Lets a burst of pulls share their requests.
#[derive(Default)]
pub(super) struct Flights(Mutex<HashMap<String, Weak<Turn>>>);

impl Flights {
    /// An answer is shared with those who asked before its request was sent. Whoever came later may have
    /// just pushed the tag, and shares the next.
    async fn share(&self, key: String, asked: Instant, work: impl Future<Output = Outcome>) -> Outcome {
        let turn = {
            let mut turns = self.0.lock();
            if turns.len() == turns.capacity() {
                turns.retain(|_, turn| turn.strong_count() > 0);
            }
            let turn = turns.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(key, Arc::downgrade(&turn));
            turn
        };
        let mut last = turn.lock().await;
        if let Some((_, outcome)) = last.as_ref().filter(|(good_before, _)| asked <= *good_before) {
            return outcome.clone();
        }
        let (began, outcome) = (Instant::now(), Box::pin(work).await);
        let is_outage = outcome.as_ref().map_or_else(|it| !it.is_permanent(), |it| it.outage.is_some());
        *last = Some((if is_outage { Instant::now() } else { began }, outcome.clone()));
        outcome
    }
}

impl Client {
    /// The first of `candidates` that exists, with a client for the rest of that image.
    pub(crate) async fn look_up(
        &self,
        mut candidates: Vec<Reference>,
        login: &Option<Login>,
    ) -> Result<(Self, Repository, Document), RegistryError> {
        let asked = Instant::now();
        if login.is_some() {
            // A login is for one registry, and is not offered around.
            let host = candidates[0].repository.host.clone();
            candidates.retain(|it| it.repository.host == host);
        }
        let mut searched = Vec::new();
        for reference in candidates {
            let client = self.with_login(login.clone());
            let client = Self { caller: client.identify(&reference.repository).await, ..client };
            // A digest means the same in every registry.
            if let Some(bytes) = client.pinned(&reference).await {
                return Ok((client, reference.repository, bytes.into()));
            }
            searched.push((client, reference));
        }
        let (mut failure, mut outage) = (None, None);
        for (index, (client, reference)) in searched.iter().enumerate() {
            let (name, is_last) = (client.name(reference), index + 1 == searched.len());
            match client.named(reference, asked).await {
                Ok(document) => {
                    for (client, reference) in &searched[..index] {
                        client.remember(client.name(reference), None).await;
                    }
                    let document = Document { outage: document.outage.or(outage), ..document };
                    return Ok((client.clone(), reference.repository.clone(), document));
                }
                // Many registries deny access to what they do not have.
                Err(
                    error @ (RegistryError::NotFound { .. }
                    | RegistryError::Denied { .. }
                    | RegistryError::Login { .. }),
                ) => {
                    let is_telling = |it: &RegistryError| !matches!(it, RegistryError::NotFound { .. });
                    failure = failure.filter(is_telling).or(Some(error));
                }
                // An outage must not change which image a name means.
                Err(error) if error.is_permanent() || is_last => return Err(error),
                Err(error) => match client.last_meaning(name).await {
                    Some(Meaning::Absent) => outage = outage.or(Some(error)),
                    _ => return Err(error),
                },
            }
        }
        Err(outage.or(failure).expect("there is a candidate"))
    }

    /// A digest of the logins with which `repository` would be asked. No helper is run.
    async fn identify(&self, repository: &Repository) -> Digest {
        let mut logins = vec![self.login.as_ref().map(Login::fingerprint)];
        if let Some(config) = &self.settings.docker_config {
            let own = self.login.is_none().then(|| repository.clone());
            for place in own.into_iter().chain(self.mirrors.of(repository)) {
                logins.push(login::fingerprint(config, &place.host).await);
            }
        }
        Digest::of(format!("{logins:?}").as_bytes())
    }

    /// The manifest or index that `reference` names.
    pub(super) async fn named(&self, reference: &Reference, asked: Instant) -> Outcome {
        let name = self.name(reference);
        let look = async {
            match self.pinned(reference).await {
                Some(bytes) => Ok(bytes.into()),
                None => self.or_last(&name, |client| async move { client.current(reference).await }).await,
            }
        };
        self.flights.share(format!("{} name {reference}", self.caller), asked, look).await
    }

    /// What `ask` returns, or in an outage what `name` last meant.
    pub(super) async fn or_last<F>(&self, name: &Name, ask: impl Fn(Self) -> F) -> Outcome
    where
        F: Future<Output = Result<Bytes, RegistryError>>,
    {
        if self.last_meaning(name.clone()).await.is_some() {
            let late = |_| RegistryError::unreachable(&name.repository.to_string(), "no answer in 15 s");
            match tokio::time::timeout(PATIENCE, ask(self.briefly())).await.unwrap_or_else(|it| Err(late(it)))
            {
                // It is read again, since the registry may have said that the name has moved.
                Err(error @ RegistryError::Unreachable { .. }) => match self.last_meaning(name.clone()).await
                {
                    Some(Meaning::Document(bytes)) => return Ok(Document { bytes, outage: Some(error) }),
                    Some(Meaning::Absent) => return Err(error),
                    None => {}
                },
                outcome => return outcome.map(Into::into),
            }
        }
        ask(self.clone()).await.map(Into::into)
    }

    /// Asks the registry, and notes its answer.
    async fn current(&self, reference: &Reference) -> Result<Bytes, RegistryError> {
        let (name, repository) = (self.name(reference), reference.repository.clone());
        let is_known = matches!(self.last_meaning(name.clone()).await, Some(Meaning::Document(_)));
        if self.cached(move |cache| cache.has_documents(&repository)).await
            && let Some(digest) = self.digest_of(reference, is_known).await?
        {
            self.remember_image(&name, digest).await;
            if let Some(bytes) = self.cached_document(&name.repository, digest, LARGEST_MANIFEST).await {
                return Ok(bytes);
            }
        }
        let outcome = self.fetch_manifest(reference, is_known).await;
        match &outcome {
            Ok(bytes) => {
                self.add_document(&name.repository, bytes).await;
                self.remember_image(&name, Digest::of(bytes)).await;
            }
            Err(RegistryError::NotFound { .. }) => self.cached(move |cache| cache.forget(&name, false)).await,
            Err(RegistryError::Denied { .. }) => self.cached(move |cache| cache.forget(&name, true)).await,
            Err(_) => {}
        }
        outcome
    }

    /// A manifest or an index that another names.
    pub(crate) async fn manifest(
        &self,
        repository: &Repository,
        digest: Digest,
    ) -> Result<Bytes, RegistryError> {
        let reference = repository.at(Version::Digest(digest));
        self.part(repository, digest, LARGEST_MANIFEST, self.fetch_manifest(&reference, true)).await
    }

    /// A blob of at most `limit` bytes, which a manifest names.
    pub(crate) async fn small_blob(
        &self,
        repository: &Repository,
        digest: Digest,
        limit: usize,
    ) -> Result<Bytes, RegistryError> {
        self.part(repository, digest, limit, self.fetch_small_blob(repository, digest, limit)).await
    }

    /// Something that was learnt of a blob, and so stays true. `learn` is called only if this caller has no note of it.
    pub async fn noted<E>(
        &self,
        repository: &Repository,
        subject: String,
        learn: impl Future<Output = Result<Bytes, E>>,
    ) -> Result<Bytes, E> {
        let name = Name { caller: self.caller, repository: repository.clone(), text: subject };
        if let Some(Meaning::Document(note)) = self.last_meaning(name.clone()).await {
            return Ok(note);
        }
        let note = learn.await?;
        self.add_document(repository, &note).await;
        self.remember(name, Some(Digest::of(&note))).await;
        Ok(note)
    }

    async fn part(
        &self,
        repository: &Repository,
        digest: Digest,
        limit: usize,
        fetch: impl Future<Output = Result<Bytes, RegistryError>>,
    ) -> Result<Bytes, RegistryError> {
        let get = async {
            if let Some(bytes) = self.cached_document(repository, digest, limit).await {
                return Ok(bytes.into());
            }
            let bytes = fetch.await?;
            self.add_document(repository, &bytes).await;
            Ok(bytes.into())
        };
        let key = format!("{} {limit} {repository}@{digest}", self.caller);
        Ok(self.flights.share(key, Instant::now(), get).await?.bytes)
    }

    fn name(&self, Reference { repository, version }: &Reference) -> Name {
        Name { caller: self.caller, repository: repository.clone(), text: version.to_string() }
    }

    /// The manifest of a digest that this caller has been given before.
    async fn pinned(&self, reference: &Reference) -> Option<Bytes> {
        let Version::Digest(_) = reference.version else { return None };
        let Meaning::Document(bytes) = self.last_meaning(self.name(reference)).await? else { return None };
        Some(bytes)
    }

    pub(super) async fn last_meaning(&self, name: Name) -> Option<Meaning> {
        self.cached(move |cache| cache.meaning(&name, LARGEST_MANIFEST)).await
    }

    async fn remember_image(&self, name: &Name, digest: Digest) {
        self.remember(name.clone(), Some(digest)).await;
        self.remember(Name { text: digest.to_string(), ..name.clone() }, Some(digest)).await;
    }

    pub(super) async fn remember(&self, name: Name, meaning: Option<Digest>) {
        // After a `docker login` in mid-pull, the answer may be to another login than the caller's.
        if self.identify(&name.repository).await == name.caller {
            self.cached(move |cache| cache.remember(&name, meaning)).await;
        }
    }

    async fn cached_document(&self, repository: &Repository, digest: Digest, limit: usize) -> Option<Bytes> {
        let repository = repository.clone();
        self.cached(move |cache| cache.document(&repository, digest, limit)).await
    }

    pub(super) async fn add_document(&self, repository: &Repository, bytes: &Bytes) {
        let (repository, bytes) = (repository.clone(), bytes.clone());
        self.cached(move |cache| cache.add_document(&repository, &bytes)).await;
    }

    async fn cached<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&ManifestCache) -> T + Send + 'static,
    ) -> T {
        let Some(cache) = self.cache.clone() else { return T::default() };
        tokio::task::spawn_blocking(move || work(&cache)).await.unwrap_or_default()
    }
}
