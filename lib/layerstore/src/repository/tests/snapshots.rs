//! Commits, names, pins and tombstones, when nothing fails.

use std::{fs, path::PathBuf};

use aenv_oci::digest::CHUNK;

use super::site::{Site, digest, gate, hold, owner, tidy};
use crate::{
    Pointer,
    pointer::Origin,
    repository::{Blobs, Holdings, Key, Repository, RepositoryError, StoredSnapshot, layout},
};

super::on_both_backends! {
    another_node_reads_what_was_committed,
    a_name_points_at_the_newest_snapshot,
    pins_keep_the_layers_of_a_withdrawn_snapshot,
    a_withdrawn_snapshot_is_not_resurrected,
    a_pointer_is_committed_only_if_its_layer_is_there,
}

async fn another_node_reads_what_was_committed(site: &Site) {
    let (a, b) = (site.node("a").await, site.node("b").await);
    assert_eq!(a.recover().await.unwrap(), b.recover().await.unwrap());
    let mut rng = fastrand::Rng::with_seed(1);
    let memory: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(2 * CHUNK + 7).collect();
    let remote = Pointer::new(digest("far"), 3, Origin::Registry("registry.test/image".into()), None);
    let mut record = site.named("s", 5, &["base", "top", "base"]);
    record.chains.insert("memory".into(), vec![site.pointer(&remote), site.layer(&memory), site.layer("")]);
    record.files.insert("environment".into(), Vec::new());
    a.commit(&record).await.unwrap();
    a.commit(&record).await.unwrap();

    let found = b.find(Key::Name("app:v1")).await.unwrap().unwrap();
    assert_eq!(found.record, b.pointers("s").await.unwrap().unwrap().record);
    assert_eq!(site.contents(&found).await, ["base", "top", "base"]);
    let StoredSnapshot { name, created_at_ms, chains, description, files, .. } = found.record;
    assert_eq!((name, created_at_ms, description, files), (record.name, 5, record.description, record.files));
    assert_eq!(chains["memory"][0], remote);
    assert_eq!(site.read(&chains["memory"][1]).await, memory);
    let usage = b.usage().await.unwrap();
    assert_eq!((usage.snapshots, usage.layers), (1, 4));
    assert!((memory.len() as u64..memory.len() as u64 + 4096).contains(&usage.bytes));
    for key in [Key::Id("other"), Key::Name("app"), Key::Id("../s"), Key::Name("..")] {
        assert!(b.find(key).await.unwrap().is_none());
    }

    let blobs = Blobs::open(&site.settings).unwrap();
    assert_eq!(blobs.read_range(digest("base"), 1..3).await.unwrap(), "as");
    for (layer, range, problem) in
        [("far", 0..1, "missing"), ("base", 2..5, "ends before"), ("base", 4..5, "ends before")]
    {
        let error = blobs.read_range(digest(layer), range).await.unwrap_err();
        assert!(error.is_permanent() && error.to_string().contains(problem), "{error}");
    }
}

async fn a_name_points_at_the_newest_snapshot(site: &Site) {
    let (a, b) = (site.node("a").await, site.node("b").await);
    a.commit(&site.named("first", 9, &["1"])).await.unwrap();
    b.commit(&site.named("third", 100, &["3"])).await.unwrap();
    assert!(a.is_withdrawn("first").await.unwrap());
    let late = a.commit(&site.named("second", 20, &["2"])).await;
    assert!(matches!(late, Err(RepositoryError::Withdrawn { .. })), "{late:?}");
    a.withdraw("first").await.unwrap();
    assert_eq!(owner(&a).await.unwrap(), "third");
    assert_eq!(Vec::from_iter(b.withdrawn().await.unwrap()), ["first", "second"]);
    assert_eq!(tidy(&a).await, 2);
    site.assert_holds_only(&["third"], &["3"]).await;
    a.withdraw("third").await.unwrap();
    assert_eq!(owner(&b).await, None);
}

async fn pins_keep_the_layers_of_a_withdrawn_snapshot(site: &Site) {
    let (a, b) = (site.node("a").await, site.node("b").await);
    a.commit(&site.record("s", &["one", "two", "three"])).await.unwrap();
    let found = b.find(Key::Id("s")).await.unwrap().unwrap();
    a.withdraw("s").await.unwrap();
    assert_eq!(tidy(&a).await + tidy(&b).await, 0, "it is found");

    // Its pointers may have been written after the node listed its own.
    b.hold(move || {
        drop(found);
        Ok(Holdings::default())
    })
    .await
    .unwrap();
    assert_eq!(tidy(&a).await, 0, "it was dropped during the hold");
    assert!(b.hold(|| Err(std::io::Error::other("no"))).await.is_err());
    assert_eq!(tidy(&a).await, 0, "the hold failed");
    let b = site.node("b").await;
    b.commit(&site.record("other", &[])).await.unwrap();
    assert_eq!(tidy(&a).await, 0, "an earlier run pinned it");

    hold(&b, &[], &["one"]).await;
    assert_eq!(super::site::collect(&a).await, 2);
    site.assert_holds_only(&["other"], &["one"]).await;
    let b = site.node("b").await;
    hold(&b, &[], &["one"]).await;
    assert_eq!(gate(&b).take_log(), [""; 0], "nothing has changed");
    assert_eq!(tidy(&b).await, 1);
}

