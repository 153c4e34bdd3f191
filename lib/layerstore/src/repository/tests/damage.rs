//! Objects that are damaged, or of another version.

use std::{fs, path::Path};

use super::site::{Site, digest, hold, tidy};
use crate::{
    Pointer,
    pointer::Origin,
    repository::{Holdings, Key, Repository, RepositoryError, layout},
};

super::on_both_backends! {
    a_collection_stops_at_what_it_cannot_read,
    a_damaged_snapshot_is_an_error_and_can_be_withdrawn,
}

/// Returns what the object held before.
async fn edit(site: &Site, key: &str, from: &str, to: &str) -> bytes::Bytes {
    let before = site.store.get(key).await.unwrap().unwrap();
    let after = str::from_utf8(&before).unwrap().replace(from, to);
    assert_ne!(after, before);
    site.store.put(key, after.into()).await.unwrap();
    before
}

async fn a_collection_stops_at_what_it_cannot_read(site: &Site) {
    let (a, b) = (site.node("a").await, site.node("b").await);
    a.commit(&site.record("s", &["kept"])).await.unwrap();
    tidy(&a).await;
    a.commit(&site.record("gone", &["garbage"])).await.unwrap();
    a.withdraw("gone").await.unwrap();
    hold(&a, &[], &[]).await;
    hold(&b, &[], &["kept"]).await;
    let (manifest, pins) = (layout::manifest("s"), layout::held_pins("b"));
    let (kept, other) = (digest("kept").hex(), digest("other").hex());
    for (key, from, to, problem) in [
        (manifest.as_str(), kept.as_str(), other.as_str(), "does not match its digest"),
        (&pins, &kept, &other, "does not match its digest"),
        (&manifest, "}\n", "", "damaged"),
        (&manifest, "\"version\":1", "\"version\":2", "upgrade aenv"),
        (&layout::active_pins("b"), "\"version\":2", "\"version\":3", "upgrade aenv"),
        (layout::MARKER, "\"version\":1", "\"version\":2", "upgrade aenv"),
    ] {
        let before = edit(site, key, from, to).await;
        let error = a.collect().await.unwrap_err().to_string();
        assert!(error.contains(key) && error.contains(problem), "{error}");
        assert_eq!(a.usage().await.unwrap().layers, 2);
        assert!(!a.may_have_garbage(), "an idle node would list the repository without end");
        site.store.put(key, before).await.unwrap();
    }
    assert_eq!(tidy(&a).await, 1);
}

async fn a_damaged_snapshot_is_an_error_and_can_be_withdrawn(site: &Site) {
    let a = site.node("a").await;
    a.commit(&site.named("s", 1, &["layer"])).await.unwrap();
    for (key, from, to) in [
        (layout::chunks(digest("layer")), "content\":\"", "content\":\"AAAA"),
        (layout::file("s", "vmstate"), "state", "stale"),
        (layout::manifest("s"), "app:v1", "app:v2"),
    ] {
        let before = edit(site, &key, from, to).await;
        let error = a.find(Key::Name("app:v1")).await.err().unwrap();
        assert!(matches!(&error, RepositoryError::Damaged { object, .. } if *object == key), "{error}");
        site.store.put(&key, before).await.unwrap();
    }
    edit(site, &layout::manifest("s"), "\"version\":1", "\"version\":2").await;
    assert!(matches!(a.withdraw("s").await, Err(RepositoryError::Newer { .. })));
    edit(site, &layout::manifest("s"), "\"version\":2", "").await;
    a.withdraw("s").await.unwrap();
    tidy(&a).await;
    site.assert_holds_only(&[], &[]).await;
}

#[tokio::test]
async fn a_node_mends_its_own_pins_when_it_next_holds() {
    for key in [layout::active_pins("a"), layout::held_pins("a"), layout::new_pin("a")] {
        let site = Site::directory();
        site.node("a").await;
        site.store.put(&key, "".into()).await.unwrap();
        let a = site.node("a").await;
        a.commit(&site.record("s", &["layer"])).await.unwrap();
        assert!(matches!(a.collect().await, Err(RepositoryError::Damaged { .. })));
        assert_eq!(tidy(&a).await, 0);
    }
}

#[tokio::test]
async fn a_newer_repository_is_refused() {
    let site = Site::directory();
    site.node("a").await;
    edit(&site, layout::MARKER, "\"version\":1", "\"version\":2").await;
    let error = Repository::new(&site.settings, "b").unwrap().commit(&site.record("s", &["layer"])).await;
    assert!(matches!(error, Err(RepositoryError::Newer { version: 2, .. })), "{error:?}");
    site.assert_holds_only(&[], &[]).await;
}

/// A fixture has a line for each object: its key, a space, and its text.
fn unpack(site: &Site, fixture: &str) {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(fixture);
    for line in fs::read_to_string(fixture).unwrap().lines() {
        let (key, text) = line.split_once(' ').unwrap_or((line, ""));
        let path = site.root().join(key);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}

#[tokio::test]
async fn version_1_is_read() {
    let site = Site::directory();
    unpack(&site, "repository-v1");
    let b = site.node("b").await;
    assert_eq!(b.recover().await.unwrap(), "534c28fd4333834318c987bb30e42587");
    let found = b.find(Key::Name("app:v1")).await.unwrap().unwrap();
    assert_eq!(site.contents(&found).await, ["base", "top"]);
    let remote = Pointer::new(digest("far"), 3, Origin::Registry("registry.test/image".into()), None);
    assert_eq!((found.record.created_at_ms, &found.record.chains["memory"]), (7, &vec![remote]));
    assert_eq!(super::site::collect(&b).await, 0, "node a pins the layer of a withdrawn snapshot");
    assert!(b.is_withdrawn("gone").await.unwrap());

    // Node a was killed while it collected and uploaded.
    let list = site.store.read::<Holdings>("condemned/a.1").await.unwrap().unwrap();
    assert_eq!(list.layers, [digest("held")].into());
    assert_eq!(tidy(&site.node("a").await).await, 1);
    site.assert_holds_only(&["s"], &["base", "top"]).await;
}

#[tokio::test]
async fn pins_of_version_2_are_read() {
    let site = Site::directory();
    unpack(&site, "repository-v1");
    unpack(&site, "repository-pins-v2");
    assert_eq!(tidy(&site.node("a").await).await, 0, "node c pins the layer too");
    assert_eq!(tidy(&site.node("c").await).await, 1);
    site.assert_holds_only(&["s"], &["base", "top"]).await;
}

#[tokio::test]
async fn an_upgraded_node_keeps_its_old_pins_and_stops_collectors_that_would_miss_its_new_ones() {
    let site = Site::directory();
    let b = site.node("b").await;
    b.commit(&site.record("s", &["layer"])).await.unwrap();
    b.withdraw("s").await.unwrap();
    let (active, pins) = (layout::active_pins("a"), [digest("layer")].into());
    site.store.write(&active, &Holdings { layers: pins, ..Holdings::default() }).await.unwrap();
    assert_eq!(tidy(&b).await, 0);

    let a = site.node("a").await;
    for freed in [0, 1] {
        // This is how version 1 reads it.
        assert!(matches!(site.store.read::<Holdings>(&active).await, Err(RepositoryError::Newer { .. })));
        assert_eq!(tidy(&b).await, freed);
        hold(&a, &[], &[]).await;
    }
}
