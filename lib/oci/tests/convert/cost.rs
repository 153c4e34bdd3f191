//! What layers cost, how the filesystem grows, and that its bytes never vary.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use aenv_oci::convert::{VERSION, convert};
use aenv_overlaybd::Stack;

use crate::chain::Chain;
use crate::layer::*;
use crate::tree::{self, debugfs};

const GROUP: u64 = 128 << 20;

fn size(chain: &Chain) -> u64 {
    Stack::open(&chain.layers).unwrap().size()
}

/// Long names, so that few files give the directory an index of two levels.
fn crowd(files: std::ops::Range<usize>) -> Vec<u8> {
    archive(files.map(|n| empty(format!("big/{n:0250}"))))
}

#[test]
fn a_layer_costs_its_own_files_however_large_the_base() {
    let mut chain = Chain::new();
    assert!(chain.add(&[]) <= 48 << 10);
    assert_eq!(size(&chain), GROUP);
    chain.add(&crowd(0..7000));
    chain.checked();
    chain.add(&crowd(7000..9000));
    assert_eq!(size(&chain), 2 * GROUP);
    assert!(debugfs(&chain.checked(), ["htree big".into()])[0].contains("Indirect levels: 1"));

    for round in 0..3 {
        let cost =
            chain.add(&archive([dir("big"), file(format!("big/{round:0255}"), noise(round, 1 << 20))]));
        assert!(cost <= (1 << 20) + (72 << 10), "{cost}");
    }
    assert_eq!(chain.add(&archive([dir("big")])), 8 << 10);
    chain.checked();
    assert!(chain.add(&archive([empty("big/.wh..wh..opq")])) <= 64 << 10);
    assert_eq!(chain.tree().len(), 2);
}

#[test]
fn large_and_fragmented_files_span_groups_and_deep_trees() {
    // Four extents fit an inode and 340 a block, so these need two levels of blocks.
    let (mut fragmented, large) = (noise(1, 1400 * 8192), noise(2, 60 << 20));
    fragmented.chunks_mut(8192).for_each(|pair| pair[4096..].copy_from_slice(&[0; 4096]));
    let mut chain = Chain::new();
    chain.add(&archive([file("fragmented", &fragmented), file("large", &large)]));
    assert_eq!(size(&chain), 2 * GROUP);
    let found = chain.tree();
    assert_eq!(found[Path::new("/fragmented")].content, tree::hash(&fragmented));
    assert_eq!(found[Path::new("/large")].content, tree::hash(&large));
    chain.add(&archive([empty(".wh.fragmented"), empty(".wh.large")]));
    chain.add(&archive([file("reuses-blocks", "x")]));
    assert_eq!(chain.tree()[Path::new("/reuses-blocks")].content, tree::hash(b"x"));
}

#[test]
#[ignore = "takes a minute"]
fn half_a_million_files_reach_a_second_block_of_descriptors() {
    let mut chain = Chain::new();
    chain.add(&archive((0..70_000).map(|n| dir(format!("directories/{n}")))));
    for part in 0..5 {
        chain.add(&archive((0..100_000).map(|n| empty(format!("{part}/{n}")))));
    }
    assert!(size(&chain) > 65 * GROUP);
    assert!(chain.add(&archive([file("0/new", "x")])) <= 72 << 10);
    chain.checked();
}

#[test]
#[ignore = "writes 9 GiB"]
fn a_file_may_exceed_8_gib() {
    let (mut chain, len) = (Chain::new(), 9 << 30);
    let header = archive([empty("huge").size(len)]);
    chain.layers.push(chain.dir.path().join("huge"));
    convert(&[], header[..512].chain(io::repeat(7).take(len)), &chain.layers[0]).unwrap();
    assert!(debugfs(&chain.checked(), ["stat huge".into()])[0].contains(&format!("Size: {len}")));
}

fn fixture_archives() -> [Vec<u8>; 2] {
    let default = acl(&[(1, 7, 0), (2, 6, 1000), (4, 5, 0), (16, 7, 0), (32, 5, 0)]);
    let base = [
        dir("etc").xattr("system.posix_acl_default", default).xattr("user.note", "n".repeat(200)),
        file("etc/motd", "hello\n").owner(70_000, 5).pax("mtime", "1600000000.5"),
        symlink("slow", format!("{}etc", "./".repeat(40))),
        device(b'3', "null", 1, 3),
    ];
    let crowd = (0..17).map(|n| empty(format!("big/{n:0250}")));
    [archive(base.into_iter().chain(crowd)), archive([link("slow/d/motd", "etc/motd"), empty(".wh.null")])]
}

fn fixtures() -> Vec<PathBuf> {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
    Vec::from_iter((0..2).map(|index| dir.join(format!("convert-v{VERSION}-{index}.lsmt"))))
}

/// If this fails, cached layers no longer fit together: raise `VERSION` and write new fixtures.
#[test]
fn the_same_archives_give_the_bytes_of_the_fixtures() {
    let mut chain = Chain::new();
    fixture_archives().iter().for_each(|archive| _ = chain.add(archive));
    let stacks = [&chain.layers, &fixtures()].map(|layers| Stack::open(layers).unwrap());
    assert_eq!(stacks[0].size(), stacks[1].size());
    let mut pieces = [vec![0; 1 << 20], vec![0; 1 << 20]];
    for offset in (0..stacks[0].size()).step_by(1 << 20) {
        stacks.iter().zip(&mut pieces).for_each(|(stack, piece)| stack.read_at(piece, offset).unwrap());
        assert!(pieces[0] == pieces[1], "the disks differ in the MiB at {offset}");
    }
}

#[test]
fn the_same_archives_give_the_same_files() {
    let files = || {
        let mut chain = Chain::new();
        fixture_archives().iter().for_each(|archive| _ = chain.add(archive));
        Vec::from_iter(chain.layers.iter().map(|layer| std::fs::read(layer).unwrap()))
    };
    assert!(files() == files());
}

#[test]
fn the_fixtures_take_a_further_layer() {
    let mut chain = Chain::new();
    fixture_archives().iter().for_each(|archive| _ = chain.add(archive));
    chain.layers = fixtures();
    chain.add(&archive([file("slow/motd", "new"), empty("big/more")]));
    tree::assert_same(&chain.tree(), &chain.unpack());
}
