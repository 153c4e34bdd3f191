//! What guests boot from: Debian's kernel, its modules, an initramfs and the root filesystem of `base`.
//!
//! [`setup`] fetches and builds them, once. [`Deps`] reads the result:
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
mod bundle;
mod cpio;
mod error;
mod kernel;
mod layout;
mod modules;
mod rootfs;
mod setup;
mod tool;

pub use bundle::{export, import};
pub use error::{DepsError, SetupError};
pub use layout::Deps;
pub use setup::setup;
