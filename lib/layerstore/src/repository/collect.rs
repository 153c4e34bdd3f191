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

use std::{collections::BTreeSet, sync::atomic::Ordering::SeqCst, time::Instant};

use super::{
    Holdings, Inner,
    error::{RepositoryError, Result},
    layout, pins,
    store::DELETIONS_AT_ONCE,
    survey::{Manifests, Survey},
};

/// How many layers, and how many dead commits, one list condemns.
const LONGEST_LIST: usize = 10_000;
/// Each lists the repository. So one that keeps failing is left until the node next lets go of something.
const REPEATS: u32 = 16;

impl Inner {
    pub(super) async fn collect(&self) -> Result<()> {
        let mut manifests = self.manifests.lock().await;
        self.pins.has_let_go.store(false, SeqCst);
        let outcome = self.free(&mut manifests).await;
        match &outcome {
            Ok(()) => self.pins.failed_collections.store(0, SeqCst),
            Err(error)
                if error.is_permanent() || self.pins.failed_collections.fetch_add(1, SeqCst) >= REPEATS => {}
            Err(_) => self.pins.has_let_go.store(true, SeqCst),
        }
        outcome
    }

    async fn free(&self, manifests: &mut Manifests) -> Result<()> {
        // A newer aenv may have upgraded the repository since this one started.
        self.read_marker().await?;
        self.remove_dead_lists().await?;
        let mut survey = self.finish_withdrawals(manifests).await?;
        if self.settle_names(&survey).await? {
            survey = self.finish_withdrawals(manifests).await?;
        }

        let mut garbage = Holdings::default();
        garbage.snapshots.extend(survey.snapshots.keys().filter(|id| survey.is_debris(id)).cloned());
        let listed = self.store.list(layout::LAYERS).await?;
        let digests = listed.iter().filter_map(|entry| Some(layout::parse_layer(&entry.name)?.0));
        garbage.layers.extend(digests.filter(|digest| !survey.needed.layers.contains(digest)));
        while let left @ 1.. = garbage.len() {
            self.condemn(&mut garbage, manifests).await?;
            if garbage.len() == left {
                return Err(RepositoryError::Slow);
            }
        }
        Ok(())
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
        let key = layout::scratch(layout::CONDEMNED, &self.node);
        let draft = layout::draft(&key);
        let survey = async {
            self.store.write(&draft, &list).await?;
            let survey = self.survey(manifests, &BTreeSet::new()).await?;
            garbage.remove(&survey.needed);
            garbage.snapshots.retain(|id| survey.snapshots.contains_key(id) && survey.is_debris(id));
            // What is needed after all is left out, so that nobody waits for it.
            let layers = &list.layers & &garbage.layers;
            let list = Holdings { layers, snapshots: &list.snapshots & &garbage.snapshots };
            let deadline = self.leases.deadline();
            self.store.write(&key, &list).await?;
            // These have what was committed or found since the draft, which the survey may have missed.
            garbage.remove(&pins::read_all(&self.store).await?);
            // Unless the draft has lapsed. Whoever takes it for dead deletes it before any pin.
            if !self.store.exists(&draft).await? {
                return Err(RepositoryError::Slow);
            }
            Ok((survey, deadline))
        };
        let outcome = match survey.await {
            Ok((survey, deadline)) => {
                // A deletion that failed may yet land, so then the list stays until the next collection.
                self.delete_layers(&list, garbage, deadline).await?;
                for id in &list.snapshots & &garbage.snapshots {
                    if self.delete_before(deadline, &survey.snapshots[&id].rest).await? {
                        garbage.snapshots.remove(&id);
                    }
                }
                Ok(())
            }
            Err(error) => Err(error),
        };
        outcome.and(self.store.delete(vec![key, draft]).await)
    }

    async fn delete_layers(&self, list: &Holdings, garbage: &mut Holdings, deadline: Instant) -> Result<()> {
        for batch in Vec::from_iter(&list.layers & &garbage.layers).chunks(DELETIONS_AT_ONCE) {
            let keys = |key: fn(_) -> _| Vec::from_iter(batch.iter().copied().map(key));
            // In this order, a layer that is there has its hashes beside it.
            if self.delete_before(deadline, &keys(layout::layer)).await?
                && self.delete_before(deadline, &keys(layout::chunks)).await?
            {
                batch.iter().for_each(|digest| _ = garbage.layers.remove(digest));
            }
        }
        Ok(())
    }

    /// Sends no request after `deadline`. Returns whether all of `keys` are gone.
    async fn delete_before(&self, deadline: Instant, keys: &[String]) -> Result<bool> {
        for batch in keys.chunks(DELETIONS_AT_ONCE) {
            if Instant::now() >= deadline {
                return Ok(false);
            }
            self.store.delete(batch.into()).await?;
        }
        Ok(true)
    }
}
