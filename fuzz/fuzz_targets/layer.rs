//! Any bytes are either refused as a layer, or read the same way however the reads are cut.
//! What `Description::of` passes can be read, and reads the same once it is packed.

#![no_main]

use std::{fs, sync::Arc};

use aenv_overlaybd::{Description, Layer, Packing, Stack};

const WINDOW: usize = 16 << 10;
/// Many records may share their data, so a small file can pack to a large one.
const MOST_PACKED: u64 = 1 << 20;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let dir = tempfile::tempdir().unwrap();
    let [input, output] = ["input", "output"].map(|name| dir.path().join(name));
    fs::write(&input, bytes).unwrap();
    let description = Description::of(&input).ok();
    let Ok(layer) = Layer::from_source("input", bytes.to_vec()).map(Arc::new) else {
        return assert_eq!(description, None, "a layer that does not open was described");
    };
    let packed = description.as_ref().filter(|it| it.data_bytes <= MOST_PACKED).map(|description| {
        assert_eq!((description.size, description.virtual_size), (bytes.len() as u64, layer.size()));
        layer.pack(&output, Packing::PLAIN).unwrap();
        Stack::open(&[output]).unwrap()
    });
    let once = Stack::default().with_layers(std::slice::from_ref(&layer));
    let twice = once.with_layers(&[layer]);

    let size = once.size();
    let start = (0..8).map(|n| n * WINDOW as u64);
    for offset in start.chain([size / 2 + 1, size.saturating_sub(1000)]) {
        let (mut whole, mut pieces) = (vec![1; WINDOW], vec![2; WINDOW]);
        // A compressed block is checked when it is read, so a layer that opened may still fail.
        if let Err(error) = once.read_at(&mut whole, offset) {
            assert!(description.is_none(), "a layer that was described cannot be read: {error}");
            continue;
        }
        let (front, back) = pieces.split_at_mut(777);
        twice.read_at(front, offset).unwrap();
        twice.read_at(back, offset.saturating_add(777)).unwrap();
        assert!(whole == pieces, "a layer over itself reads differently at {offset}");
        if let Some(packed) = &packed {
            packed.read_at(&mut pieces, offset).unwrap();
            assert!(whole == pieces, "the packed layer reads differently at {offset}");
        }
    }
});
