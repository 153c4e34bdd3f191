//! The names of the repository's objects.

use aenv_oci::Digest;

use super::error::{RepositoryError, Result};

pub(super) const MARKER: &str = "repository.json";
/// Names the node whose packed files are among the layers.
pub(super) const PACKED: &str = "packed.json";
pub(super) const LAYERS: &str = "layers/sha256";
pub(super) const SNAPSHOTS: &str = "snapshots";
pub(super) const NAMES: &str = "names";
pub(super) const WITHDRAWN: &str = "withdrawn";
pub(super) const NODES: &str = "nodes";
pub(super) const CONDEMNED: &str = "condemned";
pub(super) const UPLOADS: &str = "uploads";
pub(super) const MANIFEST: &str = "snapshot.json";

const LONGEST_ID: usize = 128;
/// What a filesystem allows in one component.
const LONGEST_NAME: usize = 255;

pub(super) fn layer(digest: Digest) -> String {
    format!("{LAYERS}/{}", digest.hex())
}

pub(super) fn chunks(digest: Digest) -> String {
    format!("{}.chunks", layer(digest))
}

/// The layer that an object under [`LAYERS`] belongs to, and whether it is the layer itself.
pub(super) fn parse_layer(name: &str) -> Option<(Digest, bool)> {
    let hex = name.strip_suffix(".chunks");
    Some((format!("sha256:{}", hex.unwrap_or(name)).parse().ok()?, hex.is_none()))
}

pub(super) fn snapshot(id: &str) -> String {
    format!("{SNAPSHOTS}/{id}")
}

pub(super) fn file(id: &str, name: &str) -> String {
    format!("{SNAPSHOTS}/{id}/{name}")
}

pub(super) fn manifest(id: &str) -> String {
    file(id, MANIFEST)
}

pub(super) fn tombstone(id: &str) -> String {
    format!("{WITHDRAWN}/{id}")
}

pub(super) fn node(node: &str) -> String {
    format!("{NODES}/{node}")
}

pub(super) fn new_pin(node: &str) -> String {
    format!("{NODES}/{node}/{}.pin", random_id())
}

pub(super) fn is_pin(name: &str) -> bool {
    name.ends_with(".pin")
}

pub(super) fn active_pins(node: &str) -> String {
    format!("{NODES}/{node}/active.json")
}

pub(super) fn held_pins(node: &str) -> String {
    format!("{NODES}/{node}/held.json")
}

/// A name in `directory` that has never been used, and that says whose it is.
pub(super) fn scratch(directory: &str, node: &str) -> String {
    format!("{directory}/{node}.{}", random_id())
}

/// The draft of the list in [`CONDEMNED`] that has this key.
pub(super) fn draft(list: &str) -> String {
    format!("{list}.draft")
}

pub(super) fn is_draft(name: &str) -> bool {
    name.ends_with(".draft")
}

/// Whether `node` made the [`scratch`] object that is listed as `name`.
pub(super) fn is_scratch_of(name: &str, node: &str) -> bool {
    name.split_once('.').is_some_and(|(owner, _)| owner == node)
}

pub(super) fn random_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

fn is_word(text: &str, longest: usize, punctuation: &str) -> bool {
    (1..=longest).contains(&text.len())
        && !matches!(text, "." | "..")
        && text.chars().all(|it| it.is_ascii_alphanumeric() || punctuation.contains(it))
}

pub(super) fn is_id(text: &str) -> bool {
    is_word(text, LONGEST_ID, "_-")
}

pub(super) fn is_name(text: &str) -> bool {
    is_word(text, LONGEST_NAME, "_.:-") && !text.contains(char::is_uppercase)
}

pub(super) fn is_file_name(text: &str) -> bool {
    is_word(text, LONGEST_ID, "_.-") && text != MANIFEST
}

pub(super) fn check_id(id: &str) -> Result<()> {
    is_id(id).then_some(()).ok_or_else(|| {
        RepositoryError::Invalid(format!("the ID {id:?} is not 1 to {LONGEST_ID} letters, digits, _ and -"))
    })
}
