//! The routes by which gateways, schedulers and other nodes reach this one: see `aenv_protocol::cluster`.

pub(super) mod claims;
pub(super) mod feed;
pub(super) mod mobility;
pub(super) mod peers;
pub(super) mod refusals;
pub(super) mod search;
pub(super) mod status;

use aenv_journal::Disk;
use aenv_protocol::cluster::{KEY_HEADER, Status};
use axum::extract::{FromRequestParts, Request};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::*;
use crate::engine::{Changes, Engine};

/// The name under which the cluster's key appears in the journal.
const KEY_NAME: &str = "cluster";
/// A reader of the feed that falls further behind than this many changes is told everything again.
const CHANGES_KEPT: usize = 1 << 16;

/// What a node has as one of a cluster.
pub(crate) struct Membership {
    key_hash: [u8; 32],
    /// Names this run's positions. A repaired or restored journal uses positions again, so no run
    /// vouches for another's.
    run: String,
    changes: Arc<Changes>,
    fixed: Status,
    claims: Mutex<claims::Claims>,
}

impl Membership {
    /// Nothing, for a node without a cluster key. The journal's lock must be held.
    pub(crate) fn open<C, D: Disk>(settings: &Settings, engine: &mut Engine<C, D>) -> Option<Arc<Self>> {
        let key = settings.cluster.key.as_ref()?;
        Some(Arc::new(Self {
            key_hash: Sha256::digest(key.expose()).into(),
            run: hex::encode(crate::secrets::random::<16>()),
            changes: engine.keep_changes(CHANGES_KEPT),
            fixed: status::fixed(settings),
            claims: Mutex::default(),
        }))
    }
}

/// The running node, as the rest of its cluster sees it.
pub(super) struct Member {
    membership: Arc<Membership>,
    engine: Handle,
    executor: Arc<Executor>,
    secrets: Arc<Secrets>,
    storage: Arc<Storage>,
    ready: watch::Receiver<Readiness>,
    closing: CancellationToken,
    default_memory_mib: u64,
    refusals: refusals::Refusals,
}

impl Member {
    pub(super) fn new(parts: &Parts, closing: &CancellationToken) -> Option<Self> {
        Some(Self {
            membership: parts.membership.clone()?,
            engine: parts.engine.clone(),
            executor: parts.executor.clone(),
            secrets: parts.secrets.clone(),
            storage: parts.storage.clone(),
            ready: parts.ready.clone(),
            closing: closing.clone(),
            default_memory_mib: parts.machine.memory_mib.into(),
            refusals: refusals::Refusals::open(parts.home.spent_claims()),
        })
    }
}

/// Extracts the [`Member`] that a node with a cluster key is.
pub(super) struct InCluster(Arc<Member>);

impl FromRequestParts<App> for InCluster {
    type Rejection = ApiError;

    async fn from_request_parts(_: &mut http::request::Parts, App(app): &App) -> Result<Self> {
        let alone = || ApiError::not_found("this node has no cluster routes: set AENV_CLUSTER_KEY");
        app.member.clone().map(Self).ok_or_else(alone)
    }
}

pub(super) async fn authenticate(InCluster(member): InCluster, mut request: Request) -> Result<Request> {
    let key = request.headers().get(KEY_HEADER);
    let key = key.ok_or_else(|| ApiError::unauthorized("the request has no X-Aenv-Cluster-Key header"))?;
    if !bool::from(Sha256::digest(key).ct_eq(&member.membership.key_hash)) {
        return Err(ApiError::unauthorized("the cluster key is wrong"));
    }
    request.extensions_mut().insert(KeyName(KEY_NAME.into()));
    Ok(request)
}
