//! Builds archives, including those that no well-behaved tool would write.

use tar::{EntryType, Header};

#[derive(Clone)]
pub(crate) struct Entry {
    header: Header,
    path: Vec<u8>,
    link: Vec<u8>,
    data: Vec<u8>,
    pax: Vec<u8>,
}

pub(crate) fn entry(flag: u8, path: impl AsRef<[u8]>) -> Entry {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::new(flag));
    header.as_old_mut().linkflag = [flag];
    header.set_mode(0o751);
    header.set_mtime(1_500_000_000);
    Entry { header, path: path.as_ref().into(), link: Vec::new(), data: Vec::new(), pax: Vec::new() }
}

pub(crate) fn file(path: impl AsRef<[u8]>, data: impl AsRef<[u8]>) -> Entry {
    Entry { data: data.as_ref().into(), ..entry(b'0', path) }.size(data.as_ref().len() as u64)
}

pub(crate) fn empty(path: impl AsRef<[u8]>) -> Entry {
    file(path, "")
}

pub(crate) fn dir(path: impl AsRef<[u8]>) -> Entry {
    entry(b'5', path)
}

pub(crate) fn link(path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Entry {
    Entry { link: target.as_ref().into(), ..entry(b'1', path) }
}

pub(crate) fn symlink(path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Entry {
    Entry { link: target.as_ref().into(), ..entry(b'2', path) }
}

pub(crate) fn device(flag: u8, path: &str, major: u32, minor: u32) -> Entry {
    let mut entry = entry(flag, path);
    entry.header.set_device_major(major).unwrap();
    entry.header.set_device_minor(minor).unwrap();
    entry
}

impl Entry {
    pub(crate) fn flag(mut self, flag: u8) -> Self {
        self.header.as_old_mut().linkflag = [flag];
        self
    }

    /// The size that the header states, whatever the data's is.
    pub(crate) fn size(mut self, size: u64) -> Self {
        self.header.set_size(size);
        self
    }

    pub(crate) fn mode(mut self, mode: u32) -> Self {
        self.header.set_mode(mode);
        self
    }

    pub(crate) fn owner(mut self, owner: u64, group: u64) -> Self {
        self.header.set_uid(owner);
        self.header.set_gid(group);
        self
    }

    pub(crate) fn pax(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        let body = [b" ", key.as_bytes(), b"=", value.as_ref(), b"\n"].concat();
        let len = (body.len()..).find(|len| len.to_string().len() + body.len() == *len).unwrap();
        self.pax.extend([len.to_string().as_bytes(), &body].concat());
        self
    }

    pub(crate) fn xattr(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.pax(&format!("SCHILY.xattr.{name}"), value)
    }

    fn write(&self, out: &mut Vec<u8>) {
        if !self.pax.is_empty() {
            file("pax", &self.pax).flag(b'x').write(out);
        }
        let mut header = self.header.clone();
        let old = header.as_old_mut();
        for (flag, text, field) in [(b'L', &self.path, &mut old.name), (b'K', &self.link, &mut old.linkname)]
        {
            match field.get_mut(..text.len()) {
                Some(field) => field.copy_from_slice(text),
                None => file("././@LongLink", text).flag(flag).write(out),
            }
        }
        header.set_cksum();
        out.extend_from_slice(header.as_bytes());
        out.extend_from_slice(&self.data);
        out.resize(out.len().next_multiple_of(512), 0);
    }
}

pub(crate) fn archive(entries: impl IntoIterator<Item = Entry>) -> Vec<u8> {
    let mut out = Vec::new();
    entries.into_iter().for_each(|entry| entry.write(&mut out));
    out.extend([0; 1024]);
    out
}

/// An ACL as `setxattr` takes it, from tags, permissions and ids.
pub(crate) fn acl(entries: &[(u8, u8, u32)]) -> Vec<u8> {
    let entry = |&(tag, granted, id): &(u8, u8, u32)| [[tag, 0, granted, 0], id.to_le_bytes()].concat();
    [2, 0, 0, 0].into_iter().chain(entries.iter().flat_map(entry)).collect()
}

/// Bytes without a block of zeros, which differ from block to block.
pub(crate) fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut pattern = vec![0; 4099];
    fastrand::Rng::with_seed(seed).fill(&mut pattern);
    let mut bytes = pattern.repeat(len.div_ceil(pattern.len()));
    bytes.truncate(len);
    bytes
}
