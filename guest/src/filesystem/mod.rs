//! The filesystem service.
//!
//! Operations run as root. The user decides only where relative paths start, and who owns what
//! is created. The methods in this file block.

mod entry;
pub(crate) mod metadata;
mod watch;
mod watchers;

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, lchown};
use std::path::{Path, PathBuf};

use aenv_protocol::connect::{Code, Error};
use aenv_protocol::envd::filesystem::{
    EntryInfo, FileType, ListDirRequest, ListDirResponse, MakeDirRequest, MakeDirResponse, MoveRequest,
    MoveResponse, RemoveRequest, RemoveResponse, StatRequest, StatResponse,
};

pub(crate) use self::watchers::{Watchers, create_watcher, remove_watcher, watch_dir, watcher_events};
use crate::accounts::{Accounts, User};
use crate::web::invalid;

type Call = crate::rpc::Call<Watchers>;

/// A listing is built in memory that the OOM killer may not reclaim.
const MAX_ENTRIES: usize = 100_000;

pub(crate) fn stat(call: Call, request: StatRequest) -> Result<StatResponse, Error> {
    let (user, accounts) = call.user()?;
    Ok(StatResponse { entry: Some(describe(&user.resolve(&request.path)?, &accounts)?) })
}

pub(crate) fn list_dir(call: Call, request: ListDirRequest) -> Result<ListDirResponse, Error> {
    let (user, accounts) = call.user()?;
    let root = user.resolve(&request.path)?;
    require_directory(&root, "list")?;
    let mut entries = Vec::new();
    // The next entry in depth-first name order is on top.
    let mut stack = Vec::new();
    push_children(&mut stack, &root, 1).map_err(|error| failure("list", &root, &error))?;
    while let Some((path, depth)) = stack.pop() {
        if entries.len() + stack.len() >= MAX_ENTRIES {
            let root = root.display();
            return Err(invalid(format!(
                "{root} has over {MAX_ENTRIES} entries: list a smaller depth or directory"
            )));
        }
        // What vanishes or cannot be read below the root does not spoil the rest.
        let Ok(entry) = entry::read(&path, &accounts) else { continue };
        if depth < request.depth && entry.r#type() == FileType::Directory && !entry.is_symlink {
            let _ = push_children(&mut stack, &path, depth + 1);
        }
        entries.push(entry);
    }
    Ok(ListDirResponse { entries })
}

fn push_children(stack: &mut Vec<(PathBuf, u32)>, directory: &Path, depth: u32) -> io::Result<()> {
    let names = fs::read_dir(directory)?.take(MAX_ENTRIES + 1).map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort_unstable();
    stack.extend(names.iter().rev().map(|name| (directory.join(name), depth)));
    Ok(())
}

pub(crate) fn make_dir(call: Call, request: MakeDirRequest) -> Result<MakeDirResponse, Error> {
    let (user, accounts) = call.user()?;
    let path = user.resolve(&request.path)?;
    if path.is_dir() {
        return Err(Error::new(Code::AlreadyExists, format!("directory already exists: {}", path.display())));
    }
    create_directories(&path, &user).map_err(|error| failure("create", &path, &error))?;
    Ok(MakeDirResponse { entry: Some(describe(&path, &accounts)?) })
}

pub(crate) fn rename(call: Call, request: MoveRequest) -> Result<MoveResponse, Error> {
    let (user, accounts) = call.user()?;
    let source = user.resolve(required(&request.source, "source")?)?;
    let destination = user.resolve(required(&request.destination, "destination")?)?;
    // Checked first, so that a failed move leaves no new directories.
    source.symlink_metadata().map_err(|error| lookup_failure("move", &source, &error))?;
    create_parents(&destination, &user)
        .and_then(|()| fs::rename(&source, &destination))
        .map_err(|error| failure(&format!("move {} to", source.display()), &destination, &error))?;
    Ok(MoveResponse { entry: Some(describe(&destination, &accounts)?) })
}

pub(crate) fn remove(call: Call, request: RemoveRequest) -> Result<RemoveResponse, Error> {
    let path = call.user()?.0.resolve(required(&request.path, "path")?)?;
    let removed = path
        .symlink_metadata()
        .and_then(|found| if found.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) });
    match removed {
        Err(error) if !is_missing(&error) => Err(failure("remove", &path, &error)),
        _ => Ok(RemoveResponse {}),
    }
}

/// An empty path means the working directory, which nobody moves or removes by leaving a field out.
fn required<'a>(path: &'a str, field: &str) -> Result<&'a str, Error> {
    if path.is_empty() { Err(invalid(format!("{field} must not be empty"))) } else { Ok(path) }
}

fn describe(path: &Path, accounts: &Accounts) -> Result<EntryInfo, Error> {
    entry::read(path, accounts).map_err(|error| lookup_failure("stat", path, &error))
}

pub(crate) fn require_directory(path: &Path, action: &str) -> Result<(), Error> {
    if path.metadata().map_err(|error| lookup_failure(action, path, &error))?.is_dir() {
        return Ok(());
    }
    Err(invalid(format!("cannot {action} {}: it is not a directory", path.display())))
}

pub(crate) fn create_parents(path: &Path, owner: &User) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| create_directories(parent, owner))
}

/// Creates whatever is missing of `path`, and gives only that to `owner`.
pub(crate) fn create_directories(path: &Path, owner: &User) -> io::Result<()> {
    let missing: Vec<&Path> = path.ancestors().take_while(|ancestor| !ancestor.is_dir()).collect();
    for directory in missing.into_iter().rev() {
        match DirBuilder::new().mode(0o755).create(directory) {
            Ok(()) => lchown(directory, Some(owner.uid), Some(owner.gid))?,
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            // A concurrent request made it.
            Err(_) if directory.is_dir() => {}
            Err(_) => {
                let message = format!("{} exists and is not a directory", directory.display());
                return Err(io::Error::new(ErrorKind::NotADirectory, message));
            }
        }
    }
    Ok(())
}

fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// Like [`failure`], for a path that should exist: one that leads through a file is not found.
pub(crate) fn lookup_failure(action: &str, path: &Path, error: &io::Error) -> Error {
    let failure = failure(action, path, error);
    if is_missing(error) { Error { code: Code::NotFound, ..failure } } else { failure }
}

pub(crate) fn failure(action: &str, path: &Path, error: &io::Error) -> Error {
    let code = match error.kind() {
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Code::PermissionDenied,
        ErrorKind::NotADirectory
        | ErrorKind::IsADirectory
        | ErrorKind::DirectoryNotEmpty
        | ErrorKind::CrossesDevices
        | ErrorKind::InvalidFilename
        | ErrorKind::InvalidInput => Code::InvalidArgument,
        _ => Code::Internal,
    };
    Error::new(code, format!("cannot {action} {}: {error}", path.display()))
}
