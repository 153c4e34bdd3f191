//! `/files`.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use aenv_protocol::connect::Codec;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use bytes::Bytes;
use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use rustix::fs::{CWD, FileType, Mode};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::client::{Client, json};
use crate::server::{Server, TOKEN, USER_ID};

fn raw(client: &Client) -> Client {
    client.with("content-type", "application/octet-stream")
}

fn multipart(client: &Client) -> Client {
    client.with("content-type", "multipart/form-data; boundary=\"edge\"")
}

fn part_head(filename: &str) -> String {
    format!("--edge\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{filename}\"\r\n\r\n")
}

fn form(files: &[(&str, &str)]) -> String {
    files.iter().map(|(name, content)| part_head(name) + content + "\r\n").collect::<String>()
        + "--edge--\r\n"
}

fn read_all(mut reader: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bytes
}

/// Longer than one of the agent's chunks, and different at every nearby offset.
fn pattern() -> Vec<u8> {
    (0..251).cycle().take(700_000).collect()
}

#[tokio::test]
async fn an_upload_belongs_to_its_user_and_overwrites_in_place() {
    let server = Server::start(Codec::Json).await;
    let path = server.home("new dir/a b");
    let reply =
        multipart(&server.envd).post("/files?path=new+dir/a%20b", form(&[("ignored", "long text")])).await;
    assert_eq!(json(&reply), json!([{"name": "a b", "path": path, "type": "file"}]));
    let first = path.metadata().unwrap();
    assert_eq!((first.uid(), first.gid(), first.mode() & 0o777), (USER_ID, USER_ID, 0o644));
    assert_eq!(server.home("new dir").metadata().unwrap().uid(), USER_ID);

    raw(&server.envd).post("/files?path=../user/new+dir/a+b&username=root", "short").await;
    let second = path.metadata().unwrap();
    assert_eq!((second.ino(), second.uid()), (first.ino(), 0));
    assert_eq!(server.envd.get("/files?path=new+dir/a+b").await.body(), "short");
}

#[tokio::test]
async fn a_form_names_each_file_by_its_whole_path() {
    let server = Server::start(Codec::Json).await;
    let absolute = server.home("x/one");
    let reply = multipart(&server.envd)
        .post("/files", form(&[(absolute.to_str().unwrap(), "1"), ("y/two", "")]))
        .await;
    assert_eq!(json(&reply)[1]["path"], json!(server.home("y/two")));
    assert_eq!([absolute, server.home("y/two")].map(|path| fs::read_to_string(path).unwrap()), ["1", ""]);
}

#[tokio::test]
async fn gzip_works_both_ways_but_is_not_spent_on_a_library_default() {
    let server = Server::start(Codec::Json).await;
    let compressed = read_all(GzEncoder::new(&pattern()[..], Compression::fast()));
    assert_eq!(
        raw(&server.envd).with("content-encoding", "gzip").post("/files?path=a", compressed).await.status(),
        200
    );
    let reply = server.envd.with("accept-encoding", "gzip").get("/files?path=a").await;
    assert_eq!(reply.headers()["content-encoding"], "gzip");
    assert!(read_all(GzDecoder::new(&reply.body()[..])) == pattern());
    for codings in ["gzip, deflate, br", "gzip;q=0"] {
        assert!(*server.envd.with("accept-encoding", codings).get("/files?path=a").await.body() == pattern());
    }
}

#[tokio::test]
async fn a_range_selects_bytes_of_small_and_large_files() {
    let server = Server::start(Codec::Json).await;
    for len in [100, pattern().len()] {
        let content = &pattern()[..len];
        fs::write(server.home("a"), content).unwrap();
        let get = async |range| server.envd.with("range", range).get("/files?path=a").await;
        for (range, first, end) in [
            ("bytes=2-4", 2, 5),
            ("bytes=90-", 90, len),
            ("bytes=-7", len - 7, len),
            ("bytes=1-999999", 1, len),
        ] {
            let reply = get(range).await;
            assert_eq!(reply.status(), 206);
            assert_eq!(reply.headers()["content-range"], format!("bytes {first}-{}/{len}", end - 1));
            assert!(reply.body() == &content[first..end], "{range} of {len}");
        }
        assert_eq!(get("bytes=700000-").await.status(), 416);
        assert_eq!(get("bytes=0-1,3-4").await.body().len(), len);
        assert_eq!(
            server.envd.fetch("HEAD", "/files?path=a", "").await.headers()["content-length"],
            len.to_string()
        );
    }
}

