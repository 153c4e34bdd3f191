//! Two nodes at once: one stopped at each of its requests while the other acts, and seeded orders.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{
    gate::Verdict,
    site::{Site, digest, gate, hold, owner, tidy},
};
use crate::repository::{Holdings, Key, Repository, RepositoryError, layout};

/// Runs `first` on `a` up to its request number `step`; then `second` on `b` until it ends or waits
/// for a collector; then both to their ends. Returns whether `first` got that far, and the results.
async fn interleave<A, B>(
    step: usize,
    (a, first): (&Repository, impl Future<Output = A>),
    (b, second): (&Repository, impl Future<Output = B>),
) -> (bool, A, B) {
    let (count, arrived, resume) =
        (Arc::new(AtomicUsize::new(0)), Arc::new(Notify::new()), watch::Sender::new(false));
    let shared = (count.clone(), arrived.clone(), resume.clone());
    gate(a).set(move |_| {
        let (count, arrived, resume) = shared.clone();
        async move {
            if count.fetch_add(1, Ordering::Relaxed) == step {
                arrived.notify_one();
                resume.subscribe().wait_for(|it| *it).await.unwrap();
            }
            Verdict::Pass
        }
    });
    let (polls, waiting) = (AtomicUsize::new(0), resume.clone());
    gate(b).set(move |request| {
        if request != "list condemned" {
            polls.store(0, Ordering::Relaxed);
        } else if polls.fetch_add(1, Ordering::Relaxed) > 0 {
            waiting.send_replace(true);
        }
        std::future::ready(Verdict::Pass)
    });
    let first = async { (first.await, arrived.notify_one()).0 };
    let second = async {
        arrived.notified().await;
        (second.await, resume.send_replace(true)).0
    };
    let (first, second) = tokio::join!(first, second);
    gate(a).open();
    gate(b).open();
    (count.load(Ordering::Relaxed) > step, first, second)
}

/// Tries every step of each node in turn.
macro_rules! at_every_step {
    ($site:ident, $a:ident, $b:ident, $prepare:expr, $first:expr, $second:expr, $results:pat => $check:expr) => {
        for is_swapped in [false, true] {
            for step in 0.. {
                println!("step {step}, swapped: {is_swapped}");
                let $site = Site::directory();
                let ($a, $b) = ($site.node("a").await, $site.node("b").await);
                $prepare;
                let (first, second) = ((&$a, async { $first }), (&$b, async { $second }));
                let (was_reached, $results) = if is_swapped {
                    let (was_reached, second, first) = interleave(step, second, first).await;
                    (was_reached, (first, second))
                } else {
                    let (was_reached, first, second) = interleave(step, first, second).await;
                    (was_reached, (first, second))
                };
                $check;
                if !was_reached {
                    break;
                }
            }
        }
    };
}

#[tokio::test]
async fn a_collection_never_takes_what_a_commit_counts_on() {
    at_every_step!(site, a, b,
        {
            a.commit(&site.record("gone", &["shared"])).await.unwrap();
            a.withdraw("gone").await.unwrap();
            // As an earlier attempt at the commit would have left it.
            site.store.put("snapshots/new/vmstate", "state of new".into()).await.unwrap();
            hold(&a, &[], &[]).await
        },
        {
            a.commit(&site.record("new", &["shared", "own"])).await.unwrap();
            hold(&a, &[], &[]).await
        },
        b.collect().await.unwrap(),
        _ => assert_eq!(site.look_up(&b, Key::Id("new")).await.unwrap(), ["shared", "own"])
    );
}

#[tokio::test]
async fn a_collector_whose_draft_has_lapsed_deletes_nothing() {
    let site = Site::directory();
    let (a, b) = (site.node("a").await, site.node("b").await);
    a.commit(&site.record("gone", &["shared"])).await.unwrap();
    a.withdraw("gone").await.unwrap();
    hold(&a, &[], &[]).await;
    *a.0.leases.length.lock() = Duration::ZERO;
    // The commit comes just too late for the survey.
    let (record, listings) = (site.record("new", &["shared"]), AtomicUsize::new(0));
    gate(&b).set(move |request| {
        let is_late = request == "list names" && listings.fetch_add(1, Ordering::Relaxed) == 1;
        let (a, record) = (a.clone(), record.clone());
        async move {
            if is_late {
                a.commit(&record).await.unwrap();
                hold(&a, &[], &[]).await;
            }
            Verdict::Pass
        }
    });
    assert!(matches!(b.collect().await, Err(RepositoryError::Slow)));
    assert_eq!(site.look_up(&b, Key::Id("new")).await.unwrap(), ["shared"]);
}

#[tokio::test]
async fn a_restart_does_not_hide_a_commit_from_a_collection() {
    at_every_step!(site, a, b,
        {
            a.commit(&site.record("gone", &["shared"])).await.unwrap();
            a.withdraw("gone").await.unwrap();
            hold(&a, &[], &[]).await
        },
        {
            a.commit(&site.record("new", &["shared"])).await.unwrap();
            hold(&site.node("a").await, &[], &[]).await
        },
        b.collect().await.unwrap(),
        _ => assert_eq!(site.look_up(&b, Key::Id("new")).await.unwrap(), ["shared"])
    );
}

#[tokio::test]
async fn a_collection_sees_a_pin_on_its_way_into_what_the_node_holds() {
    at_every_step!(site, a, b,
        {
            b.commit(&site.record("s", &["layer"])).await.unwrap();
            a.find(Key::Id("s")).await.unwrap().unwrap();
            b.withdraw("s").await.unwrap();
            hold(&b, &[], &[]).await
        },
        hold(&a, &[], &["layer"]).await,
        b.collect().await.unwrap(),
        _ => assert_eq!(b.usage().await.unwrap().layers, 1)
    );
}

