//! Following the feeds of a changing set of URLs.
//!
//! A URL says nothing about who is there: the first line of each connection does. So each node has
//! a seat, which one URL holds at a time.
//!
//! | What happens | Outcome |
//! |---|---|
//! | A feed breaks or falls silent | The node is not alive. Its bindings stay, and the feed goes on from its position |
//! | A node answers at a new URL | It takes its seat there, and lists its sandboxes again |
//! | Two URLs answer with one ID | The one that has the seat keeps it for as long as its feed lasts |
//! | A URL goes, or another node answers there | Its node is forgotten if it owns nothing, and is otherwise unreachable |

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use aenv_protocol::cluster::{Address, Feed};
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::{sync::watch, task::spawn_blocking, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    nodes::{NodeError, Nodes, Position},
    scheduler::fleet::{Fleet, Stranger},
};

const RETRY: Duration = Duration::from_millis(300);
/// Each attempt makes a node that does answer list all its sandboxes.
const STANDBY: Duration = Duration::from_secs(2);
/// A line with more entries is taken in away from the threads that answer requests.
const LONG_LINE: usize = 100;

/// Where a node is said to be.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Endpoint {
    /// A scheme, a host and a port, with no slash at the end.
    pub(crate) url: String,
    pub(crate) schedulable: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Endpoints {
    pub(crate) listed: BTreeSet<Endpoint>,
    /// What to call the nodes that should be listed and are not, if there may be any.
    pub(crate) absent: Option<String>,
}

impl FromIterator<Endpoint> for Endpoints {
    fn from_iter<I: IntoIterator<Item = Endpoint>>(listed: I) -> Self {
        Self { listed: listed.into_iter().collect(), absent: None }
    }
}

