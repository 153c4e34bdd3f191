//! Tells the fleet of each node, from etcd while etcd can speak for it, and otherwise from the node.
//!
//! | A node's source | Becomes | When |
//! |---|---|---|
//! | any | `Direct` | etcd is away, has lost the node's keys, or has no lease for it |
//! | `Direct` | `CatchingUp` | the node has a lease, and its head is current or has just been written |
//! | `CatchingUp` | `Etcd` | its keys are whole, and no older than what the fleet has been told |
//! | `Etcd` | `CatchingUp` | a change of several transactions has begun |
//!
//! So the fleet never goes back in time, and no binding is dropped because etcd lacks it. A node is
//! alive while it has its lease, or in `Direct` while it answers: a lease also lapses when etcd is over
//! its quota, or out of the node's reach.

use std::{collections::HashMap, mem, sync::Arc, time::Duration};

use aenv_protocol::cluster::{Address, Feed};
use futures_util::{
    Stream, StreamExt,
    stream::{self, AbortHandle, BoxStream, SelectAll},
};
use tokio::{sync::mpsc::Receiver, time::sleep};

use super::{
    client::{Event, EventKind, KeyValue},
    records::{Keys, Part},
    registration::is_spent,
    stored::Stored,
    watch::News,
};
use crate::{
    nodes::{Nodes, Position},
    scheduler::fleet::Fleet,
};

const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
enum Source {
    #[default]
    CatchingUp,
    Etcd,
    Direct(AbortHandle),
}

#[derive(Default)]
struct Member {
    stored: Stored,
    source: Source,
    /// Known from the first line that the fleet was given.
    address: Option<Address>,
    /// The position of the last one.
    told: Option<Position>,
    is_spent: bool,
    /// Whether its own feed is being read at this moment.
    is_answering: bool,
    has_warned: bool,
}

impl Member {
    fn is_at_work(&self) -> bool {
        self.is_answering && !self.is_spent
    }

    fn tell(&mut self, fleet: &Fleet, address: Address, line: Feed, at: Option<Position>) {
        self.is_spent = line.status.as_ref().map_or(self.is_spent, is_spent);
        let Position { journal, position } = at.clone().unwrap_or_default();
        fleet.apply(&address, Feed { journal, position, ..line });
        (self.address, self.told) = (Some(address), at);
    }
}

pub(super) struct Mirror {
    keys: Keys,
    nodes: Nodes,
    fleet: Arc<Fleet>,
    members: HashMap<String, Member>,
    direct: SelectAll<BoxStream<'static, (String, Option<Feed>)>>,
}

impl Mirror {
    pub(super) fn new(keys: Keys, nodes: Nodes, fleet: Arc<Fleet>) -> Self {
        Self { keys, nodes, fleet, members: HashMap::new(), direct: SelectAll::new() }
    }

    pub(super) async fn run(mut self, mut news: Receiver<News>) {
        loop {
            tokio::select! {
                news = news.recv() => match news {
                    Some(News::Listed(stored)) => self.listed(stored),
                    Some(News::Changed(events)) => self.changed(events),
                    Some(News::Away) => self.away(),
                    None => return,
                },
                Some((node, line)) = self.direct.next() => self.heard(&node, line),
            }
        }
    }

    /// Follows `away`, or nothing, so no member has anything stored.
    fn listed(&mut self, stored: Vec<KeyValue>) {
        for KeyValue { key, value, .. } in stored {
            if let Some((node, part)) = self.keys.parse(&key) {
                self.put(node, part, &value, &mut Feed::default());
            }
        }
        for node in self.members.keys().cloned().collect::<Vec<_>>() {
            match &self.members[&node] {
                // It retired while this scheduler was not watching.
                Member { stored: Stored { head: None, .. }, is_spent: true, .. } => self.forget(&node),
                _ => self.review(&node, None),
            }
        }
        self.fleet.census.set_listed();
    }

    fn changed(&mut self, events: Vec<Event>) {
        let revision = |event: &Event| event.kv.as_ref().map(|it| it.mod_revision);
        for transaction in events.chunk_by(|a, b| revision(a) == revision(b)) {
            let mut changes = HashMap::<&str, Change>::new();
            for event in transaction {
                let Some(KeyValue { key, value, .. }) = &event.kv else { continue };
                let Some((node, part)) = self.keys.parse(key) else { continue };
                let stored = &mut self.members.entry(node.into()).or_default().stored;
                let had_lease = stored.status.is_some();
                let change = changes.entry(node).or_insert(Change { had_lease, ..Change::default() });
                if part == Part::Head {
                    change.head = Some(event.kind());
                }
                match event.kind() {
                    EventKind::Put => self.put(node, part, value, &mut change.line),
                    EventKind::Delete => stored.delete(part, &mut change.line),
                }
            }
            for (node, Change { had_lease, head, line }) in changes {
                match head {
                    // The node has retired, or an operator has removed a dead one.
                    Some(EventKind::Delete) if !had_lease && !self.members[node].is_at_work() => {
                        self.forget(node)
                    }
                    Some(EventKind::Put) => self.review(node, Some(line)),
                    _ => self.review(node, None),
                }
            }
        }
    }

