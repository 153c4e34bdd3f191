//! All that can be seen of a tree of files, on the host or through debugfs.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::fs::{lgetxattr, llistxattr, major, minor};
use sha2::{Digest, Sha256};

use crate::chain::run;

const TYPE: u32 = 0o170_000;
const DIRECTORY: u32 = 0o040_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Node {
    pub(crate) mode: u32,
    pub(crate) owner: (u32, u32),
    pub(crate) modified: (i64, i64),
    pub(crate) links: u64,
    /// The first path of the same inode.
    pub(crate) first_name: PathBuf,
    /// A file's hash, a link's target, or a device's numbers.
    pub(crate) content: String,
    pub(crate) xattrs: BTreeMap<String, Vec<u8>>,
}

pub(crate) type Tree = BTreeMap<PathBuf, Node>;

pub(crate) fn hash(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Where a directory is implied, umoci leaves the time of day on it or on its parent.
pub(crate) fn assert_same(ours: &Tree, umocis: &Tree) {
    assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(umocis.keys()));
    let now = std::time::UNIX_EPOCH.elapsed().unwrap();
    for ((path, ours), mut expected) in ours.iter().zip(umocis.values().cloned()) {
        let age = Duration::from_secs(expected.modified.0.unsigned_abs()).abs_diff(now);
        if expected.mode & TYPE == DIRECTORY && age.as_secs() < 600 {
            expected.modified = ours.modified;
        }
        assert_eq!(*ours, expected, "{path:?}");
    }
}

fn assemble(nodes: BTreeMap<PathBuf, (u64, Node)>) -> Tree {
    let mut first = BTreeMap::new();
    let name = |(path, (ino, node)): (PathBuf, (u64, Node))| {
        let first_name = first.entry(ino).or_insert(path.clone()).clone();
        (path, Node { first_name, ..node })
    };
    nodes.into_iter().map(name).collect()
}

pub(crate) fn of_host(root: &Path) -> Tree {
    let mut nodes = BTreeMap::new();
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let stat = path.symlink_metadata().unwrap();
        let mut links = stat.nlink();
        let content = if stat.is_dir() {
            let children: Vec<_> = path.read_dir().unwrap().map(Result::unwrap).collect();
            // Not every filesystem of a host counts these.
            links = 2 + children.iter().filter(|child| child.file_type().unwrap().is_dir()).count() as u64;
            pending.extend(children.iter().map(fs::DirEntry::path));
            String::new()
        } else if stat.is_file() {
            hash(&fs::read(&path).unwrap())
        } else if stat.is_symlink() {
            String::from_utf8_lossy(&path.read_link().unwrap().into_os_string().into_vec()).into()
        } else {
            format!("{:02}:{:02}", major(stat.rdev()), minor(stat.rdev()))
        };
        let (mut names, mut value) = ([0; 8192], [0; 8192]);
        let len = llistxattr(&path, &mut names).unwrap();
        let xattrs = str::from_utf8(&names[..len]).unwrap().split_terminator('\0').map(|name| {
            let len = lgetxattr(&path, name, &mut value).unwrap();
            (name.to_owned(), value[..len].to_vec())
        });
        let node = Node {
            mode: stat.mode(),
            owner: (stat.uid(), stat.gid()),
            modified: (stat.mtime(), stat.mtime_nsec()),
            xattrs: xattrs.collect(),
            links,
            content,
            ..Node::default()
        };
        nodes.insert(Path::new("/").join(path.strip_prefix(root).unwrap()), (stat.ino(), node));
    }
    assemble(nodes)
}

/// Runs commands in one debugfs, from the disk's directory, and returns what each printed.
pub(crate) fn debugfs(raw: &Path, commands: impl IntoIterator<Item = String>) -> Vec<String> {
    let dir = raw.parent().unwrap();
    fs::write(dir.join("script"), commands.into_iter().map(|line| line + "\n").collect::<String>()).unwrap();
    let output = run(Command::new("debugfs").args(["-f", "script"]).arg(raw).current_dir(dir));
    let output = String::from_utf8_lossy(&output);
    output.split("debugfs: ").skip(1).map(|part| part.split_once('\n').unwrap().1.to_owned()).collect()
}

