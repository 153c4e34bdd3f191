//! The process that serves the devices. It may be killed at any instant.
//!
//! It never touches its own mount or block devices: a thread that waited for its own process
//! could not be killed, and no successor would start.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;
use std::{io, panic, process, thread};

use aenv_daemon::{BACK_OFF, Link, Part, Supervisor, log};

use crate::devices::Devices;
use crate::link::Shared;
use crate::protocol::{self, Answer, Call, Reply, Request, Versioned};
use crate::{Error, fuse, write_back};

const TRIM_EVERY: Duration = Duration::from_secs(2);

struct Server {
    shared: Arc<Shared>,
    devices: Arc<Devices>,
    supervisor: Supervisor,
}

pub(crate) fn run(shared: Shared, supervisor: Link) -> Result<(), Error> {
    // A thread that panicked would leave its request unanswered. A new server gets it again.
    panic::set_hook(Box::new(|info| {
        log(info);
        process::abort();
    }));
    let _ = rustix::thread::set_name(c"ublkd-server");
    aenv_daemon::include_warnings();
    aenv_heap::limit_spare();
    shared.dir.write_pid(Part::Server);

    let shared = Arc::new(shared);
    let (devices, handed) = (Arc::new(Devices::recover(shared.clone())?), shared.clone());
    let supervisor =
        Supervisor::keep(supervisor, move || handed.spawn(Part::Supervisor)).map_err(Error::Spawn)?;
    let server = Arc::new(Server { shared, devices, supervisor });
    server.spawn(|server| {
        server.stop(fuse::serve(&server.shared.fuse, &server.devices));
    })?;
    server.spawn(|_| write_back::run())?;
    server.spawn(|_| keep_heap_trimmed())?;
    server.devices.recover_ublk();

    loop {
        let accepted = server.shared.listener.accept().map_err(Error::Spawn);
        // A failure on the connection is the client's to notice, and it asks again.
        let converse = |stream| server.spawn(move |server| drop(server.converse(&stream)));
        if let Err(error) = accepted.and_then(|(stream, _)| converse(stream)) {
            log(error);
            thread::sleep(BACK_OFF);
        }
    }
}

fn keep_heap_trimmed() {
    loop {
        thread::sleep(TRIM_EVERY);
        aenv_heap::trim();
    }
}

impl Server {
    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) -> Result<(), Error> {
        let server = self.clone();
        thread::Builder::new().spawn(move || work(&server)).map(drop).map_err(Error::Spawn)
    }

    fn converse(&self, mut stream: &UnixStream) -> io::Result<()> {
        let mut line = Vec::new();
        BufReader::new(stream.take(protocol::LONGEST_MESSAGE)).read_until(b'\n', &mut line)?;
        let mut closed = None;
        let outcome = match parse(&line) {
            Err(problem) => Ok(Answer::Refused(problem)),
            Ok(Request { generation: Some(meant), .. }) if meant != self.shared.generation => {
                Ok(Answer::OtherGeneration)
            }
            Ok(Request { call, .. }) => match call {
                Call::Hello => Ok(Answer::Generation(self.shared.generation.clone())),
                Call::Watch => return stream.read_exact(&mut [0]),
                Call::Open(spec) => self.devices.open(spec).map(Answer::Path),
                Call::Seal { name, layer } => self.devices.seal(&name, &layer).map(|()| Answer::Done),
                Call::Close { name } => self.devices.close(&name).map(|device| {
                    closed = device;
                    Answer::Done
                }),
                Call::List => Ok(Answer::Names(self.devices.names())),
                Call::Broken => match self.devices.broken() {
                    names if names.is_empty() => return stream.read_exact(&mut [0]),
                    names => Ok(Answer::Names(names)),
                },
                Call::Configure(access) => self.devices.configure(*access).map(|()| Answer::Done),
                Call::Rebase { name, lowers } => self.devices.rebase(&name, &lowers).map(|()| Answer::Done),
                Call::Fetching => Ok(Answer::Names(self.devices.fetching())),
                Call::Drain { name } => self.devices.drain(&name).map(|()| Answer::Done),
                Call::Faults { names } => Ok(Answer::Faults(self.devices.faults(&names))),
                Call::Reopen { layers } => self.devices.reopen_layers(&layers).map(|()| Answer::Done),
                Call::Shutdown => self.stop("a client asked for it"),
            },
        };
        let disk_full = outcome.as_ref().is_err_and(Error::is_disk_full);
        let answer = outcome.unwrap_or_else(|error| Answer::Refused(error.to_string()));
        let sent =
            stream.write_all(&protocol::encode(&Reply { version: protocol::VERSION, answer, disk_full })?);
        // Freeing a large upper layer takes a while, so it comes after the reply.
        drop(closed);
        sent
    }

    fn stop(&self, reason: impl Display) -> ! {
        let mut supervisor = self.supervisor.hold();
        log(format_args!("the daemon stops: {reason}"));
        self.devices.close_all();
        // From here on, a client completes the clearing if this process dies.
        drop(supervisor.dismiss());
        self.shared.dir.clear(&self.shared.lock).unwrap_or_else(log);
        process::exit(0)
    }
}

fn parse(line: &[u8]) -> Result<Request, String> {
    let malformed = |cause| format!("the request is malformed: {cause}");
    let Versioned { version } = serde_json::from_slice(line).map_err(malformed)?;
    if version != protocol::VERSION {
        return Err(format!(
            "the running block daemon speaks protocol {}, not {version}: stop the node so that \
             it is replaced",
            protocol::VERSION
        ));
    }
    serde_json::from_slice(line).map_err(malformed)
}
