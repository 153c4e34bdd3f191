//! Telling a gateway whether this node has something that only some nodes have.

use aenv_protocol::cluster::{Found, Sought};
use aenv_statemachine::{BuildStatus, State};

use super::{
    traffic::{Signers, signature},
    *,
};

pub(in crate::api) async fn post(
    InCluster(member): InCluster,
    signers: Part<Signers>,
    endings: Part<Endings>,
    Body(sought): Body<Sought, false>,
) -> Result<Json<Option<Found>>> {
    let named = |name| Found { name, ..Found::default() };
    Ok(Json(match sought {
        Sought::Signer { method, target } => {
            let signature =
                signature(&method, target).ok_or_else(|| ApiError::invalid("the URL has no signature"))?;
            signers.find(signature).await.map_err(ApiError::unavailable)?.map(|id| named(id.to_string()))
        }
        Sought::Image { name } => member.storage.images.keeps(&name).then(Found::default),
        Sought::Build { id } => {
            parse_build(&id).filter(|id| member.engine.state().build(*id).is_some()).map(|_| Found::default())
        }
        Sought::Template { reference } => template(&member.engine.state(), &reference),
        Sought::Receipt { key } => member.engine.state().knows_key(&key).then(Found::default),
        Sought::Ending { id } => {
            endings.public_reason(id.parse().map_err(|_| ApiError::no_sandbox(&id))?).await.map(named)
        }
        Sought::Unsaved => unsaved(&member).map(|what| named(what.into())),
    }))
}

fn template(state: &State, text: &str) -> Option<Found> {
    let snapshot = resolve(state, text).ok();
    let called = snapshot.and_then(|it| it.name.clone()).or_else(|| name_in(text));
    let Some(name) = called.map(|it| it.name) else { return snapshot.map(|_| Found::default()) };
    let builds = || state.builds().filter(|it| it.order.name == name);
    let built_at = builds().map(|it| it.created_at.0).max();
    let is_known = built_at.is_some()
        || state.snapshots().any(|it| it.name.as_ref().is_some_and(|called| called.name == name));
    let waiting = builds().any(|it| it.status == BuildStatus::Waiting);
    let building = builds().any(|it| it.status == BuildStatus::Building);
    is_known.then(|| Found { waiting, building, built_at, ..Found::default() })
}

fn unsaved(member: &Member) -> Option<&'static str> {
    let state = member.engine.state();
    let is_behind = if member.storage.snapshots.shared_repository_id().is_some() {
        state.owed_commits().next().is_some()
    } else {
        state.snapshots().any(|it| it.owner.is_client())
    };
    let is_building = state.unfinished_builds().any(|it| it.status == BuildStatus::Building);
    [
        (state.sandboxes().any(|it| it.owner.is_client()), "sandboxes that are starting or ending"),
        (state.moves().next().is_some(), "other nodes to confirm the sandboxes that it has released"),
        (is_building, "builds under way"),
        (is_behind, "snapshots that no shared repository has yet"),
    ]
    .into_iter()
    .find_map(|(is_so, what)| is_so.then_some(what))
}
