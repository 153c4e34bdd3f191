//! Keeping chains short and lean: the small layers near the top of a long stretch are merged, and
//! all of a short one that is mostly dead.
//!
//! A layer joins a merge only if it is no larger than all that lies above it, so each byte is
//! rewritten a logarithmic number of times, and large shared layers are left alone.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use aenv_statemachine::{Actor, HostCommand, LayerId, Part, SandboxCommand, SandboxId, Stretch};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{Incoming, Layers, StorageError, layers::measure};
use crate::{
    blocking,
    engine::{EngineError, Handle},
    executor::Executor,
    failpoint,
};

/// A stretch of this many layers is compacted.
pub(crate) const LONG: usize = 24;
/// A merge begins with this many, and then takes more or fewer by their sizes.
const USUAL_RUN: usize = 12;
/// Fewer dead bytes than this are not worth a merge.
const LEAST_DEAD: u64 = 16 << 20;
/// How long a busy sandbox may hold up the compaction of others.
const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) struct Compactor {
    pub(super) layers: Arc<Layers>,
    pub(super) engine: Handle,
    pub(super) executor: Arc<Executor>,
    /// Merges whose results some sandbox still holds. Forks of one parent have the same runs.
    pub(super) merged: Mutex<HashMap<Vec<LayerId>, LayerId>>,
}

impl Compactor {
    pub(crate) async fn perform(self: Arc<Self>, sandbox: SandboxId, stretch: Stretch) -> HostCommand {
        self.merged.lock().retain(|_, layer| self.engine.state().needs(*layer));
        let failure = self.compact(sandbox, &stretch).await.err().filter(|error| {
            // Otherwise the sandbox has been rewound or has ended meanwhile.
            !matches!(error, StorageError::Engine(EngineError::Refused(_)))
                && self.engine.state().sandbox(sandbox).is_some()
        });
        let failure = failure.inspect(|error| tracing::warn!(%sandbox, %error, "cannot compact a chain"));
        HostCommand::CompactionEnded { sandbox, part: stretch.part, has_failed: failure.is_some() }
    }

    async fn compact(self: &Arc<Self>, sandbox: SandboxId, stretch: &Stretch) -> Result<(), StorageError> {
        let (compactor, paths, part) = (self.clone(), self.layers.home.chain(&stretch.layers), stretch.part);
        let failed = StorageError::at("merge layers");
        let sizes = blocking(move || paths.iter().map(|path| measure(path)).collect::<io::Result<Vec<_>>>());
        let sizes = sizes.await.map_err(&failed)?;
        let first = if sizes.len() >= LONG {
            first_of_run(&sizes)
        } else {
            let first = sizes.iter().rposition(|(_, is_remote)| *is_remote).map_or(0, |last| last + 1);
            let (compactor, run) = (self.clone(), stretch.layers[first..].to_vec());
            if !blocking(move || compactor.is_mostly_dead(sandbox, &run)).await.map_err(&failed)? {
                return Ok(());
            }
            first
        };
        let run = stretch.layers[first..].to_vec();

        let command = |merged, shared| SandboxCommand::Compact { sandbox, run: run.clone(), merged, shared };
        let done = self.merged.lock().remove(&run);
        let (merged, reply) = match done {
            Some(merged) => {
                (merged, timeout(PATIENCE, self.engine.submit(Actor::Node, command(merged, true))).await)
            }
            None => {
                let (paths, bytes) =
                    (self.layers.home.chain(&run), sizes[first..].iter().map(|(bytes, _)| bytes).sum());
                let (merged, incoming) =
                    blocking(move || compactor.merge(&paths, bytes, part)).await.map_err(&failed)?;
                (merged, timeout(PATIENCE, incoming.submit(Actor::Node, command(merged, false))).await)
            }
        };
        // It may yet take effect. The VM then keeps the old layers until the next compaction.
        reply.map_err(|_| StorageError::Guest("its sandbox stays busy".into()))??;
        self.merged.lock().insert(run, merged);
        failpoint::reached("compact-journalled");
        if let Part::Disk(disk) = part {
            self.rebase(sandbox, disk).await;
        }
        Ok(())
    }

