//! Describes a file the way envd does.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use aenv_protocol::envd::Timestamp;
use aenv_protocol::envd::filesystem::{EntryInfo, FileType};

use super::metadata;
use crate::accounts::Accounts;

/// The seconds that RFC 3339 and our time library can write. tmpfs stores any time at all.
const WRITABLE_SECONDS: (i64, i64) = (-62_135_596_800, 253_402_207_199);

pub(super) fn read(path: &Path, accounts: &Accounts) -> io::Result<EntryInfo> {
    let own = path.symlink_metadata()?;
    let is_symlink = own.is_symlink();
    let followed = if is_symlink { path.metadata().ok() } else { Some(own.clone()) };
    let kind = match &followed {
        Some(file) if file.is_dir() => FileType::Directory,
        Some(_) => FileType::File,
        // Clients drop an entry that has no type, so a dangling link is given its own.
        None => FileType::Symlink,
    };
    let target = is_symlink.then(|| {
        fs::canonicalize(path).or_else(|_| fs::read_link(path).map(|target| path.with_file_name(target)))
    });
    Ok(EntryInfo {
        name: path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into(),
        r#type: kind.into(),
        path: path.to_string_lossy().into(),
        size: own.size().cast_signed(),
        mode: followed.map_or(0, |file| file.mode() & 0o777),
        permissions: permissions(own.mode()),
        owner: accounts.user_name(own.uid()),
        group: accounts.group_name(own.gid()),
        modified_time: Some(Timestamp {
            seconds: own.mtime().clamp(WRITABLE_SECONDS.0, WRITABLE_SECONDS.1),
            nanos: own.mtime_nsec().try_into().unwrap_or_default(),
        }),
        symlink_target: target.transpose()?.map(|target| target.to_string_lossy().into()),
        metadata: metadata::read(path),
        is_symlink,
    })
}

/// A mode as Go prints it: letters for the type and the special bits, then nine for access.
fn permissions(mode: u32) -> String {
    let kind = mode & libc::S_IFMT;
    let letters = [
        ('d', kind == libc::S_IFDIR),
        ('L', kind == libc::S_IFLNK),
        ('D', kind == libc::S_IFBLK || kind == libc::S_IFCHR),
        ('p', kind == libc::S_IFIFO),
        ('S', kind == libc::S_IFSOCK),
        ('u', mode & libc::S_ISUID != 0),
        ('g', mode & libc::S_ISGID != 0),
        ('c', kind == libc::S_IFCHR),
        ('t', mode & libc::S_ISVTX != 0),
    ];
    let mut text: String = letters.into_iter().filter_map(|(letter, set)| set.then_some(letter)).collect();
    if text.is_empty() {
        text.push('-');
    }
    text.extend(
        "rwxrwxrwx".char_indices().map(|(bit, letter)| if mode & (0o400 >> bit) == 0 { '-' } else { letter }),
    );
    text
}
