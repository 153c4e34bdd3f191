//! From a COPY's sources to its files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use aenv_protocol::templates::components;

use crate::rules::name_pattern;
use crate::{Error, Rules, follow_links};

const MOST_ENTRIES: usize = 500_000;

/// A tree to take files from.
pub struct Context {
    root: PathBuf,
    ignore: Rules,
}

/// A file or directory that a source names. If that is a link, it has been followed.
pub struct Found {
    pub path: PathBuf,
    /// Where it goes, below the target.
    to: PathBuf,
    /// The directory whose layout the target takes, with `--parents`.
    pivot: Option<PathBuf>,
}

/// The files of one COPY.
pub struct Selection {
    /// Each file's path, by where it goes below the target.
    pub(crate) entries: BTreeMap<PathBuf, PathBuf>,
    /// The directories among them that are only on the way to others.
    pub(crate) implied: BTreeSet<PathBuf>,
    /// `.`, or the name of the only file, which may then be the target itself.
    pub source: String,
}

fn is_plain_directory(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|it| it.is_dir())
}

impl Context {
    /// What `ignore` matches is as good as missing.
    pub fn new(root: &Path, ignore: Rules) -> Result<Self, Error> {
        Ok(Self { root: root.canonicalize().map_err(Error::file("open", root))?, ignore })
    }

    fn children(&self, directory: &Path) -> Result<Vec<PathBuf>, Error> {
        let whole = self.real(directory)?;
        let listed: io::Result<Vec<_>> =
            fs::read_dir(&whole).and_then(|it| it.map(|it| Ok(directory.join(it?.file_name()))).collect());
        let mut listed = listed.map_err(Error::file("list", &whole))?;
        listed.sort();
        Ok(listed)
    }