    /// Whether their merge, before it is packed, would take at most half of what they take now.
    /// That includes their bases which have left the sandbox's chains.
    fn is_mostly_dead(&self, sandbox: SandboxId, run: &[LayerId]) -> io::Result<bool> {
        let mut files = {
            let state = self.engine.state();
            let own = state.sandbox(sandbox).map(|it| it.layers()).unwrap_or_default();
            BTreeSet::from_iter(run.iter().flat_map(|it| state.bases_of(*it)).filter(|it| !own.contains(it)))
        };
        files.extend(run);
        let (paths, held) =
            (self.layers.home.chain(run), files.into_iter().map(|it| self.layers.size_of(it)).sum::<u64>());
        if paths.len() < 2 || held < LEAST_DEAD {
            return Ok(false);
        }
        let live = self.executor.block.lazy.stack(&paths).map_err(io::Error::other)?.data_bytes();
        Ok(held.saturating_sub(live) >= live.max(LEAST_DEAD))
    }

    fn merge(&self, paths: &[PathBuf], bytes: u64, part: Part) -> io::Result<(LayerId, Incoming)> {
        let disk = rustix::fs::statvfs(self.layers.home.incoming())?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < bytes.saturating_mul(2) {
            return Err(io::Error::other("it would take most of the free space, which guests need"));
        }
        let stack = self.executor.block.lazy.stack(paths).map_err(io::Error::other)?;
        let mut incoming = self.layers.incoming();
        let merged =
            incoming.add(part, |to| aenv_overlaybd::merge(stack.layers(), to).map_err(io::Error::other))?;
        incoming.place().map(|()| (merged, incoming))
    }

    /// If this does not succeed, the old layers stay until the next compaction, or the VM's end.
    async fn rebase(&self, sandbox: SandboxId, disk: u8) {
        let running = self.engine.state().sandbox(sandbox).and_then(|it| Some((it.vm?, it.disk_chain(disk))));
        let Some((vm, chain)) = running else { return };
        let Some(live) = self.executor.vm(vm) else { return };
        match live.rebase(disk, &self.layers.home.chain(&chain)).await {
            Ok(()) => {
                failpoint::reached("compact-rebased");
                // Waiting keeps this from unpinning the next compaction's run.
                let _ = self.engine.submit(Actor::Node, SandboxCommand::Unpin { sandbox, vm, disk }).await;
            }
            Err(error) => tracing::debug!(%sandbox, %error, "a disk keeps its longer chain"),
        }
    }
}

/// Where the run to merge begins, among layers with these sizes, of which some are remote.
fn first_of_run(layers: &[(u64, bool)]) -> usize {
    let mut first = layers.len().saturating_sub(USUAL_RUN);
    let mut total: u64 = layers[first..].iter().map(|(bytes, _)| bytes).sum();
    while let [(lowest, _), _, _, ..] = layers[first..]
        && lowest > total - lowest
    {
        (first, total) = (first + 1, total - lowest);
    }
    while let Some(&(bytes, false)) = layers[..first].last()
        && bytes <= total
    {
        (first, total) = (first - 1, total + bytes);
    }
    first
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_steps_keep_the_chain_short_and_rewrite_each_byte_a_few_times() {
        for below in [vec![(1 << 20, false)], vec![(1 << 20, true); 12], vec![(1 << 20, true); 8]] {
            let (mut chain, mut rewritten) = (below.clone(), 0);
            for _ in 0..1000 {
                chain.push((1, false));
                while chain.len() >= LONG {
                    let merged = chain.drain(first_of_run(&chain)..).map(|(bytes, _)| bytes).sum();
                    chain.push((merged, false));
                    rewritten += merged;
                }
            }
            assert!(chain.starts_with(&below), "the large layers were left alone");
            assert!(rewritten < 7 * 1000, "{rewritten}");
        }
    }
}
