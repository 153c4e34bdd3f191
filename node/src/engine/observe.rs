//! What metrics and the log say of the engine's work.

use std::time::Duration;

use aenv_statemachine::{Command, Event, MoveEvent, Outcome, Record, Refusal, SandboxCommand, SandboxEvent};

use super::{EngineError, Reply};

/// The name of a command that a client waits for, if it is timed.
pub(super) fn operation(command: &Command) -> Option<&'static str> {
    use SandboxCommand::{Compact, Incident, SetEgress, SetRetention, Unpin};
    match command {
        Command::Sandbox(Compact { .. } | Unpin { .. } | Incident { .. }) => None,
        Command::Sandbox(SetEgress { .. } | SetRetention { .. }) => None,
        Command::Sandbox(command) => Some(command.into()),
        _ => None,
    }
}

pub(super) fn answered(operation: &'static str, reply: &Reply, took: Duration) {
    if matches!(reply, Err(EngineError::Refused(Refusal::NoRoom(_)))) {
        metrics::counter!("aenv_admission_refusals_total").increment(1);
    }
    let outcome = match reply {
        Ok(Outcome::Failed(_)) | Err(EngineError::Journal(_) | EngineError::Stopped) => "failed",
        Ok(_) => "done",
        Err(_) => "refused",
    };
    metrics::histogram!("aenv_operation_duration_seconds", "operation" => operation, "outcome" => outcome)
        .record(took);
}

pub(super) fn committed(records: &[Record], took: Duration) {
    use SandboxEvent::{Forked, Killed, Paused, Resumed, Rewound, SnapshotTaken, StartFailed, Started};
    if records.is_empty() {
        return;
    }
    metrics::histogram!("aenv_journal_commit_duration_seconds").record(took);
    for Record { event, .. } in records {
        let kind = event.kind();
        metrics::counter!("aenv_journal_records_total", "kind" => kind).increment(1);
        match event {
            Event::Sandbox(Killed { sandbox, reason, .. } | StartFailed { sandbox, reason, .. }) => {
                let reason = serde_json::to_value(reason).unwrap_or_default();
                let reason = reason.as_str().unwrap_or_default();
                metrics::counter!("aenv_sandbox_endings_total", "reason" => reason.to_owned()).increment(1);
                tracing::info!(%sandbox, reason, "{kind}");
            }
            Event::Sandbox(
                Started { sandbox, .. }
                | Paused { sandbox, .. }
                | Resumed { sandbox, .. }
                | SnapshotTaken { sandbox, .. }
                | Forked { sandbox, .. }
                | Rewound { sandbox, .. },
            )
            | Event::Move(MoveEvent::MovedOut { sandbox, .. }) => tracing::info!(%sandbox, "{kind}"),
            Event::Sandbox(SandboxEvent::Incident { sandbox, incident }) => {
                tracing::warn!(%sandbox, cause = ?incident.cause, detail = incident.detail, "{kind}");
            }
            Event::Move(MoveEvent::MoveFailed { sandbox, failure, .. }) => {
                tracing::warn!(%sandbox, error = failure.message, "a move has failed");
            }
            _ => {}
        }
    }
}
