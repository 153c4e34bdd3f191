//! OCI images, as others publish them. Only manifests and configs are kept on disk here.
//!
//! [`registry`] speaks to registries. [`image`] finds an image's config and layers in a registry or an
//! archive. [`convert`] turns its tar layers into overlaybd layers.

pub mod convert;
pub mod digest;
pub mod https;
pub mod image;
pub mod registry;

/// Each function panics if its input makes a private parser break a promise.
#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::{image::fuzz::*, registry::fuzz::*};
}

pub use digest::Digest;
