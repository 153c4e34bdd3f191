//! Real endpoints on loopback, with sources that the tests control.

use std::{io, net::UdpSocket, sync::atomic::AtomicU8, time::Duration};

use aenv_layerstore::peers::{Piece, Request, VERSION};
use bytes::Bytes;
use iroh::EndpointAddr;
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::{sleep, timeout},
};

use super::*;
use crate::parse_address;

const KEY: &str = "the key of a cluster";
const LONG: Duration = Duration::from_secs(120);
const SIZE: usize = 100_000;

/// Gives each piece filled with the first byte of its stripe's name.
#[derive(Clone, Default)]
struct Shelf(Arc<Log>);

#[derive(Default)]
struct Log {
    read: Mutex<Vec<Piece>>,
    discarded: Mutex<Vec<Piece>>,
    /// Reads wait for it.
    gate: tokio::sync::Mutex<()>,
    /// How many reads are yet to fail.
    failures: AtomicU8,
}

impl Source for Shelf {
    fn read(&self, piece: &Piece) -> io::Result<Vec<Bytes>> {
        drop(self.0.gate.blocking_lock());
        if self.0.failures.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            return Err(io::Error::other("no login"));
        }
        self.0.read.lock().push(piece.clone());
        Ok(vec![vec![piece.stripe()[0]; SIZE].into()])
    }

    fn discard(&self, piece: &Piece) {
        self.0.discarded.lock().push(piece.clone());
    }
}

fn piece(blob: u32) -> Piece {
    let (digest, chunks) = (format!("sha256:{blob:064}"), 0..1);
    serde_json::from_value(
        json!({ "origin": "repository", "digest": digest, "size": SIZE, "chunks": chunks }),
    )
    .unwrap()
}

/// On an address of loopback that no other test has, so that the port stays free.
fn free_address() -> SocketAddr {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    UdpSocket::bind(format!("127.0.77.{}:0", NEXT.fetch_add(1, Relaxed))).unwrap().local_addr().unwrap()
}

struct Node {
    peers: Peers,
    shelf: Arc<Log>,
    dir: TempDir,
}

impl Node {
    fn start(address: SocketAddr, fetch_timeout: Duration) -> Self {
        let (dir, shelf) = (TempDir::new().unwrap(), Shelf::default());
        let desk = UnixListener::bind(dir.path().join("desk")).unwrap();
        let settings = Settings { address, peers: BTreeSet::new(), lookup_timeout: LONG, fetch_timeout };
        Self { peers: Peers::start(settings, KEY, shelf.clone(), desk), shelf: shelf.0, dir }
    }

    async fn request(&self, piece: &Piece, wrong_from: Option<[u8; 8]>) -> Vec<u8> {
        let request = Request { version: VERSION, piece: piece.clone(), wrong_from };
        let (mut desk, mut answer) =
            (UnixStream::connect(self.dir.path().join("desk")).await.unwrap(), Vec::new());
        desk.write_all(format!("{}\n", json!(request)).as_bytes()).await.unwrap();
        desk.read_to_end(&mut answer).await.unwrap();
        answer
    }

    /// The name of the keeper that sent the piece, if any did.
    async fn fetch(&self, piece: &Piece) -> Option<[u8; 8]> {
        let answer = self.request(piece, None).await;
        let (keeper, bytes) = answer.split_first_chunk()?;
        assert!(bytes == [piece.stripe()[0]; SIZE]);
        Some(*keeper)
    }

    fn piece_kept_by(&self, keeper: &Self) -> Piece {
        let keeps =
            |it: &Piece| self.peers.0.roster.keeper(it.stripe()).unwrap().address == keeper.peers.address();
        (0..).map(piece).find(keeps).unwrap()
    }
}

