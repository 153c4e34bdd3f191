//! A strict reader of finished layers that shares no code with the crate.
//!
//! It asserts what upstream overlaybd and its Rust port need between them, and zeros in every byte
//! that is not in use.

use std::ops::Range;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Decoded {
    pub(crate) tar: bool,
    /// The codec's number, and the block size.
    pub(crate) zfile: Option<(u8, usize)>,
    pub(crate) size: usize,
    pub(crate) uuid: Vec<u8>,
    /// Each record's range of the disk, and its data unless it is zeroed.
    pub(crate) records: Vec<(Range<usize>, Option<Vec<u8>>)>,
}

fn number(bytes: &[u8]) -> usize {
    bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte))
}

#[track_caller]
fn zeros(bytes: &[u8]) {
    assert!(bytes == vec![0; bytes.len()], "unused bytes are not zeros");
}

fn crc(seed: usize, bytes: &[u8]) -> usize {
    let shift = |register: usize, _| (register >> 1) ^ ((register & 1) * 0x82F6_3B78);
    let table: Vec<usize> = (0..256).map(|byte| (0..8).fold(byte, shift)).collect();
    bytes.iter().fold(seed, |register, &byte| table[(register ^ usize::from(byte)) & 0xff] ^ (register >> 8))
}

#[test]
fn the_decoders_crc_gives_the_formats_check_values() {
    assert_eq!((crc(0, b"123456789"), crc(100_007, b"123456789")), (0x58E3_FA20, 0x3C9B_D4E0));
}

pub(crate) fn decode(file: &[u8]) -> Decoded {
    let tar = &file[257..265] == b"ustar\x0000";
    let payload = if tar { untar(file) } else { file };
    let mut decoded = Decoded { tar, ..Decoded::default() };
    if payload.starts_with(b"ZFile") {
        decoded.zfile = Some((payload[76], number(&payload[72..76])));
        lsmt(&decompress(payload), &mut decoded);
    } else {
        lsmt(payload, &mut decoded);
    }
    decoded
}

fn untar(file: &[u8]) -> &[u8] {
    let octal = |field: &[u8]| {
        usize::from_str_radix(str::from_utf8(field).unwrap().trim_end_matches(['\0', ' ']), 8).unwrap()
    };
    for (at, name, kind) in [(0, "overlaybd.pax\0", b'x'), (1024, "overlaybd.commit\0", b'0')] {
        let mut header = file[at..at + 512].to_vec();
        assert!(header.starts_with(name.as_bytes()) && header[156] == kind);
        assert_eq!(&header[257..265], b"ustar\x0000");
        let stated = octal(&header[148..156]);
        header[148..156].fill(b' ');
        assert_eq!(stated, header.iter().map(|&byte| usize::from(byte)).sum::<usize>());
    }
    assert_eq!(octal(&file[1024 + 124..1024 + 136]), 0);
    let (record, rest) = file[512..1024].split_at(octal(&file[124..136]));
    zeros(rest);
    let (len, size) =
        str::from_utf8(record).unwrap().strip_suffix('\n').unwrap().split_once(" size=").unwrap();
    assert_eq!(len.parse(), Ok(record.len()));
    let (payload, end) = file[1536..].split_at(size.parse().unwrap());
    assert_eq!(payload.len() + end.len(), payload.len().next_multiple_of(512) + 1024);
    zeros(end);
    payload
}

fn decompress(file: &[u8]) -> Vec<u8> {
    let (header, trailer) = (&file[..512], &file[file.len() - 512..]);
    for (label, flags) in [(header, 0x1b), (trailer, 0x16)] {
        assert_eq!(hex::encode(&label[..28]), "5a46696c6500010074756a692e79796640416c696261626160000000");
        assert_eq!(number(&label[28..32]), crc(0, &[&label[..28], &[0; 4], &label[32..]].concat()));
        assert_eq!((number(&label[32..40]), label[88]), (flags, 1));
        [68..72, 77..88, 89..512].into_iter().for_each(|unused| zeros(&label[unused]));
    }
    assert_eq!(header[40..], trailer[40..]);
    let [table_at, blocks, size] = [40, 48, 56].map(|at| number(&header[at..at + 8]));
    let (table, block_size) = (&file[table_at..file.len() - 512], number(&header[72..76]));
    assert!([4096, 8192, 16384, 32768].contains(&block_size));
    assert_eq!((table.len(), blocks), (4 * blocks, size.div_ceil(block_size)));
    assert_eq!(number(&header[64..68]), crc(0, table));

    let (mut plain, mut at) = (Vec::new(), 512);
    for stored in table.chunks(4).map(number) {
        let (block, sum) = file[at..at + stored].split_at(stored - 4);
        assert_eq!(number(sum), crc(100_007, block));
        let len = block_size.min(size - plain.len());
        plain.extend(match header[76] {
            1 => lz4_flex::block::decompress(block, len).unwrap(),
            2 => {
                assert_eq!(zstd::zstd_safe::get_frame_content_size(block).unwrap(), Some(len as u64));
                assert_eq!(block[4] & 4, 0, "the frame has a checksum of its own");
                zstd::bulk::decompress(block, len).unwrap()
            }
            other => panic!("codec {other}"),
        });
        at += stored;
    }
    assert_eq!((at, plain.len()), (table_at, size));
    plain
}

fn lsmt(file: &[u8], decoded: &mut Decoded) {
    let (header, trailer) = (&file[..4096], &file[file.len() - 4096..]);
    for label in [header, trailer] {
        assert_eq!(hex::encode(&label[..28]), "4c534d5400010200657e63d29444084ca2d2c8ec4fcfae8a86010000");
        assert_eq!(label[129..134], [0, 0, 0, 1, 1]);
        [92..93, 134..4096].into_iter().for_each(|unused| zeros(&label[unused]));
    }
    let flags = (number(&header[28..32]), number(&trailer[28..32]));
    assert!(flags == (0x07, 0x06) || flags == (0x23, 0x26), "{flags:x?}");
    zeros(&header[32..48]);
    assert_eq!(header[48..], trailer[48..]);
    let [index_at, count, size] = [32, 40, 48].map(|at| number(&trailer[at..at + 8]));
    assert!(index_at % 512 == 0 && count % 256 == 0 && count <= 1_000_000);
    assert_eq!(index_at + 16 * count + 4096, file.len());
    (decoded.size, decoded.uuid) = (size, trailer[56..92].into());

    let (mut end, mut unnamed) = (0, file[..index_at].to_vec());
    for record in file[index_at..][..16 * count].chunks(16) {
        if hex::encode(record) == "ffffffffffff03000000000000000000" {
            end = usize::MAX;
            continue;
        }
        let (a, b) = (number(&record[..8]), number(&record[8..]));
        let (start, len, position) = (a % (1 << 50) * 512, (a >> 50) * 512, b % (1 << 55) * 512);
        assert!(start >= end && len > 0 && start + len <= size && b >> 56 == 0);
        assert!((4096..=index_at).contains(&position));
        end = start + len;
        let data = (b >> 55 == 0).then(|| file[position..position + len].to_vec());
        data.iter().for_each(|_| unnamed[position..position + len].fill(0));
        decoded.records.push((start..end, data));
    }
    // A seal may leave dead sectors. A commit has none.
    if flags.0 == 0x07 {
        zeros(&unnamed[4096..]);
    }
}

impl Decoded {
    pub(crate) fn apply(&self, disk: &mut [u8]) {
        for (range, data) in &self.records {
            match data {
                Some(data) => disk[range.clone()].copy_from_slice(data),
                None => disk[range.clone()].fill(0),
            }
        }
    }
}
