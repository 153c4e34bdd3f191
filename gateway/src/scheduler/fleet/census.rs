//! Whether every node has been heard from, which must be so before anything is denied.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

/// A list that discovery does not declare complete is taken to be so, this long after its first node.
const LISTING: Duration = Duration::from_secs(3);

/// A URL at which no node has yet said who it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stranger {
    /// The first attempt is under way.
    Expected,
    /// It has failed to answer, and may own anything.
    Silent,
}

#[derive(Default)]
pub(super) struct Census {
    listed_at: Option<Instant>,
    strangers: BTreeMap<String, Stranger>,
    has_been_complete: bool,
}

impl Census {
    pub(super) fn hear_a_node(&mut self) {
        self.listed_at.get_or_insert_with(|| Instant::now() + LISTING);
    }

    pub(super) fn set_listed(&mut self) {
        self.listed_at = Some(Instant::now());
    }

    pub(super) fn set_stranger(&mut self, url: &str, stranger: Option<Stranger>) {
        match stranger {
            Some(stranger) => self.strangers.insert(url.into(), stranger),
            None => self.strangers.remove(url),
        };
        self.has_started();
    }

    pub(super) fn strangers(&self) -> impl Iterator<Item = &String> {
        self.strangers.keys()
    }

    /// Whether the nodes are listed, and each has answered or failed to.
    pub(super) fn is_complete(&self) -> bool {
        self.listed_at.is_some_and(|at| at <= Instant::now())
            && !self.strangers.values().any(|it| *it == Stranger::Expected)
    }

    pub(super) fn has_started(&mut self) -> bool {
        self.has_been_complete = self.has_been_complete || self.is_complete();
        self.has_been_complete
    }
}
