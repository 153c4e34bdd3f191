//! The file system: one directory, with a file for each device.
//!
//! It keeps no state about lookups or open files, and every request is safe to repeat. That is
//! what lets a new server answer the requests of a dead one.

use std::ffi::CStr;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::wire::{self, Attributes, Encoder, Fields, ROOT_INODE, Request, opcode, open, setattr};
use crate::device::Device;
use crate::devices::Devices;
use crate::{Frontend, Role};

/// Answers a request by filling the start of `out`. Returns how much of it.
/// It calls `before_waiting` before a step that it knows to be slow.
pub(super) fn answer(
    devices: &Devices,
    request: &Request,
    out: &mut [u8],
    before_waiting: impl FnOnce(),
) -> Result<usize, Errno> {
    let Request { inode, body, .. } = *request;
    // The device was closed under whoever still has its file open.
    let device = || devices.file(inode).ok_or(Errno::IO);
    let done = Encoder::default();
    let reply = match request.opcode {
        opcode::READ => return read(&*device()?, body, out, before_waiting),
        opcode::WRITE => {
            let (device, data, offset) = (device()?, body.rest(40)?, body.u64(8)?);
            // A capture is one stream of writes that never wait, from a guest that is stopped.
            if device.spec.role == Role::Capture {
                device.write(data, offset)?;
            } else if !device.try_write(data, offset) {
                before_waiting();
                device.write(data, offset)?;
            }
            done.u32(body.u32(16)?).zeros(4)
        }
        opcode::FSYNC => {
            before_waiting();
            device()?.flush().map(|()| done)?
        }
        opcode::FALLOCATE => fallocate(&*device()?, body).map(|()| done)?,
        opcode::LSEEK => done.u64(seek(&*device()?, body)?),
        opcode::LOOKUP => {
            let name = CStr::from_bytes_until_nul(body.rest(0)?).map_err(|_| Errno::INVAL)?;
            let device = name.to_str().ok().and_then(|name| devices.file_named(name));
            attributes(&*device.ok_or(Errno::NOENT)?).entry()
        }
        opcode::GETATTR if inode == ROOT_INODE => {
            Attributes { inode, size: 0, mode: libc::S_IFDIR | 0o755 }.reply()
        }
        opcode::GETATTR => attributes(&*device()?).reply(),
        opcode::SETATTR => {
            let (device, changes) = (devices.file(inode).ok_or(Errno::PERM)?, body.u32(0)?);
            let resized = changes & setattr::SIZE != 0 && body.u64(16)? != device.spec.size;
            if resized || changes & setattr::MODE_OR_OWNER != 0 {
                return Err(Errno::PERM);
            }
            attributes(&device).reply()
        }
        opcode::OPEN => done.zeros(8).u32(open_flags(device()?.spec.role)).zeros(4),
        opcode::OPENDIR => done.zeros(16),
        opcode::READDIR => list(devices, body)?,
        opcode::RELEASE | opcode::RELEASEDIR => done,
        opcode::STATFS => {
            let (block_size, longest_name) = (4096, 255);
            done.zeros(40).u32(block_size).u32(longest_name).u32(block_size).zeros(28)
        }
        opcode::CREATE => return Err(Errno::PERM),
        // The kernel remembers this answer, and does not ask again.
        _ => return Err(Errno::NOSYS),
    };
    out.get_mut(..reply.0.len()).ok_or(Errno::INVAL)?.copy_from_slice(&reply.0);
    Ok(reply.0.len())
}

fn attributes(device: &Device) -> Attributes {
    Attributes { inode: device.inode, size: device.spec.size, mode: libc::S_IFREG | 0o600 }
}

/// Any file may be opened for writing, because a QEMU that is not confined opens memory so.
fn open_flags(role: Role) -> u32 {
    open::NO_FLUSH
        | match role {
            // Without this, each VMM that opens the file would evict its siblings' pages.
            Role::Memory => open::KEEP_CACHE,
            // The layers' own pages are cached already, and are shared between disks.
            Role::Disk | Role::Capture => open::DIRECT_IO | open::PARALLEL_DIRECT_WRITES,
        }
}

fn read(
    device: &Device,
    body: Fields,
    out: &mut [u8],
    before_waiting: impl FnOnce(),
) -> Result<usize, Errno> {
    let offset = body.u64(8)?;
    let len = device.spec.size.saturating_sub(offset).min(body.u32(16)?.into());
    let buf = usize::try_from(len).ok().and_then(|len| out.get_mut(..len)).ok_or(Errno::INVAL)?;
    if !buf.is_empty() && !device.try_read(buf, offset) {
        before_waiting();
        device.read(buf, offset)?;
    }
    Ok(buf.len())
}

/// The kernel asks only for `SEEK_HOLE` and `SEEK_DATA`. Zeros may count as data.
fn seek(device: &Device, body: Fields) -> Result<u64, Errno> {
    let (offset, size) = (body.u64(8)?, device.spec.size);
    let within = |place| Some(place).filter(|it| *it < size).ok_or(Errno::NXIO);
    let hole = device.next_hole(within(offset)?).unwrap_or(size..size);
    match body.u32(16)?.cast_signed() {
        libc::SEEK_HOLE => Ok(hole.start),
        _ => within(if hole.start == offset { hole.end } else { offset }),
    }
}

fn fallocate(device: &Device, body: Fields) -> Result<(), Errno> {
    let (offset, mut len) = (body.u64(8)?, body.u64(16)?);
    let mode = FallocateFlags::from_bits_retain(body.u32(24)?);
    let inside = device.spec.size.saturating_sub(offset);
    if mode.contains(FallocateFlags::KEEP_SIZE) {
        len = len.min(inside);
    } else if len > inside {
        return Err(Errno::NOSPC);
    }
    // QEMU frees a guest's reported pages only if punching them out of the file succeeds, and
    // the file has to stay as it is for the guest's siblings.
    if device.spec.role == Role::Memory || len == 0 {
        return Ok(());
    }
    match mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE) {
        true => device.discard(offset, len),
        false => Ok(()),
    }
}

/// Lists by inode, so that an offset keeps its meaning while devices come and go.
fn list(devices: &Devices, body: Fields) -> Result<Encoder, Errno> {
    let (after, room) = (body.u64(8)?, body.u32(16)? as usize);
    let mut files = devices.all();
    files.retain(|device| device.spec.frontend == Frontend::Fuse && device.inode > after);
    files.sort_unstable_by_key(|device| device.inode);
    let mut listing = Encoder::default();
    for file in files {
        let entry = wire::directory_entry(file.inode, file.inode, &file.spec.name);
        if listing.0.len() + entry.len() > room {
            break;
        }
        listing = listing.bytes(&entry);
    }
    Ok(listing)
}
