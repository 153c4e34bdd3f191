//! Freeing what nothing needs.
//!
//! | What is found                                      | What is done                          |
//! |----------------------------------------------------|---------------------------------------|
//! | a snapshot with a tombstone                        | its objects are deleted               |
//! | a tombstone whose snapshot no node pins            | it is deleted, after those            |
//! | committed snapshots with one name                  | all but the newest are withdrawn      |
//! | files or a claim, with no manifest and no pin      | condemned, checked again, deleted     |
//! | a layer that no manifest and no pin names          | condemned, checked again, deleted     |
//! | a manifest or a pin that is damaged or newer       | an error, before anything is deleted  |
//! | an object whose name is none of ours               | it is left                            |

use std::{collections::BTreeSet, time::Instant};

use super::{
    Holdings, Inner,
    error::{RepositoryError, Result},
    layout,
    survey::{Manifests, Survey},
};

/// How many layers, and how many dead commits, one list condemns.
const LONGEST_LIST: usize = 10_000;
/// How many objects are deleted between two looks at the clock. S3 takes them in one request.
const BATCH: usize = 500;

impl Inner {
    pub(super) async fn collect(&self) -> Result<()> {
        let mut manifests = self.manifests.lock().await;
        // A newer aenv may have upgraded the repository since this one started.
        self.read_marker().await?;
        self.remove_dead_lists().await?;
        let mut survey = self.finish_withdrawals(&mut manifests).await?;
        if self.settle_names(&survey).await? {
            survey = self.finish_withdrawals(&mut manifests).await?;
        }

        let mut garbage = Holdings::default();
        garbage.snapshots.extend(survey.snapshots.keys().filter(|id| survey.is_debris(id)).cloned());
        let listed = self.store.list(layout::LAYERS).await?;
        let digests = listed.iter().filter_map(|entry| Some(layout::parse_layer(&entry.name)?.0));
        garbage.layers.extend(digests.filter(|digest| !survey.needed.layers.contains(digest)));
        while let left @ 1.. = garbage.len() {
            self.condemn(&mut garbage, &mut manifests).await?;
            if garbage.len() == left {
                return Err(RepositoryError::Slow);
            }
        }
        self.store.abort_abandoned().await
    }

    /// Returns a survey without the snapshots that have been withdrawn.
    async fn finish_withdrawals(&self, manifests: &mut Manifests) -> Result<Survey> {
        // A commit that is too early to see one of these tombstones has pinned its snapshot. So the
        // survey, which comes after, finds that pin or else all that the commit wrote.
        let withdrawn = self.withdrawn().await?;
        let mut survey = self.survey(manifests, &withdrawn).await?;
        let (mut committed, mut rest, mut tombstones) = (Vec::new(), Vec::new(), Vec::new());
        for id in &withdrawn {
            let traces = survey.snapshots.remove(id).unwrap_or_default();
            committed.extend(traces.manifest.map(|_| layout::manifest(id)));
            rest.extend(traces.rest);
            if !survey.needed.snapshots.contains(id) {
                tombstones.push(layout::tombstone(id));
            }
        }
        for keys in [committed, rest, tombstones] {
            self.store.delete(keys).await?;
        }
        Ok(survey)
    }

    /// Finishes for the commits that were killed after their manifests. Returns whether there were any.
    async fn settle_names(&self, survey: &Survey) -> Result<bool> {
        let (mut claimed, mut contested) = (BTreeSet::new(), BTreeSet::new());
        for claim in &survey.claims {
            if survey.is_committed(&claim.id) && !claimed.insert(&claim.name) {
                contested.insert(&claim.name);
            }
        }
        for name in &contested {
            self.settle(name).await?;
        }
        Ok(!contested.is_empty())
    }

    /// Deletes as much of `garbage` as one lease allows, and takes out of it what is needed after all.
    async fn condemn(&self, garbage: &mut Holdings, manifests: &mut Manifests) -> Result<()> {
        let list = Holdings {
            layers: garbage.layers.iter().take(LONGEST_LIST).copied().collect(),
            snapshots: garbage.snapshots.iter().take(LONGEST_LIST).cloned().collect(),
        };
        let (key, deadline) = (layout::scratch(layout::CONDEMNED, &self.node), self.leases.deadline());
        let survey = async {
            self.store.write(&key, &list).await?;
            self.survey(manifests, &BTreeSet::new()).await
        };
        let outcome = match survey.await {
            Ok(survey) => {
                garbage.layers.retain(|digest| !survey.needed.layers.contains(digest));
                garbage.snapshots.retain(|id| survey.snapshots.contains_key(id) && survey.is_debris(id));
                // A deletion that failed may yet land, so then the list stays until the next collection.
                self.delete_layers(&list, garbage, deadline).await?;
                for id in &list.snapshots {
                    if Instant::now() < deadline && garbage.snapshots.remove(id) {
                        self.store.delete(survey.snapshots[id].rest.clone()).await?;
                    }
                }
                Ok(())
            }
            Err(error) => Err(error),
        };
        outcome.and(self.store.delete(vec![key]).await)
    }

    async fn delete_layers(&self, list: &Holdings, garbage: &mut Holdings, deadline: Instant) -> Result<()> {
        let doomed = Vec::from_iter(&list.layers & &garbage.layers);
        for batch in doomed.chunks(BATCH) {
            if Instant::now() >= deadline {
                break;
            }
            // In this order, a layer that is there has its hashes beside it.
            self.store.delete(batch.iter().copied().map(layout::layer).collect()).await?;
            if Instant::now() < deadline {
                self.store.delete(batch.iter().copied().map(layout::chunks).collect()).await?;
                batch.iter().for_each(|digest| _ = garbage.layers.remove(digest));
            }
        }
        Ok(())
    }
}
