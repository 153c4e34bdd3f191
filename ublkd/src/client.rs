//! The node's side of the control socket.
//!
//! Each call has a connection to itself. The socket keeps listening while a server is replaced,
//! so a broken connection means "ask again", and a refused one means that the daemon is gone.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use aenv_daemon::{Log, detach};
use aenv_layerstore::{Access, RepositorySettings};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::dir::Dir;
use crate::protocol::{self, Answer, Call, Reply, Request};
use crate::{DeviceSpec, Error, Fault};

const DEADLINE: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_millis(2);

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot start the block daemon: {0}")]
    Start(String),
    #[error("cannot see the block daemon's mount at {0}: run in the mount namespace that started it")]
    MountHidden(PathBuf),
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    DiskFull(String),
    /// The daemon is gone for good, with its devices. Attach again.
    #[error("the block daemon is gone, and its devices with it")]
    Lost,
    /// The call may or may not have taken effect, and can be repeated.
    #[error("the block daemon gave no answer within {} s: see {}", DEADLINE.as_secs(), .0.display())]
    TimedOut(PathBuf),
    #[error("cannot talk to the block daemon: {0}")]
    Protocol(String),
}

/// A handle on one daemon. Calls may run concurrently, and carry on across a restart of its server.
#[derive(Clone, Debug)]
pub struct Client {
    dir: Arc<Dir>,
    /// `None` only while attaching.
    generation: Option<Arc<str>>,
}

fn start_failed(cause: impl ToString) -> ClientError {
    ClientError::Start(cause.to_string())
}

fn protocol_error(cause: impl ToString) -> ClientError {
    ClientError::Protocol(cause.to_string())
}

fn unexpected(answer: &Answer) -> ClientError {
    protocol_error(format_args!("it answered {answer:?}"))
}

fn absolute(path: &Path) -> Result<PathBuf, ClientError> {
    path::absolute(path).map_err(|cause| ClientError::Refused(format!("bad path {path:?}: {cause}")))
}

impl Client {
    /// Connects to the daemon in `dir`. If there is none, runs `spawn`, which must call
    /// [`run`](crate::run) for `dir`, detached from this process.
    pub async fn attach(dir: &Path, spawn: Command) -> Result<Self, ClientError> {
        let dir = Arc::new(Dir::create(dir).map_err(start_failed)?);
        let mut client = Self { dir, generation: None };
        let answer = match client.call(Call::Hello).await {
            Err(ClientError::Lost) => client.within_deadline(client.start(spawn)).await?,
            other => other?,
        };
        let Answer::Generation(generation) = answer else {
            return Err(unexpected(&answer));
        };
        client.generation = Some(generation.into());
        client.check_mount().await?;
        Ok(client)
    }

    /// Identifies the daemon. It stays the same for as long as its devices can survive.
    pub fn generation(&self) -> &str {
        self.generation.as_deref().unwrap_or_default()
    }

    /// Returns the path of the device, ready to be opened. If the name is open already, that is
    /// the existing device, provided that size, upper layer, frontend and role agree.
    pub async fn open(&self, spec: &DeviceSpec) -> Result<PathBuf, ClientError> {
        let spec = DeviceSpec {
            lowers: spec.lowers.iter().map(|path| absolute(path)).collect::<Result<_, _>>()?,
            upper: spec.upper.as_deref().map(absolute).transpose()?,
            ..spec.clone()
        };
        match self.call(Call::Open(spec)).await? {
            Answer::Path(path) => Ok(path),
            other => Err(unexpected(&other)),
        }
    }

    /// Turns the device's upper layer into the new file `layer`, and continues on top of it.
    ///
    /// `layer` is on the upper layer's file system, exists exactly if the seal took effect, and
    /// must keep its path while the device is open. Repeating the call does nothing. It is up to
    /// the caller to fsync a ublk device before, and the layer after.
    pub async fn seal(&self, name: &str, layer: &Path) -> Result<(), ClientError> {
        self.command(Call::Seal { name: name.into(), layer: absolute(layer)? }).await
    }

    /// Tells the daemon how to read the layers that are pointers. It keeps the settings for as long
    /// as it lives, and applies new ones at once. After `DiskFull` they apply, but a new server would lack them.
    pub async fn configure(&self, access: &Access) -> Result<(), ClientError> {
        let mut access = access.clone();
        let store = match &mut access.repository {
            RepositorySettings::Posix(store) => Some(store),
            _ => None,
        };
        let others = access.registries.docker_config.iter_mut().chain(store);
        for path in others.filter(|path| !path.as_os_str().is_empty()).chain([&mut access.cache_dir]) {
            *path = absolute(path)?;
        }
        self.command(Call::Configure(access.into())).await
    }

