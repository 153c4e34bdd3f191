//! Answers that are made of several nodes' answers.

use std::convert::Infallible;

use aenv_protocol::{
    api::{
        Page,
        openapi::{Limits, document},
        parse_cursor,
    },
    cluster::POSITION_HEADER,
};
use axum::{body::Body, response::IntoResponse};
use futures_util::{StreamExt, stream};
use http::request::Parts;
use http_body_util::BodyExt;
use serde_json::{Value, json};

use super::{
    Cluster, ID,
    mock::{Node, error, ok},
};
use crate::front::lists::Cursor;

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn at(millisecond: u64) -> Value {
    json!(jiff::Timestamp::from_millisecond(millisecond.cast_signed()).unwrap())
}

fn parameter(head: &Parts, name: &str) -> Option<String> {
    form_urlencoded::parse(head.uri.query()?.as_bytes()).find(|it| it.0 == name).map(|it| it.1.into())
}

/// Pages as a node does.
fn lists(node: &Node, rows: &[(u64, &str)]) {
    let rows: Vec<Cursor> = rows.iter().map(|(at, id)| (*at, (*id).into())).collect();
    node.answers(move |head| {
        let (cursor, mut rows) = (parse_cursor(&parameter(head, "nextToken").filter(|it| !it.is_empty())).unwrap(), rows.clone());
        if parameter(head, "order").is_some() {
            rows.retain(|it| cursor.as_ref().is_none_or(|cursor| it > cursor));
        } else {
            rows.retain(|it| cursor.as_ref().is_none_or(|cursor| it < cursor));
            rows.reverse();
        }
        let row = |(time, id): &Cursor| {
            json!({ "sandboxID": id, "snapshotID": id, "startedAt": at(*time), "cursor": format!("{time}-{id}"),
                "names": [], "templateID": "", "clientID": "", "envdVersion": "", "cpuCount": 1, "memoryMB": 1,
                "diskSizeMB": 1, "state": "running", "endAt": at(0), "metadata": {} })
        };
        let limit = parameter(head, "limit").map_or(100, |it| it.parse().unwrap());
        Some(Page::of(rows.into_iter().map(|it| (it.clone(), row(&it))), limit, false).into_response())
    });
}

#[tokio::test]
async fn pages_of_every_size_hold_each_row_once_in_a_nodes_order() {
    let cluster = Cluster::start().await;
    lists(&cluster.a, &[(9, "a"), (10, "b"), (10, "d"), (1000, "e")]);
    lists(&cluster.b, &[(10, "c"), (10, "d"), (1001, "f"), (1002, "g")]);
    for (route, expected) in
        [("/v2/sandboxes?", "gfedcba"), ("/v2/sandboxes?order=asc&", "abcdefg"), ("/snapshots?", "gfedcba")]
    {
        for limit in 1..=8 {
            let (mut found, mut token) = (String::new(), Some(String::new()));
            while let Some(after) = token {
                let page = cluster.ask(&format!("GET {route}limit={limit}&nextToken={after}")).await;
                token = page.header("x-next-token").map(String::from);
                assert!(page.rows().len() == limit || token.is_none() && !page.rows().is_empty());
                found.extend(page.rows().iter().map(|row| text(&row["sandboxID"])));
            }
            assert_eq!(found, expected, "{route}{limit}");
        }
    }
}

#[tokio::test]
async fn list_names_the_node_that_it_leaves_out_and_passes_on_a_refusal() {
    let cluster = Cluster::start().await;
    lists(&cluster.a, &[(1, "a")]);
    cluster.b.frozen.cancel();
    let reply = cluster.ask("GET /sandboxes").await;
    assert_eq!((reply.rows().len(), reply.header("x-aenv-missing-nodes")), (1, Some("b")));
    cluster.a.answers(|_| error(400, "no such filter"));
    assert_eq!(cluster.ask("GET /sandboxes?x").await.json()["message"], "no such filter");
}

#[tokio::test]
async fn node_whose_list_cannot_be_read_is_missing_unless_no_list_can() {
    let cluster = Cluster::start().await;
    lists(&cluster.a, &[(1, "a")]);
    cluster.b.answers(|_| Some(([("x-next-token", "1-b")], "[{}]").into_response()));
    let reply = cluster.ask("GET /v2/sandboxes").await;
    assert_eq!((reply.rows().len(), reply.header("x-aenv-missing-nodes")), (1, Some("b")));
    assert_eq!(reply.header("x-next-token"), None);
    cluster.a.answers(|_| ok(json!("no list")));
    assert_eq!(cluster.ask("GET /v2/sandboxes").await.status, 500);
}

#[tokio::test]
async fn logs_of_a_moved_sandbox_are_interleaved_and_cut_to_their_limit() {
    let cluster = Cluster::start().await;
    cluster.owners.lock().insert(ID.into(), ("a".into(), 2));
    let entry = |time: &u64| json!({ "timestamp": at(*time), "level": "info", "message": "", "fields": {} });
    let logs = move |times: &[u64]| json!({ "logs": Vec::from_iter(times.iter().map(entry)) });
    cluster.a.answers(move |_| ok(logs(&[4, 1])));
    cluster.b.answers(move |_| ok(logs(&[3, 2])));
    let reply = cluster.ask(&format!("GET /v2/sandboxes/{ID}/logs?direction=backward&limit=3")).await;
    assert_eq!(reply.json(), logs(&[4, 3, 2]));
}

#[tokio::test]
async fn event_stream_resumes_on_each_node_where_it_was() {
    let cluster = Cluster::start().await;
    for (node, now) in [(&cluster.a, 10), (&cluster.b, 20)] {
        node.answers(move |head| {
            let after =
                head.headers.get("last-event-id").map_or(now, |it| it.to_str().unwrap().parse().unwrap());
            let event =
                |lsn| json!({ "lsn": lsn, "time": at(0), "kind": "k", "actor": {}, "outcome": "failed" });
            let events = (after + 1..=now + 2).map(move |lsn| format!("id: {lsn}\ndata: {}\n\n", event(lsn)));
            let events = stream::iter(events).chain(stream::pending()).map(Ok::<_, Infallible>);
            Some(([(POSITION_HEADER, after.to_string())], Body::from_stream(events)).into_response())
        });
    }
    let (mut bookmark, mut seen) = (None::<String>, Vec::new());
    for _ in 0..4 {
        let headers = Vec::from_iter(bookmark.as_deref().map(|id| ("last-event-id", id)));
        let mut events = cluster.open("GET /aenv/events", &headers, Body::empty()).await.into_body();
        let first = events.frame().await.unwrap().unwrap().into_data().unwrap();
        let field =
            |name| str::from_utf8(&first).unwrap().lines().find_map(|it| it.strip_prefix(name)).unwrap();
        let event: Value = serde_json::from_str(field("data: ")).unwrap();
        seen.push(format!("{}{}", text(&event["node"]), event["lsn"]));
        bookmark = Some(field("id: ").into());
    }
    seen.sort();
    assert_eq!(seen, ["a11", "a12", "b21", "b22"]);
}

#[tokio::test]
async fn document_has_the_nodes_routes_and_the_gateways() {
    let cluster = Cluster::start().await;
    for node in [&cluster.a, &cluster.b] {
        node.answers(|_| ok(document(Limits { timeout_secs: 60, memory_mib: 512 }, false)));
    }
    let paths = cluster.send("GET /openapi.json", &[("x-api-key", "")], "").await.json()["paths"].take();
    assert!(
        paths["/health"]["get"].is_object() && paths["/aenv/nodes"]["get"]["responses"]["503"].is_object()
    );
}
