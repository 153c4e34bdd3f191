//! Bad archives and damaged parents get an error that says which of the two it is.

use std::fs;
use std::io::{self, Read};

use aenv_oci::convert::convert;
use aenv_overlaybd::import_raw;
use fastrand::Rng;

use crate::chain::Chain;
use crate::layer::*;

fn sample() -> Vec<Entry> {
    let default = acl(&[(1, 7, 0), (4, 5, 0), (32, 5, 0)]);
    let mut entries = vec![
        dir("d").xattr("system.posix_acl_default", default).xattr("user.big", noise(1, 300)),
        file("d/e/holes", [[1; 4096], [0; 4096]].concat().repeat(6)),
        symlink("s", format!("{}d", "./".repeat(60))),
        link("l", "d/e/holes"),
    ];
    entries.extend((0..20).map(|n| empty(format!("d/{n:0250}"))));
    entries
}

#[test]
fn bad_archives_are_refused_with_the_cause_and_leave_nothing() {
    let sparse = |map| file("f", "abc").pax("GNU.sparse.size", "10").pax("GNU.sparse.map", map);
    let leading = |map: &str| {
        file("f", format!("{map:\0<512}")).pax("GNU.sparse.major", "1").pax("GNU.sparse.minor", "0")
    };
    let one = |entry| archive([entry]);
    let cases = [
        (noise(1, 2000), "no valid tar header at offset 0"),
        ([&[0; 512], &one(empty("f"))[..]].concat(), "no valid tar header"),
        (one(file("f", "data"))[..514].to_vec(), "cut short"),
        (one(file(".wh.f", "data"))[..514].to_vec(), "cut short"),
        (one(empty("f"))[..100].to_vec(), "cut short"),
        (one(empty("f").pax("uid", "1"))[..1024].to_vec(), "cut short"),
        (one(empty("f").size(1 << 39)), "cut short"),
        (one(empty("f").size(1 << 62)), "over the limit"),
        (one(empty("f").pax("size", u64::MAX.to_string())), "over the limit"),
        (one(entry(b'x', "f").size(1 << 40)), "extended header"),
        (one(entry(b'L', "f").size(1 << 40)), "extended header"),
        (one(file("f", "99 a=b\n").flag(b'x')), "malformed record"),
        (one(file("f", "8 uid=1\n").flag(b'g')), "global PAX header"),
        (one(empty("f").pax("mtime", "soon")), "mtime is not a number"),
        (one(empty("f").pax("path", "a\0b")), "NUL"),
        (one(entry(b'V', "f")), "type 'V'"),
        (one(sparse("8,3")), "sparse map"),
        (one(sparse("4,2,3,1")), "sparse map"),
        (one(sparse("0,2")), "sparse map"),
        (one(leading("99999999999\n")), "regions"),
        (one(leading("1\n0\n")), "sparse map"),
        (one(empty("n".repeat(256))), "256 bytes"),
        (one(empty("n/".repeat(3000))), "6000 bytes"),
        (one(symlink("..", "/etc")), "root must be a directory"),
        (one(symlink("s", "")), "without a target"),
        (one(empty(".wh...")), "whiteout"),
        (one(link("l", "../../etc/passwd")), "does not exist"),
        (archive([empty("l"), link("l", "l")]), "does not exist"),
        (archive([dir("d"), link("d/l", "d")]), "is a directory"),
        (archive([empty("f"), empty("f/g")]), "\"f\" is not a directory"),
        (archive([symlink("a", "b"), symlink("b", "/a"), empty("a/f")]), "loops"),
        (archive([symlink("a", "x/".repeat(2000)), empty(format!("a/{}f", "y/".repeat(99)))]), "longer than"),
        (one(empty("f").owner(1 << 32, 0)), "out of Linux's range"),
        (one(device(b'3', "f", 4096, 0)), "4096:0"),
        (one(empty("f").xattr("user.big", noise(1, 5000))), "\"user.big\" of 5000 bytes does not fit"),
        (one(symlink("s", "t").xattr("user.a", "b")), "only for files"),
        (one(empty("f").xattr("security.capability", "x")), "capabilities"),
        (one(empty("f").xattr("system.posix_acl_access", acl(&[(1, 7, 0)]))), "not a valid ACL"),
    ];
    let mut chain = Chain::new();
    for (archive, cause) in cases {
        let error = chain.try_add(&archive).expect_err(cause);
        assert!(error.is_bad_input() && error.to_string().contains(cause), "{cause}: {error}");
        assert_eq!(chain.dir.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
#[ignore = "takes a minute"]
fn counts_are_limited() {
    let links = (0..65_000).map(|n| link(n.to_string(), "f"));
    let directories = (0..600).map(|n| empty(format!("{n}/{}f", "d/".repeat(2000))));
    for (archive, cause) in [
        (archive([empty("f")].into_iter().chain(links)), "65000 names"),
        (archive(directories), "1000000 directories"),
        (vec![0; 65 << 20], "follow its end marker"),
    ] {
        let error = Chain::new().try_add(&archive).unwrap_err();
        assert!(error.is_bad_input() && error.to_string().contains(cause), "{cause}: {error}");
    }
}

#[test]
fn the_deepest_tree_is_created_and_removed() {
    let mut chain = Chain::new();
    chain.add(&archive([empty("d/".repeat(2047) + "f")]));
    chain.add(&archive([empty(".wh.d")]));
    assert_eq!(chain.tree().len(), 1);
}

#[test]
fn failures_of_the_host_are_not_blamed_on_the_archive() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::from_raw_os_error(5))
        }
    }
    let dir = tempfile::tempdir().unwrap();
    let output = dir.path().join("layer");
    for error in [
        convert(&[], archive([]).chain(Broken), &output),
        convert(&[], io::empty(), &output.join("missing")),
        convert(&[dir.path().join("missing")], io::empty(), &output),
    ] {
        assert!(!error.unwrap_err().is_bad_input());
    }
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_parent_from_another_version_is_refused() {
    let mut chain = Chain::new();
    chain.add(&[]);
    let mut bytes = fs::read(&chain.layers[0]).unwrap();
    let label = bytes.windows(10).position(|window| window == b"aenv-oci-1").unwrap();
    bytes[label + 9] = b'9';
    fs::write(&chain.layers[0], bytes).unwrap();
    let error = chain.try_add(&[]).unwrap_err();
    assert!(!error.is_bad_input() && error.to_string().contains("version 9"), "{error}");
}

