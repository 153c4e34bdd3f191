//! A node is killed at each request of each call: that request may land, and no later one does.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::{
    gate::Verdict,
    site::{Site, digest, gate, hold, owner, tidy},
};
use crate::repository::{Holdings, Key, Repository};

#[derive(Clone, Copy, Debug)]
pub(super) enum Call {
    Commit,
    Withdraw,
    Collect,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    /// The node starts again.
    Kill,
    /// One request is refused, and the same run goes on.
    Refusal,
    /// One request lands without an answer, and the same run goes on.
    LostReply,
}

fn inject(node: &Repository, fault: Fault, step: usize) {
    let count = AtomicUsize::new(0);
    gate(node).take_log();
    gate(node).set(move |_| {
        std::future::ready(match (count.fetch_add(1, Ordering::Relaxed).cmp(&step), fault) {
            (std::cmp::Ordering::Equal, Fault::Kill | Fault::LostReply) => Verdict::LoseReply,
            (std::cmp::Ordering::Equal, Fault::Refusal) | (std::cmp::Ordering::Greater, Fault::Kill) => {
                Verdict::Refuse
            }
            _ => Verdict::Pass,
        })
    });
}

/// Returns whether the call got as far as `step`.
pub(super) async fn fail_at(site: &Site, call: Call, fault: Fault, step: usize) -> bool {
    println!("{call:?} with {fault:?} at {step}");
    let a = site.node("a").await;
    a.commit(&site.record("kept", &["base"])).await.unwrap();
    a.commit(&site.named("old", 1, &["base", "old"])).await.unwrap();
    let new = site.named("new", 2, &["base", "new"]);
    if let Call::Collect = call {
        a.withdraw("old").await.unwrap();
        site.store.put("snapshots/dead/vmstate", "debris".into()).await.unwrap();
    }
    hold(&a, &[], &[]).await;

    inject(&a, fault, step);
    let outcome = match call {
        Call::Commit => a.commit(&new).await,
        Call::Withdraw => a.withdraw("old").await,
        Call::Collect => a.collect().await.map(drop),
    };
    let was_reached = gate(&a).take_log().len() > step;
    assert_eq!(outcome.is_err(), was_reached, "{outcome:?}");
    gate(&a).open();
    let a = if let Fault::Kill = fault { site.node("a").await } else { a };

    // Each snapshot is whole or absent, and tidying changes nothing that a reader sees.
    let before = owner(&a).await;
    tidy(&a).await;
    match (call, before.as_deref()) {
        (Call::Commit, Some(id)) | (Call::Withdraw, Some(id @ "old")) => {
            assert!(outcome.is_err() || id == "new");
            assert_eq!(site.look_up(&a, Key::Name("app:v1")).await.unwrap(), ["base", id]);
            site.assert_holds_only(&["kept", id], &["base", id]).await;
        }
        (Call::Withdraw | Call::Collect, None) => site.assert_holds_only(&["kept"], &["base"]).await,
        other => panic!("{other:?}"),
    }
    assert_eq!(site.look_up(&a, Key::Id("kept")).await.unwrap(), ["base"]);

    a.commit(&new).await.unwrap();
    tidy(&a).await;
    assert_eq!(site.look_up(&a, Key::Name("app:v1")).await.unwrap(), ["base", "new"]);
    site.assert_holds_only(&["kept", "new"], &["base", "new"]).await;
    was_reached
}

async fn fail_at_every_step(call: Call) {
    for fault in [Fault::Kill, Fault::Refusal, Fault::LostReply] {
        let mut step = 0;
        while fail_at(&Site::directory(), call, fault, step).await {
            step += 1;
        }
        assert!(step > 4);
    }
}

#[tokio::test]
async fn a_commit_that_is_cut_short_loses_nothing_and_leaves_nothing() {
    fail_at_every_step(Call::Commit).await;
}

#[tokio::test]
async fn a_withdrawal_that_is_cut_short_loses_nothing_and_leaves_nothing() {
    fail_at_every_step(Call::Withdraw).await;
}

#[tokio::test]
async fn a_collection_that_is_cut_short_loses_nothing_and_leaves_nothing() {
    fail_at_every_step(Call::Collect).await;
}

#[tokio::test]
async fn a_hold_that_is_cut_short_loses_no_pin_and_leaves_none() {
    for fault in [Fault::Kill, Fault::Refusal, Fault::LostReply] {
        for step in 0.. {
            let site = Site::directory();
            let (a, b) = (site.node("a").await, site.node("b").await);
            a.commit(&site.record("s", &["layer"])).await.unwrap();
            a.withdraw("s").await.unwrap();
            inject(&a, fault, step);
            let holdings = Holdings { layers: [digest("layer")].into(), ..Holdings::default() };
            let outcome = a.hold(|| Ok(holdings)).await;
            gate(&a).open();
            assert_eq!(tidy(&b).await, 0);
            let a = if let Fault::Kill = fault { site.node("a").await } else { a };
            assert_eq!(tidy(&a).await, 1);
            assert_eq!(site.keys("nodes/a").await, ["active.json", "held.json"]);
            if outcome.is_ok() {
                assert!(step > 1);
                break;
            }
        }
    }
}

#[tokio::test]
async fn a_first_start_that_is_cut_short_can_be_repeated() {
    for step in 0.. {
        let site = Site::directory();
        let a = Repository::new(&site.settings, "a").unwrap();
        inject(&a, Fault::Kill, step);
        let outcome = a.recover().await;
        let id = site.node("a").await.recover().await.unwrap();
        site.assert_holds_only(&[], &[]).await;
        if let Ok(first) = outcome {
            return assert_eq!(first, id);
        }
    }
}

#[tokio::test]
async fn a_name_does_not_fall_back_to_a_snapshot_that_a_killed_commit_displaced() {
    let site = Site::directory();
    let (a, b) = (site.node("a").await, site.node("b").await);
    a.commit(&site.named("old", 1, &["old"])).await.unwrap();
    gate(&a).set(|request| {
        std::future::ready(if request == "write withdrawn/old" { Verdict::Refuse } else { Verdict::Pass })
    });
    a.commit(&site.named("new", 2, &["new"])).await.unwrap_err();
    assert_eq!(owner(&b).await.unwrap(), "new");
    b.withdraw("new").await.unwrap();
    assert_eq!(owner(&b).await, None);
}
