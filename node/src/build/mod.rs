//! Template builds. The journal knows a build's status and result. The work between is a task here,
//! which gives ordinary commands to hidden sandboxes.
//!
//! ```text
//! base --> step --> step --> finalize
//!   |        |        |         `- start and ready commands; a snapshot with memory
//!   `--------+--------+----------- a snapshot of the disks each, kept as the cache
//! ```
//!
//! A build is not resumed. Whatever has no task, after a crash or otherwise, is the `janitor`'s:
//! it fails the build, kills its sandboxes and deletes the snapshots that the cache does not list.

mod accounts;
mod action;
mod cache;
mod error;
mod files;
mod finalize;
mod guest;
mod janitor;
mod job;
mod log;
mod on_demand;
mod origin;
mod plan;
mod scope;
mod startup;
mod steps;
mod twins;
mod workshop;

use std::{
    collections::HashMap,
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use aenv_fs::unless_missing;
use aenv_statemachine::{Actor, BuildId, BuildStatus, Command, Order, Refusal};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore, mpsc, oneshot},
    task::JoinSet,
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use self::{cache::Cache, error::BuildError, log::Log};
pub(crate) use self::{
    files::{FilesHash, UploadError, Uploads},
    log::Logs,
    on_demand::{Basis, Resize, is_on_demand},
    plan::{Origin, Plan},
    twins::Identity,
};
use crate::{api::Api, config::Settings, engine::EngineError, home::Home};

/// What the recipes of a build's sandboxes and snapshots begin with. The build's ID follows.
const RECIPE: &str = "build:";

pub(crate) enum Work {
    Steps(Box<Plan>),
    Resize(Box<Resize>),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum StartError {
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error("an identical build is in flight")]
    Identical(BuildId),
}

struct Job {
    build: BuildId,
    work: Work,
    identity: Option<Identity>,
    actor: Actor,
    started: oneshot::Sender<Result<(), StartError>>,
}

struct Active {
    abandoned: CancellationToken,
    identity: Option<Identity>,
}

pub(crate) struct Builds {
    pub(crate) uploads: Uploads,
    pub(crate) logs: Logs,
    cache: Cache,
    /// Holds an empty file for each template that was made public.
    public: PathBuf,
    jobs: mpsc::UnboundedSender<Job>,
    queue: Mutex<Option<mpsc::UnboundedReceiver<Job>>>,
    /// The builds that have a task, from before they are `Building` until after.
    active: Mutex<HashMap<BuildId, Active>>,
    turns: Semaphore,
    untidy: Notify,
}

impl Builds {
    pub(crate) fn open(home: &Home, settings: &Settings) -> io::Result<Self> {
        let dir = |name| {
            let dir = home.builds().join(name);
            DirBuilder::new().recursive(true).mode(0o700).create(&dir).map(|()| dir)
        };
        let (jobs, queue) = mpsc::unbounded_channel();
        Ok(Self {
            uploads: Uploads::open(dir("files")?, u64::from(settings.build.files_max_mib) << 20)?,
            logs: Logs::new(dir("logs")?),
            cache: Cache::open(home.builds().join("cache.json"))?,
            public: dir("public")?,
            jobs,
            queue: Mutex::new(Some(queue)),
            active: Mutex::default(),
            turns: Semaphore::new(settings.build.max_concurrent as usize),
            untidy: Notify::new(),
        })
    }

    /// Returns once the journal has the build as started. A caller that hangs up cancels nothing.
    pub(crate) async fn start(
        &self,
        build: BuildId,
        work: Work,
        identity: Option<Identity>,
        actor: Actor,
    ) -> Result<(), StartError> {
        let (started, reply) = oneshot::channel();
        self.jobs.send(Job { build, work, identity, actor, started }).map_err(|_| EngineError::Stopped)?;
        reply.await.unwrap_or(Err(EngineError::Stopped.into()))
    }

    /// Stops the work on builds that the journal has forgotten, and removes their logs.
    pub(crate) fn abandon(&self, builds: &[BuildId]) {
        let active = self.active.lock();
        builds.iter().filter_map(|build| active.get(build)).for_each(|it| it.abandoned.cancel());
        self.tidy();
    }

    /// Has the janitor look now.
    pub(crate) fn tidy(&self) {
        self.untidy.notify_one();
    }

