//! Building templates. A request that can hold a password or a command is not `Debug`.

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, de::Error};

use super::*;
use crate::templates::Access;

/// In `fromImage`, an empty disk.
pub const SCRATCH: &str = "scratch";
/// Comes before the ID that ends the refusal of a build that is identical to one in flight.
pub const WAIT_FOR_BUILD: &str = ": wait for the build ";
/// The most stages before a build's last.
pub const MOST_STAGES: usize = 100;
pub const MOST_STEPS: usize = 1000;
pub const MOST_ARGUMENTS: usize = 10_000;
/// The most bytes in one of a build's secrets, as in BuildKit.
pub const LARGEST_SECRET: usize = 500 << 10;
/// Cloud registries' tokens and keys run to several KiB.
const LONGEST_CREDENTIAL: usize = 64 << 10;

requests! {
    /// Needs `name`, or its older form `alias`. `maxCpuCount` and `maxMemoryMB` are at least the size itself, and set no ceiling.
    pub struct NewBuild {
        #[schemars(with = "Option<form::Reference>")]
        pub name: Option<String>,
        #[schemars(with = "Option<form::Reference>")]
        pub alias: Option<String>,
        #[schemars(with = "Option<Vec<form::Tag>>", length(max = MOST_TAGS))]
        pub tags: Option<Vec<String>>,
        pub cpu_count: Option<CpuCount>,
        #[serde(rename = "memoryMB")]
        pub memory_mb: Option<MemoryMB>,
        pub max_cpu_count: Option<CpuCount>,
        #[serde(rename = "maxMemoryMB")]
        pub max_memory_mb: Option<MemoryMB>,
        pub min_free_disk_mb: Option<Int<0, { 1 << 20 }>>,
        /// A node has one team, so any will do.
        #[serde(rename = "teamID")]
        pub team_id: Option<String>,
    }

    /// Needs one of `fromImage`, `fromTemplate` and `fromStage`. At most 200 of a stage's steps change files.
    pub struct StartBuild {
        #[schemars(with = "Option<form::Image>")]
        pub from_image: Option<String>,
        #[schemars(with = "Option<form::Reference>")]
        pub from_template: Option<String>,
        pub from_image_registry: Option<RegistryLogin>,
        #[schemars(length(max = MOST_STEPS))]
        pub steps: Option<Vec<Step>>,
        pub force: Option<bool>,
        #[schemars(with = "Option<form::Argument>")]
        pub start_cmd: Option<String>,
        #[schemars(with = "Option<form::Argument>")]
        pub ready_cmd: Option<String>,
        /// aenv's own: add nothing to the image, and give each step the meaning that it has in Docker.
        pub unmodified: Option<bool>,
        /// aenv's own: a start command that no shell reads.
        #[schemars(with = "Option<form::Arguments>")]
        pub start_args: Option<Vec<String>>,
        /// aenv's own: the end of the start command, which the build's `SHELL` reads.
        #[schemars(with = "Option<form::Argument>")]
        pub start_shell: Option<String>,
        /// aenv's own: a ready command that the build's `SHELL` reads.
        #[schemars(with = "Option<form::Argument>")]
        pub ready_shell: Option<String>,
        /// aenv's own: the guest is ready once something listens on this TCP port.
        #[schemars(range(min = 1))]
        pub ready_port: Option<u16>,
        /// aenv's own: what is built first, for later steps to take files from.
        #[schemars(length(max = MOST_STAGES))]
        pub stages: Option<Vec<Stage>>,
        /// aenv's own: start from the stage with this index.
        #[schemars(with = "Option<form::StageIndex>")]
        pub from_stage: Option<usize>,
        /// aenv's own: the contents of secret mounts by ID, in base64.
        #[schemars(extend("additionalProperties" = { "type": "string", "format": "byte" }))]
        pub secrets: Option<Labels>,
    }

    pub struct RegistryLogin {
        #[serde(rename = "type", deserialize_with = "login_type")]
        #[schemars(extend("enum" = ["registry"]))]
        pub kind: String,
        #[serde(deserialize_with = "credential")]
        #[schemars(length(max = LONGEST_CREDENTIAL))]
        pub username: String,
        #[serde(deserialize_with = "credential")]
        #[schemars(length(max = LONGEST_CREDENTIAL))]
        pub password: String,
    }

    /// A stage before the last. Needs one of `fromImage`, `fromTemplate` and `fromStage`.
    #[serde(default)]
    pub struct Stage {
        #[schemars(with = "Option<form::Image>")]
        pub from_image: Option<String>,
        #[schemars(with = "Option<form::Reference>")]
        pub from_template: Option<String>,
        #[schemars(with = "Option<form::StageIndex>")]
        pub from_stage: Option<usize>,
        #[schemars(length(max = MOST_STEPS))]
        pub steps: Vec<Step>,
    }

    /// One instruction of a build. The SDKs themselves act on `forceUpload`, `resolveSymlinks` and `gzip`.
    #[schemars(extend("required" = ["type", "args"]))]
    pub struct Step {
        #[serde(rename = "type")]
        #[schemars(extend("enum" = [
            "RUN", "EXEC", "COPY", "ADD", "UNPACK", "ENV", "ARG", "PROXY", "LABEL", "SHELL", "VOLUME", "WORKDIR", "USER"
        ]))]
        pub kind: String,
        #[serde(default)]
        #[schemars(with = "form::Arguments")]
        pub args: Vec<String>,
        #[schemars(with = "Option<form::FilesHash>")]
        pub files_hash: Option<String>,
        pub force: Option<bool>,
        pub force_upload: Option<bool>,
        pub resolve_symlinks: Option<bool>,
        pub gzip: Option<bool>,
        /// aenv's own: a COPY takes its files from an earlier stage.
        pub from: Option<FromStage>,
        /// aenv's own: a COPY makes a file of this text, whose variables are replaced.
        pub text: Option<String>,
        /// aenv's own: what a RUN or EXEC has mounted.
        #[schemars(length(max = 100))]
        pub mounts: Option<Vec<Mount>>,
        /// aenv's own: a RUN or EXEC has no network but loopback.
        pub offline: Option<bool>,
    }

    /// The files that `COPY --from` takes.
    #[serde(default)]
    pub struct FromStage {
        #[schemars(with = "form::StageIndex")]
        pub stage: usize,
        #[schemars(with = "form::Arguments")]
        pub sources: Vec<String>,
        pub parents: bool,
        #[schemars(with = "form::Arguments")]
        pub exclude: Vec<String>,
    }
}

