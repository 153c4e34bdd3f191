//! The front's questions about traffic for which it has no route.
//!
//! | The sandbox | The request |
//! |---|---|
//! | Runs | is carried |
//! | Is asleep | has it woken, and waits |
//! | Is changing state, or waits to be resumed after a restart | waits |
//! | Is paused with its memory, and resumes on traffic | resumes it, unless the front says that it may not |
//! | Is otherwise paused, has ended, or is the node's own | is told that it was not found |

use std::{net::SocketAddr, time::Duration};

use aenv_front::{
    Route,
    link::{QUESTIONS_PATH, Question, Standing},
};
use aenv_proxy::{Refusal, SEARCH_TURN, Signature};
use aenv_statemachine::{HostCommand, Phase, Sandbox, SandboxId, Seconds, State};
use axum::{
    extract::FromRequest,
    response::{IntoResponse, Response},
};
use http::{Request, StatusCode};
use hyper::body::Incoming;
use tokio::{sync::Semaphore, time::timeout};

use super::{wake::Waker, *};

/// How long a request waits for a sandbox that is pausing, or in another operation.
const SETTLE: Duration = Duration::from_secs(30);
/// The same for a sandbox that resumes on traffic, which may have to finish pausing first.
const WAKE: Duration = Duration::from_secs(60);
/// The same for one that is resuming. After a restart it may be the last of thousands.
const RESUME: Duration = Duration::from_secs(900);

pub(super) struct Traffic {
    engine: Handle,
    executor: Arc<Executor>,
    mobility: Arc<Mobility>,
    signers: Arc<Signers>,
    endings: Arc<Endings>,
    waker: Waker,
}

enum Found {
    Running(Route),
    Paused(Seconds),
    Gone,
}

impl Traffic {
    pub(super) fn new(parts: &Parts, signers: Arc<Signers>, endings: Arc<Endings>, waker: Waker) -> Self {
        let (engine, executor, mobility) =
            (parts.engine.clone(), parts.executor.clone(), parts.mobility.clone());
        Self { engine, executor, mobility, signers, endings, waker }
    }

    pub(super) async fn answer(&self, request: Request<Incoming>) -> Response {
        let is_known = request.uri().path() == QUESTIONS_PATH;
        match axum::Json::from_request(request.map(axum::body::Body::new), &())
            .await
            .ok()
            .filter(|_| is_known)
            .map(|it| it.0)
        {
            Some(Question::Standing { sandbox }) => axum::Json(self.standing(sandbox).await).into_response(),
            Some(Question::Route { sandbox, waking, is_hurried }) => {
                axum::Json(self.route(sandbox, waking, is_hurried).await).into_response()
            }
            Some(Question::Ending { sandbox }) => {
                axum::Json(self.endings.public_reason(sandbox).await).into_response()
            }
            Some(Question::Signer { method, target }) => {
                axum::Json(self.signer(&method, target).await).into_response()
            }
            None => StatusCode::BAD_REQUEST.into_response(),
        }
    }

    async fn standing(&self, id: SandboxId) -> Standing {
        self.mobility.await_imminent(id).await;
        let state = self.engine.state();
        let access = state.sandbox(id).filter(|it| it.owner.is_client()).map(|it| self.executor.access(it));
        Standing { access, is_moving: state.move_of(id).is_some() }
    }

    /// `waking` is the client in whose name the sandbox may be resumed.
    async fn route(
        &self,
        id: SandboxId,
        waking: Option<SocketAddr>,
        is_hurried: bool,
    ) -> Result<Route, Refusal> {
        let patience = match self.engine.state().sandbox(id) {
            Some(it) if it.stays_running() && !it.takes_traffic() => {
                self.engine.report(HostCommand::Want { sandbox: id });
                RESUME
            }
            Some(it) if it.until_restart || matches!(it.phase, Phase::Resuming { .. }) => RESUME,
            Some(it) if it.spec.auto_resume.is_some() => WAKE + self.waker.patience,
            _ => SETTLE,
        };
        let finding = async {
            loop {
                match self.engine.until(|state| self.settled(state, id)).await.ok_or(Refusal::Changing)? {
                    Found::Running(route) => {
                        self.executor.await_wake(id).await;
                        return Ok(route);
                    }
                    Found::Paused(ttl) => {
                        self.waker.wake(id, ttl, waking.ok_or(Refusal::MayNotResume)?, is_hurried).await?
                    }
                    Found::Gone => return Err(Refusal::NotFound),
                }
            }
        };
        timeout(patience, finding).await.map_err(|_| Refusal::Changing)?
    }

    /// Nothing, until it is known whether the sandbox takes traffic.
    fn settled(&self, state: &State, id: SandboxId) -> Option<Found> {
        let Some(sandbox) = state.sandbox(id) else { return Some(Found::Gone) };
        let ttl = sandbox.spec.auto_resume.filter(|_| sandbox.checkpoint.memory.is_some());
        match sandbox.phase {
            _ if sandbox.takes_traffic() => {
                Some(self.executor.route(sandbox).map_or(Found::Gone, Found::Running))
            }
            Phase::Paused | Phase::Pausing { .. } if sandbox.until_restart => None,
            Phase::Paused => Some(ttl.map_or(Found::Gone, Found::Paused)),
            Phase::Pausing { op, .. } if state.move_of(id).is_some_and(|it| it.op == op) => None,
            Phase::Pausing { captured: true, .. } if ttl.is_none() => Some(Found::Gone),
            Phase::Killing { .. } => Some(Found::Gone),
            _ => None,
        }
    }

    async fn signer(&self, method: &str, target: String) -> Result<SandboxId, Refusal> {
        self.signers
            .find(signature(method, target).ok_or(Refusal::BadSignature)?)
            .await?
            .ok_or(Refusal::BadSignature)
    }
}

pub(super) fn signature(method: &str, target: String) -> Option<Signature> {
    Signature::of(&Request::builder().method(method).uri(target).body(()).ok()?)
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
