//! A registration and a scheduler's watch, with real etcd between them.

mod claims;
mod node;
mod server;

use std::{sync::Arc, time::Duration};

use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use self::{
    node::{Node, sandbox},
    server::Server,
};
use super::{
    client::EtcdError,
    records::{Head, decode},
};
use crate::{
    nodes::Nodes,
    scheduler::{claims::Claims, fleet::Fleet},
};

const KEY: &str = "0123456789abcdef0123456789abcdef";
const BINDINGS: &str = "nodes/n1/sandboxes/";
const NEWER: &str = r#"{"version": 2}"#;

/// The limit only turns a hang into a failure.
async fn until(what: &str, condition: impl AsyncFn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(Duration::from_millis(20)).await;
    }
}

struct Scheduler {
    fleet: Arc<Fleet>,
    claims: Arc<dyn Claims>,
    _tasks: JoinSet<()>,
}

impl Scheduler {
    fn start(server: &Server) -> Self {
        let (fleet, mut tasks) = (Arc::<Fleet>::default(), JoinSet::new());
        let nodes = Nodes::new(KEY.parse().unwrap(), None).unwrap();
        let claims = super::start(&server.settings(), nodes, fleet.clone(), &mut tasks).unwrap();
        Self { fleet, claims, _tasks: tasks }
    }

    /// Whether the node is alive, and how many sandboxes it has.
    fn view(&self) -> Option<(bool, u64)> {
        self.fleet.nodes().first().map(|node| (node.alive, node.owned))
    }

    async fn sees(&self, alive: bool, owned: u64) {
        let what = format!("the scheduler sees alive={alive} and {owned} sandboxes");
        until(&what, async || self.view() == Some((alive, owned))).await;
    }

    fn binds(&self, number: u32) -> bool {
        self.fleet.owner(&sandbox(number)).is_some()
    }
}

async fn stored(server: &Server, count: usize) {
    until(&format!("etcd has {count} bindings"), async || server.list(BINDINGS).await.len() == count).await;
}

