//! The node's side of the private protocol with a guest's agent. The guest is never trusted.

use std::{
    io::{self, ErrorKind},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use aenv_network::Network;
use aenv_protocol::agent::{CONTROL_PORT, Drive, ENVD_PORT, Init, Metrics, Setup, VERSION};
use aenv_protocol::templates::INIT_LABEL;
use aenv_statemachine::{Context, SandboxId, SnapshotId};
use bytes::Bytes;
use futures_util::future::select_all;
use http::{Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time};

use super::Vm;
use crate::{secrets::random, variables::Environment};

/// A lost SYN is sent again only after a second. Another attempt is quicker.
const CONNECT_ATTEMPT: Duration = Duration::from_millis(250);
/// Earlier ones stay open, since a guest may only be slow.
const OPEN_ATTEMPTS: usize = 16;
const CONNECT_PAUSE: Duration = Duration::from_millis(10);
/// A guest that wakes on a host with little memory is slow, and its clock far behind.
const CLOCK_PATIENCE: Duration = Duration::from_secs(60);
const FLUSH_PATIENCE: Duration = Duration::from_secs(45);
const NOT_UP_YET: [ErrorKind; 3] =
    [ErrorKind::ConnectionRefused, ErrorKind::ConnectionReset, ErrorKind::HostUnreachable];
const LONGEST_ANSWER: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub(crate) enum AgentError {
    #[error("cannot connect to the guest's agent: {0}")]
    Connect(io::Error),
    #[error("the guest's agent broke off: {0}")]
    Exchange(#[from] hyper::Error),
    #[error("the guest's agent answered {status}: {message:?}")]
    Refused { status: StatusCode, message: String },
    #[error("the guest's agent is older than {0}, which this needs: build its template again")]
    TooOld(&'static str),
    #[error("the guest cannot flush its disks while it is held for want of memory")]
    Held,
}

/// Waits for the agent, for as long as the caller does, and gives it its identity.
/// `init` is called only then, so that the time in it is fresh.
pub(super) async fn initialise(
    network: &Network,
    init: impl FnOnce() -> Init,
    setup: Setup,
) -> Result<(), AgentError> {
    #[derive(serde::Serialize)]
    struct Body {
        #[serde(flatten)]
        init: Init,
        #[serde(flatten)]
        setup: Setup,
    }
    let stream = connect(network).await?;
    let body = serde_json::to_vec(&Body { init: init(), setup });
    post(stream, "/init", body.expect("strings and numbers are JSON")).await
}

/// With the time now, and entropy that nobody else gets.
pub(super) fn identity(
    sandbox: SandboxId,
    template: Option<SnapshotId>,
    access_token: Option<String>,
    env: Environment,
) -> Init {
    Init {
        version: VERSION,
        sandbox_id: sandbox.to_string(),
        template_id: template.map(|id| id.to_string()).unwrap_or_default(),
        access_token,
        env,
        unix_nanos: unix_nanos(),
        entropy: random(),
    }
}

pub(super) fn setup(context: Option<&Context>) -> Setup {
    let Some(Context { user, workdir, labels, drives, .. }) = context else { return Setup::default() };
    let drives = drives.iter().map(|it| Drive {
        mount_path: it.mount_path.clone(),
        sub_path: it.sub_path.clone(),
        read_only: it.read_only,
    });
    let init = labels.get(INIT_LABEL).cloned();
    Setup { user: user.clone(), workdir: workdir.clone(), drives: drives.collect(), init }
}

/// Has the guest write out what it has buffered. If it does not, its disk is as after a power cut.
pub(super) async fn flush(vm: &Vm) -> Result<(), AgentError> {
    match time::timeout(FLUSH_PATIENCE, ask(&vm.network, "/sync")).await {
        Ok(done @ (Ok(()) | Err(AgentError::TooOld(_)))) => return done,
        Err(_) if vm.was_held_within(FLUSH_PATIENCE) => return Err(AgentError::Held),
        _ => tracing::warn!("a guest did not flush its disks, which are saved as they are"),
    }
    Ok(())
}

/// Posts a request that has no body, once the agent is up.
pub(super) async fn ask(network: &Network, path: &'static str) -> Result<(), AgentError> {
    post(connect(network).await?, path, Vec::new()).await
}

/// Tells a running guest the time. One that does not answer soon is left as it is.
pub(super) async fn advance_clock(network: &Network) {
    let tell = async { post(connect(network).await?, "/clock", unix_nanos().to_string().into()).await };
    let _ = time::timeout(CLOCK_PATIENCE, tell).await;
}

impl Vm {
    /// Has the guest load what a first command needs, before it is captured as a template.
    pub(crate) async fn warm(&self) -> Result<(), AgentError> {
        let gone = || Err(AgentError::Connect(ErrorKind::ConnectionReset.into()));
        self.gone.run_until_cancelled(ask(&self.network, "/warm")).await.unwrap_or_else(gone)
    }

    /// What the guest says that it uses, if it answers within `patience`.
    pub(crate) async fn metrics(&self, patience: Duration) -> Option<Metrics> {
        serde_json::from_slice(&self.get(CONTROL_PORT, "/metrics", patience).await?).ok()
    }

    /// Whether the agent answers within `patience`.
    pub(crate) async fn is_healthy(&self, patience: Duration) -> bool {
        self.get(ENVD_PORT, "/health", patience).await.is_some()
    }

    async fn get(&self, port: u16, path: &'static str, patience: Duration) -> Option<Bytes> {
        let get = async {
            exchange(self.network.clone().connect(port).await.ok()?, Method::GET, path, Vec::new()).await.ok()
        };
        self.gone.run_until_cancelled(time::timeout(patience, get)).await?.ok()?
    }
}

async fn connect(network: &Network) -> Result<TcpStream, AgentError> {
    first_to_connect(|| network.clone().connect(CONTROL_PORT)).await.map_err(AgentError::Connect)
}

async fn first_to_connect<T, F: Future<Output = io::Result<T>>>(attempt: impl Fn() -> F) -> io::Result<T> {
    let mut open = Vec::new();
    loop {
        open.insert(0, Box::pin(attempt()));
        open.truncate(OPEN_ATTEMPTS);
        let Ok((ended, index, _)) = time::timeout(CONNECT_ATTEMPT, select_all(&mut open)).await else {
            continue;
        };
        drop(open.remove(index));
        match ended {
            Err(error) if NOT_UP_YET.contains(&error.kind()) => time::sleep(CONNECT_PAUSE).await,
            ended => return ended,
        }
    }
}

async fn post(stream: TcpStream, path: &'static str, body: Vec<u8>) -> Result<(), AgentError> {
    exchange(stream, Method::POST, path, body).await.map(drop)
}

/// Returns the answer's body, which is empty if it is too long.
async fn exchange(
    stream: TcpStream,
    method: Method,
    path: &'static str,
    body: Vec<u8>,
) -> Result<Bytes, AgentError> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let request = Request::builder().method(method).uri(path).header(header::HOST, "agent");
    let request = request.header(header::CONTENT_TYPE, "application/json").body(Full::<Bytes>::from(body));
    let request = request.expect("the path and headers are constants");
    let exchange = async move {
        let response = sender.send_request(request).await?;
        let status = response.status();
        let body = Limited::new(response.into_body(), LONGEST_ANSWER).collect().await;
        let body = body.map(|body| body.to_bytes()).unwrap_or_default();
        if status.is_success() {
            return Ok(body);
        }
        if status == StatusCode::NOT_FOUND {
            return Err(AgentError::TooOld(path));
        }
        let json = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
        let message = json["message"].as_str().map_or_else(|| String::from_utf8_lossy(&body), Into::into);
        Err(AgentError::Refused { status, message: message.into_owned() })
    };
    // The connection ends when the exchange drops its sender, and its errors surface there.
    tokio::join!(exchange, connection).0
}

fn unix_nanos() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use axum::{Json, Router, routing};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn guest_that_is_slower_than_the_attempts_come_is_reached() {
        let slow = async || {
            time::sleep(8 * CONNECT_ATTEMPT).await;
            Ok(())
        };
        time::timeout(9 * CONNECT_ATTEMPT, first_to_connect(slow)).await.unwrap().unwrap();
    }

    #[tokio::test]
    async fn what_an_agent_is_too_old_for_is_refused_and_says_what_to_do() {
        let message = "init has version 2, and this agent knows up to 1: rebuild the template";
        let refusal = (StatusCode::BAD_REQUEST, Json(serde_json::json!({ "code": 400, "message": message })));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(
            axum::serve(listener, Router::new().route("/init", routing::post(refusal))).into_future(),
        );
        let error = async |path| {
            post(TcpStream::connect(address).await.unwrap(), path, Vec::new()).await.unwrap_err().to_string()
        };
        assert!(error("/init").await.contains(message));
        assert!(
            error("/sync").await.ends_with("older than /sync, which this needs: build its template again")
        );
    }
}
