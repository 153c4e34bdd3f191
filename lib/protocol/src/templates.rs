//! The bodies of E2B's routes for building templates.
//!
//! As in [`crate::rest`], a request keeps the fields that it does not name in `other`. Those that
//! can hold a password or a command are not `Debug`.

#![allow(missing_docs, reason = "the fields are E2B's, under E2B's names")]

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::rest::Other;

/// In `fromImage`, an empty disk.
pub const SCRATCH: &str = "scratch";
/// The `PATH` of an image that sets none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The label by which a template asks for `systemd`.
pub const INIT_LABEL: &str = "aenv.init";
/// Comes before the ID that ends the refusal of a build that is identical to one in flight.
pub const WAIT_FOR_BUILD: &str = ": wait for the build ";
/// The most stages before a build's last.
pub const MOST_STAGES: usize = 100;
/// The most bytes in one of a build's secrets, as in BuildKit.
pub const LARGEST_SECRET: usize = 500 << 10;

/// `POST /v3/templates`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NewBuild {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// What older clients call `name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<i64>,
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_free_disk_mb: Option<i64>,
    #[serde(flatten)]
    pub other: Other,
}

/// `POST /v2/templates/{id}/builds/{id}`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StartBuild {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_image: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_template: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_image_registry: Option<Other>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps: Option<Vec<Step>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub force: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_cmd: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_cmd: Option<String>,
    /// aenv's own: add nothing to the image, and give each step the meaning that it has in Docker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unmodified: Option<bool>,
    /// aenv's own: a start command that no shell reads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_args: Option<Vec<String>>,
    /// aenv's own: the end of the start command, which the build's `SHELL` reads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_shell: Option<String>,
    /// aenv's own: a ready command that the build's `SHELL` reads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_shell: Option<String>,
    /// aenv's own: the guest is ready once something listens on this TCP port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_port: Option<u16>,
    /// aenv's own: what is built first, for later steps to take files from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stages: Option<Vec<Stage>>,
    /// aenv's own: start from the stage with this index.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_stage: Option<usize>,
    /// aenv's own: the contents of secret mounts by ID, in base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secrets: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    pub other: Other,
}

/// A stage before the last. It has one origin.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Stage {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_image: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_template: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_stage: Option<usize>,
    pub steps: Vec<Step>,
}

/// One instruction of a build.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files_hash: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub force: Option<bool>,
    /// aenv's own: a COPY takes its files from an earlier stage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<FromStage>,
    /// aenv's own: a COPY makes a file of this text, whose variables are replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// aenv's own: what a RUN or EXEC has mounted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mounts: Option<Vec<Mount>>,
    /// aenv's own: a RUN or EXEC has no network but loopback.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offline: Option<bool>,
    #[serde(flatten)]
    pub other: Other,
}

/// The files that `COPY --from` takes.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FromStage {
    pub stage: usize,
    pub sources: Vec<String>,
    pub parents: bool,
    pub exclude: Vec<String>,
}

/// A `RUN --mount`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase", deny_unknown_fields)]
pub enum Mount {
    /// A path in a stage, or else in uploaded files. What is written to it is dropped.
    Bind {
        target: String,
        source: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        stage: Option<usize>,
        #[serde(skip_serializing_if = "Option::is_none")]
        files_hash: Option<String>,
        #[serde(default)]
        writable: bool,
    },
    /// A directory that outlives the build.
    Cache {
        target: String,
        id: String,
        access: Access,
        #[serde(default)]
        writable: bool,
    },
    /// Of `size` bytes, or of half the guest's memory if that is 0.
    Tmpfs {
        target: String,
        #[serde(default)]
        size: u64,
    },
    /// One of the build's secrets, as a file, a variable or both.
    Secret {
        id: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        target: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        env: Option<String>,
        access: Access,
    },
    /// A program.
    Script { target: String, text: String },
}

/// The owner and mode of a mount.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Access {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

impl Step {
    /// A step with no files.
    pub fn new(kind: &str, args: Vec<String>) -> Self {
        Self { kind: kind.into(), args, ..Self::default() }
    }
}

/// A line of a build's log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogEntry {
    pub timestamp: Timestamp,
    /// `debug`, `info`, `warn` or `error`.
    pub level: String,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
}

impl LogEntry {
    /// A line written now.
    pub fn new(level: &str, step: Option<String>, message: String) -> Self {
        Self { timestamp: Timestamp::now(), level: level.into(), message, step }
    }
}

/// A path's names, with `..` taken back as far as the start, as a build reads its sources and targets.
pub fn components(path: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    names
}
