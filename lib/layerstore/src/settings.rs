//! Where remote layers are, and how much of them is kept here.
//!
//! The block daemon fetches without the node, so the node hands it these as JSON. A field that is
//! added needs a default, and one that is not known is passed over.

use std::path::PathBuf;

use aenv_oci::registry::RegistrySettings;
use serde::{Deserialize, Serialize};

use crate::peers::PeerSettings;

/// Everything needed to read remote layers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Access {
    pub registries: RegistrySettings,
    pub repository: RepositorySettings,
    /// Where fetched chunks are kept.
    pub cache_dir: PathBuf,
    /// How much disk they may take.
    pub cache_bytes: u64,
    /// How much of the disk is kept free of cached chunks, and of guests' writes.
    pub reserved_bytes: u64,
    /// Whether the rest of a layer that is in use is fetched in the background.
    pub background_fill: bool,
    /// How to ask other nodes first, if they are asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peers: Option<PeerSettings>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RepositorySettings {
    /// A directory, which nodes may share over a network filesystem.
    Posix(PathBuf),
    S3(Box<Bucket>),
}

impl Default for RepositorySettings {
    fn default() -> Self {
        Self::Posix(PathBuf::new())
    }
}

/// An S3 bucket. Without keys, the `AWS_*` variables and the instance's role are tried.
#[derive(Clone, derive_more::Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bucket {
    pub endpoint: Option<String>,
    pub name: String,
    pub region: Option<String>,
    pub prefix: String,
    #[debug(skip)]
    pub access_key_id: Option<String>,
    #[debug(skip)]
    pub access_key_secret: Option<String>,
    #[debug(skip)]
    pub security_token: Option<String>,
    /// Whether the bucket's name goes in the host name, and not in the path. By default, only if the
    /// endpoint's service needs that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub virtual_hosted: Option<bool>,
}
