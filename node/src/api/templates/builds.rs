//! Asking for a build, and starting it.

use aenv_oci::registry::Login;
use aenv_protocol::templates::{MOST_STAGES, NewBuild, StartBuild};
use aenv_statemachine::{BuildCommand, BuildId, Identity, Order, is_inspects};
use axum::Json;
use http::{HeaderName, StatusCode, header};
use serde_json::{Value, json};

use super::{Segments, as_uuid, inspect, refuse_key, tags};
use crate::{
    api::{
        Api, ApiError,
        input::{
            Body, CPU_RANGE, Caller, check_image_name, machine, memory_range, refuse_others, take, within,
        },
        reference::{Reference, parse_build, qualified, refuse_on_demand, resolve},
        storage::locate,
    },
    base::{self, DEFAULT_TAG},
    build::{FilesHash, Origin, Plan, Work},
    secrets::new_id,
};

const MOST_ARGUMENTS: usize = 10_000;
/// Cloud registries' tokens and keys run to several KiB.
const LONGEST_CREDENTIAL: usize = 64 << 10;
/// Routes under `/templates/` have these names.
const RESERVED: [&str; 2] = ["aliases", "tags"];

pub(super) async fn request(
    caller: Caller,
    Body(body): Body<NewBuild>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let api = &caller.api;
    let order = order(api, &body)?;
    // A repeated request names the same build, for as long as that is remembered.
    let build = caller.idempotency(&body)?.map_or_else(new_id, |it| {
        let hash = api.secrets.fingerprint(format!("build {}", it.key).as_bytes());
        BuildId::from(u128::from_be_bytes(std::array::from_fn(|index| hash[index])))
    });
    caller.submit(BuildCommand::Request { build, order: order.clone() }).await?;
    let Order { name, tags, .. } = &order;
    let answer = json!({
        "templateID": name,
        "buildID": as_uuid(build),
        "public": api.engine.state().is_public(name),
        "names": [qualified(name)],
        "aliases": [name],
        "tags": tags,
    });
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

fn order(api: &Api, body: &NewBuild) -> Result<Order, ApiError> {
    let text = body
        .name
        .as_ref()
        .or(body.alias.as_ref())
        .ok_or_else(|| ApiError::invalid("a template needs a name"))?;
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
    let machine = machine(api, body.cpu_count, body.memory_mb)?;
    // These ask that the template can start at larger sizes, as every template can.
    let mut other = body.other.clone();
    for (name, least, most) in [
        ("maxCpuCount", machine.vcpus, *CPU_RANGE.end()),
        ("maxMemoryMB", machine.memory_mib, *memory_range().end()),
    ] {
        take(&mut other, name)?.map(|ceiling| within(name, ceiling, least..=most)).transpose()?;
    }
    refuse_others(&other, |name, _| name == "teamID")?;
    let mut order = Order::new(name, tags, machine);
    let free_mib = within("minFreeDiskMb", body.min_free_disk_mb.unwrap_or(0), 0..=1 << 20)?;
    order.free_disk_mib = (free_mib > 0).then_some(free_mib);
    Ok(order)
}

/// The build in a path. AgentENV has one build for each template, and its client names it by the template's ID.
pub(super) fn in_path(api: &Api, template: &str, build: &str) -> Result<BuildId, ApiError> {
    let (state, own_alone) = (api.engine.state(), Default::default());
    let found = super::catalog::find(&state, &own_alone, template)?;
    let wanted = if build == template { Some(found.latest().id) } else { parse_build(build) };
    let id = wanted.filter(|wanted| found.builds.iter().any(|it| it.id == *wanted));
    id.ok_or_else(|| ApiError::not_found(format!("the template {} has no build {build:?}", found.name)))
}

pub(super) async fn start(
    caller: Caller,
    Segments(template, build): Segments,
    Body(mut body): Body<StartBuild>,
) -> Result<(StatusCode, [(HeaderName, &'static str); 1]), ApiError> {
    let api = &caller.api;
    refuse_key(&caller)?;
    refuse_others(&body.other, |_, _| false)?;
    check_sizes(&body)?;
    let build = in_path(api, &template, &build)?;
    let (earlier, origin) = origins(api, &body).await?;
    let order = api.engine.state().build(build).map(|it| it.order.clone());
    order.iter().for_each(|order| inspect::complete(&order.name, &mut body));
    let identity = order.map(|order| identity(api, &order, earlier.iter().chain([&origin]), &body));
    let plan = Plan::staged(earlier, origin, body).map_err(ApiError::invalid)?;
    if let Some(missing) = plan.files().find(|hash| api.builds.uploads.get(hash).is_err()) {
        return Err(ApiError::invalid(format!("the files with the hash {missing} have not been uploaded")));
    }
    api.builds.start(build, Work::Steps(Box::new(plan)), identity, caller.actor.clone()).await?;
    // E2B's CLI takes an empty body of unstated length for broken JSON.
    Ok((StatusCode::ACCEPTED, [(header::CONTENT_LENGTH, "0")]))
}

fn identity<'a>(
    api: &Api,
    order: &Order,
    origins: impl Iterator<Item = &'a Origin>,
    body: &StartBuild,
) -> Identity {
    let templates =
        Vec::from_iter(origins.map(|it| if let Origin::Template { id, .. } = it { Some(id) } else { None }));
    let fingerprint =
        api.secrets.fingerprint(json!(["build", order, templates, body]).to_string().as_bytes());
    Identity { fingerprint, shares: is_inspects(&order.name) }
}

fn check_sizes(body: &StartBuild) -> Result<(), ApiError> {
    let steps = body.stages.iter().flatten().flat_map(|it| &it.steps).chain(body.steps.iter().flatten());
    if steps.clone().map(|step| &step.args).chain(&body.start_args).any(|args| args.len() > MOST_ARGUMENTS) {
        return Err(ApiError::invalid(format!("a step or command has at most {MOST_ARGUMENTS} args")));
    }
    for (number, step) in (1..).zip(steps) {
        if let Some(hash) = step.files_hash.as_ref().filter(|hash| !hash.is_empty()) {
            hash.parse::<FilesHash>().map_err(|rule| ApiError::invalid(format!("step {number}: {rule}")))?;
        }
    }
    let mut credentials = body.from_image_registry.iter().flatten().filter_map(|(_, value)| value.as_str());
    if credentials.any(|text| text.len() > LONGEST_CREDENTIAL) {
        return Err(ApiError::invalid("a username or password in fromImageRegistry is at most 64 KiB"));
    }
    Ok(())
}

/// Those of the earlier stages, and that of the last.
async fn origins(api: &Api, body: &StartBuild) -> Result<(Vec<Origin>, Origin), ApiError> {
    let stages = body.stages.as_deref().unwrap_or_default();
    if stages.len() > MOST_STAGES {
        return Err(ApiError::invalid(format!("a build has at most {MOST_STAGES} stages")));
    }
    let mut earlier = Vec::new();
    for stage in stages {
        earlier.push(origin(api, &stage.from_image, &stage.from_template, stage.from_stage, None).await?);
    }
    let login = body.from_image_registry.as_ref().map(Plan::login).transpose().map_err(ApiError::invalid)?;
    let origin = origin(api, &body.from_image, &body.from_template, body.from_stage, login).await?;
    Ok((earlier, origin))
}

async fn origin(
    api: &Api,
    image: &Option<String>,
    template: &Option<String>,
    stage: Option<usize>,
    login: Option<Login>,
) -> Result<Origin, ApiError> {
    let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
    match (given(image), given(template), stage, login) {
        (Some(name), None, None, login) => check_image_name(&name).map(|()| Origin::Image { name, login }),
        (None, None, Some(index), None) => Ok(Origin::Stage(index)),
        (None, Some(text), None, None) => {
            if text.parse::<Reference>().ok().and_then(|it| it.name()).is_some_and(|it| it.name == base::NAME)
            {
                api.ready.borrow().clone().map_err(ApiError::not_ready)?;
            }
            let located = locate(api, &text).await?;
            let state = api.engine.state();
            let template = resolve(&state, &located)?;
            let asked = text.parse::<Reference>().ok().and_then(|it| it.name());
            let name = template.name.clone().filter(|name| asked.as_ref() == Some(name));
            Ok(Origin::Template { id: template.id, name, build: template.build })
        }
        _ => Err(ApiError::invalid(
            "a build needs either fromImage, perhaps with fromImageRegistry, or fromTemplate",
        )),
    }
}

pub(super) async fn empty_cache(caller: Caller) -> StatusCode {
    caller.api.builds.empty_cache();
    StatusCode::NO_CONTENT
}
