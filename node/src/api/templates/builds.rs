//! Asking for a build, and starting it.

use aenv_protocol::api::{
    CPU_RANGE, MOST_ARGUMENTS, MOST_STAGES, NewBuild, RequestedBuild, Stage, StartBuild,
    reference::DEFAULT_TAG,
};
use aenv_statemachine::{BuildCommand, BuildId, Identity, Order, Refusal, Snapshot, is_inspects};
use serde_json::json;

use super::{listing::summary, *};
use crate::{
    build::{FilesHash, Origin, Plan, Recipe, Work},
    storage::StorageError,
};

/// Routes under `/templates/` have these names.
const RESERVED: [&str; 2] = ["aliases", "tags"];

pub(in crate::api) async fn request(
    caller: Caller,
    catalog: Part<Catalog>,
    request: Keyed<NewBuild>,
) -> Result<Json<RequestedBuild, 202>> {
    let order = order(caller.limits.machine, request.body()?)?;
    // A repeated request names the same build, for as long as that is remembered.
    let build = request.key.map_or_else(
        || caller.op.build(),
        |it| {
            let hash = caller.secrets.fingerprint(format!("build {}", it.key).as_bytes());
            BuildId::from(u128::from_be_bytes(std::array::from_fn(|index| hash[index])))
        },
    );
    caller.submit(BuildCommand::Request { build, order: order.clone() }).await?;
    let public = catalog.engine.state().is_public(&order.name);
    Ok(Json(RequestedBuild { summary: summary(&order.name, public, build), tags: order.tags }))
}

fn order(usual: Machine, body: &NewBuild) -> Result<Order> {
    let text = body.name.as_ref().or(body.alias.as_ref());
    let text = text.ok_or_else(|| ApiError::invalid("a template needs a name"))?;
    let Reference::Name { name, tag } = text.parse()? else {
        return Err(ApiError::invalid("a name cannot be 32 hex digits, as an ID is"));
    };
    if RESERVED.contains(&name.as_str()) || name == base::NAME {
        return Err(ApiError::invalid(format!("the name {name} is reserved: choose another")));
    }
    refuse_on_demand(&name)?;
    let mut tags = tags::parse(&name, tag.iter().chain(body.tags.iter().flatten()))?;
    if tags.is_empty() {
        tags.push(DEFAULT_TAG.into());
    }
    let machine = resized(usual, body.cpu_count, body.memory_mb)?;
    // These ask that the template can start at larger sizes, as every template can.
    body.max_cpu_count.map(|it| within("maxCpuCount", it.0, machine.vcpus..=*CPU_RANGE.end())).transpose()?;
    body.max_memory_mb
        .map(|it| within("maxMemoryMB", it.0, machine.memory_mib..=*memory_range().end()))
        .transpose()?;
    let mut order = Order::new(name, tags, machine);
    order.free_disk_mib = body.min_free_disk_mb.map(|it| it.0).filter(|mib| *mib > 0);
    Ok(order)
}

/// The build in a path. AgentENV has one build for each template, and its client names it by the template's ID.
pub(super) fn in_path(engine: &Handle, template: &str, build: &str) -> Result<BuildId> {
    let (state, own_alone) = (engine.state(), Default::default());
    let found = super::catalog::find(&state, &own_alone, template)?;
    let wanted = if build == template { Some(found.latest().id) } else { parse_build(build) };
    let id = wanted.filter(|wanted| found.builds.iter().any(|it| it.id == *wanted));
    id.ok_or_else(|| ApiError::not_found(format!("the template {} has no build {build:?}", found.name)))
}