    fn away(&mut self) {
        for node in self.members.keys().cloned().collect::<Vec<_>>() {
            self.members.entry(node.clone()).or_default().stored = Stored::default();
            self.review(&node, None);
        }
    }

    fn heard(&mut self, node: &str, line: Option<Feed>) {
        let Some(member) = self.members.get_mut(node) else { return };
        let is_alive = line.is_some();
        member.is_answering = is_alive;
        if let Some((line, address)) = line.zip(member.address.clone()) {
            let at = Position::of(&line);
            member.tell(&self.fleet, address, line, Some(at));
        }
        self.fleet.set_alive(node, is_alive);
        if is_alive {
            self.review(node, None);
        }
    }

    fn put(&mut self, node: &str, part: Part, value: &[u8], line: &mut Feed) {
        let member = self.members.entry(node.into()).or_default();
        if let Err(error) = member.stored.put(part.clone(), value, line)
            && !mem::replace(&mut member.has_warned, true)
        {
            tracing::warn!(%error, key = self.keys.part(node, &part), "ignoring a key in etcd, and any like it");
        }
    }

    /// Applies the table above. `written` is what the node has just written, with its head.
    fn review(&mut self, node: &str, written: Option<Feed>) {
        self.take_stored(node, written);
        let Some(member) = self.members.get_mut(node) else { return };
        if (member.stored.head.is_none() || member.stored.status.is_none())
            && let (Some(address), Source::Etcd | Source::CatchingUp) = (&member.address, &member.source)
        {
            let lines = direct_lines(self.nodes.clone(), address.clone(), member.told.clone());
            let node = node.to_owned();
            let (lines, handle) = stream::abortable(lines.map(move |line| (node.clone(), line)));
            self.direct.push(lines.boxed());
            member.source = Source::Direct(handle);
        }
    }

    fn take_stored(&mut self, node: &str, written: Option<Feed>) {
        let Some(member) = self.members.get_mut(node) else { return };
        let Some(head) = &member.stored.head else { return };
        let (address, at) = (Address { node: node.into(), url: head.url.clone() }, head.at.clone());
        let has_lease = member.stored.status.is_some();
        if let Source::Direct(lines) = &member.source {
            let has_moved = member.address.as_ref() != Some(&address);
            if !(has_lease && (written.is_some() || has_moved || at == member.told)) {
                return;
            }
            lines.abort();
            (member.source, member.is_answering) = (Source::CatchingUp, false);
        }
        // One that was alive stays so until it fails to answer.
        if !has_lease && member.address.is_none() {
            self.fleet.set_alive(node, false);
        }
        match (&member.source, at) {
            (Source::Etcd, Some(at)) => {
                if let Some(mut line) = written {
                    if line.reset {
                        let Feed { removed, released, .. } = line;
                        line = Feed { removed, released, ..member.stored.everything() };
                    }
                    member.tell(&self.fleet, address, line, Some(at));
                }
            }
            (_, Some(at)) if !member.told.as_ref().is_some_and(|told| at.is_before(told)) => {
                member.tell(&self.fleet, address, member.stored.everything(), Some(at));
                member.source = Source::Etcd;
            }
            // Part of its bindings is better than none, should it never write the rest.
            (_, None) if member.address.is_none() => {
                member.tell(&self.fleet, address, member.stored.everything(), None);
            }
            _ => member.source = Source::CatchingUp,
        }
        if has_lease {
            self.fleet.set_alive(node, true);
        }
    }

    fn forget(&mut self, node: &str) {
        if let Some(Member { source: Source::Direct(lines), .. }) = self.members.remove(node) {
            lines.abort();
        }
        self.fleet.forget(node);
    }
}

/// The node's own lines after `at`, for ever, and `None` each time that it does not answer.
fn direct_lines(nodes: Nodes, to: Address, mut at: Option<Position>) -> impl Stream<Item = Option<Feed>> {
    // Another node may have been given the address.
    let is_its_own = move |line: &Feed| line.status.as_ref().is_none_or(|status| status.node == to.node);
    async_stream::stream! {
        loop {
            let mut feed = nodes.feed(&to.url, at.clone());
            while let Some(line) = feed.next().await.and_then(Result::ok).filter(&is_its_own) {
                at = Some(Position::of(&line));
                yield Some(line);
            }
            drop(feed);
            yield None;
            sleep(RETRY).await;
        }
    }
}

/// What one transaction did to one node's keys.
#[derive(Default)]
struct Change {
    had_lease: bool,
    head: Option<EventKind>,
    line: Feed,
}
