//! What the local disk keeps, and what becomes of damage to it.

use std::os::unix::fs::FileExt;

use aenv_oci::Digest;

use super::{super::chunk::BlobKey, *};

#[test]
fn a_cache_of_a_quarter_of_the_working_set_reads_right_and_stays_within_its_bound() {
    let mut it = Fixture::with_chunks(32);
    for bound in [it.blob.len() as u64 / 4, room_for(1), 0] {
        it.access.cache_bytes = bound;
        let lazy = it.caching();
        let source = lazy.source(&it.ours).unwrap();
        thread::scope(|scope| {
            for seed in 0..4 {
                let (it, source, lazy) = (&it, &source, &lazy);
                scope.spawn(move || {
                    let mut random = fastrand::Rng::with_seed(seed);
                    for _ in 0..20 {
                        it.check(source, random.usize(..it.blob.len()), random.usize(..2 * CHUNK));
                        // Listing takes time, in which one file could be replaced by another.
                        let setup = lazy.0.setup();
                        let _no_eviction = setup.cache.lock();
                        // An empty directory takes a block.
                        assert!(it.cached_bytes() <= bound.max(4096));
                    }
                });
            }
            it.check_all(&source);
        });
        assert_eq!(it.cache_files().is_empty(), bound == 0);
        drop(source);
        wait_until_at_rest(&lazy);
    }
}

#[test]
fn contents_and_order_of_use_survive_a_restart() {
    let mut it = Fixture::with_chunks(24);
    it.access.cache_bytes = room_for(3);
    let after_restart = |chunks: &[usize]| it.touch(&it.caching().source(&it.ours).unwrap(), chunks);
    assert_eq!(after_restart(&[0, 5, 10]), 3);
    assert_eq!(after_restart(&[0]), 0);
    assert_eq!(after_restart(&[15]), 1);
    assert_eq!(after_restart(&[0, 10, 15]), 0, "5 was the least recently used");
    assert_eq!(after_restart(&[5]), 1);
}

#[test]
fn a_lower_bound_applies_at_once_and_keeps_what_was_used_last() {
    let mut it = Fixture::with_chunks(24);
    let lazy = it.caching();
    let source = lazy.source(&it.ours).unwrap();
    it.touch(&source, &[0, 5, 10, 15, 0]);
    it.access.cache_bytes = room_for(2);
    lazy.reconfigure(it.access.clone()).unwrap();
    assert!(it.cached_bytes() <= room_for(2));
    assert_eq!(it.touch(&source, &[15, 0]), 0);
}

#[test]
fn damaged_torn_swapped_and_missing_files_are_fetched_again() {
    let it = Fixture::with_chunks(7);
    let lazy = it.caching();
    it.check_all(&lazy.source(&it.foreign).unwrap());
    wait_until_at_rest(&lazy);
    let files = it.cache_files();
    let edit = |index: usize| File::options().write(true).open(&files[index]).unwrap();
    edit(0).write_all_at(b"damage", 123_456).unwrap();
    edit(1).set_len(CHUNK as u64 / 2).unwrap();
    edit(2).write_all_at(&vec![0; CHUNK + 256], 0).unwrap();
    fs::copy(&files[6], &files[3]).unwrap();
    fs::remove_file(&files[4]).unwrap();

    let before = it.registry.bytes_asked();
    it.check_all(&Lazy::reading(it.access.clone()).source(&it.foreign).unwrap());
    it.check_all(&lazy.source(&it.foreign).unwrap());
    assert_eq!(it.registry.bytes_asked() - before, 2 * 5 * CHUNK);

    wait_until_at_rest(&lazy);
    edit(5).set_len(0).unwrap();
    fs::write(files[0].with_file_name("debris"), "x").unwrap();
    it.check_all(&it.caching().source(&it.foreign).unwrap());
    assert_eq!(it.cache_files(), files);
}

#[test]
fn reads_are_right_when_the_disk_takes_nothing() {
    let it = Fixture::with_chunks(6);
    let lazy = it.caching();
    fs::write(&it.access.cache_dir, "no directory can be made here").unwrap();
    it.check_all(&lazy.source(&it.ours).unwrap());
    assert_eq!(it.registry.bytes_asked(), it.blob.len());
}

#[test]
fn the_cache_keeps_out_of_the_disks_reserve() {
    let mut it = Fixture::with_chunks(6);
    it.access.reserved_bytes = aenv_fs::space(it.dir.path()).unwrap().total;
    it.check_all(&it.caching().source(&it.ours).unwrap());
    assert!(it.cache_files().is_empty());
}

#[test]
fn a_reading_process_uses_the_cache_and_stores_nothing() {
    let it = Fixture::with_chunks(80);
    it.touch(&it.caching().source(&it.ours).unwrap(), &[1, 50]);
    it.check_all(&Lazy::reading(it.access.clone()).source(&it.ours).unwrap());
    assert_eq!((it.registry.bytes_asked(), it.cache_files().len()), (it.blob.len(), 2));
    assert!(it.registry.requests() < 30, "{}", it.registry.requests());
}

#[test]
fn the_background_fill_evicts_what_nobody_has_open_and_goes_on_when_there_is_more_room() {
    let mut it = Fixture::with_chunks(20);
    it.access.cache_bytes = room_for(6);
    it.touch(&it.caching().source(&it.foreign).unwrap(), &[3, 9]);
    it.access.background_fill = true;
    let lazy = it.caching();
    let source = lazy.source(&it.ours).unwrap();
    // The open layer holds the other reference.
    wait_until(|| Arc::strong_count(&lazy.0) == 2);
    assert_eq!(it.registry.bytes_asked(), (2 + 6) * CHUNK);

    let other = lazy.source(&it.foreign).unwrap();
    wait_until(|| Arc::strong_count(&lazy.0) == 3);
    assert_eq!(it.registry.bytes_asked(), (2 + 6) * CHUNK, "an open layer's chunks stay");
    assert_eq!(it.touch(&other, &[3, 9, 15]), 3);
    assert_eq!(it.touch(&other, &[3, 9, 15]), 0, "what nobody asked for goes first");
    drop(other);

    it.access.cache_bytes = room_for(30);
    lazy.reconfigure(it.access.clone()).unwrap();
    wait_until(|| Arc::strong_count(&lazy.0) == 2);
    it.registry.with(|state| state.usual = Reply::Status(404));
    it.check_all(&source);
}

#[test]
fn the_background_fill_ends_when_its_layer_is_closed() {
    let mut it = Fixture::with_chunks(20);
    it.access.background_fill = true;
    it.registry.with(|state| state.stalled = true);
    let lazy = it.caching();
    let source = lazy.source(&it.ours).unwrap();
    wait_until(|| it.registry.requests() == 1);
    drop(source);
    it.registry.with(|state| state.stalled = false);
    wait_until_at_rest(&lazy);
    assert_eq!(it.registry.requests(), 1);
}

#[test]
fn a_version_1_cache_is_read_and_a_newer_one_is_refused_and_kept() {
    let it = Fixture::with_chunks(1);
    let pointer = Pointer::new(Digest::of(b"layer"), 5, Origin::Registry("registry.test/image".into()), None);
    let key = BlobKey::of(&pointer).chunk(0);
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/cache");
    let mut found = [0; 5];
    assert!(Cache::reader(&fixture).read(key, 5, 0, &mut found) && found == *b"layer");

    let newer = it.access.cache_dir.join("v2");
    fs::create_dir_all(&newer).unwrap();
    assert!(Lazy::caching(it.access.clone()).err().unwrap().to_string().contains("upgrade aenv"));
    assert!(newer.exists());
}
