//! Clears up whatever no build's task answers for: at start, after each build, and now and then.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use aenv_statemachine::{Actor, BuildId, BuildStatus, Command, LayerId, Seconds, Snapshot, State, Timestamp};

use super::{RECIPE, on_demand};
use crate::{
    api::{Api, inspect},
    engine::{EngineError, now},
    executor::blocking,
    secrets::new_id,
};

const EVERY: u32 = 30;
/// How many results are retained, and how many records are kept of builds that have no result.
const MOST_ENDED: usize = 1000;
const INTERRUPTED: &str =
    "the node stopped during the build: start it again, and it reuses the steps that were done";

pub(super) async fn run(api: Arc<Api>) {
    let settings = &api.settings.build;
    let every = Duration::from_secs(EVERY.min(settings.waiting_timeout_secs).min(settings.keep_secs).into());
    loop {
        for command in owed(&api) {
            match api.engine.submit(Actor::Node, command).await {
                Ok(_) | Err(EngineError::Refused(_)) => {}
                Err(error) => tracing::warn!(%error, "cannot clear up after a build"),
            }
        }
        let tidying = api.clone();
        if let Err(error) = blocking(move || tidy_files(&tidying)).await {
            tracing::warn!(%error, "cannot clear up builds' files");
        }
        let _ = tokio::time::timeout(every, api.builds.untidy.notified()).await;
    }
}

/// The layers of a step's disks that are not their images' or stages'.
fn own_layers(snapshot: &Snapshot) -> impl Iterator<Item = LayerId> {
    let shared = snapshot.context.iter().flat_map(|it| it.image_layers.iter().copied());
    let disks = snapshot.image.disks.iter().zip(shared.chain(std::iter::repeat(1)));
    disks.flat_map(|(disk, shared)| disk.layers.iter().skip(shared as usize).copied())
}

fn owed(api: &Api) -> Vec<Command> {
    let (settings, now) = (&api.settings.build, now());
    // While this is held no task begins or ends, so the cache has all that the ended ones made.
    let active = api.builds.active.lock();
    let oldest = Timestamp(now.0.saturating_sub(u64::from(settings.keep_secs) * 1000));
    let (mut counted, mut bytes) = (BTreeSet::new(), 0);
    let cached = api.builds.cache.trim(settings.cache_max_steps as usize, oldest, |id| {
        let layers: Vec<_> = api.engine.state().snapshot(id).iter().flat_map(|it| own_layers(it)).collect();
        bytes += layers
            .into_iter()
            .filter(|it| counted.insert(*it))
            .map(|it| api.storage.size_of(it))
            .sum::<u64>();
        bytes <= u64::from(settings.cache_max_mib) << 20
    });
    let state = api.engine.state();
    let is_orphan = |recipe: &Option<String>| {
        let build = recipe.as_ref().and_then(|recipe| recipe.strip_prefix(RECIPE)?.parse().ok());
        build.is_some_and(|build| !active.contains_key(&build))
    };

    let mut commands = Vec::new();
    for build in state.builds().filter(|build| !active.contains_key(&build.id)) {
        let patience = settings.waiting_timeout_secs;
        let message = match build.status {
            BuildStatus::Building => INTERRUPTED.into(),
            BuildStatus::Waiting if build.created_at + Seconds(patience) <= now => {
                format!("the build was not started within {patience} s ([build] waiting_timeout_secs)")
            }
            _ => continue,
        };
        commands.push(Command::FailBuild { build: build.id, step: None, message });
    }
    let sandboxes = state.sandboxes().filter(|it| is_orphan(&it.spec.recipe));
    commands.extend(sandboxes.map(|it| Command::Kill { sandbox: it.id, op: new_id() }));
    let is_spent = |it: &&Snapshot| is_orphan(&it.recipe) && !cached.contains(&it.id);
    let expired = on_demand::expired(&state, oldest);
    let snapshots =
        state.snapshots().filter(is_spent).chain(expired.iter().copied()).chain(overdue(&state, now, oldest));
    let snapshots = Vec::from_iter(BTreeSet::from_iter(snapshots.map(|it| it.id)));
    commands.extend((!snapshots.is_empty()).then_some(Command::DeleteSnapshots { snapshots }));
    let mut builds = forgettable(&state, oldest);
    builds.extend(expired.iter().filter_map(|it| it.build));
    commands.extend((!builds.is_empty()).then_some(Command::ForgetBuilds { builds }));
    commands
}

/// The retained results that are past their time or their number.
fn overdue(state: &State, now: Timestamp, oldest: Timestamp) -> impl Iterator<Item = &Snapshot> {
    let mut retained = Vec::from_iter(state.snapshots().filter(|it| it.is_retained()));
    retained.sort_by_key(|it| std::cmp::Reverse(it.created_at));
    retained.into_iter().enumerate().filter_map(move |(newer, it)| {
        let is_inspect = it.name.as_ref().is_some_and(|called| inspect::owns(&called.name));
        let is_old = it.created_at < oldest || (is_inspect && it.created_at + inspect::RETAINED_FOR < now);
        (is_old || newer >= MOST_ENDED).then_some(it)
    })
}

fn forgettable(state: &State, oldest: Timestamp) -> Vec<BuildId> {
    let tagged: BTreeSet<_> = state.snapshots().filter_map(|it| it.build).collect();
    let mut ended: Vec<_> =
        state.builds().filter(|it| it.status.has_ended() && !tagged.contains(&it.id)).collect();
    ended.sort_by_key(|it| std::cmp::Reverse(it.updated_at));
    let old =
        ended.into_iter().enumerate().filter(|(newer, it)| *newer >= MOST_ENDED || it.updated_at < oldest);
    old.map(|(_, it)| it.id).collect()
}

fn tidy_files(api: &Api) -> std::io::Result<()> {
    api.builds.logs.retain(|build| api.engine.state().build(build).is_some())?;
    api.builds.uploads.collect(Duration::from_secs(api.settings.build.keep_secs.into()))?;
    api.builds.cache.save()
}
