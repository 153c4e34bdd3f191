//! Moving a running VM's disk on to its compacted chain.

use aenv_statemachine::{LayerId, VmId};
use aenv_ublkd::ClientError;

use super::{Executor, vm::disk_device};

impl Executor {
    /// Returns whether the device has let go of the layers that `chain` lacks.
    pub(crate) async fn rebase(&self, vm: VmId, disk: u8, chain: &[LayerId]) -> Result<bool, ClientError> {
        let Some(vm) = self.vm(vm) else { return Ok(false) };
        vm.daemon
            .client
            .rebase(&disk_device(vm.id, disk.into()), &self.home.chain(chain))
            .await
            .map(|()| true)
    }
}
