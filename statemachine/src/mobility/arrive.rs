//! The target's side of a move: take each release once, however late or often it is delivered.
//!
//! The sandbox cannot be the memory of that, since it may have ended or moved on. Serials are, and
//! each release says below which serial the source needs no answer, so the memory stays small.

use std::collections::BTreeSet;

use rkyv::{Archive, Deserialize, Serialize};

use super::{Afterwards, Passport, Release, leave};
use crate::{
    Decision, Event, Image, LayerId, OpId, Phase, Refusal, State, Timestamp, reducer::Finished,
    sandbox::create,
};

/// A sandbox as it comes in.
#[derive(Archive, Serialize, Deserialize, serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// What its last owner did.
    #[serde(flatten)]
    pub release: Release,
    /// What goes with it, with its environment sealed by this node.
    #[serde(flatten)]
    pub passport: Passport,
    /// Its layers here.
    pub image: Image,
}

/// The releases of one node that have been taken.
#[derive(Archive, Serialize, Deserialize, serde::Serialize, Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Taken {
    all_below: u64,
    others: BTreeSet<u64>,
}

/// Of the image's layers, those in `shared` are ones that this node holds. The rest are new.
pub(crate) fn decide(
    state: &State,
    op: OpId,
    arrival: Box<Arrival>,
    shared: &[LayerId],
) -> Result<Decision, Refusal> {
    if state.has_taken(&arrival.release) {
        return Ok(Decision::done([]));
    }
    let sandbox = arrival.passport.sandbox;
    let is_usable =
        |layer| if shared.contains(&layer) { state.needs(layer) } else { !state.knows_layer(layer) };
    let is_known =
        |it: &super::Move| it.departure.as_ref().is_none_or(|it| it.passport.epoch >= arrival.passport.epoch);
    if state.sandbox(sandbox).is_some()
        || state.move_of(sandbox).is_some_and(is_known)
        || !arrival.image.layers().all(is_usable)
    {
        return Err(Refusal::BadIds);
    }
    // A sandbox that comes back has evidently got to where it was sent.
    let confirmed = state.move_of(sandbox).and_then(|it| leave::decide_confirm(state, sandbox, it.op, None));
    Ok(Decision::done(Vec::from_iter([Event::MovedIn { op, arrival }].into_iter().chain(confirmed))))
}

pub(crate) fn moved_in(state: &mut State, at: Timestamp, op: OpId, arrival: &Arrival) -> Finished {
    let Arrival { release, passport, image } = arrival;
    let taken = state.stored.mobility.taken.entry(release.from.clone()).or_default();
    taken.all_below = taken.all_below.max(release.confirmed_below);
    taken.others.insert(release.serial);
    taken.others = taken.others.split_off(&taken.all_below);

    let Passport { sandbox: id, template, spec, .. } = passport.clone();
    let mut sandbox = create::without_vm(id, passport.created_at, template, spec, image.clone());
    (sandbox.deadline, sandbox.paused_at, sandbox.saved) = (passport.deadline, passport.paused_at, true);
    match passport.afterwards {
        Afterwards::Rest => _ = sandbox.paused_at.get_or_insert(at),
        Afterwards::Resume => sandbox.run_on(at, op),
        Afterwards::Start(ttl) => {
            (sandbox.phase, sandbox.vm) = (Phase::Creating { op, ttl }, Some(op.vm()));
            sandbox.deadline = at + ttl;
        }
    }
    state.insert_sandbox(sandbox);
    state.stored.mobility.epochs.insert(id, passport.epoch);
    None
}

impl State {
    /// Whether this node has journalled the arrival that a release names.
    pub fn has_taken(&self, release: &Release) -> bool {
        let taken = self.stored.mobility.taken.get(&release.from);
        taken.is_some_and(|it| release.serial < it.all_below || it.others.contains(&release.serial))
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    /// Releases a sandbox from node `a`, and gives the message to its target.
    fn send(from: &mut World, sandbox: SandboxId) -> (OpId, Release, Departure) {
        let op = from.hold(sandbox, "b");
        from.finish(Command::Release { sandbox, op });
        (op, from.state.release_of(sandbox, "a").unwrap(), from.state.departure(sandbox).unwrap().1.clone())
    }

    #[test]
    fn running_sandbox_runs_on_with_all_it_had_whatever_the_clocks_say() {
        let (mut a, mut b) = (World::new(), World::numbered(1));
        a.spec.metadata.insert("run".into(), "7".into());
        (a.spec.offline, a.spec.retention) = (true, Some(Seconds(5000)));
        let sandbox = a.create();
        let before = a.sandbox(sandbox).clone();
        (a.now, b.now) = (a.now + Seconds(100), Timestamp(5));
        let (_, release, departure) = send(&mut a, sandbox);
        let arrive = b.arrive_command(&release, &departure);
        b.finish(arrive);
        let after = b.sandbox(sandbox);
        assert_eq!((&after.phase, after.deadline), (&Phase::Running, b.now + Seconds(200)));
        assert_eq!((&after.spec, after.created_at), (&before.spec, before.created_at));
        assert_eq!((after.summary(), b.state.epoch(sandbox)), (before.summary(), 1));
    }

    #[test]
    fn retention_of_a_paused_sandbox_goes_on_counting() {
        let (mut a, mut b) = (World::new(), World::numbered(1));
        a.spec.retention = Some(Seconds(5000));
        let sandbox = a.create_paused();
        let kept_until = a.sandbox(sandbox).kept_until();
        let (_, release, departure) = send(&mut a, sandbox);
        b.now = b.now + Seconds(100);
        let arrive = b.arrive_command(&release, &departure);
        b.finish(arrive);
        assert_eq!((b.sandbox(sandbox).kept_until(), b.state.next_due()), (kept_until, kept_until));
    }

    #[test]
    fn late_repeat_revives_nothing_and_old_releases_take_no_room() {
        let (mut a, mut b) = (World::new(), World::numbered(1));
        let mut sent = Vec::new();
        for _ in 0..5 {
            let sandbox = a.create();
            let (op, release, departure) = send(&mut a, sandbox);
            let arrive = b.arrive_command(&release, &departure);
            b.finish(arrive);
            b.kill(sandbox);
            a.finish(Command::Confirmed { sandbox, op, failure: None });
            sent.push((release, departure));
        }
        let before = b.state.clone();
        for (release, departure) in sent {
            let arrive = b.arrive_command(&release, &departure);
            assert_eq!(b.finish(arrive), Outcome::Done);
        }
        assert_eq!(b.state, before);
        assert_eq!(b.state.stored.mobility.taken["a"].others.len(), 1);
    }
}
