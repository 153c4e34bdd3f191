//! Range reads from registries and the repository, for callers that block.

use std::{
    collections::HashMap,
    fmt::Display,
    io,
    ops::Range,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use aenv_oci::registry::{Client, RegistrySettings};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use crate::{
    Access, Pointer, RepositorySettings,
    pointer::Origin,
    repository::{Blobs, RepositoryError},
};

/// Why a read gave no bytes, or not the right ones.
#[derive(Clone)]
pub(super) struct Fault {
    pub(super) kind: FaultKind,
    pub(super) problem: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FaultKind {
    /// The origin is out of reach.
    Outage,
    /// It answers, with other bytes than the blob's.
    Wrong,
    /// Asking again will not help.
    Refusal,
}

impl Fault {
    pub(super) fn new(kind: FaultKind, problem: impl Display) -> Self {
        Self { kind, problem: problem.to_string() }
    }

    fn of(error: impl Display, permanent: bool) -> Self {
        Self::new(if permanent { FaultKind::Refusal } else { FaultKind::Outage }, error)
    }
}

impl From<Fault> for io::Error {
    fn from(Fault { kind, problem }: Fault) -> Self {
        let kind = match kind {
            FaultKind::Outage => io::ErrorKind::HostUnreachable,
            FaultKind::Wrong => io::ErrorKind::InvalidData,
            FaultKind::Refusal => io::ErrorKind::Other,
        };
        Self::new(kind, problem)
    }
}

/// Each part is made at its first use.
#[derive(Default)]
struct Started {
    runtime: Option<Runtime>,
    registries: Option<Client>,
    repository: Option<Arc<Blobs>>,
}

impl Drop for Started {
    fn drop(&mut self) {
        // A plain drop would panic in a caller's asynchronous code.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

pub(super) struct Origins {
    registries: RegistrySettings,
    repository: RepositorySettings,
    pub(super) patience: Duration,
    started: Mutex<Started>,
    /// When each origin's unbroken series of failures began, and when the last one ended.
    outages: Mutex<HashMap<Origin, Range<Instant>>>,
}

fn get_or_make<T, E>(slot: &mut Option<T>, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
    Ok(match slot {
        Some(made) => made,
        None => slot.insert(make()?),
    })
}

impl Origins {
    pub(super) fn new(access: &Access, patience: Duration) -> Self {
        let (registries, repository) = (access.registries.clone(), access.repository.clone());
        Self { registries, repository, patience, started: Mutex::default(), outages: Mutex::default() }
    }

    pub(super) fn serves(&self, access: &Access) -> bool {
        self.registries == access.registries && self.repository == access.repository
    }

    /// How long the origin has been failing. Readers share this, so that those who queue behind
    /// one another do not each wait for the whole of their patience.
    pub(super) fn outage(&self, origin: &Origin) -> Duration {
        self.outages.lock().get(origin).map_or(Duration::ZERO, |outage| outage.end - outage.start)
    }

    /// Exactly the bytes of `range`, which nobody has checked.
    pub(super) fn read(&self, pointer: &Pointer, range: Range<u64>) -> Result<Bytes, Fault> {
        let (asked, wanted) = (Instant::now(), range.end - range.start);
        let outcome = self.ask(pointer, range).and_then(|reply| {
            reply.recv().unwrap_or_else(|_| Err(Fault::new(FaultKind::Outage, "the origin does not answer")))
        });
        let mut outages = self.outages.lock();
        if outcome.as_ref().is_err_and(|fault| fault.kind == FaultKind::Outage) {
            outages.retain(|_, outage| asked.saturating_duration_since(outage.end) < self.patience / 4);
            outages.entry(pointer.origin.clone()).or_insert(asked..asked).end = Instant::now();
        } else {
            outages.remove(&pointer.origin);
        }
        match outcome? {
            bytes if bytes.len() as u64 == wanted => Ok(bytes),
            bytes => Err(Fault::new(FaultKind::Wrong, format!("{} of {wanted} bytes came", bytes.len()))),
        }
    }

    /// Has the next read go another way, as past a mirror, after one whose bytes were wrong.
    pub(super) fn suspect(&self, pointer: &Pointer) {
        if let (Origin::Registry(name), Some(client)) = (&pointer.origin, &self.started.lock().registries)
            && let Ok(repository) = aenv_oci::registry::Repository::parse(name)
        {
            client.suspect(&repository, pointer.digest);
        }
    }

    fn ask(
        &self,
        pointer: &Pointer,
        range: Range<u64>,
    ) -> Result<mpsc::Receiver<Result<Bytes, Fault>>, Fault> {
        let Started { runtime, registries, repository } = &mut *self.started.lock();
        let runtime = get_or_make(runtime, || {
            Builder::new_multi_thread().worker_threads(2).thread_name("lazy").enable_all().build()
        });
        let runtime = runtime.map_err(|error| Fault::of(error, false))?;
        let _context = runtime.enter();
        let digest = pointer.digest;
        let read: futures_util::future::BoxFuture<'static, _> = match pointer.origin.clone() {
            Origin::Registry(name) => {
                let client = get_or_make(registries, || Client::new(self.registries.clone()));
                let client = client.map_err(|error| Fault::of(error, true))?.briefly();
                Box::pin(async move {
                    let read = client.read_range(&name, digest, range).await;
                    read.map_err(|error| Fault::of(&error, error.is_permanent()))
                })
            }
            Origin::Repository => {
                let blobs = get_or_make(repository, || Blobs::open(&self.repository).map(Arc::new));
                let blobs = blobs.map_err(|error| Fault::of(&error, error.is_permanent()))?.clone();
                Box::pin(async move {
                    blobs.read_range(digest, range).await.map_err(|error| match error {
                        RepositoryError::Damaged { .. } => Fault::new(FaultKind::Wrong, error),
                        _ => Fault::of(&error, error.is_permanent()),
                    })
                })
            }
        };
        let ((sender, reply), patience) = (mpsc::channel(), self.patience);
        runtime.spawn(async move {
            if let Ok(outcome) = tokio::time::timeout(patience, read).await {
                let _ = sender.send(outcome);
            }
        });
        Ok(reply)
    }
}
