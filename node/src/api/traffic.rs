//! Requests for a guest: who may send them, finding its VM, and keeping the platform's credentials from it.
//!
//! | The sandbox | The request |
//! |---|---|
//! | Is private, and the port is not the agent's | needs the traffic token, before anything else happens |
//! | Runs | is carried |
//! | Is changing state | waits |
//! | Is paused with its memory, and resumes on traffic | resumes it, unless the agent would refuse it |
//! | Is otherwise paused, has ended, or is the node's own | is told that it was not found |

use std::{net::SocketAddr, time::Duration};

use aenv_protocol::{
    agent::{CONTROL_PORT, ENVD_PORT},
    cluster::{KEY_HEADER, UNSENT_HEADER},
};
use aenv_proxy::{Passage, Preflight, Refusal, Route, Signature, TRAFFIC_TOKEN, Target};
use aenv_statemachine::{Ingress, Phase, Sandbox, SandboxId, Seconds, State, VmId};
use axum::body::Body;
use http::{HeaderValue, Request, Response, Uri, header};
use hyper::body::Incoming;
use subtle::ConstantTimeEq;
use tokio::{sync::Semaphore, time::timeout};
use tokio_util::task::TaskTracker;

use super::{network::masked, wake::Waker, *};
use crate::executor::Vm;

/// The code interpreter needs the access token, to ask the agent for the sandbox's variables.
const INTERPRETER_PORT: u16 = 49999;
/// How long a request waits for a sandbox that is starting or pausing.
const SETTLE: Duration = Duration::from_secs(30);
/// The same for a sandbox that resumes on traffic, which may have to finish pausing first.
const WAKE: Duration = Duration::from_secs(60);
/// How long a signed URL waits for its turn to be tried against every token.
const SEARCH_TURN: Duration = Duration::from_secs(10);
const ACCESS_TOKEN: &str = "x-access-token";
/// What E2B's envd serves to its orchestrator alone. Our agent has such routes on another port.
const PRIVATE_ROUTES: [&str; 6] = ["/init", "/freeze", "/unfreeze", "/collapse", "/fsfreeze", "/fsthaw"];

/// Where a connection comes from, and how. The server adds it to every request for the API.
#[derive(Clone, Copy)]
pub(super) struct Client {
    pub(super) address: SocketAddr,
    pub(super) tls: bool,
}

pub(super) struct Traffic {
    engine: Handle,
    executor: Arc<Executor>,
    secrets: Arc<Secrets>,
    mobility: Arc<Mobility>,
    signers: Arc<Signers>,
    tunnels: TaskTracker,
    waker: Arc<Waker>,
}

/// What a sandbox's creator chose for its traffic, which never changes.
struct Rules {
    ingress: Ingress,
    secure: bool,
    resumes: bool,
}

enum Found {
    Running(VmId),
    Asleep(Seconds),
    Gone,
}

impl Traffic {
    pub(super) fn new(parts: &Parts, signers: Arc<Signers>, waker: Waker, tunnels: TaskTracker) -> Self {
        let (engine, executor) = (parts.engine.clone(), parts.executor.clone());
        let (secrets, mobility) = (parts.secrets.clone(), parts.mobility.clone());
        Self { engine, executor, secrets, mobility, signers, tunnels, waker: Arc::new(waker) }
    }

    /// `uri` is the request's as the client sent it.
    pub(super) async fn answer(
        &self,
        route: Route,
        request: Request<Incoming>,
        uri: &Uri,
        client: Client,
    ) -> Response<Body> {
        let target = match route {
            Route::Sandbox(target) => Ok(target),
            Route::Signed(signature) => self.signers.find(*signature).await.and_then(|signer| {
                Ok(Target { sandbox: signer.ok_or(Refusal::BadSignature)?.to_string(), port: ENVD_PORT })
            }),
            Route::Preflight(preflight) => return preflight.response().map(Body::new),
        };
        let target = match target {
            Ok(target) => target,
            Err(refusal) => return refusal.response(None).map(Body::new),
        };
        let preflight = Preflight::of(&request);
        match (self.forward(&target, request, uri, client).await, preflight) {
            (Ok(response), _) => response,
            // The request that follows may have the token, or else deserves to read its refusal.
            (Err(Refusal::BadTrafficToken | Refusal::MayNotResume | Refusal::NotFound), Some(preflight)) => {
                preflight.response().map(Body::new)
            }
            (Err(refusal), _) => {
                let mut response = refusal.response(Some(&target)).map(Body::new);
                response.headers_mut().insert(UNSENT_HEADER, HeaderValue::from_static("1"));
                response
            }
        }
    }

