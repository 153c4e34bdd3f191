//! What a node tells the rest of its cluster, and what it can be asked.
//!
//! The routes are in [`crate::api::routes`], on the node's one port, and need [`KEY_HEADER`].

use serde::{Deserialize, Serialize};

pub use crate::platform::Platform;

pub const VERSION: u32 = 1;
/// Carries the secret that a cluster's nodes, gateways and schedulers share.
pub const KEY_HEADER: &str = "x-aenv-cluster-key";
/// On the proxy's refusal of a request that no guest has seen, so that it may be sent elsewhere.
/// A guest cannot set it.
pub const UNSENT_HEADER: &str = "x-aenv-unsent";
/// On a create with an `Idempotency-Key`, the [`Claim::node`] that led it to this node. A node that has refused
/// one request under a claim serves no other under it, since the gateway may have taken the key elsewhere.
pub const CLAIM_HEADER: &str = "x-aenv-claim";
/// The `error_code` for those others. Nothing was done, and the key needs a new claim.
pub const CLAIM_SPENT: &str = "claim_spent";
/// On a start, asks for a refusal at once where it would wait for room, so that another node can be tried.
pub const NO_WAIT_HEADER: &str = "x-aenv-no-wait";
/// On the answer to `GET /aenv/events`, the position after which its events start.
pub const POSITION_HEADER: &str = "x-aenv-position";
/// On `GET /snapshots`, asks for each row's `cursor`, by which the pages of several nodes merge.
pub const CURSORS_HEADER: &str = "x-aenv-cursors";

/// Makes each item a message of JSON, with its names in camel case.
macro_rules! messages {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "camelCase")]
        $item
    )*};
}

