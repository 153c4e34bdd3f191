//! The repository that the nodes share, and its executor.

use std::collections::{BTreeMap, BTreeSet};

use aenv_statemachine::{
    Actor, Command, CommitCommand, CommitEffect, OpId, Snapshot, SnapshotCommand, SnapshotId,
};

use super::{
    host::Contents,
    node::Node,
    process::{Site, pause},
    sandboxes::bring_in,
};

const ID: &str = "simulated";

#[derive(Default)]
pub(super) struct Repository {
    snapshots: BTreeMap<SnapshotId, (Snapshot, Contents)>,
    /// With the node that withdrew each. That node may collect the mark at once, so it stops no commit of its own.
    withdrawn: BTreeMap<SnapshotId, usize>,
    /// By their operation, and whether they were written ahead.
    pub(super) parcels: BTreeMap<(OpId, bool), Contents>,
}

impl Repository {
    pub(super) fn assert_holds_exactly(&self, nodes: &[Node]) {
        let held =
            BTreeSet::from_iter(nodes.iter().flat_map(|node| node.state().snapshots()).map(|it| it.id));
        assert!(self.snapshots.keys().eq(&held), "the repository lacks a snapshot, or keeps a deleted one");
        assert!(self.parcels.is_empty(), "a parcel is left");
    }
}

pub(super) async fn perform(site: Site, effect: CommitEffect) -> Option<Command> {
    let report = match effect {
        CommitEffect::Connect => {
            (!site.fails(8)).then(|| CommitCommand::Connected { repository: ID.into() })?
        }
        CommitEffect::Commit(saved) => match (saved.id, commit(&site, *saved).await) {
            (snapshot, Some(())) => CommitCommand::Committed { snapshot },
            (snapshot, None) => CommitCommand::CommitFailed { snapshot, is_permanent: site.fails(8) },
        },
        CommitEffect::Free { withdraw, sweep } => {
            let has_failed = free(&site, withdraw, sweep.is_some_and(|it| it.surveys)).await.is_none();
            CommitCommand::Freed { sweep, has_failed }
        }
    };
    Some(report.into())
}

async fn commit(site: &Site, snapshot: Snapshot) -> Option<()> {
    let contents = site.node(|node| node.host.export(&snapshot.image)).filter(|_| !site.fails(12))?;
    pause().await;
    pause().await;
    if site.with(|world| world.repository.withdrawn.get(&snapshot.id).is_some_and(|by| *by != site.n)) {
        return drop_copies(site, vec![snapshot.id]).await.and(None);
    }
    site.with(|world| world.repository.snapshots.insert(snapshot.id, (snapshot, contents)));
    pause().await;
    // The write may have succeeded all the same.
    (!site.fails(16)).then_some(())
}

async fn free(site: &Site, withdraw: Vec<SnapshotId>, surveys: bool) -> Option<()> {
    for snapshot in withdraw {
        site.with(|world| {
            world.repository.snapshots.remove(&snapshot);
            world.repository.withdrawn.entry(snapshot).or_insert(site.n);
        });
        pause().await;
        (!site.fails(12)).then(|| site.report(CommitCommand::Withdrawn { snapshot }))?;
    }
    let gone = site.with(|world| {
        let held = world.nodes[site.n].state().snapshots().map(|it| it.id);
        Vec::from_iter(held.filter(|id| surveys && world.repository.withdrawn.contains_key(id)))
    });
    if gone.is_empty() { Some(()) } else { drop_copies(site, gone).await }
}

async fn drop_copies(site: &Site, snapshots: Vec<SnapshotId>) -> Option<()> {
    site.submit(Actor::Node, SnapshotCommand::Delete { snapshots, names: Vec::new() }).await.ok().map(drop)
}

/// Takes in another node's snapshot, as a create from it would.
pub(super) async fn adopt(site: &Site) -> Option<()> {
    let snapshot = site.with(|world| {
        let node = &mut world.nodes[site.n];
        let elsewhere = Vec::from_iter(
            world.repository.snapshots.values().filter(|(it, _)| node.state().snapshot(it.id).is_none()),
        );
        let (snapshot, contents) =
            world.random.choice(elsewhere).filter(|_| node.policy.shares_repository)?;
        Some(Box::new(Snapshot {
            image: node.host.import(contents, world.random.u128(..).into()),
            ..snapshot.clone()
        }))
    })?;
    let layers = snapshot.image.layers().collect();
    bring_in(site, layers, CommitCommand::Adopt { snapshot, repository: ID.into() }).await.ok().map(drop)
}
