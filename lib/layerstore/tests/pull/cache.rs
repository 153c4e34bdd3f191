//! Each layer is converted once, kept while it is used, and replaced when it is damaged.

use std::os::unix::fs::{FileExt, MetadataExt};

use Stage::{Cached, Done};

use crate::{layout::*, mock::*, *};

/// The images `a` and `b`, on one base.
fn siblings() -> (Layout, Mock) {
    let layout = Layout::new();
    for name in ["a", "b"] {
        layout.tag(name, layout.image(&[layer("base"), layer(name)]));
    }
    let mock = Mock::new(&layout);
    (layout, mock)
}

#[tokio::test]
async fn pulls_at_once_download_and_convert_a_shared_layer_once() {
    let ((_layout, mock), node) = (siblings(), Node::new());
    let sources = ["a", "b", "a", "b", "a", "b"].map(|tag| named(mock.name(tag)));
    let stages = futures_util::future::join_all(sources.iter().map(|it| node.stages(it))).await;
    assert_eq!(stages.concat().iter().filter(|&&stage| stage == Done).count(), 3);
    for name in ["base", "a", "b"] {
        assert_eq!(mock.requests(&digest(&layer(name))).len(), 1);
    }
    assert_eq!((node.count("entries"), node.count("scratch")), (3, 0));
}

#[tokio::test]
async fn a_layer_is_shared_across_compressions_but_not_across_parents() {
    let (layout, node, tars) = (Layout::new(), Node::new(), [layer("a"), layer("b")]);
    let two_members = [gzip(&tars[0][..700]), gzip(&tars[0][700..])].concat();
    let packed = [layout.blob(&two_members), layout.blob(&zstd::encode_all(&*tars[1], 1).unwrap())];
    layout.tag("packed", layout.manifest(&config(&tars), &packed));
    layout.tag("plain", layout.image(&tars));
    layout.tag("long", layout.image(&["b", "a", "b", "c", "d", "e"].map(layer)));
    assert_eq!(node.stages(&archive(&layout.0, Some("packed"))).await, [Done; 2]);
    assert_eq!(node.stages(&archive(&layout.0, Some("plain"))).await, [Cached; 2]);
    assert_eq!(node.stages(&archive(&layout.0, Some("long"))).await, [Done; 6]);
}

#[tokio::test]
async fn a_conversion_outlives_the_pull_that_began_it() {
    let (layout, node) = (Layout::new(), Node::new());
    layout.tag("v", layout.image(&[tar(&[("big", &noise(4 << 20, 1))])]));
    let (source, (sender, mut progress)) = (archive(&layout.0, None), watch::channel(Progress::default()));
    let begun = |it: &Progress| it.layers.first().is_some_and(|it| it.stage != Stage::Waiting);
    tokio::select! {
        biased;
        _ = progress.wait_for(begun) => {}
        _ = node.images.pull(&source, sender) => panic!("the pull was to be dropped"),
    }
    assert_eq!(node.stages(&source).await, [Cached]);
}

#[tokio::test]
async fn a_pull_dropped_in_a_download_leaves_nothing_and_holds_up_no_other() {
    let ((_layout, mock), node, base) = (siblings(), Node::new(), digest(&layer("base")));
    let stalled = base.clone();
    mock.hook(move |it, reply| Reply {
        cut: it.path.contains(&stalled).then_some(100),
        stall: true,
        ..reply
    });
    let source = named(mock.name("a"));
    tokio::select! {
        () = wait_until("the download begins", || !mock.requests(&base).is_empty()) => {}
        _ = node.pull(&source) => panic!("the download was to stall"),
    }
    wait_until("the scratch files are gone", || node.count("scratch") == 0).await;
    mock.hook(|_, reply| reply);
    assert_eq!(node.stages(&source).await, [Done; 2]);
}

#[tokio::test]
async fn a_damaged_entry_is_converted_again() {
    let ((_layout, mock), mut node) = (siblings(), Node::new());
    let source = named(mock.name("a"));
    let top = node.pull(&source).await.layers.pop().unwrap();
    let sound = fs::read(&top).unwrap();
    let open = || fs::File::options().write(true).open(&top).unwrap();
    let flip = || open().write_all_at(&[!sound[5000]], 5000).unwrap();

    open().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(node.stages(&source).await, [Cached, Cached]);
    flip();
    assert_eq!(node.stages(&source).await, [Cached, Done]);
    open().set_len(100).unwrap();
    assert_eq!(node.stages(&source).await, [Cached, Done]);
    fs::write(top.with_file_name("record"), "{").unwrap();
    assert_eq!(node.stages(&source).await, [Cached, Done]);

    // Rot leaves the mtime alone, and is found by the next process.
    let before = top.metadata().unwrap().modified().unwrap();
    flip();
    open().set_modified(before).unwrap();
    node.restart();
    assert_eq!(node.stages(&source).await, [Cached, Done]);
    assert_eq!(fs::read(&top).unwrap()[5000], sound[5000]);

    // A child still fits a parent that has been converted again.
    fs::remove_file(&node.pull(&source).await.layers[0]).unwrap();
    let (pulled, stages) = node.try_pull(&source).await.unwrap();
    assert_eq!(stages, [Done, Cached]);
    assert_eq!(debugfs(&pulled.layers, "cat /base") + &debugfs(&pulled.layers, "cat /a"), "basea");
}

#[tokio::test]
async fn trimming_takes_the_least_recently_used_and_children_first_also_after_a_restart() {
    let ((_layout, mock), mut node) = (siblings(), Node::new());
    let mut paths = node.pull(&named(mock.name("a"))).await.layers;
    paths.push(node.pull(&named(mock.name("b"))).await.layers.pop().unwrap());
    node.pull(&named(mock.name("a"))).await;
    node.restart();
    for left in [[true, true, false], [true, false, false], [false; 3]] {
        let files = paths.iter().flat_map(|layer| [layer.clone(), layer.with_file_name("record")]);
        let bytes: u64 = files.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum();
        node.images.trim(bytes - 1).unwrap();
        assert_eq!(paths.iter().map(|it| it.exists()).collect::<Vec<_>>(), left);
    }
    assert_eq!((node.count("entries"), node.count("scratch")), (0, 0));
}

#[tokio::test]
async fn layers_that_are_held_or_linked_are_not_trimmed() {
    let ((_layout, mock), node) = (siblings(), Node::new());
    let pulled = node.pull(&named(mock.name("a"))).await;
    node.images.trim(0).unwrap();
    assert_eq!(node.count("entries"), 2);
    let link = node.dir.path().join("link");
    fs::hard_link(&pulled.layers[0], &link).unwrap();
    drop(pulled);
    node.images.trim(0).unwrap();
    assert_eq!((node.count("entries"), link.metadata().unwrap().nlink()), (1, 2));
}