async fn until(mut condition: impl FnMut() -> bool) {
    let polling = async {
        while !condition() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(LONG, polling).await.expect("the condition never came true");
}

async fn mesh<const N: usize>(fetch_timeout: Duration) -> [Node; N] {
    let nodes = std::array::from_fn(|_| Node::start(free_address(), fetch_timeout));
    let all = BTreeSet::from_iter(nodes.iter().map(|node| node.peers.address()));
    nodes.iter().for_each(|node| node.peers.tell(all.clone()));
    until(|| nodes.iter().all(|node| node.peers.report().connected.len() == N - 1)).await;
    nodes
}

#[tokio::test]
async fn nodes_agree_on_the_keeper_of_each_piece_and_do_without_one_that_leaves() {
    let nodes: [_; 3] = mesh(LONG).await;
    let pieces = nodes.each_ref().map(|keeper| nodes[0].piece_kept_by(keeper));
    for (keeper, piece) in nodes.iter().zip(&pieces) {
        futures_util::future::join_all(nodes.iter().map(|node| node.fetch(piece))).await;
        assert_eq!(*keeper.shelf.read.lock(), vec![piece.clone(); 3]);
    }
    let report = nodes[0].peers.report();
    assert_eq!([report.received_bytes, report.sent_bytes], [2 * SIZE as u64; 2]);

    let [a, b, c] = nodes;
    let kept_by_b = a.fetch(&pieces[1]).await;
    c.peers.stop().await;
    until(|| [&a, &b].iter().all(|node| node.peers.report().connected.len() == 1)).await;
    assert_eq!(a.fetch(&pieces[2]).await.unwrap(), b.fetch(&pieces[2]).await.unwrap());
    assert_eq!(a.fetch(&pieces[1]).await, kept_by_b);
}

#[tokio::test]
async fn successor_gets_the_address_and_is_used_by_a_peer_that_was_never_told_of_it() {
    let (old, other) = (Node::start(free_address(), LONG), Node::start(free_address(), LONG));
    assert_eq!(other.fetch(&piece(0)).await, None);
    let successor = async |node: &Node| {
        node.peers.tell([other.peers.address()].into());
        until(|| [node, &other].iter().all(|node| node.peers.report().connected.len() == 1)).await;
        let piece = other.piece_kept_by(node);
        other.fetch(&piece).await.unwrap();
        assert_eq!(*node.shelf.read.lock(), [piece]);
    };
    successor(&old).await;
    let new = Node::start(old.peers.address(), LONG);
    old.peers.stop().await;
    successor(&new).await;
}

#[tokio::test]
async fn keeper_is_shunned_for_wrong_bytes_which_it_drops_but_not_for_a_quick_no() {
    let [asker, keeper] = mesh(LONG).await;
    let piece = asker.piece_kept_by(&keeper);
    keeper.shelf.failures.store(1, Relaxed);
    assert_eq!(asker.fetch(&piece).await, None);
    let name = asker.fetch(&piece).await.unwrap();
    asker.request(&piece, Some(name)).await;
    assert_eq!(asker.peers.report().shunned, [keeper.peers.address()]);
    assert_eq!(asker.fetch(&piece).await, None);
    until(|| *keeper.shelf.discarded.lock() == [piece.clone()]).await;
}

#[tokio::test]
async fn slow_keeper_is_waited_for_once() {
    let [asker, keeper] = mesh(Duration::from_millis(100)).await;
    let (piece, _stuck) = (asker.piece_kept_by(&keeper), keeper.shelf.gate.lock().await);
    assert_eq!(asker.fetch(&piece).await, None);
    assert_eq!(asker.peers.report().shunned, [keeper.peers.address()]);
    assert!(asker.peers.0.roster.keeper(piece.stripe()).is_none());
}

#[tokio::test]
async fn caller_with_another_key_is_not_served_though_it_knows_whom_to_call() {
    let (node, address) = (Node::start(free_address(), LONG), free_address());
    let stranger = mesh::bind(address, Identities::new("another key").secret(address)).await.unwrap();
    let known =
        EndpointAddr::new(Identities::new(KEY).of(node.peers.address())).with_ip_addr(node.peers.address());
    let connection = stranger.connect(known, mesh::ALPN).await.unwrap();
    let request = json!(Request { version: VERSION, piece: piece(0), wrong_from: None });
    for message in [address.to_string(), request.to_string()] {
        if let Ok((mut question, _)) = connection.open_bi().await {
            let _ = question.write_all(message.as_bytes()).await;
        }
    }
    timeout(LONG, connection.closed()).await.unwrap();
    assert!(node.peers.report() == Report::default() && node.shelf.read.lock().is_empty());
    stranger.close().await;
}

#[test]
fn address_names_one_host_and_port() {
    assert!(parse_address("10.0.0.5:7946").is_ok() && parse_address("[fd00::5]:7946").is_ok());
    for text in ["0.0.0.0:7946", "[::]:7946", "10.0.0.5:0", "10.0.0.5", "node:7946", "224.0.0.1:7946"] {
        assert!(parse_address(text).is_err(), "{text}");
    }
}
