//! A simulated host: VMs and layer files that outlive the node, moved one small step at a time.
//!
//! A guest's every write goes to both its memory and its disk. Its VMM, like Firecracker, forgets
//! which pages changed as soon as it is asked for them. So a restored guest whose memory, disk and
//! past do not agree has lost a layer, or has layers from two instants.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use aenv_statemachine::{
    Capture, Disk, EndReason, Failure, FailureKind, Image, Launch, LayerId, Machine, Memory, OpId, Part,
    Sandbox, SandboxCommand, SandboxId, State, VmId, VmmStamp,
};
use fastrand::Rng;

type Writes = BTreeSet<u32>;

struct File {
    writes: Writes,
    synced: bool,
    /// What it cannot be read without, once it is packed.
    bases: Vec<LayerId>,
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

#[derive(Default)]
pub(super) struct Host {
    files: BTreeMap<LayerId, File>,
    /// The files that were put in place for the journal to name. The next node clears up those that it has not.
    incoming: Vec<LayerId>,
    /// Those of them that a journal which failed may have all the same.
    doubtful: Vec<LayerId>,
    vms: BTreeMap<VmId, Vm>,
}

/// What is known of the guests, wherever they run.
#[derive(Default)]
pub(super) struct Guests {
    last_write: BTreeMap<SandboxId, u32>,
    /// Sandboxes that a client has asked to rewind, which may come back older than they were.
    rewound: BTreeSet<SandboxId>,
    writes: u32,
    pub(super) restores: u64,
}

impl Guests {
    pub(super) fn allow_rewind(&mut self, sandbox: SandboxId) {
        self.rewound.insert(sandbox);
    }
}

/// An image as a repository has it: its disk, and perhaps its memory and its VMM's state.
pub(super) struct Contents(Writes, Option<(Writes, Writes)>);

pub(super) fn failure() -> Failure {
    Failure { kind: FailureKind::Internal, message: "injected".into() }
}

fn stamp() -> VmmStamp {
    VmmStamp {
        kind: format!("simulated{}", VmmStamp::WITH_MODULES),
        version: String::new(),
        cpu: String::new(),
    }
}

fn lost(random: &mut Rng, sandbox: SandboxId, vm: VmId) -> SandboxCommand {
    SandboxCommand::VmLost {
        sandbox,
        vm,
        op: random.u128(..).into(),
        reason: EndReason::VmCrashed,
        detail: None,
    }
}

impl Host {
    /// An image with no layers, which boots to an empty guest.
    pub(super) fn blank_image() -> Image {
        let disks = vec![Disk { bytes: 512, layers: Vec::new() }];
        Image { machine: Machine { vcpus: 1, memory_mib: 128 }, disks, memory: None }
    }

    /// Lets traffic reach the VMs that now run.
    pub(super) fn let_traffic_in(&mut self, state: &State) {
        for (id, vm) in &mut self.vms {
            let owner =
                state.sandbox(vm.sandbox).filter(|owner| owner.vm == Some(*id)).expect("a VM has no owner");
            vm.in_use |= owner.has_guest();
        }
    }

    pub(super) fn run_guests(&mut self, random: &mut Rng, guests: &mut Guests) {
        for vm in self.vms.values_mut().filter(|vm| vm.alive && vm.in_use && !vm.stopped && random.bool()) {
            guests.writes += 1;
            guests.last_write.insert(vm.sandbox, guests.writes);
            for place in [&mut vm.memory, &mut vm.changed_pages, &mut vm.upper] {
                place.insert(guests.writes);
            }
        }
    }

    pub(super) fn release(&mut self, vm: VmId) -> Option<()> {
        self.vms.remove(&vm).map(drop)
    }

    pub(super) fn unlink(&mut self, layers: &[LayerId]) {
        assert!(
            self.vms.values().all(|vm| !vm.open.iter().any(|it| layers.contains(it))),
            "an open layer goes"
        );
        self.files.retain(|layer, _| !layers.contains(layer));
        let open = self.vms.values().flat_map(|vm| &vm.open).filter(|it| self.files.contains_key(it));
        assert!(self.is_whole(open), "the base of an open layer goes");
    }

