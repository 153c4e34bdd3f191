//! Whether every node has been heard from, which must be so before anything is denied.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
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
pub(crate) struct Census(Mutex<State>);

#[derive(Default)]
struct State {
    listed_at: Option<Instant>,
    strangers: BTreeMap<String, Stranger>,
    has_been_complete: bool,
}

impl State {
    fn check(&mut self) -> bool {
        let is_complete = self.listed_at.is_some_and(|at| at <= Instant::now())
            && !self.strangers.values().any(|it| *it == Stranger::Expected);
        self.has_been_complete |= is_complete;
        is_complete
    }
}

impl Census {
    pub(super) fn hear_a_node(&self) {
        self.0.lock().listed_at.get_or_insert_with(|| Instant::now() + LISTING);
    }

    /// Discovery has told of every node that it knew at the start. Until then nothing is refused for
    /// want of a node.
    pub(crate) fn set_listed(&self) {
        self.0.lock().listed_at = Some(Instant::now());
    }

    /// Notes a URL whose node is unknown, or with `None` that it no longer is one.
    pub(crate) fn set_stranger(&self, url: &str, stranger: Option<Stranger>) {
        let mut state = self.0.lock();
        match stranger {
            Some(stranger) => state.strangers.insert(url.into(), stranger),
            None => state.strangers.remove(url),
        };
        state.check();
    }

    /// The URLs at which no node has ever answered.
    pub(crate) fn strangers(&self) -> Vec<String> {
        self.0.lock().strangers.keys().cloned().collect()
    }

    /// Whether the nodes are listed, and each has answered or failed to.
    pub(crate) fn is_complete(&self) -> bool {
        self.0.lock().check()
    }

    /// Whether it has ever been complete.
    pub(crate) fn has_started(&self) -> bool {
        let mut state = self.0.lock();
        state.has_been_complete || state.check()
    }
}