    /// Replaces the device's layers, up to and including the last of `lowers`, by `lowers`, which
    /// must read the same. Layers above that one stay, I/O goes on, and the call is safe to repeat.
    /// Once it has succeeded, the paths that were left out may be removed.
    pub async fn rebase(&self, name: &str, lowers: &[PathBuf]) -> Result<(), ClientError> {
        let lowers = lowers.iter().map(|path| absolute(path)).collect::<Result<_, _>>()?;
        self.command(Call::Rebase { name: name.into(), lowers }).await
    }

    /// Has the devices that read these paths let go of the files that were there before.
    /// A daemon that cannot read packed layers refuses the call, even without a path.
    pub async fn reopen(&self, layers: &[PathBuf]) -> Result<(), ClientError> {
        let layers = layers.iter().map(|path| absolute(path)).collect::<Result<_, _>>()?;
        self.command(Call::Reopen { layers }).await
    }

    /// Carries out the device's writes that are held for want of room, with the room of the reserve.
    /// A daemon of the first release holds none, and refuses the call.
    pub async fn drain(&self, name: &str) -> Result<(), ClientError> {
        self.command(Call::Drain { name: name.into() }).await
    }

    /// What has gone wrong with those of these devices that are open. A daemon of the first release refuses the call.
    pub async fn faults(&self, names: Vec<String>) -> Result<Vec<Fault>, ClientError> {
        match self.call(Call::Faults { names }).await? {
            Answer::Faults(faults) => Ok(faults),
            other => Err(unexpected(&other)),
        }
    }

    /// Removes the device and its upper layer, if the name is open. Its users get errors.
    pub async fn close(&self, name: &str) -> Result<(), ClientError> {
        self.command(Call::Close { name: name.into() }).await?;
        // A failed lookup makes the kernel drop the file and its cached pages. The daemon cannot
        // do that itself, since it must never wait on its own mount.
        let file = self.dir.mount().join(name);
        drop(spawn_blocking(move || file.symlink_metadata()));
        Ok(())
    }

    /// The names of the open devices, sorted.
    pub async fn list(&self) -> Result<Vec<String>, ClientError> {
        match self.call(Call::List).await? {
            Answer::Names(names) => Ok(names),
            other => Err(unexpected(&other)),
        }
    }

    /// Waits until a restarted server has devices that it could not recover, and names them.
    /// They fail every request until they are closed.
    pub async fn broken(&self) -> Result<Vec<String>, ClientError> {
        match self.exchange(Call::Broken).await? {
            Answer::Names(names) => Ok(names),
            Answer::OtherGeneration => Err(ClientError::Lost),
            other => Err(unexpected(&other)),
        }
    }

    /// Closes every device, unmounts, and returns once the daemon is gone.
    pub async fn shutdown(&self) -> Result<(), ClientError> {
        self.within_deadline(self.call_until_gone(Call::Shutdown)).await
    }

    /// Resolves when the daemon is gone for good. By then its devices fail every request, and
    /// their upper layers are removed.
    pub async fn lost(&self) {
        while self.call_until_gone(Call::Watch).await.is_err() {
            sleep(Duration::from_secs(1)).await;
        }
    }

    async fn call_until_gone(&self, call: Call) -> Result<(), ClientError> {
        loop {
            match self.exchange(call.clone()).await {
                // Its successor has cleared up after it.
                Ok(Answer::OtherGeneration) => return Ok(()),
                Ok(other) => return Err(unexpected(&other)),
                Err(ClientError::Lost) => {}
                Err(other) => return Err(other),
            }
            let dir = self.dir.clone();
            // What cannot be cleared now is reported by the next daemon to start.
            let cleared = spawn_blocking(move || match dir.try_lock() {
                Ok(lock) => lock.map(|lock| drop(dir.clear(&lock))).is_some(),
                Err(_) => true,
            });
            if cleared.await.unwrap_or(true) {
                return Ok(());
            }
            sleep(RETRY_AFTER).await;
        }
    }

