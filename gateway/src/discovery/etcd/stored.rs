//! A scheduler's copy of one node's keys, and the lines of a feed that it amounts to.

use std::{collections::HashMap, mem};

use aenv_protocol::cluster::{Feed, Owned, Status, Template};

use super::records::{Binding, Head, Part, Removal, Unreadable, decode};

#[derive(Default)]
pub(super) struct Stored {
    pub(super) head: Option<Head>,
    /// There as long as the node's lease.
    pub(super) status: Option<Status>,
    sandboxes: HashMap<String, u64>,
    templates: HashMap<String, Template>,
}

impl Stored {
    /// Takes in a key's value, and notes in `line` what that changes, or `reset` if it cannot.
    pub(super) fn put(&mut self, part: Part, value: &[u8], line: &mut Feed) -> Result<(), Unreadable> {
        match part {
            Part::Head => {
                self.head = None;
                let named = mem::take(&mut self.head.insert(decode(value)?).removed);
                // The head comes after the deletions. Those it does not explain are from a reset.
                line.reset = line.removed.drain(..).any(|deleted| named.iter().all(|it| it.id != deleted.id));
                for Removal { id, epoch, released } in named {
                    line.released.extend(released.then(|| id.clone()));
                    line.removed.push(Owned { id, epoch });
                }
            }
            Part::Status => {
                self.status = None;
                line.status = Some(self.status.insert(decode(value)?).clone());
            }
            Part::Sandbox(id) => {
                let Binding { epoch } = decode(value)?;
                self.sandboxes.insert(id.clone(), epoch);
                line.added.push(Owned { id, epoch });
            }
            Part::Template(id) => {
                let template: Template = decode(value)?;
                self.templates.insert(id, template.clone());
                line.templates.push(template);
            }
        }
        Ok(())
    }

    pub(super) fn delete(&mut self, part: Part, line: &mut Feed) {
        match part {
            Part::Head => self.head = None,
            Part::Status => self.status = None,
            Part::Sandbox(id) => {
                line.removed.extend(self.sandboxes.remove(&id).map(|epoch| Owned { id, epoch }))
            }
            Part::Template(id) => line.dropped_templates.extend(self.templates.remove(&id).map(|_| id)),
        }
    }

    /// All of it, as a reset with no position.
    pub(super) fn everything(&self) -> Feed {
        Feed {
            reset: true,
            status: self.status.clone(),
            added: self.sandboxes.iter().map(|(id, &epoch)| Owned { id: id.clone(), epoch }).collect(),
            templates: self.templates.values().cloned().collect(),
            ..Feed::default()
        }
    }
}
