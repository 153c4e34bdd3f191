//! The sandboxes that one owner may see. Handlers read sandboxes only through this, so none can forget whose they are.

use std::ops::Bound;

use aenv_statemachine::{Phase, Sandbox, SandboxId, State, Timestamp};

use super::*;
use crate::{engine::Facet, executor::Vm};

/// A sandbox's place in a list.
type Age = (Timestamp, SandboxId);

#[derive(Clone)]
pub(super) struct View {
    engine: Arc<Handle>,
    owner: Owner,
}

impl View {
    pub(super) fn new(engine: Arc<Handle>, owner: Owner) -> Self {
        Self { engine, owner }
    }

    pub(super) fn owner(&self) -> Owner {
        self.owner
    }

    fn find<'a>(&self, state: &'a State, id: SandboxId) -> Option<&'a Sandbox> {
        state.sandbox(id).filter(|it| it.owner == self.owner)
    }

    pub(super) fn read<T>(&self, id: SandboxId, read: impl FnOnce(&Sandbox) -> T) -> Option<T> {
        self.find(&self.engine.state(), id).map(read)
    }

    /// Whether the sandbox exists, and is another's.
    pub(super) fn hides(&self, id: SandboxId) -> bool {
        self.engine.state().sandbox(id).is_some_and(|it| it.owner != self.owner)
    }

    /// Waits until the sandbox is gone, or `is_ready`, which is also told its epoch.
    pub(super) async fn until(&self, id: SandboxId, is_ready: impl Fn(&Sandbox, u64) -> bool) {
        let is_over = |state: &State| self.find(state, id).is_none_or(|it| is_ready(it, state.epoch(id)));
        self.engine.until(|state| is_over(state).then_some(())).await;
    }

    /// The first `limit` rows, from the oldest or the newest in `range`. Only a sandbox with all `facets` may give one.
    pub(super) fn list<T>(
        &self,
        facets: &[Facet],
        range: (Bound<Age>, Bound<Age>),
        is_ascending: bool,
        limit: usize,
        row: impl Fn(&Sandbox) -> Option<T>,
    ) -> Vec<T> {
        self.engine.with_candidates(facets, range, |all| {
            let ordered = std::iter::from_fn(|| if is_ascending { all.next() } else { all.next_back() });
            ordered.filter(|it| it.owner == self.owner).filter_map(row).take(limit).collect()
        })
    }

    /// The VM of a sandbox that runs, with no operation under way.
    pub(super) fn running_vm(&self, executor: &Executor, id: SandboxId) -> Option<Arc<Vm>> {
        executor.vm(self.read(id, |it| it.vm.filter(|_| it.phase == Phase::Running))??)
    }
}
