//! The parts of a step's standard input.

use std::io::{self, ErrorKind, Read};

/// One part. What is not read of it is skipped when it is dropped.
pub(super) struct Part {
    /// Of the present piece. `None` after the last.
    left: Option<usize>,
}

impl Part {
    pub(super) fn next() -> Self {
        Self { left: Some(0) }
    }
}

impl Read for Part {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut input = io::stdin().lock();
        if self.left == Some(0) {
            let mut length = [0; 4];
            input.read_exact(&mut length)?;
            self.left = Some(u32::from_le_bytes(length) as usize).filter(|length| *length > 0);
        }
        let Some(left) = self.left.as_mut().filter(|_| !buffer.is_empty()) else { return Ok(0) };
        let room = buffer.len().min(*left);
        let count = input.read(&mut buffer[..room])?;
        *left -= count;
        if count == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        // Input that is cut short fails whoever reads next.
        let _ = io::copy(self, &mut io::sink());
    }
}
