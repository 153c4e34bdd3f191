//! Each of a daemon's two processes starts the other again when it dies.

use std::{
    io::{self, Read, Write},
    os::unix::{net::UnixStream, process::ExitStatusExt},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};

use crate::{Link, PeerEnd, log};

/// A supervisor gives up after this many servers in a row have failed within `HEALTHY_AFTER`.
const MOST_FAILURES: u32 = 10;
const HEALTHY_AFTER: Duration = Duration::from_secs(10);
pub const BACK_OFF: Duration = Duration::from_millis(100);

pub enum GaveUp<E> {
    /// This many servers have failed in a row.
    CrashLoop(u32),
    Unprepared(E),
}

/// The supervisor's work, until a server says that the daemon is shutting down. `server` is the link to one
/// that is running already. `prepare` comes between a server's death and its successor.
pub fn supervise<E>(
    mut server: Option<Link>,
    spawn: impl Fn() -> io::Result<Link>,
    prepare: impl Fn() -> Result<(), E>,
) -> Result<(), GaveUp<E>> {
    let mut failures = 0;
    loop {
        let started = Instant::now();
        let failed = match server.take().map_or_else(&spawn, Ok).map(Link::wait) {
            Ok(PeerEnd::Shutdown) => return Ok(()),
            Ok(PeerEnd::Died(status)) => {
                let how = status.map_or("status unknown".into(), |status| status.to_string());
                log(format_args!("the server died ({how})"));
                // Being killed says nothing about the next server's chances.
                status.is_some_and(|status| status.signal() != Some(libc::SIGKILL))
            }
            Err(cause) => {
                log(format_args!("cannot start a server: {cause}"));
                true
            }
        };
        failures = if failed && started.elapsed() < HEALTHY_AFTER { failures + 1 } else { 0 };
        if failures == MOST_FAILURES {
            return Err(GaveUp::CrashLoop(failures));
        }
        prepare().map_err(GaveUp::Unprepared)?;
        thread::sleep(BACK_OFF * failures);
    }
}

type Spawn = Box<dyn Fn() -> io::Result<Link> + Send>;

/// The way to the present supervisor, and to another, until it is dismissed.
type Kept = Option<(UnixStream, Spawn)>;

/// A server's hold on its supervisor.
pub struct Supervisor(Arc<Mutex<Kept>>);

impl Supervisor {
    /// Has a thread call `spawn` whenever the supervisor dies.
    pub fn keep(link: Link, spawn: impl Fn() -> io::Result<Link> + Send + 'static) -> io::Result<Self> {
        let kept = Arc::new(Mutex::new(Some((link.stream.try_clone()?, Box::new(spawn) as Spawn))));
        let watched = kept.clone();
        thread::Builder::new().spawn(move || replace(link, &watched))?;
        Ok(Self(kept))
    }

    /// No supervisor is started while the result lives.
    pub fn hold(&self) -> Held<'_> {
        Held(self.0.lock())
    }
}

pub struct Held<'a>(MutexGuard<'a, Kept>);

impl Held<'_> {
    /// Tells it to exit, for good. The result waits until it has.
    pub fn dismiss(&mut self) -> impl FnOnce() + use<> {
        let stream = self.0.take().map(|(stream, _)| stream);
        // One that cannot be told is dead already.
        let told = stream.filter(|mut stream: &UnixStream| stream.write_all(&[0]).is_ok());
        move || told.into_iter().for_each(|mut stream| drop(stream.read_exact(&mut [0])))
    }
}

fn replace(link: Link, kept: &Mutex<Kept>) {
    let mut link = Some(link);
    loop {
        link.take().map(Link::wait);
        {
            let Some((stream, spawn)) = &mut *kept.lock() else { return };
            log("the supervisor died");
            match spawn() {
                // Without this handle the daemon could never be shut down.
                Ok(new) => {
                    *stream = link.insert(new).stream.try_clone().expect("the old link's descriptor is free")
                }
                Err(cause) => log(format_args!("cannot start a supervisor: {cause}")),
            }
        }
        thread::sleep(BACK_OFF);
    }
}
