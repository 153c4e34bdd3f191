//! Capturing a guest whose writes are held for want of disk.
//!
//! A VMM stops, and flushes, only once its requests are answered. So while a capture waits for that,
//! the block daemon is asked to let them use the reserve.

use std::time::Duration;

use aenv_ublkd::ClientError;
use tokio::time::sleep;

use super::{Vm, vm::disk_device};

const DRAIN_EVERY: Duration = Duration::from_millis(25);

impl Vm {
    /// Fails if the reserve has no room for what is held.
    pub(super) async fn drain(&self, disks: usize) -> Result<(), ClientError> {
        for index in 0..disks {
            // Any other failure leaves the capture to wait, or to meet that failure itself.
            if let Err(full @ ClientError::DiskFull(_)) =
                self.daemon.client.drain(&disk_device(self.id, index)).await
            {
                return Err(full);
            }
        }
        Ok(())
    }

    /// Drains for as long as `work` takes, and drops it if the reserve runs out.
    pub(super) async fn draining<T>(
        &self,
        disks: usize,
        work: impl Future<Output = T>,
    ) -> Result<T, ClientError> {
        let drains = async {
            loop {
                sleep(DRAIN_EVERY).await;
                self.drain(disks).await?;
            }
        };
        tokio::select! {
            biased;
            done = work => Ok(done),
            full = drains => full,
        }
    }
}
