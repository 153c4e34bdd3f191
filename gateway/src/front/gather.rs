//! Asking many nodes at once. One that is dead or cut off is left out, and named in a header.

use std::time::Duration;

use aenv_protocol::{
    api::{Json, MISSING_NODES_HEADER, Verbatim, routes::Search},
    cluster::{Address, Found, Sought},
};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use http::{HeaderValue, StatusCode};
use serde::de::DeserializeOwned;

use super::{
    ApiError, Call, Front, Reply, Result,
    restarts::{Absence, FEED_LAG},
};
use crate::scheduler::NodeView;

/// For a node that gives its status and nothing else. Measuring a repository may take it 20 s.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// The nodes that an answer leaves out: IDs, or the URLs of those that have never answered.
#[derive(Clone, Debug, Default)]
pub(super) struct Missing(pub(super) Vec<String>);

impl Missing {
    pub(super) fn mark(mut self, answer: impl IntoResponse) -> Response {
        let mut response = answer.into_response();
        self.0.sort();
        self.0.dedup();
        if let (false, Ok(names)) = (self.0.is_empty(), HeaderValue::from_str(&self.0.join(","))) {
            response.headers_mut().insert(MISSING_NODES_HEADER, names);
        }
        response
    }

    pub(super) fn json(self, answer: impl serde::Serialize) -> Response {
        self.mark(Json::<_>(answer))
    }

    /// Fails if `what` was found nowhere, and could be on one of these.
    pub(super) fn rule_out(&self, what: &str) -> Result<()> {
        let Some(node) = self.0.first() else { return Ok(()) };
        Err(ApiError::unreachable(format!("node {node} is unreachable, and may have {what}")))
    }
}

pub(super) struct Gathered<T> {
    pub(super) answers: Vec<(Address, T)>,
    pub(super) missing: Missing,
}

impl<T> Gathered<T> {
    /// A node without an answer joins those that are `missing`.
    fn of(outcomes: impl Iterator<Item = (Address, Option<T>)>, mut missing: Missing) -> Self {
        let mut answers = Vec::new();
        for (node, outcome) in outcomes {
            match outcome {
                Some(answer) => answers.push((node, answer)),
                None => missing.0.push(node.node),
            }
        }
        Self { answers, missing }
    }
}

impl Gathered<Reply> {
    /// Without any, it fails as a node did, or else with `none`. A request that one node refuses is refused.
    pub(super) fn successes(self, none: impl FnOnce(&Missing) -> ApiError) -> Result<Successes> {
        let (mut replies, mut missing, mut failure) = (Vec::new(), self.missing, None);
        for (_, reply) in self.answers {
            match reply.status {
                status if status.is_success() => replies.push(reply),
                StatusCode::NOT_FOUND => {}
                status if status.is_client_error() && status != StatusCode::UNAUTHORIZED => {
                    return Err(reply.error());
                }
                _ => {
                    failure = Some(reply.error());
                    missing.0.push(reply.node);
                }
            }
        }
        if replies.is_empty() {
            return Err(failure.unwrap_or_else(|| none(&missing)));
        }
        Ok(Successes { replies, missing })
    }
}

/// The parts of one answer. There is at least one.
pub(super) struct Successes {
    pub(super) replies: Vec<Reply>,
    pub(super) missing: Missing,
}

impl Successes {
    /// A value for each reply. One that cannot be read is dropped and its node is missing, unless none can.
    pub(super) fn parse<T: DeserializeOwned>(&mut self) -> Result<Vec<T>> {
        let (mut values, mut failure) = (Vec::new(), None);
        self.replies.retain(|reply| {
            let read = reply.parse().map(|value| values.push(value)).map_err(|error| {
                self.missing.0.push(reply.node.clone());
                failure = Some(error);
            });
            read.is_ok()
        });
        failure.filter(|_| values.is_empty()).map_or(Ok(values), Err)
    }

    /// The rows of all these lists.
    pub(super) fn rows<T: DeserializeOwned>(&mut self) -> Result<Vec<Verbatim<T>>> {
        Ok(self.parse::<Vec<_>>()?.into_iter().flatten().collect())
    }
}

pub(super) fn no_node() -> ApiError {
    ApiError::unreachable("no node can be reached")
}

impl Front {
    /// The known nodes, and those that are listed and have never answered.
    pub(super) async fn fleet(&self) -> Result<(Vec<NodeView>, Missing)> {
        let (nodes, unheard) = self.scheduler.census().await?;
        Ok((nodes, Missing(unheard)))
    }

