//! Between the journal's stamp on a saved guest and the VMMs' own.

use aenv_protocol::cluster::Platform;
use aenv_statemachine::{Image, Sandbox, VmmStamp};
use aenv_vmm::{Incompatible, Installed, Stamp};

use super::{Executor, launch::LaunchError};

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
        journalled(self.host.booter().stamp)
    }

    /// What a sandbox needs of a node that it moves to. One that runs will be saved by the VMM that it runs in,
    /// which may be newer than its checkpoint's.
    pub(crate) fn platform_of(&self, sandbox: &Sandbox) -> Option<Platform> {
        let running = sandbox.vm.and_then(|id| self.vm(id)).map(|vm| vm.manifest.stamp.platform());
        let saved = || sandbox.checkpoint.memory.as_ref().map(|memory| platform(&memory.vmm));
        running.or_else(saved).or_else(|| sandbox.vm.map(|_| self.host.booter().stamp.platform()))
    }

    /// The VMM that can restore a guest saved under `saved`.
    pub(crate) fn restorer(&self, saved: &VmmStamp) -> Result<Installed, Incompatible> {
        self.host.restorer(&live(saved.clone()))
    }

    /// Neither VMM promises to load what was saved on another platform, such as an older QEMU or kernel.
    /// So if one gives up on such a guest, that is taken for the cause. So is a guest's silence, if `silence_counts`.
    pub(super) fn blame_platform(
        &self,
        image: &Image,
        error: LaunchError,
        silence_counts: bool,
    ) -> LaunchError {
        let has_given_up = match &error {
            LaunchError::Vmm(cause) => cause.is_final_refusal(),
            LaunchError::Exited(status) => !status.contains("signal 9"),
            LaunchError::TimedOut(_) => silence_counts,
            _ => false,
        };
        let Some(saved) = image.memory.as_ref().filter(|_| has_given_up).map(|it| live(it.vmm.clone()))
        else {
            return error;
        };
        match self.host.restorer(&saved) {
            Ok(Installed { stamp, .. }) if stamp.platform() != saved.platform() => {
                let why = format!("this host's {} failed to restore it: {error}", stamp.version);
                Incompatible::new(&saved, why).into()
            }
            _ => error,
        }
    }
}
