//! Template builds: `Waiting`, `Building`, then `Ready` or `Failed`.
//!
//! The work is done by ordinary commands on a hidden sandbox. A build's result is one snapshot for
//! each of its tags, and they appear in the same decision that makes it ready. A result that loses
//! its last tag to another is retained, with its build's ID for a tag.

mod queue;
mod retention;
#[cfg(test)]
mod tests;

use crate::{
    Actor, BuildId, Context, Decided, Decision, Event, Finished, Machine, OpId, Opaque, Refusal, Round,
    Sealed, Seconds, Snapshot, SnapshotId, SnapshotName, State, Timestamp, Volatile, snapshot,
};
pub use queue::{BuildEffect, Identity, Wait};
pub(crate) use queue::{Queue, decide_queue, decide_timer, due, follow, next_in_queue, owed};
pub(crate) use retention::owed_tidying;
pub use retention::{IMAGE_PREFIX, RESIZED_PREFIX, is_inspects, is_on_demand};

const MOST_UNFINISHED: usize = 1000;

/// The settings under `[build]` that rules go by.
#[derive(Clone, Copy, Debug)]
pub struct BuildPolicy {
    /// How many have their turn at once.
    pub max_concurrent: u32,
    /// From a build's turn to its end.
    pub timeout: Seconds,
    /// How long a build may wait for its client to start it.
    pub waiting_timeout: Seconds,
    /// How long what builds leave behind is kept.
    pub keep: Seconds,
}

impl Default for BuildPolicy {
    fn default() -> Self {
        let hour = Seconds(3600);
        Self { max_concurrent: 4, timeout: hour, waiting_timeout: hour, keep: Seconds(7 * 24 * hour.0) }
    }
}

/// What a client asked to have built.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Order {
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

#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum BuildStatus {
    /// Its files may be uploaded.
    Waiting,
    /// It runs, or waits for its turn or for the next node.
    Building,
    /// It made its snapshots.
    Ready,
    /// It made nothing.
    Failed {
        /// The step that failed, as E2B names steps.
        step: Option<String>,
        message: String,
    },
}

impl BuildStatus {
    pub fn has_ended(&self) -> bool {
        !matches!(self, Self::Waiting | Self::Building)
    }
}

/// A build that has not been forgotten.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Build {
    pub id: BuildId,
    pub order: Order,
    #[serde(flatten)]
    pub status: BuildStatus,
    pub created_at: Timestamp,
    /// When its status last changed.
    pub updated_at: Timestamp,
    /// How often it has had its turn, less the turns that a node gave up in an orderly stop.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub attempts: u32,
}

/// What a build has made: the guest in a snapshot, with the settings that its steps left.
#[derive(Clone, Debug)]
pub struct Product {
    pub snapshot: SnapshotId,
    /// Its user, working directory and the rest.
    pub context: Option<Box<Context>>,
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

/// A request or report about builds and templates.
#[derive(Clone, Debug, strum::IntoStaticStr, strum::VariantNames)]
pub enum BuildCommand {
    /// Note a build, which waits for its files. A repeat changes nothing.
    Request { build: BuildId, order: Order },
    /// Queue a waiting build. Its executor is given `job` when it has its turn.
    Start { build: BuildId, job: Opaque, identity: Option<Identity> },
    /// Queue a build that an earlier node started. Without this, the node's first step fails it.
    Resume { build: BuildId, job: Opaque, identity: Option<Identity> },
    /// A build has succeeded. The IDs of its snapshots derive from `seed`.
    Finish { build: BuildId, seed: OpId, product: Product },
    /// A build has failed.
    Fail { build: BuildId, step: Option<String>, message: String },
    /// Have the cache of steps looked at soon.
    Tidy,
    /// A [`BuildEffect::Tidy`] is over, and the cache no longer has these steps.
    Tidied { round: Round, unused: Vec<SnapshotId> },
    /// Mark a template as public, or not.
    SetPublic { template: String, public: bool },
    /// Delete every snapshot of this name, and forget its builds, also those under way.
    DeleteTemplate { template: String },
}

/// A transition of a build or a template.
#[derive(serde::Serialize, strum::IntoStaticStr, strum::VariantNames, Clone, Debug, PartialEq, Eq)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum BuildEvent {
    /// A build exists, and waits for its files.
    BuildRequested { build: BuildId, order: Box<Order> },
    /// A build is queued.
    BuildStarted { build: BuildId },
    /// A build has its turn.
    BuildAttempted { build: BuildId },
    /// A node that is stopping leaves a running build to the next. That attempt does not count.
    BuildSuspended { build: BuildId },
    /// A build is ready. Its snapshots were added just before.
    BuildFinished { build: BuildId },
    /// A build made nothing.
    BuildFailed { build: BuildId, step: Option<String>, message: String },
    /// The records of builds are dropped.
    BuildsForgotten { builds: Vec<BuildId> },
    /// A template is marked as public, or no longer.
    VisibilitySet { template: String, public: bool },
}

