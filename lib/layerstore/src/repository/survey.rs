//! Reading what the repository holds, and what of it is needed.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use aenv_oci::Digest;

use super::{
    Holdings, Inner,
    error::{RepositoryError, Result, each},
    layout,
    names::Claim,
    pins,
    snapshot::Manifest,
    store::AT_ONCE,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Committed snapshots.
    pub snapshots: usize,
    /// Layers, needed or not.
    pub layers: usize,
    /// Of the layers, their chunk hashes and the snapshots' files.
    pub bytes: u64,
}

/// The stamp and the layers of each manifest that has been read, by ID. A manifest does not change.
pub(super) type Manifests = HashMap<String, (String, Vec<Digest>)>;

/// What there is of one snapshot.
#[derive(Default)]
pub(super) struct Traces {
    /// Its manifest's stamp, if it is committed.
    pub(super) manifest: Option<String>,
    /// The keys of its other files and of its claim.
    pub(super) rest: Vec<String>,
}

pub(super) struct Survey {
    /// What is pinned, and the layers of the committed snapshots.
    pub(super) needed: Holdings,
    pub(super) snapshots: BTreeMap<String, Traces>,
    pub(super) claims: Vec<Claim>,
}

impl Survey {
    pub(super) fn is_committed(&self, id: &str) -> bool {
        self.snapshots.get(id).is_some_and(|traces| traces.manifest.is_some())
    }

    /// Whether what there is of a snapshot was left by a commit that is over.
    pub(super) fn is_debris(&self, id: &str) -> bool {
        !self.is_committed(id) && !self.needed.snapshots.contains(id)
    }
}

impl Inner {
    /// The layers of the `withdrawn` snapshots do not count as needed.
    pub(super) async fn survey(&self, known: &mut Manifests, withdrawn: &BTreeSet<String>) -> Result<Survey> {
        // Pins first: a commit drops its pin only after it has written its manifest.
        let mut needed = pins::read_all(&self.store).await?;
        let mut snapshots = BTreeMap::<String, Traces>::new();
        for entry in self.store.list(layout::SNAPSHOTS).await? {
            let Some((id, file)) = entry.name.split_once('/').filter(|(id, _)| layout::is_id(id)) else {
                continue;
            };
            let traces = snapshots.entry(id.into()).or_default();
            if file == layout::MANIFEST {
                traces.manifest = Some(entry.stamp);
            } else {
                traces.rest.push(layout::file(id, file));
            }
        }
        let mut claims = Vec::new();
        for entry in self.store.list(layout::NAMES).await? {
            if let Some(claim) = entry.name.split_once('/').and_then(|(name, it)| Claim::parse(name, it)) {
                snapshots.entry(claim.id.clone()).or_default().rest.push(claim.key());
                claims.push(claim);
            }
        }

        known
            .retain(|id, (stamp, _)| snapshots.get(id).is_some_and(|it| it.manifest.as_ref() == Some(stamp)));
        let mut reads = Vec::new();
        for (id, traces) in &snapshots {
            if let Some(stamp) = traces.manifest.as_ref().filter(|_| !known.contains_key(id)) {
                reads.push(async move {
                    let manifest = match Manifest::read(&self.store, id).await {
                        Err(RepositoryError::Damaged { .. }) if withdrawn.contains(id) => None,
                        manifest => manifest?,
                    };
                    Ok(manifest.map(|it| (id.clone(), (stamp.clone(), Vec::from_iter(it.stored())))))
                });
            }
        }
        known.extend(each(AT_ONCE, reads).await?.into_iter().flatten());
        for (_, (_, layers)) in known.iter().filter(|(id, _)| !withdrawn.contains(*id)) {
            needed.layers.extend(layers);
        }
        Ok(Survey { needed, snapshots, claims })
    }

    pub(super) async fn usage(&self) -> Result<Usage> {
        let mut usage = Usage::default();
        for entry in self.store.list(layout::LAYERS).await? {
            usage.layers += usize::from(matches!(layout::parse_layer(&entry.name), Some((_, true))));
            usage.bytes += entry.size;
        }
        for entry in self.store.list(layout::SNAPSHOTS).await? {
            usage.snapshots += usize::from(entry.name.split('/').nth(1) == Some(layout::MANIFEST));
            usage.bytes += entry.size;
        }
        Ok(usage)
    }
}
