//! One build: each stage, from its origin to its last step.
//!
//! A step's key in the cache covers the snapshot before it, the scope, the step itself and the
//! stages that it reads. So a step that is run again makes a new snapshot, and with it every step
//! that depends on it misses.

use std::collections::BTreeMap;

use aenv_protocol::{api::Mount, step::Job};
use aenv_statemachine::{BuildCommand, Product};
use serde::Serialize;

use super::{
    Attempt, BuildError, Builds, accounts,
    action::{Action, Step},
    cache::Layer,
    finalize,
    job::{self, Preparation},
    origin::{self, Point},
    plan::{Origin, Plan, given},
    scope::{Scope, account},
    vm::{Attachment, BuildVm, Disks},
};
use crate::{blocking, engine::now};

/// Raised when a step's result changes, so that what older releases cached is not used.
const REVISION: u32 = 2;
/// Each use adds a layer to a cache mount's disk. Past this many it starts afresh.
const LONGEST_CACHE_CHAIN: usize = 100;

/// One stage under way.
pub(super) struct Builder<'a> {
    pub(super) vm: BuildVm<'a>,
    pub(super) scope: Scope,
    /// Whether a user's program has run in the present guest, and may have changed its kernel's state.
    pub(super) is_used: bool,
    /// Names the disks as they stand.
    parent: String,
    force: bool,
}

/// What a build's stages share.
struct Progress<'a> {
    attempt: Attempt<'a>,
    plan: &'a Plan,
    stages: Vec<Point>,
    /// The cache mounts that this build has used, as it left them.
    caches: BTreeMap<String, Disks>,
    steps_begun: usize,
}

pub(super) async fn build(attempt: Attempt<'_>, plan: &Plan) -> Result<Product, BuildError> {
    let mut progress =
        Progress { attempt, plan, stages: Vec::new(), caches: BTreeMap::new(), steps_begun: 0 };
    for stage in &plan.stages {
        let Builder { vm, scope, parent, .. } = progress.stage(&stage.origin, &stage.steps).await?;
        let (disks, context) = vm.close().await?;
        progress.stages.push(Point { disks, identity: parent, context, scope });
    }
    let mut builder = progress.stage(&plan.origin, &plan.steps).await?;
    attempt.log.enter("finalize");
    if plan.unmodified && plan.all_steps().next().is_some() {
        builder.make_volumes().await?;
    }
    builder.vm.end_steps(&builder.scope).await?;
    finalize::run(builder, plan).await
}

