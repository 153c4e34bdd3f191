//! The HTTP API. A handler parses, submits a command and renders the answer.
//!
//! Routes and bodies are those of `aenv_protocol::api`. A handler extracts the parts of the node that it uses.
//! What handlers have in common is imported here, once.

mod cluster;
mod create;
mod ended;
mod error;
mod events;
mod input;
mod lifecycle;
mod listing;
mod logs;
mod metrics;
mod network;
mod nodes;
mod on_demand;
mod prometheus;
mod reference;
mod render;
mod router;
mod server;
mod snapshots;
mod storage;
mod templates;
mod traffic;
mod view;
mod wake;

use std::sync::Arc;

use aenv_protocol::api::{ApiError, Body, Empty, Json, Keyed, Limit, NoParameters, Page, Query, Result};
use aenv_proxy::Domains;
use aenv_statemachine::{Machine, Owner};
use axum::extract::{FromRef, State};
pub(crate) use cluster::Membership;
pub(crate) use server::Server;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::{
    ended::Endings,
    error::{failed, stopping},
    events::Events,
    input::*,
    reference::*,
    templates::Catalog,
    view::View,
};
use crate::{
    base::{self, Readiness},
    blocking,
    build::Builds,
    config::Settings,
    engine::{EngineError, Handle},
    executor::Executor,
    history::History,
    home::Home,
    mobility::Mobility,
    secrets::{Secrets, new_id},
    storage::{ImageCache, SnapshotStore, Storage},
};

/// What a node has recovered, for the API to work with.
pub(crate) struct Parts {
    pub(crate) home: Home,
    pub(crate) settings: Arc<Settings>,
    /// The size of a sandbox that is asked for none.
    pub(crate) machine: Machine,
    pub(crate) engine: Handle,
    pub(crate) executor: Arc<Executor>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) builds: Arc<Builds>,
    pub(crate) secrets: Arc<Secrets>,
    pub(crate) history: Arc<History>,
    pub(crate) ready: watch::Receiver<Readiness>,
    pub(crate) membership: Option<Arc<Membership>>,
    pub(crate) mobility: Arc<Mobility>,
}

/// Extracts one of the node's parts.
type Part<T> = State<Arc<T>>;

/// The router's state, which only extractors look into.
#[derive(Clone)]
struct App(Arc<Extractable>);

macro_rules! extractable {
    ($($name:ident: $part:ty,)*) => {
        struct Extractable { $($name: $part),* }

        $(impl FromRef<App> for $part {
            fn from_ref(app: &App) -> Self {
                app.0.$name.clone()
            }
        })*
    };
}

extractable! {
    settings: Arc<Settings>,
    limits: Limits,
    view: View,
    domains: Arc<Domains>,
    engine: Arc<Handle>,
    executor: Arc<Executor>,
    storage: Arc<Storage>,
    images: Arc<ImageCache>,
    snapshots: Arc<SnapshotStore>,
    builds: Arc<Builds>,
    secrets: Arc<Secrets>,
    mobility: Arc<Mobility>,
    ready: watch::Receiver<Readiness>,
    closing: CancellationToken,
    catalog: Arc<Catalog>,
    creator: Arc<create::Creator>,
    events: Arc<Events>,
    endings: Arc<Endings>,
    sampler: Arc<metrics::Sampler>,
    measured: Arc<prometheus::Measured>,
    instance: Arc<nodes::Instance>,
    signers: Arc<traffic::Signers>,
    member: Option<Arc<cluster::Member>>,
}

impl App {
    /// `closing` is cancelled when the node takes no more requests.
    fn new(parts: &Parts, domains: Domains, closing: &CancellationToken) -> Self {
        let catalog =
            Arc::new(Catalog { engine: parts.engine.clone(), snapshots: parts.storage.snapshots.clone() });
        let instance = Arc::new(nodes::Instance::new(parts));
        let templates = Arc::new(on_demand::OnDemand::new(parts, catalog.clone(), closing));
        let short_timeout = parts.settings.orchestrator.default_sandbox_timeout_secs;
        let longest_timeout = parts.settings.orchestrator.max_sandbox_timeout_secs;
        let engine = Arc::new(parts.engine.clone());
        // A node has one tenant, so every key sees the same.
        let view = View::new(engine.clone(), Owner::Client);
        let events = Arc::new(Events { engine: parts.engine.clone(), history: parts.history.clone() });
        Self(Arc::new(Extractable {
            settings: parts.settings.clone(),
            limits: Limits { machine: parts.machine, short_timeout, longest_timeout },
            view: view.clone(),
            domains: Arc::new(domains),
            engine,
            executor: parts.executor.clone(),
            storage: parts.storage.clone(),
            images: parts.storage.images.clone(),
            snapshots: parts.storage.snapshots.clone(),
            builds: parts.builds.clone(),
            secrets: parts.secrets.clone(),
            mobility: parts.mobility.clone(),
            ready: parts.ready.clone(),
            closing: closing.clone(),
            catalog,
            creator: Arc::new(create::Creator::new(parts, templates, instance.clone())),
            endings: Arc::new(Endings::new(parts.executor.clone(), events.clone(), view.owner())),
            events,
            sampler: Arc::new(metrics::Sampler::new(parts, view)),
            measured: Arc::default(),
            instance,
            signers: Arc::new(traffic::Signers::new(parts)),
            member: cluster::Member::new(parts, closing).map(Arc::new),
        }))
    }
}
