//! The short strings that an operator keeps elsewhere.

use std::{fmt, str::FromStr};

use aenv_journal::{Hash, Head, Lsn};
use serde_json::Value;
use sha2::{Digest, Sha256};

#[derive(Debug, thiserror::Error)]
pub enum BadAnchor {
    #[error("a head is POSITION:HASH as `aenv journal verify` prints it, or an exported row's cursor")]
    Head,
    #[error("a cursor is POSITION:HASH:HASH, the `cursor` field of an exported row")]
    Cursor,
}

/// A journal's head, as `position:hash`. It also parses from a [`Cursor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Anchor(pub Head);

fn parse_head(text: &str) -> Option<Head> {
    let (lsn, hash) = text.split_once(':')?;
    Some(Head { lsn: Lsn(lsn.parse().ok()?), hash: hash.parse().ok()? })
}

impl fmt::Display for Anchor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.0.lsn, self.0.hash)
    }
}

impl FromStr for Anchor {
    type Err = BadAnchor;

    fn from_str(text: &str) -> Result<Self, BadAnchor> {
        let of_cursor = || text.parse().ok().map(|cursor: Cursor| cursor.head);
        parse_head(text).or_else(of_cursor).map(Self).ok_or(BadAnchor::Head)
    }
}

/// A place in an export, as `position:journal hash:audit hash`. The default is before any row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub(crate) head: Head,
    audit: Hash,
}

impl Cursor {
    /// The cursor after one more row, whose keys this sorts.
    pub(crate) fn extend(self, head: Head, row: &mut Value) -> Self {
        row.sort_all_objects();
        let digest = Sha256::new().chain_update(self.audit.0).chain_update(row.to_string()).finalize();
        Self { head, audit: Hash(digest.into()) }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", Anchor(self.head), self.audit)
    }
}

impl FromStr for Cursor {
    type Err = BadAnchor;

    fn from_str(text: &str) -> Result<Self, BadAnchor> {
        let parse =
            |(head, audit): (&str, &str)| Some(Self { head: parse_head(head)?, audit: audit.parse().ok()? });
        text.rsplit_once(':').and_then(parse).ok_or(BadAnchor::Cursor)
    }
}
