//! The variables in a build's steps. Nothing is ever run.
//!
//! | Form | Gives |
//! |---|---|
//! | `$A`, `${A}` | The value, which is empty if `A` is unset |
//! | `${A-w}`, `${A+w}`, `${A?w}` | `w` if it is unset, `w` if it is set, or a failure if it is unset. After a `:`, empty counts as unset |
//! | `${A#p}`, `${A%p}` | The value without its shortest start or end that matches. Doubled, the longest |
//! | `${A/p/w}`, `${A//p/w}` | The value with `w` for the first match, or for each |
//!
//! Backslashes mean something before a `$`: each pair is one, and an odd one keeps the `$` as it
//! is. Inside braces, one also keeps a `}`, and in a pattern any character.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use regex_lite::{NoExpand, Regex};

const LONGEST_EXPANSION: usize = 128 << 10;
/// The sum of each value's length times its pattern's.
const MOST_WORK: usize = 8 << 20;
const DEEPEST: usize = 16;

/// Finds a variable's value.
pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Why the variables in a step's argument cannot be replaced. It never quotes a value.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExpandError {
    #[error("a ${{ has no }}")]
    Unclosed,
    #[error("a ${{...}} takes a name, and then at most one of :- :+ :? - + ? # ## % %% / //")]
    Unsupported,
    #[error("{0} must be set")]
    Required(String),
    #[error(
        "it expands to more than 128 KiB, nests ${{...}} more than 16 deep, or its patterns are too many or too long"
    )]
    TooLarge,
}

/// Replaces variables. It and its clones together spend a bounded time on patterns.
#[derive(Clone, Default)]
pub struct Expander {
    work: Arc<AtomicUsize>,
}

impl Expander {
    /// Replaces each variable in `text`, once.
    pub fn word(&self, text: &str, lookup: Lookup<'_>) -> Result<String, ExpandError> {
        expand(text, Scope { lookup, work: &self.work, depth: 0 }, 0)
    }

    /// The same for the text of a file. The limit is on how much that grows.
    pub fn document(&self, text: &str, lookup: Lookup<'_>) -> Result<String, ExpandError> {
        expand(text, Scope { lookup, work: &self.work, depth: 0 }, text.len())
    }
}

#[derive(Clone, Copy)]
struct Scope<'a> {
    lookup: Lookup<'a>,
    work: &'a AtomicUsize,
    depth: usize,
}

fn expand(mut rest: &str, scope: Scope<'_>, extra: usize) -> Result<String, ExpandError> {
    let mut out = String::new();
    while let Some((before, after)) = rest.split_once('$') {
        if scope.depth > DEEPEST || out.len() > LONGEST_EXPANSION + extra {
            return Err(ExpandError::TooLarge);
        }
        let plain = before.trim_end_matches('\\');
        let backslashes = before.len() - plain.len();
        out.push_str(&before[..plain.len() + backslashes / 2]);
        let (name, tail) = split_name(after);
        let is_named = name.starts_with(|c: char| !c.is_ascii_digit());
        rest = if backslashes % 2 == 1 || !(is_named || after.starts_with('{')) {
            out.push('$');
            after
        } else if is_named {
            out.push_str(&(scope.lookup)(name).unwrap_or_default());
            tail
        } else {
            let (inside, tail) = split_outside_braces(&after[1..], b'}').ok_or(ExpandError::Unclosed)?;
            out.push_str(&braced(inside, Scope { depth: scope.depth + 1, ..scope })?);
            tail
        };
    }
    out.push_str(rest);
    if out.len() > LONGEST_EXPANSION + extra { Err(ExpandError::TooLarge) } else { Ok(out) }
}

fn split_name(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| c != '_' && !c.is_alphanumeric()).unwrap_or(text.len()))
}

/// Splits at the first `mark` that no backslash and no inner `${...}` hides.
fn split_outside_braces(text: &str, mark: u8) -> Option<(&str, &str)> {
    let (mut open, mut at) = (0, 0);
    loop {
        match text.as_bytes().get(at..)? {
            [b'\\', ..] => at += 1,
            [b'$', b'{', ..] => open += 1,
            [b'}', ..] if open > 0 => open -= 1,
            [byte, ..] if *byte == mark && open == 0 => return Some((&text[..at], &text[at + 1..])),
            _ => {}
        }
        at += 1;
    }
}

