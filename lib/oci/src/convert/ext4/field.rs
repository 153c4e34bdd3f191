//! Little-endian numbers at fixed places in ext4's structures.

/// An offset and a width, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Field(pub(super) usize, pub(super) usize);

impl Field {
    pub(super) fn get(self, bytes: &[u8]) -> u64 {
        let mut value = [0; 8];
        value[..self.1].copy_from_slice(&bytes[self.0..self.0 + self.1]);
        u64::from_le_bytes(value)
    }

    /// Stores as many of the low bytes of `value` as the field holds.
    pub(super) fn set(self, bytes: &mut [u8], value: u64) {
        bytes[self.0..self.0 + self.1].copy_from_slice(&value.to_le_bytes()[..self.1]);
    }
}

/// Converts a number that is known to describe memory.
pub(super) fn in_memory(value: u64) -> usize {
    usize::try_from(value).expect("an offset in memory fits usize")
}
