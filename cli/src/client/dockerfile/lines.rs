//! From a Dockerfile's bytes to its instructions: comments, continuations and here-documents.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};

pub(super) struct Instruction {
    /// Where it begins, counted from 1.
    pub(super) line: usize,
    /// In upper case.
    pub(super) keyword: String,
    pub(super) rest: String,
    pub(super) documents: Vec<Document>,
}

impl Instruction {
    /// For an error.
    pub(super) fn place(&self) -> String {
        format!("line {}: {}", self.line, String::from_iter(self.keyword.escape_debug().take(40)))
    }
}

/// A here-document.
pub(super) struct Document {
    /// What opened it, such as `<<-"END"`.
    pub(super) opening: String,
    pub(super) body: String,
    pub(super) end: String,
    /// Whether its variables stay as they are.
    pub(super) is_quoted: bool,
}

/// Text as editors and shells save it, with `\n` for every end of line.
pub(in crate::client) fn decode(bytes: &[u8]) -> Result<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        String::from_utf16(&Vec::from_iter(pairs.iter().copied().map(unit))).ok().filter(|_| odd.is_empty())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.into()).ok(),
    };
    let text = text.filter(|text| !text.contains('\0')).context("it is not UTF-8 text: save it as that")?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub(super) fn split(text: &str) -> Result<Vec<Instruction>> {
    check_directives(text)?;
    let is_nothing = |line: &str| line.trim().is_empty() || line.trim_start().starts_with('#');
    let (mut lines, mut instructions) = ((1..).zip(text.lines()), Vec::new());
    let all_lines = HashSet::from_iter(text.lines().map(|line| line.trim_start_matches('\t')));
    while let Some((line, first)) = lines.find(|(_, text)| !is_nothing(text)) {
        let (mut whole, mut part) = (String::new(), first);
        // As in BuildKit, a backslash after another does not continue the line.
        while let Some(continued) = part.trim_end().strip_suffix('\\').filter(|it| !it.ends_with('\\')) {
            whole.push_str(continued);
            part = lines.find(|(_, text)| !is_nothing(text)).map_or("", |(_, text)| text);
        }
        whole.push_str(part);
        let (keyword, rest) = whole.trim().split_once(char::is_whitespace).unwrap_or((whole.trim(), ""));
        let (keyword, rest) = (keyword.to_ascii_uppercase(), rest.trim().to_owned());
        let may_open = matches!(&*keyword, "RUN" | "COPY" | "ADD");
        let mut documents = if may_open { openings(&rest, &all_lines) } else { Vec::new() };
        for document in &mut documents {
            let tabs: &[char] = if document.opening.starts_with("<<-") { &['\t'] } else { &[] };
            // Docker would find no end, and the file most likely has stray spaces.
            let is_lax = !all_lines.contains(&*document.end);
            loop {
                match lines.next().map(|(_, text)| text.trim_start_matches(tabs)) {
                    Some(text) if text == document.end || (is_lax && text.trim_end() == document.end) => {
                        break;
                    }
                    Some(text) => document.body.extend([text, "\n"]),
                    None => bail!("line {line}: the here-document has no line that says {}", document.end),
                }
            }
        }
        instructions.push(Instruction { line, keyword, rest, documents });
    }
    Ok(instructions)
}

/// `syntax` and `check` choose BuildKit's parser and its warnings, and change no meaning here.
fn check_directives(text: &str) -> Result<()> {
    let directives = text.lines().map_while(|line| line.trim().strip_prefix('#')?.split_once('='));
    for (line, (name, value)) in (1..).zip(directives) {
        let is_other_escape = name.trim().eq_ignore_ascii_case("escape") && value.trim() != "\\";
        ensure!(!is_other_escape, "line {line}: aenv does not support the escape directive");
    }
    Ok(())
}

/// The here-documents that a command opens, outside its quotes and its arithmetic. Docker knows
/// only those that begin a word, so another counts only if it ends on one of `lines`.
fn openings(command: &str, lines: &HashSet<&str>) -> Vec<Document> {
    let (mut documents, mut quote, mut arithmetic, mut rest) = (Vec::new(), None, 0_u32, command);
    while let Some(c) = rest.chars().next() {
        let mut taken = c.len_utf8();
        match (quote, c) {
            (Some(open), _) if open == c => quote = None,
            (None | Some('"'), '\\') => taken += rest[1..].chars().next().map_or(0, char::len_utf8),
            (Some(_), _) => {}
            (None, '"' | '\'') => quote = Some(c),
            (None, _) if rest.starts_with("((") => (arithmetic, taken) = (arithmetic + 1, 2),
            (None, _) if rest.starts_with("))") => (arithmetic, taken) = (arithmetic.saturating_sub(1), 2),
            (None, _) if rest.starts_with("<<<") => taken = 3,
            (None, _) if rest.starts_with("<<") && arithmetic == 0 => {
                let word = rest[2..].strip_prefix('-').unwrap_or(&rest[2..]).trim_start();
                let length =
                    word.find(|c: char| c.is_whitespace() || ";&|<>()".contains(c)).unwrap_or(word.len());
                taken = rest.len() - word.len() + length;
                let end = word[..length].replace(['"', '\'', '\\'], "");
                let before =
                    command[..command.len() - rest.len()].trim_end_matches(|c: char| c.is_ascii_digit());
                let begins_word = before.chars().next_back().is_none_or(char::is_whitespace);
                if length > 0 && (begins_word || lines.contains(&*end)) {
                    let (opening, is_quoted) = (rest[..taken].into(), word[..length].contains(['"', '\'']));
                    documents.push(Document { opening, body: String::new(), end, is_quoted });
                }
            }
            (None, _) => {}
        }
        rest = &rest[taken..];
    }
    documents
}
