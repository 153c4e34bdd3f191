//! Sending to one node, for as long as that node shows that it is there.

use std::time::Duration;

use aenv_protocol::{
    api::{
        self, Verbatim,
        routes::{Answer, Given, Route},
    },
    cluster::Address,
};
use axum::{body::Body, response::Response};
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::de::DeserializeOwned;

use super::{ApiError, Call, Front, Reply, Result, call::served_by};
use crate::nodes::NodeError;

/// Just longer than a connection may take, since a failure to connect proves that nothing was sent.
const CONNECTING: Duration = Duration::from_millis(3500);

/// A request that its node did not answer.
#[derive(Debug)]
pub(super) struct Unanswered {
    node: String,
    cause: String,
    /// Whether the node cannot have seen it.
    pub(super) is_unsent: bool,
    /// Whether it only reads.
    is_safe: bool,
}

impl From<Unanswered> for ApiError {
    fn from(Unanswered { node, cause, is_unsent, is_safe }: Unanswered) -> Self {
        if is_unsent || is_safe {
            Self::unreachable(format!("node {node} is unreachable: {cause}"))
        } else {
            Self::outcome_unknown(format!(
                "node {node} became unreachable, and may have carried out the request: {cause}"
            ))
        }
    }
}

impl Front {
    /// Returns as soon as the answer's head arrives.
    pub(super) async fn open(
        &self,
        to: &Address,
        request: Request<Body>,
    ) -> Result<http::Response<Incoming>, Unanswered> {
        let is_safe = request.method().is_safe();
        self.watched(to, is_safe, self.nodes.send(&to.url, request)).await
    }

    /// A call whose bodies are streams.
    pub(super) async fn stream(&self, to: &Address, call: &Call, body: Body) -> Result<Response, Unanswered> {
        let mut response = self.open(to, call.request(body)).await?.map(Body::new);
        aenv_proxy::strip_hop_by_hop(response.headers_mut(), false);
        Ok(served_by(&to.node, response))
    }

    pub(super) async fn ask(&self, to: &Address, call: &Call) -> Result<Reply, Unanswered> {
        let request = call.request(call.body.clone().into());
        let whole = async {
            let (mut head, body) = self.nodes.send(&to.url, request).await?.into_parts();
            let broken =
                |error: hyper::Error| NodeError::Broken { url: to.url.clone(), cause: error.to_string() };
            let body = body.collect().await.map_err(broken)?.to_bytes();
            aenv_proxy::strip_hop_by_hop(&mut head.headers, false);
            head.headers.remove(http::header::TRANSFER_ENCODING);
            Ok(Reply { node: to.node.clone(), status: head.status, headers: head.headers, body })
        };
        self.watched(to, call.method.is_safe(), whole).await
    }

    /// The rows of a node's list, from the page that `first` asks for to the last.
    pub(super) async fn pages<T: DeserializeOwned>(
        &self,
        to: &Address,
        first: Option<Call>,
    ) -> Result<Vec<Verbatim<T>>> {
        let (mut next, mut rows) = (first, Vec::new());
        while let Some(call) = next {
            let page = self.ask(to, &call).await?.success()?;
            rows.append(&mut page.parse()?);
            next = call.next_page(&page);
        }
        Ok(rows)
    }

    /// Calls a cluster route that is safe to repeat.
    pub(super) async fn cluster<R: Route<Reply: api::Reply>>(
        &self,
        to: &Address,
        route: R,
        segments: &[&str],
        given: &Given<R>,
    ) -> Result<Answer<R>> {
        let calling = async {
            match self.nodes.call(&to.url, route, segments, given).await {
                Err(NodeError::Refused { status, message, error_code, .. }) => {
                    // A 401 from there is about the cluster's key, and must not blame the client's.
                    let status = if status == 401 { StatusCode::INTERNAL_SERVER_ERROR } else { status };
                    let error = ApiError::new(status, format!("node {}: {message}", to.node));
                    Ok(Err(ApiError { error_code, ..error }))
                }
                other => other.map(Ok),
            }
        };
        self.watched(to, true, calling).await?
    }

    async fn watched<T>(
        &self,
        to: &Address,
        is_safe: bool,
        work: impl Future<Output = Result<T, NodeError>>,
    ) -> Result<T, Unanswered> {
        let failed = |cause, is_unsent| Unanswered { node: to.node.clone(), cause, is_unsent, is_safe };
        let silent = || format!("{} does not answer", to.url);
        if !self.liveness.may_answer(&to.url).await {
            return Err(failed(silent(), true));
        }
        tokio::select! {
            biased;
            done = work => done.map_err(|error| failed(error.to_string(), matches!(error, NodeError::Unsent { .. }))),
            _ = async { tokio::join!(self.liveness.silence(&to.url), tokio::time::sleep(CONNECTING)) } => {
                Err(failed(silent(), false))
            }
        }
    }
}
