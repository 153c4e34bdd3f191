//! Snapshots and templates, with their tags.

use jiff::Timestamp;

use super::*;

pub const MOST_TAGS: usize = 100;

requests! {
    pub struct NewSnapshot {
        #[schemars(with = "Option<form::Reference>")]
        pub name: Option<String>,
        pub memory: Option<bool>,
    }

    pub struct Rewind {
        #[serde(rename = "snapshotID")]
        #[schemars(with = "form::Reference")]
        pub snapshot_id: String,
    }

    pub struct Visibility {
        pub public: Option<bool>,
    }

    pub struct NewTags {
        #[schemars(with = "form::Reference")]
        pub target: String,
        #[schemars(with = "Vec<form::Tag>", length(min = 1, max = MOST_TAGS))]
        pub tags: Vec<String>,
    }

    pub struct OldTags {
        #[schemars(with = "form::Reference")]
        pub name: String,
        #[schemars(with = "Vec<form::Tag>", length(min = 1, max = MOST_TAGS))]
        pub tags: Vec<String>,
    }
}

impl Idempotent for NewSnapshot {
    const FIRST: &[&str] = &["name"];
}

queries! {
    pub struct SnapshotFilter {
        #[serde(rename = "sandboxID")]
        #[schemars(with = "Option<form::SandboxId>")]
        pub sandbox_id: Option<String>,
        #[schemars(with = "Option<form::Reference>")]
        pub name: Option<String>,
        pub limit: Option<Limit>,
        /// The previous page's `X-Next-Token`.
        pub next_token: Option<String>,
    }

    pub struct TemplateFilter {
        /// A node has one team, so any will do.
        #[serde(rename = "teamID")]
        pub team_id: Option<String>,
        pub limit: Option<Limit>,
        /// The previous page's `X-Next-Token`.
        pub next_token: Option<String>,
    }
}

bodies! {
    #[derive(Default)]
    pub struct Snapshot {
        #[serde(rename = "snapshotID")]
        #[schemars(with = "form::Reference")]
        pub snapshot_id: String,
        pub names: Vec<String>,
        /// Only a server that publishes its snapshots as images gives one.
        #[schemars(skip)]
        pub image_ref: Option<String>,
        /// Its place in the list, for a gateway that has sent `CURSORS_HEADER`.
        #[schemars(skip)]
        pub cursor: Option<String>,
    }

    pub struct SnapshotDetail {
        #[serde(flatten)]
        pub snapshot: Snapshot,
        #[serde(flatten)]
        pub size: Size,
        pub created_at: Timestamp,
        pub updated_at: Timestamp,
        pub memory: bool,
        pub committed: bool,
        #[serialize_always]
        pub image: Option<String>,
        #[serialize_always]
        pub user: Option<String>,
        #[serialize_always]
        pub workdir: Option<String>,
        pub ports: Vec<String>,
        pub volumes: Vec<String>,
        pub labels: Labels,
        pub attached_drives: Vec<Drive>,
        /// This and `network` are what its sandboxes inherit.
        pub allow_internet_access: bool,
        pub network: Network,
    }

    pub struct Size {
        pub cpu_count: u32,
        #[serde(rename = "memoryMB")]
        pub memory_mb: u32,
        #[serde(rename = "diskSizeMB")]
        pub disk_size_mb: u64,
    }

    pub struct Drive {
        #[serde(rename = "driveID")]
        pub drive_id: String,
        pub source: ImageName,
        pub mount_path: String,
        #[serialize_always]
        pub sub_path: Option<String>,
        pub read_only: bool,
        #[serde(rename = "diskSizeMB")]
        pub disk_size_mb: u64,
    }

    pub struct TemplateAlias {
        #[serde(rename = "templateID")]
        pub template_id: String,
        pub public: bool,
    }

    pub struct TemplateSummary {
        #[serde(flatten)]
        pub alias: TemplateAlias,
        #[serde(rename = "buildID")]
        #[schemars(with = "form::Uuid")]
        pub build_id: String,
        pub names: Vec<String>,
        pub aliases: Vec<String>,
    }

    /// Has the fields of both of E2B's shapes for a template.
    pub struct Template {
        #[serde(flatten)]
        pub summary: TemplateSummary,
        #[serde(flatten)]
        pub size: Size,
        pub is_default: bool,
        pub created_at: Timestamp,
        pub updated_at: Timestamp,
        #[serialize_always]
        pub created_by: Option<serde_json::Map<String, serde_json::Value>>,
        #[serialize_always]
        pub last_spawned_at: Option<Timestamp>,
        pub spawn_count: usize,
        pub build_count: usize,
        pub envd_version: String,
        pub build_status: BuildStatus,
        /// Only from `GET /templates/{templateID}`.
        pub builds: Option<Vec<Verbatim<Build>>>,
        /// Only from `GET /v2/templates/{templateID}`: the build that its bare name starts.
        pub default_build: Option<Build>,
    }

    pub struct TemplateNames {
        pub names: Vec<String>,
    }

    pub struct ListedTag {
        pub tag: String,
        #[serde(rename = "buildID")]
        #[schemars(with = "form::Uuid")]
        pub build_id: String,
        pub created_at: Timestamp,
    }

    pub struct AssignedTags {
        #[serde(rename = "buildID")]
        #[schemars(with = "form::Uuid")]
        pub build_id: String,
        pub tags: Vec<String>,
    }
}
