//! Who came from whom: sandboxes, their forks, their snapshots, and what started from those.
//!
//! A chain of forks can be as long as the journal, so the forest is a flat list and nothing here
//! recurses. A parent always comes before its children.

use std::{collections::BTreeMap, fmt};

use aenv_statemachine::{
    Decoded, EndReason, Event,
    MoveEvent::MovedOut,
    SandboxEvent::{Forked, Killed, SnapshotTaken},
    SandboxId,
    SnapshotEvent::SnapshotAdded,
    SnapshotId, State, Timestamp,
};
use serde_json::{Value, json};

use crate::{
    Error, History,
    describe::{Plain, ending, phase_name, rfc3339, to_json},
    history::apply,
};

/// Deeper levels are drawn at this one, with their depth in figures.
const MAX_INDENT: usize = 24;

#[derive(Clone, Copy, derive_more::Display, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Id {
    Sandbox(SandboxId),
    Snapshot(SnapshotId),
}

pub(crate) struct Node {
    pub(crate) id: Id,
    parent: Option<usize>,
    pub(crate) created_at: Timestamp,
    pub(crate) name: Option<String>,
    /// A sandbox's phase, `killed` or `moved`; a snapshot's `kept` or `deleted`.
    pub(crate) state: String,
    pub(crate) ending: Option<EndReason>,
    selected: bool,
}

impl Node {
    /// The state, with the reason for an ending.
    pub(crate) fn status(&self) -> String {
        match self.ending.as_ref().map(to_json) {
            Some(Value::String(reason)) => format!("{}: {reason}", self.state),
            _ => self.state.clone(),
        }
    }
}

/// A node in drawing order.
pub(crate) struct Row<'a> {
    pub(crate) node: &'a Node,
    /// `sandbox`, `fork` or `snapshot`.
    pub(crate) role: &'static str,
    depth: usize,
    /// The lines that lead to it.
    pub(crate) branch: String,
}

/// The family trees of a node's sandboxes and snapshots. Displays as a drawing.
#[derive(Default)]
pub struct Lineage {
    nodes: Vec<Node>,
    index: BTreeMap<Id, usize>,
}

impl Lineage {
    /// Reads all the history kept. Given a sandbox, keeps only it, its ancestors and descendants.
    pub fn read(history: &History, family: Option<SandboxId>) -> Result<Self, Error> {
        let (origin, mut state) = history.origin()?;
        let mut lineage = Self::default();
        lineage.adopt(&state);
        for item in history.records(origin.next())? {
            let (_, record) = item?;
            apply(&mut state, &record);
            lineage.observe(&record, &state);
        }
        for node in &mut lineage.nodes {
            if matches!(node.id, Id::Snapshot(id) if state.snapshot(id).is_none()) {
                node.state = "deleted".into();
            }
        }
        if let Some(sandbox) = family {
            lineage.select_family(sandbox)?;
        }
        Ok(lineage)
    }

    /// Takes in what existed before the oldest record replayed. Its ancestry is no longer known.
    fn adopt(&mut self, state: &State) {
        let sandboxes = state.sandboxes().map(|sandbox| (sandbox.created_at, Id::Sandbox(sandbox.id)));
        let snapshots = state.snapshots().map(|snapshot| (snapshot.created_at, Id::Snapshot(snapshot.id)));
        let mut all: Vec<_> = sandboxes.chain(snapshots).collect();
        all.sort_unstable();
        for (_, id) in all {
            self.add(state, id, None);
        }
    }

    fn observe(&mut self, record: &Decoded, state: &State) {
        let Some(event) = &record.event else { return };
        match event {
            Event::Sandbox(Forked { sandbox, children, .. }) => {
                children.iter().for_each(|child| self.add(state, Id::Sandbox(*child), Some(*sandbox)));
            }
            Event::Sandbox(SnapshotTaken { snapshot, .. } | Killed { kept: Some(snapshot), .. }) => {
                self.add(state, Id::Snapshot(*snapshot), None);
            }
            Event::Snapshot(SnapshotAdded { snapshot }) => self.add(state, Id::Snapshot(snapshot.id), None),
            _ => {}
        }
        for &id in &record.envelope.sandboxes {
            self.add(state, Id::Sandbox(id), None);
            let Some(&index) = self.index.get(&Id::Sandbox(id)) else { continue };
            let node = &mut self.nodes[index];
            match (state.sandbox(id), event, ending(record)) {
                (Some(sandbox), ..) => node.state = phase_name(&sandbox.phase),
                (None, Event::Move(MovedOut { .. }), _) => node.state = "moved".into(),
                (None, _, Some(reason)) => (node.state, node.ending) = ("killed".into(), Some(reason)),
                (None, _, None) => {}
            }
        }
    }

