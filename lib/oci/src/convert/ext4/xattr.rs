//! Extended attributes: which are kept, and how they lie in the inode and in one further block.

use std::collections::BTreeMap;

use super::field::{Field, in_memory};
use super::inode::{self, Inode, Kind};
use super::{BLOCK_LEN, Filesystem, ZEROS, acl};
use crate::convert::error::{Result, damaged, quoted, refused};
use crate::convert::limits;

pub(super) const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
pub(super) const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";
/// These describe the machine that built the image, and umoci leaves them out.
const DROPPED: [&[u8]; 8] = [
    b"security.selinux",
    b"trusted.overlay.impure",
    b"trusted.overlay.metacopy",
    b"trusted.overlay.nlink",
    b"trusted.overlay.opaque",
    b"trusted.overlay.origin",
    b"trusted.overlay.redirect",
    b"trusted.overlay.upper",
];

// ext4 stores a number in place of a name's prefix.
const USER: u64 = 1;
const ACCESS: u64 = 2;
const DEFAULT: u64 = 3;
const PREFIXES: [(&[u8], u64); 4] = [(b"user.", USER), (b"trusted.", 4), (b"security.", 6), (b"gnu.", 10)];

const MAGIC: (Field, u64) = (Field(0, 4), 0xea02_0000);
const INODE_HEADER: usize = 4;
const BLOCK_HEADER: usize = 32;
const REFERENCES: Field = Field(4, 4);
const BLOCK_COUNT: Field = Field(8, 4);
const BLOCK_HASH: Field = Field(12, 4);
/// The zeros after the last entry.
const TERMINATOR: usize = 4;

const NAME_LEN: Field = Field(0, 1);
const PREFIX: Field = Field(1, 1);
const VALUE_OFFSET: Field = Field(2, 2);
const VALUE_LEN: Field = Field(8, 4);
const HASH: Field = Field(12, 4);
const NAME: usize = 16;

pub(super) struct Xattr<'a> {
    full_name: &'a [u8],
    prefix: u64,
    name: &'a [u8],
    value: Vec<u8>,
}

impl Xattr<'_> {
    fn len(&self) -> usize {
        (NAME + self.name.len()).next_multiple_of(4) + self.value.len().next_multiple_of(4)
    }

    fn hash(&self) -> u32 {
        let name = self.name.iter().fold(0_u32, |hash, &byte| hash.rotate_left(5) ^ u32::from(byte));
        self.value.chunks(4).fold(name, |hash, bytes| {
            hash.rotate_left(16) ^ bytes.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte))
        })
    }
}

/// Does what `setxattr` would with each attribute. An access ACL also sets `permissions`.
pub(super) fn translate<'a>(
    all: &'a BTreeMap<Vec<u8>, Vec<u8>>,
    kind: Kind,
    permissions: &mut u64,
) -> Result<Vec<Xattr<'a>>> {
    let mut kept = Vec::new();
    for (full_name, value) in all {
        let full_name = &full_name[..];
        let bad = |why| refused(format!("its extended attribute {} {why}", quoted(full_name)));
        if value.is_empty() || DROPPED.contains(&full_name) {
            continue;
        }
        if full_name == ACCESS_ACL || full_name == DEFAULT_ACL {
            if kind == Kind::Symlink || acl::is_empty(value) {
                continue;
            }
            let acl = acl::parse(value).ok_or_else(|| bad("is not a valid ACL"))?;
            let prefix = if full_name == ACCESS_ACL { ACCESS } else { DEFAULT };
            match prefix {
                ACCESS => *permissions = *permissions & !0o777 | acl.permissions,
                _ if kind != Kind::Directory => return Err(bad("is only for directories")),
                _ => {}
            }
            if prefix == DEFAULT || acl.is_extended {
                kept.push(Xattr { full_name, prefix, name: b"", value: acl.stored });
            }
            continue;
        }
        // Linux has no other namespaces, and unpackers skip them: macOS adds `com.apple.*`.
        let known = PREFIXES.iter().find_map(|&(text, prefix)| Some((prefix, full_name.strip_prefix(text)?)));
        let Some((prefix, name)) = known else { continue };
        if name.is_empty() || full_name.len() > limits::NAME {
            return Err(bad("has a name that is empty or over 255 bytes"));
        }
        if prefix == USER && !matches!(kind, Kind::File | Kind::Directory) {
            return Err(bad("is only for files and directories"));
        }
        let is_capability = matches!((value.len(), value.get(3)), (20, Some(2)) | (24, Some(3)));
        if full_name == b"security.capability" && !is_capability {
            return Err(bad("is not a valid set of capabilities"));
        }
        kept.push(Xattr { full_name, prefix, name, value: value.clone() });
    }
    Ok(kept)
}

