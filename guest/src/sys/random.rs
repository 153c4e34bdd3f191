//! Reseeding the kernel's random generator, whose state every clone of a snapshot shares.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use rustix::ioctl::{NoArg, Opcode, Setter, ioctl, opcode};

const RNDADDENTROPY: Opcode = opcode::write::<[i32; 2]>(b'R', 0x03);
const RNDRESEEDCRNG: Opcode = opcode::none(b'R', 0x07);

/// The kernel's `rand_pool_info`.
#[repr(C)]
struct PoolInfo {
    bits: i32,
    len: i32,
    bytes: [u8; 32],
}

/// `/dev/urandom`, kept open to spare each resume the lookup.
pub(crate) struct Generator(File);

impl Generator {
    pub(crate) fn open() -> io::Result<Self> {
        File::open("/dev/urandom").map(Self)
    }

    /// Mixes `bytes` into the pool, and makes all later output depend on them. Crediting them
    /// also readies the generator on a first boot, so that `getrandom` never blocks.
    pub(crate) fn reseed(&self, bytes: [u8; 32]) -> io::Result<()> {
        let info = PoolInfo { bits: 256, len: 32, bytes };
        // SAFETY: the first request reads a `rand_pool_info` with `len` bytes after its header,
        // and the second takes no argument.
        unsafe {
            ioctl(&self.0, Setter::<RNDADDENTROPY, _>::new(info))?;
            ioctl(&self.0, NoArg::<RNDRESEEDCRNG>::new())?;
        }
        Ok(())
    }
}
