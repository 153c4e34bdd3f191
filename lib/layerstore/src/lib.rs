//! Where layers are kept besides the node's own directory, and how they are read from there.
//!
//! [`pull`] fills a cache with the layers of OCI images, and pushes images. [`repository`] keeps
//! snapshots. [`lazy`] reads the layers that stay in a registry or the repository, for which a
//! [`Pointer`] stands, and asks [`peers`] first. [`packed`] makes captured layers small.

pub mod lazy;
mod memo;
pub mod packed;
pub mod peers;
mod pointer;
pub mod pull;
pub mod repository;
mod settings;

/// Each function panics if its input makes a private parser break a promise.
#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::{lazy::fuzz::*, packed::fuzz::*, repository::fuzz::*};
}

pub use pointer::Pointer;
pub use settings::{Access, Bucket, RepositorySettings};
