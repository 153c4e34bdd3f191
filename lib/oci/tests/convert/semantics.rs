//! Each rule of unpacking, against umoci.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use crate::chain::{Chain, run};
use crate::layer::*;
use crate::tree;

const NOBODY: u32 = u32::MAX;

fn named_acl() -> Vec<u8> {
    acl(&[(1, 7, NOBODY), (2, 6, 70_000), (4, 4, NOBODY), (8, 5, 10), (16, 7, NOBODY), (32, 1, NOBODY)])
}

#[test]
fn every_type_keeps_its_metadata() {
    let mut holes = noise(1, 40_000);
    holes[4096..20_000].fill(0);
    holes[30_000..].fill(0);
    Chain::like_umoci([archive([
        dir("./").mode(0o711).owner(3, 4),
        dir("tmp/").mode(0o1777),
        entry(0, "old-style/"),
        empty("empty").mode(0),
        file("setuid", "x").mode(0o6755).owner(4_000_000_000, 70_000),
        file("pax-owner", noise(2, 4096)).pax("uid", "3000000").pax("gid", "65536"),
        file("holes", holes),
        empty("nanoseconds").pax("mtime", "1600000000.123456789123"),
        empty("before-1970").pax("mtime", "-1000.25"),
        empty("after-2038").pax("mtime", "7000000000.5"),
        device(b'3', "null", 1, 3),
        device(b'3', "zero-zero", 0, 0),
        device(b'4', "wide", 4095, 1_048_575).owner(0, 6),
        entry(b'6', "fifo"),
        symlink("fast", "a".repeat(59)).owner(7, 8),
        symlink("slow", "a".repeat(60)),
        symlink("longest", "a/".repeat(2047) + "a"),
        empty("n".repeat(255)),
        empty(b"caf\xe9 \xff\n\\"),
        empty("ignored").pax("path", format!("{0}/{0}/\u{e9}\n", "p".repeat(200))),
        symlink("pax-link", "ignored").pax("linkpath", "t".repeat(300)),
        dir("states-a-size").size(512),
        empty("last"),
    ])]);
}

#[test]
fn whiteouts_hide_lower_layers_only_wherever_they_stand() {
    let lower =
        ["a", "b", "c", "d", "e"].map(|top| ["x", "sub/y", "sub/deep/z"].map(|it| format!("{top}/{it}")));
    Chain::like_umoci([
        archive(lower.as_flattened().iter().map(|path| file(path, path)).chain([empty("f"), empty("g")])),
        archive([
            empty("a/.wh..wh..opq"),
            empty("a/new"),
            empty("b/sub/new"),
            empty("b/.wh..wh..opq"),
            empty(".wh.c"),
            empty("d/sub/deep/new"),
            empty(".wh.d"),
            dir("e/sub"),
            dir("e/.wh.sub"),
            file("f", "kept"),
            empty(".wh.f"),
            file(".wh.missing", "with data"),
            empty("missing/.wh..wh..opq"),
        ]),
        archive([empty("c/again"), empty(".wh..wh..opq")]),
    ]);
}

#[test]
fn an_entry_replaces_one_of_any_other_type() {
    let make = |kind, name: String| match kind {
        0 => vec![file(&name, &name)],
        1 => vec![dir(&name), file(format!("{name}/inner/{}", name.len()), "x")],
        2 => vec![symlink(name, "t".repeat(80))],
        3 => vec![device(b'3', &name, 1, 5)],
        _ => vec![link(name, "target")],
    };
    let layer = |pick: fn(u32) -> u32| {
        let entries = (0..25).flat_map(|pair| make(pick(pair), format!("n{pair}")));
        archive([file("target", "t")].into_iter().chain(entries))
    };
    Chain::like_umoci([layer(|pair| pair / 5), layer(|pair| pair % 5)]);
}

#[test]
fn hard_links_share_an_inode_across_layers() {
    Chain::like_umoci([
        archive([file("d/a", "one"), link("b", "d/a"), link("c", "/b"), symlink("s", "d"), entry(b'6', "p")]),
        archive([
            link("e", "s/a").mode(0o600),
            link("t", "s"),
            link("q", "../p"),
            empty(".wh.b"),
            file("c", "2"),
        ]),
        archive([empty(".wh.d"), empty(".wh.s")]),
    ]);
}

#[test]
fn paths_stay_inside_the_root() {
    let outside = tempfile::tempdir().unwrap();
    let host = outside.path().to_str().unwrap();
    Chain::like_umoci([
        archive([
            dir("usr/lib"),
            symlink("lib", "usr/lib"),
            symlink("usr/up", "../../../.."),
            symlink("host", host),
            symlink("ghost", "missing/../usr/./lib//"),
            symlink("long", format!("{}usr", "./".repeat(100))),
        ]),
        archive([
            empty("../../above"),
            empty(format!("{host}/absolute")),
            empty("host/through"),
            empty("lib/a"),
            empty("lib/../lexical"),
            empty("usr/up/usr/up/b"),
            empty("ghost/c"),
            empty("long/lib/d"),
        ]),
        archive([empty("lib/.wh.a"), empty("host/.wh..wh..opq"), dir("lib"), empty("lib/e")]),
    ]);
    assert_eq!(outside.path().read_dir().unwrap().count(), 0);
}

