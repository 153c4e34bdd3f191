//! A file's user-defined metadata, kept in extended attributes so that it moves with the file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;

use aenv_protocol::connect::Error;
use http::HeaderMap;
use rustix::buffer::spare_capacity;
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::web::invalid;

pub(crate) type Metadata = BTreeMap<String, String>;

const HEADER_PREFIX: &str = "x-metadata-";
const ATTRIBUTE_PREFIX: &str = "user.e2b.";
/// For all names and values together. ext4 keeps a file's attributes in one block.
const MAX_TOTAL_LEN: usize = 4096;
/// Linux limits the name of an attribute to 255 bytes.
const MAX_KEY_LEN: usize = 255 - ATTRIBUTE_PREFIX.len();

pub(crate) fn from_headers(headers: &HeaderMap) -> Result<Metadata, Error> {
    let mut metadata = Metadata::new();
    for (name, value) in headers {
        let Some(key) = name.as_str().strip_prefix(HEADER_PREFIX) else { continue };
        if key.is_empty() || key.len() > MAX_KEY_LEN {
            return Err(invalid(format!("a metadata key must have 1 to {MAX_KEY_LEN} bytes")));
        }
        let value = str::from_utf8(value.as_bytes())
            .map_err(|_| invalid(format!("metadata '{key}' is not UTF-8")))?;
        metadata.insert(key.into(), value.into());
    }
    let total: usize =
        metadata.iter().map(|(key, value)| ATTRIBUTE_PREFIX.len() + key.len() + value.len()).sum();
    if total > MAX_TOTAL_LEN {
        return Err(invalid(format!("metadata of {total} bytes is over the limit of {MAX_TOTAL_LEN}")));
    }
    Ok(metadata)
}

/// Empty where the filesystem has no extended attributes.
pub(super) fn read(path: &Path) -> Metadata {
    let names = fetch(|buffer| rustix::fs::listxattr(path, spare_capacity(buffer))).unwrap_or_default();
    ours(&names)
        .filter_map(|name| {
            let value = fetch(|buffer| rustix::fs::getxattr(path, name, spare_capacity(buffer))).ok()?;
            Some((name[ATTRIBUTE_PREFIX.len()..].into(), String::from_utf8_lossy(&value).into()))
        })
        .collect()
}

pub(crate) fn replace(file: &File, metadata: &Metadata) -> io::Result<()> {
    let names = match fetch(|buffer| rustix::fs::flistxattr(file, spare_capacity(buffer))) {
        Err(Errno::NOTSUP) => Vec::new(),
        names => names?,
    };
    for name in ours(&names) {
        match rustix::fs::fremovexattr(file, name) {
            // A concurrent upload may have removed it.
            Ok(()) | Err(Errno::NODATA) => {}
            Err(error) => return Err(error.into()),
        }
    }
    for (key, value) in metadata {
        let name = format!("{ATTRIBUTE_PREFIX}{key}");
        rustix::fs::fsetxattr(file, name, value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}

fn ours(names: &[u8]) -> impl Iterator<Item = &str> {
    let names = names.split(|byte| *byte == 0).filter_map(|name| str::from_utf8(name).ok());
    names.filter(|name| name.starts_with(ATTRIBUTE_PREFIX))
}

/// Calls `get` with a small buffer, then if need be with the largest that Linux fills.
fn fetch(get: impl Fn(&mut Vec<u8>) -> Result<usize, Errno>) -> Result<Vec<u8>, Errno> {
    let attempt = |capacity| {
        let mut buffer = Vec::with_capacity(capacity);
        get(&mut buffer).map(|_| buffer)
    };
    match attempt(512) {
        Err(Errno::RANGE) => attempt(64 << 10),
        fetched => fetched,
    }
}
