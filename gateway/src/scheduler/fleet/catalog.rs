//! Which nodes hold which templates, by ID and by name.

use std::{collections::HashMap, sync::Arc};

use aenv_protocol::{
    api::reference::{DEFAULT_TAG, normalise},
    cluster::Template,
};
use uuid::Uuid;

use super::Slot;

/// Each node builds its own.
const BASE: &str = "base:default";

/// One spelling for all the ways in which a client can name a template.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct TemplateKey(String);

impl TemplateKey {
    /// A build's ID in place of the tag gives the bare name, which stands for any of its tags:
    /// feeds do not tell of builds.
    pub(super) fn of(text: &str) -> Self {
        let (name, tag) = normalise(text);
        let tag = tag.as_deref().unwrap_or(DEFAULT_TAG);
        Self(match Uuid::try_parse(&name) {
            Ok(id) if tag == DEFAULT_TAG => format!("{}:{tag}", id.simple()),
            _ if Uuid::try_parse(tag).is_ok() => name,
            _ => format!("{name}:{tag}"),
        })
    }

    pub(super) fn is_base(&self) -> bool {
        self.0 == BASE
    }

    fn all_of(template: &Template) -> impl Iterator<Item = Self> {
        let named = template.name.as_deref().map(Self::of);
        let bare = named.as_ref().and_then(|it| it.0.split_once(':')).map(|(name, _)| Self(name.into()));
        [Some(Self::of(&template.id)), named, bare].into_iter().flatten()
    }
}

pub(super) type Holder = (Slot, Arc<Template>);

#[derive(Default)]
pub(super) struct Catalog {
    /// By node, then by ID.
    held: HashMap<Slot, HashMap<String, Arc<Template>>>,
    holders: HashMap<TemplateKey, Vec<Holder>>,
}

impl Catalog {
    pub(super) fn holders(&self, key: &TemplateKey) -> &[Holder] {
        self.holders.get(key).map_or(&[], Vec::as_slice)
    }

    /// Replaces what the node held under the same ID, whose name may have changed.
    pub(super) fn add(&mut self, node: Slot, template: Template) {
        self.remove(node, &template.id);
        let template = Arc::new(template);
        for key in TemplateKey::all_of(&template) {
            self.holders.entry(key).or_default().push((node, template.clone()));
        }
        self.held.entry(node).or_default().insert(template.id.clone(), template);
    }

    pub(super) fn remove(&mut self, node: Slot, id: &str) {
        if let Some(template) = self.held.get_mut(&node).and_then(|held| held.remove(id)) {
            self.unlist(&template);
        }
    }

    pub(super) fn clear(&mut self, node: Slot) {
        let held = self.held.remove(&node).unwrap_or_default();
        held.values().for_each(|template| self.unlist(template));
    }

    fn unlist(&mut self, template: &Arc<Template>) {
        for key in TemplateKey::all_of(template) {
            let Some(holders) = self.holders.get_mut(&key) else { continue };
            holders.retain(|(_, held)| !Arc::ptr_eq(held, template));
            if holders.is_empty() {
                self.holders.remove(&key);
            }
        }
    }
}
