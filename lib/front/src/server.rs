//! The life of the process that serves: the node's calls, retirement, and the reasons to exit. It may be killed
//! at any instant.

use std::{
    fs::File,
    io,
    os::{
        fd::AsFd,
        unix::{fs::MetadataExt, net},
    },
    sync::Arc,
    time::Duration,
};

use aenv_daemon::{BACK_OFF, Supervisor, log};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, UnixListener, UnixStream},
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Dir, VERSION,
    clients::Clients,
    control::{Answer, Call},
    guard::guard_memory,
    node::Node,
    process::Handshake,
    relays::Relays,
};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A front that has no guest to serve gives its port up once the node has been away for this long, and no
/// request waits any more.
const ABANDONED: Duration = Duration::from_secs(120);
/// For the refusals that a stop brings to reach their clients.
const LAST_ANSWERS: Duration = Duration::from_secs(1);

/// The stages by which a front ends.
#[derive(Clone, Default)]
pub(crate) struct Ending {
    /// It accepts nobody, and has clients leave when they can.
    pub(crate) retiring: CancellationToken,
    /// It waits for no node, and closes idle connections.
    pub(crate) stopping: CancellationToken,
    /// Its connections, tunnels and relays.
    pub(crate) work: TaskTracker,
}

struct Server {
    fingerprint: String,
    /// Until the front is retired.
    port: Mutex<Option<std::net::TcpListener>>,
    supervisor: Supervisor,
    relays: Arc<Relays>,
    ending: Ending,
}

pub(crate) async fn run(
    dir: Dir,
    Handshake { settings, fingerprint, .. }: Handshake,
    supervisor: Supervisor,
    port: std::net::TcpListener,
    control: net::UnixListener,
) -> io::Result<()> {
    port.set_nonblocking(true).and_then(|()| control.set_nonblocking(true))?;
    let (ending, home) = (Ending::default(), File::open(&dir.0)?);
    let relays = Relays::resume(dir.clone(), settings.relays.clone(), ending.clone())?;
    let node = Node::connect(dir.clone(), settings.patience, ending.stopping.clone());
    tokio::spawn(guard_memory(dir.clone(), settings.gauge.clone(), node.clone()));
    let clients = Clients::new(dir.clone(), settings, node.clone(), ending.clone())?;
    ending.work.spawn(clients.accept(TcpListener::from_std(port.try_clone()?)?));
    let server = Arc::new(Server { fingerprint, port: Mutex::new(Some(port)), supervisor, relays, ending });
    tokio::spawn(server.clone().take_calls(UnixListener::from_std(control)?));

    let Ending { stopping, work, .. } = &server.ending;
    tokio::select! {
        () = work.wait() => {}
        () = stopping.cancelled() => {}
        why = abandoned(&dir, &home, &node) => log(format_args!("the front stops: {why}")),
    }
    server.retire();
    stopping.cancel();
    let _ = timeout(LAST_ANSWERS, work.wait()).await;
    Ok(())
}

/// Ends when no node will come to stop this front. Meanwhile it gives freed memory back.
async fn abandoned(dir: &Dir, home: &File, node: &Node) -> &'static str {
    loop {
        sleep(LOOK_EVERY).await;
        let _ = spawn_blocking(aenv_heap::trim).await;
        let inode = |found: io::Result<std::fs::Metadata>| found.map(|it| it.ino()).ok();
        if inode(dir.0.metadata()) != inode(home.metadata()) {
            return "its home is gone";
        }
        if node.away_for() > ABANDONED.max(node.patience) && !dir.has_guests() {
            return "it has neither a node nor a guest";
        }
    }
}

impl Server {
    async fn take_calls(self: Arc<Self>, control: UnixListener) {
        loop {
            match control.accept().await {
                // A failure on the connection is the node's to notice, and it asks again.
                Ok((stream, _)) => drop(tokio::spawn(self.clone().converse(stream))),
                Err(_) => sleep(BACK_OFF).await,
            }
        }
    }

    async fn converse(self: Arc<Self>, mut stream: UnixStream) -> io::Result<()> {
        let mut line = Vec::new();
        BufReader::new(&mut stream).read_until(b'\n', &mut line).await?;
        let mut port = None;
        let answer: Answer = match serde_json::from_slice(&line) {
            Ok((VERSION, Call::Attach)) => {
                port = self.port.lock().as_ref().map(std::net::TcpListener::try_clone).transpose()?;
                Ok(self.fingerprint.clone())
            }
            Ok((VERSION, Call::Watch)) => return stream.read_u8().await.map(drop),
            Ok((VERSION, Call::Relay { order, is_needed })) => {
                let relays = self.relays.clone();
                let told = spawn_blocking(move || relays.tell(order, is_needed)).await?;
                told.map(|()| String::new()).map_err(|error| error.to_string())
            }
            Ok((VERSION, Call::Retire)) => {
                self.retire();
                Ok(String::new())
            }
            Ok((VERSION, Call::Stop)) => {
                self.ending.stopping.cancel();
                return std::future::pending().await;
            }
            _ => Err(format!(
                "the running front speaks protocol {VERSION}: stop the node so that it is replaced"
            )),
        };
        aenv_daemon::send(&stream, 0, &Vec::from_iter(port.iter().map(AsFd::as_fd)))?;
        stream.write_all(&serde_json::to_vec(&answer)?).await
    }

    /// Its connections would die with it, so a retired server needs no supervisor.
    fn retire(&self) {
        self.port.lock().take();
        let await_exit = self.supervisor.hold().dismiss();
        await_exit();
        self.ending.retiring.cancel();
        self.ending.work.close();
    }
}
