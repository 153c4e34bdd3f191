//! The committed fixtures, and what becomes of damaged copies of them.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use aenv_overlaybd::{Disk, Error, Layer, Stack};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::{image, seeded};

/// Written by `LayerWriter`. The upper layer was written by `Disk`, with the same content.
const PLAIN: &[u8] = include_bytes!("../fixtures/v1.lsmt");
const UPPER: &[u8] = include_bytes!("../fixtures/v1.upper");
const UPPER_INDEX: &[u8] = include_bytes!("../fixtures/v1.upper.index");
const INDEX: usize = 8192;
const TRAILER: usize = 12288;

fn expected() -> Vec<u8> {
    [&[0; 512][..], &[b'a'; 1024], &[0; 1536], &[b'b'; 512], &[0; 4608]].concat()
}

fn read(bytes: Vec<u8>) -> Result<Vec<u8>, Error> {
    let stack = Stack::default().with_layers(&[Layer::from_source("blob", bytes)?.into()]);
    let mut content = vec![0; 8192];
    stack.read_at(&mut content, 0).map(|()| content)
}

fn patched(bytes: &[u8], at: usize, patch: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[at..at + patch.len()].copy_from_slice(patch);
    bytes
}

/// A ZFile of 4 KiB blocks with all checksums.
fn compressed(content: &[u8], codec: u8) -> Vec<u8> {
    let crc = |seed: u32, bytes: &[u8]| (!crc32c::crc32c_append(!seed, bytes)).to_le_bytes();
    let (mut blocks, mut table) = (Vec::new(), Vec::new());
    for block in content.chunks(4096) {
        let stored = match codec {
            1 => lz4_flex::block::compress(block),
            _ => zstd::bulk::compress(block, 3).unwrap(),
        };
        blocks.extend([&stored[..], &crc(100_007, &stored)].concat());
        table.extend(u32::try_from(stored.len() + 4).unwrap().to_le_bytes());
    }
    let mut header = patched(&[0; 512], 0, b"ZFile\0\x01\0tuji.yyf@Alibaba\x60");
    let fields = [0x1b, 512 + blocks.len(), table.len() / 4, content.len()];
    header[32..64].copy_from_slice(&fields.map(|field| (field as u64).to_le_bytes()).concat());
    header[64..68].copy_from_slice(&crc(0, &table));
    (header[73], header[76], header[88]) = (0x10, codec, 1);
    let header = patched(&header, 28, &crc(0, &header));
    [&header[..], &blocks, &table, &patched(&header, 32, &[0x16])].concat()
}

/// A plain ustar archive.
fn archived(content: &[u8]) -> Vec<u8> {
    let header = patched(&[0; 512], 124, format!("{:011o}", content.len()).as_bytes());
    let header = patched(&patched(&header, 148, b"        0"), 257, b"ustar\x0000");
    let sum: u32 = header.iter().copied().map(u32::from).sum();
    [&patched(&header, 148, format!("{sum:06o}\0").as_bytes())[..], content, &[0; 1024]].concat()
}

fn forms() -> [Vec<u8>; 4] {
    [PLAIN.into(), archived(PLAIN), compressed(PLAIN, 1), archived(&compressed(PLAIN, 2))]
}

#[test]
fn the_version_1_layer_reads_in_every_wrapper() {
    for form in forms() {
        assert!(read(form).unwrap() == expected());
    }
}

#[test]
fn the_version_1_upper_layer_reopens() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("upper"), UPPER).unwrap();
    fs::write(dir.path().join("upper.index"), UPPER_INDEX).unwrap();
    let disk = Disk::reopen(Arc::default(), &dir.path().join("upper")).unwrap();
    assert!(image(&disk.seal(&dir.path().join("layer")).unwrap()) == expected());
}

#[test]
fn a_layer_of_a_newer_version_is_refused() {
    assert!(matches!(read(patched(PLAIN, 132, &[2])), Err(Error::Unsupported { .. })));
}

#[test]
fn damage_is_reported_with_file_and_offset() {
    let lz4 = compressed(PLAIN, 1);
    let table = lz4.len() - 512 - 16;
    for (bytes, expected_offset) in [
        (Vec::new(), 0),
        (patched(PLAIN, 0, b"X"), 0),
        (PLAIN[..PLAIN.len() - 512].into(), TRAILER - 512),
        (patched(PLAIN, TRAILER + 40, &[0xff; 8]), TRAILER + 32),
        (patched(PLAIN, TRAILER + 48, &[0xff; 8]), TRAILER + 48),
        (patched(PLAIN, INDEX + 8, &[0xff; 4]), INDEX),
        (patched(PLAIN, INDEX + 16, &[0]), INDEX + 16),
        (patched(PLAIN, INDEX + 16, &[0; 16]), INDEX + 16),
        (patched(&archived(PLAIN), 3, b"X"), 148),
        (patched(&lz4, 56, &[0xff]), 28),
        (patched(&lz4, 520, &[0xaa]), 512),
        (patched(&lz4, table, &[lz4[table] - 1]), table),
    ] {
        match read(bytes) {
            Err(Error::Damaged { path, offset, .. }) => {
                assert_eq!((&*path, offset), (Path::new("blob"), expected_offset as u64));
            }
            other => panic!("damage at {expected_offset} gave {:?}", other.map(drop)),
        }
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn damage_never_panics_and_checksums_never_let_it_through(
        form in 0..4usize,
        changes in vec((any::<Index>(), 0..140usize, any::<u8>()), 1..4),
        cut in proptest::option::weighted(0.1, any::<Index>()),
    ) {
        let mut bytes = forms()[form].clone();
        for (sector, offset, value) in changes {
            // The fields that matter are near the start of a sector.
            let at = (sector.index(bytes.len().div_ceil(512)) * 512 + offset) % bytes.len();
            bytes[at] = value;
        }
        bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
        match read(bytes) {
            Ok(content) => prop_assert!(form < 2 || content == expected()),
            Err(error) => prop_assert!(error.to_string().contains("blob")),
        }
    }
}
