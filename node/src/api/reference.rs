//! How clients name snapshots and templates: `[aenv/]name[:tag]`, or an ID.
//!
//! A build's ID may stand in place of the tag, or alone, while its result has a tag or is retained.

use std::str::FromStr;

use aenv_protocol::api::reference::{DEFAULT_TAG, LONGEST_PART, NAMESPACE, normalise};
use aenv_statemachine::{BuildId, Snapshot, SnapshotId, SnapshotName, State, is_on_demand};

use super::{ApiError, Result};

#[derive(Debug, PartialEq)]
pub(super) enum Reference {
    Id(SnapshotId),
    Name { name: String, tag: Option<String> },
}

impl FromStr for Reference {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self> {
        let (name, tag) = normalise(text);
        let is_word = |part: &str, punctuation: &str| {
            (1..=LONGEST_PART).contains(&part.len())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
        };
        if !is_word(&name, "_-") || !tag.as_ref().is_none_or(|tag| is_word(tag, "_-.")) {
            let rule = "up to 128 letters, digits, dots, - and _, then optionally : and a tag of the same";
            return Err(ApiError::invalid(format!("a name is {rule}; {text:?} is not")));
        }
        Ok(match name.parse() {
            Ok(id) if tag.as_ref().is_none_or(|tag| tag == DEFAULT_TAG) => Self::Id(id),
            _ => Self::Name { name, tag },
        })
    }
}

impl Reference {
    /// The name and tag that it stands for, unless it is an ID.
    pub(super) fn name(&self) -> Option<SnapshotName> {
        let Self::Name { name, tag } = self else { return None };
        Some(SnapshotName { name: name.clone(), tag: tag.as_deref().unwrap_or(DEFAULT_TAG).into() })
    }

    /// A name without a tag covers all of its tags.
    pub(super) fn covers(&self, id: SnapshotId, called: Option<&SnapshotName>) -> bool {
        match self {
            Self::Id(wanted) => *wanted == id,
            Self::Name { name, tag } => called.is_some_and(|called| {
                called.name == *name && tag.as_ref().is_none_or(|tag| called.tag == *tag)
            }),
        }
    }
}

/// The name and tag in `text`, unless it is an ID or is malformed.
pub(super) fn name_in(text: &str) -> Option<SnapshotName> {
    text.parse::<Reference>().ok()?.name()
}

/// The one snapshot that `text` points at.
pub(super) fn resolve<'a>(state: &'a State, text: &str) -> Result<&'a Snapshot> {
    let named = |name| state.snapshot_named(&name).or_else(|| built(state.snapshots(), &name));
    let found = match text.parse() {
        Ok(Reference::Id(id)) => state.snapshot(id),
        other => other.ok().and_then(|it| it.name()).and_then(named),
    };
    found.ok_or_else(|| no_template(text))
}

/// The first of `among` that the build in `wanted` made.
pub(super) fn built<'a>(
    mut among: impl Iterator<Item = &'a Snapshot>,
    wanted: &SnapshotName,
) -> Option<&'a Snapshot> {
    let (build, name) = match parse_build(&wanted.tag) {
        Some(build) => (build, Some(&wanted.name)),
        None => (parse_build(&wanted.name).filter(|_| wanted.tag == DEFAULT_TAG)?, None),
    };
    let is_called =
        |it: &Snapshot| name.is_none_or(|name| it.name.as_ref().is_some_and(|it| it.name == *name));
    among.find(|it| it.build == Some(build) && is_called(it))
}

pub(super) fn parse_build(text: &str) -> Option<BuildId> {
    uuid::Uuid::try_parse(text).ok().map(|id| id.as_u128().into())
}

/// A template's name, as E2B's lists have it.
pub(super) fn qualified(name: &str) -> String {
    format!("{NAMESPACE}{name}")
}

/// Harbor waits for a build only on the words "does not exist".
pub(super) fn no_template(text: &str) -> ApiError {
    let shown = &text[..text.floor_char_boundary(300)];
    ApiError::not_found(format!(
        "template or snapshot {shown:?} was not found: it does not exist, or its build is not ready"
    ))
}

/// A name for a client's own template or snapshot.
pub(super) fn refuse_on_demand(name: &str) -> Result<()> {
    if is_on_demand(name) {
        return Err(ApiError::invalid(format!("names such as {name} are reserved: choose another")));
    }
    Ok(())
}

/// What clients are told to call a snapshot.
pub(super) fn spell(id: SnapshotId, name: Option<&SnapshotName>) -> String {
    name.map_or(format!("{id}:{DEFAULT_TAG}"), |name| format!("{NAMESPACE}{name}"))
}

#[cfg(test)]
mod tests {
    use aenv_protocol::api::reference::is_image;

    use super::*;

    #[test]
    fn what_clients_are_told_points_back_at_the_snapshot() {
        let (id, name) = (SnapshotId::from(7), SnapshotName { name: "step-1".into(), tag: "v1.2".into() });
        assert_eq!(spell(id, None).parse::<Reference>().unwrap(), Reference::Id(id));
        assert_eq!(spell(id, Some(&name)).parse::<Reference>().unwrap().name(), Some(name.clone()));
        assert!("Step.1".parse::<Reference>().unwrap().covers(id, Some(&name)));
        assert!(!"step-1:default".parse::<Reference>().unwrap().covers(id, Some(&name)));
    }

    #[test]
    fn only_a_name_with_a_registry_is_an_images() {
        assert!(["docker.io/python:3", "localhost/a", "host:5000/a/b", "[::1]/a"].into_iter().all(is_image));
        assert!(
            !["python:3.12", "library/python", "aenv/app:v1.2", "App/a", "a.b"].into_iter().any(is_image)
        );
    }

    #[test]
    fn name_that_could_be_taken_for_a_path_is_refused() {
        for text in ["", "a b", "../a", "team/a", "a:", ":t", "a:b:c", &"a".repeat(129)] {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
    }
}
