//! Layers written by other implementations, from the folder named by `AENV_GOLDEN`.
//!
//! Its `manifest.json` has `cases`, each with `layers` (lowest first), perhaps an unsealed
//! `upper`, `virtual_size`, and `raw_sha256` or else `prefix_bytes` with `prefix_sha256`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use aenv_overlaybd::{Layer, Packing, Stack};
use serde_json::Value;
use sha2::{Digest, Sha256};

fn open(folder: &Path, name: &Value) -> Layer {
    let name = name.as_str().unwrap();
    if !name.ends_with(".tar.gz") {
        return Layer::open(folder.join(name)).unwrap();
    }
    let unpacked = Command::new("tar").arg("-xzOf").arg(folder.join(name)).output().unwrap();
    Layer::from_source(name, unpacked.stdout).unwrap()
}

/// Packs a layer, and holds the result to the rules for being read by the others.
fn repack(layer: &Layer) -> Layer {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("packed");
    layer.pack(&path, Packing::default()).unwrap();
    crate::decoder::decode(&fs::read(&path).unwrap());
    Layer::open(path).unwrap()
}

#[test]
#[ignore = "needs AENV_GOLDEN, a folder of layers from other implementations"]
fn layers_of_other_implementations_give_their_hashes() {
    let folder = PathBuf::from(env::var_os("AENV_GOLDEN").expect("AENV_GOLDEN is not set"));
    let manifest = fs::read(folder.join("manifest.json")).unwrap();
    let manifest: Value = serde_json::from_slice(&manifest).unwrap();
    let cases = manifest["cases"].as_array().unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        let lowers = case["layers"].as_array().unwrap().iter().map(|name| open(&folder, name));
        let upper = case.get("upper").map(|upper| {
            let [data, index] = ["data", "index"].map(|key| folder.join(upper[key].as_str().unwrap()));
            Layer::open_unsealed(data, index).unwrap()
        });
        let layers: Vec<_> = lowers.chain(upper).map(Into::into).collect();
        let stack = Stack::default().with_layers(&layers);
        let repacked: Vec<_> = layers.iter().map(|layer| repack(layer).into()).collect();
        assert_eq!(case["virtual_size"], stack.size(), "{}", case["name"]);

        let (len, hash) = match case["prefix_bytes"].as_u64() {
            Some(len) => (len, &case["prefix_sha256"]),
            None => (stack.size(), &case["raw_sha256"]),
        };
        for stack in [stack, Stack::default().with_layers(&repacked)] {
            let mut content = vec![0xee; usize::try_from(len).unwrap()];
            // An odd length, so that reads start and end inside compressed blocks.
            for (chunk, offset) in content.chunks_mut(70_001).zip((0..).step_by(70_001)) {
                stack.read_at(chunk, offset).unwrap();
            }
            assert_eq!(*hash, hex::encode(Sha256::digest(content)), "{}", case["name"]);
        }
    }
}
