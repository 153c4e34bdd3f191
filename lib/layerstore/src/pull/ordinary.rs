//! Converts an image's tar layers, each once for its chain of parents.
//!
//! Each layer claims its cache entry, downloads, waits for its parents and converts. Chains form a
//! tree and claims are taken from the root up, so pulls that share layers cannot deadlock.

use std::{path::Path, sync::Arc, time::SystemTime};

use aenv_oci::{
    Digest, convert,
    image::{Blob, Cause, PullError, Store, blocking, convert_layer},
};
use futures_util::future::try_join_all;
use tokio::sync::watch;

use super::{
    Images, Progress, TRANSFERS,
    cache::Entry,
    progress::{Meter, Stage},
};

const EMPTY_TAR: [u8; 1024] = [0; 1024];

#[derive(Default)]
struct Chain {
    claimed: usize,
    done: Vec<Entry>,
}

/// One layer of one pull.
struct Job<'a> {
    store: &'a Store,
    chain: &'a watch::Sender<Chain>,
    used: SystemTime,
    index: usize,
    chain_id: Digest,
    blob: &'a Blob,
    diff_id: Digest,
    meter: Meter,
}

fn key(chain_id: Digest) -> String {
    format!("converted-{}-{}", convert::VERSION, chain_id.hex())
}

impl Images {
    pub(super) async fn convert_all(
        &self,
        store: &Store,
        layers: &[(Blob, Digest)],
        progress: &watch::Sender<Progress>,
    ) -> Result<Vec<Entry>, PullError> {
        progress.send_replace(Progress::default());
        if layers.is_empty() {
            return Ok(vec![self.empty_filesystem().await?]);
        }
        let (chain, used) = (watch::Sender::new(Chain::default()), SystemTime::now());
        let (mut jobs, mut parent) = (Vec::new(), None);
        for (index, (blob, diff_id)) in layers.iter().enumerate() {
            let chain_id = parent.map_or(*diff_id, |it| Digest::of(format!("{it} {diff_id}").as_bytes()));
            parent = Some(chain_id);
            let meter = Meter::add(progress, blob.digest, blob.size);
            let job = Job { store, chain: &chain, used, index, chain_id, blob, diff_id: *diff_id, meter };
            jobs.push(self.run(job));
        }
        try_join_all(jobs).await?;
        Ok(chain.send_replace(Chain::default()).done)
    }

    async fn run(&self, job: Job<'_>) -> Result<(), PullError> {
        let (index, mut chain) = (job.index, job.chain.subscribe());
        // The sender outlives every job, so waiting cannot fail.
        drop(chain.wait_for(|it| it.claimed == index && index <= it.done.len() + TRANSFERS).await);
        let claim = self.cache.claim(key(job.chain_id), job.used).await;
        job.chain.send_modify(|it| it.claimed += 1);

        let (cache, held) = (self.cache.clone(), claim.clone());
        let cached = blocking(move || cache.find(&held)).await?;
        let parents_done = |it: &Chain| it.done.len() == index;
        let (entry, stage) = if let Some(entry) = cached {
            drop(chain.wait_for(parents_done).await);
            (entry, Stage::Cached)
        } else {
            let workspace = self.cache.workspace()?;
            let input = self.fetch(job.store, job.blob, &workspace.path().join("blob"), &job.meter).await?;
            drop(chain.wait_for(parents_done).await);
            let parents = chain.borrow().done.clone();
            let permit = Arc::clone(&self.conversions).acquire_owned().await;
            let (cache, blob, meter) = (self.cache.clone(), job.blob.clone(), job.meter.clone());
            let diff_id = job.diff_id;
            // This owns all that it needs, so it ends well even if the pull is dropped.
            let work = move || {
                let _held = (workspace, permit);
                let paths: Vec<_> = parents.iter().map(|it| it.path.clone()).collect();
                let progress = |done| meter.set(Stage::Converting, done);
                cache.insert(&claim, index, |output| {
                    convert_layer(&paths, input, &blob, diff_id, output, progress)
                })
            };
            (blocking(work).await?, Stage::Done)
        };
        job.meter.finish(stage);
        job.chain.send_modify(|it| it.done.push(entry));
        Ok(())
    }

    async fn empty_filesystem(&self) -> Result<Entry, PullError> {
        let (cache, layer) = (self.cache.clone(), Digest::of(&EMPTY_TAR));
        let claim = cache.claim(key(layer), SystemTime::now()).await;
        let make = move |output: &Path| {
            Ok(convert::convert(&[], &EMPTY_TAR[..], output)
                .map_err(|error| Cause::Convert { layer, error })?)
        };
        blocking(move || cache.find(&claim)?.map_or_else(|| cache.insert(&claim, 0, make), Ok)).await
    }
}
