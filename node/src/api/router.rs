//! Which handler serves each route of the table. A route without one, or one of other types, does not compile.

use std::sync::OnceLock;

use aenv_protocol::api::{
    openapi::{self, Limits},
    routes::{self, Access, Operation},
    server,
};
use axum::{
    Router,
    extract::Request,
    middleware::{from_fn, from_fn_with_state, map_request_with_state},
    routing::MethodRouter,
};
use serde_json::Value;

use super::*;

macro_rules! handlers {
    ($($($route:ident)|+ => $handler:expr,)*) => {
        fn handler(operation: Operation) -> Option<MethodRouter<App>> {
            use Operation::{Drain, ListFleet, MoveSandbox, Undrain};
            match operation {
                $($(Operation::$route => Some(server::serve(routes::$route, $handler)),)+)*
                MoveSandbox | ListFleet | Drain | Undrain => None,
            }
        }
    };
}

handlers! {
    CreateV1 => create::v1,
    Create => create::v2,
    CreateCold => storage::cold::create,
    ListRunning => listing::running,
    ListSandboxes => listing::page,
    GetSandbox => listing::detail,
    Kill => lifecycle::kill,
    ConnectV1 | Connect => lifecycle::connect,
    Resume => lifecycle::resume,
    Pause => lifecycle::pause,
    SetTimeout => lifecycle::set_timeout,
    KeepAlive => lifecycle::refresh,
    SetRetention => lifecycle::set_retention,
    SetEgress => network::set_egress,
    Fork => lifecycle::fork::<false>,
    ForkAny => lifecycle::fork::<true>,
    ListEvents => events::of_sandbox,
    FollowEvents => events::stream,
    ReadLogs => logs::v1,
    SearchLogs => logs::v2,
    ListSamples => metrics::history,
    GetSamples => metrics::latest,
    TakeSnapshot => snapshots::create,
    RewindSandbox => snapshots::rewind,
    ListSnapshots => snapshots::list,
    GetSnapshot => snapshots::detail,
    RequestBuild => templates::builds::request,
    GetUploadLink => templates::uploads::link,
    UploadFiles => templates::uploads::put,
    RunBuild => templates::builds::start,
    GetBuild => templates::status::get,
    ListBuilds => templates::listing::builds,
    EmptyBuildCache => templates::builds::empty_cache,
    ListTemplatesV1 | ListTemplates => templates::listing::page,
    GetTemplateV1 => templates::listing::with_builds,
    GetTemplate => templates::listing::detail,
    FindTemplate => templates::listing::alias,
    UpdateTemplateV1 | UpdateTemplate => templates::listing::update,
    DeleteTemplate => snapshots::delete,
    ListTags => templates::tags::list,
    AssignTags => templates::tags::assign,
    RemoveTags => templates::tags::remove,
    Pull => storage::pull,
    Import => storage::import,
    Push => storage::push,
    GetDiskUse => storage::usage,
    ListNodes => nodes::list,
    GetNode => nodes::detail,
    Health => health,
    Scrape => prometheus::get,
    GetDocument => document,
    GetStatus => cluster::status::get,
    SetDraining => cluster::status::set_draining,
    FollowFeed => cluster::feed::get,
    ClaimKey => cluster::claims::post,
    Search => cluster::search::post,
    GetPeers => cluster::peers::get,
    SetPeers => cluster::peers::put,
    Locate => cluster::mobility::whereabouts,
    HandOver => cluster::mobility::hand_over,
    SpreadFork => cluster::mobility::spread,
}

pub(super) fn router(app: App) -> Router {
    let client = async |secrets: Part<Secrets>, mut request: Request| {
        let name = server::authenticate(request.headers(), |key| secrets.keys.name_of(key))?;
        request.extensions_mut().insert(KeyName(name.to_string()));
        Ok::<_, ApiError>(request)
    };
    let guard = |access, route: MethodRouter<App>| match access {
        Access::Anybody => route,
        Access::Client => route.layer(map_request_with_state(app.clone(), client)),
        Access::Cluster => route.layer(map_request_with_state(app.clone(), cluster::authenticate)),
    };
    let arrivals = cluster::mobility::arrivals().map(|(path, route)| (path, Access::Cluster, route));
    let handler = |operation| {
        let is_placed = matches!(operation, Operation::CreateV1 | Operation::Create | Operation::CreateCold);
        let route = handler(operation)?;
        Some(match app.0.member.clone().filter(|_| is_placed) {
            Some(member) => route.layer(from_fn_with_state(member, cluster::refusals::uphold)),
            None => route,
        })
    };
    let explained = |(path, access, route): (&'static str, _, MethodRouter<App>)| {
        let is_of_a_sandbox = access == Access::Client && path.contains("{sandboxID}");
        let explain = from_fn_with_state(app.clone(), ended::name_the_reason);
        (path, access, if is_of_a_sandbox { route.layer(explain) } else { route })
    };
    let routes = server::routes(handler).map(explained).chain(arrivals);
    let router =
        routes.fold(Router::new(), |all, (path, access, it)| all.route(&label(path), guard(access, it)));
    server::with_fallbacks(router.route_layer(from_fn(aenv_telemetry::time_request))).with_state(app)
}

/// A path as the `route` label of a node's metrics has it, which dashboards match on.
fn label(path: &str) -> String {
    let names = [
        ("aliases/{templateID}", "aliases/{name}"),
        ("sandboxID", "id"),
        ("nodeID", "id"),
        ("templateID", "reference"),
        ("snapshotID", "reference"),
        ("buildID", "build"),
    ];
    names.iter().fold(path.into(), |path, (documented, labelled)| path.replace(documented, labelled))
}

async fn health(engine: Part<Handle>, ready: State<watch::Receiver<Readiness>>) -> Result<Empty> {
    engine.state().has_disk().map_err(ApiError::unavailable)?;
    ready.borrow().clone().map(|()| Empty).map_err(ApiError::unavailable)
}

async fn document(limits: State<input::Limits>) -> Result<Json<Value>> {
    // Made once, since anybody may ask for it.
    static DOCUMENT: OnceLock<Value> = OnceLock::new();
    let (timeout_secs, memory_mib) = (limits.longest_timeout.into(), (*input::memory_range().end()).into());
    Ok(Json(DOCUMENT.get_or_init(|| openapi::document(Limits { timeout_secs, memory_mib }, false)).clone()))
}
