//! An OCI layout or a `docker save` archive gives the same image as a directory and as a tar file.
//! Cut short or damaged, the tar file never gives other settings under the same digest.
//!
//! Random bytes would never match a digest, so the input is text, with a line for each file: the
//! tag to ask for, `index.json`, `manifest.json`, and then blobs. `$N` stands for the hexadecimal
//! digest of the blob on line N, counted from 0, if that is a later line. An empty line is absent.

#![no_main]

use std::{collections::BTreeMap, fs};

use aenv_oci::{Digest, fuzz::image_in};

fn files(lines: &[&str]) -> BTreeMap<String, String> {
    let (mut files, mut later) = (BTreeMap::new(), Vec::<(String, String)>::new());
    for (number, line) in lines.iter().enumerate().skip(1).rev().filter(|(_, line)| !line.is_empty()) {
        let content = later.iter().fold(line.to_string(), |text, (mark, hex)| text.replace(mark, hex));
        let hex = Digest::of(content.as_bytes()).hex();
        let name = match number {
            1 => "index.json".into(),
            2 => "manifest.json".into(),
            _ => format!("blobs/sha256/{hex}"),
        };
        files.insert(name, content);
        later.push((format!("${number}"), hex));
    }
    files
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let lines = Vec::from_iter(text.split('\n').take(10));
    let tag = Some(lines[0]).filter(|tag| !tag.is_empty());
    let dir = tempfile::tempdir().unwrap();
    let [layout, file] = ["layout", "image.tar"].map(|name| dir.path().join(name));

    fs::create_dir_all(layout.join("blobs/sha256")).unwrap();
    let mut tar = tar::Builder::new(Vec::new());
    for (name, content) in files(&lines) {
        fs::write(layout.join(&name), &content).unwrap();
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        tar.append_data(&mut header, name, content.as_bytes()).unwrap();
    }
    let mut tar = tar.into_inner().unwrap();
    let in_tar = |bytes: &[u8]| {
        fs::write(&file, bytes).unwrap();
        image_in(&file, tag)
    };
    let whole = in_tar(&tar);
    assert_eq!(whole, image_in(&layout, tag));

    // The harm follows from the input, which stays plain text.
    let at = crc32c::crc32c(bytes) as usize % tar.len();
    let cut = in_tar(&tar[..at]);
    tar[at] ^= 1;
    for (harmed, whole) in [cut, in_tar(&tar)].iter().flatten().zip(whole.iter().cycle()) {
        assert!(harmed.0 != whole.0 || harmed.1 == whole.1, "one digest gave two configs");
    }
});
