//! Buffers for blocks, which are used again: new ones would have to be zeroed, and often faulted in.

use std::ops::{Deref, DerefMut};

use parking_lot::Mutex;

const MOST_SPARE_BYTES: usize = 4 << 20;

static SPARES: Mutex<Spares> = Mutex::new(Spares::NONE);

struct Spares {
    /// By the logarithm of their length. The last of each is the likeliest to be in a processor's cache.
    by_class: [Vec<Box<[u8]>>; MOST_SPARE_BYTES.ilog2() as usize + 1],
    bytes: usize,
}

impl Spares {
    const NONE: Self = Self { by_class: [const { Vec::new() }; _], bytes: 0 };

    fn take(&mut self, len: usize) -> Option<Box<[u8]>> {
        let spare = self.by_class.get_mut(len.ilog2() as usize)?.pop()?;
        self.bytes -= len;
        Some(spare)
    }
}

/// It starts with the bytes of an earlier use, so its owner must fill all of it.
pub(super) struct Buffer {
    space: Box<[u8]>,
    len: usize,
}

impl Buffer {
    pub(super) fn of(len: usize) -> Self {
        let room = len.next_power_of_two();
        let spare = SPARES.lock().take(room);
        Self { space: spare.unwrap_or_else(|| vec![0; room].into()), len }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let (mut spares, room) = (SPARES.lock(), self.space.len());
        if spares.bytes + room <= MOST_SPARE_BYTES {
            spares.bytes += room;
            spares.by_class[room.ilog2() as usize].push(std::mem::take(&mut self.space));
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.space[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.space[..self.len]
    }
}

pub(super) fn free_spares() {
    *SPARES.lock() = Spares::NONE;
}
