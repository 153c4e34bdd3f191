//! The routes of envd, E2B's in-guest API, and who may call them.

use std::sync::Arc;

use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
};
use http::{HeaderMap, HeaderValue, StatusCode};

use crate::agent::Agent;
use crate::rpc::{client_stream, server_stream, unary, unary_blocking};
use crate::web::{self, HttpError, Request, Response};
use crate::{files, filesystem, history, process};

/// The agent, and the state of each Connect service.
#[derive(Clone)]
pub(crate) struct Services {
    pub(crate) agent: Arc<Agent>,
    pub(crate) processes: Arc<process::Processes>,
    pub(crate) watchers: Arc<filesystem::Watchers>,
}

pub(crate) async fn route(services: Services, request: Request) -> Response {
    let mut response = dispatch(services, request).await.unwrap_or_else(HttpError::into_response);
    let any = HeaderValue::from_static("*");
    response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, any.clone());
    response.headers_mut().insert(ACCESS_CONTROL_EXPOSE_HEADERS, any);
    response
}

async fn dispatch(services: Services, request: Request) -> Result<Response, HttpError> {
    let agent = services.agent.clone();
    let route = (request.method().as_str(), request.uri().path());
    if let ("GET" | "HEAD", "/health") = route {
        return Ok(web::no_content());
    }
    let identity = agent.identity.get().ok_or_else(|| {
        HttpError::new(StatusCode::SERVICE_UNAVAILABLE, "the sandbox is not initialised yet")
    })?;
    match route {
        ("OPTIONS", _) => return Ok(preflight(request.headers())),
        // These accept a signature in place of the token.
        ("GET" | "HEAD", "/files") => return files::get(agent, &identity, request).await,
        ("POST", "/files") => return files::post(agent, &identity, request).await,
        _ => identity.check_token(request.headers())?,
    }
    match route {
        ("GET", "/envs") => Ok(web::json(StatusCode::OK, &identity.env)),
        ("GET", "/metrics") => agent.meter.for_envd(),
        ("GET", "/aenv/commands") => Ok(history::list(&agent.history)),
        ("GET", path) if let Some(name) = path.strip_prefix("/aenv/commands/") => {
            history::read(&agent.history, name, request.uri().query().unwrap_or_default()).await
        }
        // Lets a client find out whether it can send an archive.
        ("HEAD", "/aenv/archive") => Ok(web::no_content()),
        ("GET" | "POST", "/aenv/archive") => files::archive(agent, request).await,
        ("POST", "/files/compose") => files::compose(agent, request).await,
        ("POST", _) => call(services, request).await,
        _ => Err(HttpError::no_route(&request)),
    }
}

async fn call(services: Services, request: Request) -> Result<Response, HttpError> {
    let Services { agent, processes, watchers } = services;
    let (of_process, of_files) = ((agent.clone(), processes), (agent, watchers));
    match request.uri().path() {
        "/process.Process/Start" => server_stream(of_process, request, process::start).await,
        "/process.Process/Connect" => server_stream(of_process, request, process::connect).await,
        "/process.Process/List" => unary(of_process, request, process::list).await,
        "/process.Process/SendInput" => unary(of_process, request, process::send_input).await,
        "/process.Process/StreamInput" => client_stream(of_process, request, process::stream_input).await,
        "/process.Process/CloseStdin" => unary(of_process, request, process::close_stdin).await,
        "/process.Process/SendSignal" => unary(of_process, request, process::send_signal).await,
        "/process.Process/Update" => unary(of_process, request, process::update).await,
        "/filesystem.Filesystem/Stat" => unary_blocking(of_files, request, filesystem::stat).await,
        "/filesystem.Filesystem/ListDir" => unary_blocking(of_files, request, filesystem::list_dir).await,
        "/filesystem.Filesystem/MakeDir" => unary_blocking(of_files, request, filesystem::make_dir).await,
        "/filesystem.Filesystem/Move" => unary_blocking(of_files, request, filesystem::rename).await,
        "/filesystem.Filesystem/Remove" => unary_blocking(of_files, request, filesystem::remove).await,
        "/filesystem.Filesystem/WatchDir" => server_stream(of_files, request, filesystem::watch_dir).await,
        "/filesystem.Filesystem/CreateWatcher" => unary(of_files, request, filesystem::create_watcher).await,
        "/filesystem.Filesystem/GetWatcherEvents" => {
            unary(of_files, request, filesystem::watcher_events).await
        }
        "/filesystem.Filesystem/RemoveWatcher" => unary(of_files, request, filesystem::remove_watcher).await,
        _ => Err(HttpError::no_route(&request)),
    }
}

fn preflight(request: &HeaderMap) -> Response {
    let mut response = web::no_content();
    let headers = response.headers_mut();
    headers.insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, HEAD, POST"));
    headers.insert(ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("7200"));
    // Echoed, because `*` does not cover `Authorization`.
    if let Some(wanted) = request.get(ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(ACCESS_CONTROL_ALLOW_HEADERS, wanted.clone());
    }
    response
}