impl Idempotent for NewBuild {}

impl Step {
    /// A step with no files.
    pub fn new(kind: &str, args: Vec<String>) -> Self {
        Self { kind: kind.into(), args, ..Self::default() }
    }
}

fn login_type<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    match &*String::deserialize(from)? {
        "registry" => Ok("registry".into()),
        cloud @ ("aws" | "gcp") => Err(Error::custom(format!(
            "aenv does not support fromImageRegistry of type {cloud}: give the registry's user name and a token"
        ))),
        _ => Err(Error::custom("must be registry")),
    }
}

/// No error quotes the value.
fn credential<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let text = String::deserialize(from).ok().filter(|text| text.len() <= LONGEST_CREDENTIAL);
    text.ok_or_else(|| Error::custom("must be text of at most 64 KiB"))
}

queries! {
    pub struct BuildFilter {
        pub statuses: Option<Commas<BuildStatus>>,
        #[schemars(with = "Option<Vec<form::Tag>>")]
        pub tags: Option<Commas<String>>,
        pub limit: Option<Limit>,
        /// The previous page's `X-Next-Token`.
        pub next_token: Option<String>,
    }

    pub struct BuildLogRange {
        pub logs_offset: Option<usize>,
        /// The least level to show.
        pub level: Option<Level>,
        pub limit: Option<Limit>,
    }

    #[schemars(extend("required" = ["expires", "signature"]))]
    pub struct UploadSignature {
        pub expires: Option<u64>,
        #[schemars(length(max = 64))]
        pub signature: Option<String>,
    }
}

bodies! {
    /// A `RUN --mount`. Each of its paths and names is an `Argument`.
    #[serde(tag = "type", rename_all_fields = "camelCase", deny_unknown_fields)]
    pub enum Mount {
        /// A path in a stage, or else in uploaded files. What is written to it is dropped.
        Bind {
            #[schemars(with = "form::Argument")]
            target: String,
            #[schemars(with = "form::Argument")]
            source: String,
            #[schemars(with = "Option<form::StageIndex>")]
            stage: Option<usize>,
            #[schemars(with = "Option<form::FilesHash>")]
            files_hash: Option<String>,
            #[serde(default)]
            writable: bool,
        },
        /// A directory that outlives the build.
        Cache { target: String, id: String, access: Access, #[serde(default)] writable: bool },
        /// Of `size` bytes, or of half the guest's memory if that is 0.
        Tmpfs { target: String, #[serde(default)] size: u64 },
        /// One of the build's secrets, as a file, a variable or both.
        Secret { id: String, target: Option<String>, env: Option<String>, access: Access },
        /// A program.
        Script { target: String, text: String },
    }

    #[derive(Copy, PartialEq)]
    pub enum BuildStatus { Waiting, Building, Ready, Error }

    pub struct RequestedBuild {
        #[serde(flatten)]
        pub summary: TemplateSummary,
        pub tags: Vec<String>,
    }

    pub struct UploadLink {
        pub present: bool,
        pub url: String,
    }

    pub struct Build {
        #[serde(rename = "buildID")]
        #[schemars(with = "form::Uuid")]
        pub build_id: String,
        pub status: BuildStatus,
        pub created_at: Timestamp,
        pub updated_at: Timestamp,
        pub finished_at: Option<Timestamp>,
        #[serde(flatten)]
        pub size: Size,
        pub envd_version: String,
        pub tags: Vec<String>,
    }

    pub struct BuildProgress {
        #[serde(rename = "templateID")]
        pub template_id: String,
        #[serde(rename = "buildID")]
        pub build_id: String,
        pub status: BuildStatus,
        pub logs: Vec<String>,
        pub log_entries: Vec<BuildLogEntry>,
        pub reason: Option<BuildFailure>,
    }

    pub struct BuildFailure {
        pub message: String,
        pub step: Option<String>,
    }

    pub struct BuildLogEntry {
        pub timestamp: Timestamp,
        pub level: Level,
        pub message: String,
        pub step: Option<String>,
    }
}
