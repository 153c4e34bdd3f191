//! Lines of a node's feed, merged into the fewest writes.

use std::collections::{BTreeMap, HashSet};

use aenv_protocol::cluster::{Feed, Owned, Status};

use super::records::{self, Binding, Part, Removal};
use crate::nodes::Position;

#[derive(Default)]
pub(super) struct Batch {
    /// Whether `changes` is all that the node has, in place of what is stored.
    pub(super) reset: bool,
    /// `None` deletes.
    pub(super) changes: BTreeMap<Part, Option<Vec<u8>>>,
    pub(super) removed: BTreeMap<String, Removal>,
    pub(super) status: Option<Status>,
    pub(super) at: Option<Position>,
}

impl Batch {
    pub(super) fn add(&mut self, line: Feed) {
        self.at = Some(Position::of(&line));
        if line.reset {
            self.reset = true;
            self.changes.clear();
            self.removed.clear();
        }
        let released: HashSet<_> = line.released.into_iter().collect();
        // What has left and come back is in both lists, so the removals go first.
        for Owned { id, epoch } in line.removed {
            self.changes.insert(Part::Sandbox(id.clone()), None);
            self.removed.insert(id.clone(), Removal { released: released.contains(&id), id, epoch });
        }
        self.changes.extend(line.dropped_templates.into_iter().map(|id| (Part::Template(id), None)));
        for owned in line.added {
            self.removed.remove(&owned.id);
            self.changes
                .insert(Part::Sandbox(owned.id), Some(records::encode(&Binding { epoch: owned.epoch })));
        }
        for template in line.templates {
            self.changes.insert(Part::Template(template.id.clone()), Some(records::encode(&template)));
        }
        self.status = line.status.or(self.status.take());
    }

    /// Whether it has more than a new position, for which nobody is waiting.
    pub(super) fn is_urgent(&self) -> bool {
        self.reset || self.status.is_some() || !self.changes.is_empty()
    }

    /// Turns a reset into its difference from what is stored.
    pub(super) fn subtract(&mut self, stored: impl Iterator<Item = (Part, Vec<u8>)>) {
        for (part, value) in stored.filter(|(part, _)| matches!(part, Part::Sandbox(_) | Part::Template(_))) {
            let wanted = self.changes.remove(&part).flatten();
            if wanted.as_ref() != Some(&value) && records::newer_version(&value).is_none() {
                self.changes.insert(part, wanted);
            }
        }
    }
}
