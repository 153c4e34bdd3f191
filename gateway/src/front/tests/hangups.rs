//! What becomes of a call whose client hangs up.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::{API_KEY, Cluster, ID, until};
use crate::scheduler::Want;

/// The mock nodes have 100 MiB each.
fn whole_nodes(count: u32) -> Want {
    Want { count, memory_mib: Some(100), ..Want::default() }
}

impl Cluster {
    async fn hang_up_once(&self, route: &str, condition: impl Fn() -> bool) {
        tokio::select! {
            reply = self.send(route, &[("x-aenv-node", "a")], "{}") => panic!("answered {}", reply.status),
            () = until(condition) => {}
        }
    }
}

#[tokio::test]
async fn create_that_waits_in_a_nodes_front_is_dropped_and_its_room_given_back() {
    let cluster = Cluster::start().await;
    cluster.a.holds.send_replace(true);
    cluster.hang_up_once("POST /v2/sandboxes", || cluster.a.held() == 1).await;
    until(|| cluster.a.held() == 0).await;
    assert_eq!(cluster.front.schedule(whole_nodes(2)).await.unwrap().shares.len(), 2);
    assert_eq!((cluster.a.requests(), cluster.b.requests()), (0, 0));
}

#[tokio::test]
async fn create_that_waits_for_the_scheduler_is_never_sent() {
    let cluster = Cluster::start().await;
    let all = cluster.front.schedule(whole_nodes(2)).await.unwrap();
    let mut client = TcpStream::connect(cluster.url.trim_start_matches("http://")).await.unwrap();
    let request = format!("POST /v2/sandboxes HTTP/1.1\r\nhost: a\r\nx-api-key: {API_KEY}\r\n\r\n");
    client.write_all(request.as_bytes()).await.unwrap();
    assert!(timeout(Duration::from_millis(200), client.read_u8()).await.is_err());
    client.shutdown().await.unwrap();
    // The gateway closes its side once it has noticed.
    assert!(client.read_u8().await.is_err());
    drop(all);
    cluster.front.finish().await;
    assert_eq!((cluster.a.requests(), cluster.b.requests()), (0, 0));
}

#[tokio::test]
async fn kill_is_seen_through() {
    let cluster = Cluster::start().await;
    cluster.a.holds.send_replace(true);
    cluster.hang_up_once(&format!("DELETE /sandboxes/{ID}"), || cluster.a.held() == 1).await;
    // Its connection has ended.
    until(|| cluster.front.tasks.len() == 1).await;
    cluster.a.holds.send_replace(false);
    until(|| cluster.a.requests() == 1).await;
}
