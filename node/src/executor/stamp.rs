//! Between the journal's stamp on a saved guest and the VMMs' own.

use aenv_protocol::cluster::Platform;
use aenv_statemachine::VmmStamp;
use aenv_vmm::{Installed, Stamp};

use super::Executor;

pub(super) fn journalled(Stamp { kind, version, cpu }: Stamp) -> VmmStamp {
    VmmStamp { kind, version, cpu }
}

fn live(VmmStamp { kind, version, cpu }: VmmStamp) -> Stamp {
    Stamp { kind, version, cpu }
}

pub(crate) fn platform(saved: &VmmStamp) -> Platform {
    live(saved.clone()).platform()
}

impl Executor {
    /// What a guest that boots here will be saved under.
    pub(crate) fn preferred_stamp(&self) -> VmmStamp {
        journalled(self.host.preferred.stamp.clone())
    }

    /// The VMM that can restore a guest saved under `saved`.
    pub(crate) fn restorer(&self, saved: &VmmStamp) -> Option<Installed> {
        self.host.restorer(&live(saved.clone()))
    }
}