impl BuildCommand {
    pub(crate) fn decide(
        self,
        state: &State,
        volatile: &mut Volatile,
        now: Timestamp,
        actor: &Actor,
    ) -> Decided {
        match self {
            Self::Request { build, order } => decide_request(state, build, order),
            Self::Start { build, job, identity } => {
                queue::decide_start(state, volatile, build, job, identity)
            }
            Self::Resume { build, job, identity } => {
                queue::decide_resume(state, volatile, build, job, identity)
            }
            Self::Finish { build, seed, product } => decide_finish(state, now, build, seed, product),
            // The stop ends its guest, so the failure may be the stop's doing.
            Self::Fail { .. } if volatile.is_stopping => Err(Refusal::Stopping),
            Self::Fail { build, step, message } => {
                state.build_in(build, &BuildStatus::Building)?;
                Ok(Decision::done([BuildEvent::BuildFailed { build, step, message }]))
            }
            Self::Tidy => {
                volatile.builds.retention.poke(now);
                Ok(Decision::noted())
            }
            Self::Tidied { round, unused } => Ok(retention::decide(state, volatile, now, round, unused)),
            // The node itself journals older marks, whose templates only the repository may have.
            Self::SetPublic { template, .. } if actor.is_client() && !has_template(state, &template) => {
                Err(Refusal::NoTemplate(template))
            }
            Self::DeleteTemplate { template } if !has_template(state, &template) => {
                Err(Refusal::NoTemplate(template))
            }
            Self::SetPublic { template, public } => Ok(Decision::done(set_public(state, template, public))),
            Self::DeleteTemplate { template } => {
                let builds =
                    Vec::from_iter(state.builds().filter(|it| it.order.name == template).map(|it| it.id));
                let mut decision = snapshot::decide_delete(state.snapshots_named(&template))?;
                decision.events.extend(
                    forget(builds).into_iter().chain(set_public(state, template, false)).map(Event::from),
                );
                Ok(decision)
            }
        }
    }
}

fn decide_request(state: &State, build: BuildId, order: Order) -> Decided {
    if let Some(first) = state.build(build) {
        return if first.order == order { Ok(Decision::noted()) } else { Err(Refusal::KeyMismatch) };
    }
    if order.tags.is_empty() {
        return Err(Refusal::BadIds);
    }
    if state.index.unfinished.len() >= MOST_UNFINISHED {
        return Err(Refusal::TooManyBuilds(MOST_UNFINISHED));
    }
    order.names().try_for_each(|name| state.refuse_built_in(&name))?;
    Ok(Decision::done([BuildEvent::BuildRequested { build, order: Box::new(order) }]))
}

/// A result that cannot be had fails the build, which would otherwise be run again.
fn decide_finish(state: &State, now: Timestamp, build: BuildId, seed: OpId, product: Product) -> Decided {
    let order = &state.build_in(build, &BuildStatus::Building)?.order;
    let Product { snapshot: id, context, env } = product;
    let tagged = state.snapshot(id).ok_or(Refusal::NoSnapshot(id)).and_then(|guest| {
        let result = Snapshot { context, env, build: Some(build), ..guest.clone() };
        snapshot::tags::copies(state, now, &result, seed, order.names())
    });
    Ok(match tagged {
        Ok(added) => Decision::done(added.into_iter().chain([BuildEvent::BuildFinished { build }.into()])),
        Err(refusal) => {
            Decision::done([BuildEvent::BuildFailed { build, step: None, message: refusal.to_string() }])
        }
    })
}

