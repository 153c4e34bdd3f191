//! Output and exit status, read without the command's own stream.

use aenv_protocol::connect::Codec;
use aenv_protocol::envd::process::{Pty, Signal, StartRequest, pty};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::client::{Client, json};
use crate::command::{shell, stdin};
use crate::server::Server;

async fn read(client: &Client, path: impl std::fmt::Display) -> Value {
    json(&client.get(&format!("/aenv/commands/{path}")).await)
}

/// Its offset, its text and its next offset.
fn span(stream: &Value) -> (u64, String, u64) {
    let text = String::from_utf8(BASE64_STANDARD.decode(stream["data"].as_str().unwrap()).unwrap()).unwrap();
    (stream["offset"].as_u64().unwrap(), text, stream["next"].as_u64().unwrap())
}

#[tokio::test]
async fn a_wait_ends_with_output_on_a_named_stream_or_the_exit_or_its_limit() {
    let server = Server::start(Codec::Json).await;
    let envd = &server.envd;
    let pid =
        envd.start(shell("echo one; read x; echo two; read x; echo bad >&2; exit 3")).await.unwrap().pid;
    assert_eq!(
        span(&read(envd, format!("{pid}?stdout=0&waitMs=60000")).await["stdout"]),
        (0, "one\n".into(), 4)
    );
    let idle = read(envd, format!("{pid}?stdout=4&waitMs=20")).await;
    assert_eq!((span(&idle["stdout"]), &idle["end"]), ((4, String::new(), 4), &Value::Null));

    let (woken, _) =
        tokio::join!(read(envd, format!("{pid}?stdout=4&waitMs=60000")), envd.input(pid, stdin("\n")));
    assert_eq!(span(&woken["stdout"]), (4, "two\n".into(), 8));
    let (ended, _) = tokio::join!(read(envd, format!("{pid}?waitMs=60000")), envd.input(pid, stdin("\n")));
    assert_eq!([span(&ended["stdout"]).1, span(&ended["stderr"]).1], ["one\ntwo\n", "bad\n"]);
    assert_eq!([&ended["end"]["exitCode"], &ended["end"]["error"]], [&json!(3), &json!("exit status 3")]);
}

#[tokio::test]
async fn long_output_keeps_its_last_mebibyte_and_says_where_that_starts() {
    let server = Server::start(Codec::Proto).await;
    let pid = server.envd.start(shell("seq 400000")).await.unwrap().pid;
    let whole: String = (1..=400_000).map(|n| format!("{n}\n")).collect();
    let first = whole.len() - (1 << 20);
    let ended = read(&server.envd, format!("{pid}?waitMs=60000")).await;
    assert!(span(&ended["stdout"]) == (first as u64, whole[first..].into(), whole.len() as u64));
}

#[tokio::test]
async fn commands_are_listed_and_found_by_tag_until_a_template_is_warmed() {
    let server = Server::start(Codec::Json).await;
    let tagged = |script| StartRequest { tag: Some("a/b c+d".into()), ..shell(script) };
    let terminal = Some(Pty { size: Some(pty::Size { cols: 80, rows: 24 }) });
    let mut live =
        server.envd.start(StartRequest { pty: terminal, ..tagged("echo up; exec cat") }).await.unwrap();
    live.expect("up\r\n").await;
    server.envd.run(tagged("echo done")).await;

    let listed = json(&server.envd.get("/aenv/commands").await)["commands"].take();
    assert_eq!([&listed[0]["pid"], &listed[0]["end"]], [&json!(live.pid), &Value::Null]);
    assert_eq!(
        [&listed[1]["stdout"], &listed[1]["end"]["exitCode"]],
        [&json!({"offset": 0, "next": 5}), &json!(0)]
    );
    assert_eq!(span(&read(&server.envd, "a%2Fb%20c+d").await["pty"]).1, "up\r\n");
    let pinned = format!("a%2Fb%20c+d?id={}", listed[1]["id"].as_str().unwrap());
    assert_eq!(span(&read(&server.envd, &pinned).await["stdout"]).1, "done\n");

    assert_eq!(server.control.post("/warm", "").await.status(), 204);
    assert_eq!(json(&server.envd.get("/aenv/commands").await)["commands"], json!([listed[0]]));
    server.envd.signal(live.pid, Signal::Sigkill).await.unwrap();
    assert_eq!(
        read(&server.envd, format!("{}?waitMs=60000", live.pid)).await["end"]["status"],
        "signal: killed"
    );
}

#[tokio::test]
async fn a_bad_read_is_refused_by_its_cause() {
    let server = Server::start(Codec::Json).await;
    server.envd.run(StartRequest { tag: Some("t".into()), ..shell("echo") }).await;
    for (path, code, cause) in [
        ("1", 404, "pid \"1\""),
        ("u", 404, "tag \"u\""),
        ("t?id=1", 404, "and id 1"),
        ("t?stdout=2", 400, "past the 1 bytes"),
        ("t?stderr=-1", 400, "stderr must be"),
        ("t?waitMs=60001", 400, "up to 60000"),
        ("t?offset=0", 400, "unknown parameter"),
    ] {
        let error = read(&server.envd, path).await;
        assert!(error["code"] == code && error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    let long = server.envd.start(StartRequest { tag: Some("t".repeat(4097)), ..shell("") }).await;
    assert!(long.err().unwrap().message.contains("at most 4096"));
}
