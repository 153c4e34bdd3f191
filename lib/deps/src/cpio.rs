//! Writes the `newc` cpio format that the kernel unpacks as its initramfs.

const DIRECTORY: usize = 0o040_000;
const CHARACTER_DEVICE: usize = 0o020_000;
const REGULAR_FILE: usize = 0o100_000;

/// An archive whose entries belong to root and have no timestamp.
#[derive(Default)]
pub(crate) struct Archive {
    bytes: Vec<u8>,
    entries: usize,
}

impl Archive {
    pub(crate) fn directory(&mut self, name: &str) {
        self.entry(name, DIRECTORY | 0o755, (0, 0), &[]);
    }

    pub(crate) fn character_device(&mut self, name: &str, major: usize, minor: usize) {
        self.entry(name, CHARACTER_DEVICE | 0o600, (major, minor), &[]);
    }

    pub(crate) fn file(&mut self, name: &str, permissions: usize, content: &[u8]) {
        self.entry(name, REGULAR_FILE | permissions, (0, 0), content);
    }

    pub(crate) fn finish(mut self) -> Vec<u8> {
        self.entry("TRAILER!!!", 0, (0, 0), &[]);
        self.bytes
    }

    fn entry(&mut self, name: &str, mode: usize, (major, minor): (usize, usize), content: &[u8]) {
        self.entries += 1;
        let (inode, size, name_size) = (self.entries, content.len(), name.len() + 1);
        let (uid, gid, links, mtime, checksum) = (0, 0, 1, 0, 0);
        self.bytes.extend(b"070701");
        for field in [inode, mode, uid, gid, links, mtime, size, 0, 0, major, minor, name_size, checksum] {
            self.bytes.extend(format!("{field:08x}").bytes());
        }
        self.bytes.extend(name.bytes());
        self.bytes.push(0);
        self.align();
        self.bytes.extend(content);
        self.align();
    }

    fn align(&mut self) {
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
    }
}
