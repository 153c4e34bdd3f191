//! Keys that people bring along from another program, and that we do not have.

use std::ops::Range;

use toml::de::{DeTable, DeValue};

/// A key, or a whole table.
pub struct Foreign {
    /// With dots.
    pub key: &'static str,
    /// The values that ask for what happens anyway: `true`, `false`, `[]`, or a string without quotes.
    pub harmless: &'static [&'static str],
    /// What to do instead.
    pub advice: &'static str,
}

impl Foreign {
    /// Why `value` cannot be had, if it cannot. `name` is the key, or a variable that stands for it.
    pub fn objection(&self, name: &str, value: &str) -> Option<String> {
        let is_harmless = self.harmless.iter().any(|it| it.eq_ignore_ascii_case(value));
        (!is_harmless).then(|| match self.harmless {
            [] => format!("{name} is not supported: {}", self.advice),
            [only, ..] => format!("{name} can only be {only}: {}", self.advice),
        })
    }
}

/// Removes the foreign keys below `prefix`, and returns the objections to them with their places.
pub(crate) fn take_out(
    table: &mut DeTable,
    prefix: &str,
    foreign: &[Foreign],
) -> Vec<(Range<usize>, String)> {
    let mut objections = Vec::new();
    for name in Vec::from_iter(table.keys().cloned()) {
        let (key, below) = (format!("{prefix}{}", name.get_ref()), format!("{prefix}{}.", name.get_ref()));
        let goes =
            match (foreign.iter().find(|it| it.key == key), table.get_mut(&name).map(|it| it.get_mut())) {
                (Some(known), Some(value)) => {
                    objections.extend(known.objection(&key, &plain(value)).map(|it| (name.span(), it)));
                    true
                }
                (None, Some(DeValue::Table(inner)))
                    if foreign.iter().any(|it| it.key.starts_with(&below)) =>
                {
                    objections.extend(take_out(inner, &below, foreign));
                    inner.is_empty()
                }
                _ => false,
            };
        if goes {
            table.remove(&name);
        }
    }
    objections
}

fn plain(value: &DeValue) -> String {
    match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Boolean(switch) => switch.to_string(),
        DeValue::Array(list) if list.is_empty() => "[]".into(),
        other => other.type_str().into(),
    }
}
