use std::{fs, os::unix::fs::MetadataExt, thread};

use super::*;

const VERSION_1: &str = include_str!("../fixtures/keys-v1.json");

fn scene(text: Option<&str>) -> (tempfile::TempDir, KeyFile, Result<Keyring, KeyError>) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("keys.json");
    text.into_iter().for_each(|text| fs::write(&path, text).unwrap());
    let ring = Keyring::new("root", Some(KeyFile::new(&path)));
    (dir, KeyFile::new(path), ring)
}

fn name_of(ring: &Keyring, key: &str) -> Option<String> {
    ring.name_of(key.as_bytes())
}

#[test]
fn key_works_from_its_creation_to_its_revocation_and_is_never_stored() {
    let (_dir, file, ring) = scene(None);
    let (ring, key) = (ring.unwrap(), file.create("trainer").unwrap());
    assert_eq!(name_of(&ring, &key).as_deref(), Some("trainer"));
    assert!(!fs::read_to_string(&file.0).unwrap().contains(&key[4..12]));
    assert_eq!(file.0.metadata().unwrap().mode() & 0o777, 0o600);
    file.revoke("trainer").unwrap();
    assert_eq!((name_of(&ring, &key), name_of(&ring, "root").as_deref()), (None, Some("default")));
}

#[test]
fn name_is_plain_and_never_means_two_things() {
    let (_dir, file, _) = scene(Some(VERSION_1));
    for name in ["Trainer", "intern", "default", "cluster", "traffic"] {
        assert!(matches!(file.create(name), Err(KeyError::Taken(_))), "{name}");
    }
    for name in ["", "a b", "=1+1", "a\n", &"a".repeat(65)] {
        assert!(matches!(file.create(name), Err(KeyError::BadName(_))), "{name}");
    }
}

#[test]
fn version_1_is_read_and_a_newer_one_is_refused_and_kept() {
    for text in [VERSION_1.to_owned(), format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"))] {
        let (_dir, _, ring) = scene(Some(&text));
        let named = |letter: &str| name_of(ring.as_ref().unwrap(), &format!("e2b_{}", letter.repeat(40)));
        assert_eq!((named("a").as_deref(), named("b")), (Some("trainer"), None));
    }
    let newer = VERSION_1.replace("\"version\": 1", "\"version\": 2");
    let (_dir, file, ring) = scene(Some(&newer));
    assert!(matches!((ring.err(), file.create("new")), (Some(KeyError::Newer(_)), Err(KeyError::Newer(_)))));
    assert_eq!(fs::read_to_string(&file.0).unwrap(), newer);
}

#[test]
fn damaged_file_shuts_out_its_keys_and_not_the_default() {
    let (_dir, file, ring) = scene(Some(VERSION_1));
    fs::write(&file.0, &VERSION_1[..50]).unwrap();
    let ring = ring.unwrap();
    assert_eq!(name_of(&ring, &format!("e2b_{}", "a".repeat(40))), None);
    assert!(name_of(&ring, "root").is_some());
}

#[test]
fn keys_that_are_made_at_once_are_all_kept() {
    let (_dir, file, _) = scene(None);
    thread::scope(|scope| {
        for name in ["a", "b", "c", "d", "e", "f"] {
            scope.spawn(|| file.create(name).unwrap());
        }
    });
    assert_eq!(file.list().unwrap().len(), 6);
}
