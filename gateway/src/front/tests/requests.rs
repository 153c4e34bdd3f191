//! Requests that one node serves: where they go, and when they go again.

use std::convert::Infallible;

use aenv_protocol::{
    api::{
        NO_ROOM,
        routes::{Access, Operation},
    },
    cluster::{CLAIM_HEADER, CLAIM_SPENT, KEY_HEADER, NO_WAIT_HEADER},
};
use axum::{body::Body, response::IntoResponse};
use futures_util::stream;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    CLUSTER_KEY, Cluster, ID, failure,
    mock::{error, no_room, ok},
    until,
};

const CREATE: &str = "POST /v2/sandboxes";
const ON_A: (&str, &str) = ("x-aenv-node", "a");
const KEY: (&str, &str) = ("idempotency-key", "k");
const TO_GUEST: [(&str, &str); 2] = [("e2b-sandbox-id", ID), ("e2b-sandbox-port", "80")];

#[tokio::test]
async fn every_route_of_the_table_has_a_handler() {
    let cluster = Cluster::start().await;
    [&cluster.a, &cluster.b].iter().for_each(|node| node.answers(|_| error(409, "scripted")));
    for row in Operation::ALL.iter().map(|it| it.row()).filter(|it| it.access != Access::Cluster) {
        let route = format!("{} {}", row.method, row.path.replace("{sandboxID}", ID).replace(['{', '}'], ""));
        let reply = cluster.ask(&route).await;
        assert!(!String::from_utf8_lossy(&reply.body).contains("no route"), "{route}");
    }
}

#[tokio::test]
async fn wrong_key_and_cluster_routes_reach_no_node() {
    let cluster = Cluster::start().await;
    assert_eq!(cluster.send("GET /sandboxes", &[("x-api-key", "wrong")], "").await.status, 401);
    for route in
        ["GET /aenv/cluster/status", "PUT /aenv/cluster/draining", "GET /sandboxes/../aenv/cluster/status"]
    {
        assert_eq!(cluster.send(route, &[(KEY_HEADER, CLUSTER_KEY)], "").await.status, 404, "{route}");
    }
    assert_eq!((cluster.a.requests(), cluster.b.requests()), (0, 0));

    cluster.send("GET /sandboxes", &[(KEY_HEADER, CLUSTER_KEY)], "").await;
    cluster
        .send("GET /aenv/cluster/status", &[TO_GUEST[0], TO_GUEST[1], (KEY_HEADER, CLUSTER_KEY)], "")
        .await;
    assert_eq!(cluster.a.requests(), 2);
    assert!(cluster.a.seen.lock().iter().all(|(head, _)| !head.headers.contains_key(KEY_HEADER)));
}

#[tokio::test]
async fn not_found_names_the_reason_that_a_node_knows() {
    let cluster = Cluster::start().await;
    cluster.a.answers(|_| error(404, "not found"));
    cluster.b.answers(|_| error(404, "not found: it ended as vm_crashed"));
    let reply = cluster.ask(&format!("POST /sandboxes/{}/connect", "7".repeat(32))).await;
    assert_eq!(
        (reply.status.as_u16(), reply.error().message),
        (404, "not found: it ended as vm_crashed".into())
    );
}

#[tokio::test]
async fn traffic_for_a_sandbox_that_no_node_has_is_told_the_reason_that_one_knows() {
    let (cluster, id) = (Cluster::start().await, "7".repeat(32));
    for (found, ending) in [(json!(null), ""), (json!({ "name": "expired" }), ": it ended as expired")] {
        cluster.a.answers(|_| ok(json!(null)));
        cluster.b.answers(move |_| ok(found.clone()));
        let reply = cluster.send("GET /", &[(TO_GUEST[0].0, &id), TO_GUEST[1]], "").await;
        assert_eq!(
            (reply.status.as_u16(), reply.error().message),
            (502, format!("The sandbox was not found{ending}"))
        );
    }
}

#[tokio::test]
async fn create_that_a_node_refuses_goes_to_another_and_its_key_with_it() {
    let cluster = Cluster::start().await;
    cluster.a.answers(|_| no_room());
    assert_eq!(cluster.send(CREATE, &[ON_A, KEY], "{}").await.node, "b");
    cluster.a.answers(|_| ok(json!({})));
    assert_eq!(cluster.send(CREATE, &[ON_A, KEY], "{}").await.node, "b");
    assert_eq!(cluster.a.requests(), 1);

    [&cluster.a, &cluster.b].iter().for_each(|node| node.answers(|_| no_room()));
    assert_eq!(failure(&cluster.ask(CREATE).await), (429, NO_ROOM.into()));
}