    /// Whether these files are there, and their bases too, which a power cut must not take.
    fn is_whole<'a>(&'a self, layers: impl IntoIterator<Item = &'a LayerId>) -> bool {
        let (mut unseen, mut seen) = (Vec::from_iter(layers), BTreeSet::new());
        while let Some(layer) = unseen.pop() {
            let Some(file) = self.files.get(layer) else { return false };
            unseen.extend(file.bases.iter().filter(|base| seen.insert(*base)));
        }
        seen.into_iter().all(|base| self.files[base].synced)
    }

    pub(super) fn is_packed(&self, layer: LayerId) -> bool {
        self.files.get(&layer).is_some_and(|file| !file.bases.is_empty())
    }

    pub(super) fn pack(&mut self, layer: LayerId, bases: Vec<LayerId>) {
        self.files.entry(layer).and_modify(|file| file.bases = bases);
    }

    fn try_read(&self, layers: &[LayerId]) -> Option<Writes> {
        self.is_whole(layers).then_some(())?;
        layers.iter().try_fold(Writes::new(), |all, layer| Some(&all | &self.files.get(layer)?.writes))
    }

    fn read(&self, layers: &[LayerId]) -> Writes {
        self.try_read(layers).expect("a needed layer is gone")
    }

    fn add(&mut self, layer: LayerId, writes: &Writes) -> LayerId {
        self.files.insert(layer, File { writes: writes.clone(), synced: true, bases: Vec::new() });
        self.incoming.push(layer);
        layer
    }

    /// Nothing, if one of its files has gone.
    pub(super) fn export(&self, image: &Image) -> Option<Contents> {
        let saved = |it: &Memory| self.try_read(&it.layers).zip(self.try_read(&[it.vm_state]));
        Some(Contents(
            self.try_read(&image.disks[0].layers)?,
            image.memory.as_ref().map_or(Some(None), |it| saved(it).map(Some))?,
        ))
    }

    pub(super) fn import(&mut self, Contents(disk, memory): &Contents, op: OpId) -> Image {
        let mut image = Self::blank_image();
        image.disks[0].layers.push(self.add(op.layer(Part::Disk(0)), disk));
        image.memory = memory.as_ref().map(|(pages, state)| Memory {
            layers: vec![
                self.add(op.modules_layer(), &Writes::new()),
                self.add(op.layer(Part::Memory), pages),
            ],
            vm_state: self.add(op.layer(Part::VmState), state),
            vmm: stamp(),
        });
        image
    }

    /// It fails for a sandbox whose latest layers have gone with its VM, in a power cut.
    pub(super) fn merge(&mut self, run: &[LayerId], merged: LayerId) -> Option<LayerId> {
        Some(self.add(merged, &self.try_read(run)?))
    }

    pub(super) fn discard(&mut self, layers: Vec<LayerId>, is_doubtful: bool) {
        if is_doubtful { self.doubtful.extend(layers) } else { self.unlink(&layers) }
    }

    /// Has a sandbox's VM read its disk's present chain.
    pub(super) fn rebase(&mut self, sandbox: &Sandbox) -> Option<VmId> {
        let open = &mut self.vms.get_mut(&sandbox.vm?)?.open;
        open.retain(|it| it.part != Part::Disk(0) || Some(it.op) == sandbox.phase.op());
        open.extend(sandbox.disk_chain(0));
        sandbox.vm
    }

