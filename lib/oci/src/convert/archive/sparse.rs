//! Which parts of a file the archive holds. Each sparse format lists offsets and lengths:
//!
//! | Format  | The list is                                              |
//! |---------|----------------------------------------------------------|
//! | old GNU | in the header, and goes on in records that follow it     |
//! | PAX 0.0 | in repeated `offset` and `numbytes` records              |
//! | PAX 0.1 | in one `map` record                                      |
//! | PAX 1.0 | at the start of the data, a number a line, after a count |

use std::io::Read;
use std::ops::Range;

use super::header::{self, Header, RECORD};
use super::pax::{Pax, decimal};
use super::{Archive, Content};
use crate::convert::error::{ConvertError, Result, refused, within};
use crate::convert::limits;

impl<R: Read> Archive<R> {
    /// Reads the sparse map, if any, of a file that takes `stored` bytes of the archive.
    pub(super) fn describe_file(&mut self, header: &Header, pax: &Pax, stored: u64) -> Result<Content> {
        let old_map = if header.flag() == b'S' { Some(self.read_old_map(header)?) } else { None };
        self.data_end = self.position + within("it", stored, limits::SIZE)?;
        let (size, map) = if let Some(map) = old_map {
            (header.unsigned(header::SPARSE_SIZE)?, map)
        } else if pax.records().any(|(key, _)| key.starts_with(b"GNU.sparse.")) {
            let map = match (pax.number("GNU.sparse.major")?, pax.number("GNU.sparse.minor")?) {
                (Some(1), Some(0)) => self.read_leading_map()?,
                (None, None) | (Some(0), Some(0 | 1)) => map_in_records(pax).ok_or_else(malformed)?,
                _ => return Err(refused("its version of the GNU sparse format is not supported")),
            };
            let size = pax.number("GNU.sparse.size")?.or(pax.number("GNU.sparse.realsize")?);
            (size.ok_or_else(malformed)?, map)
        } else {
            (stored, vec![0, stored])
        };
        let regions = regions(&map, within("it", size, limits::SIZE)?, self.data_end - self.position);
        Ok(Content::File { size, regions: regions.ok_or_else(malformed)? })
    }

    fn read_old_map(&mut self, header: &Header) -> Result<Vec<u64>> {
        let mut map = Vec::new();
        let mut part = header.sparse_map().ok_or_else(malformed)?.to_vec();
        loop {
            let (pairs, rest) = part.as_chunks::<24>();
            let before = map.len();
            for field in pairs.iter().take_while(|pair| pair[0] != 0).flat_map(|pair| pair.chunks(12)) {
                map.push(header::number(field).and_then(|it| it.try_into().ok()).ok_or_else(malformed)?);
            }
            check_regions(map.len() as u64 / 2)?;
            if rest[0] == 0 {
                return Ok(map);
            }
            if map.len() == before {
                return Err(malformed());
            }
            part = self.next_record()?.ok_or_else(|| self.cut_short())?.to_vec();
        }
    }

    fn read_leading_map(&mut self) -> Result<Vec<u64>> {
        const LONGEST_NUMBER: usize = 20;
        let (mut count, mut map, mut line) = (None, Vec::new(), Vec::new());
        loop {
            let mut record = [0; RECORD];
            self.read_data(&mut record)?;
            for byte in record {
                if byte != b'\n' && line.len() < LONGEST_NUMBER {
                    line.push(byte);
                    continue;
                }
                let number = decimal(&line).filter(|_| byte == b'\n').ok_or_else(malformed)?;
                line.clear();
                match count {
                    None => count = Some(2 * check_regions(number)?),
                    Some(_) => map.push(number),
                }
                if count == Some(map.len() as u64) {
                    return Ok(map);
                }
            }
        }
    }
}

fn map_in_records(pax: &Pax) -> Option<Vec<u64>> {
    if let Some(list) = pax.get("GNU.sparse.map") {
        return list.split(|&byte| byte == b',').map(decimal).collect();
    }
    let keys: [&[u8]; 2] = [b"GNU.sparse.offset", b"GNU.sparse.numbytes"];
    let records = pax.records().filter(|(key, _)| keys.contains(key)).zip(keys.iter().cycle());
    records.map(|((key, value), due)| decimal(value).filter(|_| key == *due)).collect()
}

/// Returns `None` unless the regions ascend, lie within `size`, and add up to `stored`.
fn regions(map: &[u64], size: u64, stored: u64) -> Option<Vec<Range<u64>>> {
    let (pairs, odd) = map.as_chunks();
    let (mut regions, mut end, mut total) = (Vec::new(), 0, 0);
    for &[offset, len] in pairs {
        end = offset.checked_add(len).filter(|&next| offset >= end && next <= size)?;
        total += len;
        regions.push(offset..end);
    }
    (odd.is_empty() && total == stored).then_some(regions)
}

fn check_regions(count: u64) -> Result<u64> {
    if count > limits::SPARSE_REGIONS as u64 {
        return Err(refused(format!("its sparse map has more than {} regions", limits::SPARSE_REGIONS)));
    }
    Ok(count)
}

fn malformed() -> ConvertError {
    refused("its sparse map is malformed or disagrees with its size")
}