#[tokio::test]
async fn what_is_found_stays_readable_whenever_it_is_withdrawn() {
    at_every_step!(site, a, b,
        {
            b.commit(&site.record("s", &["layer"])).await.unwrap();
            hold(&b, &[], &[]).await
        },
        {
            let pointer = a.pointers("s").await.unwrap().map(|it| it.record.chains["disk0"][0].clone());
            if pointer.is_some() {
                hold(&a, &["s"], &["layer"]).await;
            }
            pointer
        },
        {
            b.withdraw("s").await.unwrap();
            b.collect().await.unwrap()
        },
        (pointer, _) => if let Some(pointer) = pointer {
            assert_eq!(site.read(&pointer).await, b"layer");
            assert!(a.is_withdrawn("s").await.unwrap(), "its holder has to learn of the deletion");
        }
    );
}

#[tokio::test]
async fn a_withdrawal_wins_over_a_commit_that_is_under_way() {
    at_every_step!(site, a, b,
        hold(&a, &["s"], &[]).await,
        a.commit(&site.named("s", 1, &["layer"])).await,
        {
            b.withdraw("s").await.unwrap();
            b.collect().await.unwrap()
        },
        (outcome, _) => {
            assert!(matches!(outcome, Ok(()) | Err(RepositoryError::Withdrawn { .. })), "{outcome:?}");
            assert_eq!(owner(&a).await, None);
            tidy(&a).await;
            site.assert_holds_only(&[], &[]).await
        }
    );
}

#[tokio::test]
async fn the_newer_of_two_commits_gets_the_name() {
    at_every_step!(site, a, b, {},
        a.commit(&site.named("older", 1, &["older"])).await,
        b.commit(&site.named("newer", 2, &["newer"])).await.unwrap(),
        _ => {
            assert_eq!(owner(&a).await.unwrap(), "newer");
            assert!(a.is_withdrawn("older").await.unwrap())
        }
    );
}

#[tokio::test]
async fn a_name_is_never_free_while_it_changes_hands() {
    at_every_step!(site, a, b,
        b.commit(&site.named("older", 1, &["older"])).await.unwrap(),
        site.look_up(&a, Key::Name("app:v1")).await,
        {
            b.commit(&site.named("newer", 2, &["newer"])).await.unwrap();
            tidy(&b).await
        },
        (contents, _) => assert!(contents.is_some())
    );
}

#[tokio::test]
async fn a_dead_collectors_list_holds_up_only_its_layers_and_lapses() {
    let site = Site::directory();
    let a = site.node("a").await;
    let list = Holdings { layers: [digest("condemned")].into(), ..Holdings::default() };
    site.store.write("condemned/dead.1", &list).await.unwrap();
    a.commit(&site.record("other", &["free"])).await.unwrap();
    assert_eq!(site.keys(layout::CONDEMNED).await, ["dead.1"]);

    *a.0.leases.length.lock() = Duration::from_millis(100);
    a.commit(&site.record("s", &["condemned"])).await.unwrap();
    site.assert_holds_only(&["other", "s"], &["free", "condemned"]).await;
}

#[tokio::test]
async fn a_collector_that_is_late_in_its_lease_deletes_nothing() {
    let site = Site::directory();
    let a = site.node("a").await;
    a.commit(&site.record("s", &["layer"])).await.unwrap();
    a.withdraw("s").await.unwrap();
    hold(&a, &[], &[]).await;
    *a.0.leases.length.lock() = Duration::ZERO;
    assert!(matches!(a.collect().await, Err(RepositoryError::Slow)));
    site.assert_holds_only(&[], &["layer"]).await;
}

/// Each node commits, finds, withdraws and collects over the same three layers. The seed chooses the
/// calls and a delay before each request.
pub(super) async fn shuffle(site: &Site, seed: u64) {
    println!("seed {seed}");
    let nodes = [site.node("a").await, site.node("b").await];
    let run = async |side: usize| {
        let (node, mut rng) = (&nodes[side], fastrand::Rng::with_seed(seed * 2 + side as u64));
        let delays = Mutex::new(rng.fork());
        gate(node).set(move |_| {
            let millis = delays.lock().u64(..40).saturating_sub(35);
            async move {
                if millis > 0 {
                    tokio::time::sleep(Duration::from_millis(millis)).await;
                }
                Verdict::Pass
            }
        });
        for round in 0..4 {
            let (id, layers) =
                (format!("s{side}-{round}"), [["x", "y"], ["y", "z"], ["z", "x"]][rng.usize(..3)]);
            node.commit(&site.record(&id, &layers)).await.unwrap();
            hold(node, &[], &[]).await;
            let theirs = node.find(Key::Id(&format!("s{}-{round}", 1 - side))).await.unwrap();
            if rng.bool() {
                node.collect().await.unwrap();
            }
            assert_eq!(site.look_up(node, Key::Id(&id)).await.unwrap(), layers);
            node.withdraw(&id).await.unwrap();
            tidy(node).await;
            if let Some(found) = theirs {
                assert_eq!(site.contents(&found).await.len(), 2);
            }
        }
        hold(node, &[], &[]).await;
    };
    tokio::join!(run(0), run(1));
    // Some of its pins may have had to outlast the other's collection.
    hold(&nodes[1], &[], &[]).await;
    tidy(&nodes[0]).await;
    site.assert_holds_only(&[], &[]).await;
}

#[tokio::test]
async fn two_busy_nodes_lose_nothing_and_leave_nothing() {
    futures_util::future::join_all((0..16).map(async |seed| shuffle(&Site::directory(), seed).await)).await;
}
