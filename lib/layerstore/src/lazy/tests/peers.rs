//! Chunks through a stand-in for the node, whose one keeper is real.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixListener,
};

use parking_lot::Mutex;

use super::*;
use crate::peers::{PeerSettings, Piece, Request};

#[derive(Clone, Copy, PartialEq)]
enum Behaviour {
    Honest,
    /// About the last chunk of each piece.
    Lying,
    Silent,
}

/// Has the fixture's readers ask a node, and returns what that is asked.
fn start_node(fixture: &mut Fixture, behaviour: Behaviour) -> Arc<Mutex<Vec<Request>>> {
    let (socket, requests) = (fixture.dir.path().join("peers.sock"), Arc::new(Mutex::new(Vec::new())));
    let (listener, keeper, log) = (UnixListener::bind(&socket).unwrap(), keeper(fixture), requests.clone());
    let patience = Duration::from_millis(if behaviour == Behaviour::Silent { 50 } else { 120_000 });
    fixture.access.peers = Some(PeerSettings { socket, patience });
    thread::spawn(move || {
        let mut unanswered = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let line = BufReader::new(&stream).lines().next().unwrap().unwrap();
            let request: Request = serde_json::from_str(&line).unwrap();
            log.lock().push(request.clone());
            if behaviour == Behaviour::Silent {
                unanswered.push(stream);
            } else if request.wrong_from.is_none() {
                let mut bytes = keeper.read(&request.piece).unwrap().concat();
                *bytes.last_mut().unwrap() ^= u8::from(behaviour == Behaviour::Lying);
                let _ = stream.write_all(&[b"a keeper", &bytes[..]].concat());
            }
        }
    });
    requests
}

fn keeper(fixture: &Fixture) -> Keeper {
    let access = Access { cache_dir: fixture.dir.path().join("kept"), ..fixture.access.clone() };
    Keeper::open(access, PATIENCE).unwrap()
}

fn piece(fixture: &Fixture, chunks: std::ops::Range<u64>) -> Piece {
    let pointer = Pointer::read(&fixture.ours).unwrap().unwrap();
    Piece { origin: pointer.origin, digest: pointer.digest, size: pointer.size, chunks }
}

#[test]
fn readers_of_one_keeper_draw_a_blob_once_and_a_byte_each() {
    let mut fixture = Fixture::with_chunks(18);
    start_node(&mut fixture, Behaviour::Honest);
    for _ in 0..2 {
        let source = Lazy::reading(fixture.access.clone()).source(&fixture.ours).unwrap();
        fixture.check(&source, 14 * CHUNK, 4 * CHUNK);
    }
    assert_eq!(fixture.registry.bytes_asked(), fixture.blob.len() - 14 * CHUNK + 2);
}

#[test]
fn wrong_chunk_is_reported_and_comes_from_the_origin() {
    let mut fixture = Fixture::with_chunks(2);
    let requests = start_node(&mut fixture, Behaviour::Lying);
    fixture.check(&fixture.caching().source(&fixture.ours).unwrap(), 0, 2 * CHUNK);
    assert_eq!(requests.lock()[1].wrong_from, Some(*b"a keeper"));
    assert_eq!(fixture.registry.with(|it| it.requests.pop()), Some(CHUNK..fixture.blob.len()));
}

#[test]
fn node_that_is_stuck_is_waited_for_once_and_one_that_is_gone_never() {
    let mut fixture = Fixture::with_chunks(5);
    let requests = start_node(&mut fixture, Behaviour::Silent);
    fixture.touch(&Lazy::reading(fixture.access.clone()).source(&fixture.ours).unwrap(), &[0, 2, 4]);
    wait_until(|| !requests.lock().is_empty());
    assert_eq!(requests.lock().len(), 1);
    fixture.access.peers =
        Some(PeerSettings { socket: fixture.dir.path().join("gone"), patience: Duration::MAX });
    fixture.check_all(&fixture.caching().source(&fixture.ours).unwrap());
}

#[test]
fn peers_are_asked_for_nothing_that_has_no_hash_or_that_the_registry_refuses() {
    let mut fixture = Fixture::with_chunks(2);
    let requests = start_node(&mut fixture, Behaviour::Honest);
    let lazy = Lazy::reading(fixture.access.clone());
    fixture.check_all(&lazy.source(&fixture.foreign).unwrap());
    fixture.registry.with(|it| it.usual = Reply::Status(403));
    let refusal = lazy.source(&fixture.ours).unwrap().read_into(&mut [0], 0).unwrap_err();
    assert!(refusal.to_string().contains("denied"), "{refusal}");
    assert_eq!(*requests.lock(), []);
}

#[test]
fn keeper_fetches_a_chunk_once_until_it_is_discarded() {
    let fixture = Fixture::with_chunks(4);
    let (keeper, wanted) = (keeper(&fixture), piece(&fixture, 0..3));
    keeper.read(&piece(&fixture, 1..2)).unwrap();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert!(keeper.read(&wanted).unwrap().concat() == fixture.blob[..3 * CHUNK]));
        }
    });
    assert_eq!(fixture.registry.bytes_asked(), 3 * CHUNK);
    keeper.discard(&piece(&fixture, 1..2));
    keeper.read(&wanted).unwrap();
    assert_eq!(fixture.registry.bytes_asked(), 4 * CHUNK);
}

#[test]
fn keeper_refuses_a_registry_that_its_node_does_not_allow_and_chunks_past_the_end() {
    let mut fixture = Fixture::with_chunks(1);
    assert!(keeper(&fixture).read(&piece(&fixture, 0..2)).is_err());
    fixture.access.registries.allowed = Some(Vec::new());
    assert!(keeper(&fixture).read(&piece(&fixture, 0..1)).unwrap_err().to_string().contains("allows"));
    assert_eq!(fixture.registry.requests(), 0);
}
