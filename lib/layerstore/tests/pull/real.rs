//! `docker-registry`, with images from `umoci` and `skopeo`.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Stdio},
};

use Stage::{Cached, Done};
use aenv_layerstore::{Access, lazy::Lazy};
use aenv_oci::image::RunConfig;
use aenv_overlaybd::Stack;
use serde_json::{Value, json};

use crate::{layout::*, *};

/// `tester` and `open-sesame`.
const HTPASSWD: &str = "tester:$2y$04$aenvaenvaenvaenvaenvaeSGF9hfmpi4S/Wl4kmEu4ZNEhup8urGq";
pub(crate) const COPY: &str =
    "skopeo --insecure-policy copy -q --src-tls-verify=false --dest-tls-verify=false";

pub(crate) struct Registry {
    pub(crate) host: String,
    process: Child,
    dir: TempDir,
}

impl Registry {
    pub(crate) fn start(login: bool, tls: Option<Value>) -> Self {
        let dir = TempDir::new().unwrap();
        let mut config = json!({
            "version": "0.1",
            "log": {"accesslog": {"disabled": true}},
            "storage": {"filesystem": {"rootdirectory": dir.path()}},
            "http": {"addr": "127.0.0.1:0", "tls": tls},
        });
        if login {
            fs::write(dir.path().join("htpasswd"), HTPASSWD).unwrap();
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": "htpasswd"}});
        }
        fs::write(dir.path().join("config.yml"), config.to_string()).unwrap();
        let mut command = Command::new("docker-registry");
        command.args(["serve", "config.yml"]).current_dir(&dir).stderr(Stdio::piped());
        let mut registry = Self { host: String::new(), process: command.spawn().unwrap(), dir };
        let mut log = BufReader::new(registry.process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let address =
            |line: String| Some(line.split_once("listening on ")?.1.split(['"', ',']).next()?.into());
        registry.host = log.find_map(address).expect("the registry says where it listens");
        std::thread::spawn(move || log.count());
        registry
    }

    fn manifest(&self, name: &str) -> Value {
        let inspect = format!("skopeo inspect --tls-verify=false --raw docker://{name}");
        serde_json::from_str(&sh(self.dir.path(), &inspect)).unwrap()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn lazy() -> Lazy {
    Lazy::reading(Access::default())
}

async fn push(node: &Node, layers: &[PathBuf], config: &RunConfig, target: &str) -> (String, Vec<Stage>) {
    let (sender, progress) = watch::channel(Progress::default());
    let name = node.images.push(&lazy(), layers, config, target, None, sender).await.unwrap();
    (name, progress.borrow().layers.iter().map(|it| it.stage).collect())
}

fn start_of(stack: &Stack, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    stack.read_at(&mut bytes, 0).unwrap();
    bytes
}

#[tokio::test]
async fn every_form_of_an_image_gives_the_same_layers_and_config() {
    let (registry, dir) = (Registry::start(false, None), TempDir::new().unwrap());
    let host = &registry.host;
    fs::write(dir.path().join("1.tar"), tar(&[("kept", b"lower"), ("gone", b"lower")])).unwrap();
    fs::write(dir.path().join("2.tar"), tar(&[(".wh.gone", b""), ("added", b"upper")])).unwrap();
    let script = format!(
        "umoci init --layout layout; umoci new --image layout:v
        for n in 1 2; do umoci raw add-layer --image layout:v $n.tar; done
        umoci config --image layout:v --config.env A=b=c --config.user 7:8 --config.workingdir /w \
            --config.exposedports 80/tcp --config.volume /v --config.label k=v --config.entrypoint e --config.cmd c
        {COPY} --dest-compress-format zstd oci:layout:v oci:zstd:v
        {COPY} --preserve-digests oci:zstd:v docker://{host}/zstd
        {COPY} --preserve-digests oci:layout:v docker://{host}/oci
        {COPY} --format v2s2 oci:layout:v docker://{host}/docker
        {COPY} oci:layout:v docker-archive:docker.tar:app:1
        tar -cf oci.tar -C layout .; gzip -k docker.tar"
    );
    sh(dir.path(), &script);
    fs::write(
        dir.path().join("oci.tar.zst"),
        zstd::encode_all(&*fs::read(dir.path().join("oci.tar")).unwrap(), 1).unwrap(),
    )
    .unwrap();
    assert!(registry.manifest(&format!("{host}/zstd"))["layers"][0].to_string().contains("+zstd"));

    let node = Node::new();
    let first = node.pull(&named(format!("{host}/oci"))).await;
    assert_eq!(debugfs(&first.layers, "cat /kept") + &debugfs(&first.layers, "cat /added"), "lowerupper");
    assert!(!debugfs(&first.layers, "ls /").contains("gone"));
    assert_eq!(first.disk_bytes, Stack::open(&first.layers).unwrap().size());
    let expected = json!({"env": {"A": "b=c"}, "user": "7:8", "workdir": "/w", "ports": ["80/tcp"],
        "volumes": ["/v"], "labels": {"k": "v"}, "entrypoint": ["e"], "cmd": ["c"],
        "shell": [], "on_build": []});
    assert_eq!(json!(first.config), expected);

    let archives = ["layout", "oci.tar", "oci.tar.zst", "docker.tar", "docker.tar.gz"];
    let archives = archives.map(|it| archive(dir.path().join(it), None));
    for source in ["docker", "zstd"].map(|it| named(format!("{host}/{it}"))).iter().chain(&archives) {
        let fresh = Node::new();
        let pulled = fresh.pull(source).await;
        assert_eq!((&*debugfs(&pulled.layers, "cat /added"), &pulled.config), ("upper", &first.config));
        assert_eq!(node.stages(source).await, [Cached; 2]);
    }
    node.refuses(&named(format!("{host}/oci:absent")), PullErrorKind::NotFound, "manifest unknown").await;
}

#[tokio::test]
async fn a_private_registry_takes_a_login_from_the_caller_or_from_dockers_config() {
    let (registry, dir) = (Registry::start(true, None), TempDir::new().unwrap());
    let (config, name) = (dir.path().join("config.json"), format!("{}/private:1", registry.host));
    let node = Node::with(|it| it.docker_config = Some(config.clone()));
    let (lazy, run, layers) =
        (lazy(), RunConfig::default(), [write_layer(dir.path().join("a"), 0, &[1; 512])]);
    let push = |password| {
        let login = Some(Login::new("tester", password));
        node.images.push(&lazy, &layers, &run, &name, login, watch::Sender::default())
    };
    assert_eq!(push("wrong").await.unwrap_err().kind(), PullErrorKind::Denied);
    push("open-sesame").await.unwrap();

    node.refuses(&named(&name), PullErrorKind::Denied, "needs a login").await;
    assert_eq!(node.stages(&with_login(&name, "tester", "open-sesame")).await, [Done]);
    let login = json!({"auths": {&registry.host: {"username": "tester", "password": "open-sesame"}}});
    fs::write(&config, login.to_string()).unwrap();
    assert_eq!(node.stages(&named(&name)).await, [Stage::Remote]);
}

#[tokio::test]
async fn a_pushed_image_comes_back_the_same_and_no_blob_is_sent_twice() {
    let (registry, other, node) = (Registry::start(false, None), Registry::start(false, None), Node::new());
    let (data, name) = (noise(3 << 20, 1), format!("{}/team/a:1", registry.host));
    let (lower, upper) = data.split_at(2 << 20);
    let layer = |name, offset, data| write_layer(node.dir.path().join(name), offset, data);
    let layers = [layer("lower", 0, lower), layer("upper", 2 << 20, upper)];
    let config = json!({"env": {"A": "b"}, "user": "u", "workdir": "/w", "ports": ["1/udp"], "cmd": ["c"]});
    let config: RunConfig = serde_json::from_value(config).unwrap();

    let (pushed, stages) = push(&node, &layers, &config, &name).await;
    assert_eq!(stages, [Done; 2]);
    assert_eq!(push(&node, &layers, &config, &name).await, (pushed.clone(), vec![Cached; 2]));
    let blob = &registry.manifest(&name)["layers"][0];
    let mark = |name| &blob["annotations"][format!("containerd.io/snapshot/overlaybd/{name}")];
    assert!(mark("blob-digest") == &blob["digest"] && mark("blob-size") == &json!(blob["size"].to_string()));

    let pulled = node.pull(&named(&name)).await;
    assert_eq!((&pulled.name, &pulled.config, pulled.disk_bytes), (&pushed, &config, DISK_BYTES));
    assert!(json!(aenv_layerstore::Pointer::read(&pulled.layers[0]).unwrap())["chunks"].is_string());

    // Pointers are mounted within a registry, and copied to another.
    for (host, stage) in [(&registry.host, Cached), (&other.host, Done)] {
        let (again, stages) = push(&node, &pulled.layers, &config, &format!("{host}/b")).await;
        assert_eq!((again.split('@').nth(1), stages), (pushed.split('@').nth(1), vec![stage; 2]));
    }
    // Left to itself, skopeo compresses the layers and drops their annotations.
    sh(node.dir.path(), &format!("{COPY} docker://{}/b oci:changed:v", other.host));
    node.refuses(
        &archive(node.dir.path().join("changed"), None),
        PullErrorKind::Invalid,
        "lost its annotations",
    )
    .await;
    sh(node.dir.path(), &format!("{COPY} --preserve-digests docker://{}/b oci:copy:v", other.host));
    let copied = node.pull(&archive(node.dir.path().join("copy"), None)).await;
    assert!(start_of(&Stack::open(&copied.layers).unwrap(), 3 << 20) == data);
    assert_eq!(node.count("scratch"), 0);

    let pointers = pulled.layers.clone();
    let read = tokio::task::spawn_blocking(move || start_of(&lazy().stack(&pointers).unwrap(), 3 << 20));
    assert!(read.await.unwrap() == data);
}

#[tokio::test]
async fn a_stack_too_deep_for_other_implementations_is_merged() {
    let (registry, node) = (Registry::start(false, None), Node::new());
    let name = format!("{}/deep", registry.host);
    let layer = |n: u8| write_layer(node.dir.path().join(n.to_string()), u64::from(n) * 512, &[n + 1; 1024]);
    let layers = [vec![layer(0); 254], (1..5).map(layer).collect()].concat();
    push(&node, &layers, &RunConfig::default(), &name).await;
    let pulled = node.pull(&with_login(&name, "any", "any")).await;
    let start = |layers| start_of(&Stack::open(layers).unwrap(), 4096);
    assert_eq!((pulled.layers.len(), start(&pulled.layers)), (255, start(&layers)));
}