#[tokio::test]
async fn a_file_that_misstates_its_size_is_read_whole() {
    let server = Server::start(Codec::Json).await;
    assert_eq!(
        server.envd.get("/files?path=/proc/version").await.body(),
        &fs::read("/proc/version").unwrap()
    );
}

#[tokio::test]
async fn metadata_is_stored_and_replaced_as_a_set() {
    let server = Server::start(Codec::Json).await;
    let tagged = raw(&server.envd).with("X-Metadata-Author", "Ada");
    assert_eq!(json(&tagged.post("/files?path=a", "").await)[0]["metadata"], json!({"author": "Ada"}));
    let long = "v".repeat(1000);
    raw(&server.envd).with("x-metadata-note", &long).post("/files?path=a", "").await;
    assert_eq!(server.envd.stat("a").await.unwrap().metadata, [("note".into(), long)].into());
    raw(&server.envd).post("/files?path=a", "").await;
    assert_eq!(server.envd.stat("a").await.unwrap().metadata, [].into());
}

#[tokio::test]
async fn a_signature_opens_one_operation_on_one_path_until_it_expires() {
    let server = Server::start(Codec::Json).await;
    let anonymous = raw(&server.envd.without("x-access-token"));
    let sign = |text: String| format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest(text)));

    let write = sign(format!("a:write:user:{TOKEN}:9999999999"));
    let url = format!("/files?path=a&username=user&signature={write}&signature_expiration=9999999999");
    assert_eq!(anonymous.post(&url, "signed").await.status(), 200);
    assert_eq!(anonymous.get(&url).await.status(), 401);

    // As E2B's SDK computes it.
    let read = "v1_54rCkEfEkZrpUtVWRlqL2nxBx%2FLpQ6ChNKYkiNC4s3g";
    assert_eq!(anonymous.get(&format!("/files?path=a&signature={read}")).await.body(), "signed");
    for altered in ["path=b", "path=a&username=root", "path=a&signature_expiration=9999999999"] {
        assert_eq!(anonymous.get(&format!("/files?{altered}&signature={read}")).await.status(), 401);
    }
    let expired = sign(format!("a:read::{TOKEN}:1"));
    let reply = anonymous.get(&format!("/files?path=a&signature={expired}&signature_expiration=1")).await;
    assert_eq!(reply.body(), r#"{"code":401,"message":"signature is already expired"}"#);
}

#[tokio::test]
async fn a_bad_transfer_is_refused_by_its_cause() {
    let server = Server::start(Codec::Json).await;
    fs::write(server.home("kept"), "kept").unwrap();
    rustix::fs::mknodat(CWD, server.home("pipe"), FileType::Fifo, Mode::RUSR, 0).unwrap();
    for (query, status) in [
        ("", 400),
        ("path=~", 400),
        ("path=pipe", 400),
        ("path=none", 404),
        ("path=kept&username=ghost", 401),
    ] {
        assert_eq!(json(&server.envd.get(&format!("/files?{query}")).await)["code"], status, "{query}");
    }
    let (raw, multipart) = (raw(&server.envd), multipart(&server.envd));
    for (client, query, body, cause) in [
        (raw.clone(), "", String::new(), "?path="),
        (raw.clone(), "path=~", "x".repeat(8 << 20), "Is a directory"),
        (raw.clone(), "path=pipe", String::new(), "not a regular file"),
        (raw.clone(), "path=kept/a", String::new(), "not a directory"),
        (raw.with("content-encoding", "gzip"), "path=kept", "this is not gzip".into(), "gzip"),
        (raw.with("content-encoding", "br"), "path=kept", String::new(), "Content-Encoding"),
        (raw.with("content-type", "text/plain"), "path=kept", String::new(), "Content-Type"),
        (raw.with("x-metadata-big", &"v".repeat(4096)), "path=kept", String::new(), "limit"),
        (multipart.clone(), "", form(&[("a", ""), ("./a", "")]), "more than one"),
        (multipart.clone(), "", form(&[]), "no part"),
        (multipart.clone(), "", part_head("b") + "cut off", "closing boundary"),
    ] {
        let reply = json(&client.post(&format!("/files?{query}"), body).await);
        assert_eq!(reply["code"], 400, "{reply}");
        assert!(reply["message"].as_str().unwrap().contains(cause), "{reply}");
    }
    assert_eq!(fs::read_to_string(server.home("kept")).unwrap(), "kept");
}