#[tokio::test]
async fn create_whose_claim_is_spent_gets_a_new_one_and_may_go_to_the_same_node() {
    let cluster = Cluster::start().await;
    assert_eq!(cluster.send(CREATE, &[ON_A, KEY], "{}").await.node, "a");
    let first = cluster.a.seen.lock()[0].0.headers[CLAIM_HEADER].clone();
    cluster.a.answers(move |it| {
        if it.headers[CLAIM_HEADER] == first { error(409, CLAIM_SPENT) } else { ok(json!({})) }
    });
    let reply = cluster.send(CREATE, &[ON_A, KEY], "{}").await;
    assert_eq!((reply.status.as_u16(), &*reply.node, cluster.a.requests()), (200, "a", 3));
}

#[tokio::test]
async fn create_waits_at_the_gateway_and_at_no_node_until_one_has_room() {
    let cluster = Cluster::start().await;
    let refusals = std::sync::atomic::AtomicUsize::new(0);
    cluster.a.answers(|_| no_room());
    cluster.b.answers(move |_| match refusals.fetch_add(1, std::sync::atomic::Ordering::Relaxed) {
        0 => no_room(),
        _ => ok(json!({})),
    });
    let reply = cluster.send(CREATE, &[ON_A, KEY], "{}").await;
    assert_eq!((reply.status.as_u16(), &*reply.node), (200, "b"));
    assert!(cluster.a.seen.lock().iter().all(|(head, _)| head.headers.contains_key(NO_WAIT_HEADER)));

    cluster.b.answers(|_| no_room());
    let before = cluster.a.requests();
    assert_eq!(cluster.send(CREATE, &[(NO_WAIT_HEADER, "1")], "{}").await.status, 429);
    assert_eq!(cluster.a.requests(), before + 1);
}

#[tokio::test]
async fn create_that_was_never_sent_goes_to_another_unless_its_key_is_bound() {
    let cluster = Cluster::start().await;
    assert_eq!(cluster.send(CREATE, &[ON_A, KEY], "{}").await.node, "a");
    cluster.a.closed.cancel();
    assert_eq!(cluster.send(CREATE, &[ON_A], "{}").await.node, "b");
    assert_eq!(cluster.send(CREATE, &[ON_A, KEY], "{}").await.status, 503);
    assert_eq!(cluster.b.requests(), 1);
}

#[tokio::test]
async fn request_that_may_have_had_an_effect_is_not_repeated() {
    let cluster = Cluster::start().await;
    cluster.a.answers(|_| None);
    for (route, headers) in [(CREATE, &[ON_A][..]), ("POST /run", &TO_GUEST)] {
        let reply = cluster.send(route, headers, "{}").await;
        assert_eq!(failure(&reply), (500, "outcome_unknown".into()));
        assert_eq!(reply.header("should-retry"), Some("false"));
    }
    assert_eq!((cluster.a.requests(), cluster.b.requests()), (2, 0));
}

#[tokio::test]
async fn sandbox_on_a_silent_node_is_unreachable_and_then_sent_nothing() {
    let cluster = Cluster::start().await;
    cluster.a.frozen.cancel();
    let (read, kill) = (format!("GET /sandboxes/{ID}"), format!("DELETE /sandboxes/{ID}"));
    assert_eq!(failure(&cluster.ask(&read).await), (503, "node_unreachable".into()));
    let (killed, carried) = tokio::join!(cluster.ask(&kill), cluster.send("POST /", &TO_GUEST, ""));
    assert_eq!([failure(&killed), failure(&carried)], [0; 2].map(|_| (503, "node_unreachable".into())));
}

#[tokio::test]
async fn request_follows_a_moved_sandbox_with_its_body_but_a_guests_502_does_not() {
    let cluster = Cluster::start().await;
    cluster.owners.lock().insert(ID.into(), ("b".into(), 1));
    cluster.a.answers(|_| Some(StatusCode::BAD_GATEWAY.into_response()));
    assert_eq!(cluster.send("POST /run", &TO_GUEST, "input").await.status, 502);
    assert_eq!(cluster.b.requests(), 0);

    cluster.a.answers(|_| error(502, "not found"));
    assert_eq!(cluster.send("POST /proxy/run?q", &TO_GUEST, "input").await.status, 200);
    let (head, body) = cluster.b.seen.lock().pop().unwrap();
    assert_eq!((head.uri.to_string(), body), ("/proxy/run?q".into(), "input".into()));
}

