//! What the name in a `FROM` stands for. As in Docker, what was built here goes before a registry.

use aenv_protocol::api::{SCRATCH, SnapshotDetail, Stage, routes};
use anyhow::Result;

use super::name;
use crate::client::api::{Api, if_found};
use crate::client::image;

/// Replaces the stage's `fromImage` with a template, or with the node's name for the image.
pub(super) async fn resolve(api: &Api, stage: &mut Stage) -> Result<()> {
    let Some(name) = stage.from_image.take_if(|name| name != SCRATCH) else { return Ok(()) };
    stage.from_template = template(api, &name).await?;
    if stage.from_template.is_none() {
        // A Dockerfile may be a stranger's, so only --image can have an image on this machine sent.
        stage.from_image = Some(image::fetch(api, &format!("docker://{name}")).await?);
    }
    Ok(())
}

async fn template(api: &Api, image: &str) -> Result<Option<String>> {
    let Some(wanted) = name::reference(image).filter(|_| !image.contains('@')) else { return Ok(None) };
    let (name, tag) = wanted.split_once(':').unwrap_or((&wanted, "latest"));
    let exact = format!("{name}:{tag}");
    let find = async |name: &str| if_found(api.call(routes::GetSnapshot, &[name], &()).await);
    if find(&exact).await?.is_some() {
        return Ok(Some(exact));
    }
    // `aenv pull python:3.9` makes a template `python`, which must not pass for `python:latest`.
    let has_own_name =
        |it: SnapshotDetail| it.image.and_then(|it| name::of_image(&it)).as_deref() != Some(name);
    let is_found = tag == "latest" && find(name).await?.is_some_and(has_own_name);
    Ok(is_found.then(|| name.into()))
}