#[tokio::test]
async fn a_large_file_passes_each_way_in_bounded_memory() {
    let server = Server::start(Codec::Json).await;
    let content = std::iter::repeat_n(Bytes::from(vec![b'x'; 1 << 20]), 96);
    let pieces = [part_head("big").into()].into_iter().chain(content).chain(["\r\n--edge--".into()]);
    let body = StreamBody::new(futures_util::stream::iter(pieces.map(|piece| Ok(Frame::data(piece)))));
    assert_eq!(multipart(&server.envd).send("POST", "/files", body).await.status(), 200);

    let mut body = server.envd.send("GET", "/files?path=big", http_body_util::Empty::new()).await.into_body();
    let mut len = 0;
    while let Some(frame) = body.frame().await {
        len += frame.unwrap().into_data().unwrap().len();
    }
    assert_eq!(len, 96 << 20);
    assert!(server.peak_memory_mib() < 40, "{} MiB", server.peak_memory_mib());
}

#[tokio::test]
async fn parts_are_composed_in_order_and_removed_only_on_success() {
    let server = Server::start(Codec::Json).await;
    for part in ["a", "b"] {
        fs::write(server.home(part), part).unwrap();
    }
    let compose = async |sources: &[&str], destination| {
        let request = json!({"source_paths": sources, "destination": destination});
        json(&server.envd.post("/files/compose", request.to_string()).await)
    };
    assert_eq!(compose(&["a", "missing"], "b").await["code"], 404);
    for sources in [&[][..], &["a", "."], &["a", "./b"]] {
        assert_eq!(compose(sources, "b").await["code"], 400);
    }
    let whole = server.home("new/whole");
    assert_eq!(
        compose(&["b", "a", "b"], "new/whole").await,
        json!({"name": "whole", "path": whole, "type": "file"})
    );
    assert_eq!(
        (fs::read_to_string(&whole).unwrap(), whole.metadata().unwrap().uid()),
        ("bab".into(), USER_ID)
    );
    assert!(!server.home("a").exists() && !server.home("b").exists());
}

#[tokio::test]
async fn archives_and_modes_need_the_token_and_a_signature_will_not_do() {
    let server = Server::start(Codec::Json).await;
    let stranger = raw(&server.envd.without("x-access-token"));
    let signature = BASE64_STANDARD_NO_PAD.encode(Sha256::digest(format!("a:write::{TOKEN}")));
    let query = format!("path=a&signature=v1_{signature}");
    for route in ["/aenv/archive?", "/files?mode=755&"] {
        assert_eq!(stranger.post(&format!("{route}{query}"), "").await.status(), 401);
    }
    assert_eq!(stranger.get("/aenv/archive?path=.").await.status(), 401);
    assert_eq!(stranger.post(&format!("/files?{query}"), "").await.status(), 200);
    assert_eq!(raw(&server.envd).post("/files?path=a&mode=4755", "").await.status(), 400);
    assert_eq!(server.envd.post("/aenv/archive?path=b", "no tar".repeat(200)).await.status(), 400);
    assert_eq!(server.envd.get("/aenv/archive?path=a").await.status(), 400);
}

#[tokio::test]
async fn archive_that_says_it_stops_short_is_refused() {
    let (server, dir, mut archive) =
        (Server::start(Codec::Json).await, tempfile::tempdir().unwrap(), Vec::new());
    std::os::unix::net::UnixListener::bind(dir.path().join("socket")).unwrap();
    aenv_context::pack_tree(dir.path(), &mut archive).unwrap_err();
    assert_eq!(server.envd.post("/aenv/archive?path=b", archive).await.status(), 400);
}