    fn add(&mut self, after: &State, id: Id, forked_from: Option<SandboxId>) {
        let (parent, created_at, name, state) = match id {
            Id::Sandbox(id) if let Some(sandbox) = after.sandbox(id) => {
                let template = sandbox.template.as_ref().map(|template| Id::Snapshot(template.id));
                let parent = forked_from.map(Id::Sandbox).or(template);
                (parent, sandbox.created_at, None, phase_name(&sandbox.phase))
            }
            Id::Snapshot(id) if let Some(snapshot) = after.snapshot(id) => {
                let name = snapshot.name.as_ref().map(ToString::to_string);
                (Some(Id::Sandbox(snapshot.source)), snapshot.created_at, name, "kept".into())
            }
            _ => return,
        };
        let parent = parent.and_then(|parent| self.index.get(&parent).copied());
        self.index.entry(id).or_insert_with(|| {
            self.nodes.push(Node { id, parent, created_at, name, state, ending: None, selected: true });
            self.nodes.len() - 1
        });
    }

    fn select_family(&mut self, sandbox: SandboxId) -> Result<(), Error> {
        let root = *self.index.get(&Id::Sandbox(sandbox)).ok_or(Error::NoSandbox(sandbox))?;
        for index in 0..self.nodes.len() {
            let descends = self.nodes[index].parent.is_some_and(|parent| self.nodes[parent].selected);
            self.nodes[index].selected = index == root || descends;
        }
        self.select_ancestors();
        Ok(())
    }

    /// Narrows the selection to the newest `limit` sandboxes, with their snapshots and ancestors,
    /// and gives the number of sandboxes left out.
    pub(crate) fn select_newest(&mut self, limit: usize) -> usize {
        let before = self.sandboxes().count();
        let Some(excess) = before.checked_sub(limit).filter(|excess| *excess > 0) else { return 0 };
        let oldest_kept =
            self.sandboxes().nth(excess).map_or(self.nodes.len(), |id| self.index[&Id::Sandbox(id)]);
        for index in 0..self.nodes.len() {
            let node = &self.nodes[index];
            let owner = if matches!(node.id, Id::Snapshot(_)) { node.parent.unwrap_or(index) } else { index };
            self.nodes[index].selected &= owner >= oldest_kept;
        }
        self.select_ancestors();
        before - self.sandboxes().count()
    }

    fn select_ancestors(&mut self) {
        for index in (0..self.nodes.len()).rev() {
            if let Node { selected: true, parent: Some(parent), .. } = self.nodes[index] {
                self.nodes[parent].selected = true;
            }
        }
    }

    /// The selected sandboxes, oldest first.
    pub(crate) fn sandboxes(&self) -> impl Iterator<Item = SandboxId> {
        self.nodes.iter().filter(|node| node.selected).filter_map(|node| match node.id {
            Id::Sandbox(id) => Some(id),
            Id::Snapshot(_) => None,
        })
    }

    /// The selected nodes, depth first.
    pub(crate) fn rows(&self) -> Vec<Row<'_>> {
        let mut children: BTreeMap<Option<usize>, Vec<usize>> = BTreeMap::new();
        for (index, node) in self.nodes.iter().enumerate().filter(|(_, node)| node.selected) {
            children.entry(node.parent).or_default().push(index);
        }
        let mut rows = Vec::new();
        // For each level on the way down, the siblings still to draw.
        let mut levels = vec![children.remove(&None).unwrap_or_default().into_iter()];
        while let Some(level) = levels.last_mut() {
            let Some(index) = level.next() else {
                levels.pop();
                continue;
            };
            let (node, depth) = (&self.nodes[index], levels.len() - 1);
            let mut branch = String::new();
            for (n, level) in levels.iter().enumerate().skip(1 + depth.saturating_sub(MAX_INDENT)) {
                branch += match (n == depth, level.len() > 0) {
                    (true, true) => "├─ ",
                    (true, false) => "└─ ",
                    (false, true) => "│  ",
                    (false, false) => "   ",
                };
            }
            if depth > MAX_INDENT {
                branch += &format!("(depth {depth}) ");
            }
            let role = match (node.id, node.parent.map(|parent| self.nodes[parent].id)) {
                (Id::Snapshot(_), _) => "snapshot",
                (_, Some(Id::Sandbox(_))) => "fork",
                _ => "sandbox",
            };
            rows.push(Row { node, role, depth, branch });
            levels.extend(children.remove(&Some(index)).map(Vec::into_iter));
        }
        rows
    }

    /// A flat array, depth first, in which each node names its `parent`.
    pub fn to_json(&self) -> Value {
        let describe = |Row { node, role, depth, .. }: Row<'_>| {
            json!({
                "type": role,
                "id": node.id.to_string(),
                "parent": node.parent.map(|parent| self.nodes[parent].id.to_string()),
                "depth": depth,
                "created_at": rfc3339(node.created_at),
                "name": node.name,
                "state": node.state,
                "reason": node.ending,
            })
        };
        self.rows().into_iter().map(describe).collect()
    }
}

impl fmt::Display for Lineage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Row { node, role, branch, .. } in self.rows() {
            write!(f, "{branch}{role} {}", node.id)?;
            if let Some(name) = &node.name {
                write!(f, " {}", Plain(name))?;
            }
            writeln!(f, "  {}  {}", rfc3339(node.created_at), node.status())?;
        }
        Ok(())
    }
}
