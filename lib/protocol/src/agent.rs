//! The private protocol between a node and the agent in one of its guests.
//!
//! It is HTTP/1.1 on [`CONTROL_PORT`], which accepts connections from [`HOST_ADDRESS`] only.
//!
//! | Request | When | Answer |
//! |---|---|---|
//! | `POST /init`, an [`Init`] and a [`Setup`] as one JSON object | After every boot and restore, before any traffic | 204 |
//! | `POST /clock`, nanoseconds since the Unix epoch | After a guest was stopped for a capture | 204 |
//! | `POST /warm` | Once, before a template is captured | 204 |
//! | `POST /forget-rehearsal` | Around a command with the tag [`REHEARSAL_TAG`], which then leaves no record | 204 |
//! | `POST /sync` | Before the disks alone are captured | 204 |
//! | `GET /metrics` | At any time | 200, [`Metrics`] as JSON |
//! | `POST /tunnel/PORT`, upgrading to [`TUNNEL_PROTOCOL`] | To reach a server in the guest | 101, then that port's bytes; 502 if nothing listens |
//!
//! A failure is a 4xx or 5xx status with `{"code": <status>, "message": "..."}`.
//!
//! Agents live on in snapshots, so an agent tolerates fields that it does not know. A feature that an older
//! agent must not ignore raises [`VERSION`]. An agent refuses an [`Init`] whose version is above its own, so
//! a node asks for the new version only of the guests that use that feature.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;
/// The envd version reported to E2B's clients, which choose features by it.
pub const ENVD_VERSION: &str = "0.6.13";
/// The tag of a command that the node runs in a guest that has no sandbox yet.
pub const REHEARSAL_TAG: &str = "aenv:rehearsal";
/// The guest port that serves E2B's envd protocol.
pub const ENVD_PORT: u16 = 49983;
/// The guest port that serves this protocol. It must never be reachable through the proxy.
pub const CONTROL_PORT: u16 = 49982;
/// Every guest's address. Each has its own network namespace, so clones need no reconfiguration.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 21);
/// The address of the host's end of the link, and the guest's default gateway.
pub const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 22);
/// The prefix length of the link between guest and host.
pub const PREFIX_LEN: u8 = 30;
pub const GUEST_MAC: [u8; 6] = [0x02, 0xae, 0xa9, 0xfe, 0x00, 0x15];
/// The hardware address of the host's end. It is fixed, so that restored ARP caches stay right.
pub const HOST_MAC: [u8; 6] = [0x02, 0xae, 0xa9, 0xfe, 0x00, 0x16];
/// The `Upgrade` header of a tunnel.
pub const TUNNEL_PROTOCOL: &str = "aenv-tunnel";
/// The most disks that a guest has besides its root.
pub const MAX_DRIVES: usize = 8;

/// Everything that must differ between guests restored from one snapshot. `Debug` leaves out the secrets.
#[derive(Clone, derive_more::Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Init {
    /// The oldest [`VERSION`] that can do all that is asked.
    pub version: u32,
    /// Given to commands as `E2B_SANDBOX_ID`.
    pub sandbox_id: String,
    /// Given to commands as `E2B_TEMPLATE_ID`.
    pub template_id: String,
    /// What envd demands as `X-Access-Token`. Without one, envd is open.
    #[debug(skip)]
    pub access_token: Option<String>,
    /// The environment of commands started from now on.
    #[debug(skip)]
    pub env: BTreeMap<String, String>,
    /// The host's clock, in nanoseconds since the Unix epoch.
    pub unix_nanos: u64,
    /// Fresh randomness, with which the guest kernel reseeds.
    #[debug(skip)]
    pub entropy: [u8; 32],
}

/// What an image asks of the guest. It travels in `POST /init`, beside the fields of [`Init`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    /// The default user, as an image's config spells it: `user`, `uid`, or either with `:group`.
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// Where the disks after the root go, in order. Only the first init after a boot mounts them.
    pub drives: Vec<Drive>,
    /// The value of [`INIT_LABEL`](crate::templates::INIT_LABEL). Only the first init after a boot acts on it.
    pub init: Option<String>,
}

/// A disk besides the root.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Drive {
    pub mount_path: String,
    /// The directory in it that appears there, instead of its root.
    pub sub_path: Option<String>,
    pub read_only: bool,
}

/// What a guest uses. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metrics {
    pub cpu_count: u32,
    /// How busy they were together, from 0 to 100, since the previous request or init.
    pub cpu_used_pct: f64,
    /// The memory that is not available to new programs.
    pub mem_used: u64,
    /// The memory that the guest's kernel manages, a little less than the VM's.
    pub mem_total: u64,
    /// The page cache.
    pub mem_cache: u64,
    /// The space in use on the root filesystem.
    pub disk_used: u64,
    /// The size of the root filesystem.
    pub disk_total: u64,
}
