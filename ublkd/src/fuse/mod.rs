//! The FUSE frontend: the connection, and the threads that answer on it.
//!
//! It speaks the kernel's protocol itself, because a new server must join a connection that is
//! long past its handshake, and the `fuser` crate can only start one.

mod files;
mod wire;

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread;

use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};

use self::wire::{Encoder, REPLY_HEADER_LEN, Request, init, opcode};
use crate::Error;
use crate::devices::Devices;
use crate::log::log;

/// The most data in one request. Its pages fit `MOST_PAGES` however the caller's buffer is
/// aligned, so the kernel never splits a write in the middle of a sector.
const LONGEST_TRANSFER: u32 = 512 << 10;
const MOST_PAGES: u16 = 256;
const BUFFER_LEN: usize = LONGEST_TRANSFER as usize + 4096;
/// How much a fault on a memory file brings in: as much as the kernel maps around one fault.
/// With scattered faults, a larger window costs more in copying than it saves in round trips.
const READ_AHEAD: u32 = 64 << 10;
/// Faults count as background requests, which the kernel would limit to 12 for all VMs together.
const MOST_BACKGROUND_REQUESTS: u16 = 4096;

/// A thread is added whenever all are busy, so that requests waiting for the host's disk, for an
/// origin or for a seal do not hold up other devices.
const MOST_THREADS: usize = 1024;
const MOST_IDLE_THREADS: usize = 16;

pub(crate) struct Connection {
    pub(crate) file: File,
    pub(crate) can_resend: bool,
}

impl Connection {
    /// Mounts an empty file system, whose requests wait until something calls [`serve`].
    pub(crate) fn mount(path: &Path) -> Result<Self, Error> {
        let file = File::options().read(true).write(true).open("/dev/fuse").map_err(Error::NoFuse)?;
        let options = format!(
            "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,max_read={LONGEST_TRANSFER}",
            file.as_raw_fd()
        );
        let options = CString::new(options).expect("the options have no NUL");
        mount("aenv", path, "fuse.aenv", MountFlags::NOSUID | MountFlags::NODEV, &*options)
            .map_err(|errno| Error::Mount { path: path.into(), cause: errno.into() })?;
        let can_resend = handshake(&file).map_err(Error::Fuse)?;
        if !can_resend {
            log("this kernel cannot resend FUSE requests: the devices die with the server");
        }
        Ok(Self { file, can_resend })
    }

    /// Queues again the requests that a dead server had taken and not answered.
    pub(crate) fn resend(&self) -> Result<(), Error> {
        if !self.can_resend {
            return Err(Error::CannotResend);
        }
        (&self.file).write_all(&wire::reply_header(0, wire::NOTIFY_RESEND, 0)).map_err(Error::Fuse)
    }
}

/// Answers INIT. Returns whether the kernel can resend.
fn handshake(mut file: &File) -> io::Result<bool> {
    let mut bytes = vec![0; 8192];
    let len = file.read(&mut bytes)?;
    let Request { opcode, unique, body, .. } = Request::parse(&bytes[..len])?;
    let (major, minor) = (7, 38);
    if opcode != opcode::INIT || body.u32(0)? != major {
        return Err(io::Error::other("the kernel does not speak FUSE 7"));
    }
    let wanted =
        init::ASYNC_READ | init::BIG_WRITES | init::ASYNC_DIO | init::PARALLEL_DIROPS | init::MAX_PAGES;
    let (congestion_threshold, time_granularity) = (MOST_BACKGROUND_REQUESTS, 1);
    let reply = Encoder::default()
        .u32(major)
        .u32(minor)
        .u32(READ_AHEAD)
        .u32(body.u32(12)? & wanted)
        .u16(MOST_BACKGROUND_REQUESTS)
        .u16(congestion_threshold)
        .u32(LONGEST_TRANSFER)
        .u32(time_granularity)
        .u16(MOST_PAGES)
        .zeros(34);
    file.write_all(&[&wire::reply_header(unique, 0, reply.0.len())[..], &reply.0].concat())?;
    Ok(body.u32(16).is_ok_and(|flags| flags & init::HAS_RESEND != 0))
}

/// Answers requests until the connection ends, and returns why it did.
pub(crate) fn serve(connection: &Connection, devices: &Arc<Devices>) -> Error {
    let (ended, end) = mpsc::channel();
    let pool = Arc::new(Pool {
        file: connection.file.try_clone().expect("a new server has descriptors to spare"),
        devices: devices.clone(),
        threads: 0.into(),
        idle: 0.into(),
        ended,
    });
    pool.grow().expect("a new server can start a thread");
    Error::Fuse(end.recv().expect("the pool holds the sender"))
}

struct Pool {
    file: File,
    devices: Arc<Devices>,
    threads: AtomicUsize,
    idle: AtomicUsize,
    ended: Sender<io::Error>,
}

impl Pool {
    fn grow(self: &Arc<Self>) -> io::Result<()> {
        let pool = self.clone();
        self.threads.fetch_add(1, Ordering::Relaxed);
        self.idle.fetch_add(1, Ordering::Relaxed);
        let spawned = thread::Builder::new().name("fuse".into()).spawn(move || {
            if let Err(cause) = pool.work() {
                let _ = pool.ended.send(cause);
            }
            pool.threads.fetch_sub(1, Ordering::Relaxed);
        });
        spawned.map(drop).inspect_err(|_| {
            self.threads.fetch_sub(1, Ordering::Relaxed);
            self.idle.fetch_sub(1, Ordering::Relaxed);
        })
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
            if self.idle.fetch_sub(1, Ordering::Relaxed) == 1
                && self.threads.load(Ordering::Relaxed) < MOST_THREADS
            {
                // If this fails, the threads there are get through the queue.
                let _ = self.grow();
            }
            self.respond(&Request::parse(&incoming[..len])?, &mut outgoing);
            let rejoin = |idle| (idle < MOST_IDLE_THREADS).then_some(idle + 1);
            if self.idle.fetch_update(Ordering::Relaxed, Ordering::Relaxed, rejoin).is_err() {
                return Ok(());
            }
        }
    }

    fn respond(&self, request: &Request, outgoing: &mut [u8]) {
        if matches!(request.opcode, opcode::FORGET | opcode::BATCH_FORGET) {
            return;
        }
        let (header, body) = outgoing.split_at_mut(REPLY_HEADER_LEN);
        let (status, len) = match files::answer(&self.devices, request, body) {
            Ok(len) => (0, len),
            Err(errno) => (-errno.raw_os_error(), 0),
        };
        header.copy_from_slice(&wire::reply_header(request.unique, status, len));
        match rustix::io::write(&self.file, &outgoing[..REPLY_HEADER_LEN + len]) {
            // The request was withdrawn, or the connection has ended, which the next read reports.
            Ok(_) | Err(Errno::NOENT | Errno::NODEV) => {}
            Err(errno) => log(format_args!("cannot answer FUSE opcode {}: {errno}", request.opcode)),
        }
    }
}
