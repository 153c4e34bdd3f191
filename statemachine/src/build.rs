//! Template builds: `Waiting`, `Building`, then `Ready` or `Failed`.
//!
//! The work is done by ordinary commands on a hidden sandbox. A build's result is one snapshot for
//! each of its tags, and they appear in the same decision that makes it ready. A result that loses
//! its last tag to another is retained, with its build's ID for a tag.

use rkyv::{Archive, Deserialize, Serialize};

use crate::{
    BuildId, Context, Decision, Event, Machine, OpId, Refusal, Sealed, Snapshot, SnapshotId, SnapshotName,
    State, Timestamp, snapshot,
};

/// What a client asked to have built.
#[derive(Archive, Serialize, Deserialize, serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Order {
    /// The template's name.
    pub name: String,
    /// The tags that will point at the result.
    pub tags: Vec<String>,
    /// The size of its sandboxes.
    pub machine: Machine,
    /// The least free space on their root disk, in MiB.
    pub free_disk_mib: Option<u32>,
}

impl Order {
    /// An order with no wish about the disk.
    pub fn new(name: String, tags: Vec<String>, machine: Machine) -> Self {
        Self { name, tags, machine, free_disk_mib: None }
    }

    /// What its result will be called.
    pub fn names(&self) -> impl Iterator<Item = SnapshotName> {
        self.tags.iter().map(|tag| SnapshotName { name: self.name.clone(), tag: tag.clone() })
    }
}

/// Where a build is.
#[derive(Archive, Serialize, Deserialize, serde::Serialize, Clone, Debug, PartialEq, Eq)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum BuildStatus {
    /// Its files may be uploaded.
    Waiting,
    /// A node is working on it, or was when it died.
    Building,
    /// It made its snapshots.
    Ready,
    /// It made nothing.
    Failed {
        /// The step that failed, as E2B names steps.
        step: Option<String>,
        /// Why.
        message: String,
    },
}

impl BuildStatus {
    /// Whether it is ready or has failed.
    pub fn has_ended(&self) -> bool {
        !matches!(self, Self::Waiting | Self::Building)
    }
}

/// A build that has not been forgotten.
#[derive(Archive, Serialize, Deserialize, serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Build {
    /// Its ID.
    pub id: BuildId,
    /// What it makes.
    pub order: Order,
    /// Where it is.
    #[serde(flatten)]
    pub status: BuildStatus,
    /// When it was asked for.
    pub created_at: Timestamp,
    /// When its status last changed.
    pub updated_at: Timestamp,
}

/// What a build has made: the guest in a snapshot, with the settings that its steps left.
#[derive(Clone, Debug)]
pub struct Product {
    /// The guest.
    pub snapshot: SnapshotId,
    /// Its user, working directory and the rest.
    pub context: Option<Box<Context>>,
    /// Its environment.
    pub env: Option<Sealed>,
}

impl Product {
    /// The guest in `snapshot`, with these settings.
    pub fn new(snapshot: SnapshotId, context: Context, env: Option<Sealed>) -> Self {
        Self { snapshot, context: Some(Box::new(context)), env }
    }

    /// Another build's result.
    pub fn of(result: &Snapshot) -> Self {
        Self { snapshot: result.id, context: result.context.clone(), env: result.env.clone() }
    }
}

pub(crate) fn decide_request(state: &State, build: BuildId, order: Order) -> Result<Decision, Refusal> {
    if state.build(build).is_some() || order.tags.is_empty() {
        return Err(Refusal::BadIds);
    }
    order.names().try_for_each(|name| state.refuse_built_in(&name))?;
    Ok(Decision::done([Event::BuildRequested { build, order: Box::new(order) }]))
}

pub(crate) fn decide_start(state: &State, build: BuildId) -> Result<Decision, Refusal> {
    state.build_in(build, &[BuildStatus::Waiting])?;
    Ok(Decision::done([Event::BuildStarted { build }]))
}

pub(crate) fn decide_finish(
    state: &State,
    now: Timestamp,
    build: BuildId,
    seed: OpId,
    product: Product,
) -> Result<Decision, Refusal> {
    let order = &state.build_in(build, &[BuildStatus::Building])?.order;
    let Product { snapshot: id, context, env } = product;
    let guest = state.snapshot(id).ok_or(Refusal::NoSnapshot(id))?;
    let result = Snapshot { context, env, build: Some(build), recipe: None, ..guest.clone() };
    let mut events = snapshot::copies(state, now, &result, seed, order.names())?;
    events.push(Event::BuildFinished { build });
    Ok(Decision::done(events))
}

