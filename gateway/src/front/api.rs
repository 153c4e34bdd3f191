//! The API: the key, the route, and then where the route goes.

use std::sync::Arc;

use aenv_protocol::api::{
    ApiError, Empty, ForkResult, ImageName, Json, NewTags, OldTags, Result, Sandbox, Verbatim,
    openapi::{self, Limits},
    routes::{Access, GetDocument, GetStatus, Operation},
    server,
};
use axum::{
    Router,
    body::Body,
    extract::{FromRequestParts, RawPathParams, Request, State},
    middleware::{from_fn, map_request_with_state},
    response::{IntoResponse, Response},
    routing::on,
};
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};

use super::{Call, Front, Reply, owner::sandbox_id};

pub(super) fn router(front: Arc<Front>) -> Router {
    let handler = |operation: Operation| {
        let handle = move |State(front): State<Arc<Front>>, request| front.handle(operation, request).boxed();
        (operation.row().access != Access::Cluster).then(|| on(server::method(operation), handle))
    };
    let check = async |State(front): State<Arc<Front>>, request: Request| {
        server::authenticate(request.headers(), |key| front.keys.name_of(key)).map(|_| request)
    };
    let router = server::routes(handler).fold(Router::new(), |all, (path, access, route)| match access {
        Access::Anybody => all.route(path, route),
        _ => all.route(path, route.layer(map_request_with_state(front.clone(), check))),
    });
    server::with_fallbacks(router.route_layer(from_fn(aenv_telemetry::time_request))).with_state(front)
}