pub(in crate::api) async fn start(
    caller: Caller,
    catalog: Part<Catalog>,
    builds: Part<Builds>,
    ready: State<watch::Receiver<Readiness>>,
    _: Unkeyed,
    Segment((template, build)): Segment<(String, String)>,
    Body(mut body): Body<StartBuild>,
) -> Result<Empty<202>> {
    check_sizes(&body)?;
    let build = in_path(&catalog.engine, &template, &build)?;
    let stages = body.stages.as_deref().unwrap_or_default();
    if stages.len() > MOST_STAGES {
        return Err(ApiError::invalid(format!("a build has at most {MOST_STAGES} stages")));
    }
    let mut earlier = Vec::new();
    for Stage { from_image, from_template, from_stage, .. } in stages {
        earlier.push(origin(&catalog, &ready, from_image, from_template, *from_stage, false).await?);
    }
    let has_login = body.from_image_registry.is_some();
    let last =
        origin(&catalog, &ready, &body.from_image, &body.from_template, body.from_stage, has_login).await?;
    let order = catalog.engine.state().build(build).map(|it| it.order.clone());
    order.iter().for_each(|order| inspect::complete(&order.name, &mut body));
    let identity = order.map(|order| identity(&caller.secrets, &order, earlier.iter().chain([&last]), &body));
    let plan = Plan::new(Recipe { earlier, origin: last, body }).map_err(ApiError::invalid)?;
    if let Some(missing) = plan.files().find(|hash| builds.uploads.get(hash).is_err()) {
        return Err(ApiError::invalid(format!("the files with the hash {missing} have not been uploaded")));
    }
    match builds.start(build, Work::Steps(Box::new(plan)), identity, caller.actor.clone()).await {
        Err(StorageError::Engine(EngineError::Refused(Refusal::BuildMovedOn(_)))) if caller.is_repeat => {
            Ok(Empty)
        }
        started => Ok(started.map(|()| Empty)?),
    }
}

fn identity<'a>(
    secrets: &Secrets,
    order: &Order,
    origins: impl Iterator<Item = &'a Origin>,
    body: &StartBuild,
) -> Identity {
    let templates =
        Vec::from_iter(origins.map(|it| if let Origin::Template { id, .. } = it { Some(id) } else { None }));
    let fingerprint = secrets.fingerprint(json!(["build", order, templates, body]).to_string().as_bytes());
    Identity { fingerprint, shares: is_inspects(&order.name) }
}

fn check_sizes(body: &StartBuild) -> Result<()> {
    let steps = body.stages.iter().flatten().flat_map(|it| &it.steps).chain(body.steps.iter().flatten());
    if steps.clone().map(|step| &step.args).chain(&body.start_args).any(|args| args.len() > MOST_ARGUMENTS) {
        return Err(ApiError::invalid(format!("a step or command has at most {MOST_ARGUMENTS} args")));
    }
    for (number, step) in (1..).zip(steps) {
        if let Some(hash) = step.files_hash.as_ref().filter(|hash| !hash.is_empty()) {
            hash.parse::<FilesHash>().map_err(|rule| ApiError::invalid(format!("step {number}: {rule}")))?;
        }
    }
    Ok(())
}

async fn origin(
    catalog: &Catalog,
    ready: &watch::Receiver<Readiness>,
    image: &Option<String>,
    template: &Option<String>,
    stage: Option<usize>,
    has_login: bool,
) -> Result<Origin> {
    let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
    match (given(image), given(template), stage, has_login) {
        (Some(name), None, None, _) => check_image_name(&name).map(|()| Origin::Image { name, login: None }),
        (None, None, Some(index), false) => Ok(Origin::Stage(index)),
        (None, Some(text), None, false) => {
            let asked = name_in(&text);
            if asked.as_ref().is_some_and(|it| it.name == base::NAME) {
                ready.borrow().clone().map_err(ApiError::unavailable)?;
            }
            let Snapshot { id, name, build, .. } = catalog.snapshot(&text).await?;
            Ok(Origin::Template { id, name: name.filter(|name| asked.as_ref() == Some(name)), build })
        }
        _ => Err(ApiError::invalid(
            "a build needs either fromImage, perhaps with fromImageRegistry, or fromTemplate",
        )),
    }
}

pub(in crate::api) async fn empty_cache(builds: Part<Builds>) -> Result<Empty> {
    builds.empty_cache();
    Ok(Empty)
}
