//! How far a pull or a push has come.

use aenv_oci::Digest;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// Lowest first. There are none until the manifest has been read.
    pub layers: Vec<LayerProgress>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerProgress {
    /// The layer's digest in the image.
    pub digest: Digest,
    pub stage: Stage,
    /// How many of its bytes this stage has dealt with.
    pub done: u64,
    /// Its size in the image.
    pub total: u64,
}

/// What is happening to a layer. It ends as `Cached`, `Remote` or `Done`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// It is not its turn, or another pull is working on it.
    Waiting,
    Downloading,
    Converting,
    /// It was already where it was to go.
    Cached,
    /// It stays in the registry, and is read on demand.
    Remote,
    Uploading,
    /// It has been converted, copied or sent.
    Done,
}

#[derive(Clone)]
pub(super) struct Meter {
    progress: watch::Sender<Progress>,
    index: usize,
}

impl Meter {
    /// Adds a layer to those shown.
    pub(super) fn add(progress: &watch::Sender<Progress>, digest: Digest, total: u64) -> Self {
        let mut index = 0;
        progress.send_modify(|it| {
            index = it.layers.len();
            it.layers.push(LayerProgress { digest, stage: Stage::Waiting, done: 0, total });
        });
        Self { progress: progress.clone(), index }
    }

    pub(super) fn set(&self, stage: Stage, done: u64) {
        self.progress.send_modify(|it| {
            if let Some(layer) = it.layers.get_mut(self.index) {
                (layer.stage, layer.done) = (stage, done.min(layer.total));
            }
        });
    }

    pub(super) fn finish(&self, stage: Stage) {
        self.set(stage, u64::MAX);
    }
}
