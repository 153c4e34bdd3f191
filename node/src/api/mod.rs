//! The HTTP API. A handler parses, submits a command and renders the answer.

mod cluster;
mod create;
mod egress;
mod error;
mod events;
mod front;
mod ingress;
mod input;
mod lifecycle;
mod listing;
mod logs;
mod metrics;
mod nodes;
mod on_demand;
mod openapi;
mod prometheus;
mod reference;
mod render;
mod server;
mod snapshots;
mod storage;
mod templates;
mod traffic;
mod unsupported;
mod wake;

use std::sync::{Arc, OnceLock};

use aenv_statemachine::Machine;
use axum::{
    Router,
    extract::State,
    middleware::{from_extractor_with_state, from_fn},
    routing::{get, post, put},
};
pub(crate) use cluster::Membership;
use error::ApiError;
pub(crate) use front::{Front, FrontError};
use http::{Method, StatusCode, Uri};
pub(crate) use server::Server;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use crate::{
    base::Readiness, build::Builds, config::Settings, engine::Handle, executor::Executor, history::History,
    home::Home, mobility::Mobility, secrets::Secrets, storage::Storage,
};

/// What a node has recovered, for the API to work with.
pub(crate) struct Parts {
    pub(crate) home: Home,
    pub(crate) settings: Settings,
    pub(crate) machine: Machine,
    pub(crate) engine: Handle,
    pub(crate) executor: Arc<Executor>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) builds: Arc<Builds>,
    pub(crate) secrets: Arc<Secrets>,
    pub(crate) ready: watch::Receiver<Readiness>,
    pub(crate) membership: Option<Arc<Membership>>,
    pub(crate) mobility: Arc<Mobility>,
}

pub(crate) struct Api {
    pub(crate) settings: Settings,
    /// The size of a sandbox that is asked for none.
    pub(crate) machine: Machine,
    pub(crate) engine: Handle,
    pub(crate) executor: Arc<Executor>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) builds: Arc<Builds>,
    pub(crate) secrets: Arc<Secrets>,
    pub(crate) history: History,
    pub(crate) mobility: Arc<Mobility>,
    pub(crate) ready: watch::Receiver<Readiness>,
    /// Cancelled when the node takes no more requests.
    pub(crate) closing: CancellationToken,
    membership: Option<Arc<Membership>>,
    on_demand: on_demand::Attempts,
    samples: metrics::Samples,
    measured: prometheus::Measured,
    /// Anyone can send a signature, so the searches for its signer get one core at most.
    searching: Arc<Semaphore>,
    instance: nodes::Instance,
    document: OnceLock<Result<serde_json::Value, toml::de::Error>>,
}

impl Api {
    pub(crate) fn new(parts: Parts) -> Arc<Self> {
        let Parts {
            home,
            settings,
            machine,
            engine,
            executor,
            storage,
            builds,
            secrets,
            ready,
            membership,
            mobility,
        } = parts;
        let (history, closing) = (History::new(&home), CancellationToken::new());
        Arc::new(Self {
            samples: metrics::Samples::new(&settings.orchestrator),
            settings,
            machine,
            engine,
            executor,
            storage,
            builds,
            secrets,
            history,
            mobility,
            ready,
            closing,
            membership,
            on_demand: on_demand::Attempts::default(),
            measured: prometheus::Measured::default(),
            searching: Arc::new(Semaphore::new(1)),
            instance: nodes::Instance::new(&home),
            document: OnceLock::new(),
        })
    }
}

type Shared = State<Arc<Api>>;

fn keyed_routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/sandboxes", post(create::v1).get(listing::running))
        .route("/v2/sandboxes", post(create::v2).get(listing::page))
        .route("/sandboxes/{id}", get(listing::detail).delete(lifecycle::kill))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/resume", post(lifecycle::resume))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/fork", post(lifecycle::fork_running))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/sandboxes/{id}/events", get(events::of_sandbox))
        .route("/sandboxes/{id}/refreshes", post(lifecycle::refresh))
        .route("/sandboxes/{id}/paused-retention", put(lifecycle::set_retention))
        .route("/sandboxes/{id}/logs", get(logs::v1))
        .route("/v2/sandboxes/{id}/logs", get(logs::v2))
        .route("/sandboxes/{id}/metrics", get(metrics::history))
        .route("/sandboxes/metrics", get(metrics::latest))
        .route("/nodes", get(nodes::list))
        .route("/nodes/{id}", get(nodes::detail))
        .route("/snapshots", get(snapshots::list))
        .route("/aenv/sandboxes/{id}/fork", post(lifecycle::fork_any))
        .route("/aenv/sandboxes/{id}/rewind", post(snapshots::rewind))
        .route("/aenv/events", get(events::stream))
        .merge(egress::routes())
        .merge(storage::routes())
        .merge(templates::routes())
        .merge(unsupported::routes())
}

fn open_routes() -> Router<Arc<Api>> {
    Router::new()
        .merge(templates::open_routes())
        .merge(unsupported::open_routes())
        .route("/health", get(health))
        .route("/metrics", get(prometheus::get))
        .route("/openapi.json", get(openapi::get))
}

fn router(api: Arc<Api>) -> Router {
    keyed_routes()
        .route_layer(from_extractor_with_state::<input::Caller, _>(api.clone()))
        .merge(open_routes())
        .merge(cluster::routes(&api))
        .route_layer(from_fn(aenv_telemetry::time_request))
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