    pub(super) fn launch(
        &mut self,
        launch: &Launch,
        stage: u8,
        fails: bool,
        guests: &mut Guests,
    ) -> Option<SandboxCommand> {
        let Launch { sandbox, vm, ref image, .. } = *launch;
        if stage > 0 {
            if fails || !self.vms[&vm].alive {
                self.vms.remove(&vm);
                return Some(SandboxCommand::LaunchFailed { sandbox, vm, failure: failure() });
            }
            return Some(SandboxCommand::Launched { sandbox, vm });
        }
        assert!(self.vms.values().all(|other| other.sandbox != sandbox), "a sandbox has two VMs");
        let disk = self.read(&image.disks[0].layers);
        if let Some(memory) = &image.memory {
            let when_saved = self.read(&[memory.vm_state]);
            assert_eq!(self.read(&memory.layers), when_saved, "the guest's memory is corrupt");
            assert_eq!(disk, when_saved, "the guest's disk is corrupt");
            guests.restores += 1;
        }
        if let Some(last) = guests.last_write.get(&sandbox).filter(|_| !guests.rewound.contains(&sandbox)) {
            assert!(disk.contains(last), "the guest lost writes in a pause or a move");
        }
        let open = image.layers().filter(|layer| layer.part != Part::VmState).collect();
        let (changed_pages, upper) =
            (if image.memory.is_some() { Writes::new() } else { disk.clone() }, Writes::new());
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
    pub(super) fn capture(
        &mut self,
        capture: &Capture,
        stage: &mut u8,
        fails: bool,
    ) -> Option<SandboxCommand> {
        let Capture { sandbox, op, .. } = *capture;
        let disk = op.layer(Part::Disk(0));
        let sealed = Vec::from_iter(self.files.contains_key(&disk).then_some(disk));
        let failed = Some(SandboxCommand::CaptureFailed { sandbox, op, failure: failure(), sealed });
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
        let unsynced = |writes| File { writes, synced: false, bases: Vec::new() };
        match (*stage, marker) {
            (0, Some(Marker::Saved)) => *stage = 3,
            (0, _) => {
                if (capture.full || marker.is_some()) && !capture.disk_only {
                    vm.changed_pages = vm.memory.clone();
                }
                (vm.marker, vm.stopped) = (Some((op, Marker::Begun)), true);
            }
            (1, _) if capture.disk_only => {}
            (1, _) => {
                self.files.extend(
                    capture.base.memory.is_none().then(|| (op.modules_layer(), unsynced(Writes::new()))),
                );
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
                let modules = capture.base.memory.is_none().then(|| op.modules_layer());
                let new = capture
                    .base
                    .capture_layers(op)
                    .chain(modules)
                    .filter(|it| !capture.disk_only || *it == disk);
                for layer in new.chain(capture.loose.iter().copied()) {
                    self.files.get_mut(&layer).expect("a new layer is gone").synced = true;
                }
                return Some(SandboxCommand::Captured { sandbox, op, vmm: stamp() });
            }
        }
        None
    }

    pub(super) fn kill_a_vmm(&mut self, random: &mut Rng) -> Option<SandboxCommand> {
        let (id, vm) = random.choice(&mut self.vms)?;
        vm.alive = false;
        Some(lost(random, vm.sandbox, *id))
    }

    /// Returns the sandboxes that had a VM.
    pub(super) fn cut_power(&mut self) -> Vec<SandboxId> {
        self.files.retain(|_, file| file.synced);
        mem::take(&mut self.vms).into_values().map(|vm| vm.sandbox).collect()
    }

    /// Follows the table in `executor::adopt`, and checks that the journal accounts for what is found.
    pub(super) fn adopt(&mut self, random: &mut Rng, state: &State) -> Vec<SandboxCommand> {
        self.let_traffic_in(state);
        self.doubtful.clear();
        mem::take(&mut self.incoming)
            .iter()
            .filter(|it| !state.needs(**it))
            .for_each(|it| drop(self.files.remove(it)));
        self.vms.retain(|_, vm| vm.alive && state.sandbox(vm.sandbox).is_some_and(Sandbox::has_guest));
        let saved = state.sandboxes().map(|it| &it.checkpoint).chain(state.snapshots().map(|it| &it.image));
        for layer in saved.flat_map(Image::layers) {
            assert!(self.files.get(&layer).is_some_and(|file| file.synced), "a checkpoint is not durable");
            assert!(self.is_whole([&layer]), "a checkpoint has lost a base");
        }
        let live = state.sandboxes().filter(|it| it.has_guest()).filter_map(|it| Some((it.id, it.vm?)));
        live.filter(|(_, vm)| !self.vms.contains_key(vm))
            .map(|(sandbox, vm)| lost(random, sandbox, vm))
            .collect()
    }

    pub(super) fn assert_holds_exactly(&self, state: &State) {
        let owned: BTreeSet<_> = state.sandboxes().filter_map(|sandbox| sandbox.vm).collect();
        assert!(state.sandboxes().all(|it| !it.asleep), "a sandbox sleeps on a host with plenty of memory");
        assert_eq!(self.vms.keys().copied().collect::<BTreeSet<_>>(), owned, "VMs and their owners differ");
        assert!(self.vms.values().all(|vm| vm.alive && !vm.stopped), "a running sandbox does not run");
        assert!(
            self.files.keys().all(|layer| state.needs(*layer) || self.doubtful.contains(layer)),
            "a layer is leaked"
        );
    }
}
