//! One self-contained HTML page: a timeline per sandbox, and the fork tree.
//!
//! The page has no script and loads nothing, and its content security policy forbids both, so it
//! is safe to open whatever users put in their labels.

mod html;

use std::collections::BTreeMap;

use aenv_journal::{Head, Lsn};
use aenv_statemachine::{Decoded, SandboxId, State, Timestamp};

use crate::{Error, History, Lineage, describe::phase_name, history::apply};

/// What happened to one sandbox.
#[derive(Default)]
struct Timeline {
    /// Each phase entered, and when. `None` is the end.
    phases: Vec<(Timestamp, Option<String>)>,
    events: Vec<(Lsn, Decoded)>,
}

/// A report on a node's history. Displays as HTML.
pub struct Report {
    lineage: Lineage,
    timelines: BTreeMap<SandboxId, Timeline>,
    omitted: usize,
    head: Head,
    /// The time of the latest record, up to which unfinished phases are drawn.
    end: Timestamp,
}

impl Report {
    /// Reports on the newest `limit` sandboxes and their ancestors, of all or of one family.
    pub fn read(history: &History, family: Option<SandboxId>, limit: usize) -> Result<Self, Error> {
        let mut lineage = Lineage::read(history, family)?;
        let omitted = lineage.select_newest(limit);
        let timelines = lineage.sandboxes().map(|id| (id, Timeline::default())).collect();
        let mut report = Self { lineage, timelines, omitted, head: Head::default(), end: Timestamp(0) };

        // A second pass, so that memory holds the events of the chosen sandboxes only.
        let (origin, mut state) = history.origin()?;
        let mut adopted = false;
        for item in history.records(Lsn(0))? {
            let (head, record) = item?;
            (report.head, report.end) = (head, report.end.max(record.envelope.at));
            if head.lsn >= origin && !std::mem::replace(&mut adopted, true) {
                for sandbox in state.sandboxes() {
                    report.note(record.envelope.at, &state, sandbox.id);
                }
            }
            if head.lsn <= origin {
                continue;
            }
            apply(&mut state, &record);
            for &id in &record.envelope.sandboxes {
                if let Some(timeline) = report.note(record.envelope.at, &state, id) {
                    timeline.events.push((head.lsn, record.clone()));
                }
            }
        }
        Ok(report)
    }

    fn note(&mut self, at: Timestamp, state: &State, id: SandboxId) -> Option<&mut Timeline> {
        let timeline = self.timelines.get_mut(&id)?;
        let phase = state.sandbox(id).map(|sandbox| phase_name(&sandbox.phase));
        match timeline.phases.last() {
            Some((_, current)) if *current == phase => {}
            // A clock that stepped back must not make a phase end before it began.
            last => timeline.phases.push((last.map_or(at, |(since, _)| at.max(*since)), phase)),
        }
        Some(timeline)
    }
}
