//! The route table, and a client's request to any of its routes.

use bytes::Bytes;
use http::{Method, Request, header};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{openapi::Document, *};
use crate::cluster;

/// Who may call a route.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Anybody,
    /// Whoever has an API key.
    Client,
    /// Whoever has the cluster's key. A gateway does not serve these.
    Cluster,
}

pub trait Route {
    const OPERATION: Operation;
    type Input: Input;
    type Reply;
}

/// What a client gives a route.
pub type Given<R> = <<R as Route>::Input as Input>::Value;
/// What it gets from one whose reply is read whole.
pub type Answer<R> = <<R as Route>::Reply as Reply>::Value;

/// A row of the table, but for its types.
pub struct Row {
    pub method: Method,
    pub path: &'static str,
    pub access: Access,
}

/// A row's numbers are its errors, beyond those that follow from its method, path, key and input.
macro_rules! routes {
    ($(
        $(#[doc = $summary:literal])*
        $name:ident: $method:ident $path:literal, $access:ident,
            $input:ty => $reply:ty $(, [$($error:literal),*])?;
    )*) => {
        $(
            $(#[doc = $summary])*
            pub struct $name;

            impl Route for $name {
                const OPERATION: Operation = Operation::$name;
                type Input = $input;
                type Reply = $reply;
            }
        )*

        /// Names a route, so that a server's `match` on it cannot forget one.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Operation { $($name),* }

        impl Operation {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            pub const fn row(self) -> Row {
                match self {$(
                    Self::$name => Row { method: Method::$method, path: $path, access: Access::$access },
                )*}
            }
        }

        pub(super) fn describe(document: &mut Document) {
            $(routes!(@describe $access, document.add::<$name>(concat!($($summary),*), &[$($($error),*)?]));)*
        }
    };
    (@describe Cluster, $adding:expr) => {};
    (@describe $access:ident, $adding:expr) => { $adding };
}

routes! {
    /// Create a sandbox, by default for 15 s and without a token
    CreateV1: POST "/sandboxes", Client, Keyed<NewSandbox> => Created, [404, 409, 429, 503];
    /// Create a secure sandbox, by default for 300 s
    Create: POST "/v2/sandboxes", Client, Keyed<NewSandbox> => Created, [404, 409, 429, 503];
    /// Pull an image and boot it, by default for 15 s
    CreateCold: POST "/sandboxes-cold", Client, Keyed<NewColdSandbox> => Created, [404, 409, 429, 503];
    /// List all running sandboxes
    ListRunning: GET "/sandboxes", Client, Query<MetadataFilter> => Json<Vec<ListedSandbox>>;
    /// List a page of sandboxes
    ListSandboxes: GET "/v2/sandboxes", Client, Query<SandboxFilter> => Page<ListedSandbox>;
    /// Read a sandbox
    GetSandbox: GET "/sandboxes/{sandboxID}", Client, () => Json<SandboxDetail>;
    /// Kill a sandbox, running or paused
    Kill: DELETE "/sandboxes/{sandboxID}", Client, () => Empty, [409];
    /// Resume a sandbox (201), or extend its life to at least `timeout` (200)
    ConnectV1: POST "/sandboxes/{sandboxID}/connect", Client, Body<ResumeOptions> => Connected, [409, 429, 503];
    /// The same as the unversioned connect
    Connect: POST "/v2/sandboxes/{sandboxID}/connect", Client, Body<ResumeOptions> => Connected, [409, 429, 503];
    /// Resume a paused sandbox
    Resume: POST "/sandboxes/{sandboxID}/resume", Client, Body<ResumeOptions> => Json<Sandbox, 201>, [409, 429, 503];
    /// Pause a running sandbox
    Pause: POST "/sandboxes/{sandboxID}/pause", Client, Body<PauseOptions> => Empty, [409, 503];
    /// Replace a running sandbox's deadline. A timeout above the node's maximum counts as that
    SetTimeout: POST "/sandboxes/{sandboxID}/timeout", Client, Body<NewTimeout> => Empty, [409];
    /// Keep a running sandbox alive for at least `duration` seconds, and at least 15
    KeepAlive: POST "/sandboxes/{sandboxID}/refreshes", Client, Body<Refresh> => Empty, [409];
    /// Replace how long a sandbox is kept once paused. For a paused one it counts from now
    SetRetention: PUT "/sandboxes/{sandboxID}/paused-retention", Client, Body<NewRetention> => Empty, [409];
    /// Replace a running sandbox's egress policy
    SetEgress: PUT "/sandboxes/{sandboxID}/network", Client, Body<NewEgress> => Empty, [409];
    /// Clone a running sandbox
    Fork: POST "/sandboxes/{sandboxID}/fork", Client, Keyed<NewForks> => Json<Vec<ForkResult>, 201>, [409, 429, 503];
    /// Clone a running or paused sandbox, without waking it
    ForkAny: POST "/aenv/sandboxes/{sandboxID}/fork", Client,
        Keyed<NewForks> => Json<Vec<ForkResult>, 201>, [409, 429, 503];

    /// List a sandbox's events, also after its end
    ListEvents: GET "/sandboxes/{sandboxID}/events", Client, Query<NoParameters> => Json<Vec<Event>>;
    /// Follow events, without end. Each `data` is an Event, and each `id` resumes the stream
    FollowEvents: GET "/aenv/events", Client, Query<NoParameters> => Raw<EventStream>, [410];
    /// Read a sandbox's lifecycle log, as lines and as entries
    ReadLogs: GET "/sandboxes/{sandboxID}/logs", Client, Query<LogRange> => Json<LogLines>;
    /// Search a sandbox's lifecycle log
    SearchLogs: GET "/v2/sandboxes/{sandboxID}/logs", Client, Query<LogSearch> => Json<Logs>;
    /// List a sandbox's samples of the last hour
    ListSamples: GET "/sandboxes/{sandboxID}/metrics", Client, Query<SampleRange> => Json<Vec<Sample>>;
    /// Read the latest sample of each of these sandboxes that runs
    GetSamples: GET "/sandboxes/metrics", Client, Query<SampledSandboxes> => Json<LatestSamples>;

    /// Take a snapshot of a running sandbox
    TakeSnapshot: POST "/sandboxes/{sandboxID}/snapshots", Client, Keyed<NewSnapshot> => Json<Snapshot, 201>, [409];
    /// Take a sandbox back to one of its own snapshots
    RewindSandbox: POST "/aenv/sandboxes/{sandboxID}/rewind", Client, Body<Rewind> => Empty, [409];
    /// List a page of snapshots
    ListSnapshots: GET "/snapshots", Client, Query<SnapshotFilter> => Page<Snapshot>;
    /// Read a snapshot
    GetSnapshot: GET "/snapshots/{snapshotID}", Client, () => Json<SnapshotDetail>, [409, 503];

    /// Ask for a build of a template
    RequestBuild: POST "/v3/templates", Client, Keyed<NewBuild> => Json<RequestedBuild, 202>, [409, 429];
    /// Get the URL, valid for an hour, at which to upload a COPY step's files
    GetUploadLink: GET "/templates/{templateID}/files/{hash}", Client, () => Json<UploadLink, 201>;
    /// Upload a tar archive, plain or gzipped, to a signed URL. Its limit is `files_max_mib`
    UploadFiles: PUT "/aenv/build-files/{hash}", Anybody, Upload<UploadSignature> => Empty, [401, 411, 503];
    /// Start a build, unless an identical one is in flight (409)
    RunBuild: POST "/v2/templates/{templateID}/builds/{buildID}", Client, Body<StartBuild> => Empty<202>, [409, 503];
    /// Read a build's status, and its log from an offset
    GetBuild: GET "/templates/{templateID}/builds/{buildID}/status", Client,
        Query<BuildLogRange> => Json<BuildProgress>;
    /// List a page of a template's builds
    ListBuilds: GET "/templates/{templateID}/builds", Client, Query<BuildFilter> => Page<Build>, [409, 503];
    /// Forget the cached steps of builds
    EmptyBuildCache: DELETE "/aenv/build-cache", Client, () => Empty;

    /// The same as the versioned list
    ListTemplatesV1: GET "/templates", Client, Query<TemplateFilter> => Page<Template>;
    /// List all templates, or a page if there is a `limit`
    ListTemplates: GET "/v2/templates", Client, Query<TemplateFilter> => Page<Template>;
    /// Read a template, with its builds
    GetTemplateV1: GET "/templates/{templateID}", Client, Query<NoParameters> => Json<Template>, [409, 503];
    /// Read a template, with the build that its bare name starts
    GetTemplate: GET "/v2/templates/{templateID}", Client, () => Json<Template>, [409, 503];
    /// Find a template by its name, or by `name:tag` if that has a ready build
    FindTemplate: GET "/templates/aliases/{templateID}", Client, () => Json<TemplateAlias>, [409, 503];
    /// Store `public`, which gives no access
    UpdateTemplateV1: PATCH "/templates/{templateID}", Client, Body<Visibility> => Json<TemplateNames>, [409, 503];
    /// The same as the unversioned update
    UpdateTemplate: PATCH "/v2/templates/{templateID}", Client, Body<Visibility> => Json<TemplateNames>, [409, 503];
    /// Delete a template or snapshot. A name without a tag takes all its tags and builds
    DeleteTemplate: DELETE "/templates/{templateID}", Client, () => Empty, [409, 503];
    /// List a template's tags, each from the start of its build
    ListTags: GET "/templates/{templateID}/tags", Client, () => Json<Vec<ListedTag>>, [409, 503];
    /// Point tags at a build of a template
    AssignTags: POST "/templates/tags", Client, Body<NewTags> => Json<AssignedTags, 201>, [404, 409, 503];
    /// Remove a template's tags, other than `default`
    RemoveTags: DELETE "/templates/tags", Client, Body<OldTags> => Empty, [404, 409, 503];

    /// Pull an image, and keep it for one use within 30 minutes
    Pull: POST "/aenv/images/pull", Client, Body<ImageName> => Lines<ProgressLine>;
    /// The same as a pull, for an archive of up to 256 GiB
    Import: POST "/aenv/images/import", Client, Upload<ArchiveTag> => Lines<ProgressLine>;
    /// Publish a template's or snapshot's root disk as an image
    Push: POST "/aenv/templates/{templateID}/push", Client, Body<ImageName> => Lines<ProgressLine>, [409, 503];

    /// List what uses the disk. A gateway sums all nodes, or asks the one in `X-Aenv-Node`
    GetDiskUse: GET "/aenv/disk", Client, Query<NoParameters> => Json<Vec<DiskUse>>;
    /// List the nodes that answer. A node is a cluster of one
    ListNodes: GET "/nodes", Client, Query<ClusterFilter> => Json<Vec<Node>>;
    /// Read a node, with the IDs of its snapshots
    GetNode: GET "/nodes/{nodeID}", Client, Query<ClusterFilter> => Json<Node>;
    /// Tell whether `base` can start, and the disk has room
    Health: GET "/health", Anybody, () => Empty, [503];
    /// Read this process's metrics, in Prometheus's text format
    Scrape: GET "/metrics", Anybody, () => Raw<Metrics>, [404];
    /// Read this document
    GetDocument: GET "/openapi.json", Anybody, () => Json<serde_json::Value>;

    /// Move a sandbox to `node`, or to one that the scheduler chooses. It stays running or paused
    MoveSandbox: POST "/aenv/sandboxes/{sandboxID}/move", Client, Body<MoveTarget> => Json<Moved>, [409, 429];
    /// List the nodes as the scheduler sees them, with those that are unreachable
    ListFleet: GET "/aenv/nodes", Client, Query<NoParameters> => Json<Vec<FleetNode>>;
    /// Give a node nothing new, and move all its sandboxes away. It is safe to repeat
    Drain: POST "/aenv/nodes/{nodeID}/drain", Client, Query<NoParameters> => Lines<DrainLine>;
    /// Let a node take new work again, and stop its drain
    Undrain: DELETE "/aenv/nodes/{nodeID}/drain", Client, Query<NoParameters> => Empty;

    // Releases differ while a fleet is upgraded, so these ignore unknown fields.
    GetStatus: GET "/aenv/cluster/status", Cluster, () => Json<cluster::Status>;
    FollowFeed: GET "/aenv/cluster/feed", Cluster, Query<cluster::FeedStart, false> => Lines<cluster::Feed>;
    Locate: GET "/aenv/cluster/sandboxes/{sandboxID}", Cluster, () => Json<cluster::Whereabouts>;
    /// Answers with the claim that holds
    ClaimKey: POST "/aenv/cluster/claims", Cluster, Body<cluster::Claim, false> => Json<cluster::Claim>;
    /// Answers once it is durable, and in the status
    SetDraining: PUT "/aenv/cluster/draining", Cluster, Body<cluster::Draining, false> => Empty;
    Search: POST "/aenv/cluster/search", Cluster, Body<cluster::Sought, false> => Json<Option<cluster::Found>>;
    GetPeers: GET "/aenv/cluster/peers", Cluster, () => Json<cluster::Sharing>;
    SetPeers: PUT "/aenv/cluster/peers", Cluster, Body<cluster::PeerList, false> => Empty;
    /// Answers once the other node owns the sandbox
    HandOver: POST "/aenv/cluster/sandboxes/{sandboxID}/move", Cluster, Body<cluster::Move, false> => Empty;
    /// Takes the client's `Idempotency-Key`
    SpreadFork: POST "/aenv/cluster/sandboxes/{sandboxID}/fork", Cluster,
        Body<cluster::Spread, false> => Json<Vec<ForkResult>, 201>;
}

/// The routes that nodes do not serve.
pub const GATEWAY_ONLY: [Operation; 4] =
    [Operation::MoveSandbox, Operation::ListFleet, Operation::Drain, Operation::Undrain];

/// The paths of features that aenv lacks. Each answers 400 to every method: a 404 would tell an SDK that
/// its sandbox is gone, and a 5xx would be retried.
pub const REFUSED: [(&str, Access, &str); 6] = [
    ("/sandboxes/{sandboxID}/custom-extension-params", Access::Client, "extension hooks"),
    ("/secrets", Access::Client, "secrets"),
    ("/secrets/{*rest}", Access::Client, "secrets"),
    ("/volumes", Access::Client, "volumes"),
    ("/volumes/{*rest}", Access::Client, "volumes"),
    ("/volumecontent/{*rest}", Access::Anybody, "volumes"),
];

/// Makes `text` one path segment or query value, whatever it holds.
pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// A request to a route, without a host or a key. `segments` are the variables of its path, in order.
pub fn request<R: Route>(segments: &[&str], given: &Given<R>) -> Result<Request<Bytes>, http::Error> {
    let (Row { method, path, .. }, mut segments) = (R::OPERATION.row(), segments.iter());
    let part = |part: &str| match part.starts_with('{') {
        true => escape(segments.next().expect("each variable of the path is given")),
        false => part.into(),
    };
    let path = Vec::from_iter(path.split('/').map(part)).join("/");
    let request = Request::builder().method(method);
    if R::Input::IS_QUERY {
        let query = serde_urlencoded::to_string(given).expect("a query is flat");
        let uri = if query.is_empty() { path } else { format!("{path}?{query}") };
        return request.uri(uri).body(Bytes::new());
    }
    let body = serde_json::to_vec(given).expect("a request is JSON");
    request.uri(path).header(header::CONTENT_TYPE, JSON).body(body.into())
}
