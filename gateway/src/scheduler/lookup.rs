//! Finding a sandbox: in the bindings, or else by a round of questions to the nodes.
//!
//! Anyone can make the proxy look up any ID, so rounds are shared, few run at once, and a full
//! queue refuses. A sandbox that is bound never waits for any of that.

use std::{collections::HashMap, sync::Arc, time::Duration};

use aenv_protocol::api::routes::{GetStatus, HandOver, Locate};
use aenv_protocol::cluster::{Address, Move, Status, Whereabouts};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared},
    stream::FuturesUnordered,
};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};
use uuid::Uuid;

use super::{
    Result, SchedulerError,
    fleet::{Contact, Fleet, SandboxKey, Standing},
    local::{FEED_LAG, INTRODUCTIONS, unheard, within},
};
use crate::nodes::Nodes;

pub(super) const RUNNING_ROUNDS: usize = 16;
/// Running or queued.
pub(super) const MOST_ROUNDS: usize = 512;
const LIVE_DEADLINE: Duration = Duration::from_secs(2);
/// A node whose lease has lapsed may still answer, so it is asked, briefly.
const SILENT_DEADLINE: Duration = Duration::from_millis(250);
const LONGEST_QUEUEING: Duration = Duration::from_secs(5);

type Outcome = Result<Address>;
type Round = Shared<BoxFuture<'static, Outcome>>;

pub(super) struct Finder {
    fleet: Arc<Fleet>,
    nodes: Nodes,
    rounds: Mutex<HashMap<SandboxKey, Round>>,
    running: Semaphore,
}

/// What the nodes have said, short of `Here`.
#[derive(Default)]
struct Answers {
    /// The newest word of a release.
    leaving: Option<(u64, Address)>,
    /// Nodes that could not be asked, the last known owner first.
    unasked: Vec<String>,
}

impl Finder {
    pub(super) fn new(fleet: Arc<Fleet>, nodes: Nodes) -> Self {
        Self { fleet, nodes, rounds: Mutex::default(), running: Semaphore::new(RUNNING_ROUNDS) }
    }

    pub(super) async fn find(self: &Arc<Self>, sandbox: &str, stale: Option<&str>) -> Outcome {
        let key = SandboxKey::of(sandbox);
        if let Some(outcome) = self.bound(key, stale) {
            return outcome;
        }
        // The key of any other text is a hash, which no node could be asked for.
        Uuid::try_parse(sandbox).map_err(|_| SchedulerError::NotFound)?;
        self.join(key, stale)?.await
    }

    fn bound(&self, key: SandboxKey, stale: Option<&str>) -> Option<Outcome> {
        let (Standing::Owned | Standing::Rumoured, owner) = self.fleet.binding(key)? else { return None };
        if owner.displaced {
            // A round can still find that it has moved.
            return None;
        }
        (stale != Some(&owner.address.node)).then_some(Ok(owner.address))
    }

    /// The round runs in a task of its own, so that it outlives the caller who began it.
    fn join(self: &Arc<Self>, key: SandboxKey, stale: Option<&str>) -> Result<Round> {
        let mut rounds = self.rounds.lock();
        if let Some(round) = rounds.get(&key) {
            return Ok(round.clone());
        }
        if rounds.len() >= MOST_ROUNDS {
            return Err(overrun());
        }
        let (finder, stale) = (self.clone(), stale.map(String::from));
        let task = tokio::spawn(async move {
            let outcome = finder.round(key, stale.as_deref()).await;
            finder.rounds.lock().remove(&key);
            outcome
        });
        let stopped = |_| Err(SchedulerError::Unavailable("it is stopping".into()));
        let round = task.map(move |it| it.unwrap_or_else(stopped)).boxed().shared();
        Ok(rounds.entry(key).or_insert(round).clone())
    }

