//! The starts that wait for room, oldest first. One that fits passes those that do not.

use std::collections::VecDeque;

use aenv_statemachine::{Live, NoRoom, Timestamp};

use super::{Origin, Request};

const MOST_WAITING: usize = 1024;

pub(super) struct Starts<C> {
    queue: VecDeque<(Request<C>, NoRoom)>,
    /// So many at the front are known to keep waiting, until the state or the time changes.
    checked: usize,
}

impl<C> Request<C> {
    fn keeps_waiting(&self, why: &NoRoom, live: &Live, now: Timestamp) -> bool {
        self.patience.is_some_and(|it| !it.is_over(now)) && live.keeps_waiting(&self.command, why)
    }

    fn waits_until(&self) -> Option<Timestamp> {
        self.patience.map(|it| it.until)
    }
}

impl<C> Starts<C> {
    pub(super) fn new() -> Self {
        Self { queue: VecDeque::new(), checked: 0 }
    }

    pub(super) fn takes(&self, request: &Request<C>, why: &NoRoom, live: &Live, now: Timestamp) -> bool {
        self.queue.len() < MOST_WAITING && request.keeps_waiting(why, live, now)
    }

    /// One that has waited before gets its old place.
    pub(super) fn push(&mut self, request: Request<C>, why: NoRoom) {
        let place = self.queue.partition_point(|(other, _)| other.waits_until() <= request.waits_until());
        self.queue.insert(place, (request, why));
        self.checked += usize::from(place <= self.checked);
    }

    /// The state or the time has changed.
    pub(super) fn reconsider(&mut self) {
        self.checked = 0;
    }

    /// The first that is to be decided again.
    pub(super) fn pop(&mut self, live: &Live, now: Timestamp) -> Option<Request<C>> {
        let unchecked = self.queue.range(self.checked..);
        self.checked += unchecked.take_while(|(request, why)| request.keeps_waiting(why, live, now)).count();
        self.queue.remove(self.checked).map(|(request, _)| request)
    }

    pub(super) fn is_due(&self, live: &Live, now: Timestamp) -> bool {
        self.queue.iter().any(|(request, why)| !request.keeps_waiting(why, live, now))
    }

    pub(super) fn next_deadline(&self) -> Option<Timestamp> {
        self.queue.front()?.0.waits_until()
    }

    /// Nobody would learn of a sandbox that was started for a caller who has left.
    pub(super) fn forget(&mut self, has_left: impl Fn(&C) -> bool) {
        self.queue
            .retain(|(request, _)| !matches!(&request.origin, Origin::Caller(caller) if has_left(caller)));
        self.reconsider();
    }
}

#[cfg(test)]
mod tests {
    use aenv_journal::{Options, sim::SimDisk};
    use aenv_statemachine::*;

    use super::{
        super::{Engine, EngineError, rig},
        *,
    };
    use crate::secrets::new_id;

    /// A node with room for one sandbox, whose callers are numbers. Steps succeed at once.
    struct Full {
        engine: Engine<usize, SimDisk>,
        first: SandboxId,
        now: Timestamp,
    }

    impl Full {
        fn new() -> Self {
            let (policy, now) = (Policy { max_sandboxes: Some(1), ..Policy::default() }, Timestamp(1));
            let engine =
                Engine::recover(SimDisk::new(1), Options::default(), usize::MAX, policy, now).unwrap();
            let mut full = Self { engine, first: new_id(), now };
            assert_eq!(full.ask(0, rig::create(full.first, None)), [(0, "done")]);
            full
        }

        fn request(&self, caller: usize, command: impl Into<Command>) -> Request<usize> {
            let actor = Actor::Client { key: String::new(), peer: String::new() };
            let patience = Some(Backoff { wait: Millis(1000), until: self.now + Millis(1000) });
            Request { command: command.into(), actor, origin: Origin::Caller(caller), patience }
        }

