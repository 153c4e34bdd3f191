//! Keeping chains short: the small layers near the top of a long one are merged.
//!
//! A layer joins a merge only if it is no larger than all that lies above it, so each byte is
//! rewritten a logarithmic number of times, and large shared layers are left alone.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::Arc,
    time::Duration,
};

use aenv_statemachine::{Actor, Command, LayerId, Part, SandboxId, Stretch};

use super::{Storage, StorageError, measure, pace::Pace};
use crate::{
    engine::EngineError,
    executor::{blocking, failpoint},
};

/// A stretch of this many layers is compacted.
const LONG: usize = 24;
/// A merge takes at least this many.
const LEAST_RUN: usize = 12;
const SETTLE: Duration = Duration::from_millis(250);
const IDLE: Duration = Duration::from_secs(60);

/// Merges whose results some sandbox still holds. Forks of one parent have the same runs.
type Merged = HashMap<Vec<LayerId>, LayerId>;

impl Storage {
    pub(super) async fn keep_compact(self: Arc<Self>) {
        let mut pace = Pace::new(&self.engine, SETTLE, IDLE);
        let mut merged = Merged::new();
        loop {
            let long: Vec<_> = {
                let state = self.engine.state();
                merged.retain(|_, layer| state.needs(*layer));
                let stretches = state
                    .sandboxes()
                    .flat_map(|it| it.stretches().into_iter().map(|stretch| (it.id, stretch)));
                stretches.filter(|(_, stretch)| stretch.layers.len() >= LONG).collect()
            };
            let mut failed = HashSet::new();
            for (sandbox, stretch) in &long {
                match self.compact(*sandbox, stretch, &mut merged).await {
                    // The sandbox has ended or been rewound meanwhile.
                    Ok(()) | Err(StorageError::Engine(EngineError::Refused(_))) => {}
                    Err(_) if self.engine.state().sandbox(*sandbox).is_none() => {}
                    Err(error) if failed.insert(*sandbox) => {
                        tracing::warn!(%sandbox, %error, "cannot compact")
                    }
                    Err(_) => {}
                }
            }
            if !failed.is_empty() {
                pace.back_off().await;
            } else if long.is_empty() {
                pace.next(std::future::pending()).await;
            }
        }
    }

    async fn compact(
        self: &Arc<Self>,
        sandbox: SandboxId,
        stretch: &Stretch,
        done: &mut Merged,
    ) -> Result<(), StorageError> {
        let (storage, paths, part) = (self.clone(), self.home.chain(&stretch.layers), stretch.part);
        let failed = StorageError::at("merge layers");
        let sizes = blocking(move || paths.iter().map(|path| measure(path)).collect::<io::Result<Vec<_>>>());
        let run = stretch.layers[first_of_run(&sizes.await.map_err(&failed)?)..].to_vec();

        if let Some(merged) = done.remove(&run) {
            self.engine
                .submit(Actor::Node, Command::Compact { sandbox, run: run.clone(), merged, shared: true })
                .await?;
            done.insert(run, merged);
        } else {
            let paths = self.home.chain(&run);
            let merge = move || {
                let stack = storage.executor.block.lazy.stack(&paths).map_err(io::Error::other)?;
                let mut incoming = storage.incoming();
                let merged = incoming
                    .add(part, |to| aenv_overlaybd::merge(stack.layers(), to).map_err(io::Error::other))?;
                incoming.place().map(|()| (merged, incoming))
            };
            let (merged, incoming) = blocking(merge).await.map_err(&failed)?;
            incoming
                .submit(Actor::Node, Command::Compact { sandbox, run: run.clone(), merged, shared: false })
                .await?;
            done.insert(run, merged);
        }
        failpoint::reached("compact-journalled");
        if let Part::Disk(disk) = part {
            self.rebase(sandbox, disk).await;
        }
        Ok(())
    }

    /// If this does not succeed, the old layers stay until the next compaction, or the VM's end.
    async fn rebase(&self, sandbox: SandboxId, disk: u8) {
        let running = self.engine.state().sandbox(sandbox).and_then(|it| Some((it.vm?, it.disk_chain(disk))));
        let Some((vm, chain)) = running else { return };
        match self.executor.rebase(vm, disk, &chain).await {
            Ok(true) => {
                failpoint::reached("compact-rebased");
                // Waiting keeps this from unpinning the next compaction's run.
                let _ = self.engine.submit(Actor::Node, Command::Unpin { sandbox, vm, disk }).await;
            }
            Ok(false) => {}
            Err(error) => tracing::debug!(%sandbox, %error, "a disk keeps its longer chain"),
        }
    }
}

/// Where the run to merge begins, among layers with these sizes, of which some are remote.
fn first_of_run(layers: &[(u64, bool)]) -> usize {
    let mut first = layers.len().saturating_sub(LEAST_RUN);
    let mut total: u64 = layers[first..].iter().map(|(bytes, _)| bytes).sum();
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
        let (mut chain, mut rewritten) = (vec![(1 << 20, false)], 0);
        for _ in 0..1000 {
            chain.push((1, false));
            if chain.len() >= LONG {
                let merged = chain.drain(first_of_run(&chain)..).map(|(bytes, _)| bytes).sum();
                chain.push((merged, false));
                rewritten += merged;
            }
            assert!(chain.len() < LONG);
        }
        assert_eq!(chain[0].0, 1 << 20, "the large layer was left alone");
        assert!(rewritten < 5 * 1000, "{rewritten}");
    }
}
