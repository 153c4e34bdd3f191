//! Checking a journal's meaning as well as its bytes.

use std::fmt;

use aenv_journal::{Lsn, Verified};
use aenv_statemachine::{DecodeError, State};
use serde_json::{Value, json};

use crate::{Anchor, Error, History};

/// What [`verify`] found. Displays as a report for a person.
#[derive(Debug)]
pub struct Verdict {
    files: Verified,
    /// The checkpoints whose state replay gave.
    replayed: usize,
    confirmed: Option<Lsn>,
    /// Everything wrong but damaged files.
    findings: Vec<String>,
}

/// Checks checksums and the hash chain, that every record decodes and is possible, that replay
/// gives each checkpoint's state and keeps the invariants, and that the chain passes through `anchor`.
pub fn verify(history: &History, anchor: Option<Anchor>) -> Result<Verdict, Error> {
    let files = aenv_journal::verify(&history.reader)?;
    let mut verdict = Verdict { files, replayed: 0, confirmed: None, findings: Vec::new() };
    let replay = verdict.replay(history);
    let anchored = anchor
        .map_or(Ok(()), |Anchor(head)| history.confirm(head).map(|()| verdict.confirmed = Some(head.lsn)));
    match replay {
        Ok(()) => {}
        // Replay stops at damage, which is already reported.
        Err(Error::Read(_) | Error::TooEarly(_)) if !verdict.files.damage.is_empty() => {}
        Err(
            error @ (Error::Read(_)
            | Error::Record(_, DecodeError::Newer(_))
            | Error::Checkpoint(_, DecodeError::Newer(_))),
        ) => return Err(error),
        Err(error) => verdict.findings.push(error.to_string()),
    }
    verdict.findings.extend(anchored.err().map(|error| format!("the given head is not confirmed: {error}")));
    Ok(verdict)
}

impl Verdict {
    fn replay(&mut self, history: &History) -> Result<(), Error> {
        let (origin, mut state) = history.origin()?;
        let mut last = origin;
        for item in history.records(Lsn(0))? {
            let (head, record) = item?;
            if head.lsn <= origin {
                continue;
            }
            last = head.lsn;
            self.findings
                .extend(record.apply(&mut state).err().map(|error| format!("at record {last}, {error}")));
            if self.files.checkpoints.binary_search(&last).is_ok()
                && let Some(saved) = history.saved(last)?
            {
                self.check_invariants(last, &state);
                if state.agrees_with(&saved) {
                    self.replayed += 1;
                } else {
                    self.findings.push(format!("replay does not give the state of the checkpoint at {last}"));
                }
                // Going on from the checkpoint, as the node did, reports each departure once.
                state = saved;
            }
            // A batch's end, unlike an arbitrary record of a live node, is a decision's end too.
            if last == self.files.head.lsn {
                break;
            }
        }
        if self.files.checkpoints.last() != Some(&last) {
            self.check_invariants(last, &state);
        }
        Ok(())
    }

    fn check_invariants(&mut self, lsn: Lsn, state: &State) {
        let broken = state.check_invariants().err();
        self.findings.extend(broken.map(|rule| format!("after record {lsn} it is not true that {rule}")));
    }

    pub fn is_sound(&self) -> bool {
        self.files.damage.is_empty() && self.findings.is_empty()
    }

    pub fn to_json(&self) -> Value {
        let files = &self.files;
        let damage = files.damage.iter().map(|damage| {
            json!({"message": damage.to_string(), "file": damage.file.to_string_lossy(), "offset": damage.offset})
        });
        let findings = self.findings.iter().map(|message| json!({"message": message}));
        json!({
            "ok": self.is_sound(),
            "first": files.first.0,
            "last": files.head.lsn.0,
            "head": Anchor(files.head).to_string(),
            "records": files.records,
            "segments": files.segments,
            "checkpoints": files.checkpoints.len(),
            "checkpoints_replayed": self.replayed,
            "torn": files.torn,
            "confirmed": self.confirmed.map(|lsn| lsn.0),
            "problems": damage.chain(findings).collect::<Vec<_>>(),
        })
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let files = &self.files;
        write!(f, "records      {}", files.records)?;
        if files.records > 0 {
            write!(f, ", from {} to {}", files.first, files.head.lsn)?;
        }
        writeln!(f, "\nsegments     {}", files.segments)?;
        let (chained, replayed) = (files.checkpoints.len(), self.replayed);
        writeln!(f, "checkpoints  {chained} on the chain, {replayed} matched by replay")?;
        writeln!(f, "head         {}", Anchor(files.head))?;
        if let Some(lsn) = self.confirmed {
            writeln!(f, "given head   confirmed: history up to record {lsn} is unchanged")?;
        }
        if files.torn {
            writeln!(f, "tail         a batch is being written, or was torn and will be cut at start-up")?;
        }
        for problem in files.damage.iter().map(ToString::to_string).chain(self.findings.iter().cloned()) {
            writeln!(f, "PROBLEM      {problem}")?;
        }
        if self.is_sound() {
            writeln!(f, "ok")?;
        } else if !files.damage.is_empty() {
            writeln!(f, "\nRestore the file from a backup, or see `aenv journal repair --dry-run`.")?;
        }
        Ok(())
    }
}
