//! Requests for a guest: who may send them, finding its VM, and keeping the platform's credentials from it.
//!
//! A sandbox that runs has a route. The node is asked about any other.

use std::sync::Arc;

use aenv_keys::Keyring;
use aenv_protocol::{
    agent::{CONTROL_PORT, ENVD_PORT},
    cluster::{KEY_HEADER, NO_WAIT_HEADER, UNSENT_HEADER},
};
use aenv_proxy::{
    EXPLANATION, Passage, Preflight, Refusal, SEARCH_TURN, Signature, TRAFFIC_TOKEN, Target, Upstream, masked,
};
use aenv_statemachine::SandboxId;
use axum::body::Body;
use http::{HeaderValue, Request, Response, Uri, header};
use hyper::body::Incoming;
use subtle::ConstantTimeEq;
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};
use tokio_util::task::TaskTracker;

use crate::{
    Access, Dir, Route,
    clients::Client,
    guests::Guests,
    link::{Question, Standing},
    node::Node,
};

/// The code interpreter needs the access token, to ask the agent for the sandbox's variables.
const INTERPRETER_PORT: u16 = 49999;
const ACCESS_TOKEN: &str = "x-access-token";
/// What E2B's envd serves to its orchestrator alone. Our agent has such routes on another port.
const PRIVATE_ROUTES: [&str; 6] = ["/init", "/freeze", "/unfreeze", "/collapse", "/fsfreeze", "/fsthaw"];

pub(crate) struct Traffic {
    dir: Dir,
    node: Arc<Node>,
    guests: Guests,
    keys: Keyring,
    tunnels: TaskTracker,
    /// Anyone can send a signature, so the searches for its signer get one core at most.
    searching: Arc<Semaphore>,
}

impl Traffic {
    pub(crate) fn new(dir: Dir, node: Arc<Node>, keys: Keyring, tunnels: TaskTracker) -> Self {
        Self { dir, node, guests: Guests::default(), keys, tunnels, searching: Arc::new(Semaphore::new(1)) }
    }

    /// `uri` is the request's as the client sent it.
    pub(crate) async fn answer(
        &self,
        route: aenv_proxy::Route,
        request: Request<Incoming>,
        uri: &Uri,
        client: Client,
    ) -> Response<Body> {
        let target = match route {
            aenv_proxy::Route::Sandbox(target) => target,
            aenv_proxy::Route::Preflight(preflight) => return preflight.response().map(Body::new),
            aenv_proxy::Route::Signed(signature) => {
                let (method, target) = (request.method().to_string(), request.uri().to_string());
                match Box::pin(self.signer(*signature, Question::Signer { method, target })).await {
                    Ok(sandbox) => Target { sandbox, port: ENVD_PORT },
                    Err(refusal) => return refusal.response(None).map(Body::new),
                }
            }
        };
        let preflight = Preflight::of(&request);
        match (self.forward(&target, request, uri, client).await, preflight) {
            (Ok(response), _) => response,
            // The request that follows may have the token, or else deserves to read its refusal.
            (Err(Refusal::BadTrafficToken | Refusal::MayNotResume | Refusal::NotFound), Some(preflight)) => {
                preflight.response().map(Body::new)
            }
            (Err(refusal), _) => {
                let mut response = Box::pin(self.refuse(refusal, &target)).await;
                response.headers_mut().insert(UNSENT_HEADER, HeaderValue::from_static("1"));
                response
            }
        }
    }

    /// The node has every sandbox in memory, so it is quicker while it runs.
    async fn signer(&self, signature: Signature, question: Question) -> Result<String, Refusal> {
        if !self.node.away_for().is_zero() {
            let turn = timeout(SEARCH_TURN, self.searching.clone().acquire_owned())
                .await
                .map_err(|_| Refusal::Busy)?;
            let dir = self.dir.clone();
            let search = move || {
                let (_turn, token) = (turn, |id| dir.route(id)?.access.access_token);
                dir.published().ok()?.find(|id| token(*id).is_some_and(|it| signature.is_from(&it)))
            };
            if let Ok(Some(signer)) = spawn_blocking(search).await {
                return Ok(signer.to_string());
            }
        }
        self.node.ask(question).await?
    }

