//! Which snapshots there are, for lists. Nothing here pins, so what it tells may be gone at once.

use std::collections::BTreeSet;

use super::{Repository, error::Result, layout, snapshot::Manifest};

/// The IDs of a repository's snapshots.
#[derive(Debug, Default)]
pub struct Listing {
    /// Those that can be looked up.
    pub committed: BTreeSet<String>,
    /// Those that have tombstones.
    pub withdrawn: BTreeSet<String>,
}

/// A snapshot without its layers, and with one of its files. It never changes.
pub struct Outline {
    pub name: Option<String>,
    pub created_at_ms: u64,
    pub description: serde_json::Value,
    /// The file that was asked for, checked against its digest.
    pub file: Option<Vec<u8>>,
}

impl Repository {
    /// Every node's snapshots. It takes two listings, and reads no object.
    pub async fn list(&self) -> Result<Listing> {
        self.recover().await?;
        let entries = self.0.store.list(layout::SNAPSHOTS).await?;
        let withdrawn = self.0.withdrawn().await?;
        let ids = entries.iter().filter_map(|it| it.name.strip_suffix(layout::MANIFEST)?.strip_suffix('/'));
        let committed = ids.filter(|id| layout::is_id(id) && !withdrawn.contains(*id)).map(String::from);
        Ok(Listing { committed: committed.collect(), withdrawn })
    }

    /// Describes a committed snapshot, with its file named `file`. It takes two requests.
    pub async fn outline(&self, id: &str, file: &str) -> Result<Option<Outline>> {
        layout::check_id(id)?;
        self.recover().await?;
        let Some(manifest) = Manifest::read(&self.0.store, id).await? else { return Ok(None) };
        let Manifest { name, created_at_ms, description, mut files, .. } = manifest;
        let file = match files.remove_entry(file) {
            Some((file, digest)) => Some(self.0.read_file(id, file, digest).await?.1),
            None => None,
        };
        Ok(Some(Outline { name, created_at_ms, description, file }))
    }
}
