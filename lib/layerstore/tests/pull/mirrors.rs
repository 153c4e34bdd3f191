//! Mirrors are asked first, and never make a pull fail that the registry would serve.

use crate::{faults::BASIC, layout::*, mock::*, *};

fn serving() -> (Layout, Mock, Mock) {
    let layout = Layout::new();
    layout.tag("v", layout.image(&[layer("a")]));
    let (registry, mirror) = (Mock::new(&layout), Mock::new(&layout));
    (layout, registry, mirror)
}

fn mirrored(registry: &Mock, mirrors: &[&Mock]) -> Node {
    let urls = mirrors.iter().map(|it| format!("http://{}", it.host)).collect();
    Node::with(|it| it.mirrors = [(registry.host.clone(), urls)].into())
}

#[tokio::test]
async fn a_mirror_that_has_the_image_spares_the_registry_and_the_name_stays() {
    let ((layout, registry, mirror), empty) = (serving(), Mock::new(&Layout::new()));
    layout.tag("lazy", layout.manifest(&config(&[]), &[layout.native_blob(&[1; 512])]));
    let node = mirrored(&registry, &[&empty, &mirror]);
    for tag in ["v", "v", "lazy"] {
        assert!(node.pull(&named(registry.name(tag))).await.name.starts_with(&registry.host));
    }
    assert_eq!((registry.requests("").len(), empty.requests("").len()), (0, 1));
}

#[tokio::test]
async fn a_mirror_that_fails_in_any_way_is_passed_over() {
    let (_layout, registry, mirror) = serving();
    let faults: [fn(Reply) -> Reply; 4] = [
        |_| Reply::new(503, ""),
        |_| Reply::new(403, ""),
        |reply| Reply { cut: Some(0), ..reply },
        |reply| Reply { body: vec![0; reply.body.len()], ..reply },
    ];
    for part in ["/manifests/".into(), "/blobs/".into(), digest(&layer("a"))] {
        for fault in faults {
            let failing = part.clone();
            mirror.hook(move |it, reply| if it.path.contains(&failing) { fault(reply) } else { reply });
            mirror.take_methods();
            let pulled = mirrored(&registry, &[&mirror]).pull(&named(registry.name("v"))).await.warning;
            assert_eq!((pulled, mirror.requests(&part).len()), (None, 1), "{part}");
        }
    }
}

#[tokio::test]
async fn a_mirror_that_failed_once_still_serves_what_the_registry_does_not() {
    for (status, part) in [(503, "/manifests/"), (401, "/blobs/"), (404, "/blobs/")] {
        let (_layout, registry, mirror) = serving();
        let mut failures = vec![Reply::new(503, "")];
        mirror.hook(move |it, reply| failures.pop_if(|_| it.path.contains(part)).unwrap_or(reply));
        registry.hook(move |_, _| Reply::new(status, ""));
        mirrored(&registry, &[&mirror]).pull(&named(registry.name("v"))).await;
    }
}

#[tokio::test]
async fn a_failing_mirror_does_not_hide_that_a_name_is_unknown() {
    let (_layout, registry, mirror) = serving();
    mirror.hook(|_, _| Reply::new(503, ""));
    let node = mirrored(&registry, &[&mirror]);
    node.pull(&named(registry.name("v"))).await;
    node.refuses(&named(registry.name("typo")), PullErrorKind::NotFound, "typo").await;
    let digest = format!("@sha256:{}", "0".repeat(64));
    node.refuses(&named(registry.name("v").replace(":v", &digest)), PullErrorKind::NotFound, &digest).await;
}

#[tokio::test]
async fn a_mirror_with_wrong_bytes_for_a_lazy_layer_is_passed_over() {
    let (layout, registry, mirror) = serving();
    let blob = layout.native_blob(&[1; 512]);
    layout.tag("lazy", layout.manifest(&config(&[]), std::slice::from_ref(&blob)));
    mirror.hook(move |it, reply| match it.path.contains(blob["digest"].as_str().unwrap()) {
        true => Reply { body: vec![0; reply.body.len()], ..reply },
        false => reply,
    });
    assert_eq!(
        mirrored(&registry, &[&mirror]).pull(&named(registry.name("lazy"))).await.disk_bytes,
        DISK_BYTES
    );
}

#[tokio::test]
async fn a_mirror_never_sees_the_callers_login() {
    let (_layout, registry, mirror) = serving();
    for mock in [&registry, &mirror] {
        mock.hook(|request, reply| match request.header("authorization") {
            BASIC => reply,
            _ => Reply::new(401, "").with("WWW-Authenticate", "Basic realm=r"),
        });
    }
    mirrored(&registry, &[&mirror]).pull(&with_login(&registry.name("v"), "user", "secret")).await;
    let seen = mirror.requests("");
    assert!(seen.len() == 1 && seen[0].header("authorization").is_empty(), "{seen:?}");
}
