//! Reading the pages that a restored guest touches first, while its VMM is still starting.
//!
//! Each fault on a memory device that no sibling has read is a round trip to the block daemon, and
//! maybe to a disk or an origin, one after another. Guests that descend from one boot keep their
//! kernel and agent in the same places, so the node watches the first few starts of each such lineage.
//! What it learns is only a hint, and is not kept across restarts.

use std::{
    collections::HashMap,
    fs::File,
    io,
    num::NonZero,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_statemachine::{Image, LayerId, VmId};
use aenv_vmm::MEMORY;
use parking_lot::Mutex;
use rustix::fs::Advice;

use super::{Executor, Vm};
use crate::blocking;

/// What one fault reads.
const BLOCK: u64 = 64 << 10;
/// The kernel reads no more for one piece of advice, however much that names.
const BLOCKS_AT_ONCE: usize = 2;
const MOST_BLOCKS: usize = 1024;
const WATCHED_STARTS: u32 = 4;
const WATCH_FOR: Duration = Duration::from_secs(1);
const MOST_LINEAGES: usize = 1024;

#[derive(Default)]
pub(super) struct Prefetch {
    /// By the lowest layer of memory.
    lineages: Mutex<HashMap<LayerId, Lineage>>,
    watched: Mutex<HashMap<VmId, LayerId>>,
}

struct Lineage {
    starts: u32,
    /// In how many starts each block was touched.
    touches: HashMap<u64, u32>,
    /// Those of at least half of them, in order.
    usual: Arc<[u64]>,
    used_at: Instant,
}

impl Lineage {
    fn new() -> Self {
        Self { starts: 0, touches: HashMap::new(), usual: Arc::new([]), used_at: Instant::now() }
    }

    fn learn(&mut self, touched: Vec<u64>) {
        self.starts += 1;
        touched.into_iter().for_each(|block| *self.touches.entry(block).or_default() += 1);
        let mut usual: Vec<_> = self.touches.iter().filter(|(_, count)| **count * 2 >= self.starts).collect();
        usual.sort_unstable_by_key(|(block, count)| (std::cmp::Reverse(**count), **block));
        let mut usual: Vec<_> = usual.into_iter().take(MOST_BLOCKS).map(|(block, _)| *block).collect();
        usual.sort_unstable();
        self.usual = usual.into();
        if self.starts >= WATCHED_STARTS {
            self.touches = HashMap::new();
        }
    }
}

fn lineage_of(image: &Image) -> Option<LayerId> {
    image.memory.as_ref()?.pages().first().copied()
}

impl Executor {
    /// Starts the reads, and waits for none of them.
    pub(super) fn prefetch(&self, image: &Image, dir: &Path) {
        let mut lineages = self.prefetch.lineages.lock();
        let Some(lineage) = lineage_of(image).and_then(|lineage| lineages.get_mut(&lineage)) else { return };
        lineage.used_at = Instant::now();
        let (blocks, device) = (lineage.usual.clone(), dir.join(MEMORY));
        tokio::task::spawn_blocking(move || {
            let device = File::open(device)?;
            blocks.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(BLOCKS_AT_ONCE)).try_for_each(
                |run| {
                    let length = NonZero::new(run.len() as u64 * BLOCK);
                    io::Result::Ok(rustix::fs::fadvise(&device, run[0] * BLOCK, length, Advice::WillNeed)?)
                },
            )
        });
    }

    /// Notes what a guest that has just started touches, unless enough is known of its lineage.
    pub(super) fn watch_first_touches(self: &Arc<Self>, image: &Image, vm: &Arc<Vm>) {
        let is_new = |lineage: &_| {
            self.prefetch.lineages.lock().get(lineage).is_none_or(|it| it.starts < WATCHED_STARTS)
        };
        let Some(lineage) = lineage_of(image).filter(is_new) else { return };
        self.prefetch.watched.lock().insert(vm.id, lineage);
        let (executor, vm) = (self.clone(), Arc::downgrade(vm));
        tokio::spawn(async move {
            tokio::time::sleep(WATCH_FOR).await;
            if let Some(vm) = vm.upgrade() {
                executor.note_first_touches(&vm).await;
            }
        });
    }

    /// Ends the watch on a VM, if there is one.
    pub(super) async fn note_first_touches(&self, vm: &Vm) {
        let Some(lineage) = self.prefetch.watched.lock().remove(&vm.id) else { return };
        let (pid, device) = (vm.process.identity.pid, vm.dir.join(MEMORY));
        let touched = blocking(move || touched_blocks(pid, &device)).await;
        let Some(touched) = touched.ok().filter(|touched| !touched.is_empty()) else { return };
        let mut lineages = self.prefetch.lineages.lock();
        if lineages.len() >= MOST_LINEAGES {
            let oldest = lineages.iter().min_by_key(|(_, lineage)| lineage.used_at).map(|(id, _)| *id);
            oldest.and_then(|id| lineages.remove(&id));
        }
        let lineage = lineages.entry(lineage).or_insert_with(Lineage::new);
        if lineage.starts < WATCHED_STARTS {
            lineage.learn(touched);
        }
    }
}

fn touched_blocks(pid: i32, file: &Path) -> io::Result<Vec<u64>> {
    let ranges = aenv_vmm::touched(pid, file)?.into_iter();
    let mut blocks: Vec<_> =
        ranges.flat_map(|range| range.start / BLOCK..range.end.div_ceil(BLOCK)).collect();
    blocks.dedup();
    Ok(blocks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_half_of_the_starts_touch_is_read_and_never_too_much() {
        let mut lineage = Lineage::new();
        [vec![1, 2, 9], vec![1, 2], vec![1, 7]].into_iter().for_each(|touched| lineage.learn(touched));
        assert_eq!(*lineage.usual, [1, 2]);
        let mut lineage = Lineage::new();
        [(0..5000).collect(), vec![4999]].into_iter().for_each(|touched| lineage.learn(touched));
        assert_eq!((lineage.usual.len(), lineage.usual.last()), (MOST_BLOCKS, Some(&4999)));
    }
}
