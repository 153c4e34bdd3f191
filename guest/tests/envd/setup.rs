//! What an image asks for: its user, working directory and variables.

use std::fs;
use std::os::unix::fs::MetadataExt;

use aenv_protocol::connect::{Code, Codec};
use aenv_protocol::envd::process::{ProcessConfig, Pty, StartRequest, process_input::Input, pty};
use serde_json::json;

use crate::command::shell;
use crate::server::{Server, USER_ID};

fn program(cmd: &str, args: &[&str]) -> StartRequest {
    let args = args.iter().map(|arg| (*arg).into()).collect();
    let process = Some(ProcessConfig { cmd: cmd.into(), args, ..Default::default() });
    StartRequest { process, ..Default::default() }
}

#[tokio::test]
async fn the_default_user_takes_every_form_of_an_image_config() {
    let server = Server::start(Codec::Json).await;
    for (user, expected) in [
        ("", "41000 41000 41001 user user"),
        ("root", "0 0 root root"),
        ("41000", "41000 41000 41001 user user"),
        ("user:extra", "41000 41001 user user"),
        ("41000:7", "41000 7 user user"),
        ("42000", "42000 0 42000 /"),
        ("42000:extra", "42000 41001 42000 /"),
    ] {
        server.set_up(json!({"user": user})).await.unwrap();
        let seen = server.envd.run(shell("echo $(id -u; id -G) $USER $(basename $HOME)")).await;
        assert_eq!(seen.trim(), expected);
    }
}

#[tokio::test]
async fn a_missing_user_or_group_fails_only_the_commands_that_need_it() {
    let server = Server::start(Codec::Json).await;
    for user in ["ghost", "user:ghost"] {
        server.set_up(json!({"user": user, "workdir": server.home(user)})).await.unwrap();
        let error = server.envd.start(shell("")).await.err().unwrap();
        assert!(error.code == Code::Unauthenticated && error.message.contains("'ghost'"), "{error}");
        assert_eq!(server.envd.as_user("root").run(shell("id -u")).await, "0\n");
    }
}

#[tokio::test]
async fn the_workdir_is_made_when_it_changes_and_is_what_an_empty_path_means() {
    let mut server = Server::start(Codec::Json).await;
    let workdir = server.home("new/app");
    let setup = json!({"workdir": workdir, "user": "user:7"});
    server.set_up(setup.clone()).await.unwrap();
    assert_eq!(workdir.metadata().map(|it| (it.uid(), it.gid())).unwrap(), (USER_ID, 7));
    server.restart();
    assert_eq!(server.envd.run(shell("pwd; id -g")).await, format!("{}\n7\n", workdir.display()));
    assert_eq!(server.envd.stat("").await.unwrap().name, "app");
    assert_eq!(server.envd.stat(".").await.unwrap().name, "user");

    fs::remove_dir(&workdir).unwrap();
    server.set_up(setup).await.unwrap();
    assert!(server.envd.start(shell("")).await.err().unwrap().message.contains("app' does not exist"));
    let (status, message) = server.set_up(json!({"workdir": server.home("../passwd")})).await.unwrap_err();
    assert!(status == 400 && message.contains("not a directory"), "{message}");
}

#[tokio::test]
async fn an_images_home_is_for_its_own_user_alone() {
    let server = Server::start(Codec::Json).await;
    server.set_up(json!({"env": {"HOME": "/app"}})).await.unwrap();
    for (user, home) in [("", "app\n"), ("user", "app\n"), ("root", "root\n")] {
        assert_eq!(server.envd.as_user(user).run(shell("basename $HOME")).await, home);
    }
}

#[tokio::test]
async fn an_images_path_holds_in_login_shells_behind_what_profiles_put_first() {
    const SHOW: &str = "echo \"<$PATH|$(env | grep -ciE 'aenv.(login|profile|bash)')>\"";
    const SHOWN: &str = "</mine:/opt/go/bin:/bin:/usr/bin:/games|0>";
    let server = Server::start_with(Codec::Json, &["--login-hook", "."]).await;
    fs::write(server.home(".profile"), "PATH=/usr/bin:/bin:/games; PATH=/mine:$PATH").unwrap();
    server.set_up(json!({"env": {"PATH": "/opt/go/bin:/bin"}})).await.unwrap();
    for shell in ["/bin/bash", "/bin/sh"] {
        assert_eq!(server.envd.run(program(shell, &["-l", "-c", SHOW])).await.trim(), SHOWN);

        let pty = Some(Pty { size: Some(pty::Size { cols: 200, rows: 24 }) });
        let mut terminal =
            server.envd.start(StartRequest { pty, ..program(shell, &["-i", "-l"]) }).await.unwrap();
        server.envd.input(terminal.pid, Input::Pty(format!("{SHOW}; exit\n").into())).await.unwrap();
        terminal.finish().await.unwrap();
        assert!(terminal.stdout.contains(SHOWN), "{}", terminal.stdout);
    }

    fs::write(server.home("own"), "echo own").unwrap();
    server
        .set_up(json!({"env": {"PATH": "/opt/go/bin:/bin", "BASH_ENV": server.home("own")}}))
        .await
        .unwrap();
    assert_eq!(server.envd.run(program("/bin/bash", &["-l", "-c", SHOW])).await, format!("own\n{SHOWN}\n"));
}
