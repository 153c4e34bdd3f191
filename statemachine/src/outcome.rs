//! How an operation turned out, in enough detail to give the same answer twice.

use crate::{Event, Machine, OpId, Refusal, SandboxId, SnapshotId, SnapshotName, Template};

/// An accepted command.
#[derive(Debug)]
pub(crate) struct Decision {
    /// What to journal, atomically and in order.
    pub(crate) events: Vec<Event>,
    pub(crate) answer: Answer,
}

/// When a caller gets its outcome.
#[derive(Debug)]
pub enum Answer {
    /// As soon as the decision is durable.
    Now(Outcome),
    /// When [`apply`](crate::apply) reports this operation finished, and that is durable.
    When(OpId),
    /// No, as soon as what that entails is durable.
    Refused(Refusal),
}

impl Decision {
    /// Events that complete the command.
    pub(crate) fn done(events: impl IntoIterator<Item: Into<Event>>) -> Self {
        Self { events: events.into_iter().map(Into::into).collect(), answer: Answer::Now(Outcome::Done) }
    }

    /// Events that begin operation `op`.
    pub(crate) fn begin(op: OpId, events: impl IntoIterator<Item: Into<Event>>) -> Self {
        Self { answer: Answer::When(op), ..Self::done(events) }
    }

    /// A command that leaves nothing to journal.
    pub(crate) fn noted() -> Self {
        Self::done(None::<Event>)
    }

    /// What an executor's report means, if its step was still owed.
    pub(crate) fn report(event: Option<impl Into<Event>>) -> Result<Self, Refusal> {
        event.map(|event| Self::done([event])).ok_or(Refusal::Stale)
    }
}

#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It succeeded, and there is no more to say.
    Done,
    /// A VM was started for the sandbox.
    Started(Summary),
    /// The sandbox was running already.
    Running(Summary),
    Snapshot(SnapshotId, Option<SnapshotName>),
    /// Each child of a fork has started or failed.
    Forked(Vec<Child>),
    Failed(Failure),
    Deleted(Vec<SnapshotId>),
}

/// What a client needs in order to use a sandbox.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    pub id: SandboxId,
    pub template: Option<Template>,
    pub machine: Machine,
    pub secure: bool,
}

#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Child {
    /// Not known yet. Never part of an [`Outcome`].
    Starting(SandboxId),
    Started(Summary),
    Failed(Failure),
}

/// Why an executor's step failed.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub kind: FailureKind,
    /// What failed, for a person.
    pub message: String,
}

/// The classes of failure that a client may treat differently.
#[derive(serde::Serialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    DiskFull,
    /// The saved guest cannot run on this VMM or processor.
    Incompatible,
    Internal,
    /// The guest cannot be set up as its client asked.
    Invalid,
    /// The node that the sandbox was to move to is full, or draining.
    NoRoom,
    /// That node, or the repository, does not answer.
    Unreachable,
    /// The sandbox ended before it could move.
    Ended,
}
