//! Whether a client may start one more guest here.
//!
//! The engine asks between deciding a command and applying it, so a burst cannot overfill the node.
//! Only a decision that starts a guest is looked at: a repeated idempotency key, or a connect to a
//! running sandbox, has no such event. What the node starts for itself, such as a build, counts and
//! is never refused.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use aenv_statemachine::{Actor, Command, Event, Image, SandboxId, State};
use parking_lot::Mutex;

/// What a guest takes of the host as it starts, however large it is.
const STARTING_MIB: u64 = 64;

/// Why a guest was not started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum NoRoom {
    #[error("this node is draining, and starts no sandbox")]
    Draining,
    #[error("a sandbox of {wanted} MiB can never start on this node, whose max_memory_mib is {most}")]
    TooLarge { wanted: u32, most: u64 },
    #[error("this node has no room for {wanted} more: it runs {used} sandboxes, and max_sandboxes is {most}")]
    Sandboxes { wanted: u64, used: u64, most: u64 },
    #[error(
        "this node has no room for {wanted} MiB: its sandboxes have {used}, and max_memory_mib is {most}"
    )]
    Memory { wanted: u64, used: u64, most: u64 },
    #[error(
        "this node has no room for {wanted} more: its host has {spare} MiB left above reserved_memory_mib"
    )]
    Host { wanted: u64, spare: u64 },
}

#[derive(Debug, Default)]
pub(crate) struct Admission {
    most_sandboxes: Option<u32>,
    most_memory_mib: Option<u32>,
    /// What the host has left, less the shares of the guests that were let in. `None` if that is not watched.
    spare_mib: Mutex<Option<u64>>,
    draining: AtomicBool,
    promised: Promised,
}

/// The memory, in MiB, of each sandbox that is about to move here.
type Promised = Arc<Mutex<HashMap<SandboxId, u32>>>;

/// Room for a sandbox from another node, until it is here or this is dropped.
pub(crate) struct Promise(Promised, SandboxId);

impl Drop for Promise {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

impl Admission {
    pub(crate) fn new(most_sandboxes: Option<u32>, most_memory_mib: Option<u32>) -> Self {
        Self { most_sandboxes, most_memory_mib, ..Self::default() }
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.load(SeqCst)
    }

    pub(crate) fn set_draining(&self, draining: bool) {
        self.draining.store(draining, SeqCst);
    }

    /// Notes the memory that the host has left for guests, and how many are on their way.
    pub(crate) fn observe_host(&self, spare_mib: u64, starting: u64) {
        *self.spare_mib.lock() = Some(spare_mib.saturating_sub(starting * STARTING_MIB));
    }

    /// Whether `count` more guests of `memory_mib` each fit. Outside the engine, this is only a forecast.
    pub(crate) fn has_room(&self, state: &State, count: u64, memory_mib: u32) -> Result<(), NoRoom> {
        let (mut used, wanted) = (state.occupancy(), count * u64::from(memory_mib));
        for (_, mib) in self.promised.lock().iter().filter(|(id, _)| state.sandbox(**id).is_none()) {
            (used.active, used.memory_mib) = (used.active + 1, used.memory_mib + u64::from(*mib));
        }
        let passed = |most: Option<u32>, sum| most.map(u64::from).filter(|most| sum > *most);
        let spare = *self.spare_mib.lock();
        if self.is_draining() {
            Err(NoRoom::Draining)
        } else if let Some(most) = passed(self.most_memory_mib, memory_mib.into()) {
            Err(NoRoom::TooLarge { wanted: memory_mib, most })
        } else if let Some(most) = passed(self.most_sandboxes, used.active + count) {
            Err(NoRoom::Sandboxes { wanted: count, used: used.active, most })
        } else if let Some(most) = passed(self.most_memory_mib, used.memory_mib + wanted) {
            Err(NoRoom::Memory { wanted, used: used.memory_mib, most })
        } else if let Some(spare) = spare.filter(|spare| *spare < count * STARTING_MIB) {
            Err(NoRoom::Host { wanted: count, spare })
        } else {
            Ok(())
        }
    }

    /// Keeps room for a sandbox. Its arrival is then never refused.
    pub(crate) fn promise(&self, state: &State, id: SandboxId, memory_mib: u32) -> Result<Promise, NoRoom> {
        self.has_room(state, 1, memory_mib)?;
        self.promised.lock().insert(id, memory_mib);
        Ok(Promise(self.promised.clone(), id))
    }

    /// Whether a command is one that [`Admission::check`] may refuse.
    pub(super) fn governs(actor: &Actor, command: &Command) -> bool {
        *actor != Actor::Node
            && matches!(
                command,
                Command::Create { .. }
                    | Command::Connect { .. }
                    | Command::Resume { .. }
                    | Command::Boot { .. }
                    | Command::Fork { .. }
                    | Command::Spread { .. }
            )
    }