    pub(super) async fn node(&self, id: &str) -> Result<NodeView> {
        let found = self.scheduler.nodes().await?.into_iter().find(|it| it.address.node == id);
        found.ok_or_else(|| ApiError::not_found(format!("node {id} was not found")))
    }

    /// What to avoid, for work that only these nodes can do.
    pub(super) async fn all_but(&self, wanted: &[String]) -> Result<Vec<String>> {
        let ids = self.scheduler.nodes().await?.into_iter().map(|it| it.address.node);
        Ok(ids.filter(|id| !wanted.contains(id)).collect())
    }

    /// A lapsed lease says little, as when etcd is away, so a node that counts as dead is tried too.
    pub(super) async fn attempt<T>(
        &self,
        node: &NodeView,
        work: impl Future<Output = Option<T>>,
    ) -> Option<T> {
        if !node.alive && !self.liveness.may_have_revived(&node.address.url).await {
            return None;
        }
        let mut work = std::pin::pin!(work);
        loop {
            match tokio::time::timeout(LONGEST_WAIT, &mut work).await {
                Ok(answer) => return answer,
                // A list without its sandboxes would look whole to the SDKs.
                Err(_) if self.absence(&node.address).await == Absence::Restarting => {}
                Err(_) => return tokio::time::timeout(FEED_LAG, work).await.ok()?,
            }
        }
    }

    pub(super) async fn gather<T, Work: Future<Output = Option<T>>>(
        &self,
        work: impl Fn(Address) -> Work,
    ) -> Result<Gathered<T>> {
        let (nodes, missing) = self.fleet().await?;
        let attempts: Vec<_> =
            nodes.iter().map(|node| self.attempt(node, work(node.address.clone()))).collect();
        let answers = join_all(attempts).await;
        Ok(Gathered::of(nodes.into_iter().map(|it| it.address).zip(answers), missing))
    }

    pub(super) async fn ask_all(&self, call: &Call) -> Result<Gathered<Reply>> {
        self.gather(|to| async move { self.ask(&to, call).await.ok() }).await
    }

    /// The successes of all nodes, of which at least one must answer.
    pub(super) async fn collect(&self, call: &Call) -> Result<Successes> {
        self.ask_all(call).await?.successes(|_| no_node())
    }

    pub(super) async fn ask_these(
        &self,
        nodes: Vec<Address>,
        missing: Missing,
        call: &Call,
    ) -> Gathered<Reply> {
        let asking: Vec<_> = nodes.iter().map(|to| self.ask(to, call)).collect();
        let replies = join_all(asking).await.into_iter().map(Result::ok);
        Gathered::of(nodes.into_iter().zip(replies), missing)
    }

    /// Every node, in the order in which to try them for what any can do.
    pub(super) async fn any_order(&self) -> Result<Vec<Address>> {
        let mut nodes = self.scheduler.nodes().await?;
        fastrand::shuffle(&mut nodes);
        nodes.sort_by_key(|it| (!it.alive, !it.status.ready, it.status.draining));
        Ok(nodes.into_iter().map(|it| it.address).collect())
    }

    pub(super) async fn ask_any(&self, call: &Call) -> Result<Reply> {
        for to in self.any_order().await? {
            match self.ask(&to, call).await {
                Err(failure) if failure.is_unsent || call.method.is_safe() => {}
                answer => return Ok(answer?),
            }
        }
        Err(no_node())
    }

    pub(super) async fn search_on(&self, node: &Address, sought: &Sought) -> Result<Option<Found>> {
        self.cluster(node, Search, &[], sought).await
    }

    /// The nodes that have it.
    pub(super) async fn search(&self, sought: &Sought) -> Result<Gathered<Found>> {
        let Gathered { answers, missing } =
            self.gather(|to| async move { self.search_on(&to, sought).await.ok() }).await?;
        let answers = answers.into_iter().filter_map(|(node, found)| Some((node, found?))).collect();
        Ok(Gathered { answers, missing })
    }

    /// The first node to say that it has it. Fails if only one that cannot be asked could have `what`.
    pub(super) async fn find(&self, sought: &Sought, what: &str) -> Result<Option<(Address, Found)>> {
        let (nodes, mut missing) = self.fleet().await?;
        let mut searches = FuturesUnordered::new();
        for node in &nodes {
            let search = async { self.search_on(&node.address, sought).await.ok() };
            searches.push(async move { (&node.address, self.attempt(node, search).await) });
        }
        while let Some((node, answer)) = searches.next().await {
            match answer {
                Some(Some(found)) => return Ok(Some((node.clone(), found))),
                Some(None) => {}
                None => missing.0.push(node.node.clone()),
            }
        }
        missing.rule_out(what).map(|()| None)
    }
}