impl<'a> Progress<'a> {
    async fn stage(&mut self, origin: &Origin, steps: &[Step]) -> Result<Builder<'a>, BuildError> {
        let Self { attempt, plan, .. } = *self;
        attempt.log.enter("base");
        let Point { disks, identity, context, scope } =
            origin::start(attempt, plan, origin, !steps.is_empty(), &self.stages).await?;
        let vm = BuildVm::new(attempt, disks, context);
        let mut builder = Builder { vm, scope, is_used: false, parent: identity, force: plan.force };
        let provision_at = (!plan.unmodified).then(|| accounts::steps_before_provision(steps));
        for index in 0..=steps.len() {
            if provision_at == Some(index) {
                builder.provision().await?;
            }
            if let Some(step) = steps.get(index) {
                self.steps_begun += 1;
                attempt.log.enter(self.steps_begun);
                builder.force |= step.force;
                self.step(&mut builder, &step.action, &steps[index + 1..]).await?;
            }
        }
        Ok(builder)
    }

    async fn step(
        &mut self,
        builder: &mut Builder<'_>,
        action: &Action,
        later: &[Step],
    ) -> Result<(), BuildError> {
        let number = format!("[{}/{}]", self.steps_begun, self.plan.all_steps().count());
        let scope = &mut builder.scope;
        let (mut user, mut workdir) = (scope.user.clone(), scope.workdir.clone());
        match action {
            Action::Set(setting) => {
                self.attempt.log.info(format!("{number} {}", action.shown()));
                return scope.set(setting, &mut builder.vm.context);
            }
            Action::User(name) => user = given(Some(scope.expand(name)?)).or(Some("root".into())),
            Action::Workdir(path) => workdir = Some(scope.resolve(&scope.expand(path)?)),
            _ => {}
        }
        let read = Vec::from_iter(action.stages().map(|index| &self.stages[index].identity));
        let key = builder.key(&(action, read));
        if builder.reuse(&key).await? {
            self.attempt.log.info(format!("{number} CACHED {}", action.shown()));
        } else {
            self.attempt.log.info(format!("{number} {}", action.shown()));
            self.attach(builder, action, later).await?;
            let (user, workdir) =
                (user.as_deref().unwrap_or_default(), workdir.as_deref().unwrap_or_default());
            self.perform(builder, action, user, workdir).await?;
            builder.keep(key).await?;
            self.keep_caches(builder, action)?;
            let writes_to_a_stage =
                |it: &Mount| matches!(it, Mount::Bind { stage: Some(_), writable: true, .. });
            if action.mounts().iter().any(writes_to_a_stage) {
                builder.vm.halt().await?;
            }
        }
        (builder.scope.user, builder.scope.workdir) = (user, workdir);
        Ok(())
    }

    /// Sees to it that the guest has the step's disks. Only a boot attaches any, so it takes those
    /// of the later steps too, as far as there is room.
    async fn attach(
        &self,
        builder: &mut Builder<'_>,
        action: &Action,
        later: &[Step],
    ) -> Result<(), BuildError> {
        let mut wanted = job::attachments(action, &builder.scope)?;
        if builder.vm.is_running_with(&wanted) {
            return Ok(());
        }
        let room = builder.vm.room();
        if wanted.len() > room {
            return Err(BuildError::Step(format!(
                "a step has at most {room} caches and other sources of files"
            )));
        }
        for next in later.iter().flat_map(|it| job::attachments(&it.action, &builder.scope)).flatten() {
            if wanted.len() < room && !wanted.contains(&next) {
                wanted.push(next);
            }
        }
        let mut attached = Vec::new();
        for attachment in wanted {
            let disks = match &attachment {
                Attachment::Stage(index) => self.stages[*index].disks.clone(),
                Attachment::Cache(id) if let Some(disks) = self.cache(id) => disks,
                Attachment::Cache(_) | Attachment::Scratch => Disks::blank(self.attempt.builds).await?,
            };
            attached.push((attachment, disks));
        }
        builder.vm.boot_for_steps(&builder.scope, attached).await
    }

    /// A cache mount, as this build or else the last one left it.
    fn cache(&self, id: &str) -> Option<Disks> {
        let Attempt { builds, id: build, .. } = self.attempt;
        let stored = || {
            let layer = builds.cache.get(&fingerprint(builds, &("cache mount", id)), now(), build)?;
            let disk = builds.engine.state().snapshot(layer.snapshot)?.image.disks.get(layer.disk)?.clone();
            (!self.plan.force).then(|| Disks::saved(vec![disk], None))
        };
        let disks = self.caches.get(id).cloned().or_else(stored);
        disks.filter(|it| it.list[0].layers.len() < LONGEST_CACHE_CHAIN)
    }

    fn keep_caches(&mut self, builder: &Builder<'_>, action: &Action) -> Result<(), BuildError> {
        for attachment in job::attachments(action, &builder.scope)? {
            if let (Attachment::Cache(id), Some((snapshot, index, disk))) =
                (&attachment, builder.vm.last_saved(&attachment))
            {
                let layer = Layer { snapshot, disk: index, home: String::new() };
                let builds = self.attempt.builds;
                builds.cache.put(fingerprint(builds, &("cache mount", id)), layer, now());
                self.caches.insert(id.clone(), Disks::saved(vec![disk], None));
            }
        }
        Ok(())
    }

    /// `user` and `workdir` are what the scope will have afterwards.
    async fn perform(
        &self,
        builder: &mut Builder<'_>,
        action: &Action,
        user: &str,
        workdir: &str,
    ) -> Result<(), BuildError> {
        let (uploads, disks) = (&self.attempt.builds.uploads, builder.vm.attached());
        let guest = builder.vm.guest(&builder.scope).await?;
        let (scope, stages, secrets) = (&builder.scope, &self.stages, &self.plan.secrets);
        let mut preparation = Preparation { scope, stages, uploads, secrets, disks, archives: Vec::new() };
        let job = match action {
            Action::Run(run) => preparation.run(run)?,
            Action::Copy(copy) => preparation.copy(copy)?,
            Action::Workdir(_) => Job::MakeDirectories { paths: vec![workdir.into()], owner: user.into() },
            Action::User(_) => {
                return accounts::ensure(guest, user).await.map(|home| builder.scope.home = home);
            }
            Action::Set(_) => return Ok(()),
        };
        let ended = guest.perform(&job, preparation.archives, |line| self.attempt.log.output(line)).await?;
        builder.is_used |= matches!(action, Action::Run(_));
        ended.map_err(|cause| match action {
            Action::Run(run) => BuildError::Command { command: run.script.shown(), cause },
            _ => BuildError::Step(cause),
        })
    }
}