#[test]
fn a_parent_that_is_no_filesystem_is_refused() {
    let mut chain = Chain::new();
    let (raw, layer) = (chain.dir.path().join("raw"), chain.dir.path().join("foreign"));
    fs::write(&raw, noise(1, 8192)).unwrap();
    import_raw(&raw, &layer).unwrap();
    chain.layers.push(layer);
    assert!(chain.try_add(&[]).unwrap_err().to_string().contains("superblock"));
}

#[test]
fn damage_to_a_parent_never_panics() {
    let mut chain = Chain::new();
    chain.add(&archive(sample()));
    let sound = fs::read(&chain.layers[0]).unwrap();
    // Small numbers are what structures are made of. Names and file data are left alone.
    let telling = |at: &usize| sound[*at] != 0 && sound[*at + 1..][..3].contains(&0);
    let places: Vec<usize> = (4096..sound.len() - 8192).filter(telling).collect();
    let child =
        archive([empty("s/new/file"), dir("d"), link("m", "l"), empty("d/.wh.e"), empty(".wh..wh..opq")]);
    let (mut rng, mut noticed) = (Rng::with_seed(1), 0);
    for _ in 0..400 {
        let mut bytes = sound.clone();
        for _ in 0..3 {
            bytes[rng.choice(&places).unwrap() + rng.usize(..2)] = [0, 1, 0xff, rng.u8(..)][rng.usize(..4)];
        }
        fs::write(&chain.layers[0], bytes).unwrap();
        let outcome = convert(&chain.layers, &child[..], &chain.dir.path().join("child"));
        noticed += usize::from(outcome.is_err_and(|error| !error.is_bad_input()));
    }
    assert!(noticed > 100, "{noticed}");
}

#[test]
fn damage_to_an_archive_never_panics() {
    let (chain, sound, mut rng) = (Chain::new(), archive(sample().into_iter().take(1)), Rng::with_seed(2));
    let mut refused = 0;
    for _ in 0..150 {
        let mut bytes = sound.clone();
        bytes[rng.usize(..1536)] = [b'7', b'\n', 0xff, rng.u8(..)][rng.usize(..4)];
        for start in [0, 1024] {
            let mut header = tar::Header::from_byte_slice(&bytes[start..start + 512]).clone();
            header.set_cksum();
            bytes[start..start + 512].copy_from_slice(header.as_bytes());
        }
        refused += usize::from(!chain.accepts(&bytes));
    }
    assert!((5..145).contains(&refused), "{refused}");
}
