//! Both kinds of directory watch.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use aenv_protocol::connect::{Code, Codec, Error};
use aenv_protocol::envd::filesystem::EventType::{Chmod, Create, Remove, Rename, Write};
use aenv_protocol::envd::filesystem::watch_dir_response::Event;
use aenv_protocol::envd::filesystem::*;

use crate::client::{Client, Replies};
use crate::server::Server;

in_both_codecs!(
    a_stream_reports_each_kind_of_change,
    a_watcher_is_drained_by_polling_until_removed,
    a_recursive_watcher_follows_directories_that_come_move_and_go,
    only_an_existing_directory_can_be_watched,
);

const WATCH_DIR: &str = "/filesystem.Filesystem/WatchDir";

async fn create(client: &Client, request: CreateWatcherRequest) -> Result<String, Error> {
    let reply = client.unary::<CreateWatcherResponse>("/filesystem.Filesystem/CreateWatcher", request);
    Ok(reply.await?.watcher_id)
}

async fn poll(client: &Client, id: &str) -> Result<Vec<FilesystemEvent>, Error> {
    let request = GetWatcherEventsRequest { watcher_id: id.into() };
    Ok(client
        .unary::<GetWatcherEventsResponse>("/filesystem.Filesystem/GetWatcherEvents", request)
        .await?
        .events)
}

fn summary(events: &[FilesystemEvent]) -> Vec<(EventType, &str)> {
    events.iter().map(|event| (event.r#type(), &*event.name)).collect()
}

async fn next(replies: &mut Replies<WatchDirResponse>) -> Event {
    replies.next().await.unwrap().unwrap().event.unwrap()
}

async fn a_stream_reports_each_kind_of_change(codec: Codec) {
    let server = Server::start(codec).await;
    let client = server.envd.with("keepalive-ping-interval", "1");
    let mut replies = client.stream(WATCH_DIR, WatchDirRequest::default()).await;
    assert!(matches!(next(&mut replies).await, Event::Start(_)));
    assert!(matches!(next(&mut replies).await, Event::Keepalive(_)));

    fs::write(server.home("a"), "x").unwrap();
    fs::set_permissions(server.home("a"), Permissions::from_mode(0o600)).unwrap();
    fs::rename(server.home("a"), server.home("b")).unwrap();
    fs::remove_file(server.home("b")).unwrap();
    let expected = [(Create, "a"), (Write, "a"), (Chmod, "a"), (Rename, "a"), (Create, "b"), (Remove, "b")];
    let mut events = Vec::new();
    while events.len() < expected.len() {
        if let Event::Filesystem(event) = next(&mut replies).await {
            assert_eq!(event.entry, None);
            events.push(event);
        }
    }
    assert_eq!(summary(&events), expected);
}

async fn a_watcher_is_drained_by_polling_until_removed(codec: Codec) {
    let server = Server::start(codec).await;
    let id = create(&server.envd, CreateWatcherRequest { include_entry: true, ..Default::default() })
        .await
        .unwrap();
    fs::create_dir(server.home("a")).unwrap();
    let events = poll(&server.envd, &id).await.unwrap();
    assert_eq!(summary(&events), [(Create, "a")]);
    assert_eq!(events[0].entry.as_ref().unwrap().r#type(), FileType::Directory);

    fs::write(server.home("a/not-recursive"), "").unwrap();
    assert_eq!(poll(&server.envd, &id).await.unwrap(), []);

    let remove = async || {
        let request = RemoveWatcherRequest { watcher_id: id.clone() };
        server.envd.unary::<RemoveWatcherResponse>("/filesystem.Filesystem/RemoveWatcher", request).await
    };
    remove().await.unwrap();
    assert_eq!(remove().await.unwrap_err().code, Code::NotFound);
    assert_eq!(poll(&server.envd, &id).await.unwrap_err().code, Code::NotFound);
}

async fn a_recursive_watcher_follows_directories_that_come_move_and_go(codec: Codec) {
    let server = Server::start(codec).await;
    fs::create_dir_all(server.home("w/old")).unwrap();
    let request = CreateWatcherRequest { path: "w".into(), recursive: true, ..Default::default() };
    let id = create(&server.envd, request).await.unwrap();
    let expect = async |expected: &[(EventType, &str)]| {
        assert_eq!(summary(&poll(&server.envd, &id).await.unwrap()), expected);
    };

    fs::create_dir_all(server.home("w/old/a/b/c")).unwrap();
    expect(&[(Create, "old/a"), (Create, "old/a/b"), (Create, "old/a/b/c")]).await;
    fs::rename(server.home("w/old"), server.home("w/new")).unwrap();
    fs::remove_dir(server.home("w/new/a/b/c")).unwrap();
    expect(&[(Rename, "old"), (Create, "new"), (Remove, "new/a/b/c")]).await;
    fs::rename(server.home("w/new"), server.home("outside")).unwrap();
    fs::write(server.home("outside/a/unseen"), "").unwrap();
    expect(&[(Rename, "new")]).await;

    // Whether or not the write precedes the new directory's watch, it is reported.
    fs::create_dir(server.home("w/fresh")).unwrap();
    fs::write(server.home("w/fresh/file"), "x").unwrap();
    let events = poll(&server.envd, &id).await.unwrap();
    assert_eq!(summary(&events)[..3], [(Create, "fresh"), (Create, "fresh/file"), (Write, "fresh/file")]);
}

async fn only_an_existing_directory_can_be_watched(codec: Codec) {
    let server = Server::start(codec).await;
    fs::write(server.home("file"), "").unwrap();
    for (path, code) in [("none", Code::NotFound), ("file", Code::InvalidArgument)] {
        let request = CreateWatcherRequest { path: path.into(), ..Default::default() };
        assert_eq!(create(&server.envd, request).await.unwrap_err().code, code);
        let request = WatchDirRequest { path: path.into(), ..Default::default() };
        let mut replies = server.envd.stream::<WatchDirResponse>(WATCH_DIR, request).await;
        assert_eq!(replies.next().await.unwrap_err().code, code);
    }
}
