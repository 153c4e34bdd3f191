//! Which image a name means, and which images are refused.

use PullErrorKind::*;
use serde_json::{Value, json};

use crate::{layout::*, mock::*, *};

fn on(architecture: &str, mut entry: Value) -> Value {
    let os = if architecture == "unknown" { "unknown" } else { "linux" };
    entry["platform"] = json!({"os": os, "architecture": architecture});
    entry
}

#[tokio::test]
async fn our_platform_is_found_in_nested_indexes_and_the_name_pins_the_outermost() {
    let layout = Layout::new();
    let image = |name| layout.image(&[layer(name)]);
    let inner = layout.index(&[on("unknown", image("attestation")), on("amd64", image("ours"))]);
    let outer = layout.tag("v", layout.index(&[on("arm64", image("theirs")), inner]));
    let (mock, node) = (Mock::new(&layout), Node::new());
    let pulled = node.pull(&named(mock.name("v"))).await;
    assert_eq!(debugfs(&pulled.layers, "cat /ours"), "ours");
    assert_eq!(pulled.name, format!("{}/team/image@{}", mock.host, outer["digest"].as_str().unwrap()));
    assert_eq!(node.pull(&named(&pulled.name)).await.layers, pulled.layers);
    assert_eq!(node.pull(&archive(&layout.0, None)).await.layers, pulled.layers);
}

#[tokio::test]
async fn an_image_without_layers_is_an_empty_filesystem() {
    let (layout, node) = (Layout::new(), Node::new());
    layout.tag("v", layout.image(&[]));
    let pulled = node.pull(&archive(&layout.0, None)).await;
    assert!(pulled.disk_bytes > 0 && debugfs(&pulled.layers, "stat /").contains("Type: directory"));
}

#[tokio::test]
async fn unusable_images_are_refused_with_the_reason() {
    let layout = Layout::new();
    let (tars, native) = ([layer("a")], layout.native_blob(&[1; 512]));
    let (plain, fitting) = (layout.blob(&tars[0]), config(&tars));
    let of = |layer: Value| layout.manifest(&fitting, &[layer]);
    let raw = |manifest: Value| layout.store(MANIFEST, manifest.to_string().as_bytes());
    let packed = gzip(&tars[0]);
    let cases = [
        ("it has: linux/arm64", layout.index(&[on("arm64", of(plain.clone()))])),
        ("is for linux/riscv64", layout.manifest(&json!({"os": "linux", "architecture": "riscv64"}), &[])),
        ("first 16 manifests", (0..20).fold(of(plain.clone()), |inner, _| layout.index(&[inner]))),
        ("schema 1", raw(json!({"schemaVersion": 1, "fsLayers": []}))),
        ("malformed", layout.store(MANIFEST, b"<html>")),
        (
            "not an image",
            raw(json!({"config": layout.store("application/vnd.cncf.helm.config.v1+json", b"{}")})),
        ),
        ("larger than 32 MiB", raw(json!({"config": {"digest": digest(b""), "size": u64::MAX}}))),
        ("larger than 1 TiB", of(json!({"digest": digest(b""), "size": u64::MAX}))),
        ("the limit is 512", layout.manifest(&fitting, &vec![plain.clone(); 513])),
        ("lists 0 diff IDs", layout.manifest(&config(&[]), std::slice::from_ref(&plain))),
        ("config says", of(layout.blob(&layer("b")))),
        ("is damaged", of(layout.blob(&packed[..packed.len() - 4]))),
        ("xz", of(layout.blob(b"\xfd7zXZ\0..."))),
        ("encrypted", of(layout.store("application/vnd.oci.image.layer.v1.tar+gzip+encrypted", b"x"))),
        ("mixes", layout.manifest(&fitting, &[native.clone(), plain.clone()])),
        ("turboOCI", of(marked(native.clone(), "version", "0.1.0-turbo.ociv1"))),
        ("not its own", of(marked(native.clone(), "blob-digest", &digest(b"")))),
        ("only ext4", of(marked(native.clone(), "blob-fs-type", "erofs"))),
        ("not an overlaybd layer", of(marked(plain.clone(), "blob-digest", &digest(&tars[0])))),
    ];
    let (mock, node) = (Mock::new(&layout), Node::new());
    for (words, image) in cases {
        layout.tag("v", image);
        node.refuses(&named(mock.name("v")), Invalid, words).await;
    }
    // Nothing was cached under the diff ID that those images claimed.
    layout.tag("v", of(plain));
    assert_eq!(node.stages(&named(mock.name("v"))).await, [Stage::Done]);
}
