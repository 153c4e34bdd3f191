//! The FUSE frontend: the connection, and the threads that answer on it.
//!
//! It speaks the kernel's protocol itself, because a new server must join a connection that is
//! long past its handshake, and the `fuser` crate can only start one.

mod files;
mod pool;
mod wire;

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;

use aenv_daemon::log;
use rustix::mount::{MountFlags, mount};

pub(crate) use self::pool::serve;
use self::wire::{Encoder, Request, init, opcode};
use crate::Error;

/// The most data in one request. Its pages fit `MOST_PAGES` however the caller's buffer is
/// aligned, so the kernel never splits a write in the middle of a sector.
const LONGEST_TRANSFER: u32 = 512 << 10;
const MOST_PAGES: u16 = 256;
/// How much a fault on a memory file brings in: as much as the kernel maps around one fault.
/// With scattered faults, a larger window costs more in copying than it saves in round trips.
const READ_AHEAD: u32 = 64 << 10;
/// Faults count as background requests, which the kernel would limit to 12 for all VMs together.
const MOST_BACKGROUND_REQUESTS: u16 = 4096;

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
