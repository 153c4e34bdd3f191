//! Where a node keeps what.

use std::{
    fs::DirBuilder,
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use aenv_fs::sync;
use aenv_statemachine::{LayerId, VmId};

#[derive(Clone, Debug)]
pub(crate) struct Home(PathBuf);

impl Home {
    pub(crate) const PEERS_SOCKET: &str = "peers.sock";

    /// Makes the directories that are missing. They hold guests' memory, so only their owner may enter.
    pub(crate) fn create(root: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(root)?;
        let home = Self(root.canonicalize()?);
        for dir in [
            home.journal(),
            home.layers(),
            home.vms(),
            home.secrets(),
            home.vmms(),
            home.run(),
            home.incoming(),
        ] {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        }
        sync(&home.0)?;
        Ok(home)
    }

    pub(crate) fn root(&self) -> &Path {
        &self.0
    }

    pub(crate) fn journal(&self) -> PathBuf {
        self.0.join("journal")
    }

    /// The index behind the event routes. It can be deleted, and is then rebuilt.
    pub(crate) fn history(&self) -> PathBuf {
        self.0.join("history")
    }

    pub(crate) fn layers(&self) -> PathBuf {
        self.0.join("layers")
    }

    pub(crate) fn layer(&self, id: LayerId) -> PathBuf {
        self.layers().join(id.to_string())
    }

    pub(crate) fn chain(&self, layers: &[LayerId]) -> Vec<PathBuf> {
        layers.iter().map(|id| self.layer(*id)).collect()
    }

    /// Layers that the journal may not have named yet.
    pub(crate) fn incoming(&self) -> PathBuf {
        self.0.join("incoming")
    }

    /// Converted layers of OCI images.
    pub(crate) fn images(&self) -> PathBuf {
        self.0.join("images")
    }

    /// Chunks of remote layers.
    pub(crate) fn block_cache(&self) -> PathBuf {
        self.0.join("block-cache")
    }

    /// Chunks that this node has fetched as their keeper, for itself and its peers.
    pub(crate) fn peer_cache(&self) -> PathBuf {
        self.0.join("peer-cache")
    }

    /// Where pulls and the block daemon ask the node for what its peers have.
    pub(crate) fn peers_socket(&self) -> PathBuf {
        self.run().join(Self::PEERS_SOCKET)
    }

    /// The snapshot repository, unless another is configured.
    pub(crate) fn snapshot_store(&self) -> PathBuf {
        self.0.join("snapshot-store")
    }

    pub(crate) fn node_id(&self) -> PathBuf {
        self.0.join("node-id")
    }

    /// There, and empty, while the node is to be given nothing new.
    pub(crate) fn draining(&self) -> PathBuf {
        self.0.join("draining")
    }

    /// A little space, which is given up so that snapshots can be deleted from a full disk.
    pub(crate) fn reserve(&self) -> PathBuf {
        self.run().join("reserve")
    }

    /// Builds' logs and uploaded files.
    pub(crate) fn builds(&self) -> PathBuf {
        self.0.join("builds")
    }

    pub(crate) fn vms(&self) -> PathBuf {
        self.0.join("vms")
    }

    pub(crate) fn vm(&self, id: VmId) -> PathBuf {
        self.vms().join(id.to_string())
    }

    pub(crate) fn block(&self) -> PathBuf {
        self.0.join("block")
    }

    pub(crate) fn secrets(&self) -> PathBuf {
        self.0.join("secrets")
    }

    /// Copies of the VMM binaries that snapshots name.
    pub(crate) fn vmms(&self) -> PathBuf {
        self.0.join("vmm")
    }

    /// The node's own socket, the initramfs and the kernel's modules.
    pub(crate) fn run(&self) -> PathBuf {
        self.0.join("run")
    }
}
