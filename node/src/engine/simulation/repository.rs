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

/// Some snapshots' commits always fail, though not in a way that says so.
fn is_unreadable(snapshot: SnapshotId) -> bool {
    snapshot.to_string().starts_with('0')
}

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
        let held = BTreeSet::from_iter(
            nodes
                .iter()
                .flat_map(|node| node.state().snapshots())
                .map(|it| it.id)
                .filter(|id| !is_unreadable(*id)),
        );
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
        CommitEffect::Withdraw(all) => CommitCommand::Withdrawn { snapshots: withdraw(&site, all).await },
        CommitEffect::Sweep { round, surveys } => {
            let has_failed = site.fails(12) || (surveys && survey(&site).await.is_none());
            (!has_failed).then_some(CommitCommand::Swept { round })?
        }
    };
    Some(report.into())
}

async fn commit(site: &Site, snapshot: Snapshot) -> Option<()> {
    let contents = site
        .node(|node| node.host.export(&snapshot.image))
        .filter(|_| !site.fails(12) && !is_unreadable(snapshot.id))?;
    pause().await;
    pause().await;
    if site.with(|world| world.repository.withdrawn.get(&snapshot.id).is_some_and(|by| *by != site.n)) {
        return drop_copies(site, vec![snapshot.id]).await.and(None);
    }
    site.with(|world| world.repository.snapshots.insert(snapshot.id, (snapshot, contents)));
    pause().await;
    // The write may have succeeded all the same.
    (!site.fails(4)).then_some(())
}

async fn withdraw(site: &Site, mut snapshots: Vec<SnapshotId>) -> Vec<SnapshotId> {
    for &snapshot in &snapshots {
        site.with(|world| {
            world.repository.snapshots.remove(&snapshot);
            world.repository.withdrawn.entry(snapshot).or_insert(site.n);
        });
        pause().await;
    }
    snapshots.retain(|_| !site.fails(12));
    snapshots
}

async fn survey(site: &Site) -> Option<()> {
    let gone = site.with(|world| {
        let held = world.nodes[site.n].state().snapshots().map(|it| it.id);
        Vec::from_iter(held.filter(|id| world.repository.withdrawn.contains_key(id)))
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
