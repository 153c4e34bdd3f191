//! The executor of packing. The reducer says which layers, when, and on which bases.
//!
//! | A node that is killed | The next one finds | And |
//! |---|---|---|
//! | before the bases are held | a file in `incoming/` | removes it, and packs again |
//! | before the swap | the same, and bases held for a plain layer | does the same |
//! | after the swap | a packed layer, whose plain file others may still have | has them let go of it |

use std::{
    fs::{File, FileTimes},
    io,
    os::unix::fs::MetadataExt,
    sync::Arc,
    thread,
};

use aenv_layerstore::{
    lazy::LayerFile,
    packed::{Bases, Packer},
};
use aenv_statemachine::{Actor, LayerId, OpId, PackCommand, Part, ToPack};
use tokio_util::sync::CancellationToken;

use super::{Incoming, Layers, SnapshotStore, StorageError};
use crate::{blocking, executor::Executor, failpoint};

/// Guests come first, and yet a busy host does not starve it.
const NICENESS: i32 = 10;

pub(crate) struct LayerPacker {
    pub(super) layers: Arc<Layers>,
    pub(super) store: Arc<SnapshotStore>,
    pub(super) executor: Arc<Executor>,
    pub(super) packer: Packer,
    /// The free space that packing leaves alone.
    pub(super) reserved_bytes: u64,
}

enum Prepared {
    /// It is not worth packing, or cannot be.
    Stays,
    IsPacked,
    Staged {
        incoming: Incoming,
        plain: File,
        bases: Vec<LayerId>,
    },
}

impl LayerPacker {
    pub(crate) async fn perform(self: Arc<Self>, op: OpId, list: Vec<ToPack>) -> PackCommand {
        let packing = async {
            // A block daemon of the previous release could not read the result.
            self.executor.block.reopen(&[]).await?;
            for it in list {
                self.pack(it).await?;
            }
            Ok::<_, StorageError>(())
        };
        match packing.await {
            Ok(()) => PackCommand::Packed { op },
            Err(error) => {
                tracing::debug!(%op, %error, "packing is put off");
                PackCommand::Postponed
            }
        }
    }

    async fn pack(self: &Arc<Self>, it: ToPack) -> Result<(), StorageError> {
        let (layer, path, engine) = (it.layer, self.layers.home.layer(it.layer), &self.layers.engine);
        // A step that is dropped takes its thread with it.
        let (packer, dropped) = (self.clone(), self.store.stopping.child_token());
        let _guard = dropped.clone().drop_guard();
        let prepared = blocking(move || in_background(|| packer.prepare(&it, &dropped))).await;
        let staged = match prepared {
            _ if !engine.state().needs(layer) => return Ok(()),
            Ok(Prepared::Stays) => return Ok(()),
            Ok(Prepared::IsPacked) => None,
            Ok(Prepared::Staged { incoming, plain, bases }) => {
                failpoint::reached("pack-written");
                if !bases.is_empty() {
                    engine.submit(Actor::Node, PackCommand::HoldBases { layer, bases }).await?;
                }
                failpoint::reached("pack-held");
                Some((incoming, plain))
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                return Err(StorageError::at("pack a layer")(error));
            }
            Err(error) => {
                tracing::warn!(%layer, %error, "cannot pack a layer, which stays as it is");
                return Ok(());
            }
        };

        let _no_commit = self.store.own_turn().await;
        let is_linked = match staged {
            Some((incoming, plain)) => {
                let packer = self.clone();
                let swap = move || {
                    let _swapping = packer.layers.swapping.lock();
                    if packer.store.stopping.is_cancelled() {
                        return Err(io::ErrorKind::Interrupted.into());
                    }
                    // It has been evicted meanwhile.
                    if packer.layers.pointers.lock().contains_key(&layer) {
                        return Ok(false);
                    }
                    incoming.swap(layer).and_then(|()| Ok(plain.metadata()?.nlink() > 0))
                };
                blocking(swap).await.map_err(StorageError::at("swap a layer for its packed file"))?
            }
            None => true,
        };
        failpoint::reached("pack-swapped");
        if layer.part == Part::VmState {
            return Ok(());
        }
        if is_linked && !self.store.is_shared {
            match self.store.repository.refresh(path.clone()).await {
                Err(error) if error.is_permanent() => {
                    tracing::debug!(%layer, %error, "a plain file stays linked")
                }
                result => result?,
            }
        }
        if let Err(error) = self.executor.block.reopen(&[path]).await {
            tracing::debug!(%layer, %error, "a device keeps a plain file until it is closed");
        }
        Ok(())
    }

    fn prepare(&self, it: &ToPack, dropped: &CancellationToken) -> io::Result<Prepared> {
        let (home, engine) = (&self.layers.home, &self.layers.engine);
        let input = LayerFile::open(&home.layer(it.layer)).map_err(io::Error::other)?;
        if input.is_packed {
            return Ok(Prepared::IsPacked);
        }
        let (plain, disk) = (input.file.metadata()?, rustix::fs::statvfs(home.incoming())?);
        // A shared repository keeps its link, so the packed file would only add to it.
        let stays_anyway = self.store.is_shared && plain.nlink() > 1;
        let has_room = disk.f_bavail.saturating_mul(disk.f_frsize) > self.reserved_bytes + plain.len();
        if input.is_pointer() || stays_anyway || !has_room {
            return Ok(Prepared::Stays);
        }
        let bases = Bases { below: home.chain(&it.below), others: home.chain(&it.others) };
        let mut incoming = self.layers.incoming().for_packing();
        let output = incoming.stage(it.layer);
        let is_wanted = || !dropped.is_cancelled() && engine.state().needs(it.layer);
        let names = match self.packer.pack(&input, &bases, &output, &is_wanted) {
            Ok(Some(names)) => names,
            Ok(None) => return Ok(Prepared::Stays),
            // The next try is without the base that has gone.
            Err(_) if it.below.iter().chain(&it.others).any(|base| !engine.state().needs(*base)) => {
                return Err(io::ErrorKind::Interrupted.into());
            }
            Err(error) => return Err(error),
        };
        // Eviction goes by this.
        File::open(&output)?.set_times(FileTimes::new().set_accessed(plain.accessed()?))?;
        let bases =
            names.iter().map(|name| name.parse().map_err(io::Error::other)).collect::<io::Result<_>>()?;
        Ok(Prepared::Staged { incoming, plain: input.file, bases })
    }
}

/// On a thread of its own, since a pool's thread could not take its priority back.
fn in_background<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().name("pack".into()).spawn_scoped(scope, || {
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
            work()
        });
        let worker = worker.map_err(|cause| io::Error::new(io::ErrorKind::Interrupted, cause))?;
        worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
