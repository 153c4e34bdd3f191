//! Folding events into the state. Each resource says which of its events are possible, and what they do.

use crate::{Event, OpId, Outcome, Record, State, Timestamp};

/// An operation that an event finished.
pub(crate) type Finished = Option<(OpId, Outcome)>;

/// An event that no rule could have decided in this state. Only a bug or an edited journal has one.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the event {0} is impossible in the state before it")]
pub struct Impossible(pub &'static str);

/// Folds a record into the state, and returns the operation that it finished, if any. An impossible
/// one changes nothing.
pub fn apply(state: &mut State, record: &Record) -> Result<Option<(OpId, Outcome)>, Impossible> {
    record.event.apply(state, record.at, record.actor.is_client())
}

impl Event {
    /// With `is_called`, an operation that it begins has a client, who may ask for its answer again.
    pub(crate) fn apply(
        &self,
        state: &mut State,
        at: Timestamp,
        is_called: bool,
    ) -> Result<Finished, Impossible> {
        macro_rules! of_any_resource {
            ($event:ident => $rule:expr) => {
                match self {
                    Self::Sandbox($event) => $rule,
                    Self::Snapshot($event) => $rule,
                    Self::Commit($event) => $rule,
                    Self::Build($event) => $rule,
                    Self::Move($event) => $rule,
                    Self::Host($event) => $rule,
                    Self::Pack($event) => $rule,
                }
            };
        }
        if !of_any_resource!(event => event.is_possible(state)) {
            return Err(Impossible(self.kind()));
        }
        state.expire_receipts(at);
        if let Self::Sandbox(event) = self
            && let Some(op) = event.begins().filter(|_| is_called)
        {
            state.stored.answers.entry(op).or_default();
        }
        let finished = of_any_resource!(event => event.apply(state, at));
        if let Some((op, outcome)) = &finished {
            state.close_receipt(*op, outcome);
            state.close_answer(*op, outcome, at);
        }
        Ok(finished)
    }
}
