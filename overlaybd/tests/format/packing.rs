//! Packing and merging, judged by the separate decoder.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io};

use aenv_overlaybd::{Codec, Description, Disk, Layer, LayerWriter, Packing, Source, Stack, merge, pack};
use proptest::collection::vec;
use proptest::prelude::*;
use tempfile::tempdir;

use crate::decoder::decode;
use crate::{image, pattern, seeded};

const SIZE: usize = 200 * 512;

fn packing(codec: Option<Codec>, block_size: u32, tar: bool) -> Packing {
    let mut packing = Packing::default();
    (packing.codec, packing.block_size, packing.tar) = (codec, block_size, tar);
    packing
}

/// What the layer at `path` makes of a disk that was full of 0xAA.
fn over_other_data(path: &Path) -> Vec<u8> {
    let mut disk = vec![0xaa; SIZE];
    decode(&fs::read(path).unwrap()).apply(&mut disk);
    disk
}

fn whole_layer(path: &Path, data: &[u8]) {
    let mut writer = LayerWriter::create(path, data.len() as u64).unwrap();
    writer.write(0, data).unwrap();
    writer.finish().unwrap();
}

proptest! {
    #![proptest_config(seeded(48))]

    /// Each layer is a list of (start, length, discard), in sectors.
    #[test]
    fn sealed_merged_and_packed_layers_keep_the_rules_and_the_content(
        layers in vec(vec((0..170usize, 1..30usize, any::<bool>()), 0..8), 1..4),
        codec in prop::sample::select(vec![None, Some(Codec::Lz4), Some(Codec::Zstd)]),
        (shift, tar) in (0..4, any::<bool>()),
    ) {
        let dir = tempdir().unwrap();
        let [upper, merged, packed, again] = ["u", "m", "p", "a"].map(|name| dir.path().join(name));
        let disk = Disk::create(Arc::default(), &upper, SIZE as u64).unwrap();
        let (mut model, mut replayed, mut stack) = (vec![0xaa; SIZE], vec![0xaa; SIZE], Arc::default());
        for (number, changes) in layers.iter().enumerate() {
            for &(start, sectors, discard) in changes {
                let place = &mut model[start * 512..][..sectors * 512];
                place.copy_from_slice(&pattern(start + number, sectors * 512));
                if discard {
                    place.fill(0);
                    disk.discard(start as u64 * 512, place.len() as u64).unwrap();
                } else {
                    disk.write_at(place, start as u64 * 512).unwrap();
                }
            }
            let sealed = dir.path().join(number.to_string());
            stack = disk.seal(&sealed).unwrap();
            decode(&fs::read(sealed).unwrap()).apply(&mut replayed);
        }
        prop_assert!(replayed == model);
        merge(stack.layers(), &merged).unwrap();
        prop_assert!(over_other_data(&merged) == model);

        let packing = packing(codec, 4096_u32 << shift, tar);
        pack(&merged, &packed, packing).unwrap();
        prop_assert!(over_other_data(&packed) == model);
        let found = decode(&fs::read(&packed).unwrap());
        prop_assert_eq!((found.tar, found.zfile), (tar, codec.map(|codec| (codec as u8, 4096_usize << shift))));
        prop_assert_eq!((found.size, found.uuid), (SIZE, decode(&fs::read(&merged).unwrap()).uuid));
        prop_assert!(image(&Stack::open(std::slice::from_ref(&packed)).unwrap()) == image(&stack));
        pack(&packed, &again, packing).unwrap();
        prop_assert!(fs::read(&again).unwrap() == fs::read(&packed).unwrap());
    }
}

#[test]
fn a_range_longer_than_a_record_and_a_batch_is_written_and_packed_whole() {
    let dir = tempdir().unwrap();
    let (path, data) = (dir.path().join("layer"), pattern(0, (9 << 20) + 512));
    whole_layer(&path, &data);
    for packed in [false, true] {
        if packed {
            pack(&path, &path, Packing::default()).unwrap();
        }
        let (found, mut disk) = (decode(&fs::read(&path).unwrap()), vec![0; data.len()]);
        found.apply(&mut disk);
        assert!(disk == data && found.records.len() == 2 && found.tar == packed);
    }
    let layer = Description::of(&path).unwrap();
    assert_eq!(
        (layer.tar, layer.zfile.unwrap().codec, layer.data_bytes),
        (true, Codec::Zstd, (9 << 20) + 512)
    );
    assert!(layer.size < 1 << 20);
}

