//! One ublk device's requests, and their data.
//!
//! The driver describes each request in a page that it shares, under a tag. The data is read from and written to
//! the character device, so a queue has no buffers of its own.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use libublk::io::{UblkDev, UblkIOCtx};
use libublk::sys;
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::QUEUE_DEPTH;
use crate::device::Device;

const DESCRIPTIONS_LEN: usize = 4096;
const _: () = assert!(QUEUE_DEPTH as usize * size_of::<sys::ublksrv_io_desc>() <= DESCRIPTIONS_LEN);

/// The number of bytes transferred.
pub(super) type Outcome = Result<usize, Errno>;

pub(super) struct Queue {
    target: Arc<UblkDev>,
    descriptions: NonNull<sys::ublksrv_io_desc>,
    pub(super) device: Arc<Device>,
}

// SAFETY: the mapping belongs to the queue, and to no thread.
unsafe impl Send for Queue {}

fn descriptor(target: &UblkDev) -> BorrowedFd<'_> {
    // SAFETY: it is the character device, which `target` keeps open.
    unsafe { BorrowedFd::borrow_raw(target.tgt.fds[0]) }
}

impl Queue {
    pub(super) fn new(target: Arc<UblkDev>, device: Arc<Device>) -> io::Result<Self> {
        let (file, offset) = (descriptor(&target), sys::UBLKSRV_CMD_BUF_OFFSET.into());
        // SAFETY: the kernel picks an address that is not in use.
        let start = unsafe {
            mmap(ptr::null_mut(), DESCRIPTIONS_LEN, ProtFlags::READ, MapFlags::SHARED, file, offset)
        };
        let descriptions = NonNull::new(start?.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { target, descriptions, device })
    }

    pub(super) fn file(&self) -> BorrowedFd<'_> {
        descriptor(&self.target)
    }

    /// The request that the driver has just handed over.
    pub(super) fn request(&self, tag: u16) -> Request {
        assert!(tag < QUEUE_DEPTH);
        // SAFETY: it is inside the mapping, and the driver leaves it alone until the request is answered.
        let described = unsafe { self.descriptions.add(tag.into()).read_volatile() };
        let (offset, len) = (described.start_sector << 9, (described.nr_sectors as usize) << 9);
        Request { tag, operation: described.op_flags & 0xff, offset, len }
    }

    /// The part of `buffer` that a request transfers, which for a write is filled.
    pub(super) fn receive<'a>(&self, request: Request, buffer: &'a mut [u8]) -> Result<&'a mut [u8], Errno> {
        let len = match request.operation {
            sys::UBLK_IO_OP_READ | sys::UBLK_IO_OP_WRITE => request.len,
            _ => 0,
        };
        let data = buffer.get_mut(..len).ok_or(Errno::INVAL)?;
        if request.operation == sys::UBLK_IO_OP_WRITE {
            whole(rustix::io::pread(self.file(), &mut *data, request.position())?, len)?;
        }
        Ok(data)
    }

    /// Hands over what a read has put in `data`, and returns the result to commit.
    pub(super) fn send(&self, request: Request, data: &[u8], outcome: Outcome) -> i32 {
        let sent = outcome.and_then(|len| match request.operation {
            sys::UBLK_IO_OP_READ => whole(rustix::io::pwrite(self.file(), data, request.position())?, len),
            _ => Ok(len),
        });
        match sent {
            Ok(len) => i32::try_from(len).expect("a transfer fits its buffer"),
            Err(errno) => -errno.raw_os_error(),
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the mapping any more.
        let _ = unsafe { munmap(self.descriptions.as_ptr().cast(), DESCRIPTIONS_LEN) };
    }
}

fn whole(copied: usize, len: usize) -> Outcome {
    if copied == len { Ok(len) } else { Err(Errno::IO) }
}

#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) tag: u16,
    operation: u32,
    offset: u64,
    len: usize,
}

impl Request {
    /// Where its data is in the character device.
    fn position(self) -> u64 {
        UblkIOCtx::ublk_user_copy_pos(0, self.tag, 0)
    }

    /// `None` if it has to wait.
    pub(super) fn try_perform(self, device: &Arc<Device>, data: &mut [u8]) -> Option<Outcome> {
        match self.operation {
            sys::UBLK_IO_OP_READ => device.try_read(data, self.offset).then_some(Ok(self.len)),
            sys::UBLK_IO_OP_WRITE => device.try_write(data, self.offset).then_some(Ok(self.len)),
            _ => None,
        }
    }

    pub(super) fn perform(self, device: &Arc<Device>, data: &mut [u8]) -> Outcome {
        let Self { operation, offset, len, .. } = self;
        match operation {
            sys::UBLK_IO_OP_READ => device.read(data, offset).map(|()| len),
            sys::UBLK_IO_OP_WRITE => device.write(data, offset).map(|()| len),
            sys::UBLK_IO_OP_FLUSH => device.flush().map(|()| 0),
            sys::UBLK_IO_OP_DISCARD | sys::UBLK_IO_OP_WRITE_ZEROES => {
                device.discard(offset, len as u64).map(|()| 0)
            }
            _ => Err(Errno::OPNOTSUPP),
        }
    }
}
