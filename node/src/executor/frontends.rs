//! Whether disks and memory are served through ublk or through FUSE.

use std::path::Path;

use aenv_ublkd::Frontend;
use aenv_vmm::Kind;

use crate::{
    SpawnDaemon,
    config::{self, FrontendChoice},
    ublk_trial::{self, Hazard},
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum FrontendError {
    #[error("no /dev/ublk-control of Linux 6.5 or later: load ublk_drv, or set [block] {0} = \"fuse\"")]
    NoUblk(&'static str),
    #[error("Firecracker takes no block device as memory: set [block] memory = \"fuse\"")]
    FirecrackerOnUblk,
    #[error("[block] asks for ublk, but {0}")]
    Unsafe(#[from] Hazard),
}

#[derive(Clone, Copy)]
pub(crate) struct Frontends {
    pub(crate) disks: Frontend,
    pub(crate) memory: Frontend,
}

const FUSE: Frontends = Frontends { disks: Frontend::Fuse, memory: Frontend::Fuse };

impl Frontends {
    /// Makes nothing. Also returns why `auto` has passed over a ublk that is there.
    pub(crate) fn choose(
        config: &config::Block,
        vmm: Kind,
        home: &Path,
    ) -> Result<(Self, Option<Hazard>), FrontendError> {
        let choose = |key, choice, prefer_ublk| match (choice, aenv_ublkd::ublk_available()) {
            (FrontendChoice::Ublk, false) => Err(FrontendError::NoUblk(key)),
            (FrontendChoice::Ublk, true) => Ok(Frontend::Ublk),
            (FrontendChoice::Auto, true) if prefer_ublk => Ok(Frontend::Ublk),
            _ => Ok(Frontend::Fuse),
        };
        if (config.memory, vmm) == (FrontendChoice::Ublk, Kind::Firecracker) {
            return Err(FrontendError::FirecrackerOnUblk);
        }
        let wanted = Self {
            disks: choose("disks", config.disks, true)?,
            memory: choose("memory", config.memory, false)?,
        };
        let checked = match wanted.has_ublk() {
            // Whoever asks for ublk may know that their kernel has the fix.
            true if insists(config) => ublk_trial::is_tried(home).map(drop),
            true => ublk_trial::check_release().and_then(|()| ublk_trial::is_tried(home)).map(drop),
            false => Ok(()),
        };
        wanted.unless(checked, config)
    }

    /// The same, once this kernel has survived a ublk device.
    pub(crate) async fn prove(
        config: &config::Block,
        vmm: Kind,
        home: &Path,
        spawn: SpawnDaemon,
    ) -> Result<Self, FrontendError> {
        let (chosen, hazard) = match Self::choose(config, vmm, home)? {
            (chosen, _) if chosen.has_ublk() => chosen.unless(ublk_trial::pass(home, spawn).await, config)?,
            other => other,
        };
        hazard.inspect(|hazard| tracing::warn!("disks are on FUSE, since {hazard}"));
        Ok(chosen)
    }

    fn has_ublk(self) -> bool {
        [self.disks, self.memory].contains(&Frontend::Ublk)
    }

    fn unless(
        self,
        checked: Result<(), Hazard>,
        config: &config::Block,
    ) -> Result<(Self, Option<Hazard>), FrontendError> {
        match checked {
            Ok(()) => Ok((self, None)),
            Err(hazard) if insists(config) => Err(hazard.into()),
            Err(hazard) => Ok((FUSE, Some(hazard))),
        }
    }
}

fn insists(config: &config::Block) -> bool {
    [config.disks, config.memory].contains(&FrontendChoice::Ublk)
}
