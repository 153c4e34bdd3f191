//! What one layer may ask for. docs/conversion.md repeats these.

/// Names that an archive creates, implied parents included. It may have four headers for each.
pub(super) const ENTRIES: u64 = 8_000_000;
/// Directories that an archive creates. Each costs a block, and one path can imply two thousand.
pub(super) const DIRECTORIES: usize = 1_000_000;
/// Bytes in a path, before and after symbolic links are followed, and in a link's target.
pub(super) const PATH: usize = 4095;
/// Bytes in one component of a path, and in the name of an extended attribute.
pub(super) const NAME: usize = 255;
/// Symbolic links followed for one path.
pub(super) const SYMLINKS: usize = 255;
/// Names of one file.
pub(super) const LINKS: u64 = 65_000;
/// Bytes in one PAX header or GNU long name.
pub(super) const HEADER: u64 = 1 << 20;
/// Stretches of data in one sparse file.
pub(super) const SPARSE_REGIONS: usize = 1 << 20;
/// Bytes after the archive's end marker.
pub(super) const TRAILER: u64 = 64 << 20;
/// Bytes in one file, and in the filesystem.
pub(super) const SIZE: u64 = 1 << 40;