    /// Fails only if no guest has seen the request.
    async fn forward(
        &self,
        target: &Target,
        mut request: Request<Incoming>,
        uri: &Uri,
        client: Client,
    ) -> Result<Response<Body>, Refusal> {
        let (port, secrets) = (target.port, &self.secrets);
        match port {
            CONTROL_PORT => return Err(Refusal::PrivatePort),
            ENVD_PORT if PRIVATE_ROUTES.contains(&request.uri().path()) => return Err(Refusal::PrivateRoute),
            _ => {}
        }
        let id = target.sandbox.parse().map_err(|_| Refusal::NotFound)?;
        self.mobility.await_imminent(id).await;
        let Rules { ingress, secure, resumes } = rules(&self.engine.state(), id).ok_or(Refusal::NotFound)?;
        if ingress.private
            && port != ENVD_PORT
            && !is(request.headers().get(TRAFFIC_TOKEN), &secrets.traffic_token(id))
        {
            return Err(Refusal::BadTrafficToken);
        }
        let may_wake =
            resumes && (port != ENVD_PORT || !secure || opens_envd(&request, &secrets.access_token(id)));
        let finding = self.vm_of(id, may_wake.then_some(client.address));
        let vm =
            timeout(if resumes { WAKE } else { SETTLE }, finding).await.map_err(|_| Refusal::Changing)??;

        let mut passage = Passage::default();
        let is_ours = |key: &HeaderValue| secrets.keys.name_of(key.as_bytes()).is_some();
        if request.headers().get_all("x-api-key").iter().any(is_ours) {
            request.headers_mut().remove("x-api-key");
        }
        request.headers_mut().remove(KEY_HEADER);
        if ![ENVD_PORT, INTERPRETER_PORT].contains(&port) {
            request.headers_mut().remove(ACCESS_TOKEN);
        }
        if port != ENVD_PORT {
            passage.tls = ingress.https_ports.contains(&port);
            passage.loopback = !ingress.hide_loopback;
            passage.headers = aenv_proxy::forwarded(&request, uri, client.address.ip(), client.tls);
            let host = ingress.mask_host.and_then(|mask| masked(&mask, port));
            passage.headers.extend(host.map(|host| (header::HOST, host)));
            passage.tunnels = Some(self.tunnels.clone());
        }
        let mut response = match vm.upstream.carry(port, passage, request).await {
            Ok(response) => response.map(Body::new),
            // Its VM is gone, but a client that heard "not found" would give the sandbox up.
            Err(Refusal::NotFound) if self.engine.state().move_of(id).is_some() => {
                Refusal::NoAnswer.response(Some(target)).map(Body::new)
            }
            Err(refusal) => refusal.response(Some(target)).map(Body::new),
        };
        response.headers_mut().remove(UNSENT_HEADER);
        Ok(response)
    }

    /// `waking` is the client in whose name the sandbox may be resumed.
    async fn vm_of(&self, id: SandboxId, waking: Option<SocketAddr>) -> Result<Arc<Vm>, Refusal> {
        loop {
            match self.engine.until(|state| settled(state, id)).await.ok_or(Refusal::Changing)? {
                Found::Running(vm) => return self.executor.vm(vm).ok_or(Refusal::NotFound),
                Found::Asleep(ttl) => self.waker.wake(id, ttl, waking.ok_or(Refusal::MayNotResume)?).await?,
                Found::Gone => return Err(Refusal::NotFound),
            }
        }
    }
}

pub(super) struct Signers {
    engine: Handle,
    secrets: Arc<Secrets>,
    /// Anyone can send a signature, so the searches for its signer get one core at most.
    searching: Arc<Semaphore>,
}

impl Signers {
    pub(super) fn new(parts: &Parts) -> Self {
        let searching = Arc::new(Semaphore::new(1));
        Self { engine: parts.engine.clone(), secrets: parts.secrets.clone(), searching }
    }

    /// Finds the sandbox whose token made a signature, at three small hashes for each that did not.
    pub(super) async fn find(self: &Arc<Self>, signature: Signature) -> Result<Option<SandboxId>, Refusal> {
        let turn =
            timeout(SEARCH_TURN, self.searching.clone().acquire_owned()).await.map_err(|_| Refusal::Busy)?;
        let this = self.clone();
        let search = move || {
            let _turn = turn;
            let if_secure = |it: &Sandbox| it.spec.secure.then_some(it.id);
            let secure = Vec::from_iter(this.engine.state().sandboxes_by_age(..).rev().filter_map(if_secure));
            secure.into_iter().find(|id| signature.is_from(&this.secrets.access_token(*id)))
        };
        Ok(blocking(search).await)
    }
}

fn rules(state: &State, id: SandboxId) -> Option<Rules> {
    let spec = &state.sandbox(id).filter(|it| it.owner.is_client())?.spec;
    Some(Rules { ingress: spec.ingress.clone(), secure: spec.secure, resumes: spec.auto_resume.is_some() })
}

/// Nothing, until it is known whether the sandbox takes traffic.
fn settled(state: &State, id: SandboxId) -> Option<Found> {
    let Some(sandbox) = state.sandbox(id) else { return Some(Found::Gone) };
    let ttl = sandbox.spec.auto_resume.filter(|_| sandbox.checkpoint.memory.is_some());
    match sandbox.phase {
        _ if sandbox.stays_running() => Some(sandbox.vm.map_or(Found::Gone, Found::Running)),
        Phase::Paused => Some(ttl.map_or(Found::Gone, Found::Asleep)),
        Phase::Pausing { op, .. } if state.move_of(id).is_some_and(|it| it.op == op) => None,
        Phase::Pausing { captured: true, .. } if ttl.is_none() => Some(Found::Gone),
        Phase::Killing { .. } => Some(Found::Gone),
        _ => None,
    }
}

fn is(sent: Option<&HeaderValue>, token: &str) -> bool {
    sent.is_some_and(|sent| sent.as_bytes().ct_eq(token.as_bytes()).into())
}

fn opens_envd(request: &Request<Incoming>, token: &str) -> bool {
    let is_valid = |it: Signature| it.is_from(token) && !it.is_expired(jiff::Timestamp::now().as_second());
    match request.headers().get(ACCESS_TOKEN) {
        None => Signature::of(request).is_some_and(is_valid),
        sent => is(sent, token),
    }
}
