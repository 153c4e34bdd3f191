//! The variables that the file itself has set. An image's are the node's to know.

use std::cell::Cell;
use std::collections::BTreeMap;

use aenv_protocol::expand::expand;
use anyhow::{Result, ensure};

/// A name without a value was declared by an `ARG` that got none.
#[derive(Clone, Default)]
pub(super) struct Variables(BTreeMap<String, Option<String>>);

impl Variables {
    pub(super) fn get(&self, name: &str) -> Option<String> {
        self.0.get(name).cloned().flatten()
    }

    /// Without a value, it keeps the one that it has.
    pub(super) fn set(&mut self, name: &str, value: Option<String>) {
        let known = self.0.entry(name.into()).or_default();
        *known = value.or(known.take());
    }

    /// Notes each word as its name's value, unless only the node can tell what that is.
    pub(super) fn assign(&mut self, pairs: &[[String; 2]]) {
        for (name, value) in Vec::from_iter(pairs.iter().map(|[name, word]| (name, self.expand_known(word))))
        {
            match value {
                Ok(value) => self.set(name, Some(value)),
                Err(_) => drop(self.0.remove(name)),
            }
        }
    }

    pub(super) fn expand(&self, word: &str) -> Result<String> {
        Ok(expand(word, &|name| self.get(name))?)
    }

    /// For a word that the client needs, and that must not quietly lose a variable of the image's.
    pub(super) fn expand_known(&self, word: &str) -> Result<String> {
        let has_unknown = Cell::new(false);
        let expanded = expand(word, &|name| {
            has_unknown.set(has_unknown.get() || !self.0.contains_key(name));
            self.get(name)
        })?;
        let has_default = word.contains(":-");
        ensure!(has_default || !has_unknown.get(), "{word} has a variable that no ARG or ENV here has set");
        Ok(expanded)
    }
}
