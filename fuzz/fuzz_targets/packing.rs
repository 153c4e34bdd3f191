//! Layers read the same after each is packed in any way, and after any run of them is merged.

#![no_main]

use std::{fs, path::PathBuf};

use aenv_overlaybd::{Codec, Description, LayerWriter, Packing, Stack, merge, pack};
use arbitrary::Arbitrary;

const SECTOR: usize = 512;
const SIZE: usize = 256 * SECTOR;

#[derive(Arbitrary, Debug)]
struct Input {
    run: (u8, u8),
    layers: Vec<(Wrappers, Vec<Change>)>,
}

#[derive(Arbitrary, Debug)]
struct Wrappers {
    zstd: Option<bool>,
    block_shift: u8,
    tar: bool,
    portable: bool,
}

/// In sectors, from the end of the last change. Data is a repeated pattern, and none is a discard.
#[derive(Arbitrary, Debug)]
struct Change {
    gap: u8,
    len: u8,
    pattern: Vec<u8>,
}

fn packing(wrappers: &Wrappers) -> Packing {
    Packing {
        codec: wrappers.zstd.map(|zstd| if zstd { Codec::Zstd } else { Codec::Lz4 }),
        block_size: 4096 << (wrappers.block_shift % 4),
        tar: wrappers.tar,
        portable: wrappers.portable,
    }
}

fn write(mut writer: LayerWriter, changes: &[Change], model: &mut [u8]) {
    let mut end = 0;
    for Change { gap, len, pattern } in changes {
        let (start, len) = (end + usize::from(gap % 32) * SECTOR, usize::from(len % 96 + 1) * SECTOR);
        let Some(place) = model.get_mut(start..start + len) else { break };
        if pattern.is_empty() {
            place.fill(0);
            writer.zero(start as u64, len as u64).unwrap();
        } else {
            place.copy_from_slice(&pattern.repeat(len.div_ceil(pattern.len()))[..len]);
            writer.write(start as u64, place).unwrap();
        }
        end = start + len;
    }
    writer.finish().unwrap();
}

fn read(layers: &[PathBuf]) -> Vec<u8> {
    let mut disk = vec![1; SIZE];
    Stack::open(layers).unwrap().read_at(&mut disk, 0).unwrap();
    disk
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let dir = tempfile::tempdir().unwrap();
    let [plain, again, merged] = ["plain", "again", "merged"].map(|name| dir.path().join(name));
    let (mut model, mut layers) = (vec![0; SIZE], Vec::new());
    for (number, (wrappers, changes)) in input.layers.iter().take(4).enumerate() {
        write(LayerWriter::create(&plain, SIZE as u64).unwrap(), changes, &mut model);
        let (packed, packing) = (dir.path().join(number.to_string()), packing(wrappers));
        pack(&plain, &packed, packing).unwrap();
        pack(&packed, &again, packing).unwrap();
        assert!(fs::read(&packed).unwrap() == fs::read(&again).unwrap(), "packing twice changed the bytes");

        let [before, after] = [&plain, &packed].map(|path| Description::of(path).unwrap());
        assert_eq!((after.tar, after.zfile.map(|it| it.codec)), (packing.tar, packing.codec));
        assert_eq!((after.data_bytes, after.zeroed_bytes), (before.data_bytes, before.zeroed_bytes));
        layers.push(packed);
    }
    assert!(read(&layers) == model, "packed layers read differently");

    let Some(first) = usize::from(input.run.0).checked_rem(layers.len()) else { return };
    let run = first..=first + usize::from(input.run.1) % (layers.len() - first);
    merge(Stack::open(&layers[run.clone()]).unwrap().layers(), &merged).unwrap();
    layers.splice(run, [merged]);
    assert!(read(&layers) == model, "a merged run reads differently");
});
