//! Templates as clients see them, gathered from the state's snapshots and builds, and other nodes' commits.

use std::{cmp::Reverse, collections::BTreeMap};

use aenv_protocol::api::{self, reference::DEFAULT_TAG};
use aenv_statemachine::{BuildId, BuildStatus, Snapshot, State, Timestamp};

use super::*;
use crate::storage::{Committed, Wanted};

/// The templates and snapshots of this node, and of the repository that it shares.
pub(in crate::api) struct Catalog {
    pub(in crate::api) engine: Handle,
    pub(in crate::api) snapshots: Arc<SnapshotStore>,
}

impl Catalog {
    /// Brings the node up to date with the repository on this reference, and returns the one to resolve.
    pub(in crate::api) async fn locate(&self, text: &str) -> Result<String> {
        let Ok(reference) = text.parse::<Reference>() else { return Ok(text.into()) };
        let wanted = match (reference.name(), reference) {
            (_, Reference::Id(id)) => Wanted::Id(id),
            (Some(name), _) if parse_build(&name.tag).or(parse_build(&name.name)).is_some() => {
                let here = resolve(&self.engine.state(), text).ok().map(|it| it.id);
                // If another node has moved its tag, this copy goes, and that node has retained the build.
                if let Some(id) = here
                    && self.snapshots.locate(Wanted::Id(id)).await?.is_some()
                {
                    return Ok(text.into());
                }
                let committed = self.snapshots.committed().await;
                let built = built(committed.elsewhere(&self.engine.state()), &name).map(|it| it.id);
                built.map_or(Wanted::Name(name), Wanted::Id)
            }
            (Some(name), _) => Wanted::Name(name),
            (None, _) => return Ok(text.into()),
        };
        Ok(self.snapshots.locate(wanted).await?.map_or_else(|| text.into(), |id| id.to_string()))
    }

    /// The snapshot that `text` points at, after asking a shared repository about it.
    pub(in crate::api) async fn snapshot(&self, text: &str) -> Result<Snapshot> {
        let located = self.locate(text).await?;
        resolve(&self.engine.state(), &located).cloned()
    }

    /// Renders the template that `text` names, after asking a shared repository about it.
    pub(super) async fn about<T>(&self, text: &str, render: impl FnOnce(&State, Template) -> T) -> Result<T> {
        let committed = self.snapshots.committed().await;
        let located = self.locate(text).await?;
        let state = self.engine.state();
        Ok(render(&state, find(&state, &committed, text).or_else(|_| find(&state, &committed, &located))?))
    }
}

pub(super) struct Template<'a> {
    pub(super) name: &'a str,
    pub(super) is_public: bool,
    pub(super) tags: BTreeMap<&'a str, &'a Snapshot>,
    /// Newest first, and never empty.
    pub(super) builds: Vec<Build<'a>>,
}

/// A build that the journal has, or one that stands for a snapshot which came about otherwise.
pub(super) struct Build<'a> {
    pub(super) id: BuildId,
    pub(super) status: &'a BuildStatus,
    pub(super) created_at: Timestamp,
    pub(super) updated_at: Timestamp,
    pub(super) machine: Machine,
    /// The tags that were asked for, if the journal has the build.
    pub(super) ordered: &'a [String],
}

/// A snapshot that no build made goes by the operation that captured it, which its tags share.
pub(super) fn build_of(snapshot: &Snapshot) -> BuildId {
    let captured =
        snapshot.image.layers().last().map_or(snapshot.id.to_string(), |layer| layer.op.to_string());
    snapshot.build.or(captured.parse().ok()).unwrap_or(0.into())
}

pub(super) fn shown_status(status: &BuildStatus) -> api::BuildStatus {
    match status {
        BuildStatus::Waiting => api::BuildStatus::Waiting,
        BuildStatus::Building => api::BuildStatus::Building,
        BuildStatus::Ready => api::BuildStatus::Ready,
        _ => api::BuildStatus::Error,
    }
}

