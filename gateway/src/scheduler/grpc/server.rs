//! Serving a scheduler to gateways.

use std::{future::pending, time::Duration};

use aenv_protocol::{
    cluster::KEY_HEADER,
    scheduler::{self as pb, scheduler_server::SchedulerServer},
};
use tokio::net::TcpListener;
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};

use super::wire::{read_address, write_address};
use crate::scheduler::{Reservation, Scheduler};
use crate::{ServeError, nodes::ClusterKey};

const PING: Duration = Duration::from_secs(20);

/// Runs until it is dropped.
pub(crate) async fn serve(
    scheduler: Scheduler,
    listener: TcpListener,
    key: ClusterKey,
) -> Result<(), ServeError> {
    let authenticate = move |request: Request<()>| match request.metadata().get(KEY_HEADER) {
        Some(offered) if key.matches(offered.as_bytes()) => Ok(request),
        _ => Err(Status::unauthenticated("the cluster key is missing or wrong")),
    };
    let server = Server::builder()
        .http2_keepalive_interval(Some(PING))
        // A gateway has one connection, and requests that wait for room must not keep out its lookups.
        .max_concurrent_streams(Some(1 << 16))
        .add_service(SchedulerServer::with_interceptor(Service(scheduler), authenticate))
        // With a signal, even one that never comes, dropping this future closes its connections.
        .serve_with_incoming_shutdown(TcpIncoming::from(listener).with_nodelay(Some(true)), pending());
    Ok(server.await?)
}

struct Service(Scheduler);

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl pb::scheduler_server::Scheduler for Service {
    async fn schedule(&self, request: Request<pb::ScheduleRequest>) -> Answer<pb::ScheduleResponse> {
        Ok(Response::new(self.0.schedule(request.into_inner()).await?.into()))
    }

    async fn settle(&self, request: Request<pb::SettleRequest>) -> Answer<pb::SettleResponse> {
        let pb::SettleRequest { reservation, created } = request.into_inner();
        let created = created.into_iter().map(|it| Some((it.sandbox_id, read_address(it.node)?)));
        let (Some(id), Some(created)) = (reservation, created.collect()) else {
            return Err(Status::invalid_argument("the reservation, or a sandbox's node, is missing"));
        };
        self.0.settle(Reservation { id, via: 0 }, created);
        Ok(Response::new(pb::SettleResponse {}))
    }

    async fn lookup_node(&self, request: Request<pb::LookupNodeRequest>) -> Answer<pb::LookupNodeResponse> {
        let pb::LookupNodeRequest { sandbox_id, stale } = request.into_inner();
        let node = write_address(self.0.lookup(&sandbox_id, stale.as_deref()).await?);
        Ok(Response::new(pb::LookupNodeResponse { node }))
    }

    async fn list_nodes(&self, _: Request<pb::ListNodesRequest>) -> Answer<pb::ListNodesResponse> {
        let (nodes, strangers) = self.0.census().await?;
        let nodes = nodes.into_iter().map(Into::into).collect();
        Ok(Response::new(pb::ListNodesResponse { nodes, strangers }))
    }
}
