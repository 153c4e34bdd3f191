//! What a guest boots from, and where layers are kept besides the node.
//!
//! [`pull`] takes OCI images in through [`convert`], and pushes them. [`repository`] keeps
//! snapshots. [`lazy`] reads the layers that stay in either place, for which a [`Pointer`] stands.
//!
//! [`setup`] fetches and builds Debian's kernel, an initramfs and the root filesystem of `base`,
//! once. [`Deps`] reads the result:
//!
//! ```text
//! kernel/vmlinux                 the kernel as an ELF file, which is what the VMMs load
//! kernel/vmlinuz                 the kernel as Debian ships it
//! kernel/modules/<release>/      all of its modules, as Debian ships them
//! kernel/modules.lsmt            the same with depmod's indexes, as a disk: ext4 in one layer
//! kernel/initramfs/NN-name.ko    those a guest needs at boot, uncompressed, in load order
//! base/rootfs.lsmt               an ext4 filesystem as one overlaybd layer
//! {kernel,base}/format           the version of this layout
//! ```
//!
//! `kernel/` and `base/` are each built in `staging/` and renamed into place, so each is whole
//! or absent. `modules.lsmt` is then added in the same way, also to a kernel that lacks it.

mod apt;
pub mod convert;
mod cpio;
mod deps;
mod digest;
mod error;
#[doc(hidden)]
pub mod https;
mod kernel;
pub mod lazy;
mod modules;
pub mod peers;
mod pointer;
pub mod pull;
mod registry;
pub mod repository;
mod rootfs;
mod settings;
mod setup;
mod tool;

/// Each function panics if its input makes a private parser break a promise.
#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::{lazy::fuzz::*, pull::fuzz::*, registry::fuzz::*, repository::fuzz::*};
}

pub use deps::Deps;
pub use digest::{BadDigest, Digest};
pub use error::{DepsError, SetupError};
pub use pointer::Pointer;
pub use settings::{Access, Bucket, RegistrySettings, RepositorySettings};
pub use setup::setup;
