//! Drives, on loop devices. Each agent has a mount namespace of its own, which ends with it.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use aenv_protocol::connect::Codec;
use serde_json::{Value, json};

use crate::command::shell;
use crate::server::Server;

struct LoopDevice(String);

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let _ = Command::new("/sbin/losetup").args(["--detach", &self.0]).status();
    }
}

/// An agent with disks `vdb` and `vdc`. Each has `name`, `sub/name` and a link to `/sub`.
fn with_disks() -> (Server, [LoopDevice; 2]) {
    let server = Server::uninitialised(Codec::Json, &["--devices", "."]);
    let disks = ["vdb", "vdc"].map(|name| {
        let script = format!(
            "mkdir -p tree/sub; echo {name} >tree/name; echo {name}/sub >tree/sub/name; ln -sfn /sub tree/link
             /sbin/mke2fs -q -t ext4 -d tree {name}.img 4M >/dev/null; /sbin/losetup --find --show {name}.img"
        );
        let made = Command::new("sh").args(["-ec", &script]).current_dir(&server.directory).output().unwrap();
        assert!(made.status.success(), "{made:?}");
        let device = LoopDevice(String::from_utf8(made.stdout).unwrap().trim().into());
        symlink(&device.0, server.directory.path().join(name)).unwrap();
        device
    });
    (server, disks)
}

#[tokio::test]
#[ignore = "needs loop devices"]
async fn drives_are_mounted_once_as_asked_and_inner_ones_last() {
    let (mut server, _disks) = with_disks();
    let drives = json!([
        {"mount_path": server.home("a/inner"), "read_only": true, "sub_path": "../link"},
        {"mount_path": server.home("a")},
    ]);
    for _ in 0..2 {
        server.set_up(json!({"drives": drives, "workdir": server.home("a/work")})).await.unwrap();
    }
    let script = "cat ../name ../inner/name; touch new; touch ../inner/new 2>&1 | grep -o Read-only; grep -c user/a /proc/mounts";
    assert_eq!(server.envd.as_user("root").run(shell(script)).await, "vdc\nvdb/sub\nRead-only\n2\n");
    assert_eq!(fs::read_dir(server.home("a")).unwrap().count(), 0);

    server.restart();
    let (_, message) = server.set_up(json!({"drives": [drives[1]]})).await.unwrap_err();
    assert!(message.contains("cannot change"), "{message}");
}

#[tokio::test]
#[ignore = "needs loop devices"]
async fn a_bad_drive_fails_the_init_by_name_and_leaves_nothing_mounted() {
    let (server, _disks) = with_disks();
    let at = |name| json!({"mount_path": server.home(name)});
    let cases: [(Vec<Value>, &str); 6] = [
        (
            vec![at("a"), json!({"mount_path": server.home("b"), "sub_path": "no"})],
            "vdc): it has no directory \"no\"",
        ),
        (vec![at("a"), at("b"), at("c")], "c\" (./vdd): the VM has no such disk"),
        (vec![at("a"), at("a")], "would cover the drive at"),
        (vec![json!({"mount_path": "a"})], "must be absolute"),
        (vec![json!({"mount_path": "/"})], "would overlap /dev"),
        (vec![at("a"); 9], "at most 8 drives"),
    ];
    for (drives, cause) in cases {
        let (status, message) = server.set_up(json!({"drives": drives})).await.unwrap_err();
        assert!(status == 400 && message.contains(cause), "{message}");
    }
    server.set_up(json!({})).await.unwrap();
    assert_eq!(server.envd.run(shell("ls a b")).await, "a:\n\nb:\n");
}
