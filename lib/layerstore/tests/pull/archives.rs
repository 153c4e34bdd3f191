//! Archives that no tool here writes: Docker's odd ones, and broken ones.

use PullErrorKind::*;
use serde_json::json;

use crate::{layout::*, *};

#[tokio::test]
async fn docker_save_with_a_linked_duplicate_layer_and_two_images_is_read() {
    let (dir, node, tars) = (TempDir::new().unwrap(), Node::new(), [layer("a"), layer("a")]);
    let manifest = json!([
        {"Config": "two.json", "RepoTags": ["app:2"], "Layers": ["1/layer.tar", "2/layer.tar"]},
        {"Config": "one.json", "RepoTags": ["app:latest"], "Layers": ["1/layer.tar"]},
        {"Config": "one.json", "RepoTags": ["app:loop"], "Layers": ["loop"]},
        {"Config": "one.json", "RepoTags": ["app:outside"], "Layers": ["outside"]},
    ]);
    let mut builder = tar::Builder::new(Vec::new());
    for (name, content) in [
        ("./manifest.json", format!("\u{feff}{manifest}\r\n").into_bytes()),
        ("index.json", br#"{"schemaVersion": 2, "manifests": null}"#.into()),
        ("one.json", config(&tars[..1]).to_string().into()),
        ("two.json", config(&tars).to_string().into()),
        ("1/layer.tar", tars[0].clone()),
    ] {
        builder.append_data(&mut header(content.len()), name, &*content).unwrap();
    }
    let beside = dir.path().join("beside");
    fs::write(&beside, &tars[0]).unwrap();
    for (name, to) in
        [("2/layer.tar", "../1/layer.tar"), ("loop", "loop"), ("outside", beside.to_str().unwrap())]
    {
        let mut link = header(0);
        link.set_entry_type(tar::EntryType::Symlink);
        builder.append_link(&mut link, name, to).unwrap();
    }
    let path = dir.path().join("saved.tar");
    fs::write(&path, builder.into_inner().unwrap()).unwrap();

    for (tag, layers) in [("app:2", 2), ("2", 2), ("app", 1), ("docker.io/library/app:2", 2)] {
        assert_eq!(node.pull(&archive(&path, Some(tag))).await.layers.len(), layers);
    }
    node.refuses(&archive(&path, None), Invalid, "choose one by its tag: app:2, app:latest").await;
    node.refuses(&archive(&path, Some("3")), NotFound, "it has: app:2").await;
    for tag in ["loop", "outside"] {
        node.refuses(&archive(&path, Some(tag)), Invalid, "lacks the file").await;
    }
}

#[tokio::test]
async fn an_index_of_platforms_is_one_image_and_an_index_of_names_is_several() {
    let (layout, node) = (Layout::new(), Node::new());
    for architecture in ["amd64", "arm64"] {
        let mut image = layout.image(&[layer(architecture)]);
        image["platform"] = json!({"os": "linux", "architecture": architecture});
        layout.tag("v", image);
    }
    assert_eq!(debugfs(&node.pull(&archive(&layout.0, None)).await.layers, "cat /amd64"), "amd64");
    layout.tag("w", layout.image(&[]));
    node.refuses(&archive(&layout.0, None), Invalid, "several images").await;
}

#[tokio::test]
async fn what_is_not_a_whole_image_archive_is_refused_with_the_reason() {
    let (dir, node) = (TempDir::new().unwrap(), Node::new());
    let (path, whole) = (dir.path().join("archive"), tar(&[("big", &noise(9000, 1))]));
    node.refuses(&archive(&path, None), NotFound, "archive").await;
    for (bytes, words) in [
        (&[][..], "neither index.json nor manifest.json"),
        (&whole, "docker save"),
        (&whole[..2000], "not a whole tar archive"),
        (&noise(2000, 1), "not a whole tar archive"),
        (&gzip(&whole)[..2000], "damaged"),
        (&tar(&[("index.json", b"{}")]), "holds no image"),
        (&tar(&[("index.json", &vec![b' '; 5 << 20])]), "larger than 4 MiB"),
    ] {
        fs::write(&path, bytes).unwrap();
        node.refuses(&archive(&path, None), Invalid, words).await;
    }
    sh(dir.path(), "mkfifo fifo");
    node.refuses(&archive(dir.path().join("fifo"), None), Invalid, "not a regular file").await;
}

#[tokio::test]
async fn a_damaged_blob_in_a_layout_is_never_cached() {
    let (layout, node) = (Layout::new(), Node::new());
    for (tag, blob) in [("ordinary", layout.blob(&layer("a"))), ("native", layout.native_blob(&[1; 512]))] {
        layout.tag(tag, layout.manifest(&config(&[layer("a")]), std::slice::from_ref(&blob)));
        let mut bytes = fs::read(layout.path_of(&blob)).unwrap();
        bytes[512] ^= 1;
        fs::write(layout.path_of(&blob), bytes).unwrap();
        node.refuses(&archive(&layout.0, Some(tag)), Invalid, "another digest").await;
    }
    assert_eq!((node.count("entries"), node.count("scratch")), (0, 0));
}
