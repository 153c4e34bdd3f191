//! Saving a guest: the step that pause, snapshot, fork, save and sleep share.

use crate::{
    Failure, Finished, LayerId, Memory, OpId, Outcome, Part, Phase, Sandbox, SandboxEvent, SandboxId, State,
    Timestamp, VmmStamp, mobility::leave,
};

fn capturing(state: &State, id: SandboxId, op: OpId) -> Option<&Sandbox> {
    state.sandbox(id).filter(|sandbox| sandbox.phase.capture() == Some(op))
}

pub(crate) fn succeeded(state: &State, sandbox: SandboxId, op: OpId, vmm: VmmStamp) -> Option<SandboxEvent> {
    Some(match &capturing(state, sandbox, op)?.phase {
        Phase::Snapshotting { name, .. } => {
            SandboxEvent::SnapshotTaken { sandbox, op, snapshot: op.snapshot(), name: name.clone(), vmm }
        }
        Phase::Forking { children, .. } => {
            SandboxEvent::Forked { sandbox, op, children: children.clone(), vmm: Some(vmm) }
        }
        Phase::Saving { .. } => SandboxEvent::Saved { sandbox, op, vmm },
        Phase::Sleeping { .. } => SandboxEvent::SleepCaptured { sandbox, op, vmm, idle: None },
        _ => SandboxEvent::PauseCaptured { sandbox, op, vmm },
    })
}

pub(crate) fn failed(
    state: &State,
    sandbox: SandboxId,
    op: OpId,
    failure: Failure,
    sealed: &[LayerId],
) -> Option<SandboxEvent> {
    let layers = capturing(state, sandbox, op)?.checkpoint.capture_layers(op);
    let sealed =
        layers.filter(|layer| matches!(layer.part, Part::Disk(_)) && sealed.contains(layer)).collect();
    Some(SandboxEvent::CaptureFailed { sandbox, op, failure, sealed })
}

/// The guest runs on. What was sealed is part of its disk from now on, while the pages that were
/// captured are dropped, so the next capture cannot rely on the VMM's record of changes.
pub(crate) fn undo(
    state: &mut State,
    at: Timestamp,
    id: SandboxId,
    op: OpId,
    failure: &Failure,
    sealed: &[LayerId],
) -> Finished {
    state.update(id, |sandbox| {
        (sandbox.phase, sandbox.until_restart) = (Phase::Running, false);
        sandbox.loose.extend(sealed);
        sandbox.capture_full |= !std::mem::take(&mut sandbox.disk_only);
        sandbox.back_off(at);
    })?;
    leave::capture_failed(state, op);
    Some((op, Outcome::Failed(failure.clone())))
}

impl Sandbox {
    /// Makes what operation `op` captured the new checkpoint.
    pub(crate) fn advance_checkpoint(&mut self, op: OpId, vmm: &VmmStamp) {
        let mut sealed = std::mem::take(&mut self.loose);
        sealed.extend(self.checkpoint.capture_layers(op));
        for layer in sealed {
            self.checkpoint.push_disk_layer(layer);
        }
        let mut layers =
            self.checkpoint.memory.take().map_or_else(|| Memory::foundation(op, vmm), |it| it.layers);
        layers.push(op.layer(Part::Memory));
        self.checkpoint.memory = Some(Memory { layers, vm_state: op.layer(Part::VmState), vmm: vmm.clone() });
        self.saved = true;
        self.capture_full = false;
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    #[test]
    fn capture_after_a_failed_one_is_full_and_keeps_the_sealed_disk_layer() {
        let mut world = World::new();
        let sandbox = world.create();
        let failed = world.begin_pause(sandbox);
        world.fail(sandbox);
        assert_eq!(world.sandbox(sandbox).phase, Phase::Running);

        let second = world.begin_pause(sandbox);
        assert!(matches!(
            world.sandbox(sandbox).owed(),
            Some(SandboxEffect::Capture(Capture { full: true, .. }))
        ));
        world.settle();
        let disk = &world.sandbox(sandbox).checkpoint.disks[0].layers;
        assert!(disk.ends_with(&[failed.layer(Part::Disk(0)), second.layer(Part::Disk(0))]));
        assert!(!world.state.needs(failed.layer(Part::Memory)));
    }

    #[test]
    fn report_on_an_earlier_capture_is_stale() {
        let mut world = World::new();
        let sandbox = world.create();
        let op = world.begin_pause(sandbox);
        world.fail(sandbox);
        world.begin_pause(sandbox);
        assert_eq!(
            world.submit(SandboxCommand::Captured { sandbox, op, vmm: stamp() }).unwrap_err(),
            Refusal::Stale
        );
    }
}