/// The same for those in which any field may be missing, as it is from another release.
macro_rules! reports {
    ($($item:item)*) => { messages!($(#[derive(Default)] #[serde(default)] $item)*); };
}

reports! {
    /// An amount of running sandboxes.
    #[derive(Copy)]
    pub struct Load {
        pub sandboxes: u64,
        /// The memory that is promised to them.
        pub memory_mib: u64,
    }

    /// A template or snapshot that a node can start.
    pub struct Template {
        pub id: String,
        /// As `name:tag`.
        pub name: Option<String>,
        pub memory_mib: u64,
        /// What its memory needs. Without one, it boots anywhere.
        pub platform: Option<Platform>,
        /// Whether a node that cannot restore its memory boots it from its disks.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        pub boots: bool,
    }

    pub struct Status {
        /// The [`VERSION`] that it speaks.
        pub version: u32,
        /// Its ID, which lasts as long as its home.
        pub node: String,
        pub release: String,
        /// Whether `base` can start, and it is not stopping.
        pub ready: bool,
        /// Whether it is to be given nothing new.
        pub draining: bool,
        /// The most that it will run.
        pub capacity: Load,
        /// What counts against that: every sandbox that is not paused.
        pub load: Load,
        pub paused: u64,
        /// Whether it has released a sandbox whose new owner has not confirmed that.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        pub releasing: bool,
        /// The memory of a sandbox that asks for no size.
        pub default_memory_mib: u64,
        /// What it can restore.
        pub platforms: Vec<Platform>,
        /// The ID of its shared repository. Sandboxes move only between nodes with the same one.
        pub repository: Option<String>,
        /// Where it serves layers to its peers, in the words of `aenv_peers`.
        pub peer: Option<String>,
    }

    pub struct Owned {
        pub id: String,
        /// How often it has moved. Of two nodes that name a sandbox, the higher epoch is the newer word.
        pub epoch: u64,
    }

    /// Where a reader would like a node's feed to begin.
    pub struct FeedStart {
        /// The [`Feed::journal`] of the last line that it has.
        pub journal: Option<String>,
        /// That line's position.
        pub after: Option<u64>,
    }

    /// One line of a node's feed. The first has `status`, and a line comes at least once a second.
    pub struct Feed {
        /// Names the sequence that `position` counts in.
        pub journal: String,
        /// With this line, the reader knows the node's journal up to here.
        pub position: u64,
        /// Whether this line lists all of the node's sandboxes and templates, in place of what is known.
        /// A feed begins so unless the node can go on from the position that was asked for.
        pub reset: bool,
        /// The node at `position`, in the first line and whenever it has changed.
        pub status: Option<Status>,
        pub added: Vec<Owned>,
        /// Sandboxes that have ended, or that it has released, with the epoch that it had them at.
        pub removed: Vec<Owned>,
        /// The IDs among `removed` that have not ended, but were released to another node.
        pub released: Vec<String>,
        pub templates: Vec<Template>,
        /// The IDs of templates that it no longer holds.
        pub dropped_templates: Vec<String>,
    }

    /// What a node has of a [`Sought`].
    pub struct Found {
        /// The signer's ID, or in words why the sandbox ended, or what is unsaved.
        pub name: String,
        /// Whether a build of the template waits here for its files and its start.
        pub waiting: bool,
        /// Whether one is being built here.
        pub building: bool,
        /// When the node's own newest build of the template was asked for, in Unix milliseconds.
        pub built_at: Option<u64>,
    }

    /// How a node has shared layers since it started.
    pub struct Sharing {
        pub connected: Vec<String>,
        /// Those that were slow or wrong, and that it asks for nothing for a while.
        pub shunned: Vec<String>,
        pub received_bytes: u64,
        pub sent_bytes: u64,
    }
}

messages! {
    #[serde(tag = "is", rename_all_fields = "camelCase")]
    pub enum Whereabouts {
        /// `platform` is what its saved memory needs.
        Here { epoch: u64, paused: bool, memory_mib: u64, platform: Option<Platform> },
        /// The node has released it to another, which has not yet said that it has it.
        /// `epoch` is the one that it has there.
        Leaving { epoch: u64, to: Address },
        /// It is not here. It may have ended, have moved, or never have been.
        Absent,
    }

    #[derive(Hash)]
    pub struct Address {
        /// Its ID, which whoever answers at `url` must have.
        pub node: String,
        /// Its scheme, host and port.
        pub url: String,
    }

    /// Binds an idempotency key to a node, where no etcd does. The first claim holds.
    pub struct Claim {
        /// The `Idempotency-Key`.
        pub key: String,
        /// The ID of the node that is to serve it, and perhaps `#` and a text that tells this claim from others.
        pub node: String,
        /// The `node` of a claim under which the request was refused untouched, and which this one may replace.
        #[serde(default)]
        pub replaces: Option<String>,
    }

    #[derive(Copy)]
    pub struct Draining {
        pub draining: bool,
    }

    /// Hands a sandbox to another node. A running one is paused here, and runs on there.
    pub struct Move {
        pub to: Address,
    }

    /// A fork whose children start on several nodes.
    pub struct Spread {
        /// The client's body, with the whole `count`.
        pub request: serde_json::Value,
        /// Whether the client's route takes a paused parent.
        pub allow_paused: bool,
        /// The children that go to other nodes. The rest start beside their parent.
        pub shares: Vec<Share>,
    }

    /// One node's part of a [`Spread`].
    pub struct Share {
        pub to: Address,
        pub count: u32,
    }

    /// Something that only some nodes have. Looking for it changes nothing, and leaves the repository alone.
    #[serde(tag = "is")]
    pub enum Sought {
        /// The sandbox whose token signed a request for `/files`. `target` is its path and query.
        Signer { method: String, target: String },
        /// An image that was pulled or imported, and waits for its use, by the name that the node gave it.
        Image { name: String },
        /// The record of a build, by its UUID.
        Build { id: String },
        /// A template or snapshot, or a build of it, as a client would name it.
        Template { reference: String },
        /// The receipt of a request that had this `Idempotency-Key`.
        Receipt { key: String },
        /// The last event of a sandbox that has ended.
        Ending { id: String },
        /// Anything that would be lost with the node: a sandbox, a build under way, or a snapshot that
        /// the repository does not have yet.
        Unsaved,
    }

    /// The nodes that a node is to share layers with, besides those in its configuration.
    #[derive(Default)]
    pub struct PeerList {
        /// Each one's [`Status::peer`]. The node's own may be among them.
        pub peers: Vec<String>,
    }
}
