//! The variables that the file itself has set. An image's are the node's to know.

use std::cell::Cell;
use std::collections::BTreeMap;

use aenv_protocol::expand::Expander;
use anyhow::{Result, ensure};

/// A node takes 128 KiB of `ENV`, and as much of `ARG`.
const LARGEST: usize = 256 << 10;

#[derive(Clone)]
enum Value {
    /// An `ARG` that got no value.
    Unset,
    Known(String),
    /// It was made from a variable of the image's.
    Unknown,
}

#[derive(Clone, Default)]
pub(super) struct Variables {
    values: BTreeMap<String, Value>,
    size: usize,
    expander: Expander,
}

fn cost(name: &str, value: &Value) -> usize {
    name.len() + 16 + if let Value::Known(text) = value { text.len() } else { 0 }
}

impl Variables {
    pub(super) fn get(&self, name: &str) -> Option<String> {
        if let Some(Value::Known(value)) = self.values.get(name) { Some(value.clone()) } else { None }
    }

    /// Without a value, it keeps the one that it has.
    pub(super) fn set(&mut self, name: &str, value: Option<String>) -> Result<()> {
        match value {
            None if self.values.contains_key(name) => Ok(()),
            value => self.insert(name, value.map_or(Value::Unset, Value::Known)),
        }
    }

    fn insert(&mut self, name: &str, value: Value) -> Result<()> {
        self.size += cost(name, &value);
        self.size -= self.values.insert(name.into(), value).map_or(0, |old| cost(name, &old));
        ensure!(self.size <= LARGEST, "the variables are larger than 256 KiB together");
        Ok(())
    }

    /// Notes each word as its name's value. Each sees the variables as they were before.
    pub(super) fn assign(&mut self, pairs: &[[String; 2]]) -> Result<()> {
        let mut assigned = Self::default();
        for [name, word] in pairs {
            assigned.insert(name, self.expand_known(word).map_or(Value::Unknown, Value::Known))?;
        }
        assigned.values.into_iter().try_for_each(|(name, value)| self.insert(&name, value))
    }

    pub(super) fn expand(&self, word: &str) -> Result<String> {
        Ok(self.expander.word(word, &|name| self.get(name))?)
    }

    /// For a word that the client needs, and that must not quietly lose a variable of the image's.
    /// One that the file provides for being unset is taken to be so.
    pub(super) fn expand_known(&self, word: &str) -> Result<String> {
        let is_known = Cell::new(true);
        let expanded = self.expander.word(word, &|name| {
            let may_be_unset =
                || [":-", "-", ":+", "+"].iter().any(|it| word.contains(&format!("{{{name}{it}")));
            match self.values.get(name) {
                Some(Value::Unset | Value::Known(_)) => {}
                None if !is_known.get() || may_be_unset() => {}
                Some(Value::Unknown) | None => is_known.set(false),
            }
            self.get(name)
        })?;
        ensure!(is_known.get(), "{word} has a variable that only the image can set: give it with an ARG");
        Ok(expanded)
    }
}
