//! Seeded images over few names, so that entries collide in every way.

use fastrand::Rng;

use crate::chain::Chain;
use crate::layer::*;
use crate::tree;

fn path(rng: &mut Rng, names: &[&str]) -> String {
    Vec::from_iter((0..rng.usize(1..4)).map(|_| *rng.choice(names).unwrap())).join("/")
}

fn random_entry(rng: &mut Rng) -> Entry {
    let name = path(rng, &["a", "b", "c", "d"]);
    let entry = match rng.u8(..16) {
        0..4 => file(name, noise(rng.u64(..), rng.usize(..10_000))),
        4..8 => dir(name),
        8..10 => symlink(name, ["", "/"][rng.usize(..2)].to_owned() + &path(rng, &["a", "b", "c", ".."])),
        10..13 => link(name, path(rng, &["a", "b", "c", "d"])),
        13 => device(b'4', &name, rng.u32(..4096), rng.u32(..300)),
        14 => empty(format!("{name}/.wh..wh..opq")),
        _ => empty(format!("{}.wh.{}", &name[..name.len() - 1], &name[name.len() - 1..])),
    };
    let entry = entry.mode(rng.u32(..0o10000)).owner(rng.u64(..100_000), rng.u64(..100_000));
    let entry = entry.pax("mtime", format!("{}.{}", rng.u32(..1_000_000_000), rng.u32(..)));
    (0..rng.u64(..3)).fold(entry, |it, n| it.xattr(&format!("trusted.{n}"), noise(n, rng.usize(1..150))))
}

fn check(seed: u64) {
    println!("seed {seed}");
    let mut rng = Rng::with_seed(seed);
    let mut chain = Chain::new();
    for _ in 0..4 {
        // Entries that are refused, such as links to nothing, are dropped, and one is put to umoci.
        let (mut entries, mut refused) = (Vec::new(), None);
        for _ in 0..30 {
            entries.push(random_entry(&mut rng));
            let candidate = archive(entries.clone());
            if !chain.accepts(&candidate) {
                entries.pop();
                refused = Some(candidate);
            }
        }
        refused.inspect(|archive| chain.assert_umoci_refuses(archive));
        chain.add(&archive(entries));
        chain.checked();
    }
    tree::assert_same(&chain.tree(), &chain.unpack());
}

#[test]
fn random_images_unpack_as_in_umoci() {
    (0..2).for_each(check);
}

#[test]
#[ignore = "takes a minute"]
fn many_random_images_unpack_as_in_umoci() {
    (2..50).for_each(check);
}
