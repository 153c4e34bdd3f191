//! The overlaybd layered block format.
//!
//! A [`Layer`] is an immutable file that maps some sectors of a virtual disk to data or to
//! zeros. A [`Stack`] merges layers into one read-only image, and a [`Disk`] puts a writable
//! upper layer on top of a stack. Layers are made by a [`LayerWriter`], or by sealing a disk.
//! [`merge`] makes one layer of several, and [`pack`] wraps one for a registry.
//!
//! ```text
//! Source -> [tar] -> [ZFile] -> Layer -> Stack -> Disk --seal--> Layer
//! ```
//!
//! Everything is synchronous and may be shared between threads. I/O is `pread` and `pwrite`:
//! it is nearly always served by the page cache, where a ring only adds a hand-over.

mod blob;
mod config;
mod describe;
mod disk;
mod error;
mod extent;
mod layer;
mod lsmt;
mod merge;
mod pack;
mod raw;
mod restate;
mod stack;
mod streams;
mod tar;
mod write_back;
mod writer;
mod zfile;

pub use blob::{Source, Wait, open_file};
pub use config::{Download, ImageConfig, Lower, Upper, UpperMode};
pub use describe::{Compression, Description};
pub use disk::Disk;
pub use error::Error;
pub use layer::{Layer, unwrap};
pub use merge::merge;
pub use pack::{Packing, pack};
pub use raw::import_raw;
pub use restate::restate;
pub use stack::Stack;
pub use writer::LayerWriter;
pub use zfile::Codec;