    /// Forgets every cached step. Their snapshots go soon after.
    pub(crate) fn empty_cache(&self) {
        self.cache.trim(0, crate::engine::now(), |_| false);
        self.untidy.notify_one();
    }

    /// `name` must be a template's, and so is no path.
    pub(crate) fn is_public(&self, name: &str) -> bool {
        self.public.join(name).exists()
    }

    pub(crate) fn set_public(&self, name: &str, public: bool) -> io::Result<()> {
        let path = self.public.join(name);
        if public { fs::write(path, "") } else { unless_missing(fs::remove_file(path)) }
    }
}

/// Runs for as long as this node holds the journal. Its builds end with it.
pub(crate) async fn run(api: Arc<Api>) {
    let Some(mut queue) = api.builds.queue.lock().take() else { return };
    let mut tasks = JoinSet::new();
    tasks.spawn(janitor::run(api.clone()));
    loop {
        tokio::select! {
            Some(job) = queue.recv() => drop(tasks.spawn(perform(api.clone(), job))),
            _ = tasks.join_next() => {}
        }
    }
}

/// A build's place among the active ones. However its task ends, the janitor then clears up.
struct Claim<'a> {
    builds: &'a Builds,
    build: BuildId,
    abandoned: CancellationToken,
    /// An identical build that was in flight first.
    twin: Option<BuildId>,
}

impl<'a> Claim<'a> {
    fn new(api: &'a Api, build: BuildId, identity: Option<Identity>) -> Result<Self, StartError> {
        let (builds, abandoned) = (&api.builds, CancellationToken::new());
        let (mut active, state) = (builds.active.lock(), api.engine.state());
        let status = &state.build(build).ok_or(EngineError::from(Refusal::NoBuild(build)))?.status;
        if *status != BuildStatus::Waiting || active.contains_key(&build) {
            return Err(EngineError::from(Refusal::BuildMovedOn(build)).into());
        }
        let alike = active.iter().filter(|(_, it)| identity.is_some() && it.identity == identity);
        let twin = alike.map(|(id, _)| *id).find(|id| twins::is_in_flight(&state, *id));
        if let Some(twin) = twin.filter(|_| identity.is_some_and(|it| !it.shares)) {
            return Err(StartError::Identical(twin));
        }
        active.insert(build, Active { abandoned: abandoned.clone(), identity });
        Ok(Self { builds, build, abandoned, twin })
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.builds.cache.release(self.build);
        self.builds.active.lock().remove(&self.build);
        self.builds.untidy.notify_one();
    }
}

async fn perform(api: Arc<Api>, Job { build, work, identity, actor, started }: Job) {
    let claim = match Claim::new(&api, build, identity) {
        Ok(claim) => claim,
        Err(error) => return drop(started.send(Err(error))),
    };
    let reply = api.engine.submit(actor, Command::StartBuild { build }).await;
    let order = api.engine.state().build(build).filter(|_| reply.is_ok()).map(|it| it.order.clone());
    let _ = started.send(reply.map(drop).map_err(StartError::from));
    let Some(order) = order else { return };

    let log = api.builds.logs.create(build);
    let working = async {
        match claim.twin {
            Some(twin) if twins::share(&api, build, twin, &log).await? => Ok(()),
            _ => take_turn(&api, build, &order, work, &log).await,
        }
    };
    if let Some(Err(error)) = claim.abandoned.run_until_cancelled(working).await {
        let step = log.fail(&error.to_string());
        let fail = Command::FailBuild { build, step: Some(step), message: error.for_journal() };
        if let Err(error) = api.engine.submit(Actor::Node, fail).await {
            tracing::warn!(%build, %error, "cannot record that a build failed");
        }
    }
}

async fn take_turn(
    api: &Api,
    build: BuildId,
    order: &Order,
    work: Work,
    log: &Log,
) -> Result<(), BuildError> {
    if api.builds.turns.available_permits() == 0 {
        log.info("Waiting for other builds to end");
    }
    let _turn = api.builds.turns.acquire().await;
    let limit = api.settings.build.timeout_secs;
    let building = match work {
        Work::Steps(plan) => steps::build(api, build, order, *plan, log).boxed(),
        Work::Resize(resize) => resize.run(api, build, order, log).boxed(),
    };
    timeout(Duration::from_secs(limit.into()), building).await.unwrap_or(Err(BuildError::TimedOut(limit)))
}
