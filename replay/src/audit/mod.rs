//! The audit log: exporting it, and checking an export against a head kept elsewhere.
//!
//! An export leaves out the records' bytes, which hold sealed secrets, so the journal's own chain
//! cannot be recomputed from it. Rows therefore have a chain of their own, over exactly what is
//! exported, the journal's hash included:
//!
//! ```text
//! audit(n)  = SHA-256(audit(n - 1) || row n as compact JSON with sorted keys, without its cursor)
//! cursor(n) = position ":" journal hash ":" audit(n)
//! ```
//!
//! One cursor thus resumes an export, vouches for the export so far, and vouches for the journal.

mod check;
mod cursor;
mod format;

use std::io::Write;

use aenv_journal::Lsn;

pub use self::{
    check::{CheckError, Checked, check_export},
    cursor::{Anchor, BadAnchor, Cursor},
    format::Format,
};
use crate::{Error, History, Records, describe};

/// Writes the audit log, a row per record.
pub struct Exporter {
    records: Records,
    format: Format,
    cursor: Cursor,
    header: &'static str,
}

impl Exporter {
    /// Exports from the oldest record kept, or what follows `after`. That cursor must lie on this
    /// journal's chain, so a resumed export never hides a gap or a rewritten past.
    pub fn new(history: &History, format: Format, after: Option<Cursor>) -> Result<Self, Error> {
        after.map(|cursor| history.confirm(cursor.head)).transpose()?;
        let records = history.records(after.map_or(Lsn(0), |cursor| cursor.head.lsn.next()))?;
        Ok(Self { records, format, cursor: after.unwrap_or_default(), header: format.header() })
    }

    /// Writes every row there is now. Calling it again writes those that have come since.
    pub fn write(&mut self, out: &mut impl Write) -> Result<(), Error> {
        out.write_all(std::mem::take(&mut self.header).as_bytes()).map_err(Error::Write)?;
        for item in &mut self.records {
            let (head, record) = item?;
            let mut row = describe(head.lsn, &record);
            row["hash"] = head.hash.to_string().into();
            let cursor = self.cursor.extend(head, &mut row);
            out.write_all(&self.format.render(row, cursor)).map_err(Error::Write)?;
            self.cursor = cursor;
        }
        out.flush().map_err(Error::Write)
    }

    /// The cursor of the last row written.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }
}