/// A keyed hash, so that the index does not help to guess the secrets in a step.
fn fingerprint(builds: &Builds, what: &impl Serialize) -> String {
    let all = serde_json::to_vec(&(REVISION, what));
    hex::encode(builds.secrets.fingerprint(&all.expect("strings and numbers are JSON")))
}

impl Builder<'_> {
    /// Adds what E2B's clients expect of every template.
    async fn provision(&mut self) -> Result<(), BuildError> {
        let key = self.key(&"provision");
        if self.reuse(&key).await? {
            return Ok(());
        }
        let log = self.vm.attempt.log;
        let guest = self.vm.step_guest(&self.scope).await?;
        accounts::provision(guest, log).await?;
        self.scope.home = accounts::home(guest, account(self.scope.user())).await?;
        self.keep(key).await
    }

    /// In a container, each volume is a directory.
    async fn make_volumes(&mut self) -> Result<(), BuildError> {
        let paths = Vec::from_iter(self.vm.context.volumes.iter().map(|path| self.scope.resolve(path)));
        let key = self.key(&("volumes", &paths));
        if paths.is_empty() || self.reuse(&key).await? {
            return Ok(());
        }
        let job = Job::MakeDirectories { paths, owner: "0".into() };
        let guest = self.vm.step_guest(&self.scope).await?;
        guest.perform(&job, Vec::new(), drop).await?.map_err(BuildError::Step)?;
        self.keep(key).await
    }

    fn key(&self, step: &impl Serialize) -> String {
        fingerprint(self.vm.attempt.builds, &("build step", &self.parent, &self.scope, step))
    }

    async fn reuse(&mut self, key: &str) -> Result<bool, BuildError> {
        let layer = self.vm.attempt.builds.cache.get(key, now(), self.vm.attempt.id).filter(|_| !self.force);
        let is_there = match &layer {
            Some(layer) => self.vm.switch_to(layer.snapshot).await?,
            None => false,
        };
        let result = if is_there { "hit" } else { "miss" };
        metrics::counter!("aenv_cache_lookups_total", "cache" => "build_steps", "result" => result)
            .increment(1);
        if let Some(layer) = layer.filter(|_| is_there) {
            (self.parent, self.scope.home, self.is_used) = (layer.snapshot.to_string(), layer.home, false);
        }
        Ok(is_there)
    }

    async fn keep(&mut self, key: String) -> Result<(), BuildError> {
        let snapshot = self.vm.save_disks(&self.scope).await?;
        self.parent = snapshot.to_string();
        let builds = self.vm.attempt.builds;
        builds.cache.put(key, Layer { snapshot, disk: 0, home: self.scope.home.clone() }, now());
        // Before the next step begins, so that a crash repeats at most one. A failure is the tidying's to report.
        let cache = builds.cache.clone();
        let _ = blocking(move || cache.save()).await;
        builds.engine.report(BuildCommand::Tidy);
        Ok(())
    }
}
