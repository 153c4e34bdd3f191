//! Whether a node could run what is wanted, however busy it is.

use aenv_protocol::cluster::{Status, Template, VERSION};

use super::{
    Slot,
    catalog::{Catalog, TemplateKey},
    members::{Member, Members},
};
use crate::scheduler::Want;

/// A [`Want`], with its names looked up.
pub(super) struct Needs<'a> {
    want: &'a Want,
    /// The wanted template as each slot holds it. Empty if none does.
    held: Vec<Option<&'a Template>>,
    /// Each repository that has the template, with each kind of it. `None` if any node will do:
    /// for `base`, and for a template that no node holds, which a node finds in its repository or denies.
    published: Option<Vec<(&'a str, &'a Template)>>,
    source: Option<&'a Member>,
}

impl<'a> Needs<'a> {
    pub(super) fn new(want: &'a Want, catalog: &'a Catalog, members: &'a Members) -> Self {
        let source = want.source.as_ref().and_then(|node| members.find(node)).map(|(_, member)| member);
        let key = want.template.as_deref().map(TemplateKey::of);
        let holders = key.as_ref().map_or(&[][..], |key| catalog.holders(key));
        let mut held = vec![None; if holders.is_empty() { 0 } else { members.slots.len() }];
        let is_bound = !holders.is_empty() && !key.is_some_and(|key| key.is_base());
        let mut published = is_bound.then(Vec::<(&str, &Template)>::new);
        for (slot, template) in holders {
            let Some(member) = members.get(*slot) else { continue };
            held[slot.index()] = Some(&**template);
            if let (Some(published), Some(repository)) = (&mut published, &member.status.repository)
                && !published.iter().any(|(it, kind)| {
                    it == repository && (&kind.platform, kind.boots) == (&template.platform, template.boots)
                })
            {
                published.push((repository, template));
            }
        }
        Self { want, held, published, source }
    }

    /// Whether the node would have to fetch the template.
    pub(super) fn is_cold(&self, node: Slot) -> bool {
        self.published.is_some() && self.held[node.index()].is_none()
    }

    /// Whether the node could start the template only by booting it.
    pub(super) fn must_boot(&self, member: &Member) -> bool {
        let mut kinds = self.published.iter().flatten().map(|(_, template)| template).peekable();
        kinds.peek().is_some() && kinds.all(|it| it.boots && !runs_memory(&member.status, it))
    }

    /// The memory of one sandbox on this node, or `None` if the node is incompatible.
    pub(super) fn memory_on(&self, node: Slot, member: &Member) -> Option<u64> {
        let status = &member.status;
        if status.version != VERSION
            || !restores(status, self.want.platform.as_ref())
            || !self.can_receive(member)
        {
            return None;
        }
        let held = self.held.get(node.index()).copied().flatten();
        let starts = |it: &&Template| it.boots || runs_memory(status, it);
        let template = match &self.published {
            None => held,
            Some(published) => Some(held.filter(starts).or_else(|| {
                let shared = published.iter().filter(|(it, _)| Some(*it) == status.repository.as_deref());
                shared.map(|(_, template)| *template).find(starts)
            })?),
        };
        Some(self.want.memory_mib.or(template.map(|it| it.memory_mib)).unwrap_or(status.default_memory_mib))
    }

    fn can_receive(&self, member: &Member) -> bool {
        let repository = &member.status.repository;
        self.want.source.as_ref().is_none_or(|source| *source == member.address.node)
            || (repository.is_some() && self.source.is_some_and(|it| it.status.repository == *repository))
    }
}

fn restores(status: &Status, platform: Option<&String>) -> bool {
    platform.is_none_or(|platform| status.platforms.iter().any(|it| it.check(platform).is_ok()))
}

fn runs_memory(status: &Status, template: &Template) -> bool {
    restores(status, template.platform.as_ref().map(|platform| &platform.0))
}
