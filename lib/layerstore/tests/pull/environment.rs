//! What needs a process of its own: variables of the environment, a small disk, and being killed.
//!
//! Each test runs itself again as a child, which only pulls.

use std::{env, process::Stdio};

use serde_json::json;

use crate::{layout::*, mock::*, real::*, *};

const NAME: &str = "AENV_TEST_PULL";
const INSECURE: &str = "AENV_TEST_INSECURE";

/// In the child, pulls and prints the outcome.
async fn is_child() -> bool {
    let Ok(name) = env::var(NAME) else { return false };
    let settings = RegistrySettings {
        docker_config: Some("config.json".into()),
        certs_dirs: vec!["certs.d".into()],
        insecure: env::var(INSECURE).into_iter().collect(),
        ..Default::default()
    };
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

const NEW_CERTIFICATE: &str = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
const NAMES: &str = "-addext subjectAltName=DNS:registry.test";

/// A real registry with an image, which is known as `registry.test` behind a proxy.
struct Remote {
    layout: Layout,
    registry: Registry,
    proxy: String,
}

impl Remote {
    /// With `certificates`, it speaks HTTPS. That script makes `crt` and `key`, and may make the client's.
    fn start(certificates: Option<&str>) -> Self {
        let layout = Layout::new();
        layout.tag("v", layout.image(&[layer("a")]));
        let dir = layout.0.path();
        sh(dir, &format!("mkdir client; {}", certificates.unwrap_or_default()));
        let clients = Vec::from_iter(Some(dir.join("client/a.cert")).filter(|it| it.exists()));
        let tls = json!({"certificate": dir.join("crt"), "key": dir.join("key"), "clientcas": clients});
        let registry = Registry::start(false, certificates.map(|_| tls));
        sh(dir, &format!("{COPY} --dest-cert-dir client oci:.:v docker://{}/a", registry.host));
        Self { layout, registry, proxy: crate::proxy::start() }
    }

    fn host(&self) -> String {
        self.registry.host.replace("127.0.0.1", "registry.test")
    }

    fn add_to_certs(&self, from: &str, to: &str) {
        sh(self.layout.0.path(), &format!("install -D {from} certs.d/{}/{to}", self.host()));
    }

    /// With nothing cached.
    fn pull(&self) -> Command {
        sh(self.layout.0.path(), "rm -rf entries manifests-v1");
        let mut command = child(self.layout.0.path(), &format!("{}/a", self.host()));
        let proxy = format!("http://user:secret@{}", self.proxy);
        command
            .env("HTTPS_PROXY", &proxy)
            .env("HTTP_PROXY", proxy)
            .env_remove("NO_PROXY")
            .env_remove("no_proxy");
        command
    }
}

#[tokio::test]
async fn a_certificate_made_as_dockers_manual_says_works_once_it_is_trusted_or_the_registry_is_insecure() {
    if is_child().await {
        return;
    }
    let recipe = format!(
        "openssl req -newkey rsa:2048 -nodes -sha256 -keyout key {NAMES} -x509 -days 365 -out crt -subj /CN=r
        openssl x509 -in crt -text | grep CA:TRUE"
    );
    let remote = Remote::start(Some(&recipe));
    assert_says(&mut remote.pull(), &format!("CA as /etc/docker/certs.d/{}/ca.crt", remote.host()));
    assert_says(remote.pull().env(INSECURE, remote.host()), "pulled ");
    assert_says(remote.pull().env("SSL_CERT_FILE", "crt"), "pulled ");
    assert_says(remote.pull().env(NAME, format!("{}/a", remote.registry.host)), "pulled ");
    remote.add_to_certs("crt", "ca.crt");
    assert_says(&mut remote.pull(), "pulled ");
}

#[tokio::test]
async fn a_private_ca_and_a_client_certificate_come_from_certs_d() {
    if is_child().await {
        return;
    }
    let leaf = "-addext basicConstraints=critical,CA:FALSE";
    let remote = Remote::start(Some(&format!(
        "{NEW_CERTIFICATE} -subj /CN=ca -keyout ca.key -out ca.crt
        {NEW_CERTIFICATE} -subj /CN=registry -CA ca.crt -CAkey ca.key {NAMES} {leaf} -keyout key -out crt
        {NEW_CERTIFICATE} -subj /CN=client {leaf} -keyout client/a.key -out client/a.cert"
    )));
    remote.add_to_certs("ca.crt", "ca.crt");
    remote.add_to_certs("client/a.cert", "client.cert");
    assert_says(&mut remote.pull(), "client.cert has no .key beside it");
    remote.add_to_certs("client/a.key", "client.key");
    assert_says(&mut remote.pull(), "pulled ");
}

#[tokio::test]
async fn plain_http_goes_through_a_proxy_and_only_to_an_insecure_registry() {
    if is_child().await {
        return;
    }
    let remote = Remote::start(None);
    assert_says(&mut remote.pull(), "list it as insecure");
    assert_says(remote.pull().env(INSECURE, remote.host()), "pulled ");
    assert_says(remote.pull().env("HTTPS_PROXY", format!("http://{}", remote.proxy)), "the proxy's login");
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
