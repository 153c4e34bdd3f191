//! Real etcd, in a network namespace of the test's own.

use std::{
    fs,
    process::{Child, Command, Stdio},
};

use aenv_protocol::etcd::EtcdSettings;
use rustix::{
    process::{Pid, Signal, kill_process},
    thread::{UnshareFlags, unshare_unsafe},
};
use tempfile::TempDir;

use super::super::client::{Connection, Etcd, KeyValue, Operation};

pub(super) struct Server {
    directory: TempDir,
    members: Vec<Option<Child>>,
}

impl Server {
    /// Moves the calling thread, on which the whole test runs, to a new namespace.
    pub(super) async fn start(members: usize) -> Self {
        #[allow(unsafe_code)]
        // SAFETY: only unsharing the descriptor table is unsound, and this unshares the network alone.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("these tests need root");
        assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
        let mut server =
            Self { directory: TempDir::new().unwrap(), members: (0..members).map(|_| None).collect() };
        server.revive().await;
        server
    }

    pub(super) fn settings(&self) -> EtcdSettings {
        EtcdSettings { endpoints: (0..self.members.len()).map(client_url).collect(), ..Default::default() }
    }

    /// Starts every member that is not running.
    pub(super) async fn revive(&mut self) {
        let peer_url = |member| format!("http://127.0.0.1:{}", 3380 + member);
        let peers: Vec<_> = (0..self.members.len()).map(|it| format!("m{it}={}", peer_url(it))).collect();
        for (member, process) in self.members.iter_mut().enumerate().filter(|(_, it)| it.is_none()) {
            let mut etcd = Command::new("etcd");
            etcd.current_dir(&self.directory).stdout(Stdio::null()).stderr(Stdio::null());
            etcd.args(["--name", &format!("m{member}"), "--initial-cluster", &peers.join(",")]);
            etcd.args([
                "--listen-client-urls",
                &client_url(member),
                "--advertise-client-urls",
                &client_url(member),
            ]);
            etcd.args([
                "--listen-peer-urls",
                &peer_url(member),
                "--initial-advertise-peer-urls",
                &peer_url(member),
            ]);
            etcd.arg(format!("--quota-backend-bytes={}", 32 << 20));
            if peers.len() == 1 {
                etcd.args(["--heartbeat-interval=20", "--election-timeout=200"]);
            }
            *process = Some(etcd.spawn().expect("no etcd: run scripts/test, or install etcd-server"));
        }
        self.connect().await;
    }

    pub(super) fn kill(&mut self, member: usize) {
        if let Some(mut process) = self.members[member].take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub(super) fn lose_data(&mut self) {
        self.kill(0);
        fs::remove_dir_all(self.directory.path().join("m0.etcd")).unwrap();
    }

    /// Writes until etcd is over its quota, and takes no more.
    pub(super) async fn fill(&self) {
        let (etcd, mut revision) = (self.connect().await, 0);
        let put = || vec![Operation::put("ballast".into(), vec![0; 1 << 20], None)];
        while let Ok(Some(next)) = etcd.commit("ballast", revision, put()).await {
            revision = next;
        }
        assert!(self.ctl(&["alarm", "list"]).await.contains("NOSPACE"));
    }

    /// A stopped process keeps its connections open, and answers nothing.
    pub(super) fn freeze(&self, is_frozen: bool) {
        let process = Pid::from_child(self.members[0].as_ref().unwrap());
        kill_process(process, if is_frozen { Signal::STOP } else { Signal::CONT }).unwrap();
    }

    pub(super) async fn connect(&self) -> Connection {
        let etcd = Etcd::new(&self.settings()).unwrap();
        let answers = async || etcd.connect().await.unwrap().get("probe").await.is_ok();
        super::until("etcd answers", answers).await;
        etcd.connect().await.unwrap()
    }

    pub(super) async fn list(&self, folder: &str) -> Vec<KeyValue> {
        self.connect().await.list(&format!("/aenv/{folder}")).await.unwrap().0
    }

    pub(super) async fn revision(&self) -> i64 {
        self.connect().await.list("probe/").await.unwrap().1
    }

    /// Runs `etcdctl`, and gives what it printed.
    pub(super) async fn ctl(&self, args: &[&str]) -> String {
        let mut etcdctl = tokio::process::Command::new("etcdctl");
        let output = etcdctl.args(["--endpoints", &client_url(0)]).args(args).output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        (0..self.members.len()).for_each(|member| self.kill(member));
    }
}

fn client_url(member: usize) -> String {
    format!("http://127.0.0.1:{}", 3370 + member)
}
