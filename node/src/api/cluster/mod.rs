//! The routes by which gateways, schedulers and other nodes reach this one: see `aenv_protocol::cluster`.

mod claims;
mod feed;
mod mobility;
mod peers;
mod search;
mod status;

use std::sync::Arc;

use aenv_journal::Disk;
use aenv_protocol::cluster::KEY_HEADER;
use aenv_vmm::Host;
use axum::{
    Router,
    extract::FromRequestParts,
    middleware::from_extractor_with_state,
    routing::{get, post, put},
};
use http::{StatusCode, request::Parts};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::{Api, ApiError, input::Caller};
use crate::{
    config::Settings,
    engine::{Changes, Engine},
};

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
    fixed: status::Fixed,
    claims: Mutex<claims::Claims>,
}

impl Membership {
    /// Nothing, for a node without a cluster key. The journal's lock must be held.
    pub(crate) fn open<C, D: Disk>(
        settings: &Settings,
        host: &Host,
        engine: &mut Engine<C, D>,
    ) -> Option<Arc<Self>> {
        let key = settings.cluster.key.as_ref()?;
        Some(Arc::new(Self {
            key_hash: Sha256::digest(key.expose()).into(),
            run: hex::encode(crate::secrets::random::<16>()),
            changes: engine.keep_changes(CHANGES_KEPT),
            fixed: status::Fixed::new(settings, host),
            claims: Mutex::default(),
        }))
    }
}

/// A request that has shown the cluster's key.
struct Insider {
    caller: Caller,
    membership: Arc<Membership>,
}

impl FromRequestParts<Arc<Api>> for Insider {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, ApiError> {
        let Some(membership) = api.membership.clone() else {
            return Err(ApiError::not_found("this node has no cluster routes: set AENV_CLUSTER_KEY"));
        };
        let refuse = |message| Err(ApiError::new(StatusCode::UNAUTHORIZED, message));
        match parts.headers.get(KEY_HEADER) {
            None => refuse("the request has no X-Aenv-Cluster-Key header"),
            Some(key) if Sha256::digest(key).ct_eq(&membership.key_hash).into() => {
                Ok(Self { caller: Caller::admitted(parts, api, KEY_NAME), membership })
            }
            Some(_) => refuse("the cluster key is wrong"),
        }
    }
}

pub(super) fn routes(api: &Arc<Api>) -> Router<Arc<Api>> {
    Router::new()
        .route("/aenv/cluster/status", get(status::get))
        .route("/aenv/cluster/feed", get(feed::get))
        .route("/aenv/cluster/peers", get(peers::get).put(peers::put))
        .route("/aenv/cluster/claims", post(claims::post))
        .route("/aenv/cluster/draining", put(status::set_draining))
        .route("/aenv/cluster/search", post(search::post))
        .merge(mobility::routes())
        .route_layer(from_extractor_with_state::<Insider, _>(api.clone()))
}