impl Front {
    async fn handle(self: Arc<Self>, operation: Operation, request: Request) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        let segments = RawPathParams::from_request_parts(&mut head, &()).await.map_err(ApiError::invalid)?;
        let mut segments = segments.iter().map(|(_, text)| text.to_owned());
        let (first, second) = (segments.next().unwrap_or_default(), segments.next().unwrap_or_default());
        let (call, body) = match operation {
            Operation::UploadFiles | Operation::Import => (Call::head(head), body),
            _ => (Call::head(head).with_body(body).await?, Body::empty()),
        };
        // A client that hangs up drops this, and with it the request to a node, whose front does the same.
        let front = self.clone();
        let routing = Box::pin(async move {
            use Operation::*;
            let route = |call, body| front.clone().route_explained(operation, [&first, &second], call, body);
            match operation {
                CreateV1 | Create | CreateCold | ConnectV1 | Connect | Resume | Fork | ForkAny => {
                    front.start_patiently(call, |call| route(call, Body::empty())).await
                }
                _ => route(call, body).await,
            }
        });
        // A kill that was dropped would leave a sandbox that nobody wants.
        if operation == Operation::Kill { self.see_through(routing).await } else { routing.await }
    }

    /// Does `work` to its end, even if the client hangs up.
    pub(super) async fn see_through<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.tasks.spawn(work).await.map_err(ApiError::internal)?
    }

    /// The gateway's own 404 for a sandbox gives way to one that names the reason.
    async fn route_explained(
        self: Arc<Self>,
        operation: Operation,
        segments: [&str; 2],
        call: Call,
        body: Body,
    ) -> Result<Response> {
        use Operation::*;
        // The SDKs read no message from a kill, and the routes of history have asked every node already.
        let asks_why = operation.row().path.contains("{sandboxID}")
            && !matches!(operation, Kill | ListEvents | ReadLogs | SearchLogs | ListSamples);
        let (asked, answer) =
            (asks_why.then(|| call.clone()), self.clone().route(operation, segments, call, body));
        match (answer.await, asked) {
            (Err(error), Some(call)) if error.code == 404 => {
                Err(self.explain_absence(&sandbox_id(segments[0])?, &call).await.unwrap_or(error))
            }
            (answer, _) => answer,
        }
    }

    /// `first` and `second` are the variable segments of the path.
    async fn route(
        self: Arc<Self>,
        operation: Operation,
        [first, second]: [&str; 2],
        call: Call,
        body: Body,
    ) -> Result<Response> {
        use Operation::*;
        let id = || sandbox_id(first);
        match operation {
            Kill | Pause | SetTimeout | KeepAlive | SetRetention | SetEgress | RewindSandbox => {
                Ok(self.find_owner(&id()?).await?.ask(&call).await?.into())
            }
            TakeSnapshot => Ok(self.take_snapshot(&id()?, &call).await?.into()),
            CreateV1 | Create => self.with_domain(&call, self.create(&call).await?),
            CreateCold => self.with_domain(&call, self.create_cold(&call).await?),
            GetSandbox => self.with_domain(&call, self.find_owner(&id()?).await?.ask(&call).await?),
            ConnectV1 | Connect | Resume => self.with_domain(&call, self.resume(&id()?, &call).await?),
            Fork | ForkAny => self.with_domains(&call, self.fork(&id()?, &call, operation == ForkAny).await?),
            ListRunning | ListSandboxes => self.list_sandboxes(&call, operation == ListSandboxes).await,
            ListEvents => self.list_events(&id()?, &call).await,
            ReadLogs => self.read_logs(&id()?, &call).await,
            SearchLogs => self.search_logs(&id()?, &call).await,
            ListSamples => self.list_samples(&id()?, &call).await,
            GetSamples => self.latest_samples(&call).await,
            FollowEvents => self.events(call).await,
            ListSnapshots => self.list_snapshots(call).await,
            ListTemplatesV1 | ListTemplates => self.list_templates(call).await,
            ListBuilds => self.list_builds(first, call).await,
            GetTemplateV1 | GetTemplate => self.template(first, &call).await,
            FindTemplate => self.alias(first, &call).await,
            GetSnapshot | Push => self.ask_holder(first, &call).await,
            UpdateTemplateV1 | UpdateTemplate | DeleteTemplate => self.tell_holders(first, &call).await,
            ListTags => self.list_tags(first, &call).await,
            AssignTags => self.ask_holder(&call.peek::<NewTags>().target, &call).await,
            RemoveTags => self.tell_holders(&call.peek::<OldTags>().name, &call).await,
            RequestBuild => Ok(self.request_build(&call).await?.into()),
            RunBuild | GetBuild => self.ask_builder(first, second, &call).await,
            GetUploadLink => self.upload_link(first, &call).await,
            UploadFiles => self.upload(call, body).await,
            EmptyBuildCache => Ok(self.collect(&call).await?.missing.mark(Empty::<204>)),
            Pull => {
                let subject = format!("{:?}", call.peek::<ImageName>().image);
                self.fetch_image(&subject, &call, call.body.clone().into()).await
            }
            // All to one node, since a cold start may need several.
            Import => self.fetch_image("imports", &call, body).await,
            GetDiskUse => self.disk_use(&call).await,
            ListNodes => self.list_nodes(&call).await,
            GetNode => Ok(self.ask(&self.node(first).await?.address, &call).await?.into()),
            Health => Ok(self.health().await.into_response()),
            Scrape => Ok(aenv_telemetry::scrape()),
            GetDocument => self.document(&call).await,
            MoveSandbox => Ok(self.move_sandbox(&id()?, &call).await.into_response()),
            ListFleet => self.fleet_view(&call).await,
            Drain => Ok(self.drain(first, &call).await.into_response()),
            Undrain => self.set_draining(first, &call, false).await.map(|_| Empty::<204>.into_response()),
            GetStatus | FollowFeed | Locate | ClaimKey | SetDraining | Search | GetPeers | SetPeers
            | HandOver | SpreadFork => {
                Err(ApiError::internal("a gateway does not serve the cluster's routes"))
            }
        }
    }

    /// Clients reach sandboxes under the gateway's domain, if it has one. Otherwise the node's answer stands,
    /// which has its own, or follows from the host that the client asked the gateway for.
    fn domain(&self, call: &Call) -> Option<&str> {
        self.domains.listed(server::own_host(&call.headers).as_ref())
    }

    fn with_domain(&self, call: &Call, reply: Reply) -> Result<Response> {
        let Some(domain) = self.domain(call) else { return Ok(reply.into()) };
        reply.edit(|sandbox: &mut Verbatim<Sandbox>| sandbox.edit(|it| it.domain = Some(domain.into())))
    }

    fn with_domains(&self, call: &Call, reply: Reply) -> Result<Response> {
        let Some(domain) = self.domain(call) else { return Ok(reply.into()) };
        reply.edit(|children: &mut Vec<ForkResult>| {
            for child in children {
                if let ForkResult::Sandbox(sandbox) = child {
                    sandbox.edit(|it| it.domain = Some(domain.into()));
                }
            }
        })
    }

    /// It has a node's limits, and is made once, since anybody may ask for it.
    async fn document(&self, call: &Call) -> Result<Response> {
        let made = self.document.get_or_try_init(async || {
            let of_node = self.ask_any(&call.to(GetDocument, &[], &())?).await?.success()?.parse()?;
            let limits =
                Limits::of(&of_node).ok_or_else(|| ApiError::internal("a node's document has no limits"));
            limits.map(|limits| openapi::document(limits, true))
        });
        Ok(Json::<_>(made.await?).into_response())
    }

    /// Healthy while any node can be reached, even one that takes nothing new: a load balancer that
    /// dropped the gateway when etcd is away would cut off the running sandboxes.
    async fn health(&self) -> Result<Empty> {
        let nodes = self.scheduler.nodes().await?;
        if nodes.iter().any(|node| node.alive && node.status.ready) {
            return Ok(Empty);
        }
        let asking = FuturesUnordered::new();
        for node in &nodes {
            asking.push(self.attempt(node, self.cluster(&node.address, GetStatus, &[], &()).map(Result::ok)));
        }
        let is_ready = asking.any(|status| std::future::ready(status.is_some_and(|it| it.ready))).await;
        is_ready.then_some(Empty).ok_or_else(|| ApiError::unreachable("no node is ready"))
    }
}