#[test]
fn a_merged_layer_has_the_size_of_its_run_and_a_run_that_shrinks_is_refused() {
    let dir = tempdir().unwrap();
    let [small, large, no_size, merged] = ["s", "l", "n", "m"].map(|name| dir.path().join(name));
    whole_layer(&small, &[1; 512]);
    whole_layer(&large, &[2; 1024]);
    whole_layer(&no_size, &[]);
    let merge_all = |run: &[_]| merge(Stack::open(run).unwrap().layers(), &merged);
    merge_all(&[small.clone(), large.clone(), no_size.clone()]).unwrap();
    assert_eq!(Layer::open(&merged).unwrap().size(), 1024);
    merge_all(&[no_size]).unwrap();
    assert_eq!(Layer::open(&merged).unwrap().size(), 0);
    assert!(merge_all(&[large, small]).unwrap_err().to_string().contains("smaller"));
}

#[test]
fn a_block_size_that_upstream_cannot_read_is_refused_and_leaves_nothing() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("layer");
    whole_layer(&path, &[1; 512]);
    for size in [0, 2048, 12288, 65536] {
        let error = pack(&path, &dir.path().join("packed"), packing(Some(Codec::Lz4), size, false));
        assert!(error.unwrap_err().to_string().contains("block size"));
    }
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}

#[test]
#[ignore = "packs layers of a million records"]
fn over_a_million_records_are_joined_where_that_is_right_and_else_refused() {
    let dir = tempdir().unwrap();
    let (path, packed) = (dir.path().join("layer"), dir.path().join("packed"));
    // First `data` sectors of data with zeroed ones between them, and then long ranges of zeros.
    let write = |data: u64| {
        let mut writer = LayerWriter::create(&path, 1 << 40).unwrap();
        for step in 0..1_000_001 {
            match step < 2 * data && step % 2 == 0 {
                true => writer.write(step * 512, &[1; 512]).unwrap(),
                false if step < 2 * data => writer.zero(step * 512, 512).unwrap(),
                false => writer.zero((1 << 30) + step * (256 << 10), 128 << 10).unwrap(),
            }
        }
        writer.finish().unwrap();
    };
    write(0);
    let error = pack(&path, &packed, Packing::default()).unwrap_err().to_string();
    assert!(error.contains("at most 1000000") && !packed.exists(), "{error}");
    pack(&path, &packed, Packing::PLAIN).unwrap();

    write(500);
    pack(&path, &packed, Packing::default()).unwrap();
    let (range, data) = decode(&fs::read(&packed).unwrap()).records.swap_remove(0);
    assert!(range == (0..512_000) && data.unwrap() == [[1; 512], [0; 512]].concat().repeat(500));
}

/// Has one wrong byte until it has been told to forget that place `stubborn` times.
struct Flaky {
    bytes: Vec<u8>,
    wrong_at: u64,
    stubborn: AtomicUsize,
}

impl Source for Flaky {
    fn size(&self) -> io::Result<u64> {
        self.bytes.size()
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.bytes.read_into(buf, offset)?;
        let place = self.wrong_at.checked_sub(offset).and_then(|at| buf.get_mut(usize::try_from(at).ok()?));
        place
            .filter(|_| self.stubborn.load(Ordering::Relaxed) > 0)
            .into_iter()
            .for_each(|byte| *byte ^= 0x40);
        Ok(())
    }

    fn forget(&self, offset: u64, len: u64) -> bool {
        if (offset..offset + len).contains(&self.wrong_at) {
            self.stubborn.fetch_sub(1, Ordering::Relaxed);
        }
        true
    }
}

#[test]
fn any_byte_that_fails_a_check_is_forgotten_and_read_again() {
    let dir = tempdir().unwrap();
    let (path, data) = (dir.path().join("layer"), pattern(0, 8192));
    whole_layer(&path, &data);
    pack(&path, &path, packing(Some(Codec::Zstd), 4096, true)).unwrap();
    let bytes = fs::read(&path).unwrap();
    let read = |wrong_at: usize, stubborn: usize| {
        let source = Flaky { bytes: bytes.clone(), wrong_at: wrong_at as u64, stubborn: stubborn.into() };
        let mut found = vec![0; data.len()];
        Stack::default()
            .with_layers(&[Layer::from_source("flaky", source)?.into()])
            .read_at(&mut found, 0)?;
        Ok::<_, aenv_overlaybd::Error>(found)
    };
    assert!((0..bytes.len()).all(|at| read(at, 1 + at % 3).unwrap() == data));
    // The first block of data follows that of the header, which takes less than this.
    assert!(read(1536 + 512 + 200, 100).unwrap_err().to_string().contains("fails its checksum"));
}