pub(crate) fn decide_fail(
    state: &State,
    build: BuildId,
    step: Option<String>,
    message: String,
) -> Result<Decision, Refusal> {
    state.build_in(build, &[BuildStatus::Waiting, BuildStatus::Building])?;
    Ok(Decision::done([Event::BuildFailed { build, step, message }]))
}

pub(crate) fn decide_forget(state: &State, mut builds: Vec<BuildId>) -> Decision {
    builds.retain(|id| state.build(*id).is_some());
    Decision::done(Vec::from_iter((!builds.is_empty()).then_some(Event::BuildsForgotten { builds })))
}

impl State {
    /// A build.
    pub fn build(&self, id: BuildId) -> Option<&Build> {
        self.stored.builds.get(&id)
    }

    /// Every build, by ID.
    pub fn builds(&self) -> impl Iterator<Item = &Build> {
        self.stored.builds.values()
    }

    fn build_in(&self, id: BuildId, statuses: &[BuildStatus]) -> Result<&Build, Refusal> {
        let build = self.build(id).ok_or(Refusal::NoBuild(id))?;
        statuses.contains(&build.status).then_some(build).ok_or(Refusal::BuildMovedOn(id))
    }

    pub(crate) fn open_build(&mut self, id: BuildId, order: &Order, at: Timestamp) {
        let (order, status) = (order.clone(), BuildStatus::Waiting);
        self.stored.builds.insert(id, Build { id, order, status, created_at: at, updated_at: at });
    }

    pub(crate) fn move_build(&mut self, id: BuildId, status: BuildStatus, at: Timestamp) {
        if let Some(build) = self.stored.builds.get_mut(&id) {
            (build.status, build.updated_at) = (status, at);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    #[test]
    fn finished_build_has_a_snapshot_for_each_tag_and_cannot_fail_afterwards() {
        let mut world = World::new();
        let build = world.start_build("app");
        assert_eq!(world.submit(Command::StartBuild { build }).unwrap_err(), Refusal::BuildMovedOn(build));
        let finish = world.finish_command(build);
        world.finish(finish);
        let made: Vec<_> = world.state.snapshots().filter(|it| it.build == Some(build)).collect();
        let names: Vec<_> = made.iter().map(|it| it.name.as_ref().unwrap().to_string()).collect();
        assert_eq!(names, ["app:default", "app:v1"]);
        assert!(made.iter().all(|it| it.recipe.is_none() && it.context.as_ref().unwrap().user.is_some()));
        let fail = Command::FailBuild { build, step: None, message: "late".into() };
        assert_eq!(world.submit(fail).unwrap_err(), Refusal::BuildMovedOn(build));
    }

    #[test]
    fn result_that_loses_its_last_tag_is_retained_once_from_then_on() {
        let mut world = World::new();
        let builds = [(); 3].map(|()| {
            let build = world.start_build("app");
            let finish = world.finish_command(build);
            world.now = world.now + Seconds(1);
            world.finish(finish);
            (build, world.now)
        });
        let retained = |world: &World| {
            let retained = world.state.snapshots().filter(|it| it.is_retained());
            std::collections::BTreeSet::from_iter(retained.map(|it| (it.build.unwrap(), it.created_at)))
        };
        let expected = [(builds[0].0, builds[1].1), (builds[1].0, builds[2].1)].into();
        assert_eq!(retained(&world), expected);

        // The last build keeps its other tag.
        let snapshot = world.state.snapshots().find(|it| it.is_retained()).unwrap().id;
        let (seed, names) = (world.id(), vec![name("app")]);
        world.finish(Command::Tag { snapshot, seed, names });
        assert_eq!(retained(&world), expected);
    }

    #[test]
    fn built_in_template_cannot_be_built_over() {
        let mut world = World::new();
        let order = Order::new("base".into(), vec!["default".into()], Machine { vcpus: 1, memory_mib: 256 });
        let refusal = world.submit(Command::RequestBuild { build: 1.into(), order }).unwrap_err();
        assert_eq!(refusal, Refusal::BuiltIn("base".into()));
    }
}
