//! What a stage starts from: an image, a template, an earlier stage or an empty disk.

use aenv_protocol::api::SCRATCH;
use aenv_statemachine::{BuildId, Context, Snapshot, SnapshotId, State};
use tokio::sync::watch;

use super::{
    Attempt, BuildError, accounts,
    on_demand::contents,
    plan::{Origin, Plan},
    scope::{PERSONAL, SHELL_LABEL, Scope},
    startup::Startup,
    vm::Disks,
};
use crate::{
    storage::{Root, Size},
    variables::{Environment, Variables},
};

/// A stage, before its first step or after its last.
#[derive(Clone)]
pub(super) struct Point {
    pub(super) disks: Disks,
    /// Names the disks' contents, for the cache.
    pub(super) identity: String,
    pub(super) context: Context,
    pub(super) scope: Scope,
}

pub(super) async fn start(
    Attempt { builds, order, log, .. }: Attempt<'_>,
    plan: &Plan,
    origin: &Origin,
    has_steps: bool,
    earlier: &[Point],
) -> Result<Point, BuildError> {
    let mut private = Environment::new();
    let (identity, disks, context, env) = match origin {
        Origin::Stage(index) => {
            log.info(format!("FROM stage {index}"));
            return Ok(earlier[*index].clone());
        }
        Origin::Image { name, .. } if name == SCRATCH => {
            log.info(format!("FROM {SCRATCH}"));
            let mut context = Context::default();
            (context.user, context.image_layers) = (Some("root".into()), vec![1]);
            (SCRATCH.into(), Disks::blank(builds).await?, context, Variables::default())
        }
        Origin::Image { name, login } => {
            log.info(format!("FROM {name}"));
            let image = builds.storage.images.pull(name, login.clone(), watch::Sender::default()).await?;
            image.warning.iter().for_each(|warning| log.warn(warning));
            log.info(format!("Pulled {}", image.name));
            if plan.unmodified && has_steps && !image.config.on_build.is_empty() {
                let advice = "copy them into the Dockerfile, and start from that image's own base";
                return Err(BuildError::Step(format!(
                    "aenv does not run the ONBUILD steps of {name}: {advice}"
                )));
            }
            let digest = image.name.rsplit('@').next().unwrap_or_default().to_owned();
            let shell = Some(&image.config.shell).filter(|it| !it.is_empty()).map(|it| serde_json::json!(it));
            let size = order.free_disk_mib.map_or(Size::Default, |mib| Size::Free(u64::from(mib) << 20));
            let mut staged =
                builds.storage.images.stage(Root { image, size }, Vec::new(), order.machine).await?;
            staged.context.labels.extend(shell.map(|shell| (SHELL_LABEL.into(), shell.to_string())));
            let env = Variables::of_image(staged.env);
            (digest, Disks::incoming(staged.image.disks, staged.incoming), staged.context, env)
        }
        Origin::Template { id, name, build } => {
            let shown = name.as_ref().map_or(id.to_string(), ToString::to_string);
            log.info(format!("FROM the template {shown}"));
            let template = {
                let state = builds.engine.state();
                name.as_ref()
                    .map_or_else(|| by_id(&state, *id, *build), |name| state.snapshot_named(name))
                    .cloned()
            };
            let template = template.ok_or(BuildError::NoTemplate(shown))?;
            let (image, flushed) = builds.storage.layers.disks_of(&template).await?;
            let context = template.context.as_deref().cloned().unwrap_or_default();
            let env = builds.secrets.variables_of(&template)?;
            let startup =
                Startup::of(&template, &builds.secrets).map_err(BuildError::Step)?.unwrap_or_default();
            // In Docker, an image's CMD has not run in it.
            let disks = if plan.unmodified { startup.disks_before(image.disks) } else { image.disks };
            private = startup.private;
            (contents(&template), Disks::saved(disks, flushed), context, env)
        }
    };
    let identity = format!("{identity} {:?}", Vec::from_iter(disks.list.iter().map(|disk| disk.bytes)));
    let scope = Scope { private, origin: env.clone(), ..first_scope(plan, origin, &context, env.all) };
    Ok(Point { disks, identity, context, scope })
}

/// A result that has been retained meanwhile has another ID.
pub(super) fn by_id(state: &State, id: SnapshotId, build: Option<BuildId>) -> Option<&Snapshot> {
    state.snapshot(id).or_else(|| state.results(build?).next())
}

/// | Build | User | Directory |
/// |---|---|---|
/// | E2B's, from an image | `user` | its home |
/// | E2B's, from a template | the template's, or `user` | the template's, or the user's home |
/// | Unmodified, with steps | the origin's, or `root` | the origin's, or `/` |
/// | Unmodified, without | the origin's | the origin's |
fn first_scope(plan: &Plan, origin: &Origin, context: &Context, mut env: Environment) -> Scope {
    let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
    let (user, workdir) = (given(&context.user), given(&context.workdir));
    let workdir = workdir.map(|path| format!("/{}", path.trim_start_matches('/')));
    let (user, workdir) = match (origin, plan.unmodified) {
        (Origin::Image { .. }, false) => {
            env.retain(|name, _| !PERSONAL.contains(&name.as_str()));
            (Some(accounts::USER.into()), None)
        }
        (_, false) => (user.or(Some(accounts::USER.into())), workdir),
        (_, true) if plan.all_steps().next().is_none() => (user, workdir),
        (_, true) => (user.or(Some("root".into())), workdir.or(Some("/".into()))),
    };
    let shell = context.labels.get(SHELL_LABEL).and_then(|it| serde_json::from_str(it).ok());
    let from_scratch = matches!(origin, Origin::Image { name, .. } if name == SCRATCH);
    Scope {
        from_scratch,
        as_docker: plan.unmodified,
        user,
        workdir,
        home: "/".into(),
        shell,
        env,
        ..Scope::default()
    }
}
