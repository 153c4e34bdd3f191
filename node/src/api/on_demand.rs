//! Getting the template that a create needs and does not name. All the creates that find it missing share one build.

use std::{collections::BTreeMap, sync::Arc};

use aenv_oci::image::PullErrorKind;
use aenv_protocol::templates::StartBuild;
use aenv_statemachine::{Actor, BuildCommand, BuildStatus, Machine, Order, SnapshotName};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Api, ApiError, input::Caller};
use crate::{
    build::{Basis, Origin, Plan, Resize, Work},
    engine::EngineError,
    secrets::new_id,
    storage::{StorageError, Wanted},
};

type Attempt = Shared<BoxFuture<'static, Result<(), ApiError>>>;

#[derive(Default)]
pub(super) struct Attempts(Mutex<BTreeMap<SnapshotName, Attempt>>);

/// Returns the template's name once it exists. The build goes on if its callers hang up, so one that
/// asks again gets further.
pub(super) async fn template(
    caller: &Caller,
    basis: Basis,
    machine: Machine,
) -> Result<SnapshotName, ApiError> {
    let api = &caller.api;
    let name = basis.name(&api.engine.state(), machine);
    if api.storage.locate(Wanted::Name(name.clone())).await?.is_some() {
        return Ok(name);
    }
    // A node that is full makes nothing, since the sandbox may well start on another.
    api.engine.state().has_room(1, machine.memory_mib).map_err(|why| EngineError::Refused(why.into()))?;
    let begin = || {
        let (api, actor, name) = (api.clone(), caller.actor.clone(), name.clone());
        let attempt = tokio::spawn(async move {
            let made = api.closing.run_until_cancelled(make(&api, actor, basis, &name, machine)).await;
            api.on_demand.0.lock().remove(&name);
            made.unwrap_or_else(|| Err(ApiError::stopping()))
        });
        attempt.map(|made| made.map_err(ApiError::internal)?).boxed().shared()
    };
    let attempt = api.on_demand.0.lock().entry(name.clone()).or_insert_with(begin).clone();
    attempt.await.map(|()| name)
}

async fn make(
    api: &Arc<Api>,
    actor: Actor,
    basis: Basis,
    name: &SnapshotName,
    machine: Machine,
) -> Result<(), ApiError> {
    // An attempt may have ended since the caller looked.
    if api.engine.state().snapshot_named(name).is_some() {
        return Ok(());
    }
    let work = match basis {
        Basis::Image(image) => Work::Steps(Box::new(pulled(api, &image).await?)),
        Basis::Template(source) => {
            let Machine { vcpus, memory_mib } = source.image.machine;
            let refusal = |why| {
                ApiError::invalid(format!(
                    "this template starts only with cpuCount {vcpus} and memoryMB {memory_mib}, since {why}"
                ))
            };
            Work::Resize(Box::new(Resize::new(*source, &api.secrets).map_err(refusal)?))
        }
    };
    let (build, order) = (new_id(), Order::new(name.name.clone(), vec![name.tag.clone()], machine));
    api.engine.submit(actor.clone(), BuildCommand::Request { build, order }).await?;
    api.builds.start(build, work, None, actor).await?;
    let ended = api.engine.until(|state| match state.build(build) {
        Some(it) => it.status.has_ended().then(|| Some(it.status.clone())),
        None => Some(None),
    });
    match ended.await.flatten() {
        Some(BuildStatus::Failed { message, .. }) => Err(ApiError::internal(format!(
            "cannot make a template for this sandbox: {message} (`aenv template watch {}` shows the log)",
            name.name
        ))),
        Some(_) => {
            let made = api.engine.state().snapshot_named(name).map(|it| it.id);
            made.map(drop).ok_or_else(|| ApiError::not_found("the template was deleted while it was resized"))
        }
        None => Err(ApiError::not_ready(format!("the build of {} was stopped: ask again", name.name))),
    }
}

/// The plan of `aenv pull`. The image is fetched first, so that a wrong name leaves no failed build.
async fn pulled(api: &Api, image: &str) -> Result<Plan, ApiError> {
    let name = match api.storage.pull_ahead(image, watch::Sender::default()).await {
        Err(StorageError::Pull(error)) if error.kind() == PullErrorKind::NotFound => {
            return Err(ApiError::not_found(error));
        }
        pulled => pulled?,
    };
    let mut body = StartBuild::default();
    body.unmodified = Some(true);
    Plan::new(Origin::Image { name, login: None }, body).map_err(ApiError::internal)
}
