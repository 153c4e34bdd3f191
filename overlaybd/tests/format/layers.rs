use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::slice;
use std::sync::Arc;

use aenv_overlaybd::{Error, Layer, LayerWriter, Stack, import_raw};
use proptest::collection::vec;
use proptest::prelude::*;
use tempfile::tempdir;

use crate::{image, pattern, seeded};

fn layer(path: PathBuf, size: u64, offset: u64, data: &[u8]) -> PathBuf {
    let mut writer = LayerWriter::create(&path, size).unwrap();
    writer.write(offset, data).unwrap();
    writer.finish().unwrap();
    path
}

fn files_in(dir: &Path) -> usize {
    fs::read_dir(dir).unwrap().count()
}

proptest! {
    #![proptest_config(seeded(64))]

    /// Each layer is a list of (gap, length, zeroed), in sectors.
    #[test]
    fn a_stack_reads_like_its_layers_applied_to_an_array(
        layers in vec(vec((0..20usize, 1..30usize, any::<bool>()), 0..10), 1..7),
        (offset, len) in (0..300_000usize, 0..40_000usize),
    ) {
        const SIZE: usize = 500 * 512;
        let dir = tempdir().unwrap();
        let (mut model, mut paths) = (vec![0; SIZE], Vec::new());
        for (number, ranges) in layers.iter().enumerate() {
            paths.push(dir.path().join(number.to_string()));
            let mut writer = LayerWriter::create(&paths[number], SIZE as u64).unwrap();
            let mut end = 0;
            for &(gap, sectors, zeroed) in ranges {
                let (start, len) = (end + gap * 512, sectors * 512);
                end = start + len;
                if zeroed {
                    model[start..end].fill(0);
                    writer.zero(start as u64, len as u64).unwrap();
                } else {
                    model[start..end].copy_from_slice(&pattern(number + start, len));
                    writer.write(start as u64, &model[start..end]).unwrap();
                }
            }
            writer.finish().unwrap();
        }
        let stack = Stack::open(&paths).unwrap();
        prop_assert!(image(&stack) == model);
        let add = |stack: Stack, path| stack.with_layers(&[Arc::new(Layer::open(path).unwrap())]);
        prop_assert!(image(&paths.iter().fold(Stack::default(), add)) == model);
        stack.flatten(&dir.path().join("raw")).unwrap();
        prop_assert!(fs::read(dir.path().join("raw")).unwrap() == model);

        let mut part = vec![0xee; len];
        stack.read_at(&mut part, offset as u64).unwrap();
        model.resize(400_000, 0);
        prop_assert!(part == model[offset..offset + len]);
    }
}

#[test]
fn a_stack_may_have_no_layers_or_hundreds() {
    let mut bytes = [1; 10];
    Stack::open(&[]).unwrap().read_at(&mut bytes, u64::MAX).unwrap();
    assert_eq!(bytes, [0; 10]);

    let dir = tempdir().unwrap();
    let expected = pattern(0, 300 * 512);
    let paths = expected.chunks(512).zip(0..).map(|(sector, number)| {
        layer(dir.path().join(number.to_string()), (number + 1) * 512, number * 512, sector)
    });
    assert!(image(&Stack::open(&paths.collect::<Vec<_>>()).unwrap()) == expected);
}

#[test]
fn ranges_longer_than_a_record_and_offsets_past_2_tib_survive() {
    let dir = tempdir().unwrap();
    let (offset, data) = (3 << 40, pattern(0, 9 << 20));
    let stack = Stack::open(&[layer(dir.path().join("big"), 4 << 40, offset, &data)]).unwrap();
    let mut found = vec![0; data.len()];
    stack.read_at(&mut found, offset).unwrap();
    assert!(found == data);
}

#[test]
fn a_writer_refuses_bad_ranges_and_leaves_nothing_when_dropped() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("layer");
    assert!(matches!(LayerWriter::create(&path, 100), Err(Error::Size { .. })));
    let mut writer = LayerWriter::create(&path, 8192).unwrap();
    writer.write(1024, &[1; 512]).unwrap();
    for (offset, len) in [(512, 512), (2049, 512), (2048, 100), (8192, 512), (!511, 1024)] {
        assert!(matches!(writer.zero(offset, len), Err(Error::Range { .. })));
    }
    assert!(!path.exists());
    drop(writer);
    assert_eq!(files_in(dir.path()), 0);
}

#[test]
fn importing_and_flattening_skip_holes_and_zeros() {
    let dir = tempdir().unwrap();
    let [raw, imported, flat] = ["raw", "layer", "flat"].map(|name| dir.path().join(name));
    let file = File::create(&raw).unwrap();
    file.write_all_at(&pattern(1, 5000), 100).unwrap();
    file.write_all_at(&vec![0; 2 << 20], 1 << 20).unwrap();
    file.write_all_at(&pattern(2, 300), 8 << 20).unwrap();
    import_raw(&raw, &imported).unwrap();
    assert!(imported.metadata().unwrap().len() <= 6 * 4096);

    Stack::open(&[imported]).unwrap().flatten(&flat).unwrap();
    file.set_len((8 << 20) + 512).unwrap();
    assert!(fs::read(&flat).unwrap() == fs::read(&raw).unwrap());
    assert!(flat.metadata().unwrap().blocks() * 512 < 1 << 20);
}

#[test]
fn a_failed_flatten_leaves_the_output_as_it_was() {
    let dir = tempdir().unwrap();
    let path = layer(dir.path().join("layer"), 8192, 0, &[1; 8192]);
    let stack = Stack::open(slice::from_ref(&path)).unwrap();
    assert!(stack.flatten(&path).unwrap_err().to_string().contains("also an input"));
    assert!(stack.flatten(dir.path()).unwrap_err().to_string().contains("not a regular file"));

    let output = dir.path().join("output");
    fs::write(&output, "precious").unwrap();
    File::options().write(true).open(&path).unwrap().set_len(5000).unwrap();
    assert!(matches!(stack.flatten(&output), Err(Error::Read { .. })));
    assert_eq!(fs::read(&output).unwrap(), b"precious");
    assert_eq!(files_in(dir.path()), 2);
}
