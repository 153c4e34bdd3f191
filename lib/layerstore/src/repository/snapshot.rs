//! A snapshot as the node sees it, and as `snapshot.json` has it.

use std::collections::{BTreeMap, BTreeSet};

use aenv_oci::{Digest, digest::ChunkHashes};
use serde::{Deserialize, Serialize};

use super::{
    Holdings,
    error::{RepositoryError, Result},
    layout,
    store::Store,
};
use crate::Pointer;

const MOST_LAYERS: usize = 16_384;
const MOST_FILES: usize = 64;
pub(super) const LARGEST_FILE: usize = 64 << 20;

/// A snapshot. Its layers are paths on the way in, and pointers on the way out.
/// `Debug` leaves out the description and the files' bytes, which may hold a guest's secrets.
#[derive(Clone, derive_more::Debug, Default, PartialEq, Eq)]
pub struct StoredSnapshot<L> {
    /// Letters, digits, `_` and `-`. It is never used for another snapshot.
    pub id: String,
    /// `name:tag`, of `[a-z0-9_.:-]`.
    pub name: Option<String>,
    /// Of the snapshots with one name, the newest has it.
    pub created_at_ms: u64,
    /// The layers of each disk and of memory, lowest first.
    pub chains: BTreeMap<String, Vec<L>>,
    /// The node's own, which the repository does not look into.
    #[debug(skip)]
    pub description: serde_json::Value,
    #[debug("{:?}", files.keys())]
    pub files: BTreeMap<String, Vec<u8>>,
}

impl<L> StoredSnapshot<L> {
    pub(super) fn check(&self) -> Result<()> {
        layout::check_id(&self.id)?;
        let problem = if let Some(name) = self.name.as_ref().filter(|name| !layout::is_name(name)) {
            format!("the name {name:?} is not 1 to 255 of a-z, 0-9, _, ., : and -")
        } else if let Some(name) = self.files.keys().find(|name| !layout::is_file_name(name)) {
            format!("a file cannot be named {name:?}")
        } else if let Some((name, _)) = self.files.iter().find(|(_, bytes)| bytes.len() > LARGEST_FILE) {
            format!("its file {name} is larger than {} MiB", LARGEST_FILE >> 20)
        } else if self.files.len() > MOST_FILES {
            format!("it has more than {MOST_FILES} files")
        } else if self.chains.values().flatten().count() > MOST_LAYERS {
            format!("it has more than {MOST_LAYERS} layers")
        } else {
            return Ok(());
        };
        Err(RepositoryError::Invalid(format!("snapshot {}: {problem}", self.id)))
    }
}

/// `snapshot.json`.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) id: String,
    pub(super) name: Option<String>,
    pub(super) created_at_ms: u64,
    pub(super) chains: BTreeMap<String, Vec<Layer>>,
    pub(super) description: serde_json::Value,
    pub(super) files: BTreeMap<String, Digest>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Layer {
    Stored(Stored),
    /// In a registry.
    Remote(Pointer),
}

/// A layer in this repository.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Stored {
    pub(super) digest: Digest,
    pub(super) size: u64,
    /// [`digest_of`] its chunk hashes.
    pub(super) chunks: Option<Digest>,
}

pub(super) fn digest_of(chunks: &ChunkHashes) -> Digest {
    Digest::of(String::from(chunks.clone()).as_bytes())
}

impl Manifest {
    pub(super) async fn read(store: &Store, id: &str) -> Result<Option<Self>> {
        let key = layout::manifest(id);
        let Some(manifest) = store.read::<Self>(&key).await? else { return Ok(None) };
        if manifest.id != id {
            return Err(RepositoryError::damaged(&key, format!("it is of snapshot {:?}", manifest.id)));
        }
        // They become keys.
        let are_safe = manifest.name.as_deref().is_none_or(layout::is_name)
            && manifest.files.keys().all(|name| layout::is_file_name(name));
        if !are_safe {
            return Err(RepositoryError::damaged(&key, "it holds a name that is not allowed"));
        }
        Ok(Some(manifest))
    }

    /// What a commit or a find of it pins.
    pub(super) fn holdings(&self) -> Holdings {
        Holdings { layers: self.stored(), snapshots: BTreeSet::from([self.id.clone()]) }
    }

    /// The layers that it needs this repository to keep.
    pub(super) fn stored(&self) -> BTreeSet<Digest> {
        let stored = self.chains.values().flatten().filter_map(|layer| match layer {
            Layer::Stored(stored) => Some(stored.digest),
            Layer::Remote(_) => None,
        });
        stored.collect()
    }
}