        fn ask(&mut self, caller: usize, command: impl Into<Command>) -> Vec<(usize, &'static str)> {
            self.run(vec![self.request(caller, command)])
        }

        fn run(&mut self, mut requests: Vec<Request<usize>>) -> Vec<(usize, &'static str)> {
            let mut replies = Vec::new();
            loop {
                let output = self.engine.step(self.now, new_id, requests);
                replies.extend(output.replies.into_iter().map(|(caller, reply)| match reply {
                    Ok(_) => (caller, "done"),
                    Err(EngineError::Refused(Refusal::NoRoom(_))) => (caller, "no room"),
                    Err(other) => panic!("{other}"),
                }));
                requests = output.tasks.into_iter().filter_map(rig::success).collect();
                if requests.is_empty() {
                    return replies;
                }
            }
        }

        fn create(&mut self, caller: usize) -> Vec<(usize, &'static str)> {
            self.ask(caller, rig::create(new_id(), None))
        }
    }

    #[test]
    fn room_goes_to_the_oldest_caller_who_is_still_there_and_the_rest_are_refused_in_time() {
        let mut full = Full::new();
        assert!((1..=3).all(|caller| full.create(caller).is_empty()));
        full.engine.starts.forget(|caller| *caller == 1);
        let kill = SandboxCommand::Kill { sandbox: full.first, op: new_id() };
        assert_eq!(full.ask(9, kill), [(9, "done"), (2, "done")]);
        full.now = Timestamp(1000);
        assert_eq!(
            (full.run(Vec::new()), full.engine.starts.next_deadline()),
            (vec![], Some(Timestamp(1001)))
        );
        full.now = Timestamp(1001);
        assert_eq!(full.run(Vec::new()), [(3, "no room")]);
    }

    #[test]
    fn room_that_a_batch_makes_goes_to_one_who_waited_before_a_later_start_of_that_batch() {
        let mut full = Full::new();
        let kill = full.request(9, SandboxCommand::Kill { sandbox: full.first, op: new_id() });
        let ending = full.engine.step(full.now, new_id, vec![kill]).tasks;
        let mut batch = vec![full.request(1, rig::create(new_id(), None))];
        batch.extend(ending.into_iter().filter_map(rig::success));
        batch.push(full.request(2, rig::create(new_id(), None)));
        assert_eq!(full.run(batch), [(9, "done"), (1, "done")]);
    }

    #[test]
    fn queue_is_bounded_and_is_emptied_by_a_drain_or_a_stop() {
        for end in [HostCommand::SetDraining { draining: true }, HostCommand::Stop] {
            let mut full = Full::new();
            assert!((0..MOST_WAITING).all(|caller| full.create(caller).is_empty()));
            assert_eq!(full.create(9), [(9, "no room")]);
            assert_eq!(full.ask(9, end).iter().filter(|it| it.1 == "no room").count(), MOST_WAITING);
        }
    }

    #[test]
    fn connects_to_one_sandbox_share_its_turn_and_what_can_never_fit_does_not_wait() {
        let mut full = Full::new();
        let (sandbox, other, ttl) = (full.first, new_id(), Seconds(60));
        let (op, children, moves) = (new_id(), vec![new_id(), new_id()], Vec::new());
        let fork = SandboxCommand::Fork { sandbox, op, children, moves, ttl, allow_paused: false, key: None };
        assert_eq!(full.ask(1, fork), [(1, "no room")]);

        full.ask(
            2,
            SandboxCommand::Pause { sandbox, op: new_id(), cause: PauseCause::Requested, disk_only: false },
        );
        full.ask(3, rig::create(other, None));
        for caller in [4, 5] {
            assert_eq!(
                full.ask(caller, SandboxCommand::Connect { sandbox, op: new_id(), ttl, disk_only: false }),
                []
            );
        }
        let mut replies = full.ask(6, SandboxCommand::Kill { sandbox: other, op: new_id() });
        replies.sort_unstable();
        assert_eq!(replies, [(4, "done"), (5, "done"), (6, "done")]);
    }
}