async fn a_withdrawn_snapshot_is_not_resurrected(site: &Site) {
    let (a, b) = (site.node("a").await, site.node("b").await);
    let (committed, never) = (site.record("committed", &["1"]), site.record("never", &["2"]));
    a.commit(&committed).await.unwrap();
    hold(&a, &["committed", "never"], &[]).await;
    for record in [&committed, &never] {
        b.withdraw(&record.id).await.unwrap();
        b.withdraw(&record.id).await.unwrap();
        tidy(&b).await;
        assert!(matches!(a.commit(record).await, Err(RepositoryError::Withdrawn { .. })));
        assert!(b.find(Key::Id(&record.id)).await.unwrap().is_none());
    }
    tidy(&a).await;
    site.assert_holds_only(&[], &[]).await;
}

async fn a_pointer_is_committed_only_if_its_layer_is_there(site: &Site) {
    let a = site.node("a").await;
    a.commit(&site.record("parent", &["base"])).await.unwrap();
    let base = site.pointer(&a.pointers("parent").await.unwrap().unwrap().record.chains["disk0"][0]);
    let child = |id| {
        let mut record = site.record(id, &["top"]);
        record.chains.get_mut("disk0").unwrap().insert(0, base.clone());
        record
    };
    a.commit(&child("child")).await.unwrap();
    a.withdraw("parent").await.unwrap();
    assert_eq!(tidy(&a).await, 0);
    assert_eq!(site.look_up(&a, Key::Id("child")).await.unwrap(), ["base", "top"]);

    a.withdraw("child").await.unwrap();
    assert_eq!(tidy(&a).await, 2);
    let error = a.commit(&child("orphan")).await.unwrap_err();
    assert!(matches!(error, RepositoryError::Missing { .. }), "{error}");
    fs::remove_file(&base).unwrap();
    let error = a.commit(&child("orphan")).await.unwrap_err();
    assert!(error.is_permanent() && error.to_string().contains(base.to_str().unwrap()), "{error}");
    tidy(&a).await;
    site.assert_holds_only(&[], &[]).await;
}

#[tokio::test]
async fn requests_do_not_grow_with_the_chain_or_the_number_of_snapshots() {
    let site = Site::directory();
    let a = site.node("a").await;
    let (mut chain, mut counts) = (Vec::<PathBuf>::new(), Vec::new());
    for step in 0..20 {
        chain.extend([site.layer(format!("disk {step}")), site.layer(format!("memory {step}"))]);
        let chains = [("disk0".into(), chain.clone())].into();
        a.commit(&StoredSnapshot { chains, ..site.record(&format!("s{step}"), &[]) }).await.unwrap();
        a.find(Key::Id(&format!("s{step}"))).await.unwrap().unwrap();
        tidy(&a).await;
        counts.push(gate(&a).take_log().len());
    }
    assert!(counts[2..].iter().all(|count| *count == counts[1]), "{counts:?}");
}

#[tokio::test]
async fn a_local_copy_gets_no_pointer_to_a_layer_that_is_gone() {
    let site = Site::directory();
    let a = site.node("a").await;
    a.commit(&site.record("s", &["layer"])).await.unwrap();
    let found = a.pointers("s").await.unwrap().unwrap();
    let stored = found.record.chains.values().flatten().map(|it| layout::layer(it.digest()));
    a.0.store.delete(stored.collect()).await.unwrap();
    assert!(a.pointers("s").await.err().unwrap().to_string().contains("missing"));
}

#[tokio::test]
async fn a_record_that_could_not_be_read_back_is_refused() {
    let site = Site::directory();
    let a = site.node("a").await;
    let good = site.record("s", &["layer"]);
    let deep = (0..200).fold(serde_json::Value::Null, |inner, _| serde_json::json!([inner]));
    for (record, problem) in [
        (StoredSnapshot { id: "../s".into(), ..good.clone() }, "the ID"),
        (StoredSnapshot { id: String::new(), ..good.clone() }, "the ID"),
        (StoredSnapshot { name: Some("a/b".into()), ..good.clone() }, "the name"),
        (StoredSnapshot { name: Some("x".repeat(256)), ..good.clone() }, "the name"),
        (
            StoredSnapshot { files: [(layout::MANIFEST.into(), vec![])].into(), ..good.clone() },
            "cannot be named",
        ),
        (StoredSnapshot { files: [("..".into(), vec![])].into(), ..good.clone() }, "cannot be named"),
        (StoredSnapshot { description: deep, ..good.clone() }, "nested too deeply"),
    ] {
        let error = a.commit(&record).await.unwrap_err();
        assert!(error.is_permanent() && error.to_string().contains(problem), "{error}");
    }
    assert!(a.withdraw("..").await.is_err() && Repository::new(&site.settings, "a/b").is_err());
    site.assert_holds_only(&[], &[]).await;
}
