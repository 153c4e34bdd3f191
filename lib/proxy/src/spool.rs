//! The start of a large body, in a file that has no name, and so goes with its request or its process.
//!
//! The file is used only from the blocking pool: a disk that is busy must not hold up other streams.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use tokio::{
    runtime::Handle,
    task::{JoinHandle, spawn_blocking},
};

/// As much as a node takes in builds' uploads by default.
pub(crate) const LARGEST: u64 = 20 << 30;
/// A copy must never be what makes guests wait for room. So it leaves this much, or an eighth of a smaller
/// disk, which is twice a node's usual reserve.
const LEFT_FREE: u64 = 4 << 30;
const PIECE: usize = 256 << 10;

/// A clone keeps its length, and the bytes up to there never change.
#[derive(Clone)]
pub(crate) struct Spool {
    dir: Arc<Path>,
    file: Arc<Unnamed>,
    pub(crate) length: u64,
}

/// It is made by the first write.
#[derive(Default)]
struct Unnamed(OnceLock<File>);

impl Drop for Unnamed {
    fn drop(&mut self) {
        // Closing it frees its blocks, which takes a while.
        if let (Some(file), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn_blocking(move || drop(file));
        }
    }
}

impl Spool {
    pub(crate) fn new(dir: Arc<Path>) -> Self {
        Self { dir, file: Arc::default(), length: 0 }
    }

    /// Gives the spool that has `pieces` too.
    pub(crate) fn append(mut self, pieces: Vec<Bytes>) -> JoinHandle<io::Result<Self>> {
        spawn_blocking(move || {
            let (bytes, space) = (pieces.concat(), aenv_fs::space(&self.dir)?);
            let length = self.length + bytes.len() as u64;
            if length > LARGEST || space.free < LEFT_FREE.min(space.total / 8) {
                return Err(io::ErrorKind::StorageFull.into());
            }
            let file = match self.file.0.get() {
                Some(file) => file,
                None => tempfile::tempfile_in(&self.dir).map(|made| self.file.0.get_or_init(|| made))?,
            };
            file.write_all_at(&bytes, self.length)?;
            self.length = length;
            Ok(self)
        })
    }

    /// The piece that begins at `offset`, which is below the length.
    pub(crate) fn read(self, offset: u64) -> JoinHandle<io::Result<Bytes>> {
        spawn_blocking(move || {
            let mut piece =
                vec![0; usize::try_from(self.length - offset).map_or(PIECE, |left| left.min(PIECE))];
            self.file.0.get().ok_or(io::ErrorKind::UnexpectedEof)?.read_exact_at(&mut piece, offset)?;
            Ok(piece.into())
        })
    }
}