/// Runs until it is dropped, also after the sender of `endpoints` has gone. Begin with an empty set.
pub(crate) async fn follow(fleet: Arc<Fleet>, nodes: Nodes, mut endpoints: watch::Receiver<Endpoints>) {
    let seating = Arc::new(Seating { fleet, table: Mutex::default() });
    let mut readers = BTreeMap::<String, AbortOnDropHandle<()>>::new();
    let mut were_absent = None;
    loop {
        let Endpoints { listed, absent } = endpoints.borrow_and_update().clone();
        // Of two entries for one URL, the unschedulable one comes last, and holds.
        let listed: BTreeMap<_, _> = listed.into_iter().rev().map(|it| (it.url, it.schedulable)).collect();
        // In this order, a node that comes or goes is at no moment neither listed nor absent.
        let census = &seating.fleet.census;
        absent.iter().for_each(|name| census.set_stranger(name, Some(Stranger::Silent)));
        seating.list(listed.clone());
        if let Some(name) = were_absent.filter(|name| absent.as_ref() != Some(name)) {
            census.set_stranger(&name, None);
        }
        were_absent = absent;
        readers.retain(|url, _| listed.contains_key(url));
        for url in listed.into_keys() {
            let reader =
                Reader { seating: seating.clone(), nodes: nodes.clone(), url: url.clone(), cursor: None };
            readers.entry(url).or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(reader.run())));
        }
        if endpoints.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Interruption {
    #[error(transparent)]
    Node(#[from] NodeError),
    #[error("its first line names no node")]
    Nameless,
    #[error("it is node {node}, which is already followed at {other}")]
    Twin { node: String, other: String },
    #[error("it went on from a position that no longer holds")]
    Outdated,
    #[error("it is no longer listed")]
    Unlisted,
}

struct Seat {
    url: String,
    connected: bool,
}

#[derive(Default)]
struct Table {
    /// Whether each URL is schedulable.
    listed: BTreeMap<String, bool>,
    /// By node.
    seats: HashMap<String, Seat>,
}

struct Seating {
    fleet: Arc<Fleet>,
    table: Mutex<Table>,
}

impl Seating {
    fn list(&self, listed: BTreeMap<String, bool>) {
        let mut table = self.table.lock();
        for url in listed.keys().filter(|url| !table.listed.contains_key(*url)) {
            self.fleet.census.set_stranger(url, Some(Stranger::Expected));
        }
        for url in table.listed.keys().filter(|url| !listed.contains_key(*url)) {
            self.fleet.census.set_stranger(url, None);
        }
        table.seats.retain(|node, seat| match listed.get(&seat.url) {
            Some(schedulable) => {
                self.fleet.set_schedulable(node, *schedulable);
                true
            }
            None => self.unseat(node),
        });
        if !listed.is_empty() {
            self.fleet.census.set_listed();
        }
        table.listed = listed;
    }

    /// Always false, for `retain`.
    fn unseat(&self, node: &str) -> bool {
        self.fleet.set_alive(node, false);
        if self.fleet.owns_nothing(node) {
            self.fleet.forget(node);
        }
        false
    }

    fn sit(&self, to: &Address, is_reset: bool) -> Result<(), Interruption> {
        let mut table = self.table.lock();
        let schedulable = *table.listed.get(&to.url).ok_or(Interruption::Unlisted)?;
        table.seats.retain(|node, seat| *node == to.node || seat.url != to.url || self.unseat(node));
        match table.seats.get(&to.node) {
            Some(seat) if seat.url == to.url => {}
            Some(seat) if seat.connected => {
                self.fleet.census.set_stranger(&to.url, None);
                return Err(Interruption::Twin { node: to.node.clone(), other: seat.url.clone() });
            }
            _ if !is_reset => return Err(Interruption::Outdated),
            _ => {}
        }
        table.seats.insert(to.node.clone(), Seat { url: to.url.clone(), connected: true });
        self.fleet.set_schedulable(&to.node, schedulable);
        Ok(())
    }

    /// A line that was under way when its URL went must not bring a forgotten node back to life.
    fn apply(&self, to: &Address, line: Feed) {
        self.fleet.apply(to, line);
        let table = self.table.lock();
        if !table.seats.contains_key(&to.node) {
            self.unseat(&to.node);
        }
    }

    /// The first line is in, so placement sees the node as it is now.
    fn welcome(&self, to: &Address) {
        let table = self.table.lock();
        if table.seats.get(&to.node).is_some_and(|seat| seat.url == to.url) {
            self.fleet.set_alive(&to.node, true);
        }
        self.fleet.census.set_stranger(&to.url, None);
    }

    fn hang_up(&self, url: &str, is_stranger: bool) {
        let mut table = self.table.lock();
        if let Some((node, seat)) = table.seats.iter_mut().find(|(_, seat)| seat.url == url) {
            seat.connected = false;
            self.fleet.set_alive(node, false);
        }
        if is_stranger && table.listed.contains_key(url) {
            self.fleet.census.set_stranger(url, Some(Stranger::Silent));
        }
    }
}

/// Reads the feed at one URL, again and again.
struct Reader {
    seating: Arc<Seating>,
    nodes: Nodes,
    url: String,
    /// Of the last line.
    cursor: Option<Position>,
}

impl Reader {
    async fn run(mut self) {
        let (mut is_stranger, mut reported) = (true, None);
        loop {
            let Err(interruption) = self.read(&mut reported).await;
            let is_twin = matches!(interruption, Interruption::Twin { .. });
            is_stranger &= self.cursor.is_none() && !is_twin;
            self.seating.hang_up(&self.url, is_stranger);
            if !matches!(interruption, Interruption::Node(_)) {
                self.cursor = None;
            }
            let problem = Some(interruption.to_string());
            if reported != problem {
                tracing::warn!("cannot follow the node at {}: {interruption}", self.url);
                reported = problem;
            }
            sleep(if is_twin { STANDBY } else { RETRY }).await;
        }
    }

    async fn read(&mut self, reported: &mut Option<String>) -> Result<Infallible, Interruption> {
        let mut lines = self.nodes.feed(&self.url, self.cursor.clone());
        let first = lines.next().await.ok_or(Interruption::Nameless)??;
        let node = first.status.as_ref().map(|it| it.node.clone()).filter(|node| !node.is_empty());
        let to = Address { node: node.ok_or(Interruption::Nameless)?, url: self.url.clone() };
        self.seating.sit(&to, first.reset)?;
        self.take_in(&to, first).await;
        self.seating.welcome(&to);
        *reported = None;
        tracing::info!("following node {} at {}", to.node, to.url);
        loop {
            let line = lines.next().await.ok_or(Interruption::Nameless)??;
            self.take_in(&to, line).await;
        }
    }

    async fn take_in(&mut self, to: &Address, line: Feed) {
        self.cursor = Some(Position::of(&line));
        if line.added.len() + line.removed.len() + line.templates.len() <= LONG_LINE {
            return self.seating.apply(to, line);
        }
        let (seating, to) = (self.seating.clone(), to.clone());
        spawn_blocking(move || seating.apply(&to, line)).await.ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_line_does_not_revive_a_node_whose_url_has_gone() {
        let seating = Seating { fleet: Arc::default(), table: Mutex::default() };
        let to = Address { node: "a".into(), url: "http://a".into() };
        seating.list([(to.url.clone(), true)].into());
        seating.sit(&to, true).unwrap();
        seating.list(BTreeMap::new());
        seating.apply(&to, Feed::default());
        assert_eq!(seating.fleet.nodes(), []);
    }
}
