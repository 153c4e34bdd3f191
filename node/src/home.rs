//! Where a node keeps what.

use std::{
    fs::{DirBuilder, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
};

use aenv_fs::sync;
use aenv_statemachine::{LayerId, VmId};

#[derive(Clone, Debug)]
pub(crate) struct Home(PathBuf);

impl Home {
    pub(crate) const PEERS_SOCKET: &str = "peers.sock";

    /// Makes the directories that are missing. They hold guests' memory and private images, so only their owner may enter.
    pub(crate) fn create(root: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(root)?;
        let home = Self(root.canonicalize()?);
        for dir in [
            Self::journal,
            Self::layers,
            Self::vms,
            Self::secrets,
            Self::vmms,
            Self::run,
            Self::incoming,
            Self::images,
        ] {
            DirBuilder::new().recursive(true).mode(0o700).create(dir(&home))?;
        }
        // The previous release left this one open.
        std::fs::set_permissions(home.images(), Permissions::from_mode(0o700))?;
        sync(&home.0)?;
        Ok(home)
    }

    pub(crate) fn root(&self) -> &Path {
        &self.0
    }

    pub(crate) fn layer(&self, id: LayerId) -> PathBuf {
        self.layers().join(id.to_string())
    }

    pub(crate) fn chain(&self, layers: &[LayerId]) -> Vec<PathBuf> {
        layers.iter().map(|id| self.layer(*id)).collect()
    }

    pub(crate) fn vm(&self, id: VmId) -> PathBuf {
        self.vms().join(id.to_string())
    }

    /// Where pulls and the block daemon ask the node for what its peers have.
    pub(crate) fn peers_socket(&self) -> PathBuf {
        self.run().join(Self::PEERS_SOCKET)
    }
}

/// Gives [`Home`] a method for each fixed path in it.
macro_rules! layout {
    ($($(#[$doc:meta])* $name:ident = $path:literal,)*) => {
        impl Home {$(
            $(#[$doc])*
            pub(crate) fn $name(&self) -> PathBuf {
                self.0.join($path)
            }
        )*}
    };
}

layout! {
    journal = "journal",
    /// The index behind the event routes. It can be deleted, and is then rebuilt.
    history = "history",
    layers = "layers",
    /// Layers that the journal may not have named yet.
    incoming = "incoming",
    /// Converted layers of OCI images.
    images = "images",
    /// Chunks of remote layers.
    block_cache = "block-cache",
    /// Chunks that this node has fetched as their keeper, for itself and its peers.
    peer_cache = "peer-cache",
    /// The snapshot repository, unless another is configured.
    snapshot_store = "snapshot-store",
    node_id = "node-id",
    /// There, and empty, while the node is to be given nothing new.
    draining = "draining",
    /// Builds' logs and uploaded files.
    builds = "builds",
    vms = "vms",
    block = "block",
    front = "front",
    secrets = "secrets",
    /// Copies of the VMM binaries that snapshots name.
    vmms = "vmm",
    /// The node's own socket, the initramfs and the kernel's modules.
    run = "run",
    /// Guests that were saved before they had an image.
    kernels = "run/kernels",
    /// A little space, which is given up so that snapshots can be deleted from a full disk.
    reserve = "run/reserve",
    /// The claims of idempotency keys under which the node has refused a create.
    spent_claims = "run/spent-claims",
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_are_closed_to_other_users_in_an_older_home_too() {
        let root = tempfile::tempdir().unwrap();
        DirBuilder::new().mode(0o755).create(root.path().join("images")).unwrap();
        let images = Home::create(root.path()).unwrap().images();
        assert_eq!(images.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    }
}