fn forget(builds: Vec<BuildId>) -> Option<BuildEvent> {
    (!builds.is_empty()).then_some(BuildEvent::BuildsForgotten { builds })
}

fn has_template(state: &State, name: &str) -> bool {
    state.snapshots_named(name).next().is_some() || state.builds().any(|it| it.order.name == name)
}

fn set_public(state: &State, template: String, public: bool) -> Option<BuildEvent> {
    (state.is_public(&template) != public).then_some(BuildEvent::VisibilitySet { template, public })
}

impl BuildEvent {
    pub(crate) fn is_possible(&self, state: &State) -> bool {
        match self {
            Self::BuildRequested { build, .. } => state.build(*build).is_none(),
            Self::BuildStarted { build } => state.build_in(*build, &BuildStatus::Waiting).is_ok(),
            Self::BuildAttempted { build } | Self::BuildFinished { build } => {
                state.build_in(*build, &BuildStatus::Building).is_ok()
            }
            Self::BuildSuspended { build } => {
                state.build_in(*build, &BuildStatus::Building).is_ok_and(|it| it.attempts > 0)
            }
            Self::BuildFailed { build, .. } => state.index.unfinished.contains(build),
            Self::BuildsForgotten { builds } => builds.iter().all(|it| state.build(*it).is_some()),
            Self::VisibilitySet { .. } => true,
        }
    }

    pub(crate) fn apply(&self, state: &mut State, at: Timestamp) -> Finished {
        match *self {
            Self::BuildRequested { build: id, ref order } => {
                let (order, status) = ((**order).clone(), BuildStatus::Waiting);
                let build = Build { id, order, status, created_at: at, updated_at: at, attempts: 0 };
                state.stored.builds.insert(id, build);
                state.index.unfinished.insert(id);
            }
            Self::BuildStarted { build } => state.move_build(build, BuildStatus::Building, at),
            Self::BuildAttempted { build } => {
                _ = state.stored.builds.entry(build).and_modify(|it| it.attempts += 1)
            }
            Self::BuildSuspended { build } => {
                _ = state.stored.builds.entry(build).and_modify(|it| it.attempts -= 1)
            }
            Self::BuildFinished { build } => state.move_build(build, BuildStatus::Ready, at),
            Self::BuildFailed { build, ref step, ref message } => {
                state.move_build(
                    build,
                    BuildStatus::Failed { step: step.clone(), message: message.clone() },
                    at,
                );
            }
            Self::BuildsForgotten { ref builds } => {
                for build in builds {
                    state.stored.builds.remove(build);
                    state.index.unfinished.remove(build);
                }
            }
            Self::VisibilitySet { ref template, public: true } => {
                _ = state.stored.public.insert(template.clone())
            }
            Self::VisibilitySet { ref template, public: false } => _ = state.stored.public.remove(template),
        }
        None
    }
}

impl State {
    pub fn build(&self, id: BuildId) -> Option<&Build> {
        self.stored.builds.get(&id)
    }

    pub fn builds(&self) -> impl Iterator<Item = &Build> {
        self.stored.builds.values()
    }

    /// Those that are waiting or building.
    pub fn unfinished_builds(&self) -> impl Iterator<Item = &Build> {
        self.index.unfinished.iter().filter_map(|id| self.build(*id))
    }

    /// The snapshots that a build has made, here or on another node.
    pub fn results(&self, build: BuildId) -> impl Iterator<Item = &Snapshot> {
        let all = (build, SnapshotId::from(0))..=(build, SnapshotId::from(u128::MAX));
        self.index.results.range(all).filter_map(|(_, id)| self.snapshot(*id))
    }

    pub fn is_public(&self, template: &str) -> bool {
        self.stored.public.contains(template)
    }

    fn build_in(&self, id: BuildId, status: &BuildStatus) -> Result<&Build, Refusal> {
        let build = self.build(id).ok_or(Refusal::NoBuild(id))?;
        (build.status == *status).then_some(build).ok_or(Refusal::BuildMovedOn(id))
    }

    fn move_build(&mut self, id: BuildId, status: BuildStatus, at: Timestamp) {
        if status.has_ended() {
            self.index.unfinished.remove(&id);
        }
        if let Some(build) = self.stored.builds.get_mut(&id) {
            (build.status, build.updated_at) = (status, at);
        }
    }
}
