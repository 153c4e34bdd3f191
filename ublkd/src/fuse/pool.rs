//! The threads that answer on the connection. Each takes a request and answers it itself.
//!
//! One thread for each core is quickest while the page cache has everything. More are added so
//! that requests which wait, for the host's disk, an origin or a seal, hold up no others: at once
//! by a thread that knows it will wait, and otherwise when all have been stuck for a moment.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use aenv_daemon::log;
use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;

use super::wire::{self, REPLY_HEADER_LEN, Request, opcode};
use super::{Connection, LONGEST_TRANSFER, files};
use crate::Error;
use crate::devices::Devices;
use crate::hold::HELD;

const BUFFER_LEN: usize = LONGEST_TRANSFER as usize + 4096;
/// A write's.
const LONGEST_HELD_REPLY: usize = REPLY_HEADER_LEN + 8;
const MOST_THREADS: usize = 1024;
const SPARES_STAY: Duration = Duration::from_secs(1);
const STUCK_AFTER: Duration = Duration::from_millis(2);

/// Answers requests until the connection ends, and returns why it did.
pub(crate) fn serve(connection: &Connection, devices: &Arc<Devices>) -> Error {
    let (events, inbox) = mpsc::channel();
    let pool = Arc::new(Pool {
        file: connection.file.try_clone().expect("a new server has descriptors to spare"),
        devices: devices.clone(),
        regulars: thread::available_parallelism().map_or(2, usize::from).clamp(2, 32),
        threads: 0.into(),
        idle: 0.into(),
        taken: 0.into(),
        watched: false.into(),
        spares: Mutex::default(),
        called: Condvar::new(),
        events,
    });
    pool.grow().expect("a new server can start a thread");
    loop {
        match inbox.recv().expect("the pool holds the sender") {
            Event::AllBusy => pool.watch(),
            Event::Ended(cause) => return Error::Fuse(cause),
        }
    }
}

enum Event {
    AllBusy,
    Ended(io::Error),
}

/// The threads beyond the regulars that have nothing to do. They take no request until called.
#[derive(Default)]
struct Spares {
    resting: usize,
    called: usize,
}

struct Pool {
    file: File,
    devices: Arc<Devices>,
    /// How many threads stay for good, once they have been needed.
    regulars: usize,
    threads: AtomicUsize,
    idle: AtomicUsize,
    /// Counts requests.
    taken: AtomicU64,
    watched: AtomicBool,
    spares: Mutex<Spares>,
    called: Condvar,
    events: Sender<Event>,
}

impl Pool {
    fn grow(self: &Arc<Self>) -> io::Result<()> {
        let mut spares = self.spares.lock();
        if spares.resting > 0 {
            *spares = Spares { resting: spares.resting - 1, called: spares.called + 1 };
            self.idle.fetch_add(1, SeqCst);
            self.called.notify_one();
            return Ok(());
        }
        drop(spares);
        if self.threads.load(Relaxed) >= MOST_THREADS {
            return Ok(());
        }
        let pool = self.clone();
        self.threads.fetch_add(1, Relaxed);
        self.idle.fetch_add(1, SeqCst);
        let spawned = thread::Builder::new().name("fuse".into()).spawn(move || {
            if let Err(cause) = pool.work() {
                let _ = pool.events.send(Event::Ended(cause));
            }
            pool.threads.fetch_sub(1, Relaxed);
        });
        spawned.map(drop).inspect_err(|_| {
            self.threads.fetch_sub(1, Relaxed);
            self.idle.fetch_sub(1, SeqCst);
            self.have_watched();
        })
    }

    /// Sees to it that the next request finds a thread.
    fn before_waiting(self: &Arc<Self>) {
        if self.idle.load(SeqCst) == 0 {
            // If this fails, the threads there are get through the queue.
            let _ = self.grow();
        }
    }

    fn have_watched(&self) {
        if !self.watched.swap(true, SeqCst) {
            let _ = self.events.send(Event::AllBusy);
        }
    }

    fn watch(self: &Arc<Self>) {
        let taken = self.taken.load(Relaxed);
        thread::sleep(STUCK_AFTER);
        if self.taken.load(Relaxed) == taken && self.idle.load(SeqCst) == 0 {
            self.before_waiting();
        }
        self.watched.store(false, SeqCst);
        if self.idle.load(SeqCst) == 0 {
            self.have_watched();
        }
    }

    /// Returns whether this thread was called back in time.
    fn rest(&self) -> bool {
        let mut spares = self.spares.lock();
        spares.resting += 1;
        self.called.wait_while_for(&mut spares, |spares| spares.called == 0, SPARES_STAY);
        let is_called = spares.called > 0;
        *(if is_called { &mut spares.called } else { &mut spares.resting }) -= 1;
        is_called
    }

    fn work(self: &Arc<Self>) -> io::Result<()> {
        // Filled, so that the pages exist: the kernel fails a request, instead of keeping it for
        // the next server, if it has to fault a page in for a process that is being killed.
        let mut incoming = vec![1; BUFFER_LEN];
        let mut outgoing = vec![0; BUFFER_LEN];
        loop {
            let len = match rustix::io::read(&self.file, &mut incoming[..]) {
                Ok(len) => len,
                Err(Errno::INTR | Errno::AGAIN | Errno::NOENT | Errno::NOMEM) => continue,
                Err(errno) => return Err(errno.into()),
            };
            self.taken.fetch_add(1, Relaxed);
            if self.idle.fetch_sub(1, SeqCst) == 1 {
                match self.threads.load(Relaxed) < self.regulars {
                    true => drop(self.grow()),
                    false => self.have_watched(),
                }
            }
            let request = Request::parse(&incoming[..len])?;
            if !self.respond(&request, &mut outgoing) {
                self.hold(request.inode, incoming[..len].to_vec());
            }
            let rejoin = |idle| (idle < self.regulars).then_some(idle + 1);
            if self.idle.fetch_update(SeqCst, SeqCst, rejoin).is_err() && !self.rest() {
                return Ok(());
            }
        }
    }

    fn hold(self: &Arc<Self>, inode: u64, request: Vec<u8>) {
        let pool = self.clone();
        let retry = move || {
            let request = Request::parse(&request).expect("it was parsed before");
            pool.respond(&request, &mut [0; LONGEST_HELD_REPLY])
        };
        match self.devices.file(inode) {
            Some(device) => device.hold(move |_| retry()),
            // It has been closed since, so this fails the request.
            None => _ = retry(),
        }
    }

    /// Returns false if the request is to be held.
    fn respond(self: &Arc<Self>, request: &Request, outgoing: &mut [u8]) -> bool {
        if matches!(request.opcode, opcode::FORGET | opcode::BATCH_FORGET) {
            return true;
        }
        let (header, body) = outgoing.split_at_mut(REPLY_HEADER_LEN);
        let (status, len) = match files::answer(&self.devices, request, body, || self.before_waiting()) {
            Ok(len) => (0, len),
            Err(HELD) => return false,
            Err(errno) => (-errno.raw_os_error(), 0),
        };
        header.copy_from_slice(&wire::reply_header(request.unique, status, len));
        match rustix::io::write(&self.file, &outgoing[..REPLY_HEADER_LEN + len]) {
            // The request was withdrawn, or the connection has ended, which the next read reports.
            Ok(_) | Err(Errno::NOENT | Errno::NODEV) => {}
            Err(errno) => log(format_args!("cannot answer FUSE opcode {}: {errno}", request.opcode)),
        }
        true
    }
}
