//! The filesystem service, apart from watching.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::time::{Duration, SystemTime};

use aenv_protocol::connect::{Code, Codec, Error};
use aenv_protocol::envd::Timestamp;
use aenv_protocol::envd::filesystem::*;

use crate::client::Client;
use crate::server::{Server, USER_ID};

in_both_codecs!(
    stat_describes_files_and_the_targets_of_links,
    a_listing_is_depth_first_and_follows_only_its_root,
    make_dir_gives_new_parents_to_the_user,
    move_creates_parents_only_for_a_source_that_exists,
    remove_is_recursive_repeatable_and_spares_link_targets,
);

impl Client {
    pub(crate) async fn stat(&self, path: &str) -> Result<EntryInfo, Error> {
        let reply =
            self.unary::<StatResponse>("/filesystem.Filesystem/Stat", StatRequest { path: path.into() });
        Ok(reply.await?.entry.unwrap())
    }
}

async fn stat_describes_files_and_the_targets_of_links(codec: Codec) {
    let server = Server::start(codec).await;
    let path = server.home("a");
    fs::write(&path, "12345").unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
    File::open(&path)
        .unwrap()
        .set_modified(SystemTime::UNIX_EPOCH + Duration::new(1_700_000_000, 5))
        .unwrap();
    symlink("a", server.home("link")).unwrap();
    symlink("gone", server.home("dangling")).unwrap();

    let file = EntryInfo {
        name: "a".into(),
        r#type: FileType::File.into(),
        path: path.display().to_string(),
        size: 5,
        mode: 0o640,
        permissions: "-rw-r-----".into(),
        owner: "root".into(),
        group: "root".into(),
        modified_time: Some(Timestamp { seconds: 1_700_000_000, nanos: 5 }),
        ..Default::default()
    };
    assert_eq!(server.envd.stat("~/a").await.unwrap(), file);
    let link = server.envd.stat("link").await.unwrap();
    assert_eq!((link.r#type(), link.mode, link.is_symlink), (FileType::File, 0o640, true));
    assert_eq!((&*link.permissions, link.symlink_target), ("Lrwxrwxrwx", Some(file.path)));
    assert_eq!(server.envd.stat("dangling").await.unwrap().r#type(), FileType::Symlink);
    for (path, code) in [("b", Code::NotFound), ("a/b", Code::NotFound), ("~root", Code::InvalidArgument)] {
        assert_eq!(server.envd.stat(path).await.unwrap_err().code, code);
    }
    assert_eq!(server.envd.as_user("root").stat("a").await.unwrap_err().code, Code::NotFound);
    assert_eq!(server.envd.as_user("ghost").stat("/").await.unwrap_err().code, Code::Unauthenticated);
}

async fn a_listing_is_depth_first_and_follows_only_its_root(codec: Codec) {
    let server = Server::start(codec).await;
    fs::create_dir_all(server.home("real/b/c/d")).unwrap();
    fs::write(server.home("real/b.txt"), "").unwrap();
    symlink("b", server.home("real/a")).unwrap();
    symlink("real", server.home("via")).unwrap();
    let list = async |path: &str, depth| {
        let request = ListDirRequest { path: path.into(), depth };
        let reply = server.envd.unary::<ListDirResponse>("/filesystem.Filesystem/ListDir", request).await;
        let home = format!("{}/", server.home("").display());
        let relative = |entry: &EntryInfo| entry.path.strip_prefix(&home).unwrap().to_owned();
        reply.map(|reply| reply.entries.iter().map(relative).collect::<Vec<_>>())
    };
    assert_eq!(list("via", 0).await.unwrap(), ["via/a", "via/b", "via/b.txt"]);
    assert_eq!(list("via", 2).await.unwrap(), ["via/a", "via/b", "via/b/c", "via/b.txt"]);
    assert_eq!(list("via/b.txt", 1).await.unwrap_err().code, Code::InvalidArgument);
    assert_eq!(list("none", 1).await.unwrap_err().code, Code::NotFound);
}

async fn make_dir_gives_new_parents_to_the_user(codec: Codec) {
    let server = Server::start(codec).await;
    let make = async |path: &str| {
        server
            .envd
            .unary::<MakeDirResponse>("/filesystem.Filesystem/MakeDir", MakeDirRequest { path: path.into() })
            .await
    };
    fs::create_dir(server.home("old")).unwrap();
    let entry = make("old/a/b").await.unwrap().entry.unwrap();
    assert_eq!((&*entry.permissions, &*entry.owner, &*entry.group), ("drwxr-xr-x", "user", "user"));
    assert_eq!(["old", "old/a"].map(|name| server.home(name).metadata().unwrap().uid()), [0, USER_ID]);

    fs::write(server.home("file"), "").unwrap();
    for (path, code) in
        [("old/a", Code::AlreadyExists), ("file", Code::InvalidArgument), ("file/a", Code::InvalidArgument)]
    {
        assert_eq!(make(path).await.unwrap_err().code, code);
    }
}

async fn move_creates_parents_only_for_a_source_that_exists(codec: Codec) {
    let server = Server::start(codec).await;
    let rename = async || {
        let request = MoveRequest { source: "a".into(), destination: "new/b".into() };
        server.envd.unary::<MoveResponse>("/filesystem.Filesystem/Move", request).await
    };
    assert_eq!(rename().await.unwrap_err().code, Code::NotFound);
    assert!(!server.home("new").exists());
    fs::write(server.home("a"), "moved").unwrap();
    assert_eq!(rename().await.unwrap().entry.unwrap().name, "b");
    assert_eq!(fs::read_to_string(server.home("new/b")).unwrap(), "moved");
    assert!(!server.home("a").exists());
}

async fn remove_is_recursive_repeatable_and_spares_link_targets(codec: Codec) {
    let server = Server::start(codec).await;
    let remove = async |path: &str| {
        server
            .envd
            .unary::<RemoveResponse>("/filesystem.Filesystem/Remove", RemoveRequest { path: path.into() })
            .await
    };
    fs::create_dir_all(server.home("tree/a")).unwrap();
    symlink("tree", server.home("link")).unwrap();
    remove("link/").await.unwrap();
    assert_eq!(remove("").await.unwrap_err().code, Code::InvalidArgument);
    assert!(server.home("tree/a").exists());
    remove("tree").await.unwrap();
    remove("tree").await.unwrap();
    assert_eq!(server.home("").read_dir().unwrap().count(), 0);
}
