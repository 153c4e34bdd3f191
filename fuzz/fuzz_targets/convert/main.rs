//! Two tar layers are converted. Each is refused as bad input and leaves nothing behind, or gives
//! the same disk however its stream is cut, and one in which e2fsck finds nothing.
//!
//! Then the first layer's filesystem is harmed. Building on it may fail, but ends without a panic.

#![no_main]

mod entry;

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
    process::Command,
};

use aenv_oci::convert::{ConvertError, convert};
use aenv_overlaybd::Stack;
use arbitrary::Arbitrary;

use entry::{Entry, archive};

const BLOCK: usize = 4096;

#[derive(Arbitrary, Debug)]
struct Input {
    /// The checks are slow, so an input gets one of them.
    check: Check,
    lower: Vec<Entry>,
    upper: Vec<Entry>,
}

#[derive(Arbitrary, Debug)]
enum Check {
    Fsck,
    Cut(u16),
    Harm(Vec<Harm>),
}

/// Changes a byte at or soon after one that is not zero, since most of a filesystem is zeros.
#[derive(Arbitrary, Debug)]
struct Harm {
    block: u8,
    nth: u16,
    after: u8,
    byte: u8,
}

fn try_convert(parents: &[PathBuf], tar: impl Read, output: &Path) -> Result<(), ConvertError> {
    let count = || fs::read_dir(output.parent().unwrap()).unwrap().count();
    let before = count();
    let outcome = convert(parents, tar, output);
    assert_eq!(count(), before + usize::from(outcome.is_ok()), "files were left behind: {outcome:?}");
    outcome
}

fn disk_blocks(layer: &Path) -> Vec<u8> {
    let bytes = fs::read(layer).unwrap();
    // The header and the trailer are the layer's own.
    bytes[BLOCK..bytes.len() - BLOCK].to_vec()
}

fn fsck(layers: &[PathBuf], raw: &Path) {
    Stack::open(layers).unwrap().flatten(raw).unwrap();
    let output = Command::new("e2fsck").arg("-fn").arg(raw).output().expect("e2fsck is on PATH");
    let report = String::from_utf8_lossy(&output.stdout);
    let remarks = report.lines().filter(|line| !line.starts_with("Pass ")).count();
    assert!(output.status.success() && remarks == 1, "{report}");
}

fn harm(layer: &Path, harms: &[Harm]) {
    let mut bytes = fs::read(layer).unwrap();
    let blocks = bytes.len() / BLOCK - 2;
    for harm in harms.iter().take(4) {
        let block = &mut bytes[(1 + usize::from(harm.block) % blocks) * BLOCK..][..BLOCK];
        let used = Vec::from_iter((0..BLOCK).filter(|&at| block[at] != 0));
        let at = used.get(usize::from(harm.nth) % used.len().max(1)).unwrap_or(&0);
        block[(at + usize::from(harm.after % 8)) % BLOCK] = harm.byte;
    }
    fs::write(layer, bytes).unwrap();
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let dir = tempfile::tempdir().unwrap();
    let [lower, upper, other] = ["lower", "upper", "other"].map(|name| dir.path().join(name));
    let (mut layers, mut tar) = (Vec::new(), Vec::new());
    for (entries, output) in [(&input.lower, lower), (&input.upper, upper)] {
        let next = archive(entries);
        if let Err(error) = try_convert(&layers, &next[..], &output) {
            assert!(error.is_bad_input(), "the archive is not blamed: {error}");
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
            break;
        }
        layers.push(output);
        tar = next;
    }
    let Some((top, parents)) = layers.split_last() else { return };
    match &input.check {
        Check::Fsck => fsck(&layers, &other),
        Check::Cut(at) => {
            let (front, back) = tar.split_at(usize::from(*at) % tar.len());
            try_convert(parents, front.chain(back), &other).unwrap();
            assert!(disk_blocks(top) == disk_blocks(&other), "the same archive gave other bytes");
        }
        Check::Harm(harms) => {
            harm(&layers[0], harms);
            let _ = try_convert(&layers[..1], &archive(&input.upper)[..], &other);
        }
    }
});
