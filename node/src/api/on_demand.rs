//! Getting the template that a create needs, which may have to be made. All the creates that find it missing share one build.

use std::{collections::BTreeMap, time::Duration};

use aenv_oci::image::PullErrorKind;
use aenv_protocol::api::StartBuild;
use aenv_statemachine::{
    Actor, BuildCommand, BuildId, BuildStatus, Failure, FailureKind, Order, Snapshot, SnapshotName,
    is_inspects,
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;

use super::{templates::inspect, *};
use crate::{
    build::{Basis, Origin, Plan, Recipe, Resize, Work},
    storage::{StorageError, Wanted},
};

type Attempt = Shared<BoxFuture<'static, Result<()>>>;

/// How long a create waits for the first build of `base`. The SDKs give up after a minute.
const BASE_PATIENCE: Duration = Duration::from_secs(45);

pub(super) struct OnDemand {
    catalog: Arc<Catalog>,
    images: Arc<ImageCache>,
    builds: Arc<Builds>,
    executor: Arc<Executor>,
    secrets: Arc<Secrets>,
    ready: watch::Receiver<Readiness>,
    closing: CancellationToken,
    attempts: Mutex<BTreeMap<SnapshotName, Attempt>>,
}

impl OnDemand {
    pub(super) fn new(parts: &Parts, catalog: Arc<Catalog>, closing: &CancellationToken) -> Self {
        Self {
            catalog,
            images: parts.storage.images.clone(),
            builds: parts.builds.clone(),
            executor: parts.executor.clone(),
            secrets: parts.secrets.clone(),
            ready: parts.ready.clone(),
            closing: closing.clone(),
            attempts: Mutex::default(),
        }
    }

    /// The template that `text` names, once a build that its client would not wait for has ended.
    pub(super) async fn named(&self, text: &str) -> Result<Snapshot> {
        match name_in(text) {
            Some(called) if called.name == base::NAME => self.await_base().await?,
            Some(called) if is_inspects(&called.name) => {
                let built = inspect::await_build(&self.catalog.engine, &called.name, text);
                self.closing.run_until_cancelled(built).await.ok_or_else(stopping)?;
            }
            _ => {}
        }
        let located = self.catalog.locate(text).await?;
        let state = self.catalog.engine.state();
        // A rebuild may have replaced the one that was located.
        let found = resolve(&state, &located).or_else(|_| resolve(&state, text));
        let hint = "A name without a registry is a template's: name an image in full, as in docker.io/library/python:3";
        found.cloned().map_err(|error| ApiError::not_found(format!("{error}. {hint}")))
    }

    /// Whether its memory runs here. One whose memory does not is refused, unless its disks boot to the same guest.
    pub(super) async fn starts_as_it_is(&self, template: &Snapshot) -> Result<bool> {
        let boots = || Resize::check(template, &self.secrets);
        let Err(unfit) = self.executor.check_memory(template, || boots().is_ok()).await else {
            return Ok(true);
        };
        boots().map(|()| false).map_err(|why| {
            let message = format!("cannot start the sandbox: {unfit}. Nor can it be booted, since {why}");
            failed(Failure { kind: FailureKind::Incompatible, message })
        })
    }

    async fn await_base(&self) -> Result<()> {
        let _ = tokio::time::timeout(BASE_PATIENCE, self.ready.clone().wait_for(Result::is_ok)).await;
        self.ready.borrow().clone().map_err(ApiError::unavailable)
    }

    /// Returns the template once it exists. The build goes on if its callers hang up, so one that asks again gets further.
    pub(super) async fn made(
        self: &Arc<Self>,
        caller: &Caller,
        basis: Basis,
        machine: Machine,
    ) -> Result<Snapshot> {
        self.await_base().await?;
        let name = basis.name(&self.executor.preferred_stamp(), machine);
        if self.catalog.snapshots.locate(Wanted::Name(name.clone())).await?.is_some() {
            return self.named(&name.to_string()).await;
        }
        // A node that is full makes nothing, since the sandbox may well start on another.
        caller.check_room(machine)?;
        let begin = || {
            let (this, actor, name) = (self.clone(), caller.actor.clone(), name.clone());
            let is_repeat = caller.is_repeat;
            let attempt = tokio::spawn(async move {
                let made = this
                    .closing
                    .run_until_cancelled(this.make(actor, basis, &name, machine, is_repeat))
                    .await;
                this.attempts.lock().remove(&name);
                made.unwrap_or_else(|| Err(stopping()))
            });
            attempt.map(|made| made.map_err(ApiError::internal)?).boxed().shared()
        };
        let attempt = self.attempts.lock().entry(name.clone()).or_insert_with(begin).clone();
        attempt.await?;
        self.named(&name.to_string()).await
    }

    async fn make(
        &self,
        actor: Actor,
        basis: Basis,
        name: &SnapshotName,
        machine: Machine,
        is_repeat: bool,
    ) -> Result<()> {
        let engine = &self.catalog.engine;
        let order = Order::new(name.name.clone(), vec![name.tag.clone()], machine);
        let begun = {
            let state = engine.state();
            // An attempt may have ended since the caller looked.
            if state.snapshot_named(name).is_some() {
                return Ok(());
            }
            // A create that has brought the node down must not begin all over.
            let given_up = || state.builds().find(|it| is_repeat && it.order == order && it.crashes_nodes());
            state
                .unfinished_builds()
                .find(|it| it.order == order)
                .or_else(given_up)
                .map(|it| (it.id, it.status.clone()))
        };
        // An earlier node may have begun it, for a create that is now repeated.
        let (build, status) = begun.unwrap_or_else(|| (new_id(), BuildStatus::Waiting));
        if status == BuildStatus::Waiting {
            self.start(actor, basis, build, order).await?;
        }
        let ended = engine.until(|state| match state.build(build) {
            Some(it) => it.status.has_ended().then(|| Some(it.status.clone())),
            None => Some(None),
        });
        match ended.await.flatten() {
            Some(BuildStatus::Failed { message, .. }) => Err(ApiError::internal(format!(
                "cannot make a template for this sandbox: {message} (`aenv template watch {}` shows the log)",
                name.name
            ))),
            Some(_) if engine.state().snapshot_named(name).is_some() => Ok(()),
            Some(_) => Err(ApiError::not_found("the template was deleted while it was resized")),
            None => Err(ApiError::unavailable(format!("the build of {} was stopped: ask again", name.name))),
        }
    }

    async fn start(&self, actor: Actor, basis: Basis, build: BuildId, order: Order) -> Result<()> {
        let work = match basis {
            Basis::Image(image) => Work::Steps(Box::new(pulled(&self.images, &image).await?)),
            Basis::Template(source) => {
                let Machine { vcpus, memory_mib } = source.image.machine;
                let refusal = |why| {
                    ApiError::invalid(format!(
                        "this template starts only with cpuCount {vcpus} and memoryMB {memory_mib}, since {why}"
                    ))
                };
                Work::Resize(Box::new(Resize::new(*source, &self.secrets).map_err(refusal)?))
            }
        };
        self.catalog.engine.submit(actor.clone(), BuildCommand::Request { build, order }).await?;
        Ok(self.builds.start(build, work, None, actor).await?)
    }
}

/// The plan of `aenv pull`. The image is fetched first, so that a wrong name leaves no failed build.
async fn pulled(images: &Arc<ImageCache>, image: &str) -> Result<Plan> {
    let name = match images.pull_ahead(image, watch::Sender::default()).await {
        Err(StorageError::Pull(error)) if error.kind() == PullErrorKind::NotFound => {
            return Err(ApiError::not_found(error));
        }
        pulled => pulled?,
    };
    let body = StartBuild { unmodified: Some(true), ..StartBuild::default() };
    Plan::new(Recipe { earlier: Vec::new(), origin: Origin::Image { name, login: None }, body })
        .map_err(ApiError::internal)
}
