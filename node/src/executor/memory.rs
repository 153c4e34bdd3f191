//! Watching the host's memory: holding guests still at once, and telling the reducer what they use.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use aenv_statemachine::{HostCommand, Room, SandboxId, Usage};
use aenv_vmm::{Brake, Identity, Reading};

use super::{Executor, Vm};
use crate::secrets::new_id;

const REPORT_EVERY: Duration = Duration::from_millis(250);
/// A guest is busy if over this time it has grown by a MiB, or had a 32nd of a processor.
const ACTIVITY_WINDOW: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    cpu: Duration,
    private_mib: u64,
    is_busy: bool,
}

pub(super) fn room(reading: Reading) -> Room {
    Room { free: reading.room, margin: reading.margin(), total: reading.budget }
}

impl Executor {
    /// On two threads of their own until the engine ends, so that neither a task nor a lock of the state's delays a hold.
    pub(crate) fn watch_memory(self: &Arc<Self>) -> io::Result<()> {
        #[cfg(feature = "simulated")]
        if self.host.is_simulated() {
            return Ok(());
        }
        for (name, work) in [("brake", Self::brake as fn(&Self)), ("memory", Self::report_memory)] {
            let this = self.clone();
            thread::Builder::new().name(name.into()).spawn(move || work(&this))?;
        }
        Ok(())
    }

    pub(crate) fn memory(&self) -> Option<Reading> {
        self.confinement.gauge.read()
    }

    fn watched(&self) -> Vec<Arc<Vm>> {
        self.vms.lock().values().cloned().collect()
    }

    fn brake(&self) {
        let mut brake = Brake::default();
        while !self.engine.has_ended() {
            let reading = self.memory();
            if let Some(reading) = reading.filter(|it| brake.is_needed(*it)) {
                let mut running = self.watched();
                running.retain(|vm| vm.should_run());
                let holds = brake.holds(reading, &Vec::from_iter(running.iter().map(|vm| &vm.process)));
                running.iter().zip(holds).for_each(|(vm, is_held)| vm.hold(is_held));
            }
            thread::sleep(reading.unwrap_or_default().next_look());
        }
    }

    fn report_memory(&self) {
        let mut samples = HashMap::new();
        while !self.engine.has_ended() {
            if let Some(reading) = self.memory() {
                let room = room(reading);
                *self.idling.room.lock() = Some(room);
                let spare_mib = reading.available.saturating_sub(reading.reserved).min(room.spare());
                self.engine.report(HostCommand::Observe { spare_mib, starting: self.starting.len() as u64 });
                if room.is_short() || self.engine.state().has_sleepers() {
                    let guests = self.measure(&mut samples);
                    self.engine.report(HostCommand::Rebalance { room, guests, seed: new_id() });
                } else {
                    samples = HashMap::new();
                }
            }
            thread::sleep(REPORT_EVERY);
        }
    }

    fn measure(&self, samples: &mut HashMap<Identity, Sample>) -> BTreeMap<SandboxId, Usage> {
        let (before, at) = (std::mem::take(samples), Instant::now());
        let measure = |vm: Arc<Vm>| {
            let (private_mib, is_held) = (vm.process.private_kib()? >> 10, vm.is_held());
            let sample = match before.get(&vm.process.identity) {
                Some(last) if at - last.at < ACTIVITY_WINDOW => *last,
                last => {
                    let cpu = vm.process.cpu_time()?;
                    let has_worked = |last: &Sample| {
                        private_mib > last.private_mib + 1
                            || cpu.saturating_sub(last.cpu) > (at - last.at) / 32
                    };
                    Sample { at, cpu, private_mib, is_busy: is_held || last.is_none_or(has_worked) }
                }
            };
            samples.insert(vm.process.identity.clone(), sample);
            Some((vm.manifest.sandbox()?, Usage { private_mib, is_busy: sample.is_busy || is_held, is_held }))
        };
        self.watched().into_iter().filter_map(measure).collect()
    }
}
