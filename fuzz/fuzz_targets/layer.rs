//! Any bytes are either refused as a layer, or read the same way however the reads are cut.

#![no_main]

use std::sync::Arc;

use aenv_overlaybd::{Layer, Stack};

const WINDOW: usize = 16 << 10;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(layer) = Layer::from_source("input", bytes.to_vec()).map(Arc::new) else { return };
    let once = Stack::default().with_layers(std::slice::from_ref(&layer));
    let twice = once.with_layers(&[layer]);

    let size = once.size();
    let start = (0..8).map(|n| n * WINDOW as u64);
    for offset in start.chain([size / 2 + 1, size.saturating_sub(1000)]) {
        let (mut whole, mut pieces) = (vec![1; WINDOW], vec![2; WINDOW]);
        // A compressed block is checked when it is read, so a layer that opened may still fail.
        if once.read_at(&mut whole, offset).is_err() {
            continue;
        }
        let (front, back) = pieces.split_at_mut(777);
        twice.read_at(front, offset).unwrap();
        twice.read_at(back, offset.saturating_add(777)).unwrap();
        assert!(whole == pieces, "a layer over itself reads differently at {offset}");
    }
});
