//! The process that sets the daemon up, and then only holds on to what a new server will need.

use std::fs;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use aenv_daemon::{GaveUp, Link, Part, log};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::dir::{Dir, Lock};
use crate::link::Shared;
use crate::{Error, fuse};

const LOCK_PATIENCE: Duration = Duration::from_secs(20);

pub(crate) fn start(dir: &Path) -> Result<(), Error> {
    let dir = Dir::create(dir)?;
    let lock = lock(&dir)?;
    dir.clear(&lock)?;
    for folder in [dir.mount(), dir.records()] {
        fs::create_dir_all(&folder).map_err(Error::file("create", &folder))?;
    }
    prepare_process();
    let connected = fuse::Connection::mount(&dir.mount()).and_then(|fuse| {
        let listener = UnixListener::bind(dir.socket());
        Ok((fuse, listener.map_err(Error::file("listen in", &dir.path))?))
    });
    let (fuse, listener) = connected.inspect_err(|_| drop(dir.clear(&lock)))?;
    let generation = uuid::Uuid::new_v4().simple().to_string();
    log(format_args!("daemon {generation} starts"));
    run(Shared { dir, generation, fuse, listener, lock }, None)
}

/// Waits out a daemon that is dying, or a client that is clearing up after one.
fn lock(dir: &Dir) -> Result<Lock, Error> {
    let started = Instant::now();
    loop {
        if let Some(lock) = dir.try_lock()? {
            return Ok(lock);
        }
        if UnixStream::connect(dir.socket()).is_ok() || started.elapsed() > LOCK_PATIENCE {
            return Err(Error::AlreadyRunning(dir.path.clone()));
        }
        thread::sleep(Duration::from_millis(5));
    }
}

/// Later processes inherit all of this. The daemon also works where any of it is not allowed.
fn prepare_process() {
    let _ = std::env::set_current_dir("/");
    // When memory runs out, any one VM is a smaller loss than the disks of all of them.
    let _ = fs::write("/proc/self/oom_score_adj", "-999");
    let hard = getrlimit(Resource::Nofile).maximum;
    let raise = |limit| setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
    let _ = raise(hard.max(Some(1 << 20))).or_else(|_| raise(hard));
}

/// `server` is the link to one that is running already.
pub(crate) fn run(shared: Shared, server: Option<Link>) -> Result<(), Error> {
    let _ = rustix::thread::set_name(c"ublkd-super");
    shared.dir.write_pid(Part::Supervisor);
    let verdict = match aenv_daemon::supervise(server, || shared.spawn(Part::Server), || shared.fuse.resend())
    {
        Ok(()) => return Ok(()),
        Err(GaveUp::CrashLoop(failures)) => Error::CrashLoop(failures),
        Err(GaveUp::Unprepared(error)) => error,
    };
    // Closing the connection's last descriptor fails every request on the mount.
    drop(shared.fuse);
    shared.dir.clear(&shared.lock)?;
    Err(verdict)
}
