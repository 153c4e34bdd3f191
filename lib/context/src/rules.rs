//! Docker's patterns, and lists of them as in `.dockerignore`.

use std::path::Path;

use aenv_protocol::templates::components;
use glob::{MatchOptions, Pattern};

use crate::Error;

const BY_NAME: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

/// Patterns that leave files out, and whether each is an exception.
#[derive(Default)]
pub struct Rules(Vec<(Pattern, bool)>);

/// Docker's patterns differ from the `glob` crate's in `[^a]`, `\`, and `**` inside a name.
fn translate(name: &str) -> String {
    let (mut out, mut rest) = (String::new(), name.chars().peekable());
    while let Some(c) = rest.next() {
        match c {
            '\\' => out += &Pattern::escape(&rest.next().unwrap_or(c).to_string()),
            '[' if rest.next_if_eq(&'^').is_some() => out += "[!",
            '*' if out.ends_with('*') => {}
            c => out.push(c),
        }
    }
    out
}

/// A pattern for one name of a path.
pub(crate) fn name_pattern(name: &str) -> Result<Pattern, Error> {
    Pattern::new(&translate(name)).map_err(|error| Error::Pattern(name.into(), error.msg))
}

impl Rules {
    /// Reads the lines of a `.dockerignore`, or the values of `--exclude`.
    pub fn new<'a>(lines: impl IntoIterator<Item = &'a str>) -> Result<Self, Error> {
        let mut rules = Vec::new();
        for line in lines.into_iter().map(str::trim) {
            let (text, is_exception) =
                line.strip_prefix('!').map_or((line, false), |rest| (rest.trim(), true));
            let deep = |name: &str| match name.strip_prefix("**") {
                Some("") => "**".into(),
                Some(_) => format!("**/{}", translate(name)),
                None => translate(name),
            };
            if !line.starts_with('#') && !components(text).is_empty() {
                let rule = Pattern::new(&Vec::from_iter(components(text).into_iter().map(deep)).join("/"));
                rules.push((rule.map_err(|error| Error::Pattern(line.into(), error.msg))?, is_exception));
            }
        }
        Ok(Self(rules))
    }

    /// The last rule that matches the path, or a directory above it, decides.
    pub(crate) fn ignores(&self, path: &Path) -> bool {
        let matches = |rule: &Pattern| {
            path.ancestors().any(|it| !it.as_os_str().is_empty() && rule.matches_path_with(it, BY_NAME))
        };
        self.0.iter().rfind(|(rule, _)| matches(rule)).is_some_and(|(_, is_exception)| !is_exception)
    }

    /// Whether a directory is left out with all that is below it, so that no exception applies.
    pub(crate) fn ignores_all(&self, directory: &Path) -> bool {
        let may_apply = |rule: &Pattern| {
            let leading = Vec::from_iter(rule.as_str().split('/').take(directory.iter().count())).join("/");
            leading.contains("**")
                || Pattern::new(&leading).is_ok_and(|it| it.matches_path_with(directory, BY_NAME))
        };
        self.ignores(directory) && !self.0.iter().any(|(rule, is_exception)| *is_exception && may_apply(rule))
    }
}
