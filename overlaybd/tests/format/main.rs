//! Layers, stacks and disks, through the crate's public interface.

mod config;
mod damage;
mod decoder;
mod disk;
mod golden;
mod layers;
mod packing;
mod reading;

use aenv_overlaybd::Stack;
use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Bytes that differ from place to place and from seed to seed, and are never zero.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (1..=251).cycle().skip(seed % 251).take(251).collect();
    let mut bytes = period.repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

fn image(stack: &Stack) -> Vec<u8> {
    let mut bytes = vec![0xee; usize::try_from(stack.size()).unwrap()];
    stack.read_at(&mut bytes, 0).unwrap();
    bytes
}
