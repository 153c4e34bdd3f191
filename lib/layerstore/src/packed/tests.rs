use std::{fs, io::Read, path::PathBuf};

use aenv_overlaybd::LayerWriter;
use fastrand::Rng;
use tempfile::TempDir;

use super::*;
use crate::lazy::{LayerFile, Lazy};

const PAGES: u64 = 256;

struct Layers(TempDir);

impl Layers {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `pages` are in order. Returns the file's bytes.
    fn write(&self, name: &str, pages: impl IntoIterator<Item = (u64, Page)>) -> Vec<u8> {
        let mut layer = LayerWriter::create(self.path(name), PAGES * PAGE as u64).unwrap();
        pages.into_iter().for_each(|(number, page)| layer.write(number * PAGE as u64, &page).unwrap());
        layer.finish().unwrap();
        fs::read(self.path(name)).unwrap()
    }

    fn pack(&self, name: &str, below: &[String], others: &[&str]) -> Option<Vec<String>> {
        let below = below.iter().map(|it| self.path(it)).collect();
        let bases = Bases { below, others: others.iter().map(|it| self.path(it)).collect() };
        let (input, output) = (LayerFile::open(&self.path(name)).unwrap(), self.path(&format!("{name}-new")));
        let bases = Packer::new(Remotes::none()).pack(&input, &bases, &output, &|| true).unwrap();
        bases.inspect(|_| fs::rename(output, self.path(name)).unwrap())
    }

    fn unpack(&self, name: &str) -> io::Result<Vec<u8>> {
        let (path, mut bytes) = (self.path(name), Vec::new());
        Packed::open(&path, File::open(&path)?, Remotes::none())?.reader().read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn size(&self, name: &str) -> usize {
        fs::read(self.path(name)).unwrap().len()
    }
}

fn noise(random: &mut Rng) -> Page {
    let mut page = ZEROS;
    random.fill(&mut page);
    page
}

#[test]
fn every_version_reads_as_it_was_and_costs_about_what_it_changed() {
    for seed in 0..3 {
        let (layers, mut random) = (Layers::new(), Rng::with_seed(seed));
        let disk = Vec::from_iter((0..32).map(|_| noise(&mut random)));
        layers.write("disk", (0..).zip(disk.iter().copied()));
        let mut memory = Vec::from_iter((0..24).map(|_| noise(&mut random)));
        layers.write("m0", (0..).zip(memory.iter().copied()));
        let (mut chain, mut plain) = (vec!["m0".to_owned()], Vec::new());
        for turn in 1..=3 * DEEPEST {
            let changed = Vec::from_iter((0..memory.len()).filter(|_| random.u8(..4) > 0));
            for &number in &changed {
                match random.u8(..12) {
                    0 => memory[number] = disk[random.usize(..disk.len())],
                    1 => memory[number] = memory[random.usize(..memory.len())],
                    2 => memory[number] = ZEROS,
                    _ => memory[number][random.usize(..PAGE)] ^= 1,
                }
            }
            let name = format!("m{turn}");
            plain.push(layers.write(&name, changed.iter().map(|it| (*it as u64, memory[*it]))));
            assert!(!layers.pack(&name, &chain, &["disk"]).unwrap().is_empty());
            chain.push(name);
        }
        for (name, plain) in chain[1..].iter().zip(&plain) {
            assert!(layers.unpack(name).unwrap() == *plain, "{name} of seed {seed}");
        }
        let packed: usize = chain[1..].iter().map(|name| layers.size(name)).sum();
        assert!(packed * 10 < plain.iter().map(Vec::len).sum(), "{packed} with seed {seed}");

        let paths = Vec::from_iter(chain.iter().map(|name| layers.path(name)));
        let (stack, mut read) = (Lazy::reading(Default::default()).stack(&paths).unwrap(), vec![0; 9000]);
        stack.read_at(&mut read, 777).unwrap();
        assert!(read == memory.concat()[777..][..9000]);
        read.fill(0);
        // Some filesystems never say that a page is at hand.
        let is_at_hand = aenv_overlaybd::Source::try_read_into(&File::open(&paths[0]).unwrap(), &mut [0], 0);
        assert!(!is_at_hand || (stack.try_read_at(&mut read, 777) && read == memory.concat()[777..][..9000]));
    }
}

#[test]
fn layer_that_would_not_shrink_is_left_alone() {
    let (layers, mut random) = (Layers::new(), Rng::with_seed(1));
    layers.write("a", (0..64).map(|number| (number, noise(&mut random))));
    assert_eq!(layers.pack("a", &[], &[]), None);
}

#[test]
fn base_that_is_missing_or_another_file_and_any_damage_give_an_error_and_never_other_bytes() {
    let (layers, mut random) = (Layers::new(), Rng::with_seed(2));
    let mut pages = [(); 3].map(|()| noise(&mut random));
    layers.write("base", (0..).zip(pages));
    pages[1][9] ^= 1;
    let plain = layers.write("top", (0..).zip(pages));
    assert_eq!(layers.pack("top", &["base".into()], &[]).unwrap(), ["base"]);
    let packed = fs::read(layers.path("top")).unwrap();
    for place in 0..packed.len() {
        let mut flipped = packed.clone();
        flipped[place] ^= 1 << (place % 8);
        fs::write(layers.path("flipped"), flipped).unwrap();
        assert!(layers.unpack("flipped").ok().is_none_or(|it| it == plain), "byte {place}");
        fs::write(layers.path("cut"), &packed[..place]).unwrap();
        assert!(layers.unpack("cut").is_err());
    }
    layers.write("base", (0..3).map(|number| (number, noise(&mut random))));
    assert!(layers.unpack("top").unwrap_err().to_string().contains("fails its checksum"));
    fs::remove_file(layers.path("base")).unwrap();
    assert!(layers.unpack("top").unwrap_err().to_string().contains("base: No such file"));
}

#[test]
fn small_file_of_any_length_is_read_whole_whether_packed_or_not() {
    let (layers, state) = (Layers::new(), b"registers ".repeat(5001));
    fs::write(layers.path("state"), &state).unwrap();
    assert!(read(&layers.path("state")).unwrap() == state);
    let packed = read_packed(&layers.path("state")).unwrap();
    assert_eq!(layers.pack("state", &[], &[]), Some(Vec::new()));
    assert!(read_packed(&layers.path("state")).unwrap() == packed && layers.size("state") == packed.len());
    assert!(read(&layers.path("state")).unwrap() == state);
}

/// The fixture has a page of zeros, a new one, a copy and a difference, on a base that is made here.
#[test]
fn version_1_is_read_and_a_newer_one_is_refused() {
    let layers = Layers::new();
    let base = [3, 5].map(|step| std::array::from_fn(|at| u8::try_from(at * step % 251).unwrap()));
    layers.write("base", (0..).zip(base));
    let mut pages = [base[1], base[1], ZEROS, [7; PAGE]];
    pages[1][100] ^= 1;
    let mut fixture = include_bytes!("../../fixtures/packed-v1").to_vec();
    fs::write(layers.path("top"), &fixture).unwrap();
    let (lazy, mut read) = (Lazy::reading(Default::default()), vec![1; 4 * PAGE]);
    lazy.stack(&[layers.path("top")]).unwrap().read_at(&mut read, 0).unwrap();
    assert!(read == pages.concat());
    fixture[12] = 2;
    fs::write(layers.path("newer"), fixture).unwrap();
    assert!(lazy.layer(&layers.path("newer")).unwrap_err().to_string().contains("version 2: upgrade aenv"));
}
