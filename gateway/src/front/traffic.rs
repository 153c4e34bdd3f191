//! Requests for a guest. They go to its node as they came, and the node checks their tokens.

use aenv_protocol::cluster::{KEY_HEADER, Sought, UNSENT_HEADER};
use aenv_proxy::{EXPLANATION, Preflight, Refusal, Replay, Route, SEARCH_TURN, Target, strip_hop_by_hop};
use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, Request, StatusCode, Version, header, request::Parts};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;

use super::{ApiError, Front, Result, owner::sandbox_id};

impl Front {
    /// `request` has its path as the client sent it.
    pub(super) async fn carry(&self, route: Route, mut request: Request<Incoming>) -> Response {
        let target = match route {
            Route::Sandbox(target) => target,
            Route::Preflight(preflight) => return preflight.response().map(Body::new),
            Route::Signed(_) => match Box::pin(self.signer(&request)).await {
                Ok(target) => target,
                Err(refusal) => return refusal,
            },
        };
        let preflight = Preflight::of(&request);
        let upgrade =
            request.headers().contains_key(header::UPGRADE).then(|| hyper::upgrade::on(&mut request));
        let (mut head, body) = request.into_parts();
        address(&mut head, &target, upgrade.is_some());
        let (mut wait, body) =
            (self.wait_for_room(&self.waiting.places_for_traffic, &mut head.headers), Replay::new(body));
        let delivered = loop {
            match self.deliver(&target.sandbox, &head, &body).await {
                Err(error)
                    if error.is_no_room() && body.start().is_some() && Box::pin(wait.goes_on()).await => {}
                delivered => break delivered,
            }
        };
        match (delivered, preflight) {
            (Ok(response), _) => self.relay(response, upgrade),
            // The request that follows deserves to read its refusal.
            (Err(_), Some(preflight)) => preflight.response().map(Body::new),
            (Err(error), _) if error.code == StatusCode::NOT_FOUND => {
                Refusal::not_found(&target, Box::pin(self.ending(&target.sandbox)).await).map(Body::new)
            }
            (Err(error), _) => for_any_origin(error),
        }
    }

    /// The rare steps are boxed, so that the usual request's future stays small.
    async fn deliver(
        &self,
        id: &str,
        head: &Parts,
        body: &Replay<Incoming>,
    ) -> Result<http::Response<Incoming>> {
        let id = sandbox_id(id)?;
        let mut tracker = self.find_owner(&id).await?;
        loop {
            let body = body.start().ok_or_else(|| {
                ApiError::unavailable(format!("sandbox {id} has just moved: send the request again"))
            })?;
            let response =
                match self.open(&tracker.at, Request::from_parts(head.clone(), Body::new(body))).await {
                    Ok(response) => response,
                    Err(failure) => {
                        Box::pin(tracker.recover(failure)).await?;
                        continue;
                    }
                };
            // Without this header the answer may be a guest's, or the guest may have acted.
            match response.headers().contains_key(UNSENT_HEADER).then(|| response.status()) {
                Some(StatusCode::BAD_GATEWAY) if Box::pin(tracker.follow()).await? => {}
                // Only a refusal for lack of room has this header.
                Some(_) if response.headers().contains_key(header::RETRY_AFTER) => {
                    Box::pin(tracker.make_room()).await?
                }
                refused => {
                    tracker.settle(refused.is_none());
                    return Ok(response);
                }
            }
        }
    }

    /// Why a sandbox has ended, which only its last node knows.
    async fn ending(&self, id: &str) -> Option<String> {
        let sought = Sought::Ending { id: sandbox_id(id).ok()? };
        let search = async {
            let _turn = self.explaining.acquire().await;
            Some(self.find(&sought, "").await.ok()??.1.name)
        };
        tokio::time::timeout(EXPLANATION, search).await.ok()?
    }

    fn relay(&self, mut response: http::Response<Incoming>, upgrade: Option<OnUpgrade>) -> Response {
        let upgrade = upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        strip_hop_by_hop(response.headers_mut(), upgrade.is_some());
        response.headers_mut().remove(UNSENT_HEADER);
        if let Some(client) = upgrade {
            self.tasks.spawn(tunnel(client, hyper::upgrade::on(&mut response)));
        }
        response.map(Body::new)
    }

    /// Only nodes can make tokens, so each is asked whether one of its sandboxes signed the URL.
    async fn signer(&self, request: &Request<Incoming>) -> Result<Target, Response> {
        let target = request.uri().path_and_query().map_or("", |it| it.as_str());
        let target = target.strip_prefix("/proxy").unwrap_or(target).into();
        let sought = Sought::Signer { method: request.method().to_string(), target };
        let turn = tokio::time::timeout(SEARCH_TURN, self.searching.acquire()).await;
        let _turn = turn.map_err(|_| refuse(Refusal::Busy, None))?;
        match self.find(&sought, "the sandbox that signed this URL").await.map_err(for_any_origin)? {
            Some((_, found)) => Ok(Target { sandbox: found.name, port: aenv_protocol::agent::ENVD_PORT }),
            None => Err(refuse(Refusal::BadSignature, None)),
        }
    }
}

/// Names the target in headers too, so that the node finds it whatever its own domains are.
fn address(head: &mut Parts, target: &Target, upgrading: bool) {
    head.extensions.clear();
    head.version = Version::HTTP_11;
    strip_hop_by_hop(&mut head.headers, upgrading);
    head.headers.remove(KEY_HEADER);
    if let Ok(sandbox) = HeaderValue::from_str(&target.sandbox) {
        head.headers.insert("e2b-sandbox-id", sandbox);
    }
    head.headers.insert("e2b-sandbox-port", target.port.into());
}

pub(super) fn refuse(refusal: Refusal, target: Option<&Target>) -> Response {
    refusal.response(target).map(Body::new)
}

fn for_any_origin(error: ApiError) -> Response {
    ([(header::ACCESS_CONTROL_ALLOW_ORIGIN, "*")], error).into_response()
}

async fn tunnel(client: OnUpgrade, node: OnUpgrade) {
    let Ok((client, node)) = tokio::try_join!(client, node) else { return };
    // Either side's error closes both, which is all that the other side can be told.
    let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(node)).await;
}
