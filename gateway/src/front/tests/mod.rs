//! A real gateway and scheduler in front of mock nodes, for the failures that real ones give only by chance.

mod hangups;
mod mock;
mod requests;
mod views;

use std::{sync::Arc, time::Duration};

use axum::body::Body;
use http::Request;
use http_body_util::BodyExt;
use serde_json::Value;
use tokio::{net::TcpListener, task::JoinSet};

use self::mock::{Node, Owners};
use super::{Front, call::Reply};
use crate::{
    config::{self, Config},
    nodes::Nodes,
    scheduler::{Scheduler, Strategy},
};

const API_KEY: &str = "api-key";
const CLUSTER_KEY: &str = "0123456789abcdef0123456789abcdef";
/// A sandbox on node `a`.
const ID: &str = "00000000000040008000000000000001";

struct Cluster {
    a: Arc<Node>,
    b: Arc<Node>,
    owners: Owners,
    front: Arc<Front>,
    url: String,
    client: Nodes,
    _tasks: JoinSet<()>,
}

impl Cluster {
    async fn start() -> Self {
        let owners = Owners::default();
        owners.lock().insert(ID.into(), ("a".into(), 0));
        let (a, b) = (Node::start("a", owners.clone()).await, Node::start("b", owners.clone()).await);
        let Config { discovery, .. } =
            Config::default().with_nodes(vec![a.address.url.clone(), b.address.url.clone()]);
        let (nodes, mut tasks) = (Nodes::new(CLUSTER_KEY.parse().unwrap(), None).unwrap(), JoinSet::new());
        let scheduler = Scheduler::local(Strategy::default(), &discovery, nodes.clone(), &mut tasks).unwrap();
        while scheduler.nodes().await.unwrap().len() < 2 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let settings =
            config::Gateway { node_timeout_secs: 3, start_wait_secs: 3, ..config::Gateway::default() };
        let front =
            Front::new(&settings, aenv_keys::Keyring::new(API_KEY, None).unwrap(), nodes.clone(), scheduler)
                .unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let serving = front.clone();
        tasks.spawn(async move { serving.accept(listener).await });
        Self { a, b, owners, front, url, client: nodes, _tasks: tasks }
    }

    async fn open(
        &self,
        route: &str,
        headers: &[(&str, &str)],
        body: Body,
    ) -> http::Response<hyper::body::Incoming> {
        let (method, path) = route.split_once(' ').unwrap();
        let mut request = Request::builder().method(method).uri(path).body(body).unwrap();
        for (name, value) in [("x-api-key", API_KEY)].iter().chain(headers) {
            request.headers_mut().insert(name.parse::<http::HeaderName>().unwrap(), value.parse().unwrap());
        }
        self.client.send(&self.url, request).await.unwrap()
    }

    async fn send(&self, route: &str, headers: &[(&str, &str)], body: &str) -> Reply {
        let (head, body) = self.open(route, headers, body.to_owned().into()).await.into_parts();
        let node = head.headers.get("x-aenv-node").map_or("", |it| it.to_str().unwrap()).into();
        Reply {
            node,
            status: head.status,
            headers: head.headers,
            body: body.collect().await.unwrap().to_bytes(),
        }
    }

    async fn ask(&self, route: &str) -> Reply {
        self.send(route, &[], "").await
    }
}

impl Reply {
    fn json(&self) -> Value {
        self.parse().unwrap()
    }

    fn rows(&self) -> Vec<Value> {
        self.parse().unwrap()
    }
}

async fn until(holds: impl Fn() -> bool) {
    let polling = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), polling).await.expect("the condition comes to hold");
}

fn failure(reply: &Reply) -> (u16, Value) {
    (reply.status.as_u16(), reply.json()["error_code"].take())
}
