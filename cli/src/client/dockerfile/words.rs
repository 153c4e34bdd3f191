//! An instruction's words, with their quotes and escapes resolved and their variables left in.
//!
//! Only the node knows the image's variables, so a word is given in the form that
//! [`aenv_protocol::expand::Expander`] reads.

use std::{iter::Peekable, str::Chars};

use anyhow::{Result, ensure};

fn push_dollar(word: &mut String, is_variable: bool) {
    let backslashes = word.len() - word.trim_end_matches('\\').len();
    *word += &"\\".repeat(backslashes + usize::from(!is_variable));
    word.push('$');
}

fn push_literal(word: &mut String, c: char) {
    if c == '$' { push_dollar(word, false) } else { word.push(c) }
}

/// Text in which nothing is to be replaced.
pub(super) fn literal(text: &str) -> String {
    let mut word = String::new();
    text.chars().for_each(|c| push_literal(&mut word, c));
    word
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Words,
    One,
    /// Its quotes are text.
    Document,
}

/// All of `text` as one word.
pub(super) fn one(text: &str) -> Result<String> {
    Ok(scan(text, Form::One)?.pop().unwrap_or_default())
}

/// The body of a here-document as one word.
pub(super) fn document(text: &str) -> Result<String> {
    Ok(scan(text, Form::Document)?.pop().unwrap_or_default())
}

pub(super) fn split(text: &str) -> Result<Vec<String>> {
    scan(text, Form::Words)
}

fn scan(text: &str, form: Form) -> Result<Vec<String>> {
    let (mut words, mut open, mut quote) = (Vec::new(), None::<String>, None);
    // For each `${` that is open, the quote around it, and whether it holds a pattern.
    let mut braces: Vec<(Option<char>, bool)> = Vec::new();
    let mut rest = text.chars().peekable();
    while let Some(c) = rest.next() {
        if c.is_whitespace() && form == Form::Words && quote.is_none() && braces.is_empty() {
            words.extend(open.take());
            continue;
        }
        let word = open.get_or_insert_default();
        let is_pattern = braces.last().is_some_and(|(_, is_pattern)| *is_pattern);
        let plain = match (quote, c) {
            (Some(open), _) if open == c => {
                quote = None;
                continue;
            }
            (Some('\''), _) => c,
            (None, '"' | '\'') if form != Form::Document => {
                quote = Some(c);
                continue;
            }
            (None, '\\') => rest.next().unwrap_or(c),
            (Some(_), '\\') => rest.next_if(|next| "\"$\\".contains(*next)).unwrap_or(c),
            (None, '}') if let Some((outer, _)) = braces.pop() => {
                word.push(c);
                quote = outer;
                continue;
            }
            (_, '$') => {
                if let Some(is_pattern) = variable(&mut rest, word) {
                    braces.push((quote.take(), is_pattern));
                }
                continue;
            }
            (None, _) => {
                word.push(c);
                continue;
            }
            (Some(_), _) => c,
        };
        if (plain == '}' && !braces.is_empty()) || (is_pattern && "*?/\\".contains(plain)) {
            word.push('\\');
        }
        push_literal(word, plain);
    }
    ensure!(quote.is_none(), "a quote is not closed");
    words.extend(open);
    Ok(words)
}

/// Reads what follows a `$`. If that opens a brace, returns whether a pattern is next.
fn variable(rest: &mut Peekable<Chars>, word: &mut String) -> Option<bool> {
    let is_braced = rest.next_if_eq(&'{').is_some();
    // A shell's own parameters, such as `$1` and `$$`, are never set here.
    if !is_braced && rest.next_if(|c| "@*#?-$!".contains(*c)).is_some() {
        return None;
    }
    let is_number = rest.peek().is_some_and(char::is_ascii_digit);
    let is_part = |c: &char| if is_number { c.is_ascii_digit() } else { c.is_alphanumeric() || *c == '_' };
    let name = String::from_iter(std::iter::from_fn(|| rest.next_if(is_part)));
    if is_braced {
        push_dollar(word, true);
        word.extend(["{", &name]);
        return Some(rest.peek().is_some_and(|c| "#%/".contains(*c)));
    }
    if name.is_empty() {
        push_dollar(word, false);
    } else if !is_number {
        // Without braces, a name would run on into what follows a quote.
        push_dollar(word, true);
        word.extend(["{", &name, "}"]);
    }
    None
}

#[cfg(test)]
mod tests {
    use aenv_protocol::expand::Expander;

    #[test]
    fn quotes_and_escapes_decide_what_is_a_variable() {
        let lookup = |name: &str| (name == "A").then(|| "1".into());
        for (text, wanted) in [
            (
                r#"$A "$A"b '$A' \$A "\\$A" '\$A' a\ b """#,
                &["1", "1b", "$A", "$A", r"\1", r"\$A", "a b", ""][..],
            ),
            (r#"${N:-x y} "a\nb" "$$ x" $1a ${2:-b} $ a$"#, &["x y", r"a\nb", " x", "a", "b", "$", "a$"]),
            (r#""${N:-"a b"}" ${N:-'}'} "${A%'*'}" ${A%*} a}"#, &["a b", "}", "1", "1", "a}"]),
        ] {
            let words = super::split(text).unwrap();
            assert_eq!(
                Vec::from_iter(words.iter().map(|word| Expander::default().word(word, &lookup).unwrap())),
                wanted
            );
        }
        let document = super::document("it's \"$A\" \\$A\n").unwrap();
        assert_eq!(Expander::default().word(&document, &lookup).unwrap(), "it's \"1\" $A\n");
    }
}
