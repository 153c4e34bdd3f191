//! What is particular to a directory, and to the files that are committed.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use super::{
    gate::Verdict,
    site::{Site, digest, gate, tidy},
};
use crate::{
    RepositorySettings,
    repository::{Key, Repository, layout, source::ATTRIBUTE},
};

fn on_disk() -> Site {
    Site::directory_in(tempfile::tempdir().unwrap())
}

/// With their sizes, those of directories as 0.
fn tree(path: &Path) -> Vec<(PathBuf, u64)> {
    let Ok(entries) = fs::read_dir(path) else { return vec![(path.into(), path.metadata().unwrap().len())] };
    let mut paths: Vec<_> = entries.flat_map(|entry| tree(&entry.unwrap().path())).collect();
    paths.push((path.into(), 0));
    paths.sort();
    paths
}

#[tokio::test]
async fn layers_are_linked_all_is_private_and_a_deletion_leaves_no_trace() {
    let site = on_disk();
    let a = site.node("a").await;
    let empty = tree(&site.root());
    let record = site.named("s", 1, &["layer"]);
    a.commit(&record).await.unwrap();
    let (local, stored) = (&record.chains["disk0"][0], site.root().join(layout::layer(digest("layer"))));
    assert!(a.shares_file(local) && !a.shares_file(Path::new("/proc/self")));
    assert_eq!(local.metadata().unwrap().ino(), stored.metadata().unwrap().ino());
    // A link has the mode of the node's file, in a directory that only its owner may enter.
    for (path, _) in tree(&site.root()).iter().filter(|(path, _)| *path != stored) {
        assert_eq!(path.metadata().unwrap().mode() & 0o077, 0, "{path:?}");
    }

    // As kills in the middle of a request would leave them.
    fs::write(site.root().join("uploads/a.1"), "half").unwrap();
    fs::create_dir(site.root().join("snapshots/dead")).unwrap();
    fs::create_dir(site.root().join("names/dead:v1")).unwrap();
    site.node("b").await;
    fs::remove_dir_all(site.root().join("nodes/b")).unwrap();
    assert_eq!(site.keys(layout::UPLOADS).await, ["a.1"], "it is another node's");
    let a = site.node("a").await;
    a.withdraw("s").await.unwrap();
    tidy(&a).await;
    assert_eq!(tree(&site.root()), empty);
}

#[tokio::test]
async fn a_layer_that_loses_its_name_during_the_upload_is_copied() {
    let site = Site::directory();
    let a = site.node("a").await;
    let record = site.record("s", &["layer"]);
    let paths = Arc::new((site.layer("what takes its place"), record.chains["disk0"][0].clone()));
    gate(&a).set(move |request| {
        if request.ends_with(".chunks") {
            fs::rename(&paths.0, &paths.1).unwrap();
        }
        std::future::ready(Verdict::Pass)
    });
    a.commit(&record).await.unwrap();
    assert_eq!(site.look_up(&site.node("b").await, Key::Id("s")).await.unwrap(), ["layer"]);
}

#[tokio::test]
async fn a_file_is_hashed_again_only_if_its_size_or_time_has_changed() {
    let site = on_disk();
    let a = site.node("a").await;
    let mut record = site.record("first", &["one"]);
    let path = record.chains["disk0"][0].clone();
    let rewrite = |content, time| {
        fs::write(&path, content).unwrap();
        File::open(&path).unwrap().set_modified(time).unwrap();
    };
    rewrite("one", SystemTime::UNIX_EPOCH);
    a.commit(&record).await.unwrap();
    let mut value = [0; 256];
    let a = match rustix::fs::getxattr(&path, ATTRIBUTE, &mut value) {
        Ok(len) => {
            assert!(
                value[..len].starts_with(format!("1 3 0.000000000 {} sha256:", digest("one")).as_bytes())
            );
            site.node("a").await
        }
        // This filesystem has no attributes, so only the same run remembers.
        Err(_) => a,
    };
    for (id, time, expected) in [("same", SystemTime::UNIX_EPOCH, "one"), ("later", SystemTime::now(), "two")]
    {
        rewrite("two", time);
        record.id = id.into();
        a.commit(&record).await.unwrap();
        assert_eq!(a.pointers(id).await.unwrap().unwrap().record.chains["disk0"][0].digest, digest(expected));
    }
}

#[tokio::test]
async fn a_directory_that_is_gone_is_an_outage_and_not_an_empty_repository() {
    let site = Site::directory();
    let a = site.node("a").await;
    a.commit(&site.record("s", &["layer"])).await.unwrap();
    fs::rename(site.root().join("snapshots"), site.root().join("moved")).unwrap();
    super::site::hold(&a, &[], &[]).await;
    assert!(!a.collect().await.unwrap_err().is_permanent());
    assert_eq!(site.keys(layout::LAYERS).await.len(), 2);

    let unset = Repository::new(&RepositorySettings::default(), "a").unwrap();
    assert!(unset.recover().await.unwrap_err().to_string().contains("no directory is set"));
}