#[tokio::test]
async fn bindings_outlast_an_etcd_that_goes_away_and_comes_back_empty() {
    let (mut server, node) = (Server::start(1).await, Node::start().await);
    node.toggle(0..300);
    let _registered = node.register(&server);
    stored(&server, 300).await;
    let scheduler = Scheduler::start(&server);
    scheduler.sees(true, 300).await;
    node.toggle([0, 300, 301]);
    scheduler.sees(true, 301).await;
    assert!(!scheduler.binds(0) && scheduler.binds(301));
    assert_eq!(node.feeds(), [None], "the scheduler has it all from etcd");

    server.lose_data();
    node.toggle([302]);
    scheduler.sees(true, 302).await;
    server.revive().await;
    let is_rebuilt = async || {
        assert_eq!(scheduler.view(), Some((true, 302)));
        server.list(BINDINGS).await.len() == 302 && node.readers() == 1
    };
    until("etcd is rebuilt, and the scheduler has gone back to it", is_rebuilt).await;
    node.toggle([1]);
    scheduler.sees(true, 301).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn restart_of_either_side_writes_only_what_changed() {
    let (mut server, node) = (Server::start(1).await, Node::start().await);
    node.toggle(0..3);
    let registered = node.register(&server);
    stored(&server, 3).await;
    let first = server.list(BINDINGS).await.remove(0);

    drop(registered);
    server.kill(0);
    node.toggle([3]);
    let _registered = node.register(&server);
    server.revive().await;
    stored(&server, 4).await;
    assert_eq!(node.feeds(), [None, Some(3)]);

    let scheduler = Scheduler::start(&server);
    scheduler.sees(true, 4).await;
    node.toggle([1, 2]);
    node.restart();
    scheduler.sees(true, 2).await;
    assert_eq!(server.list(BINDINGS).await[0], first);
}

#[tokio::test]
#[ignore = "slow"]
async fn change_past_etcds_limits_arrives_whole() {
    let (server, node) = (Server::start(1).await, Node::start().await);
    let (_registered, early) = (node.register(&server), Scheduler::start(&server));
    early.sees(true, 0).await;
    node.toggle(0..12_000);
    early.sees(true, 12_000).await;
    Scheduler::start(&server).sees(true, 12_000).await;
    node.toggle(1..12_000);
    early.sees(true, 1).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn change_that_was_cut_short_is_made_again() {
    let (server, node) = (Server::start(1).await, Node::start().await);
    node.toggle(0..12_000);
    let registered = node.register(&server);
    let etcd = server.connect().await;
    let head = async || etcd.get("/aenv/nodes/n1/head").await.unwrap();
    while head().await.is_none() {}
    drop(registered);
    assert_eq!(decode::<Head>(&head().await.unwrap().value).unwrap().at, None);

    let scheduler = Scheduler::start(&server);
    until("what was written is known", async || scheduler.binds(0)).await;
    node.toggle([0]);
    let _registered = node.register(&server);
    scheduler.sees(true, 11_999).await;
    assert!(!scheduler.binds(0));
}

#[tokio::test]
#[ignore = "slow"]
async fn dead_node_keeps_its_bindings() {
    let (server, node) = (Server::start(1).await, Node::start().await);
    node.toggle([7]);
    let (registered, scheduler) = (node.register(&server), Scheduler::start(&server));
    scheduler.sees(true, 1).await;
    drop(registered);
    node.stop();
    scheduler.sees(false, 1).await;
    let newcomer = Scheduler::start(&server);
    newcomer.sees(false, 1).await;
    assert!(scheduler.binds(7) && newcomer.fleet.owner(&sandbox(7)) == scheduler.fleet.owner(&sandbox(7)));
    let successor = Node::start().await;
    successor.restart();
    successor.toggle([7]);
    let _registered = successor.register(&server);
    newcomer.sees(true, 1).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn node_that_answers_stays_alive_while_etcd_is_over_its_quota() {
    let (server, node) = (Server::start(1).await, Node::start().await);
    let (_registered, scheduler) = (node.register(&server), Scheduler::start(&server));
    scheduler.sees(true, 0).await;
    server.fill().await;
    node.toggle([1]);
    let is_followed = async || {
        assert!(scheduler.view().unwrap().0);
        scheduler.binds(1)
    };
    until("its lease has lapsed, and its own feed is read", is_followed).await;
    Scheduler::start(&server).sees(true, 1).await;

    server.ctl(&["del", "--prefix", ""]).await;
    server.ctl(&["compact", "--physical", &server.revision().await.to_string()]).await;
    server.ctl(&["defrag"]).await;
    node.toggle([2]);
    scheduler.sees(true, 2).await;
    server.ctl(&["alarm", "disarm"]).await;
    stored(&server, 2).await;
    until("the scheduler has gone back to etcd", async || node.readers() == 1).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn connection_that_swallows_everything_is_given_up() {
    let (server, node) = (Server::start(1).await, Node::start().await);
    let (_registered, scheduler) = (node.register(&server), Scheduler::start(&server));
    scheduler.sees(true, 0).await;
    server.freeze(true);
    node.toggle([1]);
    scheduler.sees(true, 1).await;
    server.freeze(false);
    stored(&server, 1).await;
    until("the scheduler has gone back to etcd", async || node.readers() == 1).await;
    node.toggle([2]);
    scheduler.sees(true, 2).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn any_one_of_three_members_may_die() {
    let (mut server, node) = (Server::start(3).await, Node::start().await);
    let _registered = node.register(&server);
    for (member, number) in (0..3).zip(0..) {
        server.kill(member);
        node.toggle([number]);
        Scheduler::start(&server).sees(true, u64::from(number) + 1).await;
        server.revive().await;
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn compaction_and_deletion_lose_nothing() {
    let (server, node) = (Server::start(1).await, Node::start().await);
    let (_registered, scheduler) = (node.register(&server), Scheduler::start(&server));
    for number in 0..2 {
        node.toggle([number]);
        scheduler.sees(true, u64::from(number) + 1).await;
    }
    server.ctl(&["put", "other", "key"]).await;
    server.ctl(&["compact", &server.revision().await.to_string()]).await;
    let mut behind = server.connect().await.watch("/aenv/", 1).await.unwrap();
    until_error(&mut behind).await;

    server.ctl(&["del", "--prefix", "/aenv/"]).await;
    let is_rebuilt = async || {
        assert!(scheduler.binds(0));
        server.list(BINDINGS).await.len() == 2 && node.readers() == 1
    };
    until("the node has written its keys again", is_rebuilt).await;
    node.toggle([2]);
    scheduler.sees(true, 3).await;
}

async fn until_error(watch: &mut super::client::Watch) {
    loop {
        match watch.next().await {
            Ok(events) => assert!(events.is_empty()),
            Err(error) => return assert!(matches!(error, EtcdError::WatchEnded(_)), "{error}"),
        }
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn two_writers_of_one_node_leave_a_true_copy() {
    let (server, node) = (Server::start(1).await, Node::start().await);
    let (old, _new, scheduler) = (node.register(&server), node.register(&server), Scheduler::start(&server));
    for round in 1..6 {
        node.toggle(round * 10 - 5..round * 10 + 10);
        until("the round has arrived", async || scheduler.binds(round * 10 + 9)).await;
    }
    drop(old);
    scheduler.sees(true, 35).await;
    stored(&server, 35).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn brief_sandboxes_share_a_write_that_tells_of_their_end() {
    let (server, node) = (Server::start(1).await, Node::start().await);
    let (_registered, scheduler) = (node.register(&server), Scheduler::start(&server));
    scheduler.sees(true, 0).await;
    let before = server.revision().await;
    node.toggle((0..50).chain(0..51));
    scheduler.sees(true, 1).await;
    assert_eq!(server.revision().await, before + 1);
    let head = decode::<Head>(&server.list("nodes/n1/").await[0].value).unwrap();
    assert_eq!(head.removed.len(), 50);
}

#[tokio::test]
#[ignore = "slow"]
async fn only_a_drained_and_empty_node_retires() {
    let (server, node) = (Server::start(1).await, Node::start().await);
    node.toggle([1]);
    node.drain();
    let ((registration, running), scheduler) = (node.register(&server), Scheduler::start(&server));
    scheduler.sees(true, 1).await;
    drop(running);
    registration.retire().await;
    stored(&server, 1).await;

    node.toggle([1]);
    let (registration, running) = node.register(&server);
    scheduler.sees(true, 0).await;
    drop(running);
    let before = server.revision().await;
    let (successor, running) = node.register(&server);
    until("the successor has registered", async || server.revision().await > before).await;
    registration.retire().await;
    assert_eq!(server.list("").await.len(), 2, "a predecessor removes nothing");
    drop(running);
    successor.retire().await;
    assert_eq!(server.list("").await, []);
    until("the scheduler has forgotten the node", async || scheduler.view().is_none()).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn newer_values_are_left_alone() {
    let (server, node) = (Server::start(1).await, Node::start().await);
    let binding = format!("/aenv/{BINDINGS}{}", sandbox(9));
    server.ctl(&["put", &binding, NEWER]).await;
    server.ctl(&["put", "/aenv/nodes/n2/head", NEWER]).await;
    node.toggle([1]);
    let (_registered, scheduler) = (node.register(&server), Scheduler::start(&server));
    scheduler.sees(true, 1).await;
    assert_eq!(server.ctl(&["get", "--print-value-only", &binding]).await.trim(), NEWER);

    server.ctl(&["put", "/aenv/nodes/n1/head", NEWER]).await;
    node.toggle([2]);
    scheduler.sees(true, 2).await;
    until("the lease has lapsed", async || server.list("nodes/n1/").await.len() == 3).await;
    assert_eq!(server.list("nodes/n1/").await[0].value, NEWER.as_bytes());
    assert_eq!(scheduler.view(), Some((true, 2)));
}
