//! What needs a process of its own: variables of the environment, a small disk, and being killed.
//!
//! Each test runs itself again as a child, which only pulls.

use std::{env, process::Stdio};

use serde_json::json;

use crate::{layout::*, mock::*, real::*, *};

const NAME: &str = "AENV_TEST_PULL";

/// In the child, pulls and prints the outcome.
async fn is_child() -> bool {
    let Ok(name) = env::var(NAME) else { return false };
    let settings = RegistrySettings { docker_config: Some("config.json".into()), ..Default::default() };
    let images = Images::open(Path::new("."), settings).unwrap();
    match images.pull(&named(name), watch::Sender::default()).await {
        Ok(pulled) => println!("pulled {}", pulled.name),
        Err(error) => println!("{:?}: {error}", error.kind()),
    }
    true
}

fn child(dir: &Path, name: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    command.env(NAME, name).current_dir(dir).stdout(Stdio::piped());
    command
}

fn assert_says(command: &mut Command, words: &str) {
    let output = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(output.contains(words), "{output}");
}

#[tokio::test]
async fn a_killed_pull_leaves_nothing_once_the_cache_is_opened() {
    if is_child().await {
        return;
    }
    let (layout, mut node, top) = (Layout::new(), Node::new(), digest(&layer("top")));
    layout.tag("v", layout.image(&[layer("base"), layer("top")]));
    let (mock, stalled) = (Mock::new(&layout), top.clone());
    mock.hook(move |it, reply| Reply {
        cut: it.path.contains(&stalled).then_some(100),
        stall: true,
        ..reply
    });
    let mut process = child(node.dir.path(), &mock.name("v")).spawn().unwrap();
    wait_until("one layer is done", || node.count("entries") == 1 && !mock.requests(&top).is_empty()).await;
    process.kill().unwrap();
    process.wait().unwrap();
    assert!(node.count("scratch") > 0);
    node.restart();
    assert_eq!(node.count("scratch"), 0);
    mock.hook(|_, reply| reply);
    assert_eq!(node.stages(&named(mock.name("v"))).await, [Stage::Cached, Stage::Done]);
}

#[tokio::test]
async fn loopback_needs_no_certificates_and_no_proxy_and_a_helper_gives_the_login() {
    if is_child().await {
        return;
    }
    let (layout, dir) = (Layout::new(), TempDir::new().unwrap());
    layout.tag("v", layout.manifest(&config(&[]), &[layout.native_blob(&[1; 512])]));
    let (mock, proxy) = (Mock::new(&layout), Mock::new(&layout));
    mock.hook(|request, reply| match request.header("authorization") {
        "Basic dXNlcjpzZWNyZXQ=" => reply,
        _ => Reply::new(401, "").with("WWW-Authenticate", "Basic realm=r"),
    });
    let config = json!({"credsStore": "absent", "credHelpers": {&mock.host: "test"}});
    fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    let answer = json!({"Username": "user", "Secret": "secret"});
    let helper =
        format!("#!/bin/sh\nread -r host\n[ \"$1 $host\" = 'get {}' ] && echo '{answer}'", mock.host);
    fs::write(dir.path().join("script"), helper).unwrap();
    sh(dir.path(), "install script docker-credential-test; mkdir none; : > empty");

    let mut command = child(dir.path(), &mock.name("v"));
    command.env("PATH", dir.path()).env("SSL_CERT_FILE", "empty").env("SSL_CERT_DIR", "none");
    for variable in ["HTTP_PROXY", "HTTPS_PROXY"] {
        command.env(variable, format!("http://{}", proxy.host));
    }
    assert_says(command.env_remove("NO_PROXY").env_remove("no_proxy"), "pulled ");
    assert_eq!(proxy.connections(), 0);
}

#[tokio::test]
async fn https_is_used_when_the_certificate_is_trusted_and_fails_clearly_when_it_is_not() {
    if is_child().await {
        return;
    }
    let layout = Layout::new();
    layout.tag("v", layout.image(&[layer("a")]));
    let dir = layout.0.path();
    let new = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    let leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    sh(dir, &format!("{new} -subj /CN=ca -keyout ca.key -out ca.crt"));
    sh(dir, &format!("{new} -subj /CN=registry -CA ca.crt -CAkey ca.key {leaf} -keyout key -out crt"));
    let registry =
        Registry::start(false, Some(json!({"certificate": dir.join("crt"), "key": dir.join("key")})));
    let name = format!("{}/a", registry.host);
    sh(dir, &format!("{COPY} oci:.:v docker://{name}"));
    assert_says(child(dir, &name).env("SSL_CERT_FILE", "ca.crt"), "pulled ");
    assert_says(&mut child(dir, &name), "add the registry's CA");
}

#[tokio::test]
async fn a_full_disk_is_told_apart_in_a_download_and_in_a_conversion() {
    if is_child().await {
        return;
    }
    let (layout, dir, tars) = (Layout::new(), TempDir::new().unwrap(), [tar(&[("big", &vec![1; 3 << 20])])]);
    layout.tag("plain", layout.image(&tars));
    layout.tag("packed", layout.manifest(&config(&tars), &[layout.blob(&gzip(&tars[0]))]));
    let mock = Mock::new(&layout);
    for (tag, words) in
        [("plain", "DiskFull: cannot use the local copy"), ("packed", "DiskFull: cannot convert")]
    {
        let inner = child(dir.path(), "");
        let script = r#"mount -t tmpfs -o size=1m none "$0" && cd "$0" && exec "$@""#;
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(dir.path());
        command.arg(inner.get_program()).args(inner.get_args()).env(NAME, mock.name(tag));
        assert_says(&mut command, words);
    }
}
