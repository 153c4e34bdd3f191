//! Converts an image's tar layers, each once for its chain of parents.
//!
//! Each layer claims its cache entry, downloads, waits for its parents and converts. Chains form a
//! tree and claims are taken from the root up, so pulls that share layers cannot deadlock.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use futures_util::future::try_join_all;
use tokio::sync::watch;

use super::{
    Images, Progress, PullError, TRANSFERS,
    archive::Member,
    blocking,
    cache::Entry,
    error::Cause,
    progress::{Meter, Stage},
    resolve::{Blob, Store},
    stream::Hashing,
};
use crate::{Digest, convert};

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
            jobs.push(self.run(Job {
                store,
                chain: &chain,
                used,
                index,
                chain_id,
                blob,
                diff_id: *diff_id,
                meter,
            }));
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
            let input = job
                .store
                .fetch(job.blob, &workspace.path().join("blob"), &job.meter, self.desk.as_ref())
                .await?;
            drop(chain.wait_for(parents_done).await);
            let parents = chain.borrow().done.clone();
            let permit = Arc::clone(&self.conversions).acquire_owned().await;
            let (cache, blob, meter) = (self.cache.clone(), job.blob.clone(), job.meter.clone());
            let diff_id = job.diff_id;
            // This owns all that it needs, so it ends well even if the pull is dropped.
            let work = move || {
                let _held = (workspace, permit);
                let paths: Vec<_> = parents.iter().map(|it| it.path.clone()).collect();
                cache.insert(&claim, index, |output| apply(&paths, input, &blob, diff_id, output, &meter))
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

/// Whether these are the first bytes of an overlaybd layer. In its tar wrapping it would convert
/// without complaint, to a filesystem of one useless file.
fn is_overlaybd(start: &[u8]) -> bool {
    let has_magic = |block: &[u8]| block.starts_with(b"LSMT\0\x01") || block.starts_with(b"ZFile\0\x01");
    let blocks: Vec<_> = start.chunks(512).collect();
    has_magic(start)
        || blocks.windows(2).any(|it| it[0].starts_with(b"overlaybd.commit\0") && has_magic(it[1]))
}

/// Converts one layer, and checks both of its digests.
fn apply(
    parents: &[PathBuf],
    input: Member,
    blob: &Blob,
    diff_id: Digest,
    output: &Path,
    meter: &Meter,
) -> Result<(), PullError> {
    let invalid =
        |problem: &dyn std::fmt::Display| PullError::invalid(format!("layer {}", blob.digest), problem);
    let unreadable = |error: io::Error| invalid(&error);
    meter.set(Stage::Converting, 0);
    let compression = input.compression().map_err(unreadable)?;
    let mut packed = Hashing::new(input, |done| meter.set(Stage::Converting, done));
    let unpacked = {
        let mut tar = Hashing::new(compression.decode(&mut packed).map_err(unreadable)?, |_| ());
        let mut start = Vec::new();
        // A failure is kept in `tar`.
        let _ = (&mut tar).take(2048).read_to_end(&mut start);
        if is_overlaybd(&start) {
            let problem = "it is an overlaybd layer that has lost its annotations: copy the image without \
                           changing it, as `skopeo copy --preserve-digests` does";
            return Err(invalid(&problem));
        }
        let converted = convert::convert(parents, start.chain(&mut tar), output);
        if let Some(failure) = &tar.failure {
            return Err(invalid(&format_args!("it is damaged: {failure}")));
        }
        converted.map_err(|error| Cause::Convert { layer: blob.digest, error })?;
        // The converter reads to the end, and bounds what follows the archive.
        tar.finish(0).map_err(unreadable)?
    };
    if packed.finish(u64::MAX).map_err(unreadable)? != blob.digest && blob.member.is_none() {
        return Err(invalid(&"it is damaged: its bytes have another digest"));
    }
    if unpacked != diff_id {
        return Err(invalid(&format_args!(
            "its diff ID is {unpacked}, but the image's config says {diff_id}"
        )));
    }
    Ok(())
}