    async fn round(&self, key: SandboxKey, stale: Option<&str>) -> Outcome {
        within(INTRODUCTIONS, || self.fleet.census.has_started() || self.bound(key, stale).is_some()).await;
        let turn = timeout(LONGEST_QUEUEING, self.running.acquire()).await;
        if let Some(outcome) = self.bound(key, stale) {
            return outcome;
        }
        let turn = turn.map_err(|_| overrun())?;
        // Before the list is taken: a node that is heard later is not among those asked.
        let (has_started, strangers) = (self.fleet.census.has_started(), self.fleet.census.strangers());
        let mut contacts = self.fleet.contacts();
        let is_anyone_known = !contacts.is_empty();
        // An owner says `Leaving` until the next has the sandbox. So if it is asked before the
        // others, a sandbox on the move cannot be missed by both.
        let last = self.fleet.binding(key).map(|(_, contact)| contact.address.node);
        let first: Vec<_> = contacts.extract_if(.., |it| Some(&it.address.node) == last.as_ref()).collect();
        let mut answers = Answers::default();
        for group in [first, contacts] {
            if let Some(owner) = self.ask_all(group, key, &mut answers).await {
                return Ok(owner);
            }
            // Clients retry a dead node's sandboxes, and must not have the whole fleet asked each time.
            if let Some((Standing::Owned, owner)) = self.fleet.binding(key)
                && !owner.displaced
                && answers.unasked.contains(&owner.address.node)
                && self.fleet.census.has_started()
            {
                return Err(SchedulerError::Unreachable { node: owner.address.node });
            }
        }
        // A new owner that was asked first may have taken it, and confirmed that, before the old one was.
        let newest = self.fleet.binding(key).filter(|(standing, _)| *standing != Standing::Ended);
        let again = newest.map(|(_, it)| it).filter(|it| !answers.unasked.contains(&it.address.node));
        if let Some(owner) = self.ask_all(Vec::from_iter(again), key, &mut answers).await {
            return Ok(owner);
        }
        drop(turn);
        if let Some((epoch, to)) = answers.leaving {
            self.fleet.learn(key, &to.node, epoch);
            let known = self.fleet.contacts().into_iter().find(|it| it.address.node == to.node);
            return match known {
                Some(it) if it.displaced => Err(SchedulerError::Unreachable { node: to.node }),
                _ => Ok(known.map_or(to, |it| it.address)),
            };
        }
        let denier = last.filter(|node| !answers.unasked.contains(node));
        let doubt = match answers.unasked.into_iter().chain(strangers).next() {
            Some(node) => Some(SchedulerError::Unreachable { node }),
            None => (!has_started || !is_anyone_known).then(unheard),
        };
        self.conclude(key, denier.as_deref(), stale, doubt).await
    }

    /// Nobody has claimed the sandbox. `denier` is its last known owner, if that has answered,
    /// and `doubt` is the reason why it might exist all the same.
    async fn conclude(
        &self,
        key: SandboxKey,
        denier: Option<&str>,
        stale: Option<&str>,
        doubt: Option<SchedulerError>,
    ) -> Outcome {
        let standing = || self.fleet.binding(key).map(|(standing, _)| standing);
        if let Some(node) = denier {
            self.fleet.unlearn(key, node);
            if doubt.is_some() {
                // Its feed is about to say whether it ended or moved.
                within(FEED_LAG, || standing() != Some(Standing::Owned)).await;
            }
        }
        if let Some(outcome) = self.bound(key, denier.or(stale)) {
            return outcome;
        }
        Err(doubt.filter(|_| standing() != Some(Standing::Ended)).unwrap_or(SchedulerError::NotFound))
    }

    /// Ends at the first node that has the sandbox, and tells the fleet.
    async fn ask_all(&self, group: Vec<Contact>, key: SandboxKey, answers: &mut Answers) -> Option<Address> {
        let ask = |contact: Contact| async move { (self.ask(&contact, key.0).await, contact.address) };
        let mut questions: FuturesUnordered<_> = group.into_iter().map(ask).collect();
        while let Some((answer, address)) = questions.next().await {
            match answer {
                Some(Whereabouts::Here { epoch, .. }) => {
                    self.fleet.learn(key, &address.node, epoch);
                    return Some(address);
                }
                Some(Whereabouts::Leaving { epoch, to }) => {
                    self.readdress(key.0, &address, &to);
                    if answers.leaving.as_ref().is_none_or(|(newest, _)| *newest < epoch) {
                        answers.leaving = Some((epoch, to));
                    }
                }
                Some(Whereabouts::Absent) => {}
                None => answers.unasked.push(address.node),
            }
        }
        None
    }

    /// Tells a node that delivers a sandbox to an old URL, as of a pod that was replaced, the new one.
    fn readdress(&self, id: Uuid, from: &Address, to: &Address) {
        let has_moved = |it: &Contact| it.alive && it.address.node == to.node && it.address.url != to.url;
        let Some(now) = self.fleet.contacts().into_iter().find(has_moved) else { return };
        let (nodes, from, order) = (self.nodes.clone(), from.url.clone(), Move { to: now.address });
        tokio::spawn(async move {
            let id = id.simple().to_string();
            let _ = timeout(LIVE_DEADLINE, nodes.call(&from, HandOver, &[&id], &order)).await;
        });
    }

    async fn ask(&self, contact: &Contact, id: Uuid) -> Option<Whereabouts> {
        let Address { node, url } = &contact.address;
        let question = async {
            // With its feed down, nothing says that it is still the one at that URL.
            if !contact.alive {
                let status: Status = self.nodes.call(url, GetStatus, &[], &()).await.ok()?;
                (status.node == *node).then_some(())?;
            }
            self.nodes.call(url, Locate, &[&id.simple().to_string()], &()).await.ok()
        };
        timeout(if contact.alive { LIVE_DEADLINE } else { SILENT_DEADLINE }, question).await.ok()?
    }
}

fn overrun() -> SchedulerError {
    SchedulerError::Unavailable("too many unknown sandboxes are being looked for".into())
}
