//! An instruction's words, with their quotes and escapes resolved and their variables left in.
//!
//! Only the node knows the image's variables, so a word is given in the form that
//! [`aenv_protocol::templates::expand`] reads.

use anyhow::{Result, ensure};

#[derive(Default)]
struct Word(String);

impl Word {
    fn dollar(&mut self, is_variable: bool) {
        let backslashes = self.0.len() - self.0.trim_end_matches('\\').len();
        self.0 += &"\\".repeat(backslashes + usize::from(!is_variable));
        self.0.push('$');
    }

    fn literal(&mut self, c: char) {
        if c == '$' { self.dollar(false) } else { self.0.push(c) }
    }
}

/// Text in which nothing is to be replaced.
pub(super) fn literal(text: &str) -> String {
    let mut word = Word::default();
    text.chars().for_each(|c| word.literal(c));
    word.0
}

/// All of `text` as one word.
pub(super) fn one(text: &str) -> Result<String> {
    Ok(scan(text, false)?.pop().unwrap_or_default())
}

pub(super) fn split(text: &str) -> Result<Vec<String>> {
    scan(text, true)
}

fn scan(text: &str, splits: bool) -> Result<Vec<String>> {
    let (mut words, mut open, mut quote, mut braces) = (Vec::new(), None::<Word>, None, 0_u32);
    let mut rest = text.chars().peekable();
    while let Some(c) = rest.next() {
        if c.is_whitespace() && splits && quote.is_none() && braces == 0 {
            words.extend(open.take().map(|word| word.0));
            continue;
        }
        let word = open.get_or_insert_default();
        match (quote, c) {
            (Some(open), _) if open == c => quote = None,
            (Some('\''), _) => word.literal(c),
            (None, '"' | '\'') => quote = Some(c),
            (None, '\\') => word.literal(rest.next().unwrap_or(c)),
            (Some(_), '\\') => word.literal(rest.next_if(|next| "\"$\\".contains(*next)).unwrap_or(c)),
            (_, '$') => {
                let name = String::from_iter(std::iter::from_fn(|| {
                    rest.next_if(|c| c.is_ascii_alphanumeric() || *c == '_')
                }));
                let is_braced = name.is_empty() && rest.peek() == Some(&'{');
                let is_named = name.starts_with(|c: char| !c.is_ascii_digit());
                word.dollar(is_braced || is_named);
                braces += u32::from(is_braced);
                // Without braces, a name would run on into what follows a quote.
                word.0 += &if is_named { format!("{{{name}}}") } else { name };
            }
            _ => {
                braces = braces.saturating_sub((c == '}').into());
                word.literal(c);
            }
        }
    }
    ensure!(quote.is_none(), "a quote is not closed");
    words.extend(open.map(|word| word.0));
    Ok(words)
}

#[cfg(test)]
mod tests {
    use aenv_protocol::templates::expand;

    #[test]
    fn quotes_and_escapes_decide_what_is_a_variable() {
        let words = super::split(r#"$A "$A"b '$A' \$A "\\$A" '\$A' a\ b "" ${N:-x y} "a\nb" $1"#).unwrap();
        let expanded =
            words.iter().map(|word| expand(word, &|name| (name == "A").then(|| "1".into())).unwrap());
        let wanted = ["1", "1b", "$A", "$A", r"\1", r"\$A", "a b", "", "x y", r"a\nb", "$1"];
        assert_eq!(Vec::from_iter(expanded), wanted);
    }
}