/// The templates whose names are wanted, by name.
pub(super) fn gather<'a>(
    state: &'a State,
    committed: &'a Committed,
    is_wanted: impl Fn(&str) -> bool,
) -> Vec<Template<'a>> {
    let mut all = BTreeMap::new();
    let new =
        |name| Template { name, is_public: state.is_public(name), tags: BTreeMap::new(), builds: Vec::new() };
    for it in state.builds().filter(|it| is_wanted(&it.order.name)) {
        let (id, status, created_at, updated_at) = (it.id, &it.status, it.created_at, it.updated_at);
        let (name, machine, ordered) = (&*it.order.name, it.order.machine, &it.order.tags);
        let template = all.entry(name).or_insert_with(|| new(name));
        template.builds.push(Build { id, status, created_at, updated_at, machine, ordered });
    }
    for it in state.snapshots().chain(committed.elsewhere(state)) {
        let Some(called) = it.name.as_ref().filter(|called| is_wanted(&called.name)) else { continue };
        let template = all.entry(&called.name).or_insert_with(|| new(&called.name));
        if !it.is_retained() {
            template.tags.insert(&called.tag, it);
        }
        let (id, created_at, machine) = (build_of(it), it.created_at, it.image.machine);
        if template.builds.iter().all(|build| build.id != id) {
            let (status, updated_at) = (&BuildStatus::Ready, created_at);
            template.builds.push(Build { id, status, created_at, updated_at, machine, ordered: &[] });
        }
    }
    all.values_mut().for_each(|it| it.builds.sort_by_key(|build| Reverse((build.created_at, build.id))));
    all.into_values().collect()
}

/// The template with this name, or the one that this snapshot or build belongs to.
pub(super) fn find<'a>(state: &'a State, committed: &'a Committed, text: &str) -> Result<Template<'a>> {
    let named = |name: &str| gather(state, committed, |it| it == name).pop();
    let by_name = name_in(text).and_then(|it| named(&it.name));
    let found = by_name.or_else(|| named(&resolve(state, text).ok()?.name.as_ref()?.name));
    found.ok_or_else(|| no_template(text))
}

impl<'a> Template<'a> {
    pub(super) fn latest(&self) -> &Build<'a> {
        &self.builds[0]
    }

    /// The build that the template's bare name starts.
    pub(super) fn default_build(&self) -> Option<&Build<'a>> {
        let id = build_of(self.tags.get(DEFAULT_TAG)?);
        self.builds.iter().find(|build| build.id == id)
    }

    pub(super) fn tags_of(&self, build: BuildId) -> impl Iterator<Item = (&'a str, &'a Snapshot)> {
        self.tags.iter().filter(move |(_, it)| build_of(it) == build).map(|(tag, it)| (*tag, *it))
    }

    /// Each tag's build, and since when it has had the tag. Workers find each other's builds by this.
    ///
    /// | A tag is listed with | Or else a worker |
    /// |---|---|
    /// | The build that is under way for it | That forced a rebuild, and got 409, would take the old result |
    /// | Else the build that it starts | |
    /// | Else its latest build, if that failed | That got 409 would wait for the tag for ever |
    pub(super) fn listed_tags(&self) -> BTreeMap<&'a str, (BuildId, Timestamp)> {
        let mut listed = BTreeMap::new();
        let oldest_first = || self.builds.iter().rev();
        let ordered = |it: &Build<'a>| {
            let since = (it.id, it.updated_at);
            it.ordered.iter().map(move |tag| (tag.as_str(), since))
        };
        for build in oldest_first() {
            match build.status {
                BuildStatus::Failed { .. } => listed.extend(ordered(build)),
                BuildStatus::Ready => build.ordered.iter().for_each(|tag| _ = listed.remove(tag.as_str())),
                _ => {}
            }
        }
        listed.extend(self.tags.iter().map(|(tag, it)| (*tag, (build_of(it), it.created_at))));
        listed.extend(oldest_first().filter(|it| *it.status == BuildStatus::Building).flat_map(ordered));
        listed
    }

    pub(super) fn created_at(&self) -> Timestamp {
        self.builds.last().map(|oldest| oldest.created_at).unwrap_or_default()
    }

    pub(super) fn updated_at(&self) -> Timestamp {
        let tagged = self.tags.values().map(|it| it.created_at);
        self.builds.iter().map(|it| it.updated_at).chain(tagged).max().unwrap_or_default()
    }
}
