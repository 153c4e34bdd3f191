//! The answers to clients' latest operations. A call whose answer died with the node is sent again with the same
//! operation, which then gets that answer, and does nothing.

use crate::{Answer, Decision, OpId, Outcome, Seconds, State, Timestamp};

/// An answer is needed only from its operation's end to its delivery. These leave room for a node that stays
/// away for as long as a call can wait, and for every call of the busiest moment.
const KEPT_FOR: Seconds = Seconds(15 * 60);
const MOST_KEPT: usize = 4096;

/// When the operation ended, and how. Absent while it is under way.
pub(crate) type Answered = Option<(Timestamp, Outcome)>;

impl State {
    /// Whether a client has begun this operation, and its answer is still known.
    pub fn knows_operation(&self, op: OpId) -> bool {
        self.stored.answers.contains_key(&op)
    }

    pub(crate) fn answer_again(&self, op: OpId) -> Option<Decision> {
        let ended = self.stored.answers.get(&op)?.clone();
        Some(Decision {
            events: Vec::new(),
            answer: ended.map_or(Answer::When(op), |(_, it)| Answer::Now(it)),
        })
    }

    pub(crate) fn close_answer(&mut self, op: OpId, outcome: &Outcome, now: Timestamp) {
        let Some(open @ None) = self.stored.answers.get_mut(&op) else { return };
        *open = Some((now, outcome.clone()));
        let ages = &mut self.index.answer_ages;
        ages.insert((now, op));
        while let Some(&(at, oldest)) = ages.first()
            && (at + KEPT_FOR < now || ages.len() > MOST_KEPT)
        {
            ages.pop_first();
            self.stored.answers.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{PauseCause, Refusal, SandboxCommand, testing::World};

    #[test]
    fn call_that_comes_again_joins_its_operation_or_gets_its_answer_also_from_a_checkpoint() {
        let mut world = World::new();
        let (sandbox, op) = (world.create(), world.id());
        let pause = SandboxCommand::Pause { sandbox, op, cause: PauseCause::Requested, disk_only: false };
        let kill = SandboxCommand::Kill { sandbox, op: world.id() };
        for command in [pause, kill] {
            for _ in 0..2 {
                assert!(
                    matches!(world.ask(command.clone()), Ok(Answer::When(_)))
                        || world.state.sandbox(sandbox).is_none()
                );
            }
            world.settle();
            let (records, saved) = (world.journal.len(), State::decode(&world.state.encode()).unwrap());
            assert_eq!(saved, *world.state);
            assert!(matches!(world.ask(command), Ok(Answer::Now(Outcome::Done))));
            assert_eq!(world.journal.len(), records);
        }
        let another = SandboxCommand::Kill { sandbox, op: world.id() };
        assert_eq!(world.ask(another).unwrap_err(), Refusal::NoSandbox(sandbox));
    }

    #[test]
    fn answers_are_bounded_in_number_and_in_age() {
        let mut state = State::default();
        let mut answer = |n: usize, at| {
            state.stored.answers.insert((n as u128).into(), None);
            state.close_answer((n as u128).into(), &Outcome::Done, at);
            (state.stored.answers.len(), state.knows_operation(0.into()))
        };
        assert_eq!(
            (0..MOST_KEPT).fold(None, |_, n| Some(answer(n, Timestamp(n as u64)))),
            Some((MOST_KEPT, true))
        );
        assert_eq!(answer(MOST_KEPT, Timestamp(0) + KEPT_FOR), (MOST_KEPT, false));
        assert_eq!(answer(MOST_KEPT + 1, Timestamp(0) + KEPT_FOR + KEPT_FOR), (2, false));
    }
}
