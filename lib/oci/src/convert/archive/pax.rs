//! PAX headers: records of the form `LENGTH KEY=VALUE\n`, where a value may hold any byte.

use crate::convert::error::{ConvertError, Result, quoted, refused};
use crate::convert::ext4::Time;

/// The records in their order, which matters to the oldest sparse format.
#[derive(Default)]
pub(super) struct Pax(Vec<(Vec<u8>, Vec<u8>)>);

impl Pax {
    pub(super) fn parse(mut bytes: &[u8]) -> Result<Self> {
        let mut records = Vec::new();
        while !bytes.is_empty() {
            let record = take_record(&mut bytes);
            records.push(record.ok_or_else(|| refused("a PAX header has a malformed record"))?);
        }
        Ok(Self(records))
    }

    /// Unpackers disagree on whether a global header applies, so it may only hold a comment.
    pub(super) fn check_global(&self) -> Result<()> {
        match self.0.iter().find(|(key, _)| key != b"comment") {
            Some((key, _)) => Err(refused(format!("a global PAX header sets {}", quoted(key)))),
            None => Ok(()),
        }
    }

    pub(super) fn records(&self) -> impl DoubleEndedIterator<Item = (&[u8], &[u8])> {
        self.0.iter().map(|(key, value)| (&key[..], &value[..]))
    }

    /// The last record wins, and an empty value is no value.
    pub(super) fn get(&self, key: &str) -> Option<&[u8]> {
        let (_, value) = self.records().rfind(|record| record.0 == key.as_bytes())?;
        (!value.is_empty()).then_some(value)
    }

    pub(super) fn number(&self, key: &str) -> Result<Option<u64>> {
        self.get(key).map(|text| decimal(text).ok_or_else(|| not_a_number(key))).transpose()
    }

    pub(super) fn time(&self, key: &str) -> Result<Option<Time>> {
        self.get(key).map(|text| time(text).ok_or_else(|| not_a_number(key))).transpose()
    }

    pub(super) fn extended_attributes(&self) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
        self.records()
            .filter_map(|(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value.to_vec())))
    }
}

pub(super) fn decimal(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}

fn not_a_number(key: &str) -> ConvertError {
    refused(format!("its PAX record {key} is not a number in range"))
}

fn take_record(bytes: &mut &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    let space = bytes.iter().position(|&byte| byte == b' ')?;
    let (record, rest) = bytes.split_at_checked(decimal(&bytes[..space])?.try_into().ok()?)?;
    let body = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let (key, value) = body.split_at(body.iter().position(|&byte| byte == b'=')?);
    *bytes = rest;
    (!key.is_empty() && !key.contains(&0)).then(|| (key.to_vec(), value[1..].to_vec()))
}

fn time(text: &[u8]) -> Option<Time> {
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    if !fraction.bytes().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let (seconds, nanoseconds): (i64, u32) = (whole.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?);
    Some(match whole.starts_with('-') && nanoseconds > 0 {
        true => Time { seconds: seconds.checked_sub(1)?, nanoseconds: 1_000_000_000 - nanoseconds },
        false => Time { seconds, nanoseconds },
    })
}
