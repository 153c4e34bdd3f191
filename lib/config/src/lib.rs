//! Reading settings from a TOML file and from variables, for the node and the gateway alike.
//!
//! An error names the line and the key, and never quotes the line, which may hold a secret.

mod foreign;

use std::{
    env,
    ffi::OsString,
    fs::File,
    io,
    ops::{Range, RangeInclusive},
    path::Path,
};

pub use foreign::Foreign;
use serde::de::DeserializeOwned;
use toml::de::{DeTable, Deserializer};

const LARGEST_FILE: u64 = 1 << 20;

/// Reads a file, but only so far past the limit that [`parse`] can tell.
pub fn read(path: &Path) -> io::Result<String> {
    io::read_to_string(io::Read::take(File::open(path)?, LARGEST_FILE + 1))
}

/// Parses settings. Each of the `foreign` keys is refused, unless its value asks for what happens anyway.
pub fn parse<T: DeserializeOwned>(text: &str, foreign: &[Foreign]) -> Result<T, String> {
    if text.len() as u64 > LARGEST_FILE {
        return Err("it is larger than 1 MiB".into());
    }
    let at = |span: Option<Range<usize>>, problem: &str| {
        let before = span.and_then(|span| text.get(..span.start)).unwrap_or_default();
        format!("line {}: {problem}", before.matches('\n').count() + 1)
    };
    let mut table = DeTable::parse(text).map_err(|error| at(error.span(), error.message()))?;
    let mut refused = foreign::take_out(table.get_mut(), "", foreign);
    refused.sort_by_key(|(span, _)| span.start);
    let mut problems: Vec<_> = refused.into_iter().map(|(span, problem)| at(Some(span), &problem)).collect();
    match serde_path_to_error::deserialize(Deserializer::from(table)) {
        Ok(settings) if problems.is_empty() => return Ok(settings),
        Ok(_) => {}
        Err(error) => {
            problems
                .push(at(error.inner().span(), &explain(&error.path().to_string(), error.inner().message())));
        }
    }
    Err(problems.join("\n"))
}

/// Adds the key to serde's message, and replaces its list of names by the nearest, if one is near.
fn explain(key: &str, message: &str) -> String {
    // They read: unknown field `a`, expected one of `b`, `c`.
    let mut quoted = message.split('`').skip(1).step_by(2);
    let (Some(given), Some((unknown, expected))) = (quoted.next(), message.split_once("`, ")) else {
        return format!("{key}: {message}");
    };
    let place = match unknown.split('`').next() {
        Some("unknown field ") => {
            key.rsplit_once('.').map_or(String::new(), |(table, _)| format!(" in [{table}]"))
        }
        Some("unknown variant ") => format!(" for {key}"),
        _ => return format!("{key}: {message}"),
    };
    let likeness = |name: &str| strsim::jaro_winkler(&given.to_ascii_lowercase(), name);
    match quoted.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|name| likeness(name) > 0.8) {
        Some(nearest) => format!("{unknown}`{place}: did you mean `{nearest}`?"),
        None => format!("{unknown}`{place}: {expected}"),
    }
}

/// Refuses a setting that is out of its range.
pub fn within(key: &str, value: impl Into<u64>, range: RangeInclusive<u64>) -> Result<(), String> {
    match value.into() {
        value if range.contains(&value) => Ok(()),
        value => Err(format!("{key} is {value}, and must be {} to {}", range.start(), range.end())),
    }
}

/// A variable that is set, and not empty.
pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// The same as text. One that was read from a file often ends in a newline, which is dropped.
pub fn text_variable(name: &str) -> Option<String> {
    variable(name).map(|value| value.to_string_lossy().trim().to_owned())
}

/// A variable's words, between commas.
pub fn list_variable(name: &str) -> Option<Vec<String>> {
    let list = text_variable(name)?;
    Some(list.split(',').map(str::trim).filter(|it| !it.is_empty()).map(String::from).collect())
}

/// Declares tables of a configuration, which refuse unknown keys. A key that is left out has the value
/// after its `=`, or else its type's default.
#[macro_export]
macro_rules! tables {
    (@or) => { Default::default() };
    (@or $value:expr) => { $value };
    ($($(#[$outer:meta])* $vis:vis struct $name:ident {
        $($(#[$inner:meta])* $key_vis:vis $key:ident: $kind:ty $(= $value:expr)?,)*
    })*) => {$(
        $(#[$outer])*
        #[derive(Clone, Debug, PartialEq, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        $vis struct $name { $($(#[$inner])* $key_vis $key: $kind,)* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $crate::tables!(@or $($value)?),)* }
            }
        }
    )*};
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, Default, PartialEq, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Settings {
        machine: Machine,
    }

    #[derive(Debug, Default, PartialEq, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Machine {
        vcpu_count: u32,
        password: String,
        kind: Option<Kind>,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Kind {
        Qemu,
        Firecracker,
    }

    const FOREIGN: &[Foreign] = &[
        Foreign { key: "machine.old", harmless: &[], advice: "use vcpu_count" },
        Foreign { key: "gc.on", harmless: &["true"], advice: "it is always on" },
        Foreign { key: "tools", harmless: &[], advice: "there are none" },
    ];

    fn read(text: &str) -> Result<Settings, String> {
        parse(text, FOREIGN)
    }

    #[test]
    fn error_names_the_line_and_the_key_and_what_was_probably_meant() {
        for (text, error) in [
            (
                "[machine]\nvcpus = 4",
                "line 2: unknown field `vcpus` in [machine]: did you mean `vcpu_count`?",
            ),
            ("[Machine]", "line 1: unknown field `Machine`: did you mean `machine`?"),
            ("x = 1", "line 1: unknown field `x`: expected `machine`"),
            (
                "machine.kind = 'QEMU'",
                "line 1: unknown variant `QEMU` for machine.kind: did you mean `qemu`?",
            ),
            (
                "\nmachine.vcpu_count = true",
                "line 2: machine.vcpu_count: invalid type: boolean `true`, expected u32",
            ),
        ] {
            assert_eq!(read(text).unwrap_err(), error);
        }
        assert!(!read("machine.password = 'hunter2' oops").unwrap_err().contains("hunter2"));
    }

    #[test]
    fn foreign_keys_are_all_refused_at_once_unless_they_change_nothing() {
        assert_eq!(read("[gc]\non = true\n[machine]\nvcpu_count = 2").unwrap().machine.vcpu_count, 2);
        let errors = read("[tools]\na = 1\n[gc]\non = false\n[machine]\nold = 1\nvcpus = 1").unwrap_err();
        let expected = [
            "line 1: tools is not supported: there are none",
            "line 4: gc.on can only be true: it is always on",
            "line 6: machine.old is not supported: use vcpu_count",
            "line 7: unknown field `vcpus` in [machine]: did you mean `vcpu_count`?",
        ];
        assert_eq!(errors.lines().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn crlf_and_a_byte_order_mark_read_the_same_and_excess_is_refused() {
        for text in ["[machine]\nvcpu_count = 4\n", "[gc]\n\non = false\n"] {
            assert_eq!(read(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), read(text));
        }
        assert!(read(&"#".repeat(2 << 20)).unwrap_err().contains("1 MiB"));
        assert!(read(&format!("a = {}", "[".repeat(100_000))).is_err());
    }
}
