//! The `--name=value` words that an instruction may begin with.

use anyhow::{Result, bail};

/// Each flag's name and value, without quotes and escapes, and the rest of the instruction.
pub(super) fn take(mut rest: &str) -> (Vec<(String, String)>, &str) {
    let mut flags = Vec::new();
    while rest.starts_with("--") {
        let (mut flag, mut quote, mut chars) = (String::new(), None, rest.chars());
        while let Some(c) = chars.next() {
            match (quote, c) {
                (None, c) if c.is_whitespace() => break,
                (None, '"' | '\'') => quote = Some(c),
                (Some(open), c) if open == c => quote = None,
                (_, '\\') => flag.extend(chars.next()),
                (_, c) => flag.push(c),
            }
        }
        rest = chars.as_str().trim_start();
        if flag == "--" {
            break;
        }
        let (name, value) = flag.split_once('=').unwrap_or((&flag, ""));
        flags.push((name.into(), value.into()));
    }
    (flags, rest)
}

/// A flag that stands alone is true.
pub(super) fn boolean(name: &str, value: &str) -> Result<bool> {
    match &*value.to_ascii_lowercase() {
        "" | "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => bail!("{name} is true or false"),
    }
}
