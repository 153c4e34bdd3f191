//! Tar archives with right checksums, over few names, so that entries collide in every way.

use arbitrary::Arbitrary;
use tar::Header;

const NAMES: [&str; 8] = ["a", "b", "c", "..", ".", ".wh.a", ".wh.b", ".wh..wh..opq"];
const PAX_KEYS: [&str; 16] = [
    "path",
    "linkpath",
    "size",
    "uid",
    "mtime",
    "SCHILY.xattr.user.a",
    "SCHILY.xattr.trusted.b",
    "SCHILY.xattr.security.capability",
    "SCHILY.xattr.system.posix_acl_access",
    "SCHILY.xattr.system.posix_acl_default",
    "GNU.sparse.major",
    "GNU.sparse.minor",
    "GNU.sparse.map",
    "GNU.sparse.numblocks",
    "GNU.sparse.size",
    "GNU.sparse.realsize",
];

/// Indexes into [`NAMES`].
#[derive(Arbitrary, Debug)]
struct Path(u8, Option<(u8, Option<u8>)>);

#[derive(Arbitrary, Debug)]
pub struct Entry {
    path: Path,
    kind: Kind,
    mode: u16,
    pax: Vec<(u8, Value)>,
}

#[derive(Arbitrary, Debug)]
enum Kind {
    File(Value),
    Directory,
    HardLink(Path),
    Symlink {
        to: Path,
        absolute: bool,
        padding: u8,
    },
    Device {
        block: bool,
        major: u16,
        minor: u32,
    },
    /// Enough long names for a directory to need an index.
    Crowd(u8),
    /// A file whose header is overwritten before it gets its checksum.
    Odd {
        flag: u8,
        at: u16,
        bytes: [u8; 4],
        data: Value,
    },
}

#[derive(Arbitrary, Debug)]
enum Value {
    Repeat(u8, u16),
    Bytes(Vec<u8>),
    Number(u64),
    Numbers {
        lines: bool,
        numbers: Vec<u16>,
    },
    /// The permissions of the owner, a named user, the group, the mask and others.
    Acl([u8; 5]),
}

impl Path {
    fn text(&self) -> String {
        let parts = [Some(self.0), self.1.map(|rest| rest.0), self.1.and_then(|rest| rest.1)];
        Vec::from_iter(parts.into_iter().flatten().map(|n| NAMES[usize::from(n) % NAMES.len()])).join("/")
    }
}

impl Value {
    fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Repeat(byte, len) => vec![*byte; usize::from(len % 10_000)],
            Self::Bytes(bytes) => bytes.clone(),
            Self::Number(number) => number.to_string().into(),
            Self::Numbers { lines, numbers } => Vec::from_iter(numbers.iter().map(u16::to_string))
                .join(if *lines { "\n" } else { "," })
                .into(),
            Self::Acl(granted) => {
                let entry = |(tag, granted): (u8, &u8)| [tag, 0, granted % 8, 0, 7, 0, 0, 0];
                let entries = [1, 2, 4, 0x10, 0x20].into_iter().zip(granted).flat_map(entry);
                [2, 0, 0, 0].into_iter().chain(entries).collect()
            }
        }
    }
}

fn record(key: &str, value: &[u8]) -> Vec<u8> {
    let body = [b" ", key.as_bytes(), b"=", value, b"\n"].concat();
    let len = (body.len()..).find(|len| len.to_string().len() + body.len() == *len).unwrap();
    [len.to_string().as_bytes(), &body].concat()
}

fn append(out: &mut Vec<u8>, flag: u8, path: &str, data: &[u8], edit: impl FnOnce(&mut Header)) {
    let mut header = Header::new_gnu();
    header.as_old_mut().linkflag = [flag];
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.set_size(data.len() as u64);
    edit(&mut header);
    header.set_cksum();
    out.extend_from_slice(header.as_bytes());
    out.extend_from_slice(data);
    out.resize(out.len().next_multiple_of(512), 0);
}

impl Entry {
    fn write(&self, out: &mut Vec<u8>) {
        let pax = self.pax.iter().take(4);
        let pax =
            pax.map(|(key, value)| record(PAX_KEYS[usize::from(*key) % PAX_KEYS.len()], &value.bytes()));
        if !self.pax.is_empty() {
            append(out, b'x', "pax", &Vec::from_iter(pax).concat(), |_| ());
        }
        let path = self.path.text();
        let mode = |header: &mut Header| header.set_mode(self.mode.into());
        let link = |target: String| move |header: &mut Header| header.set_link_name_literal(target).unwrap();
        match &self.kind {
            Kind::File(data) => append(out, b'0', &path, &data.bytes(), mode),
            Kind::Directory => append(out, b'5', &path, b"", mode),
            Kind::HardLink(to) => append(out, b'1', &path, b"", link(to.text())),
            Kind::Symlink { to, absolute, padding } => {
                let target =
                    "/".repeat((*absolute).into()) + &"./".repeat((padding % 31).into()) + &to.text();
                append(out, b'2', &path, b"", link(target));
            }
            Kind::Device { block, major, minor } => append(out, b'3' + u8::from(*block), &path, b"", |it| {
                it.set_device_major((*major).into()).and(it.set_device_minor(minor >> 11)).unwrap();
            }),
            Kind::Crowd(count) => {
                (0..count % 100).for_each(|n| append(out, b'6', &format!("{path}/{n:060}"), b"", mode));
            }
            Kind::Odd { flag, at, bytes, data } => append(out, *flag, &path, &data.bytes(), |header| {
                header.as_mut_bytes()[usize::from(at % 508)..][..4].copy_from_slice(bytes);
            }),
        }
    }
}

pub fn archive(entries: &[Entry]) -> Vec<u8> {
    let mut out = Vec::new();
    entries.iter().take(12).for_each(|entry| entry.write(&mut out));
    out.extend([0; 1024]);
    out
}