    /// `events` are a decision's, and `state` is yet without them.
    pub(super) fn check(&self, state: &State, events: &[Event]) -> Result<(), NoRoom> {
        let started = events.iter().find_map(|event| started(state, event));
        let elsewhere = match events.get(1) {
            Some(Event::SpreadRequested { moves, .. }) => moves.len() as u64,
            _ => 0,
        };
        let here =
            started.map(|(count, image)| (count.saturating_sub(elsewhere), image)).filter(|it| it.0 > 0);
        let Some((count, image)) = here else { return Ok(()) };
        self.has_room(state, count, image.machine.memory_mib)
            .inspect_err(|_| metrics::counter!("aenv_admission_refusals_total").increment(1))?;
        if let Some(spare) = &mut *self.spare_mib.lock() {
            *spare = spare.saturating_sub(count * STARTING_MIB);
        }
        Ok(())
    }
}

/// How many guests an event asks for, and from what.
fn started<'a>(state: &'a State, event: &'a Event) -> Option<(u64, &'a Image)> {
    Some(match event {
        Event::CreateRequested { image: Some(image), .. } => (1, image),
        Event::CreateRequested { template: Some(template), .. } => (1, &state.snapshot(template.id)?.image),
        Event::ResumeRequested { sandbox, .. } => (1, &state.sandbox(*sandbox)?.checkpoint),
        Event::ForkRequested { sandbox, children, .. } => {
            (children.len() as u64, &state.sandbox(*sandbox)?.checkpoint)
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use aenv_statemachine::{Idempotency, Outcome, PauseCause, Seconds};

    use super::*;
    use crate::{
        engine::{
            EngineError, Reply,
            rig::{MEMORY_MIB, Rig, TTL, create},
        },
        secrets::new_id,
    };

    fn refusal(reply: &Reply) -> Option<NoRoom> {
        if let Err(EngineError::NoRoom(why)) = reply { Some(*why) } else { None }
    }

    #[test]
    fn burst_fills_the_node_exactly_and_journals_nothing_for_the_rest() {
        for admission in [Admission::new(Some(3), None), Admission::new(None, Some(4 * MEMORY_MIB - 1))] {
            let mut rig = Rig::new(admission);
            let replies = rig.ask_all((0..20).map(|_| create(new_id(), None)));
            assert_eq!(replies.iter().filter_map(refusal).count(), 17);
            assert_eq!((rig.state().sandboxes().count(), rig.engine.last().0), (3, 6));
        }
    }

    #[test]
    fn burst_stops_at_what_the_host_has_left_until_it_has_more() {
        let mut rig = Rig::new(Admission::default());
        rig.admission.observe_host(5 * STARTING_MIB, 2);
        let replies = rig.ask_all((0..20).map(|_| create(new_id(), None)));
        assert_eq!(
            Vec::from_iter(replies.iter().filter_map(refusal)),
            [NoRoom::Host { wanted: 1, spare: 0 }; 17]
        );
        rig.admission.observe_host(STARTING_MIB, 0);
        rig.start();
    }

    #[test]
    fn fork_is_refused_whole_and_keeps_room_for_its_children_while_it_captures() {
        let mut rig = Rig::new(Admission::new(Some(3), None));
        let sandbox = rig.start();
        let fork = |count| {
            let children = (0..count).map(|_| new_id()).collect();
            Command::Fork { sandbox, op: new_id(), children, ttl: TTL, allow_paused: false, key: None }
        };
        assert_eq!(refusal(&rig.ask(fork(3))), Some(NoRoom::Sandboxes { wanted: 3, used: 1, most: 3 }));
        let replies = rig.ask_all([fork(2), create(new_id(), None)]);
        assert_eq!(replies.iter().filter_map(refusal).count(), 1);
        assert_eq!(rig.state().sandboxes().count(), 3);
    }

    #[test]
    fn room_that_is_promised_to_another_nodes_sandbox_goes_to_nobody_else() {
        let mut rig = Rig::new(Admission::new(Some(1), None));
        let promise = rig.admission.promise(rig.state(), new_id(), MEMORY_MIB).unwrap();
        assert!(rig.admission.promise(rig.state(), new_id(), MEMORY_MIB).is_err());
        assert!(refusal(&rig.ask(create(new_id(), None))).is_some());
        drop(promise);
        rig.start();
    }

    #[test]
    fn draining_node_answers_repeats_and_winds_down_but_starts_guests_only_for_itself() {
        let mut rig = Rig::new(Admission::default());
        let key = || Some(Idempotency { key: "k".into(), fingerprint: [0; 32] });
        let sandbox = new_id();
        let first = rig.ask(create(sandbox, key())).unwrap();
        rig.admission.set_draining(true);
        assert_eq!(rig.ask(create(new_id(), key())).unwrap(), first);
        assert_eq!(refusal(&rig.ask(create(new_id(), None))), Some(NoRoom::Draining));

        let connect = || Command::Connect { sandbox, op: new_id(), ttl: Seconds(9999) };
        assert!(matches!(rig.ask(connect()), Ok(Outcome::Running(_))));
        rig.ask(Command::Snapshot { sandbox, op: new_id(), name: None, key: None }).unwrap();
        rig.ask(Command::Pause { sandbox, op: new_id(), cause: PauseCause::Requested }).unwrap();
        let resume = || Command::Resume { sandbox, op: new_id(), ttl: TTL };
        for wake in [connect(), resume(), Command::Boot { sandbox, op: new_id(), ttl: TTL }] {
            assert_eq!(refusal(&rig.ask(wake)), Some(NoRoom::Draining));
        }
        rig.ask_as(&Actor::Node, [resume()]).remove(0).unwrap();
        rig.ask(Command::Kill { sandbox, op: new_id() }).unwrap();
    }
}
