//! The short strings that an operator keeps elsewhere.

use std::str::FromStr;

use aenv_journal::{Hash, Head, Lsn};
use derive_more::Display;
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
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
#[display("{}:{}", _0.lsn, _0.hash)]
pub struct Anchor(pub Head);

fn parse_head(text: &str) -> Option<Head> {
    let (lsn, hash) = text.split_once(':')?;
    Some(Head { lsn: Lsn(lsn.parse().ok()?), hash: hash.parse().ok()? })
}

impl FromStr for Anchor {
    type Err = BadAnchor;

    fn from_str(text: &str) -> Result<Self, BadAnchor> {
        let of_cursor = || text.parse().ok().map(|cursor: Cursor| cursor.head);
        parse_head(text).or_else(of_cursor).map(Self).ok_or(BadAnchor::Head)
    }
}

/// A place in an export, as `position:journal hash:audit hash`. The default is before any row.
#[derive(Clone, Copy, Debug, Default, Display, PartialEq, Eq)]
#[display("{}:{audit}", Anchor(*head))]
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

impl FromStr for Cursor {
    type Err = BadAnchor;

    fn from_str(text: &str) -> Result<Self, BadAnchor> {
        let parse =
            |(head, audit): (&str, &str)| Some(Self { head: parse_head(head)?, audit: audit.parse().ok()? });
        text.rsplit_once(':').and_then(parse).ok_or(BadAnchor::Cursor)
    }
}
