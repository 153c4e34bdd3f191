//! What an OCI image, or a build, says about the guest that runs it. Snapshots pass it on.

use std::collections::BTreeMap;

/// An image's settings, but for its environment, which is sealed.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Context {
    /// The image that the root disk came from.
    pub image: Option<String>,
    /// Who runs commands that name no user.
    pub user: Option<String>,
    /// Where commands that name no directory run.
    pub workdir: Option<String>,
    /// The ports that the image exposes, such as `80/tcp`.
    pub ports: Vec<String>,
    /// The paths that the image declares as volumes.
    pub volumes: Vec<String>,
    pub labels: BTreeMap<String, String>,
    /// The disks after the root, in order.
    pub drives: Vec<Drive>,
    /// For each disk, how many of its lowest layers are its image's. Other sandboxes share those,
    /// so they are never compacted.
    pub image_layers: Vec<u32>,
}

/// A disk besides the root.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Drive {
    /// The client's name for it.
    pub id: String,
    pub image: String,
    pub mount_path: String,
    /// The directory in it that appears there, instead of its root.
    pub sub_path: Option<String>,
    pub read_only: bool,
}
