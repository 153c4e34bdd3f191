//! What calls cost, in requests.

use std::{collections::BTreeSet, sync::Arc};

use tokio::sync::{Notify, watch};

use super::{
    gate::Verdict,
    site::{Site, gate, hold},
};
use crate::repository::{Key, Repository};

/// What a node does every 30 s, and soon after a change. Returns its requests.
async fn sweep(node: &Repository, snapshots: &[&str], layers: &[&str]) -> Vec<String> {
    gate(node).take_log();
    node.withdrawn().await.unwrap();
    hold(node, snapshots, layers).await;
    if node.may_have_garbage() {
        node.collect().await.unwrap();
    }
    gate(node).take_log()
}

#[tokio::test]
async fn commits_finds_and_withdrawals_write_no_key_twice() {
    let site = Site::directory();
    let a = site.node("a").await;
    for step in 0..5 {
        a.commit(&site.named(&format!("s{step}"), step, &["base", &step.to_string()])).await.unwrap();
        a.find(Key::Name("app:v1")).await.unwrap().unwrap();
        if step > 0 {
            a.withdraw(&format!("s{}", step - 1)).await.unwrap();
        }
    }
    let mut written = BTreeSet::new();
    for request in gate(&a).take_log() {
        assert!(!request.starts_with("write ") || written.insert(request.clone()), "{request}");
        assert!(!request.starts_with("delete nodes/"), "{request}");
    }
    assert!(written.contains("write withdrawn/s0"));
}

#[tokio::test]
async fn a_node_that_lets_go_of_nothing_lists_no_snapshot_and_no_layer() {
    let site = Site::directory();
    let (a, b) = (site.node("a").await, site.node("b").await);
    assert!(sweep(&a, &[], &[]).await.contains(&"list snapshots".into()), "an earlier run may have");
    b.commit(&site.record("theirs", &["theirs"])).await.unwrap();
    assert_eq!(sweep(&a, &[], &[]).await, ["list condemned", "list withdrawn"]);

    a.commit(&site.record("own", &["own"])).await.unwrap();
    a.find(Key::Id("theirs")).await.unwrap().unwrap();
    let requests = sweep(&a, &["own", "theirs"], &["theirs"]).await;
    assert_eq!(requests.iter().filter(|it| it.starts_with("list ")).count(), 2, "{requests:?}");
    assert_eq!(sweep(&a, &["own", "theirs"], &["theirs"]).await, ["list condemned", "list withdrawn"]);
}

#[tokio::test]
async fn the_last_node_to_let_go_collects() {
    let site = Site::directory();
    let (a, b) = (site.node("a").await, site.node("b").await);
    for id in ["held", "found", "unseen"] {
        a.commit(&site.record(id, &[id])).await.unwrap();
    }
    let found = b.find(Key::Id("found")).await.unwrap();
    sweep(&a, &[], &[]).await;
    sweep(&b, &[], &["held"]).await;
    for id in ["held", "found", "unseen"] {
        a.withdraw(id).await.unwrap();
    }
    sweep(&a, &[], &[]).await;
    assert_eq!(a.usage().await.unwrap().layers, 2);
    sweep(&b, &[], &[]).await;
    assert_eq!(a.usage().await.unwrap().layers, 1);

    drop(found);
    gate(&b).set(|it| std::future::ready(if it == "list names" { Verdict::Refuse } else { Verdict::Pass }));
    hold(&b, &[], &[]).await;
    b.collect().await.unwrap_err();
    gate(&b).open();
    sweep(&b, &[], &[]).await;
    site.assert_holds_only(&[], &[]).await;
}

/// The collector stands still in each of the requests that grow with the repository.
#[tokio::test]
async fn a_commit_of_a_condemned_layer_waits_for_no_listing_of_the_repository() {
    for stop in 0..5 {
        let site = Site::directory();
        let (a, b) = (site.node("a").await, site.node("b").await);
        a.commit(&site.record("gone", &["shared"])).await.unwrap();
        a.withdraw("gone").await.unwrap();
        hold(&a, &[], &[]).await;

        let (arrived, resume) = (Arc::new(Notify::new()), watch::Sender::new(false));
        let (shared, listings) = ((arrived.clone(), resume.clone()), parking_lot::Mutex::new(0..));
        gate(&b).set(move |request| {
            let grows = ["list snapshots", "list names", "list layers/sha256"].contains(&request);
            let (stops, (arrived, resume)) = (grows && listings.lock().next() == Some(stop), shared.clone());
            async move {
                if stops {
                    arrived.notify_one();
                    resume.subscribe().wait_for(|it| *it).await.unwrap();
                }
                Verdict::Pass
            }
        });
        // It looks once after each of its two pins, and would wait by looking again.
        let looks = parking_lot::Mutex::new(1..);
        gate(&a).set(move |request| {
            let waits = request == "list condemned" && looks.lock().next() > Some(2);
            std::future::ready(if waits { Verdict::Refuse } else { Verdict::Pass })
        });
        let commit = async {
            arrived.notified().await;
            a.commit(&site.record("new", &["shared"])).await.unwrap();
            resume.send_replace(true);
        };
        tokio::join!(commit, b.collect()).1.unwrap();
        assert_eq!(site.look_up(&b, Key::Id("new")).await.unwrap(), ["shared"]);
    }
}
