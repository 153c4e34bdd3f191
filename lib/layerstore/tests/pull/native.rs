//! overlaybd images, by name and as referrers.

use std::os::unix::fs::MetadataExt;

use Stage::{Done, Remote};
use aenv_layerstore::Pointer;
use serde_json::json;

use crate::{layout::*, mock::*, *};

#[tokio::test]
async fn an_overlaybd_image_becomes_pointers_and_little_of_it_is_fetched() {
    let layout = Layout::new();
    let (mut lower, upper) = (layout.native_blob(&[1; 512]), layout.native_blob(&noise(2 << 20, 1)));
    lower["annotations"].take();
    lower["mediaType"] = "application/vnd.containerd.overlaybd.layer.v1+zfile".into();
    let trace = marked(layout.blob(b"trace"), "acceleration-layer", "yes");
    layout.tag("v", layout.manifest(&config(&[]), &[lower.clone(), upper.clone(), trace]));
    let (mock, node) = (Mock::new(&layout), Node::new());
    let served = || [&lower, &upper].map(|it| mock.bytes_served(it["digest"].as_str().unwrap()));

    let (pulled, stages) = node.try_pull(&named(mock.name("v"))).await.unwrap();
    assert_eq!((pulled.disk_bytes, stages), (DISK_BYTES, vec![Remote; 2]));
    let pointer = Pointer::read(&pulled.layers[1]).unwrap().unwrap();
    assert_eq!(json!([pointer.digest(), pointer.size()]), json!([upper["digest"], upper["size"]]));
    let first = served();
    assert!(first[0] == 0 && first[1] < 256 << 10, "{first:?}");

    let inode = |pulled: &Pulled| pulled.layers[1].metadata().unwrap().ino();
    let before = inode(&pulled);
    assert_eq!((inode(&node.pull(&named(mock.name("v"))).await), served()), (before, first));
}

#[tokio::test]
async fn blobs_that_could_not_be_read_later_are_copied_whole() {
    let layout = Layout::new();
    let blob = layout.native_blob(&noise(64 << 10, 1));
    layout.tag("v", layout.manifest(&config(&[]), std::slice::from_ref(&blob)));
    let mock = Mock::new(&layout);
    for source in [with_login(&mock.name("v"), "user", "secret"), archive(&layout.0, None)] {
        let node = Node::new();
        let pulled = node.pull(&source).await;
        assert!(fs::read(&pulled.layers[0]).unwrap() == fs::read(layout.path_of(&blob)).unwrap());
        assert_eq!((pulled.disk_bytes, node.stages(&source).await), (DISK_BYTES, vec![Stage::Cached]));
    }
}

#[tokio::test]
async fn a_blob_cannot_pose_as_a_pointer() {
    let (layout, bytes) = (Layout::new(), include_bytes!("../../fixtures/pointer-v1"));
    layout.tag(
        "v",
        layout.manifest(&config(&[]), &[marked(layout.blob(bytes), "blob-digest", &digest(bytes))]),
    );
    Node::new().refuses(&archive(&layout.0, None), PullErrorKind::Invalid, "it is a pointer").await;
}

#[tokio::test]
async fn a_referrer_is_used_where_the_operator_consents_and_it_works() {
    let (layout, tars) = (Layout::new(), [layer("a")]);
    let mut own = config(&tars);
    own["config"] = json!({"User": "original"});
    let subject = layout.tag("v", layout.manifest(&own, &[layout.blob(&tars[0])]));
    let blob = layout.native_blob(&[1; 512]);
    let referrers = |artifact_type: &str| {
        let mut referrer = layout.manifest(&config(&[]), std::slice::from_ref(&blob));
        referrer["artifactType"] = artifact_type.into();
        layout.index(&[referrer])
    };
    let mock = Mock::new(&layout);
    let source = named(mock.name("v"));
    let answer = |status, index| {
        let index = fs::read(layout.path_of(&index)).unwrap();
        mock.hook(
            move |it, reply| {
                if it.path.contains("/referrers/") { Reply::new(status, &*index) } else { reply }
            },
        );
    };
    let trusting = |prefix: &str| Node::with(|it| it.referrer_prefixes = Some(vec![prefix.into()]));
    let native = "application/vnd.containerd.overlaybd.native.v1+json";
    for (status, artifact_type, stage) in [
        (200, native, Remote),
        (200, "application/vnd.azure.artifact.streaming.v1", Remote),
        (200, "application/vnd.containerd.overlaybd.turbo.v1+json", Done),
        (500, native, Done),
    ] {
        answer(status, referrers(artifact_type));
        let (pulled, stages) = trusting(&mock.host).try_pull(&source).await.unwrap();
        assert_eq!((pulled.config.user.as_deref(), stages), (Some("original"), vec![stage]));
    }

    mock.hook(|_, reply| reply);
    layout.tag(&subject["digest"].as_str().unwrap().replace(':', "-"), referrers(native));
    let repository = mock.name("v").trim_end_matches(":v").to_owned();
    let pinned = named(format!("{repository}@{}", subject["digest"].as_str().unwrap()));
    for source in [&source, &pinned] {
        assert_eq!(Node::new().stages(source).await, [Done]);
        assert_eq!(trusting(&repository).stages(source).await, [Remote]);
    }
    for other in [&format!("{}/other", mock.host), &repository[..repository.len() - 1]] {
        assert_eq!(trusting(other).stages(&source).await, [Done]);
    }
    fs::remove_file(layout.path_of(&blob)).unwrap();
    assert_eq!(trusting(&mock.host).stages(&source).await, [Done]);
}

#[tokio::test]
async fn a_referrer_still_stands_in_after_a_restart_in_an_outage() {
    referrer_stands_in_while(|| Reply::new(503, "").with("Retry-After", "3600")).await;
}

#[tokio::test]
#[ignore = "waits out a silent registry"]
async fn a_referrer_still_stands_in_while_the_registry_is_silent() {
    referrer_stands_in_while(|| Reply { cut: Some(0), stall: true, ..Reply::new(200, "{}") }).await;
}

async fn referrer_stands_in_while(outage: fn() -> Reply) {
    for has_api in [true, false] {
        let layout = Layout::new();
        let subject = layout.tag("v", layout.image(&[layer("a")]));
        let mut referrer = layout.manifest(&config(&[]), &[layout.native_blob(&[1; 512])]);
        referrer["artifactType"] = "application/vnd.containerd.overlaybd.native.v1+json".into();
        let index =
            layout.tag(&subject["digest"].as_str().unwrap().replace(':', "-"), layout.index(&[referrer]));
        let (index, mock) = (fs::read(layout.path_of(&index)).unwrap(), Mock::new(&layout));
        mock.hook(move |it, reply| match has_api && it.path.contains("/referrers/") {
            true => Reply::new(200, &*index),
            false => reply,
        });
        let mut node = Node::with(|it| it.referrer_prefixes = Some(vec![mock.host.clone()]));
        assert_eq!(node.stages(&named(mock.name("v"))).await, [Remote]);
        node.restart();
        mock.hook(move |_, _| outage());
        assert_eq!(node.stages(&named(mock.name("v"))).await, [Remote]);
    }
}
