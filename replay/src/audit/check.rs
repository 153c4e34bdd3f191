//! Checking an export with nothing but the file and a cursor kept elsewhere.

use std::io::{self, BufRead, Read};

use aenv_journal::{Head, Lsn};

use super::{Cursor, Format};

/// The longest line read, far above any row's length.
const MAX_LINE_BYTES: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum CheckError {
    #[error("cannot read the export: {0}")]
    Read(io::Error),
    #[error("line {0} is not a row of an aenv export")]
    Malformed(u64),
    #[error("line {line} has record {found} where {expected} belongs: a row was dropped, repeated or moved")]
    OutOfOrder { line: u64, expected: Lsn, found: Lsn },
    #[error("line {0} does not match its cursor: it was edited")]
    Edited(u64),
    #[error(
        "line {0} does not start a chain: it was edited, rows before it were dropped, \
         or the export was resumed from a cursor that the check needs too"
    )]
    NoStart(u64),
    #[error("the rows up to record {0} do not give the head: they were rewritten, or it is another export's")]
    Diverged(Lsn),
    #[error("the export does not include record {0}, which the head names: rows were dropped")]
    HeadMissing(Lsn),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checked {
    /// How many rows the head vouches for.
    pub confirmed: u64,
    /// How many follow those. They agree with each other, which a forger could also arrange.
    pub later: u64,
}

/// Checks that an export, or several joined in order, leads to `head` with no row edited, dropped
/// or reordered. `after` is the cursor that the first of them was resumed from, if any.
pub fn check_export(
    mut input: impl BufRead,
    after: Option<Cursor>,
    head: Cursor,
) -> Result<Checked, CheckError> {
    let mut previous = after;
    let mut reached = after.unwrap_or_default() == head;
    let mut checked = Checked { confirmed: 0, later: 0 };
    let mut bytes = Vec::new();
    for line in 1.. {
        bytes.clear();
        if input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes).map_err(CheckError::Read)? == 0 {
            break;
        }
        if bytes == Format::Csv.header().as_bytes() {
            continue;
        }
        let cursor = check_row(line, &bytes, previous)?;
        previous = Some(cursor);
        *(if reached { &mut checked.later } else { &mut checked.confirmed }) += 1;
        if cursor.head.lsn == head.head.lsn && cursor != head {
            return Err(CheckError::Diverged(head.head.lsn));
        }
        reached |= cursor == head;
    }
    if reached { Ok(checked) } else { Err(CheckError::HeadMissing(head.head.lsn)) }
}

fn check_row(line: u64, bytes: &[u8], previous: Option<Cursor>) -> Result<Cursor, CheckError> {
    let parse = || {
        let (format, row) = Format::parse(bytes)?;
        let head = Head { lsn: Lsn(row["lsn"].as_u64()?), hash: row["hash"].as_str()?.parse().ok()? };
        Some((format, row, head))
    };
    let (format, mut row, head) = parse().ok_or(CheckError::Malformed(line))?;
    if let Some(expected) = previous.map(|cursor| cursor.head.lsn.next())
        && head.lsn != expected
    {
        return Err(CheckError::OutOfOrder { line, expected, found: head.lsn });
    }
    let cursor = previous.unwrap_or_default().extend(head, &mut row);
    if format.render(row, cursor).trim_ascii_end() == bytes.trim_ascii_end() {
        Ok(cursor)
    } else if previous.is_none() && head.lsn > Lsn(1) {
        Err(CheckError::NoStart(line))
    } else {
        Err(CheckError::Edited(line))
    }
}
