//! The process that sets the daemon up, and then only holds on to what a new server will need.

use std::fs;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::dir::{Dir, Lock};
use crate::link::{Link, Part, PeerEnd, Shared};
use crate::log::log;
use crate::{Error, fuse};

/// The daemon gives up after this many servers in a row have failed within `HEALTHY_AFTER`.
const MOST_FAILURES: u32 = 10;
const HEALTHY_AFTER: Duration = Duration::from_secs(10);
pub(crate) const BACK_OFF: Duration = Duration::from_millis(100);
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
pub(crate) fn run(shared: Shared, mut server: Option<Link>) -> Result<(), Error> {
    let _ = rustix::thread::set_name(c"ublkd-super");
    shared.dir.write_pid(Part::Supervisor);
    let mut failures = 0;
    let verdict = loop {
        let started = Instant::now();
        let link = server.take().map_or_else(|| Link::spawn(Part::Server, &shared), Ok);
        let failed = match link.map(Link::wait) {
            Ok(PeerEnd::Shutdown) => return Ok(()),
            Ok(PeerEnd::Died(status)) => {
                let how = status.map_or("status unknown".into(), |status| status.to_string());
                log(format_args!("the server died ({how})"));
                // Being killed says nothing about the next server's chances.
                status.is_some_and(|status| status.signal() != Some(libc::SIGKILL))
            }
            Err(cause) => {
                log(Error::Spawn(cause));
                true
            }
        };
        failures = if failed && started.elapsed() < HEALTHY_AFTER { failures + 1 } else { 0 };
        if failures == MOST_FAILURES {
            break Error::CrashLoop(failures);
        }
        if let Err(error) = shared.fuse.resend() {
            break error;
        }
        thread::sleep(BACK_OFF * failures);
    };
    // Closing the connection's last descriptor fails every request on the mount.
    drop(shared.fuse);
    shared.dir.clear(&shared.lock)?;
    Err(verdict)
}
