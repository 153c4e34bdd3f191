//! A sandbox's events, logs and samples. Each node keeps those of the time that the sandbox spent there.

use aenv_protocol::api::{
    ApiError, Direction, Event, LogLimit, LogLines, LogRange, LogSearch, Logs, Result, Sample, Verbatim,
    routes::GetSandbox,
};
use axum::response::Response;
use jiff::Timestamp;

use super::{Call, Front, gather::Successes};

impl Front {
    async fn history(&self, id: &str, call: &Call) -> Result<Successes> {
        let owner = match self.find_owner(id).await {
            Ok(tracker) => self.locate(id, &tracker.at).await?,
            // It may have ended on a node that does answer.
            Err(_) => None,
        };
        let gathered = match owner {
            Some(unmoved) if unmoved.epoch == 0 => {
                self.ask_these(vec![unmoved.owner], <_>::default(), call).await
            }
            _ => self.ask_all(call).await?,
        };
        gathered.successes(|missing| {
            missing.rule_out(&format!("sandbox {id}")).err().unwrap_or_else(|| ApiError::no_sandbox(id))
        })
    }

    /// Only the node on which a sandbox has ended knows why, and its 404 says more than the others'.
    pub(super) async fn explain_absence(&self, id: &str, call: &Call) -> Option<ApiError> {
        let answers = self.ask_all(&call.to(GetSandbox, &[id], &()).ok()?).await.ok()?.answers;
        let refusals =
            answers.iter().filter(|(_, reply)| reply.is_not_found()).map(|(_, reply)| reply.error());
        refusals.max_by_key(|it| it.message.len())
    }

    pub(super) async fn list_events(&self, id: &str, call: &Call) -> Result<Response> {
        let (mut parts, mut events) = (self.history(id, call).await?, Vec::new());
        for (own, reply) in parts.parse::<Vec<Event>>()?.into_iter().zip(&parts.replies) {
            events.extend(own.into_iter().map(|event| Event { node: Some(reply.node.clone()), ..event }));
        }
        // An earlier owner may hear late that its move is done. The ending stays the last event.
        let is_ending = |it: &Event| it.reason.is_some() && it.platform_fault.is_some();
        events.sort_by_cached_key(|it| (is_ending(it), it.time.parse::<Timestamp>().ok()));
        Ok(parts.missing.json(events))
    }

    pub(super) async fn list_samples(&self, id: &str, call: &Call) -> Result<Response> {
        let mut parts = self.history(id, call).await?;
        let samples = first(parts.rows::<Sample>()?, usize::MAX, |it| it.timestamp);
        Ok(parts.missing.json(samples))
    }

    pub(super) async fn read_logs(&self, id: &str, call: &Call) -> Result<Response> {
        let mut parts = self.history(id, call).await?;
        let limit = LogLimit::or_most(call.parameters::<LogRange>()?.limit);
        let logs = parts.parse::<LogLines>()?.into_iter();
        let (lines, entries): (Vec<_>, Vec<_>) = logs.map(|it| (it.logs, it.log_entries)).unzip();
        Ok(parts.missing.json(LogLines {
            logs: first(lines.concat(), limit, |it| it.timestamp),
            log_entries: first(entries.concat(), limit, |it| it.timestamp),
        }))
    }

    pub(super) async fn search_logs(&self, id: &str, call: &Call) -> Result<Response> {
        let mut parts = self.history(id, call).await?;
        let LogSearch { direction, limit, .. } = call.parameters()?;
        let sign = if direction == Some(Direction::Backward) { -1 } else { 1 };
        let entries = parts.parse::<Logs>()?.into_iter().flat_map(|it| it.logs).collect();
        let logs = first(entries, LogLimit::or_most(limit), |it| sign * it.timestamp.as_millisecond());
        Ok(parts.missing.json(Logs { logs }))
    }
}

fn first<T, K: Ord>(mut rows: Vec<Verbatim<T>>, limit: usize, key: impl Fn(&T) -> K) -> Vec<Verbatim<T>> {
    rows.sort_by_key(|row| key(row));
    rows.truncate(limit);
    rows
}
