//! The one scheduler: it hands out the step that each lane owes, fires its timer, and has whatever
//! fails wait. It knows no resource, and looks only at lanes that have been touched.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use aenv_statemachine::{Backoff, Effect, Lane, Live, Owed, Retry, Timestamp};
use tokio_util::sync::CancellationToken;

/// A step for an executor. Its lane gets no other until the engine has heard how it went.
pub(crate) struct Task {
    pub(crate) lane: Lane,
    /// How many attempts have failed in a row.
    pub(crate) failures: u32,
    /// Cancelled when the state no longer wants the step.
    pub(crate) unwanted: CancellationToken,
    /// Cancelled when a request, or the node's end, has to wait for the step's end.
    pub(crate) awaited: CancellationToken,
}

#[derive(Default)]
struct Slot {
    step: Option<CancellationToken>,
    awaited: CancellationToken,
    /// Whether that step winds up work that was cut short, and so is not cut short itself.
    winds_up: bool,
    step_failed: Option<(u32, Backoff)>,
    /// Whether its timer has fired, and is yet to be decided.
    is_firing: bool,
    timer_failed: Option<Backoff>,
    alarm: Option<Timestamp>,
}

#[derive(Default)]
pub(super) struct Scheduler {
    /// Of the lanes that have a step under way, or something to wait for.
    slots: BTreeMap<Lane, Slot>,
    alarms: BTreeSet<(Timestamp, Lane)>,
    touched: BTreeSet<Lane>,
    steps: usize,
    now: Timestamp,
}

impl Scheduler {
    pub(super) fn touch(&mut self, mut lanes: BTreeSet<Lane>) {
        self.touched.append(&mut lanes);
    }

    /// Tells the lane's step that a request waits for it.
    pub(super) fn hurry(&self, lane: Lane) {
        self.slots.get(&lane).inspect(|slot| slot.awaited.cancel());
    }

    pub(super) fn hurry_all(&self) {
        self.slots.values().for_each(|slot| slot.awaited.cancel());
    }

    pub(super) fn next_alarm(&self) -> Option<Timestamp> {
        self.alarms.first().map(|(at, _)| *at)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.steps == 0
    }

    /// The lanes whose timers are due.
    pub(super) fn fire(&mut self, live: &Live, now: Timestamp) -> Vec<Lane> {
        // A clock that was set back brings waits to their ends.
        if now < mem::replace(&mut self.now, now) {
            self.touched.extend(live.lanes());
        }
        let mut due = Vec::new();
        while let Some(&(_, lane)) = self.alarms.first().filter(|(at, _)| *at <= now) {
            self.alarms.pop_first();
            self.touched.insert(lane);
            let slot = self.slots.entry(lane).or_default();
            slot.alarm = None;
            if slot.timer(live, lane, now).is_some_and(|at| at <= now) {
                slot.is_firing = true;
                due.push(lane);
            }
        }
        due
    }

    pub(super) fn timer_ended(&mut self, lane: Lane, has_failed: bool, now: Timestamp) {
        let slot = self.slots.entry(lane).or_default();
        slot.is_firing = false;
        slot.timer_failed = has_failed.then(|| Retry::STEP.back_off(slot.timer_failed, now));
        self.touched.insert(lane);
    }

    pub(super) fn step_ended(&mut self, lane: Lane, has_failed: bool, now: Timestamp) {
        let slot = self.slots.entry(lane).or_default();
        self.steps -= usize::from(slot.step.take().is_some());
        let (failures, last) = slot.step_failed.unzip();
        slot.step_failed = has_failed.then(|| (failures.unwrap_or(0) + 1, Retry::STEP.back_off(last, now)));
        self.touched.insert(lane);
    }

