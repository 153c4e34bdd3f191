//! A packed file has any frames and references, and is harmed. A read fails, or gives the right pages.

#![no_main]

use aenv_layerstore::fuzz::{FuzzedPage, packed_file};
use arbitrary::Arbitrary;

#[derive(Arbitrary, Debug)]
struct Input {
    /// Each byte fills half a page.
    frames: Vec<Vec<u8>>,
    pages: Vec<FuzzedPage>,
    harm: Vec<(u16, u8)>,
}

libfuzzer_sys::fuzz_target!(|input: Input| packed_file(&input.frames, &input.pages, &input.harm));
