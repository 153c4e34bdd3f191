//! Sandboxes: creating, changing, forking and listing them.

use jiff::Timestamp;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::{idempotency::canonical, input::typed, *};
use crate::agent::MAX_DRIVES;

pub const MOST_HTTPS_PORTS: usize = 128;
/// A DNS name and a port.
pub const LONGEST_MASK: usize = 260;

requests! {
    pub struct SandboxOptions {
        pub timeout: Option<Timeout>,
        /// `false` leaves the agent open to whoever knows the sandbox's ID. `/v2/sandboxes` refuses it.
        #[schemars(extend("default" = true))]
        pub secure: Option<bool>,
        pub cpu_count: Option<CpuCount>,
        #[serde(rename = "memoryMB")]
        pub memory_mb: Option<MemoryMB>,
        /// Up to 64 KiB in all, where a pair costs 16 bytes more than its text.
        #[schemars(extend("maxProperties" = 4096, "propertyNames" = { "maxLength": 65520 }))]
        #[schemars(extend("additionalProperties" = { "type": "string", "maxLength": 65520 }))]
        pub metadata: Option<Labels>,
        /// Up to 128 KiB in all with the inherited ones, where a pair costs 16 bytes more than its text. No NUL.
        #[schemars(extend("maxProperties" = 8192, "propertyNames" = { "pattern": "^[^=]+$", "maxLength": 131_056 }))]
        #[schemars(extend("additionalProperties" = { "type": "string", "maxLength": 131_056 }))]
        pub env_vars: Option<Labels>,
        pub auto_pause: Option<bool>,
        pub auto_pause_memory: Option<bool>,
        pub auto_resume: Option<AutoResume>,
        /// Null is for ever.
        pub paused_retention_seconds: Option<Retention>,
        #[serde(rename = "allow_internet_access")]
        pub allow_internet_access: Option<bool>,
        pub network: Option<Network>,
        /// The SDKs themselves start the template's MCP gateway with it.
        pub mcp: Option<Map<String, Value>>,
        /// It is kept only if it is true, which asks for nothing. So false is refused.
        #[schemars(skip)]
        #[serde(skip_serializing_if = "is_not_true")]
        pub memory: Option<bool>,
    }

    pub struct AutoResume {
        pub enabled: bool,
    }

    /// For an image, or a size other than the template's, the first create waits until the node has made a template.
    pub struct NewSandbox {
        #[serde(rename = "templateID")]
        #[schemars(with = "form::TemplateOrImage")]
        pub template_id: String,
        #[serde(flatten)]
        pub options: SandboxOptions,
    }

    pub struct NewColdSandbox {
        #[schemars(with = "form::Image")]
        pub image: String,
        pub allow_internet_access: Option<bool>,
        #[serde(rename = "diskSizeMB")]
        pub disk_size_mb: Option<DiskSizeMB>,
        #[schemars(length(max = MAX_DRIVES))]
        pub attached_drives: Option<Vec<NewDrive>>,
        #[serde(flatten)]
        pub options: SandboxOptions,
    }

    #[derive(Copy)]
    #[schemars(extend("multipleOf" = 1024))]
    pub struct DiskSizeMB(pub Int<1024, { 2 << 20 }>);

    pub struct NewDrive {
        #[serde(rename = "driveID")]
        #[schemars(pattern("^[^/]+$"), length(max = 128))]
        pub drive_id: String,
        pub source: ImageName,
        #[schemars(extend("default" = true))]
        pub read_only: Option<bool>,
        #[schemars(pattern("^/[^ ,:]+$"), length(max = 1025))]
        pub mount_path: Option<String>,
        #[schemars(pattern("^([^/ ,:][^ ,:]*)?$"), length(max = 1024))]
        pub sub_path: Option<String>,
        #[serde(rename = "diskSizeMB")]
        pub disk_size_mb: Option<DiskSizeMB>,
    }

    /// IPv4 addresses, CIDRs, and in `allowOut` also domains and `*.domain`, but none that the node always denies.
    pub struct Destinations(
        #[serde(deserialize_with = "strings")]
        #[schemars(length(max = 1000), inner(length(max = 256)))]
        pub Vec<String>,
    );

    pub struct Resolvers(
        #[serde(deserialize_with = "strings")]
        #[schemars(with = "Vec<form::Ipv4>", length(max = 10))]
        pub Vec<String>,
    );

    pub struct Network {
        pub allow_out: Option<Destinations>,
        pub deny_out: Option<Destinations>,
        pub dns_servers: Option<Resolvers>,
        pub allow_public_traffic: Option<bool>,
        pub expose_localhost_ports: Option<bool>,
        /// A host, in which `${PORT}` is replaced.
        #[schemars(length(max = LONGEST_MASK))]
        pub mask_request_host: Option<String>,
        #[schemars(length(max = MOST_HTTPS_PORTS), inner(range(min = 1)))]
        pub https_ports: Option<Vec<u16>>,
    }

    pub struct NewEgress {
        pub allow_out: Option<Destinations>,
        pub deny_out: Option<Destinations>,
        pub dns_servers: Option<Resolvers>,
        #[serde(rename = "allow_internet_access")]
        pub allow_internet_access: Option<bool>,
    }

    /// `memory: false` boots from the disks. `cpuCount` and `memoryMB` can only be the sandbox's.
    pub struct ResumeOptions {
        pub timeout: Option<Extension>,
        pub memory: Option<bool>,
        pub cpu_count: Option<CpuCount>,
        #[serde(rename = "memoryMB")]
        pub memory_mb: Option<MemoryMB>,
    }

    pub struct PauseOptions {
        pub memory: Option<bool>,
        pub require_healthy_guest: Option<bool>,
    }

    pub struct NewTimeout {
        #[schemars(range(min = 0))]
        pub timeout: i64,
    }

    pub struct Refresh {
        pub duration: Option<Int<0, 3600>>,
    }

    #[schemars(extend("required" = ["pausedRetentionSeconds"]))]
    pub struct NewRetention {
        /// Null is for ever.
        #[serialize_always]
        #[serde(deserialize_with = "Option::deserialize")]
        pub paused_retention_seconds: Option<Retention>,
    }

    pub struct NewForks {
        #[schemars(extend("default" = 1))]
        pub count: Option<Int<1, 100>>,
        pub timeout: Option<Timeout>,
    }
}

