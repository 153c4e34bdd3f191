//! Template builds. The reducer has their turns, deadlines and results. The work between is here,
//! and gives ordinary commands to hidden sandboxes.
//!
//! ```text
//! base --> step --> step --> finalize
//!   |        |        |         `- start and ready commands; a snapshot with memory
//!   `--------+--------+----------- a snapshot of the disks each, kept as the cache
//! ```

mod accounts;
mod action;
mod cache;
mod error;
mod files;
mod finalize;
mod guest;
mod job;
mod log;
mod on_demand;
mod origin;
mod plan;
mod plans;
mod scope;
mod startup;
mod steps;
mod tidy;
mod vm;

use std::{
    convert::Infallible,
    fs::DirBuilder,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    os::unix::fs::DirBuilderExt,
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
    time::Instant,
};

use aenv_statemachine::{
    Actor, BuildCommand, BuildEffect, BuildId, BuildStatus, Identity, Opaque, Order, Product, Wait,
};
use futures_util::FutureExt;

use self::{cache::Cache, error::BuildError, log::Log, plans::Plans};
pub(crate) use self::{
    files::{FilesHash, UploadError, Uploads},
    log::Logs,
    on_demand::{Basis, Resize},
    plan::{Origin, Plan, Recipe},
};
use crate::{
    blocking,
    config::{self, Settings},
    engine::{EngineError, Handle},
    executor::Executor,
    failpoint,
    home::Home,
    secrets::{Secrets, new_id},
    storage::{Storage, StorageError},
};

pub(crate) enum Work {
    Steps(Box<Plan>),
    Resize(Box<Resize>),
}

/// What the reducer keeps for a build until its end.
struct Job {
    work: Work,
    log: OnceLock<Log>,
}

/// One run of a build, as each of its parts sees it.
#[derive(Clone, Copy)]
struct Attempt<'a> {
    builds: &'a Builds,
    id: BuildId,
    order: &'a Order,
    log: &'a Log,
    began: Instant,
}

pub(crate) struct Builds {
    pub(crate) uploads: Uploads,
    pub(crate) logs: Logs,
    cache: Arc<Cache>,
    plans: Plans,
    /// Of two starts of one build, the one that the reducer takes must be the one whose plan is kept.
    starting: [tokio::sync::Mutex<()>; 32],
    settings: config::Build,
    engine: Handle,
    executor: Arc<Executor>,
    storage: Arc<Storage>,
    secrets: Arc<Secrets>,
}

impl Builds {
    /// The engine must not have started, since its first step fails the builds that it has not been given back.
    pub(crate) fn open(
        home: &Home,
        settings: &Settings,
        engine: Handle,
        executor: Arc<Executor>,
        storage: Arc<Storage>,
        secrets: Arc<Secrets>,
    ) -> io::Result<Arc<Self>> {
        let dir = |name| {
            let dir = home.builds().join(name);
            DirBuilder::new().recursive(true).mode(0o700).create(&dir).map(|()| dir)
        };
        let builds = Self {
            uploads: Uploads::open(dir("files")?, u64::from(settings.build.files_max_mib) << 20)?,
            logs: Logs::new(dir("logs")?),
            cache: Cache::open(home.builds().join("cache.json"))?.into(),
            plans: Plans::new(dir("plans")?, secrets.clone()),
            starting: Default::default(),
            settings: settings.build.clone(),
            engine,
            executor,
            storage,
            secrets,
        };
        aenv_fs::sync(&home.builds())?;
        builds.resume().map(|()| Arc::new(builds))
    }