fn braced(inside: &str, scope: Scope<'_>) -> Result<String, ExpandError> {
    let Scope { lookup, work, .. } = scope;
    let (name, form) = split_name(inside);
    let word = |text: &str| expand(&text.replace("\\}", "}"), scope, 0);
    let (value, operation) = match form.strip_prefix(':') {
        Some(operation) => (lookup(name).filter(|value| !value.is_empty()), operation),
        None => (lookup(name), form),
    };
    match (operation.split_at_checked(1), value) {
        _ if name.is_empty() => Err(ExpandError::Unsupported),
        (_, value) if form.is_empty() => Ok(value.unwrap_or_default()),
        (Some(("-" | "?", _)), Some(value)) => Ok(value),
        (Some(("?", _)), None) => Err(ExpandError::Required(name.into())),
        (Some(("+", _)), None) => Ok(String::new()),
        (Some(("-" | "+", text)), _) => word(text),
        (Some((mark @ ("#" | "%" | "/"), rest)), value) if operation == form => {
            let (rest, is_doubled) = rest.strip_prefix(mark).map_or((rest, false), |rest| (rest, true));
            let (pattern, replacement) = match mark {
                "/" => split_outside_braces(rest, b'/').ok_or(ExpandError::Unsupported)?,
                _ => (rest, ""),
            };
            let pattern = expand(pattern, scope, 0)?;
            let value = value.unwrap_or_default();
            // Finding every match may take a pass for each.
            let passes = if mark == "/" && is_doubled && pattern.contains('*') { value.len() + 1 } else { 1 };
            let cost =
                (value.len() + 16).saturating_mul(pattern.len() + 16).saturating_mul(passes).min(MOST_WORK);
            if work.fetch_add(cost, Ordering::Relaxed) + cost >= MOST_WORK {
                return Err(ExpandError::TooLarge);
            }
            edit(&value, mark, is_doubled, &pattern, &word(replacement)?)
        }
        _ => Err(ExpandError::Unsupported),
    }
}

fn edit(value: &str, mark: &str, is_doubled: bool, pattern: &str, with: &str) -> Result<String, ExpandError> {
    let (mut wanted, mut rest) = (String::new(), pattern.chars());
    while let Some(c) = rest.next() {
        match c {
            '*' if mark == "#" && !is_doubled => wanted += ".*?",
            '*' => wanted += ".*",
            '?' => wanted += ".",
            '\\' => wanted += &regex_lite::escape(&rest.next().unwrap_or(c).to_string()),
            c => wanted += &regex_lite::escape(&c.to_string()),
        }
    }
    let regex = |text: String| Regex::new(&format!("(?s){text}")).map_err(|_| ExpandError::TooLarge);
    let edited = match (mark, is_doubled) {
        ("#", _) => regex(format!("^{wanted}"))?.replace(value, ""),
        ("%", false) => regex(format!("^(.*){wanted}$"))?.replace(value, "$1"),
        ("%", true) => regex(format!("{wanted}$"))?.replace(value, ""),
        (_, false) => regex(wanted)?.replace(value, NoExpand(with)),
        (_, true) => {
            let regex = regex(wanted)?;
            if regex.find_iter(value).count().saturating_mul(with.len()) > LONGEST_EXPANSION {
                return Err(ExpandError::TooLarge);
            }
            regex.replace_all(value, NoExpand(with))
        }
    };
    Ok(edited.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(text: &str) -> Result<String, ExpandError> {
        let big = "x".repeat(100_000);
        let known = [("A", "$B"), ("E", ""), ("V", "3.11.7"), ("P", "a/b*"), ("BIG", &big)];
        Expander::default()
            .word(text, &|name| known.iter().find(|(it, _)| *it == name).map(|(_, value)| (*value).into()))
    }

    #[test]
    fn variables_are_replaced_once_and_all_else_stays_text() {
        for (text, wanted) in [
            ("$A/${A}é$NONE.", "$B/$Bé."),
            ("${E:-${A}}|${E-x}|${NONE-y}|${A:+z}|${E:+z}|${E+w}|${E?}", "$B||y|z||w|"),
            (r"\$A \\$A a\b ${N:-{\}}", r"$A \$B a\b {}"),
            ("$(id) `id` $1 $ \"'", "$(id) `id` $1 $ \"'"),
            ("${V%.*} ${V%%.*} ${V#*.} ${V##*.} ${V%x} ${V#?}", "3.11 3 11.7 7 3.11.7 .11.7"),
            (r"${V/./$A} ${V//./} ${P/\//-} ${P%\*} ${V/1*/x}", "3$B11.7 3117 a-b* a/b 3.x"),
        ] {
            assert_eq!(expanded(text).unwrap(), wanted);
        }
    }

    #[test]
    fn what_cannot_be_expanded_is_refused() {
        assert_eq!(expanded("${A"), Err(ExpandError::Unclosed));
        assert_eq!(expanded("${E:?why}"), Err(ExpandError::Required("E".into())));
        for text in ["${}", "${A:%x}", "${A:}", "${A:1}", "${A^^}", "${A/x}"] {
            assert_eq!(expanded(text), Err(ExpandError::Unsupported), "{text}");
        }
        for text in [
            "$BIG$BIG",
            "${BIG//x/$BIG}",
            "${BIG#$BIG}",
            &"${BIG#y}".repeat(9),
            &("${N:-".repeat(99) + &"}".repeat(99)),
        ] {
            assert_eq!(expanded(text), Err(ExpandError::TooLarge));
        }
    }
}
