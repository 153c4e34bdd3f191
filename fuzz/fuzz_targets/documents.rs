//! Every small parser is given the same text, so that a file of any of their formats is a seed.
//! What is accepted means the same when it is written and read again.

#![no_main]

use std::path::Path;

use aenv_layerstore::Pointer;
use aenv_oci::fuzz;
use aenv_overlaybd::ImageConfig;

fn overlaybd_config(bytes: &[u8]) {
    let Ok(config) = ImageConfig::parse(Path::new("input"), bytes) else { return };
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("config.json");
    std::fs::write(&path, serde_json::to_vec(&config).unwrap()).unwrap();
    let mut pair = [ImageConfig::read(&path).unwrap().expect("it was taken for a layer"), config];
    // serde_json may read a float as its neighbour.
    for download in pair.iter_mut().flat_map(|it| &mut it.download) {
        download.tuning.retain(|_, value| !(value.is_f64() || value.is_array() || value.is_object()));
    }
    assert_eq!(pair[0], pair[1]);
}

fn pointer(bytes: &[u8]) {
    let read = Pointer::from_reader(bytes);
    assert_eq!(matches!(read, Ok(None)), !bytes.starts_with(b"aenv-pointer\n"));
    let Ok(Some(pointer)) = read else { return };
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("pointer");
    pointer.write(&path).unwrap();
    assert_eq!(Pointer::read(&path).unwrap(), Some(pointer));
    let torn = &bytes[..bytes.trim_ascii_end().len() - 1];
    assert!(Pointer::from_reader(torn).is_err(), "a torn pointer was not refused");
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    overlaybd_config(bytes);
    pointer(bytes);
    let text = String::from_utf8_lossy(bytes);
    aenv_layerstore::fuzz::chunk_name(&text);
    fuzz::reference(&text);
    fuzz::challenge(&text);
    fuzz::docker_config(&text);
    fuzz::manifest(&text);
    fuzz::image_config(&text);
    aenv_layerstore::fuzz::repository_document(&text);
});
