//! An agent of a test's own, with its own accounts and homes.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use aenv_protocol::agent::{Init, VERSION};
use aenv_protocol::connect::Codec;
use tempfile::TempDir;

use crate::client::{Client, json};

pub(crate) const TOKEN: &str = "tok";
pub(crate) const USER_ID: u32 = 41_000;

pub(crate) struct Server {
    child: Child,
    options: Vec<&'static str>,
    pub(crate) directory: TempDir,
    pub(crate) control: Client,
    /// Sends [`TOKEN`].
    pub(crate) envd: Client,
}

pub(crate) fn init(sandbox_id: &str, token: Option<&str>) -> Init {
    Init {
        version: VERSION,
        sandbox_id: sandbox_id.into(),
        template_id: "base".into(),
        access_token: token.map(Into::into),
        env: [("SHARED".into(), "sandbox".into()), ("KEPT".into(), "kept".into())].into(),
        unix_nanos: 0,
        entropy: [0; 32],
    }
}

impl Server {
    pub(crate) async fn start(codec: Codec) -> Self {
        Self::start_with(codec, &[]).await
    }

    pub(crate) async fn start_with(codec: Codec, options: &[&'static str]) -> Self {
        let server = Self::uninitialised(codec, options);
        assert_eq!(server.init(&init("first", Some(TOKEN))).await, 204);
        server
    }

    pub(crate) fn uninitialised(codec: Codec, options: &[&'static str]) -> Self {
        assert!(rustix::process::geteuid().is_root(), "these tests change user: run them as root");
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path();
        fs::set_permissions(root, Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(root.join("root")).unwrap();
        fs::create_dir(root.join("user")).unwrap();
        chown(root.join("user"), Some(USER_ID), Some(USER_ID)).unwrap();
        let at = root.display();
        let passwd =
            format!("root:x:0:0::{at}/root:/bin/sh\nuser:x:{USER_ID}:{USER_ID}::{at}/user:/bin/sh\n");
        fs::write(root.join("passwd"), passwd).unwrap();
        fs::write(root.join("group"), format!("root:x:0:\nuser:x:{USER_ID}:\nextra:x:41001:other,user\n"))
            .unwrap();
        fs::write(root.join("kmsg"), "").unwrap();
        let (child, envd, control) = spawn(&directory, options);
        Self {
            child,
            options: options.into(),
            directory,
            control: Client::new(control, codec),
            envd: Client::new(envd, codec).with("x-access-token", TOKEN),
        }
    }

    pub(crate) async fn init(&self, init: &impl serde::Serialize) -> u16 {
        self.control.post("/init", serde_json::to_vec(init).unwrap()).await.status().as_u16()
    }

    /// An init with these fields added or replaced. A failure is its status and message.
    pub(crate) async fn set_up(&self, fields: serde_json::Value) -> Result<(), (u16, String)> {
        let mut request = serde_json::json!(init("first", Some(TOKEN)));
        request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let reply = self.control.post("/init", request.to_string()).await;
        match reply.status().as_u16() {
            204 => Ok(()),
            status => Err((status, json(&reply)["message"].as_str().unwrap().into())),
        }
    }

    pub(crate) fn restart(&mut self) {
        self.stop();
        (self.child, self.envd.address, self.control.address) = spawn(&self.directory, &self.options);
    }

    /// A path in the default user's home.
    pub(crate) fn home(&self, name: &str) -> PathBuf {
        self.directory.path().join("user").join(name).components().collect()
    }

    pub(crate) fn peak_memory_mib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
    }

    fn stop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

fn spawn(directory: &TempDir, options: &[&str]) -> (Child, SocketAddr, SocketAddr) {
    // An agent that mounts drives keeps them to itself.
    let wrapper: &[&str] = if options.contains(&"--devices") { &["unshare", "--mount"] } else { &[] };
    let mut words = wrapper.iter().chain(&[env!("CARGO_BIN_EXE_aenv-guest")]);
    let mut child = Command::new(words.next().unwrap())
        .args(words)
        .args(["local", "--envd-port", "0", "--control-port", "0"])
        .args(["--accounts", ".", "--identity", "identity.json", "--kernel-log", "kmsg"])
        .args(options)
        .current_dir(directory)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let words: Vec<&str> = line.split_whitespace().collect();
    (child, words[1].parse().unwrap(), words[3].parse().unwrap())
}
