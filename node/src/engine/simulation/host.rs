//! Simulated executors: VMs and layer files that outlive the node, moved one small step at a time.
//!
//! A guest's every write goes to both its memory and its disk. Its VMM, like Firecracker, forgets
//! which pages changed as soon as it is asked for them. So a restored guest whose memory, disk and
//! past do not agree has lost a layer, or has layers from two instants.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use aenv_statemachine::{
    Capture, Command, Disk, Effect, EndReason, Failure, FailureKind, Image, Launch, LayerId, Machine, OpId,
    Part, SandboxId, State, VmId, VmmStamp,
};
use fastrand::Rng;

type Writes = BTreeSet<u32>;

struct File {
    writes: Writes,
    synced: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Marker {
    Begun,
    Saved,
    Failed,
}

struct Vm {
    sandbox: SandboxId,
    alive: bool,
    /// Whether the journal knows it runs. Until then no traffic reaches it.
    in_use: bool,
    stopped: bool,
    memory: Writes,
    changed_pages: Writes,
    upper: Writes,
    /// The layers that its devices read.
    open: Vec<LayerId>,
    marker: Option<(OpId, Marker)>,
}

struct Task {
    effect: Effect,
    stage: u8,
}

#[derive(Default)]
pub(super) struct Host {
    files: BTreeMap<LayerId, File>,
    vms: BTreeMap<VmId, Vm>,
    tasks: Vec<Task>,
    last_write: BTreeMap<SandboxId, u32>,
    /// Sandboxes that a client has asked to rewind, which may come back older than they were.
    rewound: BTreeSet<SandboxId>,
    writes: u32,
    pub(super) restores: u64,
}

fn failure() -> Failure {
    Failure { kind: FailureKind::Internal, message: "injected".into() }
}

fn lost(random: &mut Rng, sandbox: SandboxId, vm: VmId) -> Command {
    Command::VmLost { sandbox, vm, op: random.u128(..).into(), reason: EndReason::VmCrashed, detail: None }
}

impl Host {
    /// An image with no layers, which boots to an empty guest.
    pub(super) fn blank_image() -> Image {
        let disks = vec![Disk { bytes: 512, layers: Vec::new() }];
        Image { machine: Machine { vcpus: 1, memory_mib: 128 }, disks, memory: None }
    }

    pub(super) fn allow_rewind(&mut self, sandbox: SandboxId) {
        self.rewound.insert(sandbox);
    }

    /// Takes the steps that are newly owed, and lets traffic reach the VMs that now run.
    pub(super) fn perform(&mut self, effects: Vec<Effect>, state: &State) {
        for (id, vm) in &mut self.vms {
            let owner =
                state.sandbox(vm.sandbox).filter(|owner| owner.vm == Some(*id)).expect("a VM has no owner");
            vm.in_use |= owner.phase.is_live();
        }
        for effect in effects {
            assert!(self.tasks.iter().all(|task| task.effect != effect), "a step was handed out twice");
            self.tasks.push(Task { effect, stage: 0 });
        }
    }

    pub(super) fn run_guests(&mut self, random: &mut Rng) {
        for vm in self.vms.values_mut().filter(|vm| vm.alive && vm.in_use && !vm.stopped && random.bool()) {
            self.writes += 1;
            self.last_write.insert(vm.sandbox, self.writes);
            for place in [&mut vm.memory, &mut vm.changed_pages, &mut vm.upper] {
                place.insert(self.writes);
            }
        }
    }

    /// Moves one task by one stage, and returns its report if that was the last.
    pub(super) fn advance(&mut self, random: &mut Rng, faults: bool) -> Option<Command> {
        let index = random.choice(0..self.tasks.len())?;
        let mut task = self.tasks.swap_remove(index);
        let fails = faults && random.u8(..16) == 0;
        let report = match task.effect {
            Effect::Launch(ref launch) => self.launch(launch, task.stage, fails),
            Effect::Capture(ref capture) => self.capture(capture, &mut task.stage, fails),
            Effect::Release { vm, .. } if task.stage == 0 => self.vms.remove(&vm).and(None),
            Effect::Release { sandbox, vm } => Some(Command::Released { sandbox, vm }),
            Effect::Unlink(ref layers) if task.stage == 0 => {
                assert!(
                    self.vms.values().all(|vm| !vm.open.iter().any(|it| layers.contains(it))),
                    "an open layer goes"
                );
                self.files.retain(|layer, _| !layers.contains(layer));
                None
            }
            Effect::Unlink(ref layers) => Some(Command::Unlinked { layers: layers.clone() }),
        };
        task.stage += 1;
        self.tasks.extend(report.is_none().then_some(task));
        report
    }

    fn read(&self, layers: &[LayerId]) -> Writes {
        layers
            .iter()
            .flat_map(|layer| &self.files.get(layer).expect("a needed layer is gone").writes)
            .copied()
            .collect()
    }