    fn resume(&self) -> io::Result<()> {
        let state = self.engine.state();
        let mut begun =
            Vec::from_iter(state.unfinished_builds().filter(|it| it.status == BuildStatus::Building));
        begun.sort_by_key(|it| it.updated_at);
        for build in begun.into_iter().map(|it| it.id) {
            self.engine.report(match self.plans.read(build, &state) {
                Ok((work, identity)) => {
                    let log = self.logs.open(build);
                    log.info("The node was restarted. The build goes on from its cached steps");
                    BuildCommand::Resume { build, job: Arc::new(Job { work, log: log.into() }), identity }
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                Err(error) if error.kind() == io::ErrorKind::Unsupported => return Err(error),
                Err(error) => {
                    let message = format!("the node stopped during the build, which cannot go on: {error}");
                    BuildCommand::Fail { build, step: None, message }
                }
            });
        }
        Ok(())
    }

    /// Returns once the journal has the build as started. A caller that hangs up cancels nothing.
    pub(crate) async fn start(
        self: &Arc<Self>,
        build: BuildId,
        work: Work,
        identity: Option<Identity>,
        actor: Actor,
    ) -> Result<(), StorageError> {
        let starting = tokio::spawn(self.clone().keep_and_queue(build, work, identity, actor));
        starting.await.unwrap_or(Err(EngineError::Stopped.into()))
    }

    async fn keep_and_queue(
        self: Arc<Self>,
        build: BuildId,
        work: Work,
        identity: Option<Identity>,
        actor: Actor,
    ) -> Result<(), StorageError> {
        let turn = BuildHasherDefault::<DefaultHasher>::default().hash_one(build).to_le_bytes()[0];
        let _alone = self.starting[usize::from(turn) % self.starting.len()].lock().await;
        let job = Arc::new(Job { work, log: OnceLock::new() });
        // The reducer refuses any other, and one that it has taken keeps its plan.
        if self.engine.state().build(build).is_some_and(|it| it.status == BuildStatus::Waiting) {
            let (builds, job) = (self.clone(), job.clone());
            let written = blocking(move || builds.plans.write(build, &job.work, identity)).await;
            written.map_err(|cause| StorageError::Io { step: "store the build's plan", cause })?;
        }
        let job: Opaque = job;
        self.engine.submit(actor, BuildCommand::Start { build, job: job.clone(), identity }).await?;
        let wait = self.engine.state().build_waits_for(build);
        match wait {
            Some(Wait::Twin) => self.open_job(build, &job).1.info("Waiting for an identical build"),
            Some(Wait::Turn) => self.open_job(build, &job).1.info("Waiting for other builds to end"),
            None => {}
        }
        Ok(())
    }

    fn open_job<'a>(&self, build: BuildId, job: &'a Opaque) -> (&'a Work, &'a Log) {
        let Job { work, log } = job.downcast_ref().expect("`start` gave the reducer a job");
        (work, log.get_or_init(|| self.logs.open(build)))
    }

    pub(crate) async fn perform(self: Arc<Self>, effect: BuildEffect) -> Result<BuildCommand, Infallible> {
        // The log is complete before the status is final.
        let fail = |build, job, shown: &str, message| BuildCommand::Fail {
            build,
            step: Some(self.open_job(build, job).1.fail(shown)),
            message,
        };
        Ok(match &effect {
            BuildEffect::Run { build, order, job } => match self.run(*build, order, job).await {
                Ok(product) => BuildCommand::Finish { build: *build, seed: new_id(), product },
                Err(error) => fail(*build, job, &error.to_string(), error.for_journal()),
            },
            BuildEffect::GiveUp { build, job, message } => fail(*build, job, message, message.clone()),
            BuildEffect::Tidy { round, steps } => {
                let (builds, steps) = (self.clone(), steps.clone());
                BuildCommand::Tidied { round: *round, unused: blocking(move || builds.tidy(steps)).await }
            }
        })
    }

    async fn run(&self, build: BuildId, order: &Order, job: &Opaque) -> Result<Product, BuildError> {
        let (work, log) = self.open_job(build, job);
        failpoint::reached("build-begun");
        let attempt = Attempt { builds: self, id: build, order, log, began: Instant::now() };
        let building = match work {
            Work::Steps(plan) => steps::build(attempt, plan).boxed(),
            Work::Resize(resize) => resize.run(attempt).boxed(),
        };
        // It would otherwise be run again until its time is up.
        let panicked = |_| Err(BuildError::Step("the build met a bug in aenv: see the node's log".into()));
        AssertUnwindSafe(building).catch_unwind().await.unwrap_or_else(panicked)
    }
}
