//! What is asked of an origin, and what becomes of its bad replies.

use aenv_overlaybd::{LayerWriter, Packing};

use super::*;
use crate::RepositorySettings;

const DISK: usize = 4 * CHUNK;

/// The origin has a packed layer whose disk is `noise(DISK)`. Its plain form is at `plain`.
fn packed_layer() -> Fixture {
    let dir = TempDir::new().unwrap();
    let (plain, packed) = (dir.path().join("plain"), dir.path().join("packed"));
    let mut writer = LayerWriter::create(&plain, DISK as u64).unwrap();
    writer.write(0, &noise(DISK)).unwrap();
    writer.finish().unwrap();
    aenv_overlaybd::pack(&plain, &packed, Packing::default()).unwrap();
    let fixture = Fixture::of(fs::read(packed).unwrap());
    fs::copy(plain, fixture.dir.path().join("plain")).unwrap();
    fixture
}

fn holds_the_disk(stack: &Stack) -> bool {
    let mut disk = vec![0; DISK];
    stack.read_at(&mut disk, 0).unwrap();
    disk == noise(DISK)
}

#[test]
fn local_layers_start_nothing_and_mix_with_pointers() {
    let it = packed_layer();
    let (lazy, plain) = (it.caching(), it.dir.path().join("plain"));
    assert!(holds_the_disk(&lazy.stack(std::slice::from_ref(&plain)).unwrap()));
    assert!(!it.access.cache_dir.exists() && it.cached_bytes() == 0);

    let mut paths = vec![it.foreign.clone(); 40];
    paths.extend([plain, it.ours.clone()]);
    let stack = lazy.stack(&paths).unwrap();
    assert!(stack.layers().len() == 42 && holds_the_disk(&stack));
    assert!(it.registry.bytes_asked() <= 2 * it.blob.len());

    paths[7] = it.dir.path().join("absent");
    assert!(lazy.stack(&paths).unwrap_err().to_string().contains("absent"));
}

#[test]
fn scattered_reads_fetch_only_their_chunks_and_sequential_ones_make_large_requests() {
    let it = Fixture::with_chunks(96);
    let lazy = it.caching();
    let source = lazy.source(&it.ours).unwrap();
    assert_eq!(it.touch(&source, &[90, 3, 40, 41, 20, 3]), 5);
    assert_eq!(it.registry.bytes_asked(), 5 * CHUNK);

    it.check_all(&source);
    assert_eq!(it.registry.bytes_asked(), it.blob.len(), "each chunk is fetched once");
    assert!(it.registry.requests() < 40, "{}", it.registry.requests());
    assert!(source.read_into(&mut [0; 2], it.blob.len() as u64 - 1).is_err());
}

#[test]
fn readers_of_one_chunk_share_one_slow_request_and_hold_up_no_other() {
    let it = Fixture::with_chunks(8);
    let source = it.caching().source(&it.ours).unwrap();
    it.touch(&source, &[6]);
    it.registry.with(|state| state.stalled = true);
    thread::scope(|scope| {
        for reader in 0..8 {
            let (it, source) = (&it, &source);
            scope.spawn(move || it.check(source, reader * 9000, 9000));
        }
        wait_until(|| it.registry.requests() == 2);
        it.touch(&source, &[6]);
        it.registry.with(|state| state.stalled = false);
    });
    assert_eq!(it.registry.requests(), 2);
}

#[test]
fn short_empty_and_wrong_replies_are_fetched_again() {
    let it = Fixture::with_chunks(3);
    let script = [Reply::Short, Reply::Empty, Reply::Wrong, Reply::Status(503), Reply::Wrong];
    it.registry.with(|state| state.script = script.into());
    it.check(&it.caching().source(&it.ours).unwrap(), 0, 3 * CHUNK);
    assert_eq!(it.registry.requests(), script.len() + 1);
}

