//! The bodies of E2B's control plane API, and of aenv's own routes beside it.
//!
//! A request keeps the fields that it does not name in `other`, so that a server can refuse an
//! option that it does not implement.

#![allow(missing_docs, reason = "the fields are E2B's, under E2B's names")]

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// On a gateway's answer, the node that gave it. On a request, the node that the client would like.
pub const NODE_HEADER: &str = "x-aenv-node";

/// On a gateway's list, the nodes that it could not ask.
pub const MISSING_NODES_HEADER: &str = "x-aenv-missing-nodes";

/// Begins the message of a 429 for a start that found no room. Harbor waits for room only on
/// "maximum number of concurrent", and otherwise fails its trial.
pub const AT_CAPACITY: &str = "the maximum number of concurrent sandboxes has been reached";

/// Escapes the slash in a path's `aenv/NAME:TAG`, which is how the API spells an ID. Returns nothing
/// if there is none.
pub fn escape_namespace(method: &str, path: &str) -> Option<String> {
    let routes = ["/templates/", "/v2/templates/", "/aenv/templates/", "/templates/aliases/", "/snapshots/"];
    let (route, rest) =
        routes.into_iter().find_map(|it| Some((it, path.strip_prefix(it)?.strip_prefix("aenv/")?)))?;
    // These are the routes of a template that is itself called `aenv`.
    let is_route = route.ends_with("/templates/")
        && ["tags", "builds", "files", "push"].contains(&rest.split(['/', '?']).next()?);
    (method == "DELETE" || !is_route).then(|| format!("{route}aenv%2F{rest}"))
}

/// Whether `text` begins with a registry, by Docker's rule for one.
pub fn is_image(text: &str) -> bool {
    text.split_once('/').is_some_and(|(first, _)| first.contains(['.', ':']) || first == "localhost")
}

/// Fields of a request that its type does not name.
pub type Other = BTreeMap<String, serde_json::Value>;

/// The body of every error.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    /// The HTTP status.
    pub code: u16,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_code: Option<String>,
}

/// `POST /sandboxes` and `POST /v2/sandboxes`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<BTreeMap<String, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env_vars: Option<BTreeMap<String, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_pause: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secure: Option<bool>,
    #[serde(flatten)]
    pub other: Other,
}

/// `POST .../connect`, `.../resume` and `.../timeout`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lifetime {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<i64>,
    #[serde(flatten)]
    pub other: Other,
}

/// `POST .../fork`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NewForks {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<i64>,
    #[serde(flatten)]
    pub other: Other,
}

/// `POST .../snapshots`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NewSnapshot {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(flatten)]
    pub other: Other,
}

/// `POST /aenv/sandboxes/{id}/rewind`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rewind {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    #[serde(flatten)]
    pub other: Other,
}

/// The answer to create and connect.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "clientID")]
    pub client_id: String,
    pub envd_version: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
}

/// The only two states that E2B's clients know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SandboxState {
    Running,
    Paused,
}

/// A row of a sandbox list, which carries no token.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedSandbox {
    #[serde(flatten)]
    pub sandbox: Sandbox,
    pub state: SandboxState,
    pub started_at: Timestamp,
    pub end_at: Timestamp,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u64,
    pub metadata: BTreeMap<String, String>,
    /// Sent even when null, as is `expires_at`: the Python SDK requires both keys.
    pub paused_retention_seconds: Option<u64>,
    pub expires_at: Option<Timestamp>,
}

/// The answer to `GET /sandboxes/{id}`, which carries the token.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SandboxDetail {
    #[serde(flatten)]
    pub listed: ListedSandbox,
    pub lifecycle: Lifecycle,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    /// `pause` or `kill`.
    pub on_timeout: String,
    pub auto_resume: bool,
}

/// One slot of the answer to a fork: `{"sandbox": ...}` or `{"error": ...}`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ForkResult {
    Sandbox(Sandbox),
    Error(ErrorBody),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    pub names: Vec<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn id_is_escaped_and_a_template_called_aenv_keeps_its_routes() {
        let escaped = |method, path: &str| escape_namespace(method, path).unwrap_or(path.into());
        assert_eq!(escaped("DELETE", "/templates/aenv/a:b"), "/templates/aenv%2Fa:b");
        assert_eq!(escaped("DELETE", "/templates/aenv/builds"), "/templates/aenv%2Fbuilds");
        assert_eq!(escaped("GET", "/templates/aenv/a/builds?limit=1"), "/templates/aenv%2Fa/builds?limit=1");
        assert_eq!(escaped("GET", "/templates/aliases/aenv/a"), "/templates/aliases/aenv%2Fa");
        for path in
            ["/templates/aenv", "/templates/aenv/builds?limit=1", "/templates/aenv/tags", "/aenv/disk"]
        {
            assert_eq!(escaped("GET", path), path);
        }
    }
}
