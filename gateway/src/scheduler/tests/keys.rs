//! Requests with an idempotency key.

use futures_util::future::join_all;

use super::*;
use crate::scheduler::claims::weight;

fn keyed(key: &str, prefer: &str) -> Want {
    Want { key: Some(key.into()), prefer: Some(prefer.into()), ..one() }
}

/// A key whose first keeper is the node `first`, and not `other`.
fn kept_by(first: &str, other: &str) -> String {
    (0..).map(id).find(|key| weight(key, first) < weight(key, other)).unwrap()
}

#[tokio::test]
async fn racing_schedulers_send_one_key_to_one_node() {
    let (a, b) = (node("a", 99).await, node("b", 99).await);
    let rigs = [(Rig::new(&[&a, &b]), "a"), (Rig::new(&[&a, &b]), "b")];
    for key in (0..10).map(id) {
        let placed = join_all(rigs.iter().map(|(rig, node)| rig.scheduler.schedule(keyed(&key, node)))).await;
        assert_eq!(placed.into_iter().map(|it| chosen(it).unwrap()).collect::<BTreeSet<_>>().len(), 1);
    }
}

#[tokio::test]
async fn repeated_key_goes_to_its_node_though_that_is_full_and_draining() {
    let a = node("a", 1).await;
    let rig = Rig::new(&[&a]);
    let first = rig.scheduler.schedule(keyed("old", "a")).await.unwrap();
    a.shared.books.lock().status.draining = true;
    a.change(vec![id(1)], vec![]);
    rig.scheduler.settle(first.reservation, vec![(id(1), a.address().clone())]);
    until(|| rig.fleet.nodes()[0].status.draining).await;
    assert_eq!(chosen(rig.scheduler.schedule(keyed("old", "a")).await), Ok("a".into()));
    assert_eq!(chosen(rig.scheduler.schedule(keyed("new", "a")).await), Err(SchedulerError::NoRoom));

    // A key that found no room is not used up.
    let b = node("b", 1).await;
    rig.list(&[&a, &b]);
    rig.sees_alive(&["a", "b"]).await;
    assert_eq!(chosen(rig.scheduler.schedule(keyed("new", "a")).await), Ok("b".into()));
}

#[tokio::test]
async fn key_stays_with_a_dead_node_that_also_kept_its_claim() {
    let (a, b) = (mortal("a", 9).await, node("b", 9).await);
    let (rig, key) = (Rig::new(&[&a, &b]), kept_by("a", "b"));
    assert_eq!(chosen(rig.scheduler.schedule(keyed(&key, "a")).await), Ok("a".into()));
    a.stop().await;
    rig.sees_alive(&["b"]).await;
    assert_eq!(chosen(rig.scheduler.schedule(keyed(&key, "b")).await), unreachable("a"));
}

#[tokio::test]
async fn key_outlasts_the_arrival_of_a_new_keeper() {
    let (a, b) = (node("a", 9).await, node("b", 9).await);
    let (rig, key) = (Rig::new(&[&a]), kept_by("b", "a"));
    assert_eq!(chosen(rig.scheduler.schedule(keyed(&key, "a")).await), Ok("a".into()));
    rig.list(&[&a, &b]);
    rig.sees_alive(&["a", "b"]).await;
    assert_eq!(chosen(rig.scheduler.schedule(keyed(&key, "b")).await), Ok("a".into()));
}

#[tokio::test]
async fn key_leaves_only_a_node_that_refused_it() {
    let (a, b) = (node("a", 9).await, node("b", 9).await);
    let rig = Rig::new(&[&a, &b]);
    let place = async |want| chosen(rig.scheduler.schedule(want).await);
    let spent = Vec::from_iter(rig.scheduler.schedule(keyed("k", "a")).await.unwrap().claim);
    let refused = || Want { refused: vec!["a".into()], spent: spent.clone(), ..keyed("k", "a") };
    assert_eq!(place(Want { avoid: vec!["a".into()], ..keyed("k", "a") }).await, unreachable("a"));
    assert_eq!(place(refused()).await, Ok("b".into()));
    let second = rig.scheduler.schedule(keyed("k", "a")).await.unwrap();
    assert_eq!(second.shares[0].to.node, "b");

    // Once the key is back, the old refusal says nothing about what the node has served since.
    let back = Want { refused: vec!["b".into()], spent: Vec::from_iter(second.claim), ..keyed("k", "a") };
    assert_eq!(place(back).await, Ok("a".into()));
    assert_eq!(place(refused()).await, Ok("a".into()));
}
