//! Finds the image that is wanted in an archive: by `index.json`, or by Docker's `manifest.json`.

use std::{collections::BTreeSet, sync::Arc};

use serde::Deserialize;

use super::{
    PullError,
    archive::Archive,
    blocking,
    config::{Config, LARGEST_CONFIG},
    error::Cause,
    manifest::{Descriptor, Manifest, or_default, parse},
    resolve::{Blob, Image, Layers, Store, check_count, diff_ids},
};
use crate::{
    Digest,
    registry::{LARGEST_MANIFEST, Reference, RegistrySettings},
};

const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

/// An entry of `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    #[serde(default, deserialize_with = "or_default")]
    repo_tags: Vec<String>,
    #[serde(default, deserialize_with = "or_default")]
    layers: Vec<String>,
}

pub(super) async fn load(archive: Arc<Archive>, tag: Option<String>) -> Result<Image, PullError> {
    let (opened, wanted) = (archive.clone(), tag.clone());
    let Some(digest) = blocking(move || choose_from_index(&opened, wanted.as_deref())).await? else {
        return blocking(move || load_saved(archive, tag.as_deref())).await;
    };
    let (name, store) = (name(&archive, digest), Store::Archive(archive));
    let manifest = store.manifest(digest).await?;
    Image::load(store, name, manifest).await
}

/// An archive may call its image anything, so the name is the file's.
fn name(archive: &Archive, digest: Digest) -> String {
    format!("{}@{digest}", archive.path.file_name().unwrap_or_default().display())
}

fn choose_from_index(archive: &Archive, tag: Option<&str>) -> Result<Option<Digest>, PullError> {
    if archive.find("index.json")?.is_none() {
        return Ok(None);
    }
    let place = archive.path.display().to_string();
    let mut entries = Manifest::parse(&archive.read("index.json", LARGEST_MANIFEST)?, &place)?.manifests;
    entries.retain(Descriptor::is_image);
    if entries.is_empty() && archive.find("manifest.json")?.is_some() {
        return Ok(None);
    }
    let names = |entry: &Descriptor| -> Vec<String> {
        NAME_ANNOTATIONS.iter().filter_map(|key| entry.annotations.get(*key).cloned()).collect()
    };
    let mut entries = matching(entries, names, tag, &place)?;
    // Entries of one name may be one image's platforms.
    if entries.iter().all(|it| it.platform.is_some() && names(it) == names(&entries[0])) {
        let best = entries.iter().filter_map(Descriptor::rank).min();
        entries.retain(|it| it.rank() == best);
        entries.truncate(if best.is_none() { 1 } else { usize::MAX });
    }
    if entries.iter().any(|it| it.digest != entries[0].digest) {
        return Err(several(&place, entries.iter().flat_map(names)));
    }
    Ok(Some(entries[0].digest))
}

fn load_saved(archive: Arc<Archive>, tag: Option<&str>) -> Result<Image, PullError> {
    let place = archive.path.display().to_string();
    if archive.find("manifest.json")?.is_none() {
        let problem = "it has neither index.json nor manifest.json: make it with `docker save`, not `export`";
        return Err(PullError::invalid(place, problem));
    }
    let all: Vec<Saved> = parse(&archive.read("manifest.json", LARGEST_MANIFEST)?, "manifest.json", &place)?;
    let all = matching(all, |it| it.repo_tags.clone(), tag, &place)?;
    let saved = &all[0];
    if all.iter().any(|it| it.config != saved.config) {
        return Err(several(&place, all.iter().flat_map(|it| it.repo_tags.clone())));
    }
    check_count(saved.layers.len(), &place)?;
    let bytes = archive.read(&saved.config, LARGEST_CONFIG)?;
    let id = Digest::of(&bytes);
    // The config's file is named for its digest.
    let stem = saved.config.trim_end_matches(".json").rsplit(['/', ':']).next().unwrap_or_default();
    if format!("sha256:{stem}").parse().is_ok_and(|named: Digest| named != id) {
        return Err(PullError::invalid(place, "its config is damaged"));
    }
    let config = Config::parse(&bytes, &place)?;
    let mut layers = Vec::new();
    for (file, diff_id) in saved.layers.iter().zip(diff_ids(&config, saved.layers.len(), &place)?) {
        let blob = Blob { digest: diff_id, size: archive.member(file)?.left, member: Some(file.clone()) };
        layers.push((blob, diff_id));
    }
    Ok(Image {
        name: name(&archive, id),
        warning: None,
        store: Store::Archive(archive),
        stays_readable: false,
        manifest: id,
        config: config.into_run_config(),
        layers: Layers::Ordinary(layers),
    })
}

/// The entries, at least one, that `tag` names: exactly, or else as Docker would, or else by tag alone.
fn matching<T>(
    mut entries: Vec<T>,
    names: impl Fn(&T) -> Vec<String>,
    tag: Option<&str>,
    place: &str,
) -> Result<Vec<T>, PullError> {
    let tag = match tag {
        Some(tag) => tag,
        None if entries.is_empty() => return Err(PullError::invalid(place, "it holds no image")),
        None => return Ok(entries),
    };
    let in_full = |name: &str| Reference::candidates(name, &RegistrySettings::default()).ok();
    let wanted = in_full(tag);
    let rules: [&dyn Fn(&str) -> bool; 3] =
        [&|name| name == tag, &|name| wanted.is_some() && in_full(name) == wanted, &|name| {
            name.rsplit_once(':').is_some_and(|(_, it)| it == tag)
        }];
    for rule in rules {
        let is_named = |entry: &T| names(entry).iter().any(|name| rule(name));
        if entries.iter().any(is_named) {
            entries.retain(is_named);
            return Ok(entries);
        }
    }
    let what = format!("image {tag:?} (it has: {})", listing(entries.iter().flat_map(names)));
    Err(Cause::Missing { place: place.into(), what }.into())
}

fn several(place: &str, names: impl Iterator<Item = String>) -> PullError {
    let problem = format!("it holds several images, so choose one by its tag: {}", listing(names));
    PullError::invalid(place, problem)
}

fn listing(names: impl Iterator<Item = String>) -> String {
    let printable = |name: &String| format!("{:.200}", name.escape_debug().to_string());
    Vec::from_iter(BTreeSet::from_iter(names).iter().take(20).map(printable)).join(", ")
}
