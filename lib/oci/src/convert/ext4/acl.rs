//! POSIX ACLs. `setxattr` takes entries of 8 bytes, and ext4 leaves out the ids that mean nothing.

use super::field::Field;

const TAG: Field = Field(0, 2);
const PERMISSIONS: Field = Field(2, 2);
const OWNER: u64 = 0x01;
const USER: u64 = 0x02;
const OWNING_GROUP: u64 = 0x04;
const GROUP: u64 = 0x08;
const MASK: u64 = 0x10;
const OTHERS: u64 = 0x20;
const CALL_VERSION: [u8; 4] = 2_u32.to_le_bytes();
const DISK_VERSION: [u8; 4] = 1_u32.to_le_bytes();
const NO_ID: [u8; 4] = [0xff; 4];

pub(super) struct Acl {
    pub(super) stored: Vec<u8>,
    /// The nine bits of the mode that go with it.
    pub(super) permissions: u64,
    /// Whether it says more than those bits do.
    pub(super) is_extended: bool,
}

/// Whether `value` is a list without entries, which means no ACL.
pub(super) fn is_empty(value: &[u8]) -> bool {
    value == CALL_VERSION
}

/// Returns `None` for a list that Linux refuses.
pub(super) fn parse(value: &[u8]) -> Option<Acl> {
    let (entries, rest) = value.strip_prefix(&CALL_VERSION)?.as_chunks::<8>();
    let mut stored = DISK_VERSION.to_vec();
    let (mut seen, mut last, mut permissions) = (0, 0, 0);
    for entry in entries {
        let (tag, granted) = (TAG.get(entry), PERMISSIONS.get(entry));
        let named = tag == USER || tag == GROUP;
        let in_order = tag > last || (named && tag == last);
        if !tag.is_power_of_two()
            || tag > OTHERS
            || !in_order
            || granted > 7
            || (named && entry[4..] == NO_ID)
        {
            return None;
        }
        match tag {
            OWNER => permissions |= granted << 6,
            OWNING_GROUP | MASK => permissions = permissions & !0o070 | granted << 3,
            OTHERS => permissions |= granted,
            _ => {}
        }
        (seen, last) = (seen | tag, tag);
        stored.extend_from_slice(if named { entry } else { &entry[..4] });
    }
    let required = OWNER | OWNING_GROUP | OTHERS | if seen & (USER | GROUP) != 0 { MASK } else { 0 };
    let acl = Acl { stored, permissions, is_extended: seen & MASK != 0 };
    (rest.is_empty() && seen & required == required).then_some(acl)
}

/// Turns a stored list back into what [`parse`] takes.
pub(super) fn expand(stored: &[u8]) -> Option<Vec<u8>> {
    let mut rest = stored.strip_prefix(&DISK_VERSION)?;
    let mut value = CALL_VERSION.to_vec();
    while !rest.is_empty() {
        let named = matches!(TAG.get(rest.get(..4)?), USER | GROUP);
        let entry;
        (entry, rest) = rest.split_at_checked(if named { 8 } else { 4 })?;
        value.extend_from_slice(entry);
        value.extend_from_slice(if named { &[] } else { &NO_ID });
    }
    parse(&value).map(|_| value)
}
