//! What each VM's devices have open, worked out from effects and reports and not from `pinned`.

use std::collections::{BTreeMap, BTreeSet};

use aenv_statemachine::*;

struct Vm {
    sandbox: SandboxId,
    open: BTreeSet<LayerId>,
    /// Each disk's sealed layers as they would be without compaction.
    content: Vec<Vec<LayerId>>,
}

#[derive(Default)]
pub struct Devices {
    vms: BTreeMap<VmId, Vm>,
    /// Each merged layer, and the run that it stands for.
    pub merges: Vec<(LayerId, Vec<LayerId>)>,
}

impl Devices {
    /// Follows a command that the reducer accepted in `state`.
    pub fn accept(&mut self, state: &State, command: &SandboxCommand) {
        match *command {
            SandboxCommand::Captured { sandbox, op, .. } => {
                self.seal(state, sandbox, state.sandbox(sandbox).unwrap().checkpoint.capture_layers(op));
            }
            SandboxCommand::CaptureFailed { sandbox, ref sealed, .. } => {
                self.seal(state, sandbox, sealed.iter().copied());
            }
            SandboxCommand::Unpin { sandbox, vm, disk } => {
                let open = &mut self.vms.get_mut(&vm).unwrap().open;
                open.retain(|layer| layer.part != Part::Disk(disk));
                open.extend(state.sandbox(sandbox).unwrap().disk_chain(disk));
            }
            SandboxCommand::LaunchFailed { vm, .. } | SandboxCommand::Released { vm, .. } => {
                self.vms.remove(&vm).expect("a VM ended that never began");
            }
            SandboxCommand::Compact { ref run, merged, shared: false, .. } => {
                self.merges.push((merged, run.clone()))
            }
            _ => {}
        }
    }

    /// Starts the VMs that are owed, and checks that no VM has lost a layer.
    pub fn check(&mut self, state: &State) {
        for sandbox in state.sandboxes() {
            let Some(SandboxEffect::Launch(Launch { vm, image, .. })) = sandbox.owed() else { continue };
            assert!(image.layers().all(|layer| state.needs(layer)), "a launch's layer is garbage");
            // The VMM reads its own state once, as it starts.
            let open = image.layers().filter(|layer| layer.part != Part::VmState).collect();
            let content = image.disks.iter().map(|disk| self.expand(&disk.layers)).collect();
            self.vms.entry(vm).or_insert(Vm { sandbox: sandbox.id, open, content });
        }
        for (id, vm) in &self.vms {
            let owner = state.sandbox(vm.sandbox).filter(|it| it.vm == Some(*id));
            let owner = owner.expect("a VM was forgotten before it ended");
            for &layer in &vm.open {
                assert!(state.needs(layer), "{layer} is garbage, and VM {id} has it open");
            }
            for (disk, content) in (0..).zip(&vm.content) {
                assert_eq!(
                    self.expand(&owner.disk_chain(disk)),
                    *content,
                    "disk {disk} is not what the VM has"
                );
            }
        }
    }

    fn seal(&mut self, state: &State, sandbox: SandboxId, layers: impl Iterator<Item = LayerId>) {
        let vm = self.vms.get_mut(&state.sandbox(sandbox).unwrap().vm.unwrap()).unwrap();
        for layer in layers {
            let Part::Disk(disk) = layer.part else { continue };
            vm.open.insert(layer);
            vm.content[usize::from(disk)].push(layer);
        }
    }

    fn expand(&self, chain: &[LayerId]) -> Vec<LayerId> {
        let expand = |layer: &LayerId| match self.merges.iter().find(|(merged, _)| merged == layer) {
            Some((_, run)) => self.expand(run),
            None => vec![*layer],
        };
        chain.iter().flat_map(expand).collect()
    }
}