    /// The steps that can begin, now that `live` is durable.
    pub(super) fn plan(&mut self, live: &Live, now: Timestamp) -> Vec<(Task, Effect)> {
        let mut tasks = Vec::new();
        for lane in mem::take(&mut self.touched) {
            let slot = self.slots.entry(lane).or_default();
            let mut again = None;
            match (&slot.step, slot.step_failed) {
                (Some(step), _) if !slot.winds_up && !live.wants(lane) => step.cancel(),
                (Some(_), _) => {}
                (None, failed) => match (live.owed(lane, now), failed) {
                    (None, _) => slot.step_failed = None,
                    (Some(_), Some((_, wait))) if !wait.is_over(now) => again = Some(wait.until),
                    (Some(Owed::At(at)), _) => again = Some(at),
                    (Some(Owed::Now(effect)), _) => {
                        let unwanted = slot.step.insert(CancellationToken::new()).clone();
                        slot.awaited = CancellationToken::new();
                        let (failures, awaited) = (failed.map_or(0, |it| it.0), slot.awaited.clone());
                        tasks.push((Task { lane, failures, unwanted, awaited }, effect));
                        (slot.winds_up, self.steps) = (!live.wants(lane), self.steps + 1);
                    }
                },
            }
            let alarm = slot.timer(live, lane, now).into_iter().chain(again).min();
            if slot.alarm != alarm {
                mem::replace(&mut slot.alarm, alarm).inspect(|at| _ = self.alarms.remove(&(*at, lane)));
                self.alarms.extend(alarm.map(|at| (at, lane)));
            }
            if alarm.is_none() && slot.step.is_none() && !slot.is_firing {
                self.slots.remove(&lane);
            }
        }
        tasks
    }

    /// No lane may have a step or a timer that nothing will look at in time.
    #[cfg(test)]
    pub(super) fn assert_follows(&self, live: &Live, now: Timestamp) {
        let idle = Slot::default();
        for lane in live.lanes() {
            let slot = self.slots.get(&lane).unwrap_or(&idle);
            let rings_by = |at: Timestamp| slot.alarm.is_some_and(|alarm| alarm <= at.max(now));
            assert!(slot.timer(live, lane, now).is_none_or(rings_by), "the timer of {lane:?} is forgotten");
            let rested = slot.step_failed.map_or(now, |(_, it)| it.end(now));
            let is_served = match (&slot.step, live.owed(lane, now)) {
                (Some(step), _) => live.wants(lane) || slot.winds_up || step.is_cancelled(),
                (None, Some(Owed::Now(_))) => rings_by(rested),
                (None, Some(Owed::At(at))) => rings_by(at.max(rested)),
                (None, None) => true,
            };
            assert!(is_served, "the step of {lane:?} is forgotten");
        }
    }
}

impl Slot {
    fn timer(&self, live: &Live, lane: Lane, now: Timestamp) -> Option<Timestamp> {
        let due = live.due(lane, now).filter(|_| !self.is_firing)?;
        Some(self.timer_failed.map_or(due, |it| it.end(now).max(due)))
    }
}

#[cfg(test)]
mod tests {
    use aenv_statemachine::{OnTimeout, PauseCause, SandboxCommand};

    use super::{
        super::{Origin, Request, rig},
        *,
    };
    use crate::secrets::new_id;

    #[test]
    fn an_expiry_is_awaited_only_by_the_nodes_end_and_an_overdue_pause_by_its_caller() {
        let (mut rig, asked, abandoned) = (rig::Rig::new(), new_id(), new_id());
        for sandbox in [asked, abandoned] {
            let mut create = rig::create(sandbox, None);
            if let SandboxCommand::Create { spec, .. } = &mut create {
                spec.on_timeout = OnTimeout::Pause;
            }
            rig.ask(create).unwrap();
        }
        let (op, cause, late) = (new_id(), PauseCause::Requested, Timestamp(1 << 20));
        let pause = SandboxCommand::Pause { sandbox: asked, op, cause, disk_only: false };
        let tasks =
            rig.engine.step(late, new_id, vec![Request::of_node(Origin::Caller(()), pause.into())]).tasks;
        let is_awaited = |sandbox| {
            tasks.iter().find(|(it, _)| it.lane == Lane::Sandbox(sandbox)).unwrap().0.awaited.is_cancelled()
        };
        assert!(is_awaited(asked) && !is_awaited(abandoned));
        rig.engine.is_finishing = true;
        rig.tick(late);
        assert!(is_awaited(abandoned));
    }
}
