//! The node's side of its front: starting, adopting, replacing and stopping it. Every call but `supervise` blocks.

use std::{
    fs, io,
    net::TcpListener,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::{UnixListener, UnixStream},
    },
    path::Path,
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use aenv_daemon::{Link, Log, Part, detach};
use aenv_fs::socket_in;
use aenv_network::Policy;
use aenv_vmm::Identity;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    Dir, Settings, VERSION,
    control::{Call, DEADLINE, RETRY},
    dir::{CONTROL, NODE, RETIRED},
    process::Handshake,
    relays::Order,
};

const AFTER_FAILURE: Duration = Duration::from_secs(1);

pub struct Front {
    pub dir: Dir,
    /// The node's own copy, which keeps clients queueing should both of the front's processes die.
    port: TcpListener,
    settings: Settings,
    fingerprint: String,
    command: Box<dyn Fn(&Path) -> Command + Send + Sync>,
}

impl Dir {
    /// The port that an earlier node's front still holds.
    pub fn held_port(&self) -> io::Result<Option<TcpListener>> {
        for socket in [CONTROL.into()].into_iter().chain(self.retired()?) {
            if let Some((_, Some(port))) = self.call(&socket, &Call::Attach)? {
                return Ok(Some(port));
            }
        }
        Ok(None)
    }

    /// Has every front let go of its port.
    pub fn release_port(&self) -> io::Result<()> {
        self.set_aside().and_then(|()| self.tell_retired(&Call::Retire))
    }

    fn retired(&self) -> io::Result<impl Iterator<Item = String> + use<>> {
        Ok(self.names(RETIRED)?.into_iter().map(|name| format!("{RETIRED}/{name}")))
    }

    /// The front is retired only afterwards, so a node that dies in between leaves its successor to do that.
    fn set_aside(&self) -> io::Result<()> {
        let aside = self.0.join(RETIRED).join(uuid::Uuid::new_v4().simple().to_string());
        aenv_fs::unless_missing(fs::rename(self.0.join(CONTROL), aside))
    }

    fn tell_retired(&self, call: &Call) -> io::Result<()> {
        self.retired()?.try_for_each(|socket| match self.call(&socket, call)? {
            Some(_) => Ok(()),
            None => self.remove(socket),
        })
    }
}

impl Front {
    /// Returns once a front serves `port` with these settings. `command` must call [`run`](crate::run) for its
    /// directory. Only the holder of the journal's lock may do this.
    pub fn start(
        dir: Dir,
        port: TcpListener,
        settings: Settings,
        command: impl Fn(&Path) -> Command + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let (fingerprint, command) = (settings.fingerprint(&port)?, Box::new(command));
        let front = Self { dir, port, settings, fingerprint, command };
        front.ensure().map(|()| front)
    }

    pub fn port(&self) -> BorrowedFd<'_> {
        self.port.as_fd()
    }

    fn ensure(&self) -> io::Result<()> {
        if self.dir.call(CONTROL, &Call::Attach)?.is_none_or(|(theirs, _)| theirs != self.fingerprint) {
            self.dir.set_aside()?;
            self.spawn()?;
        }
        self.dir.tell_retired(&Call::Retire)
    }

    fn spawn(&self) -> io::Result<()> {
        let control = socket_in(&self.dir.0, CONTROL, UnixListener::bind)?;
        let mut command = (self.command)(&self.dir.0);
        let log = Log::of(&mut command, &self.dir.0.join("front.log"))?;
        detach(&mut command);
        let (settings, fingerprint) = (self.settings.clone(), self.fingerprint.clone());
        let handshake = Handshake { part: Part::Supervisor, has_server: false, settings, fingerprint };
        let link = Link::spawn(command, &handshake, &[self.port(), control.as_fd()])?;
        drop(control);
        thread::Builder::new().spawn(move || link.wait())?;
        self.dir.call(CONTROL, &Call::Attach)?.map(drop).ok_or_else(|| io::Error::other(log.last_words()))
    }

    /// Starts another front whenever both processes of this one have died. Never ends.
    pub async fn supervise(self: Arc<Self>) {
        loop {
            if self.watch().await.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
                tracing::error!("the front is gone, with its streams, and is started again");
            }
            let this = self.clone();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || this.ensure()).await {
                tracing::error!(%error, "cannot start the front");
                tokio::time::sleep(AFTER_FAILURE).await;
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn watch(&self) -> io::Result<()> {
        let stream = socket_in(&self.dir.0, CONTROL, UnixStream::connect)?;
        stream.set_nonblocking(true)?;
        let mut stream = tokio::net::UnixStream::from_std(stream)?;
        stream.write_all(&Call::Watch.line()?).await?;
        stream.read_u8().await.map(drop)
    }

    /// As [`aenv_network::TellRelay`] has it. Retired fronts may still carry the guest's connections.
    pub fn tell_relay(&self, process: &Identity, policy: &Policy, is_needed: bool) -> io::Result<()> {
        let order = Order { version: VERSION, process: process.clone(), policy: policy.clone() };
        let (call, began) = (Call::Relay { order, is_needed }, Instant::now());
        while self.dir.call(CONTROL, &call)?.is_none() {
            if began.elapsed() > DEADLINE {
                return Err(io::Error::other("no front is running"));
            }
            thread::sleep(RETRY);
        }
        self.dir.tell_retired(&call)
    }

    /// Returns once every front has exited.
    pub fn stop(&self) -> io::Result<()> {
        self.dir.set_aside()?;
        self.dir.tell_retired(&Call::Stop)?;
        [NODE, Part::Supervisor.pid_file(), Part::Server.pid_file()]
            .into_iter()
            .try_for_each(|it| self.dir.remove(it))
    }
}