    /// What is at `path` itself, once the links on the way are followed.
    fn entry(&self, path: &Path) -> Result<PathBuf, Error> {
        match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) => Ok(self.real(parent)?.join(name)),
            _ => Ok(self.root.clone()),
        }
    }

    /// Links stay within the tree, as if it were the root.
    fn real(&self, path: &Path) -> Result<PathBuf, Error> {
        follow_links(&self.root, path).map_err(Error::file("open", path))
    }

    /// `**` stands for any number of directories if `is_deep`, and is otherwise `*`.
    fn matching(&self, source: &str, is_deep: bool) -> Result<Vec<PathBuf>, Error> {
        let mut found = vec![PathBuf::new()];
        for name in components(source) {
            let mut next = Vec::new();
            found.retain(|it| self.real(it).is_ok_and(|it| it.is_dir()));
            while let Some(directory) = found.pop() {
                if is_deep && name == "**" {
                    let is_open = |it: &PathBuf| {
                        self.entry(it).is_ok_and(|it| is_plain_directory(&it)) && !self.ignore.ignores_all(it)
                    };
                    found.extend(self.children(&directory)?.into_iter().filter(is_open));
                    next.push(directory);
                } else if self.real(&directory)?.join(name).symlink_metadata().is_ok() {
                    next.push(directory.join(name));
                } else {
                    let wanted = name_pattern(name)?;
                    let is_wanted =
                        |it: &PathBuf| it.file_name().is_some_and(|it| wanted.matches_path(it.as_ref()));
                    next.extend(self.children(&directory)?.into_iter().filter(is_wanted));
                }
            }
            next.sort();
            next.dedup();
            found = next;
        }
        Ok(found)
    }

    /// What a path or a pattern names. A pattern may match nothing. With `parents`, each keeps its
    /// path, or what follows a `/./` in it.
    pub fn find(&self, source: &str, parents: bool) -> Result<Vec<Found>, Error> {
        let dropped = source.split_once("/./").map_or(0, |(before, _)| components(before).len());
        let (matching, mut found) = (self.matching(source, parents)?, Vec::new());
        for named in &matching {
            let path = if parents { self.entry(named) } else { self.real(named) }?;
            if self.ignore.ignores(named) && (!is_plain_directory(&path) || self.ignore.ignores_all(named)) {
                continue;
            }
            if parents {
                let pivot = self.real(&PathBuf::from_iter(named.iter().take(dropped)))?;
                found.push(Found { path, to: named.iter().skip(dropped).collect(), pivot: Some(pivot) });
                continue;
            }
            path.symlink_metadata().map_err(Error::file("follow the link", named))?;
            if path.is_dir() {
                found.push(Found { path, to: PathBuf::new(), pivot: None });
            } else if !self.ignore.ignores(self.inside(&path)) {
                found.push(Found { path, to: named.file_name().unwrap_or_default().into(), pivot: None });
            }
        }
        if found.is_empty() && !source.contains(['*', '?', '[']) {
            return Err(if matching.is_empty() { Error::Missing } else { Error::Ignored }(source.into()));
        }
        Ok(found)
    }

    fn inside<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.root).unwrap_or(path)
    }

    /// All that is in `found`, less what `exclude` matches by where it would go. Links stay links.
    /// Nothing, if the COPY has no effect.
    pub fn select(&self, found: &[Found], exclude: &Rules) -> Result<Option<Selection>, Error> {
        let (mut entries, mut parents, mut has_directory) = (BTreeMap::new(), BTreeMap::new(), false);
        for Found { path, to, pivot } in found {
            self.walk(self.inside(path), to, exclude, &mut entries)?;
            has_directory |= pivot.is_some() || to.as_os_str().is_empty();
            if let Some(pivot) = pivot.as_ref().filter(|_| entries.contains_key(to)) {
                for parent in to.ancestors().skip(1) {
                    parents.insert(parent.to_owned(), self.real(self.inside(&pivot.join(parent)))?);
                }
            }
        }
        parents.retain(|to, _| !entries.contains_key(to));
        let implied = parents.keys().cloned().collect();
        entries.extend(parents);
        entries.remove(Path::new(""));
        let only = entries.keys().next().filter(|_| entries.len() == 1 && !has_directory);
        let source = only.map_or(".".into(), |name| name.to_string_lossy().into());
        Ok((has_directory || !entries.is_empty()).then_some(Selection { entries, implied, source }))
    }

    fn walk(
        &self,
        path: &Path,
        to: &Path,
        exclude: &Rules,
        entries: &mut BTreeMap<PathBuf, PathBuf>,
    ) -> Result<(), Error> {
        let (before, whole) = (entries.len(), self.root.join(path));
        if is_plain_directory(&whole) && !self.ignore.ignores_all(path) && !exclude.ignores_all(to) {
            for child in self.children(path)? {
                self.walk(&child, &to.join(child.file_name().unwrap_or_default()), exclude, entries)?;
            }
        }
        // A directory that is left out still holds what an exception brings back.
        if entries.len() > before || !(self.ignore.ignores(path) || exclude.ignores(to)) {
            entries.insert(to.into(), whole);
        }
        if entries.len() > MOST_ENTRIES { Err(Error::TooMany(MOST_ENTRIES)) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sources that begin with `--` are the flags.
    fn selected(ignore: &str, words: &str) -> Result<String, Error> {
        let dir = tempfile::tempdir().unwrap();
        for path in ["a.py", ".env", "lib/b.py", "lib/b.pyc", "lib/deep/c.py", "[id].js"] {
            fs::create_dir_all(dir.path().join(path).parent().unwrap()).unwrap();
            fs::write(dir.path().join(path), path).unwrap();
        }
        std::os::unix::fs::symlink("/../lib", dir.path().join("out")).unwrap();
        let context = Context::new(dir.path(), Rules::new(ignore.lines())?)?;
        let mut found = Vec::new();
        for source in words.split(' ').filter(|it| !it.starts_with("--")) {
            found.extend(context.find(source, words.contains("--parents"))?);
        }
        let exclude = Rules::new(words.split(' ').filter_map(|it| it.strip_prefix("--exclude=")))?;
        let Some(selection) = context.select(&found, &exclude)? else { return Ok("nothing".into()) };
        let names = Vec::from_iter(selection.entries.keys().map(|it| it.display().to_string()));
        Ok(format!("{}: {}", selection.source, names.join(" ")))
    }

    #[test]
    fn sources_flags_and_dockerignore_choose_what_docker_would() {
        for (ignore, words, wanted) in [
            ("", "./lib/b.py", "b.py: b.py"),
            ("", "../../[id].js", "[id].js: [id].js"),
            ("", "*.py l?b/[^x].pyc *.none", ".: a.py b.pyc"),
            ("", "out/*.py out/deep", ".: b.py c.py"),
            ("", "optional*", "nothing"),
            ("**/*.pyc", "lib/", ".: b.py deep deep/c.py"),
            ("# a.py\n**.pyc\n/lib/deep/\n.*\n*.js\n", ".", ".: a.py lib lib/b.py out"),
            ("*\n!lib/deep\n!a.py\na.*", ".", ".: lib lib/deep lib/deep/c.py"),
            ("", "--exclude=*.pyc --exclude=deep lib", ".: b.py"),
            ("", "--exclude=*.pyc lib/b.*", "b.py: b.py"),
            ("", "--parents lib/deep/c.py", ".: lib lib/deep lib/deep/c.py"),
            ("", "--parents lib/./**/*.py", ".: b.py deep deep/c.py"),
        ] {
            assert_eq!(selected(ignore, words).unwrap(), wanted, "{ignore:?} {words}");
        }
    }

    #[test]
    fn source_that_is_missing_or_ignored_is_refused() {
        for (source, wanted) in [("none", "was not found"), (".env", "leaves it out")] {
            assert!(selected(".env", source).unwrap_err().to_string().contains(wanted), "{source}");
        }
    }
}
