//! Reads the text files that `depmod` writes.

use std::fs;
use std::io;
use std::path::Path;

use glob::Pattern;
use rustix::fs::{Dev, FileType};

use super::{MOUNT, of_this_kernel};

pub(super) struct Index {
    /// Lines of `FILE: DEPENDENCY...`, in which a dependency comes before those that it needs.
    dependencies: String,
    /// Lines of `alias PATTERN MODULE`.
    aliases: String,
    /// Lines of `softdep MODULE pre: NAME... post: NAME...`.
    soft_dependencies: String,
}

impl Index {
    pub(super) fn read(dir: &Path, wanted: &str) -> io::Result<Self> {
        let read = |name| fs::read_to_string(dir.join(name));
        Ok(Self {
            dependencies: read("modules.dep")?,
            aliases: read(if wanted.starts_with("symbol:") { "modules.symbols" } else { "modules.alias" })?,
            soft_dependencies: read("modules.softdep")?,
        })
    }

    /// The files to load for a module's name or alias, in order, each with whether it must load.
    pub(super) fn plan(&self, wanted: &str) -> Vec<(&str, bool)> {
        let (mut plan, mut seen) = (Vec::new(), Vec::new());
        self.add(wanted, true, &mut seen, &mut plan);
        plan
    }

    fn add<'a>(
        &'a self,
        wanted: &str,
        needed: bool,
        seen: &mut Vec<&'a str>,
        plan: &mut Vec<(&'a str, bool)>,
    ) {
        let lines: Vec<_> = match self.line_of(wanted) {
            Some(line) => vec![line],
            None => self.known_as(wanted).filter_map(|module| self.line_of(module)).collect(),
        };
        // Of several drivers that offer the same, some are for other processors.
        let needed = needed && lines.len() == 1;
        for (own, dependencies) in lines {
            for file in dependencies.split_whitespace().rev().chain([own]) {
                if seen.contains(&file) {
                    continue;
                }
                seen.push(file);
                self.soft(name_of(file), "pre:").for_each(|name| self.add(name, false, seen, plan));
                plan.push((file, needed));
                self.soft(name_of(file), "post:").for_each(|name| self.add(name, false, seen, plan));
            }
        }
    }

    fn line_of(&self, module: &str) -> Option<(&str, &str)> {
        let mut lines = self.dependencies.lines().filter_map(|line| line.split_once(':'));
        lines.find(|(file, _)| is_same(name_of(file), module))
    }

    fn known_as(&self, alias: &str) -> impl Iterator<Item = &str> {
        let fits = move |pattern: &str| {
            let (plain, rest) = pattern.split_at(pattern.find(['*', '?', '[']).unwrap_or(pattern.len()));
            match alias.split_at_checked(plain.len()).filter(|(start, _)| is_same(start, plain)) {
                Some((_, end)) => Pattern::new(rest).is_ok_and(|rest| rest.matches(end)),
                None => false,
            }
        };
        let aliases = self.aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.split_once(' '));
        aliases.filter(move |(pattern, _)| fits(pattern)).map(|(_, module)| module)
    }

    fn soft<'a>(&'a self, module: &'a str, when: &'static str) -> impl Iterator<Item = &'a str> {
        let lines = self.soft_dependencies.lines();
        let lists = lines.filter_map(|line| line.strip_prefix("softdep ")?.split_once(' '));
        lists.filter(move |(name, _)| is_same(name, module)).flat_map(move |(_, list)| {
            let from = list.split(' ').skip_while(move |word| *word != when).skip(1);
            from.take_while(|word| !word.ends_with(':'))
        })
    }
}

pub(super) fn name_of(file: &str) -> &str {
    let name = file.rsplit_once('/').map_or(file, |(_, name)| name);
    name.split_once('.').map_or(name, |(name, _)| name)
}

/// In the names of modules, `-` and `_` are the same.
fn is_same(a: &str, b: &str) -> bool {
    let plain = |byte| if byte == b'-' { b'_' } else { byte };
    a.len() == b.len() && a.bytes().map(plain).eq(b.bytes().map(plain))
}

/// A device whose opening loads its driver.
#[derive(Debug, PartialEq)]
pub(crate) struct StaticNode {
    /// Below `/dev`.
    pub(crate) name: String,
    pub(crate) kind: FileType,
    pub(crate) number: Dev,
}

pub(crate) fn static_nodes() -> io::Result<Vec<StaticNode>> {
    let list = fs::read_to_string(of_this_kernel(MOUNT).join("modules.devname"))?;
    Ok(list.lines().filter_map(static_node).collect())
}

/// A line is `MODULE NAME cMAJOR:MINOR`, or has `b` for a block device.
fn static_node(line: &str) -> Option<StaticNode> {
    let mut words = line.split(' ').skip(1);
    let (name, (kind, numbers)) = (words.next()?, words.next()?.split_at_checked(1)?);
    let (major, minor) = numbers.split_once(':')?;
    let kind = if kind == "b" { FileType::BlockDevice } else { FileType::CharacterDevice };
    let number = rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?);
    Some(StaticNode { name: name.into(), kind, number })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(wanted: &str) -> Vec<(String, bool)> {
        let index = Index {
            dependencies:
                "net/br-filter.ko.xz: net/bridge.ko.xz net/llc.ko.xz\nnet/bridge.ko.xz: net/llc.ko.xz\n\
                           net/llc.ko.xz:\nloop.ko.xz:\nfs/big.ko.xz:\ncrc-a.ko.xz:\ncrc-b.ko.xz:\n"
                    .into(),
            aliases: "# Aliases\nalias block-major-7-* loop\nalias rtnl-link-bridge bridge\n\
                      alias fs-big big\nalias crc crc_a\nalias crc crc_b\n"
                .into(),
            soft_dependencies: "softdep big pre: crc post: loop\nsoftdep loop pre: big\n".into(),
        };
        index.plan(wanted).into_iter().map(|(file, needed)| (name_of(file).into(), needed)).collect()
    }

    fn names(wanted: &str) -> String {
        Vec::from_iter(plan(wanted).into_iter().map(|(name, _)| name)).join(" ")
    }

    #[test]
    fn a_name_or_an_alias_brings_its_dependencies_first() {
        assert_eq!(names("br_filter"), "llc bridge br-filter");
        assert_eq!(names("rtnl-link-bridge"), "llc bridge");
        assert!(names("block-major-7-0").ends_with("loop"));
        assert_eq!([names("block-major-70-0"), names("rtnl-link-bridges"), names("")], ["", "", ""]);
    }

    #[test]
    fn soft_dependencies_may_fail_and_may_form_a_cycle() {
        assert_eq!(names("fs-big"), "crc-a crc-b big loop");
        assert_eq!(Vec::from_iter(plan("fs-big").iter().map(|it| it.1)), [false, false, true, false]);
    }

    #[test]
    fn static_nodes_are_read_and_the_heading_is_not() {
        let node = static_node("tun net/tun c10:200").unwrap();
        assert_eq!((&*node.name, node.number), ("net/tun", rustix::fs::makedev(10, 200)));
        assert_eq!(static_node("# Device nodes to trigger on-demand module loading."), None);
    }
}
