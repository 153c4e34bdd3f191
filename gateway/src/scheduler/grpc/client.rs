//! A gateway's way to its schedulers.
//!
//! Each scheduler keeps its own reservations, so every gateway uses the first in its list that
//! answers, and the others stand by.

use std::{sync::Arc, time::Duration};

use aenv_protocol::{
    cluster::{Address, KEY_HEADER},
    scheduler::{self as pb, scheduler_client::SchedulerClient},
};
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{
    Request, Response, Status,
    metadata::{Ascii, MetadataValue},
    transport::{Channel, Endpoint},
};

use super::{cache::Cache, wire};
use crate::{
    ServeError,
    nodes::{ClusterKey, origin},
    scheduler::{NodeView, Placement, Reservation, Result, SchedulerError, Want, fleet::SandboxKey},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A scheduler may rightly take long to answer, so pings tell that it has gone.
const PING: Duration = Duration::from_secs(2);
/// Longer than all of a scheduler's waits together.
const DEADLINE: Duration = Duration::from_secs(40);
/// How long one that has failed goes to the end of the list.
const DISGRACE: Duration = Duration::from_secs(10);
const CACHED: usize = 1 << 18;

type Client = SchedulerClient<Channel>;

struct Link {
    url: String,
    client: Client,
    failed: Mutex<Option<Instant>>,
}

impl Link {
    fn new(url: &str) -> Result<Self, ServeError> {
        let uri = origin(url).filter(|uri| uri.scheme_str() == Some("http"));
        let uri = uri.ok_or_else(|| ServeError::SchedulerUrl(url.into()))?;
        let channel = Endpoint::from(uri)
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(DEADLINE)
            .http2_keep_alive_interval(PING)
            .keep_alive_timeout(PING)
            .keep_alive_while_idle(true)
            .connect_lazy();
        Ok(Self { url: url.into(), client: Client::new(channel), failed: Mutex::default() })
    }

    fn has_just_failed(&self) -> bool {
        self.failed.lock().is_some_and(|at| at.elapsed() < DISGRACE)
    }
}

pub(crate) struct Remote {
    links: Vec<Link>,
    key: MetadataValue<Ascii>,
    cache: Mutex<Cache>,
}

impl Remote {
    pub(crate) fn new(urls: &[String], key: &ClusterKey) -> Result<Self, ServeError> {
        let links = urls.iter().map(|url| Link::new(url)).collect::<Result<_, _>>()?;
        let mut key = MetadataValue::try_from(key.header().as_bytes()).expect("the key is URL-safe");
        key.set_sensitive(true);
        Ok(Self { links, key, cache: Mutex::new(Cache::new(CACHED)) })
    }

    pub(crate) async fn schedule(&self, want: Want) -> Result<Placement> {
        let call = |mut client: Client, request| async move { client.schedule(request).await };
        let (via, answer) = self.call(want, call).await?;
        wire::read_placement(answer, via).ok_or_else(incomplete)
    }

    /// Does not wait for the scheduler: the client has its answer, and a lost reservation lapses.
    pub(crate) fn settle(&self, reservation: Reservation, created: Vec<(String, Address)>) {
        let mut cache = self.cache.lock();
        created.iter().for_each(|(id, address)| cache.put(SandboxKey::of(id), address.clone()));
        drop(cache);
        let Some(link) = self.links.get(reservation.via) else { return };
        let mut client = link.client.clone();
        let binding = |(sandbox_id, to)| pb::Binding { sandbox_id, node: wire::write_address(to) };
        let created = created.into_iter().map(binding).collect();
        let request = self.request(pb::SettleRequest { reservation: Some(reservation.id), created });
        tokio::spawn(async move {
            if let Err(status) = client.settle(request).await {
                tracing::debug!("cannot settle a reservation: {}", status.message());
            }
        });
    }

    pub(crate) async fn lookup(self: &Arc<Self>, sandbox: &str, stale: Option<&str>) -> Result<Address> {
        let cached = self.cache.lock().get(SandboxKey::of(sandbox));
        let Some((address, is_due)) = cached.filter(|(address, _)| stale != Some(&address.node)) else {
            return self.fetch(sandbox, stale).await;
        };
        if is_due {
            let (remote, sandbox) = (self.clone(), sandbox.to_owned());
            tokio::spawn(async move { remote.fetch(&sandbox, None).await });
        }
        Ok(address)
    }

    /// Asks a scheduler, whatever the cache holds.
    pub(crate) async fn fetch(&self, sandbox: &str, stale: Option<&str>) -> Result<Address> {
        let question = pb::LookupNodeRequest { sandbox_id: sandbox.into(), stale: stale.map(String::from) };
        let call = |mut client: Client, request| async move { client.lookup_node(request).await };
        let answer = self.call(question, call).await;
        let outcome = answer.and_then(|(_, answer)| wire::read_address(answer.node).ok_or_else(incomplete));
        match &outcome {
            Ok(address) => self.cache.lock().put(SandboxKey::of(sandbox), address.clone()),
            Err(SchedulerError::NotFound) => self.cache.lock().remove(SandboxKey::of(sandbox)),
            Err(_) => {}
        }
        outcome
    }

    pub(crate) async fn census(&self) -> Result<(Vec<NodeView>, Vec<String>)> {
        let call = |mut client: Client, request| async move { client.list_nodes(request).await };
        let (_, answer) = self.call(pb::ListNodesRequest {}, call).await?;
        let nodes = answer.nodes.into_iter().map(wire::read_node).collect::<Option<_>>();
        Ok((nodes.ok_or_else(incomplete)?, answer.strangers))
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert(KEY_HEADER, self.key.clone());
        request
    }

    /// Tries each scheduler until one answers, and says which did.
    async fn call<Q: Clone, A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        question: Q,
        call: impl Fn(Client, Request<Q>) -> F,
    ) -> Result<(usize, A)> {
        let mut order: Vec<_> = self.links.iter().enumerate().collect();
        order.sort_by_cached_key(|(_, link)| link.has_just_failed());
        let mut problems = Vec::new();
        for (via, link) in order {
            let status = match call(link.client.clone(), self.request(question.clone())).await {
                Ok(answer) => return Ok((via, answer.into_inner())),
                Err(status) => status,
            };
            let problem = match wire::read_refusal(&status) {
                Some(SchedulerError::Unavailable(why)) => why,
                Some(refusal) => return Err(refusal),
                None => {
                    if !link.has_just_failed() {
                        tracing::warn!("cannot use the scheduler at {}: {}", link.url, status.message());
                    }
                    *link.failed.lock() = Some(Instant::now());
                    status.message().into()
                }
            };
            problems.push(format!("{}: {problem}", link.url));
        }
        Err(SchedulerError::Unavailable(problems.join("; ")))
    }
}

fn incomplete() -> SchedulerError {
    SchedulerError::Unavailable("its answer is incomplete".into())
}