    fn launch(&mut self, launch: &Launch, stage: u8, fails: bool) -> Option<Command> {
        let Launch { sandbox, vm, ref image, .. } = *launch;
        if stage > 0 {
            if fails || !self.vms[&vm].alive {
                self.vms.remove(&vm);
                return Some(Command::LaunchFailed { sandbox, vm, failure: failure() });
            }
            return Some(Command::Launched { sandbox, vm });
        }
        assert!(self.vms.values().all(|other| other.sandbox != sandbox), "a sandbox has two VMs");
        let disk = self.read(&image.disks[0].layers);
        if let Some(memory) = &image.memory {
            let when_saved = self.read(&[memory.vm_state]);
            assert_eq!(self.read(&memory.layers), when_saved, "the guest's memory is corrupt");
            assert_eq!(disk, when_saved, "the guest's disk is corrupt");
            self.restores += 1;
        }
        if let Some(last) = self.last_write.get(&sandbox).filter(|_| !self.rewound.contains(&sandbox)) {
            assert!(disk.contains(last), "the guest lost writes in a pause");
        }
        let open = image.layers().filter(|layer| layer.part != Part::VmState).collect();
        let (changed_pages, upper) = Default::default();
        let fresh = Vm {
            sandbox,
            alive: true,
            in_use: false,
            stopped: false,
            memory: disk,
            changed_pages,
            upper,
            open,
            marker: None,
        };
        self.vms.insert(vm, fresh);
        None
    }

    /// Follows the table in `executor::capture`.
    fn capture(&mut self, capture: &Capture, stage: &mut u8, fails: bool) -> Option<Command> {
        let Capture { sandbox, op, .. } = *capture;
        let disk = op.layer(Part::Disk(0));
        let sealed = Vec::from_iter(self.files.contains_key(&disk).then_some(disk));
        let failed = Some(Command::CaptureFailed { sandbox, op, failure: failure(), sealed });
        let Some(vm) = self.vms.get_mut(&capture.vm) else { return failed };
        let marker = vm.marker.filter(|(marked, _)| *marked == op).map(|(_, marker)| marker);
        if marker == Some(Marker::Failed) {
            vm.stopped = false;
            return failed;
        }
        if fails || (!vm.alive && marker != Some(Marker::Saved)) {
            vm.marker = Some((op, Marker::Failed));
            return None;
        }
        let unsynced = |writes| File { writes, synced: false };
        match (*stage, marker) {
            (0, Some(Marker::Saved)) => *stage = 3,
            (0, _) => {
                if capture.full || marker.is_some() {
                    vm.changed_pages = vm.memory.clone();
                }
                (vm.marker, vm.stopped) = (Some((op, Marker::Begun)), true);
            }
            (1, _) => {
                self.files.insert(op.layer(Part::Memory), unsynced(mem::take(&mut vm.changed_pages)));
                self.files.insert(op.layer(Part::VmState), unsynced(vm.memory.clone()));
            }
            (2, _) if !self.files.contains_key(&disk) => {
                self.files.insert(disk, unsynced(mem::take(&mut vm.upper)));
                vm.open.push(disk);
            }
            (2, _) => {}
            (3, _) => vm.marker = Some((op, Marker::Saved)),
            (4, _) => vm.stopped = !capture.keep_running,
            _ => {
                for layer in capture.base.capture_layers(op).chain(capture.loose.iter().copied()) {
                    self.files.get_mut(&layer).expect("a new layer is gone").synced = true;
                }
                let vmm = VmmStamp { kind: "simulated".into(), version: String::new(), cpu: String::new() };
                return Some(Command::Captured { sandbox, op, vmm });
            }
        }
        None
    }

    pub(super) fn kill_a_vmm(&mut self, random: &mut Rng) -> Option<(SandboxId, Command)> {
        let (id, vm) = random.choice(&mut self.vms)?;
        vm.alive = false;
        Some((vm.sandbox, lost(random, vm.sandbox, *id)))
    }

    pub(super) fn lose_node(&mut self) {
        self.tasks.clear();
    }

    /// Returns the sandboxes that had a VM.
    pub(super) fn cut_power(&mut self) -> Vec<SandboxId> {
        self.files.retain(|_, file| file.synced);
        mem::take(&mut self.vms).into_values().map(|vm| vm.sandbox).collect()
    }

    /// Follows the table in `executor::adopt`, and checks that the journal accounts for what is found.
    pub(super) fn adopt(&mut self, random: &mut Rng, state: &State) -> Vec<Command> {
        self.perform(Vec::new(), state);
        self.vms
            .retain(|_, vm| vm.alive && state.sandbox(vm.sandbox).is_some_and(|owner| owner.phase.is_live()));
        let saved = state.sandboxes().map(|it| &it.checkpoint).chain(state.snapshots().map(|it| &it.image));
        for layer in saved.flat_map(Image::layers) {
            assert!(self.files.get(&layer).is_some_and(|file| file.synced), "a checkpoint is not durable");
        }
        let live = state.sandboxes().filter(|it| it.phase.is_live()).filter_map(|it| Some((it.id, it.vm?)));
        live.filter(|(_, vm)| !self.vms.contains_key(vm))
            .map(|(sandbox, vm)| lost(random, sandbox, vm))
            .collect()
    }

    pub(super) fn assert_holds_exactly(&self, state: &State) {
        let owned: BTreeSet<_> = state.sandboxes().filter_map(|sandbox| sandbox.vm).collect();
        assert_eq!(self.vms.keys().copied().collect::<BTreeSet<_>>(), owned, "VMs and their owners differ");
        assert!(self.vms.values().all(|vm| vm.alive && !vm.stopped), "a running sandbox does not run");
        assert!(self.files.keys().all(|layer| state.needs(*layer)), "a layer is leaked");
    }
}