/// Replaces the attributes of `inode`.
pub(super) fn store(fs: &mut Filesystem, inode: &mut Inode, mut all: Vec<Xattr>) -> Result<()> {
    all.sort_by_key(|xattr| std::cmp::Reverse(xattr.len()));
    let mut inside = (Vec::new(), inode::XATTRS.len() - INODE_HEADER - TERMINATOR);
    let mut outside = (Vec::new(), BLOCK_LEN - BLOCK_HEADER - TERMINATOR);
    for xattr in all {
        let Some((list, room)) = [&mut inside, &mut outside].into_iter().find(|it| it.1 >= xattr.len())
        else {
            let (name, len) = (quoted(xattr.full_name), xattr.value.len());
            return Err(refused(format!(
                "its extended attribute {name} of {len} bytes does not fit: ext4 has 4 KiB for all of a file's"
            )));
        };
        *room -= xattr.len();
        list.push(xattr);
    }

    let area = &mut inode.bytes[inode::XATTRS];
    area.fill(0);
    if !inside.0.is_empty() {
        MAGIC.0.set(area, MAGIC.1);
        encode(&mut area[INODE_HEADER..], 0, &mut inside.0);
    }

    let mut place = inode.get(inode::XATTR_BLOCK);
    if outside.0.is_empty() {
        if place != 0 {
            fs.groups.free_block(&mut fs.blocks, place)?;
            inode.count_blocks(0, 1);
            inode.set(inode::XATTR_BLOCK, 0);
        }
        return Ok(());
    }
    if place == 0 {
        place = fs.groups.allocate_block(&mut fs.blocks)?;
        inode.count_blocks(1, 0);
        inode.set(inode::XATTR_BLOCK, place);
    }
    fs.groups.check_data(&(place..place + 1))?;
    let mut block = ZEROS;
    encode(&mut block, BLOCK_HEADER, &mut outside.0);
    let hash = outside.0.iter().fold(0_u32, |hash, xattr| hash.rotate_left(16) ^ xattr.hash());
    for (field, value) in [MAGIC, (REFERENCES, 1), (BLOCK_COUNT, 1), (BLOCK_HASH, hash.into())] {
        field.set(&mut block, value);
    }
    fs.blocks.replace(place, block)
}

/// Entries go up from `start` in the order that Linux searches, and values down from the end.
fn encode(area: &mut [u8], mut start: usize, all: &mut [Xattr]) {
    all.sort_by_key(|xattr| (xattr.prefix, xattr.name.len(), xattr.name));
    let mut end = area.len();
    for xattr in all {
        end -= xattr.value.len().next_multiple_of(4);
        area[end..][..xattr.value.len()].copy_from_slice(&xattr.value);
        let entry = &mut area[start..];
        NAME_LEN.set(entry, xattr.name.len() as u64);
        PREFIX.set(entry, xattr.prefix);
        VALUE_OFFSET.set(entry, end as u64);
        VALUE_LEN.set(entry, xattr.value.len() as u64);
        HASH.set(entry, xattr.hash().into());
        entry[NAME..][..xattr.name.len()].copy_from_slice(xattr.name);
        start += (NAME + xattr.name.len()).next_multiple_of(4);
    }
}

/// A directory's default ACL, as `getxattr` gives it.
pub(super) fn default_acl(fs: &mut Filesystem, inode: &Inode) -> Result<Option<Vec<u8>>> {
    let mut stored = find_default(&inode.bytes[inode::XATTRS][INODE_HEADER..], 0);
    let place = inode.get(inode::XATTR_BLOCK);
    if stored.is_none() && place != 0 {
        fs.groups.check_data(&(place..place + 1))?;
        stored = find_default(fs.blocks.read(place)?, BLOCK_HEADER);
    }
    stored.map(|stored| acl::expand(stored).ok_or_else(|| damaged("a default ACL is damaged"))).transpose()
}

fn find_default(area: &[u8], mut start: usize) -> Option<&[u8]> {
    loop {
        let entry = area.get(start..start + NAME)?;
        match PREFIX.get(entry) {
            0 => return None,
            DEFAULT => {
                let value = in_memory(VALUE_OFFSET.get(entry));
                return Some(area.get(value..value + in_memory(VALUE_LEN.get(entry))).unwrap_or_default());
            }
            _ => start += (NAME + in_memory(NAME_LEN.get(entry))).next_multiple_of(4),
        }
    }
}
