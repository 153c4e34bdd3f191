//! The 512 bytes that start an entry, in the V7, ustar, star and GNU dialects.

use std::ops::Range;

use crate::convert::error::{Result, refused};

pub(super) const RECORD: usize = 512;

/// A number's name and place.
pub(super) struct Number(&'static str, Range<usize>);

pub(super) const MODE: Number = Number("mode", 100..108);
pub(super) const UID: Number = Number("owner", 108..116);
pub(super) const GID: Number = Number("group", 116..124);
pub(super) const SIZE: Number = Number("size", 124..136);
pub(super) const MTIME: Number = Number("modification time", 136..148);
pub(super) const MAJOR: Number = Number("major number", 329..337);
pub(super) const MINOR: Number = Number("minor number", 337..345);
pub(super) const SPARSE_SIZE: Number = Number("sparse size", 483..495);
const CHECKSUM: Range<usize> = 148..156;

pub(super) struct Header([u8; RECORD]);

impl Header {
    /// Returns `None` if the checksum is wrong.
    pub(super) fn parse(record: [u8; RECORD]) -> Option<Self> {
        let stated = number(&record[CHECKSUM])?;
        let mut blanked = record;
        blanked[CHECKSUM].fill(b' ');
        let sum = |value: fn(u8) -> i64| blanked.iter().fold(0, |sum, &byte| sum + value(byte));
        // Sun's tar added signed bytes.
        (stated == sum(i64::from) || stated == sum(|byte| byte.cast_signed().into())).then_some(Self(record))
    }

    pub(super) fn flag(&self) -> u8 {
        self.0[156]
    }

    pub(super) fn path(&self) -> Vec<u8> {
        let name = until_nul(&self.0[..100]);
        let prefix = match (&self.0[257..263], &self.0[508..]) {
            (b"ustar\0", b"tar\0") => until_nul(&self.0[345..476]),
            (b"ustar\0", _) => until_nul(&self.0[345..500]),
            _ => &[],
        };
        if prefix.is_empty() { name.to_vec() } else { [prefix, b"/", name].concat() }
    }

    pub(super) fn link(&self) -> Vec<u8> {
        until_nul(&self.0[157..257]).to_vec()
    }

    /// The start of an old GNU sparse map, followed by the byte that says whether it goes on.
    pub(super) fn sparse_map(&self) -> Option<&[u8]> {
        (&self.0[257..265] == b"ustar  \0").then(|| &self.0[386..483])
    }

    pub(super) fn signed(&self, Number(name, place): Number) -> Result<i64> {
        number(&self.0[place]).ok_or_else(|| refused(format!("the {name} in a header is not a number")))
    }

    pub(super) fn unsigned(&self, field: Number) -> Result<u64> {
        let name = field.0;
        self.signed(field)?.try_into().map_err(|_| refused(format!("the {name} in a header is negative")))
    }
}

pub(super) fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len())]
}

/// Octal text, or two's complement after a set top bit.
pub(super) fn number(field: &[u8]) -> Option<i64> {
    let (&first, rest) = field.split_first()?;
    if first & 0x80 != 0 {
        let top = i64::from((first << 1).cast_signed() >> 1);
        return rest.iter().try_fold(top, |value, &byte| value.checked_mul(256)?.checked_add(byte.into()));
    }
    let start = field.iter().position(|byte| !b" \0".contains(byte)).unwrap_or(field.len());
    until_nul(&field[start..]).trim_ascii_end().iter().try_fold(0, |value, digit| match digit {
        b'0'..=b'7' => Some(value * 8 + i64::from(digit - b'0')),
        _ => None,
    })
}
