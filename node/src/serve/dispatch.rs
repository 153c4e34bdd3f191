//! Giving each step that the engine hands out to its resource's executor.

use std::{convert::Infallible, sync::Arc};

use aenv_statemachine::Effect;
use futures_util::FutureExt;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio_util::task::TaskTracker;

use crate::{
    build::Builds,
    engine::{Handle, Task},
    executor::Executor,
    mobility::Mobility,
    storage::Storage,
};

pub(super) struct Executors {
    pub(super) sandboxes: Arc<Executor>,
    pub(super) storage: Arc<Storage>,
    pub(super) builds: Arc<Builds>,
    pub(super) moves: Arc<Mobility>,
    /// The steps that a stop cuts short, and then waits for.
    pub(super) background: TaskTracker,
}

impl Executors {
    pub(super) async fn run(self, engine: Handle, mut tasks: UnboundedReceiver<(Task, Effect)>) {
        let Self { sandboxes, storage, builds, moves, background } = self;
        while let Some((task, effect)) = tasks.recv().await {
            match effect {
                Effect::Sandbox(it) => {
                    let performing = sandboxes.clone().perform(it, task.awaited.clone());
                    engine.spawn(task, performing)
                }
                Effect::Unlink(it) => engine.spawn(task, sandboxes.clone().unlink(it)),
                Effect::Compact(sandbox, stretch) => {
                    let compacting =
                        storage.compactor.clone().perform(sandbox, stretch).map(Ok::<_, Infallible>);
                    engine.spawn(task, background.track_future(compacting));
                }
                Effect::Pack(op, list) => {
                    let packing = storage.packer.clone().perform(op, list).map(Ok::<_, Infallible>);
                    engine.spawn(task, background.track_future(packing));
                }
                Effect::Evict(it) => {
                    engine.spawn(task, background.track_future(storage.evictor.clone().perform(it)))
                }
                Effect::Commit(it) => {
                    engine.spawn(task, background.track_future(storage.snapshots.clone().perform(it)))
                }
                Effect::Build(it) => engine.spawn(task, background.track_future(builds.clone().perform(it))),
                Effect::Move(it) => engine.spawn(task, background.track_future(moves.clone().perform(it))),
            }
        }
    }
}