#[test]
fn an_origin_that_stays_wrong_absent_or_silent_is_an_error_and_is_used_again_afterwards() {
    let it = Fixture::with_chunks(3);
    let failure = |source: &dyn Source| source.read_into(&mut [0; 9], CHUNK as u64).unwrap_err().to_string();
    let source = it.impatient().source(&it.ours).unwrap();
    it.registry.with(|state| state.stalled = true);
    assert!(failure(&source).contains("does not answer"));
    it.registry.with(|state| (state.stalled, state.usual) = (false, Reply::Wrong));
    // On a busy host even a reply on loopback can take longer than this patience.
    wait_until(|| failure(&source).contains("offset 262144 of sha256:"));

    let source = it.caching().source(&it.ours).unwrap();
    it.registry.with(|state| state.usual = Reply::Status(404));
    assert!(failure(&source).contains("/image@sha256:"), "{}", failure(&source));
    assert!(it.cache_files().is_empty());
    it.registry.with(|state| state.usual = Reply::Right);
    it.check_all(&source);
}

#[test]
#[ignore = "waits until the registry client has given up, about 4 s"]
fn an_outage_that_outlasts_the_clients_own_retries_is_ridden_out() {
    let it = Fixture::with_chunks(1);
    it.registry.with(|state| state.script = [Reply::Status(503); 7].into());
    assert_eq!(it.touch(&it.caching().source(&it.ours).unwrap(), &[0]), 8);
}

#[test]
fn wrong_replies_for_a_foreign_layer_are_caught_by_its_own_checksums() {
    for caching in [true, false] {
        let it = packed_layer();
        let lazy = if caching { it.caching() } else { Lazy::reading(it.access.clone()) };
        it.registry.with(|state| state.script = [Reply::Wrong].into());
        let stack = lazy.stack(std::slice::from_ref(&it.foreign)).unwrap();
        it.registry.with(|state| state.script = [Reply::Wrong].into());
        assert!(holds_the_disk(&stack));
        assert!(it.registry.with(|state| state.script.is_empty()));
    }
}

#[test]
fn a_foreign_blob_that_is_wholly_cached_is_kept_only_if_it_has_its_digest() {
    let it = Fixture::with_chunks(3);
    let lazy = it.caching();
    it.registry.with(|state| state.script = [Reply::Wrong].into());
    lazy.source(&it.foreign).unwrap().read_into(&mut [0], 0).unwrap();
    it.touch(&lazy.source(&it.foreign).unwrap(), &[2, 1]);
    wait_until_at_rest(&lazy);
    assert!(it.cache_files().is_empty());

    it.check_all(&lazy.source(&it.foreign).unwrap());
    wait_until_at_rest(&lazy);
    assert_eq!(it.cache_files().len(), 3);
}

#[test]
fn a_blob_that_fails_its_digest_after_it_was_read_is_named() {
    let it = Fixture::with_chunks(3);
    let lazy = it.caching();
    let (_sound, source) = (lazy.source(&it.ours).unwrap(), lazy.source(&it.foreign).unwrap());
    it.registry.with(|state| state.script = [Reply::Wrong].into());
    source.read_into(&mut [0], 0).unwrap();
    assert!(lazy.failed_digests().is_empty());
    it.touch(&source, &[2, 1]);
    wait_until(|| lazy.failed_digests().len() == 1);
    assert_eq!(lazy.failed_digests()[0].0, Digest::of(&it.blob));
}

#[test]
fn one_registry_cannot_supply_the_chunks_of_anothers_blob() {
    let (honest, other) = (Fixture::with_chunks(3), Fixture::with_chunks(3));
    let lazy = honest.caching();
    other.registry.with(|state| state.usual = Reply::Wrong);
    lazy.source(&other.foreign).unwrap().read_into(&mut [0], 0).unwrap();
    honest.check_all(&lazy.source(&honest.foreign).unwrap());
}

#[test]
fn a_pointer_into_the_repository_is_read_once_the_settings_lead_there() {
    let mut it = Fixture::with_chunks(3);
    let measured = measure(&it.blob[..]).unwrap();
    let (root, path) = (it.dir.path().join("repository"), it.dir.path().join("pointer"));
    fs::create_dir_all(root.join("layers/sha256")).unwrap();
    fs::write(root.join("layers/sha256").join(measured.digest.hex()), &*it.blob).unwrap();
    Pointer::new(measured.digest, measured.size, Origin::Repository, Some(measured.chunks))
        .write(&path)
        .unwrap();

    it.access.repository = RepositorySettings::Posix(it.dir.path().into());
    let lazy = it.caching();
    let source = lazy.source(&path).unwrap();
    assert!(source.read_into(&mut [0], 0).is_err());
    it.access.repository = RepositorySettings::Posix(root);
    lazy.reconfigure(it.access.clone()).unwrap();
    it.check_all(&source);
}