#[tokio::test]
async fn not_found_is_believed_only_where_the_sandbox_is_or_if_it_is_nowhere() {
    let (cluster, route) = (Cluster::start().await, format!("POST /sandboxes/{ID}/timeout"));
    cluster.a.answers(|_| error(404, "paused"));
    assert_eq!(failure(&cluster.ask(&route).await), (404, "paused".into()));
    cluster.owners.lock().insert(ID.into(), ("b".into(), 1));
    assert_eq!(cluster.ask(&route).await.node, "b");
    cluster.owners.lock().clear();
    cluster.b.answers(|_| error(404, "ended"));
    assert_eq!(cluster.ask(&route).await.status, 404);
}

#[tokio::test]
async fn repeated_fork_or_snapshot_goes_to_the_node_that_served_it_after_a_move_or_the_end() {
    for route in ["fork", "snapshots"].map(|it| format!("POST /sandboxes/{ID}/{it}")) {
        let cluster = Cluster::start().await;
        assert_eq!(cluster.send(&route, &[KEY], "{}").await.node, "a");
        assert_eq!(cluster.ask(&format!("POST /aenv/sandboxes/{ID}/move")).await.json()["to"], "b");
        assert_eq!(cluster.send(&route, &[KEY], "{}").await.node, "a");
        assert_eq!(cluster.send(&route, &[(KEY.0, "new")], "{}").await.node, "b");
        cluster.owners.lock().clear();
        assert_eq!(cluster.send(&route, &[KEY], "{}").await.node, "a");

        cluster.owners.lock().insert(ID.into(), ("b".into(), 1));
        cluster.a.closed.cancel();
        assert_eq!(cluster.send(&route, &[(KEY.0, "newer")], "{}").await.node, "b");
    }
}

#[tokio::test]
async fn sandbox_whose_node_has_no_room_moves_once_and_resumes() {
    for (route, headers) in [(format!("POST /sandboxes/{ID}/connect"), &[][..]), ("GET /".into(), &TO_GUEST)]
    {
        let cluster = Cluster::start().await;
        cluster.a.answers(|_| no_room());
        let replies = futures_util::future::join_all([0; 3].map(|_| cluster.send(&route, headers, ""))).await;
        assert!(replies.iter().all(|reply| reply.status == 200), "{route}");
        assert_eq!((cluster.owners.lock()[ID].clone(), cluster.b.requests()), (("b".into(), 1), 3));
    }
}

#[tokio::test]
async fn traffic_waits_at_the_gateway_for_room_to_resume_but_a_guests_429_is_passed_on() {
    let cluster = Cluster::start().await;
    [&cluster.a, &cluster.b].iter().for_each(|node| node.answers(|_| no_room()));
    let making_room = async {
        until(|| cluster.b.requests() > 0).await;
        cluster.a.answers(|_| Some(StatusCode::TOO_MANY_REQUESTS.into_response()));
    };
    let (reply, ()) = tokio::join!(cluster.send("POST /run", &TO_GUEST, "input"), making_room);
    assert_eq!((reply.status.as_u16(), reply.body.len(), cluster.a.requests()), (429, 0, 2));
    let (head, body) = cluster.a.seen.lock().pop().unwrap();
    assert_eq!((head.headers.contains_key(NO_WAIT_HEADER), body), (true, "input".into()));
}

#[tokio::test]
async fn guest_answers_each_piece_of_a_body_before_the_next_is_sent() {
    let cluster = Cluster::start().await;
    let (pieces, mut sent) = tokio::sync::mpsc::unbounded_channel::<Result<&str, Infallible>>();
    pieces.send(Ok("one")).unwrap();
    let body = Body::from_stream(stream::poll_fn(move |context| sent.poll_recv(context)));
    let mut echo = cluster.open("POST /echo", &TO_GUEST, body).await.into_body();
    for (expected, next) in [("one", "two"), ("two", "three")] {
        assert_eq!(echo.frame().await.unwrap().unwrap().into_data().unwrap(), expected);
        pieces.send(Ok(next)).unwrap();
    }
}

#[tokio::test]
async fn upgrade_becomes_a_tunnel() {
    let cluster = Cluster::start().await;
    let host = format!("80-{ID}.localhost");
    let headers = [("host", host.as_str()), ("connection", "upgrade"), ("upgrade", "echo")];
    let response = cluster.open("GET /", &headers, Body::empty()).await;
    let mut tunnel = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
    tunnel.write_u32(42).await.unwrap();
    assert_eq!(tunnel.read_u32().await.unwrap(), 42);
}
