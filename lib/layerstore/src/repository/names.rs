//! Names. Each snapshot writes its own claim to one, so no write can undo another's.
//!
//! A name points at the newest of its claimants that is committed and not withdrawn.

use super::{Inner, error::Result, layout, snapshot::Manifest};

/// The empty object `names/NAME/TIME.ID`. Claims to one name are ordered oldest first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Claim {
    pub(super) name: String,
    created_at_ms: u64,
    pub(super) id: String,
}

impl Claim {
    pub(super) fn of(manifest: &Manifest) -> Option<Self> {
        let name = manifest.name.clone()?;
        Some(Self { name, created_at_ms: manifest.created_at_ms, id: manifest.id.clone() })
    }

    pub(super) fn parse(name: &str, entry: &str) -> Option<Self> {
        let (time, id) = entry.split_once('.')?;
        let claim = Self { name: name.into(), created_at_ms: time.parse().ok()?, id: id.into() };
        (layout::is_name(name) && layout::is_id(id)).then_some(claim)
    }

    pub(super) fn key(&self) -> String {
        format!("{}/{}/{}.{}", layout::NAMES, self.name, self.created_at_ms, self.id)
    }
}

impl Inner {
    /// Newest first.
    pub(super) async fn claims(&self, name: &str) -> Result<Vec<Claim>> {
        let entries = self.store.list(&format!("{}/{name}", layout::NAMES)).await?;
        let mut claims: Vec<_> = entries.iter().filter_map(|entry| Claim::parse(name, &entry.name)).collect();
        claims.sort_by(|a, b| b.cmp(a));
        Ok(claims)
    }

    /// Withdraws the snapshots that a newer one has displaced from `name`.
    ///
    /// One that is still being committed is left: it settles the name itself.
    pub(super) async fn settle(&self, name: &str) -> Result<()> {
        let claims = self.claims(name).await?;
        if claims.len() < 2 {
            return Ok(());
        }
        let mut is_taken = false;
        for claim in &claims {
            if !is_taken {
                is_taken = self.is_live(&claim.id).await?;
            } else if self.store.exists(&layout::manifest(&claim.id)).await? {
                self.retire(&claim.id).await?;
            }
        }
        Ok(())
    }
}
