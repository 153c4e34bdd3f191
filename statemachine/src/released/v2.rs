//! A checkpoint of version 2, and its conversion.
//!
//! Its records and sandboxes are read as those of version 3, which only appended variants to enums.
//! rkyv lays each variant out by itself, after a tag that counts from the first, so the bytes mean
//! the same as long as no enum grew in size or alignment. That is asserted here.

use std::collections::{BTreeMap, BTreeSet};

use rkyv::{Archive, Archived, Deserialize};

use super::*;

const fn is_laid_out<T: Archive>(size: usize, alignment: usize) -> bool {
    size_of::<Archived<T>>() == size && align_of::<Archived<T>>() == alignment
}

const _: () = assert!(is_laid_out::<Event>(136, 8));
const _: () = assert!(is_laid_out::<Phase>(40, 4));
const _: () = assert!(is_laid_out::<PauseCause>(1, 1) && is_laid_out::<FailureKind>(1, 1));

#[derive(Archive, Deserialize)]
pub(super) struct Stored {
    sandboxes: BTreeMap<SandboxId, Sandbox>,
    snapshots: BTreeMap<SnapshotId, Snapshot>,
    forks: BTreeMap<OpId, Vec<Child>>,
    receipts: BTreeMap<OpId, Receipt>,
    garbage: BTreeSet<LayerId>,
    published: BTreeMap<SnapshotId, Publication>,
    builds: BTreeMap<BuildId, Build>,
}

impl From<Stored> for super::Stored {
    fn from(old: Stored) -> Self {
        let Stored { sandboxes, snapshots, forks, receipts, garbage, published, builds } = old;
        Self {
            sandboxes,
            snapshots,
            forks,
            receipts,
            garbage,
            published,
            builds,
            mobility: Mobility::default(),
        }
    }
}
