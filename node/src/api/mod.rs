//! The HTTP API. A handler parses, submits a command and renders the answer.

mod error;
mod events;
mod input;
mod lifecycle;
mod listing;
mod reference;
mod render;
mod server;
mod snapshots;
mod traffic;

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    middleware::from_extractor_with_state,
    routing::{any, delete, get, post},
};
use error::ApiError;
use http::{Method, StatusCode, Uri};
pub(crate) use server::Server;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    base::Readiness, config, engine::Handle, executor::Executor, history::History, secrets::Secrets,
};

/// E2B's routes for features that aenv lacks. A 404 would tell an SDK that its sandbox is gone.
const UNSUPPORTED: [&str; 16] = [
    "/sandboxes/metrics",
    "/sandboxes/{id}/logs",
    "/sandboxes/{id}/metrics",
    "/sandboxes/{id}/network",
    "/sandboxes/{id}/paused-retention",
    "/sandboxes/{id}/refreshes",
    "/secrets",
    "/secrets/{*rest}",
    "/templates",
    "/templates/{reference}/{*rest}",
    "/v2/sandboxes/{id}/logs",
    "/v2/templates",
    "/v2/templates/{*rest}",
    "/v3/templates",
    "/volumes",
    "/volumes/{*rest}",
];

pub(crate) struct Api {
    pub(crate) engine: Handle,
    pub(crate) executor: Arc<Executor>,
    pub(crate) secrets: Arc<Secrets>,
    pub(crate) history: History,
    pub(crate) ready: watch::Receiver<Readiness>,
    pub(crate) limits: config::Orchestrator,
    /// Cancelled when the node takes no more requests.
    pub(crate) closing: CancellationToken,
}

type Shared = State<Arc<Api>>;

fn router(api: Arc<Api>) -> Router {
    let routes = Router::new()
        .route("/sandboxes", post(lifecycle::create_v1).get(listing::running))
        .route("/v2/sandboxes", post(lifecycle::create_v2).get(listing::page))
        .route("/sandboxes/{id}", get(listing::detail).delete(lifecycle::kill))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/resume", post(lifecycle::resume))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/fork", post(lifecycle::fork_running))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/sandboxes/{id}/events", get(events::of_sandbox))
        .route("/snapshots", get(snapshots::list))
        .route("/templates/{reference}", delete(snapshots::delete))
        .route("/aenv/sandboxes/{id}/fork", post(lifecycle::fork_any))
        .route("/aenv/sandboxes/{id}/rewind", post(snapshots::rewind))
        .route("/aenv/events", get(events::stream));
    UNSUPPORTED
        .into_iter()
        .fold(routes, |routes, path| routes.route(path, any(unsupported)))
        .route_layer(from_extractor_with_state::<input::Caller, _>(api.clone()))
        .route("/health", get(health))
        .fallback(async |uri: Uri| ApiError::not_found(format!("there is no route {}", uri.path())))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        })
        .with_state(api)
}

async fn health(State(api): Shared) -> Result<StatusCode, ApiError> {
    api.ready.borrow().clone().map_err(ApiError::not_ready)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn unsupported(method: Method, uri: Uri) -> ApiError {
    ApiError::invalid(format!("aenv does not support {method} {}", uri.path()))
}
