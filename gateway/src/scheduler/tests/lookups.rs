//! Lookups that miss the bindings.

use aenv_protocol::cluster::{Feed, Owned, Whereabouts};
use futures_util::future::join_all;

use super::*;
use crate::scheduler::lookup::{MOST_ROUNDS, RUNNING_ROUNDS};

fn questions(node: &SimulatedNode) -> usize {
    node.shared.books.lock().questions
}

fn here(epoch: u64) -> Whereabouts {
    Whereabouts::Here { epoch, paused: false, memory_mib: 1, platform: None }
}

#[tokio::test]
async fn sandbox_ahead_of_the_feed_is_found_in_one_round_however_many_ask() {
    let (a, b) = (node("a", 9).await, node("b", 9).await);
    b.shared.books.lock().unfed.insert(id(1), here(0));
    a.shared.stalled.send_replace(true);
    let (rig, sandbox) = (Rig::new(&[&a, &b]), id(1));
    let found = join_all((0..50).map(|_| rig.finds(&sandbox))).await;
    assert_eq!(found, vec![Ok("b".into()); 50]);
    assert_eq!((rig.finds(&sandbox).await, questions(&b)), (Ok("b".into()), 1));
}

#[tokio::test]
async fn text_that_is_no_id_is_denied_without_asking() {
    let a = node("a", 9).await;
    let rig = Rig::new(&[&a]);
    for text in ["", "../status", "a?b", &"f".repeat(100_000)] {
        assert_eq!(rig.finds(text).await, Err(SchedulerError::NotFound));
    }
    assert_eq!(questions(&a), 0);
}

#[tokio::test]
async fn while_a_node_is_silent_only_an_ended_sandbox_is_denied() {
    let (a, b) = (node("a", 9).await, mortal("b", 9).await);
    a.change(vec![id(1), id(2)], vec![]);
    let rig = Rig::new(&[&a, &b]);
    assert_eq!(rig.finds(&id(3)).await, Err(SchedulerError::NotFound));
    b.stop().await;
    let removed = [1, 2].map(|number| Owned { id: id(number), epoch: 0 }).into();
    a.tell(Feed { removed, released: vec![id(2)], ..Feed::default() });
    until(|| rig.fleet.owns_nothing("a")).await;
    assert_eq!(rig.finds(&id(1)).await, Err(SchedulerError::NotFound));
    assert_eq!([rig.finds(&id(2)).await, rig.finds(&id(3)).await], [unreachable("b"), unreachable("b")]);
}

#[tokio::test]
async fn listed_url_that_never_answered_may_own_anything() {
    let (a, down) = (node("a", 9).await, mortal("down", 9).await);
    let (rig, url) = (Rig::new(&[&a, &down]), down.address().url.clone());
    down.stop().await;
    assert_eq!(rig.finds(&id(1)).await, unreachable(&url));
    assert_eq!(chosen(rig.scheduler.schedule(one()).await), Ok("a".into()));
}

#[tokio::test]
async fn node_whose_lease_lapsed_is_still_asked() {
    let a = node("a", 9).await;
    a.shared.books.lock().unfed.insert(id(1), here(0));
    let rig = Rig::new(&[&a]);
    rig.scheduler.nodes().await.unwrap();
    rig.fleet.set_alive("a", false);
    // Its deadline is short, and a busy machine can miss it.
    let mut found = unreachable("a");
    for _ in 0..50 {
        found = if found.is_ok() { found } else { rig.finds(&id(1)).await };
    }
    assert_eq!(found, Ok("a".into()));
}

#[tokio::test]
async fn leaving_sandbox_is_at_its_new_owner() {
    let (a, b) = (node("a", 9).await, node("b", 9).await);
    a.change(vec![id(1)], vec![]);
    a.shared.books.lock().unfed.insert(id(1), Whereabouts::Leaving { epoch: 1, to: b.address().clone() });
    let rig = Rig::new(&[&a, &b]);
    assert_eq!(rig.finds(&id(1)).await, Ok("a".into()));
    assert_eq!(rig.scheduler.lookup(&id(1), Some("a")).await.as_ref(), Ok(b.address()));
    assert_eq!(rig.finds(&id(1)).await, Ok("b".into()));
}

#[tokio::test]
async fn flood_of_unknown_ids_is_bounded_and_delays_no_known_one() {
    let a = node("a", 9).await;
    a.change(vec![id(0)], vec![]);
    a.shared.stalled.send_replace(true);
    let rig = Rig::new(&[&a]);
    rig.scheduler.nodes().await.unwrap();
    let flood = join_all((1..=MOST_ROUNDS as u128).map(async |number| rig.finds(&id(number)).await));
    let meanwhile = async {
        until(|| questions(&a) >= RUNNING_ROUNDS).await;
        assert_eq!(questions(&a), RUNNING_ROUNDS);
        assert!(matches!(rig.finds(&id(u128::MAX)).await, Err(SchedulerError::Unavailable(_))));
        assert_eq!(rig.finds(&id(0)).await, Ok("a".into()));
    };
    tokio::select! {
        _ = flood => panic!("the node has answered nothing"),
        () = meanwhile => {}
    }
}
