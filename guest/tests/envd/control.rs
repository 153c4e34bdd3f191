//! The control port, the token, and what every route has in common.

use std::fs;
use std::os::unix::fs::MetadataExt;

use aenv_protocol::agent::{Init, Metrics, VERSION};
use aenv_protocol::connect::{Code, Codec};
use aenv_protocol::envd::process::StartResponse;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::TcpSocket;

use crate::client::{eventually, json};
use crate::command::{by_pid, shell, stdin};
use crate::server::{Server, TOKEN, init};

const LIST: &str = "/process.Process/List";

#[tokio::test]
async fn before_init_only_health_answers() {
    let server = Server::uninitialised(Codec::Json, &[]);
    assert_eq!(server.envd.get("/health").await.status(), 204);
    for (method, path) in [("GET", "/envs"), ("GET", "/files?path=a"), ("POST", LIST)] {
        assert_eq!(server.envd.fetch(method, path, "").await.status(), 503);
    }
}

#[tokio::test]
async fn everything_but_health_needs_the_token() {
    let server = Server::start(Codec::Json).await;
    for client in [server.envd.without("x-access-token"), server.envd.with("x-access-token", "to")] {
        assert_eq!(client.get("/health").await.status(), 204);
        for (method, path) in [
            ("GET", "/envs"),
            ("GET", "/files?path=a"),
            ("POST", "/files?path=a"),
            ("POST", LIST),
            ("POST", "/files/compose"),
            ("GET", "/metrics"),
            ("GET", "/aenv/commands"),
            ("GET", "/aenv/commands/1"),
        ] {
            assert_eq!(json(&client.fetch(method, path, "").await)["code"], 401);
        }
    }
    for private in ["/init", "/warm", "/sync", "/tunnel/80"] {
        assert_eq!(server.envd.post(private, "").await.status(), 404);
    }
    assert_eq!(server.init(&init("open", None)).await, 204);
    assert_eq!(server.envd.without("x-access-token").get("/envs").await.status(), 200);
}

#[tokio::test]
async fn init_replaces_the_identity_and_drops_connections_but_not_processes() {
    let server = Server::start(Codec::Json).await;
    let mut before = server.envd.start(shell("exec cat")).await.unwrap();
    assert_eq!(server.init(&Init { env: Default::default(), ..init("clone", Some("new")) }).await, 204);
    assert!(eventually(before.replies.body.frame()).await.unwrap().is_err());

    assert_eq!(server.envd.get("/envs").await.status(), 401);
    let envd = server.envd.with("x-access-token", "new");
    let expected = json!({"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": "clone", "E2B_TEMPLATE_ID": "base"});
    assert_eq!(json(&envd.get("/envs").await), expected);
    let mut after = envd.connect(by_pid(before.pid)).await.unwrap();
    envd.input(before.pid, stdin("alive")).await.unwrap();
    after.expect("alive").await;
}

#[tokio::test]
async fn init_of_version_1_is_taken_with_unknown_fields_and_a_newer_one_is_refused() {
    let server = Server::start(Codec::Json).await;
    let mut request = json!({
        "version": 1, "sandbox_id": "second", "template_id": "t", "access_token": TOKEN,
        "env": {}, "unix_nanos": 1, "entropy": vec![7; 32], "later": true,
    });
    assert_eq!(server.init(&request).await, 204);
    request["sandbox_id"] = json!("third");
    request["version"] = json!(VERSION + 1);
    assert_eq!(server.init(&request).await, 400);
    assert_eq!(server.init(&json!({"version": 1})).await, 400);
    assert_eq!(json(&server.envd.get("/envs").await)["E2B_SANDBOX_ID"], "second");
}

#[tokio::test]
async fn the_control_port_hangs_up_on_any_address_but_the_nodes() {
    let server = Server::start(Codec::Json).await;
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.2:0".parse().unwrap()).unwrap();
    let mut stream = socket.connect(server.control.address).await.unwrap();
    assert_eq!(eventually(stream.read(&mut [0])).await.unwrap(), 0);
}

#[tokio::test]
async fn a_restarted_server_keeps_its_identity_in_a_private_file() {
    let mut server = Server::start(Codec::Json).await;
    server.restart();
    assert_eq!(json(&server.envd.get("/envs").await)["E2B_SANDBOX_ID"], "first");
    assert_eq!(server.envd.without("x-access-token").get("/envs").await.status(), 401);
    assert_eq!(server.directory.path().join("identity.json").metadata().unwrap().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn warming_runs_the_default_users_login_shell() {
    let server = Server::start(Codec::Json).await;
    fs::write(server.home(".profile"), "echo $USER >warmed").unwrap();
    assert_eq!(server.control.post("/warm", "").await.status(), 204);
    assert_eq!(fs::read_to_string(server.home("warmed")).unwrap(), "user\n");
}

#[tokio::test]
async fn a_browser_on_any_origin_may_call_and_read_errors() {
    let server = Server::start(Codec::Json).await;
    let browser = server.envd.without("x-access-token").with("origin", "https://app.example");
    let asking = browser.with("access-control-request-headers", "authorization,x-access-token");
    let preflight = asking.fetch("OPTIONS", LIST, "").await;
    assert_eq!(preflight.status(), 204);
    assert_eq!(preflight.headers()["access-control-allow-headers"], "authorization,x-access-token");
    for response in [preflight, browser.get("/envs").await] {
        assert_eq!(response.headers()["access-control-allow-origin"], "*");
    }
}

#[tokio::test]
async fn a_malformed_call_is_refused_by_its_cause() {
    let server = Server::start(Codec::Json).await;
    let client = server.envd.with("content-type", "application/json; charset=utf-8");
    let tolerated = client.with("content-encoding", "identity").post(LIST, r#"{"later":1}"#).await;
    assert_eq!(tolerated.body(), "{}");
    for (client, body, code) in [
        (client.clone(), "{", json!("invalid_argument")),
        (client.with("connect-timeout-ms", "soon"), "{}", json!("invalid_argument")),
        (client.with("content-encoding", "br"), "{}", json!("unimplemented")),
        (client.with("authorization", "Basic !"), "{}", json!("unauthenticated")),
        (client.with("content-type", "text/plain"), "{}", json!(415)),
    ] {
        assert_eq!(json(&client.post(LIST, body).await)["code"], code);
    }
    for (body, code) in [
        (&b""[..], Code::InvalidArgument),
        (b"\0\0\0\0\x09{", Code::InvalidArgument),
        (b"\0\x7f\0\0\0", Code::ResourceExhausted),
    ] {
        let body = Full::new(Bytes::from_static(body));
        let mut replies = server.envd.stream_body::<StartResponse>("/process.Process/Start", body).await;
        assert_eq!(replies.next().await.unwrap_err().code, code);
    }
}

#[tokio::test]
async fn both_ports_report_the_machines_metrics() {
    let server = Server::start(Codec::Json).await;
    let metrics: Metrics = serde_json::from_slice(server.control.get("/metrics").await.body()).unwrap();
    let system = rustix::system::sysinfo();
    assert_eq!(metrics.mem_total, system.totalram * u64::from(system.mem_unit));
    assert!(metrics.cpu_count as usize >= std::thread::available_parallelism().unwrap().get());
    assert!((1..metrics.mem_total).contains(&metrics.mem_used), "{metrics:?}");
    assert!((1..=metrics.disk_total).contains(&metrics.disk_used), "{metrics:?}");
    assert_eq!(json(&server.envd.get("/metrics").await)["mem_total_mib"], metrics.mem_total >> 20);
}
