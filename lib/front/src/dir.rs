//! The front's directory. Only root may enter it, which is all that guards its sockets and its tokens.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use aenv_fs::{socket_in, unless_missing};
use aenv_vmm::Identity;
use tokio::net::UnixListener;

/// Where the present front takes the node's calls.
pub(crate) const CONTROL: &str = "control.sock";
/// Where the node takes those of all fronts.
pub(crate) const NODE: &str = "node.sock";
/// The control sockets of retired fronts.
pub(crate) const RETIRED: &str = "retired";
pub(crate) const ROUTES: &str = "routes";
pub(crate) const RELAYS: &str = "relays";
pub(crate) const KEEPERS: &str = "keepers";

#[derive(Clone)]
pub struct Dir(pub(crate) PathBuf);

impl Dir {
    pub fn create(path: &Path) -> io::Result<Self> {
        for part in [RETIRED, ROUTES, RELAYS, KEEPERS] {
            DirBuilder::new().recursive(true).mode(0o700).create(path.join(part))?;
        }
        Ok(Self(path.into()))
    }

    /// Fronts connect as soon as this returns. Only the holder of the journal's lock may call it.
    pub fn listen(&self) -> io::Result<UnixListener> {
        self.remove(NODE)?;
        socket_in(&self.0, NODE, UnixListener::bind)
    }

    pub(crate) fn names(&self, part: &str) -> io::Result<Vec<String>> {
        fs::read_dir(self.0.join(part))?.map(|it| Ok(it?.file_name().to_string_lossy().into())).collect()
    }

    /// The file in `part` for the network whose first VMM is `name`.
    pub(crate) fn file_of(&self, part: &str, name: &Identity) -> PathBuf {
        self.0.join(part).join(format!("{}-{}", name.pid, name.started_after_boot().as_millis()))
    }

    /// Readers see the old bytes or the new.
    pub(crate) fn replace(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let draft = path.with_extension("draft");
        fs::write(&draft, bytes)
            .and_then(|()| fs::rename(&draft, path))
            .inspect_err(|_| drop(self.remove(&draft)))
    }

    pub(crate) fn remove(&self, path: impl AsRef<Path>) -> io::Result<()> {
        unless_missing(fs::remove_file(self.0.join(path)))
    }
}