fn strings<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    Vec::deserialize(from).map_err(|_| serde::de::Error::custom("must be a list of strings"))
}

fn is_not_true(flag: &Option<bool>) -> bool {
    *flag != Some(true)
}

/// An error in a flattened struct does not name its field, so the options are then read alone.
fn with_options<T: Idempotent>(json: &Value) -> Result<T> {
    typed(json).or_else(|error| typed::<SandboxOptions>(json).and(Err(error)))
}

impl Idempotent for NewSandbox {
    const FIRST: &[&str] = &["templateID", "timeout", "metadata", "envVars", "autoPause", "secure"];

    fn read(json: &Value) -> Result<Self> {
        with_options(json)
    }
}

impl Idempotent for NewColdSandbox {
    #[rustfmt::skip]
    const FIRST: &[&str] = &[
        "image", "timeout", "metadata", "envVars", "autoPause", "secure", "allowInternetAccess", "cpuCount",
        "memoryMB", "diskSizeMB", "attachedDrives",
    ];

    fn read(json: &Value) -> Result<Self> {
        with_options(json)
    }

    /// Here an absent field counts as a null.
    fn canonical(json: &Value) -> String {
        let of_drive = ["driveID", "source", "readOnly", "mountPath", "subPath", "diskSizeMB"];
        let drive = |drive: &Value| canonical(drive, &of_drive, |_, value| Some(value.to_string()));
        canonical(json, Self::FIRST, |name, value| match (name, value.as_array()) {
            ("attachedDrives", Some(all)) => {
                Some(format!("[{}]", Vec::from_iter(all.iter().map(drive)).join(",")))
            }
            _ => Some(value.to_string()),
        })
    }
}

impl Idempotent for NewForks {
    const FIRST: &[&str] = &["timeout", "count"];
}

queries! {
    pub struct MetadataFilter {
        /// A form of the pairs to match, each part percent-encoded first.
        pub metadata: Option<String>,
    }

    pub struct SandboxFilter {
        /// A form of the pairs to match, each part percent-encoded first.
        pub metadata: Option<String>,
        pub state: Option<Commas<SandboxState>>,
        #[schemars(with = "Option<form::Reference>")]
        pub template: Option<String>,
        pub started_after: Option<Timestamp>,
        /// Only those whose ID starts so. aenv's own.
        pub id_prefix: Option<String>,
        #[schemars(extend("default" = "desc"))]
        pub order: Option<SortOrder>,
        pub limit: Option<Limit>,
        /// The previous page's `X-Next-Token`.
        pub next_token: Option<String>,
    }
}

bodies! {
    #[derive(Copy, PartialEq)]
    pub enum SortOrder { Asc, Desc }

    /// The only two states that E2B's clients know.
    #[derive(Copy, Debug, PartialEq)]
    pub enum SandboxState { Running, Paused }

    pub enum OnTimeout { Pause, Kill }

    pub enum PauseMode { Full, Filesystem }

    pub struct Sandbox {
        #[serde(rename = "sandboxID")]
        #[schemars(with = "form::SandboxId")]
        pub sandbox_id: String,
        /// Empty after a cold start.
        #[serde(rename = "templateID")]
        pub template_id: String,
        #[serde(rename = "clientID")]
        pub client_id: String,
        pub envd_version: String,
        pub alias: Option<String>,
        pub envd_access_token: Option<String>,
        pub cpu_count: u32,
        #[serde(rename = "memoryMB")]
        pub memory_mb: u32,
        pub domain: Option<String>,
        pub traffic_access_token: Option<String>,
    }

    /// A row of a list has no token and no domain.
    pub struct ListedSandbox {
        #[serde(flatten)]
        pub sandbox: Sandbox,
        pub state: SandboxState,
        /// Whether it is running and has given its memory back. Its next request wakes it.
        #[serde(default)]
        pub asleep: bool,
        pub started_at: Timestamp,
        pub end_at: Timestamp,
        #[serde(rename = "diskSizeMB")]
        pub disk_size_mb: u64,
        pub metadata: Labels,
        // The Python SDK requires these two keys.
        #[serialize_always]
        pub paused_retention_seconds: Option<Retention>,
        #[serialize_always]
        pub expires_at: Option<Timestamp>,
    }

    /// A sandbox, with its token and its options.
    pub struct SandboxDetail {
        #[serde(flatten)]
        pub listed: ListedSandbox,
        pub lifecycle: Lifecycle,
        pub allow_internet_access: bool,
        pub network: Network,
        pub pause_mode: Option<PauseMode>,
    }

    pub struct Lifecycle {
        pub on_timeout: OnTimeout,
        pub auto_resume: bool,
    }

    /// One slot of the answer to a fork.
    pub enum ForkResult { Sandbox(Verbatim<Sandbox>), Error(Verbatim<ApiError>) }
}
