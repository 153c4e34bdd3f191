//! Pulls through a stand-in for the node's peers.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixListener,
    sync::Arc,
    time::Duration,
};

use aenv_layerstore::peers::{PeerSettings, Request};
use parking_lot::Mutex;

use crate::{layout::*, mock::Mock, *};

/// An image of one layer, and a node whose peers send `sent(layer)` for it.
struct Scene {
    _layout: Layout,
    mock: Mock,
    layer: Vec<u8>,
    node: Node,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Scene {
    fn new(sent: fn(&[u8]) -> Vec<u8>) -> Self {
        let (layout, layer, mut node) = (Layout::new(), layer("file"), Node::new());
        layout.tag("v", layout.image(std::slice::from_ref(&layer)));
        let (socket, requests) = (node.dir.path().join("peers.sock"), Arc::new(Mutex::new(Vec::new())));
        let (listener, log) = (UnixListener::bind(&socket).unwrap(), requests.clone());
        let answer = [b"a keeper".to_vec(), sent(&layer)].concat();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let line = BufReader::new(&stream).lines().next().unwrap().unwrap();
                log.lock().push(serde_json::from_str(&line).unwrap());
                let _ = stream.write_all(&answer);
            }
        });
        node.images = node.images.with_peers(PeerSettings { socket, patience: Duration::from_secs(120) });
        Self { mock: Mock::new(&layout), _layout: layout, layer, node, requests }
    }

    /// Returns how many bytes of the layer came from the registry, and how many complaints were made.
    async fn pull(&self) -> (usize, usize) {
        let pulled = self.node.pull(&named(self.mock.name("v"))).await;
        assert_eq!(debugfs(&pulled.layers, "cat file"), "file");
        let complaints = self.requests.lock().iter().filter(|it| it.wrong_from.is_some()).count();
        (self.mock.bytes_served(&digest(&self.layer)), complaints)
    }
}

#[tokio::test]
async fn layer_comes_from_peers_unless_they_send_too_little_or_something_else() {
    let size = layer("file").len();
    assert_eq!(Scene::new(<[u8]>::to_vec).pull().await, (1, 0));
    assert_eq!(Scene::new(|layer| layer[1..].to_vec()).pull().await, (1 + size, 0));
    assert_eq!(Scene::new(|_| layer("evil")).pull().await, (1 + size, 1));
}

#[tokio::test]
async fn manifest_that_names_a_private_blob_does_not_get_it_from_peers() {
    let scene = Scene::new(<[u8]>::to_vec);
    let private = digest(&scene.layer);
    scene.mock.hook(
        move |request, reply| {
            if request.path.ends_with(&private) { mock::Reply::new(403, "") } else { reply }
        },
    );
    scene.node.refuses(&named(scene.mock.name("v")), PullErrorKind::Denied, "denied").await;
    assert_eq!(*scene.requests.lock(), []);
}
