//! Nodes that start, stop and change places.

use futures_util::future::join_all;

use super::*;

#[tokio::test]
async fn scheduler_that_has_just_started_waits_to_hear_from_its_nodes() {
    let (full, other) = (node("full", 0).await, node("other", 2).await);
    other.change(vec![id(1)], vec![]);
    let rig = Rig::new(&[]);
    let sandbox = id(1);
    let (placed, found, ()) = tokio::join!(biased; rig.scheduler.schedule(one()), rig.finds(&sandbox), async { rig.list(&[&full, &other]) });
    assert_eq!((chosen(placed), found), (Ok("other".into()), Ok("other".into())));
}

#[tokio::test]
async fn burst_fills_every_node_and_overfills_none() {
    let nodes = [node("a", 3).await, node("b", 5).await];
    let rig = Rig::new(&[&nodes[0], &nodes[1]]);
    let create = async |number| {
        let Placement { mut shares, reservation, .. } = rig.scheduler.schedule(one()).await?;
        let to = shares.swap_remove(0).to;
        tokio::task::yield_now().await;
        nodes.iter().find(|node| *node.address() == to).unwrap().change(vec![id(number)], vec![]);
        rig.scheduler.settle(reservation, vec![(id(number), to.clone())]);
        Ok(to.node)
    };
    let outcomes = join_all((0..20).map(create)).await;
    let count = |outcome| outcomes.iter().filter(|it| **it == outcome).count();
    assert_eq!([Ok("a".into()), Ok("b".into()), Err(SchedulerError::NoRoom)].map(count), [3, 5, 12]);
}

#[tokio::test]
async fn silent_node_keeps_its_bindings_and_its_feed_goes_on_from_its_position() {
    let (a, b) = (mortal("a", 100).await, node("b", 9).await);
    a.change(vec![id(1)], vec![]);
    b.change(vec![id(2)], vec![]);
    let rig = Rig::new(&[&a, &b]);
    rig.sees_alive(&["a", "b"]).await;
    let (shared, socket) = (a.shared.clone(), socket(&a));
    a.stop().await;
    rig.sees_alive(&["b"]).await;
    assert_eq!(chosen(rig.scheduler.schedule(one()).await), Ok("b".into()));
    assert_eq!(rig.finds(&id(1)).await, Ok("a".into()));
    let a = SimulatedNode::serve(shared, &socket).await.unwrap();
    rig.sees_alive(&["a", "b"]).await;
    assert_eq!((a.shared.books.lock().resets, rig.fleet.nodes()[0].owned), (1, 1));
}

#[tokio::test]
async fn node_that_restarts_at_another_url_is_believed_there() {
    let old = mortal("a", 9).await;
    old.change(vec![id(1), id(2)], vec![]);
    let rig = Rig::new(&[&old]);
    rig.sees_alive(&["a"]).await;
    old.stop().await;
    let new = node("a", 9).await;
    new.change(vec![id(2)], vec![]);
    rig.list(&[&new]);
    until(|| rig.fleet.owner(&id(2)).as_ref() == Some(new.address())).await;
    rig.sees_alive(&["a"]).await;
    assert_eq!(rig.finds(&id(1)).await, Err(SchedulerError::NotFound));
}

#[tokio::test]
async fn other_node_at_an_old_url_does_not_speak_for_the_old_one() {
    let old = mortal("old", 9).await;
    old.change(vec![id(1)], vec![]);
    let (rig, socket) = (Rig::new(&[&old]), socket(&old));
    rig.sees_alive(&["old"]).await;
    old.stop().await;
    let _new = SimulatedNode::start_on("new", 9, &socket).await.unwrap();
    rig.sees_alive(&["new"]).await;
    assert_eq!(rig.finds(&id(1)).await, unreachable("old"));
}

#[tokio::test]
async fn second_url_with_one_id_stands_by_until_the_first_is_silent() {
    let (first, second) = (mortal("a", 9).await, node("a", 9).await);
    first.change(vec![id(1)], vec![]);
    let rig = Rig::new(&[&first]);
    rig.sees_alive(&["a"]).await;
    rig.list(&[&first, &second]);
    until(|| second.shared.books.lock().resets > 0 && rig.fleet.census.is_complete()).await;
    assert_eq!(rig.fleet.owner(&id(1)).as_ref(), Some(first.address()));
    assert_eq!(rig.finds(&id(2)).await, Err(SchedulerError::NotFound));
    first.stop().await;
    until(|| rig.fleet.nodes()[0].address == *second.address()).await;
}

#[tokio::test]
async fn unlisted_node_is_forgotten_only_if_it_owns_nothing() {
    let (owner, empty, stays) = (node("owner", 9).await, node("empty", 9).await, node("stays", 9).await);
    owner.change(vec![id(1)], vec![]);
    let rig = Rig::new(&[&owner, &empty, &stays]);
    rig.sees_alive(&["empty", "owner", "stays"]).await;
    rig.endpoints.send_replace(
        [Endpoint { url: stays.address().url.clone(), schedulable: false }].into_iter().collect(),
    );
    rig.sees_alive(&["stays"]).await;
    let known: Vec<_> = rig.fleet.nodes().into_iter().map(|it| (it.address.node, it.schedulable)).collect();
    assert_eq!(known, [("owner".into(), true), ("stays".into(), false)]);
    assert_eq!(rig.finds(&id(1)).await, Ok("owner".into()));
}