pub(crate) fn of_disk(raw: &Path) -> Tree {
    let mut paths = vec![(PathBuf::from("/"), 2)];
    let mut level = paths.clone();
    while !level.is_empty() {
        let listings = debugfs(raw, level.iter().map(|(_, ino)| format!("ls -l <{ino}>")));
        let mut below = Vec::new();
        for ((parent, _), listing) in level.iter().zip(listings) {
            // Inode, mode, type, owner, group, size, date, time and name.
            for words in listing.lines().map(|line| Vec::from_iter(line.split_whitespace())) {
                if words.len() < 9 || words[0] == "0" || [".", ".."].contains(&words[8]) {
                    continue;
                }
                let name = unescape(&words[8..].join(" "));
                paths.push((parent.join(OsStr::from_bytes(&name)), words[0].parse::<u64>().unwrap()));
                below.extend(paths.last().filter(|_| words[2] == "(2)").cloned());
            }
        }
        level = below;
    }

    let stats = debugfs(raw, paths.iter().map(|(_, ino)| format!("stat <{ino}>")));
    let mut nodes = Vec::from_iter(stats.iter().map(|stat| parse_stat(stat)));
    let has_data = |node: &Node| node.content.is_empty() && node.mode & TYPE != DIRECTORY;
    let mut commands = Vec::new();
    for ((_, ino), node) in paths.iter().zip(&nodes) {
        commands.extend(has_data(node).then(|| format!("dump <{ino}> {ino}.data")));
        let names = node.xattrs.keys().enumerate();
        commands.extend(names.map(|(index, name)| format!("ea_get -f {ino}.{index} <{ino}> {name}")));
    }
    debugfs(raw, commands);
    for ((_, ino), node) in paths.iter().zip(&mut nodes) {
        let read = |suffix: &str| fs::read(raw.with_file_name(format!("{ino}.{suffix}"))).unwrap();
        if has_data(node) {
            let (data, is_link) = (read("data"), node.mode & TYPE == 0o120_000);
            node.content = if is_link { String::from_utf8_lossy(&data).into() } else { hash(&data) };
        }
        for (index, (name, value)) in node.xattrs.iter_mut().enumerate() {
            *value = read(&index.to_string());
            if name.starts_with("system.posix_acl") {
                // For the ids that mean nothing, debugfs gives 0 and Linux -1.
                let unnamed = value[4..].chunks_mut(8).filter(|entry| ![2, 8].contains(&entry[0]));
                unnamed.for_each(|entry| entry[4..].fill(0xff));
            }
        }
    }
    assemble(paths.into_iter().zip(nodes).map(|((path, ino), node)| (path, (ino, node))).collect())
}

fn parse_stat(stat: &str) -> Node {
    let after = |label| stat.split_once(label).map(|(_, rest)| rest);
    let word = |label| after(label).and_then(|rest| rest.split_whitespace().next());
    let id = |label| word(label).unwrap().parse::<i32>().unwrap().cast_unsigned();
    let nothing = hash(b"");
    let (kind, content) = match word("Type:").unwrap() {
        "FIFO" => (1, Some("00:00")),
        "character" => (2, word("minor number:")),
        "directory" => (4, None),
        "block" => (6, word("minor number:")),
        "regular" => (8, (word("Size:") == Some("0")).then_some(&nothing[..])),
        "symlink" => (10, after("Fast link dest: \"").map(|rest| rest.rsplit_once('"').unwrap().0)),
        other => panic!("an inode is of type {other}"),
    };
    let (seconds, extra) = word("mtime: 0x").unwrap().split_once(':').unwrap();
    let [seconds, extra] = [seconds, extra].map(|text| u32::from_str_radix(text, 16).unwrap());
    let xattrs = after("Extended attributes:\n").unwrap_or("").lines().map_while(|it| it.strip_prefix("  "));
    Node {
        mode: kind << 12 | u32::from_str_radix(word("Mode:").unwrap(), 8).unwrap(),
        owner: (id("User:"), id("Group:")),
        modified: (i64::from(seconds.cast_signed()) + (i64::from(extra & 3) << 32), (extra >> 2).into()),
        links: word("Links:").unwrap().parse().unwrap(),
        content: content.unwrap_or_default().into(),
        xattrs: xattrs.map(|line| (line.split_once(" (").unwrap().0.into(), Vec::new())).collect(),
        ..Node::default()
    }
}

fn unescape(name: &str) -> Vec<u8> {
    let mut parts = name.split("\\x");
    let mut bytes = parts.next().unwrap().as_bytes().to_vec();
    for part in parts {
        bytes.extend(hex::decode(&part[..2]).unwrap());
        bytes.extend(part[2..].bytes());
    }
    bytes
}