    async fn start(&self, mut command: Command) -> Result<Answer, ClientError> {
        let path = self.dir.log();
        let log = Log::of(&mut command, &path).map_err(Error::file("open", &path)).map_err(start_failed)?;
        detach(command.stdin(Stdio::null()));
        let mut child = command.spawn().map_err(|cause| {
            start_failed(format_args!("cannot run {}: {cause}", command.get_program().display()))
        })?;
        let reaper = thread::Builder::new().spawn(move || child.wait()).map_err(start_failed)?;
        loop {
            // A child that lost a race against another daemon ends after that one is listening.
            let ended = reaper.is_finished();
            match self.exchange(Call::Hello).await {
                Err(ClientError::Lost) if !ended => sleep(RETRY_AFTER).await,
                Err(ClientError::Lost) => break,
                other => return other,
            }
        }
        Err(start_failed(log.last_words()))
    }

    async fn check_mount(&self) -> Result<(), ClientError> {
        let dir = self.dir.clone();
        let device = |path: &Path| fs::metadata(path).ok().map(|folder| folder.dev());
        match spawn_blocking(move || device(&dir.mount()) == device(&dir.path)).await {
            Ok(true) => Err(ClientError::MountHidden(self.dir.mount())),
            _ => Ok(()),
        }
    }

    async fn command(&self, call: Call) -> Result<(), ClientError> {
        match self.call(call).await? {
            Answer::Done => Ok(()),
            other => Err(unexpected(&other)),
        }
    }

    async fn call(&self, call: Call) -> Result<Answer, ClientError> {
        let device = call.device().map(String::from);
        let answer = tokio::select! {
            answer = self.exchange(call) => answer?,
            () = self.overdue(device) => return Err(ClientError::TimedOut(self.dir.log())),
        };
        match answer {
            Answer::OtherGeneration => Err(ClientError::Lost),
            answer => Ok(answer),
        }
    }

    /// Resolves at the deadline, which moves on for as long as the daemon says that `device` waits
    /// for remote layers. That wait has a limit of its own, and ends in a better message.
    async fn overdue(&self, device: Option<String>) {
        let mut deadline = Instant::now() + DEADLINE;
        while timeout_at(deadline, sleep(DEADLINE / 4)).await.is_ok() {
            if let Some(device) = &device
                && let Ok(Ok(Answer::Names(names))) =
                    timeout_at(deadline, self.exchange(Call::Fetching)).await
                && names.contains(device)
            {
                deadline = Instant::now() + DEADLINE;
            }
        }
    }

    async fn within_deadline<T>(
        &self,
        work: impl Future<Output = Result<T, ClientError>>,
    ) -> Result<T, ClientError> {
        timeout(DEADLINE, work).await.map_err(|_| ClientError::TimedOut(self.dir.log()))?
    }

    /// Asks until a server answers or nothing listens any more.
    async fn exchange(&self, call: Call) -> Result<Answer, ClientError> {
        let generation = self.generation.as_deref().map(String::from);
        let request = Request { version: protocol::VERSION, generation, call };
        let request = protocol::encode(&request).map_err(protocol_error)?;
        if request.len() as u64 > protocol::LONGEST_MESSAGE {
            return Err(protocol_error("the request is longer than 16 MiB"));
        }
        let line = loop {
            match self.ask_once(&request).await {
                Ok(line) if line.ends_with(b"\n") => break line,
                Err(cause) if nobody_listens(&cause) => return Err(ClientError::Lost),
                _ => sleep(RETRY_AFTER).await,
            }
        };
        // The first release's daemon, which outlives a takeover, says so only in words.
        let says_full =
            |text: &str| text.contains("No space left on device") || text.contains("Disk quota exceeded");
        match serde_json::from_slice(&line).map_err(protocol_error)? {
            Reply { answer: Answer::Refused(reason), disk_full, .. } if disk_full || says_full(&reason) => {
                Err(ClientError::DiskFull(reason))
            }
            Reply { answer: Answer::Refused(reason), .. } => Err(ClientError::Refused(reason)),
            Reply { version: protocol::VERSION, answer, .. } => Ok(answer),
            Reply { version, .. } => Err(protocol_error(format_args!("it speaks version {version}"))),
        }
    }

    async fn ask_once(&self, request: &[u8]) -> io::Result<Vec<u8>> {
        let mut stream = UnixStream::connect(self.dir.socket()).await?;
        stream.write_all(request).await?;
        let mut line = Vec::new();
        BufReader::new(stream.take(protocol::LONGEST_MESSAGE)).read_until(b'\n', &mut line).await?;
        Ok(line)
    }
}

fn nobody_listens(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
}