#[test]
fn extended_attributes_are_set_replaced_and_inherited() {
    let capability = [&[1, 0, 0, 2, 10, 0x20][..], &[0; 14]].concat();
    let overlay = ["opaque", "redirect", "origin", "impure", "nlink", "upper", "metacopy", "other"];
    Chain::like_umoci([
        archive([
            empty("small").xattr("user.a", "line\nbreak=\0").xattr("user.b", "x"),
            empty("fills-inode").xattr("user.abcd", noise(1, 68)),
            empty("fills-block").xattr("user.abcd", noise(2, 4040)),
            (0..40).fold(empty("many"), |entry, n| entry.xattr(&format!("user.{}", n * n), noise(n, 33))),
            empty("ping").owner(1, 1).xattr("security.capability", capability),
            symlink("link", "x").xattr("trusted.t", noise(3, 200)),
            device(b'3', "device", 1, 3).xattr("security.s", noise(4, 200)),
            empty("skipped").xattr("security.selinux", "x").xattr("com.apple.x", "x").xattr("user.empty", ""),
            overlay.iter().fold(dir("overlay"), |it, name| it.xattr(&format!("trusted.overlay.{name}"), "y")),
            empty("acl").mode(0o4600).xattr("system.posix_acl_access", named_acl()),
            empty("plain-acl").xattr("system.posix_acl_access", acl(&[(1, 6, 0), (4, 4, 0), (32, 0, 0)])),
            dir("shared").mode(0o2770).owner(5, 6).xattr("system.posix_acl_default", named_acl()),
            dir("loses").xattr("user.big", noise(5, 999)),
            dir("gains").xattr("user.small", "x"),
        ]),
        archive([
            empty("shared/implied/twice/file"),
            dir("shared/stated"),
            dir("loses"),
            dir("gains").xattr("user.big", noise(6, 999)),
            empty(".wh.many"),
            empty(".wh.link"),
        ]),
    ]);
}

#[test]
fn archives_may_be_empty_or_lack_their_ending() {
    let cut = |name, len| archive([file(name, "data")])[..len].to_vec();
    let chain = Chain::like_umoci([vec![], archive([]), cut("a", 516), cut("b", 1024), cut("c", 1536)]);
    assert_eq!(chain.tree().len(), 4);
}

#[test]
fn directories_grow_and_shrink_across_layers() {
    let name = |n: usize| format!("{n}\u{e9}{}", "x".repeat(n % 200));
    let add = |range: std::ops::Range<usize>| archive(range.map(|n| empty(format!("d/{}", name(n)))));
    let remove = |range: std::ops::Range<usize>| archive(range.map(|n| empty(format!("d/.wh.{}", name(n)))));
    Chain::like_umoci([
        add(0..20),
        add(20..200),
        add(200..400),
        remove(0..250),
        remove(250..370),
        remove(0..399),
    ]);
}

/// umoci refuses the oldest of these formats, so the files themselves are the reference.
#[test]
fn sparse_files_of_every_format_keep_their_content() {
    let source = tempfile::tempdir().unwrap();
    let path = source.path().join("sparse");
    let file = File::create(&path).unwrap();
    (0..60).for_each(|n| file.write_all_at(&noise(n, 700), 9000 + n * 20_000).unwrap());
    file.set_len(2_000_001).unwrap();
    for format in ["-Hgnu", "--sparse-version=0.0", "--sparse-version=0.1", "--sparse-version=1.0"] {
        let mut tar = Command::new("tar");
        tar.args(["-cS", "--hole-detection=raw", "-f-"]).args((format != "-Hgnu").then_some("-Hposix"));
        let archive = run(tar.args([format, "sparse"]).current_dir(&source));
        assert!(archive.len() < 200_000);
        let mut chain = Chain::new();
        chain.add(&archive);
        assert_eq!(
            chain.tree()[Path::new("/sparse")].content,
            tree::hash(&fs::read(&path).unwrap()),
            "{format}"
        );
    }
}

#[test]
fn ustar_prefixes_and_a_global_comment_are_understood() {
    let path = format!("/{0}/{0}", "u".repeat(90));
    let mut builder = tar::Builder::new(archive([file("g", "13 comment=x\n").flag(b'g')])[..1024].to_vec());
    builder.append_data(&mut tar::Header::new_ustar(), &path[1..], &[][..]).unwrap();
    let mut chain = Chain::new();
    chain.add(&builder.into_inner().unwrap());
    assert_eq!(chain.tree().into_keys().next_back().unwrap(), Path::new(&path));
}
