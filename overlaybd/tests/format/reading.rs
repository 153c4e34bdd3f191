//! Reads that must not wait, reads that do, and the cache of decoded blocks.

use std::path::Path;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::{fs, io, thread};

use aenv_overlaybd::{Disk, Error, Layer, LayerWriter, Packing, Source, Stack, pack};
use tempfile::tempdir;

use crate::pattern;

const SIZE: usize = 2 << 20;

/// A layer's bytes, as if they were far away.
struct Origin {
    bytes: Vec<u8>,
    reads: AtomicUsize,
    /// While set, nothing is at hand, and a read passes the gate twice.
    slow: AtomicBool,
    gate: Barrier,
}

impl Source for &Origin {
    fn size(&self) -> io::Result<u64> {
        self.bytes.size()
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.reads.fetch_add(1, Ordering::SeqCst);
        if self.slow.load(Ordering::SeqCst) {
            self.gate.wait();
            self.gate.wait();
        }
        self.bytes.read_into(buf, offset)
    }

    fn try_read_into(&self, buf: &mut [u8], offset: u64) -> bool {
        !self.slow.load(Ordering::SeqCst) && self.read_into(buf, offset).is_ok()
    }
}

fn packed(dir: &Path, content: &[u8], packing: Packing) -> Vec<u8> {
    let path = dir.join("layer");
    let mut writer = LayerWriter::create(&path, content.len() as u64).unwrap();
    writer.write(0, content).unwrap();
    writer.finish().unwrap();
    pack(&path, &path, packing).unwrap();
    fs::read(path).unwrap()
}

fn stack_on(bytes: Vec<u8>) -> (Stack, &'static Origin) {
    let origin = Origin { bytes, reads: 0.into(), slow: false.into(), gate: Barrier::new(2) };
    let origin = &*Box::leak(Box::new(origin));
    let layer = Layer::from_source("origin", origin).unwrap();
    (Stack::default().with_layers(&[layer.into()]), origin)
}

#[test]
fn a_read_that_waits_for_a_lower_layer_holds_up_no_write_and_no_seal() {
    let (dir, content) = (tempdir().unwrap(), pattern(0, 8192));
    let (stack, origin) = stack_on(packed(dir.path(), &content, Packing::PLAIN));
    let disk = Disk::create(stack.into(), &dir.path().join("upper"), 8192).unwrap();
    disk.write_at(&[1; 4096], 0).unwrap();
    let mut found = [0; 8192];
    assert!(disk.try_read_at(&mut found[4096..], 4096) && found[4096..] == content[4096..]);
    origin.slow.store(true, Ordering::SeqCst);
    assert!(!disk.try_read_at(&mut found, 0));
    thread::scope(|scope| {
        scope.spawn(|| disk.read_at(&mut found, 0).unwrap());
        origin.gate.wait();
        disk.write_at(&[2; 8192], 0).unwrap();
        disk.seal(&dir.path().join("sealed")).unwrap();
        origin.gate.wait();
    });
    assert!(found[..4096] == [1; 4096] && found[4096..] == content[4096..]);
}

#[test]
fn a_compressed_block_is_fetched_once_for_all_of_its_parts() {
    let (dir, content) = (tempdir().unwrap(), pattern(0, SIZE));
    let (stack, origin) = stack_on(packed(dir.path(), &content, Packing::default()));
    let before = origin.reads.load(Ordering::SeqCst);
    for offset in [528 << 10, 520 << 10, 512 << 10] {
        let mut found = [0; 4096];
        stack.read_at(&mut found, offset as u64).unwrap();
        assert!(found == content[offset..][..4096]);
    }
    assert_eq!(origin.reads.load(Ordering::SeqCst), before + 1);
}

#[test]
fn sequential_readers_of_compressed_layers_get_their_own_bytes() {
    let dir = tempdir().unwrap();
    let contents = [pattern(1, SIZE), pattern(2, SIZE)];
    let stacks = contents.each_ref().map(|it| stack_on(packed(dir.path(), it, Packing::default())).0);
    let read_through = |len: usize| {
        let mut found = vec![0; len];
        for offset in (0..=SIZE - len).step_by(len) {
            for (stack, content) in stacks.iter().zip(&contents) {
                stack.read_at(&mut found, offset as u64).unwrap();
                assert!(found == content[offset..][..len], "{len} bytes at {offset}");
            }
        }
    };
    let lengths = [4096, 50_000, 128 << 10, SIZE];
    lengths.into_iter().for_each(read_through);
    thread::scope(|scope| drop(lengths.map(|len| scope.spawn(move || read_through(len)))));
}

#[test]
fn damage_ahead_of_a_reader_fails_only_the_read_that_meets_it() {
    let (dir, content) = (tempdir().unwrap(), pattern(0, SIZE));
    let mut bytes = packed(dir.path(), &content, Packing::default());
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    let (stack, mut found) = (stack_on(bytes).0, vec![0; 32 << 10]);
    let mut failures = 0;
    // The layer's header shifts the blocks by a page.
    for offset in (28 << 10..SIZE - found.len()).step_by(found.len()) {
        match stack.read_at(&mut found, offset as u64) {
            Ok(()) => assert!(found == content[offset..][..found.len()]),
            Err(Error::Damaged { .. }) => failures += 1,
            Err(other) => panic!("{other}"),
        }
    }
    assert_eq!(failures, 1);
}
