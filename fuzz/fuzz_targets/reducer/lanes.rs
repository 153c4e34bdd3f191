//! The steps of commits, builds and moves, and sandboxes that come back to this node.

use aenv_statemachine::*;

use crate::{World, pick, step::Pick};

impl World {
    pub fn tick(&mut self) {
        for lane in Vec::from_iter(self.live.lanes()) {
            let seed = self.id();
            self.submit(Command::Timer { lane, seed });
        }
    }

    pub fn perform(&mut self, failing: Option<Pick>) {
        let lanes = Vec::from_iter(self.live.lanes().filter(|lane| !matches!(lane, Lane::Sandbox(_))));
        for &lane in &lanes {
            if let Some(Owed::Now(effect)) = self.live.owed(lane, self.now) {
                self.effects.push(effect.clone());
                self.conclude(effect, failing.and_then(|n| pick(&lanes, n)) == Some(lane));
            }
        }
    }

    pub fn conclude(&mut self, effect: Effect, has_failed: bool) {
        let failure =
            has_failed.then(|| Failure { kind: FailureKind::Unreachable, message: "failed".into() });
        let report: Command = match effect {
            Effect::Sandbox(_) => return,
            Effect::Unlink(layers) => HostCommand::Unlinked { layers }.into(),
            Effect::Compact(sandbox, it) => {
                HostCommand::CompactionEnded { sandbox, part: it.part, has_failed }.into()
            }
            Effect::Pack(op, _) => aenv_statemachine::PackCommand::Packed { op }.into(),
            Effect::Evict(round) => HostCommand::Evicted { round }.into(),
            Effect::Commit(CommitEffect::Connect) => {
                CommitCommand::Connected { repository: has_failed.to_string() }.into()
            }
            Effect::Commit(CommitEffect::Commit(it)) if has_failed => {
                CommitCommand::CommitFailed { snapshot: it.id, is_permanent: it.name.is_some() }.into()
            }
            Effect::Commit(CommitEffect::Commit(it)) => CommitCommand::Committed { snapshot: it.id }.into(),
            Effect::Commit(CommitEffect::Withdraw(all)) => {
                CommitCommand::Withdrawn { snapshots: all[has_failed.into()..].into() }.into()
            }
            Effect::Commit(CommitEffect::Sweep { round, .. }) => CommitCommand::Swept { round }.into(),
            Effect::Build(BuildEffect::Run { build, .. }) if !has_failed => {
                let product = Product::new(
                    self.snapshots.last().copied().unwrap_or(0.into()),
                    Context::default(),
                    None,
                );
                BuildCommand::Finish { build, seed: self.id(), product }.into()
            }
            Effect::Build(BuildEffect::Run { build, .. } | BuildEffect::GiveUp { build, .. }) => {
                BuildCommand::Fail { build, step: None, message: "failed".into() }.into()
            }
            Effect::Build(BuildEffect::Tidy { round, steps }) => {
                BuildCommand::Tidied { round, unused: steps }.into()
            }
            Effect::Move(MoveEffect::Offer { op, passport, .. }) => {
                MoveCommand::Offered { sandbox: passport.sandbox, op, refusal: failure }.into()
            }
            Effect::Move(MoveEffect::Pack { op, ahead, .. }) => {
                MoveCommand::Packed { op, ahead, failure }.into()
            }
            Effect::Move(MoveEffect::Deliver { op, passport, .. }) => {
                self.departures.extend(self.live.departure(passport.sandbox).map(|(_, it)| it.clone()));
                MoveCommand::Confirmed { sandbox: passport.sandbox, op, failure }.into()
            }
            Effect::Move(MoveEffect::Discard { op, .. }) => MoveCommand::Cleared { op }.into(),
        };
        self.submit(report);
    }

    pub fn come_back(&mut self, n: Pick, share: bool) -> Option<MoveCommand> {
        let unconfirmed = self.live.moves().filter_map(|it| it.departure.as_deref().cloned());
        let all = Vec::from_iter(self.departures.iter().cloned().chain(unconfirmed));
        let Departure { serial, mut passport, mut image } = pick(&all, n)?;
        // The other node has started it, if it was a fork's child.
        if matches!(passport.afterwards, Afterwards::Start(_)) {
            passport.afterwards = Afterwards::Resume;
        }
        passport.epoch += 1;
        let shared = image.layers().filter(|_| share).collect();
        let disks = image.disks.iter_mut().flat_map(|disk| &mut disk.layers);
        let memory = image.memory.iter_mut().flat_map(|it| it.layers.iter_mut().chain([&mut it.vm_state]));
        disks.chain(memory).filter(|_| !share).for_each(|layer| layer.op = self.id());
        let release = Release { from: "other".into(), serial, confirmed_below: 0 };
        Some(MoveCommand::Arrive {
            op: self.id(),
            arrival: Box::new(Arrival { release, passport, image }),
            shared,
        })
    }
}
