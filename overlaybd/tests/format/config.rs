//! overlaybd's image config.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use aenv_overlaybd::{Disk, ImageConfig, LayerWriter};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::image;

fn layer(path: &Path, page: u64, byte: u8) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let mut writer = LayerWriter::create(path, 4 * 4096).unwrap();
    writer.write(page * 4096, &[byte; 8192]).unwrap();
    writer.finish().unwrap();
}

fn pages(dir: &Path, config: &Value) -> Result<Vec<u8>, String> {
    let path = dir.join("config.json");
    fs::write(&path, format!("\u{feff}\r\n{config:#}\r\n")).unwrap();
    let stack = ImageConfig::read(&path).and_then(|config| config.unwrap().open(&path));
    Ok(image(&stack.map_err(|error| error.to_string())?).into_iter().step_by(4096).collect())
}

#[test]
fn lowers_are_found_by_file_or_directory_beneath_the_upper_layer() {
    let dir = tempdir().unwrap();
    layer(&dir.path().join("bottom"), 0, 1);
    layer(&dir.path().join("second/overlaybd.commit"), 1, 2);
    let disk = Disk::create(Arc::default(), &dir.path().join("upper"), 4 * 4096).unwrap();
    disk.write_at(&[3; 4096], 2 * 4096).unwrap();
    let config = json!({
        "lowers": [{"file": dir.path().join("bottom"), "targetFile": ""}, {"file": "gone", "dir": "second"}, {"dir": "trace"}],
        "upper": {"data": "upper", "index": "upper.index"},
        "accelerationLayer": true,
        "download": null,
        "unknown": 1,
    });
    assert_eq!(pages(dir.path(), &config), Ok(vec![1, 2, 3, 0]));
    assert_eq!(ImageConfig::read(&dir.path().join("bottom")).unwrap(), None);
}

#[test]
fn a_sparse_upper_layer_is_read_from_its_holes() {
    let dir = tempdir().unwrap();
    layer(&dir.path().join("bottom"), 0, 1);
    let mut header = fs::read(dir.path().join("bottom")).unwrap()[..4096].to_vec();
    header[28] = 0x13;
    let upper = File::create(dir.path().join("upper")).unwrap();
    upper.set_len(5 * 4096).unwrap();
    for (page, bytes) in [(0, &header[..]), (1, &[5; 4096]), (4, &[6; 4096])] {
        upper.write_all_at(bytes, page * 4096).unwrap();
    }
    let config = json!({"lowers": [{"file": "bottom"}], "upper": {"data": "upper", "mode": "sparse"}});
    assert_eq!(pages(dir.path(), &config), Ok(vec![5, 1, 0, 6]));
}

#[test]
fn every_key_is_written_as_it_was_read() {
    let json = json!({
        "repoBlobUrl": "https://registry.test/v2/image/blobs",
        "lowers": [{"file": "f", "dir": "d", "digest": "sha256:00", "size": 7, "uuid": "u", "repoBlobUrl": "r"}],
        "upper": {"data": "d", "index": "i", "mode": "hybridLogStructured"},
        "resultFile": "result",
        "download": {"enable": true, "delay": 1, "maxMBps": 2},
        "accelerationLayer": true,
        "recordTracePath": "trace",
    });
    let config = ImageConfig::parse("config.json".as_ref(), json.to_string().as_bytes()).unwrap();
    assert_eq!(serde_json::to_value(config).unwrap(), json);
}

#[test]
fn turbo_oci_remote_layers_and_nonsense_are_refused_by_name() {
    let dir = tempdir().unwrap();
    for (config, problem) in [
        (json!({"lowers": [{"targetDigest": "sha256:00"}]}), "turboOCI (targetDigest)"),
        (json!({"upper": {"target": "t"}}), "turboOCI (target)"),
        (json!({"lowers": [{"digest": "sha256:00"}]}), "lowers[0] is neither"),
        (json!({"lowers": 5}), "invalid type"),
        (json!({"upper": {"mode": "other"}}), "unknown variant"),
        (json!({}), "names no layer"),
    ] {
        let error = pages(dir.path(), &config).unwrap_err();
        assert!(error.contains(problem) && error.contains("config.json"), "{error}");
    }
}