    /// Fails only if no guest has seen the request.
    async fn forward(
        &self,
        target: &Target,
        mut request: Request<Incoming>,
        uri: &Uri,
        client: Client,
    ) -> Result<Response<Body>, Refusal> {
        let port = target.port;
        match port {
            CONTROL_PORT => return Err(Refusal::PrivatePort),
            ENVD_PORT if PRIVATE_ROUTES.contains(&request.uri().path()) => return Err(Refusal::PrivateRoute),
            _ => {}
        }
        let id: SandboxId = target.sandbox.parse().map_err(|_| Refusal::NotFound)?;
        let (access, upstream) = match self.dir.route(id).and_then(|route| self.open(route).ok()) {
            Some((access, upstream)) => (access, Some(upstream)),
            None => (Box::pin(self.standing(id)).await?.access.ok_or(Refusal::NotFound)?, None),
        };
        let is_wrong = |token: &String| !is(request.headers().get(TRAFFIC_TOKEN), token);
        if port != ENVD_PORT && access.traffic_token.as_ref().is_some_and(is_wrong) {
            return Err(Refusal::BadTrafficToken);
        }
        let is_hurried = request.headers_mut().remove(NO_WAIT_HEADER).is_some();
        let upstream = match upstream {
            Some(upstream) => upstream,
            None => {
                let is_let_in = port != ENVD_PORT
                    || access.access_token.as_ref().is_none_or(|it| opens_envd(&request, it));
                let waking = (access.resumes && is_let_in).then_some(client.address);
                let asking =
                    self.node.ask::<Result<_, _>>(Question::Route { sandbox: id, waking, is_hurried });
                Box::pin(asking).await?.and_then(|route| self.open(route))?.1
            }
        };

        let mut passage = Passage::default();
        let is_ours = |key: &HeaderValue| self.keys.name_of(key.as_bytes()).is_some();
        if request.headers().get_all("x-api-key").iter().any(is_ours) {
            request.headers_mut().remove("x-api-key");
        }
        request.headers_mut().remove(KEY_HEADER);
        if ![ENVD_PORT, INTERPRETER_PORT].contains(&port) {
            request.headers_mut().remove(ACCESS_TOKEN);
        }
        if port != ENVD_PORT {
            passage.tls = access.https_ports.contains(&port);
            passage.loopback = !access.hide_loopback;
            passage.headers = aenv_proxy::forwarded(&request, uri, client.address.ip(), client.tls);
            let host = access.mask_host.and_then(|mask| masked(&mask, port));
            passage.headers.extend(host.map(|host| (header::HOST, host)));
            passage.tunnels = Some(self.tunnels.clone());
        }
        let mut response = match upstream.carry(port, passage, request).await {
            Ok(response) => response.map(Body::new),
            // Its VM is gone, but a client that heard "not found" would give the sandbox up.
            Err(Refusal::NotFound) if Box::pin(self.standing(id)).await.is_ok_and(|it| it.is_moving) => {
                Refusal::NoAnswer.response(Some(target)).map(Body::new)
            }
            Err(refusal) => Box::pin(self.refuse(refusal, target)).await,
        };
        response.headers_mut().remove(UNSENT_HEADER);
        Ok(response)
    }

    async fn refuse(&self, refusal: Refusal, target: &Target) -> Response<Body> {
        let response = match (refusal, target.sandbox.parse()) {
            (Refusal::NotFound, Ok(sandbox)) => {
                let ending = timeout(EXPLANATION, self.node.ask(Question::Ending { sandbox })).await;
                Refusal::not_found(target, ending.ok().and_then(Result::ok).flatten())
            }
            _ => refusal.response(Some(target)),
        };
        response.map(Body::new)
    }

    fn open(&self, Route { process, access }: Route) -> Result<(Access, Arc<Upstream>), Refusal> {
        let upstream = self.guests.upstream(&self.dir, process).map_err(|_| Refusal::Unavailable)?;
        Ok((access, upstream.ok_or(Refusal::NotFound)?))
    }

    async fn standing(&self, sandbox: SandboxId) -> Result<Standing, Refusal> {
        self.node.ask(Question::Standing { sandbox }).await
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
