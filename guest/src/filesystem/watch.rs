//! One watched directory, or tree of directories, on inotify.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::mem::{self, MaybeUninit};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use aenv_protocol::connect::{Code, Error};
use aenv_protocol::envd::filesystem::{EventType, FilesystemEvent, WatchDirRequest};
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::io::unix::AsyncFd;

use super::{Call, entry, failure, is_missing, require_directory};
use crate::accounts::Accounts;
use crate::agent::blocking;
use crate::sys::poll;
use crate::web::invalid;

/// How many events may wait for a client.
const MAX_PENDING: usize = 65_536;
/// How many are read at a time, so that a busy directory cannot keep a reader from returning.
const BATCH: usize = 16_384;

/// The `statfs` types of NFS, SMB (three), 9P and FUSE, where inotify misses others' changes.
const NETWORK_FILESYSTEMS: [i64; 6] = [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x0102_1997, 0x6573_5546];

const EVENT_TYPES: [(ReadFlags, EventType); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), EventType::Create),
    (ReadFlags::MODIFY, EventType::Write),
    (ReadFlags::DELETE.union(ReadFlags::DELETE_SELF), EventType::Remove),
    (ReadFlags::MOVED_FROM.union(ReadFlags::MOVE_SELF), EventType::Rename),
    (ReadFlags::ATTRIB, EventType::Chmod),
];

pub(super) struct Watch {
    inotify: AsyncFd<OwnedFd>,
    root: PathBuf,
    recursive: bool,
    /// Present if events carry entries.
    accounts: Option<Accounts>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The path below the root of each watch descriptor.
    directories: HashMap<i32, PathBuf>,
    /// Found by scanning a new directory, and perhaps about to be reported by the kernel too.
    announced: HashSet<PathBuf>,
    pending: Vec<FilesystemEvent>,
    /// Set once events have been lost. The watch reports nothing after that.
    failure: Option<Error>,
}

impl Watch {
    /// Every change after this returns is reported.
    pub(super) async fn arm(call: Call, request: WatchDirRequest) -> Result<Arc<Self>, Error> {
        blocking(move || {
            let (user, accounts) = call.user()?;
            let root = user.resolve(&request.path)?;
            require_directory(&root, "watch")?;
            let failed = |error: io::Error| failure("watch", &root, &error);
            let kind = rustix::fs::statfs(&root).map_err(|errno| failed(errno.into()))?.f_type;
            if NETWORK_FILESYSTEMS.contains(&kind) && !request.allow_network_mounts {
                let root = root.display();
                return Err(invalid(format!(
                    "{root} is on a network filesystem: set allowNetworkMounts to watch it"
                )));
            }
            let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
                .map_err(io::Error::from)
                .and_then(poll::register)
                .map_err(failed)?;
            let watch = Self {
                inotify,
                root,
                recursive: request.recursive,
                accounts: request.include_entry.then_some(accounts),
                state: Mutex::default(),
            };
            watch.add_tree(&mut watch.state.lock(), PathBuf::new(), false)?;
            Ok(Arc::new(watch))
        })
        .await
    }

    /// Waits for the kernel to have events, and makes them pending. False once the watch has failed.
    pub(super) async fn collect(self: &Arc<Self>) -> bool {
        let Ok(mut ready) = self.inotify.readable().await else { return false };
        let watch = self.clone();
        let (drained, healthy) = blocking(move || {
            let mut state = watch.state.lock();
            (watch.read(&mut state), state.failure.is_none())
        })
        .await;
        if drained {
            ready.clear_ready();
        }
        healthy
    }

    /// Takes the events so far. A failure is reported after the events that preceded it.
    pub(super) async fn take(self: &Arc<Self>) -> Result<Vec<FilesystemEvent>, Error> {
        let watch = self.clone();
        blocking(move || {
            let mut state = watch.state.lock();
            watch.read(&mut state);
            match &state.failure {
                Some(failure) if state.pending.is_empty() => Err(failure.clone()),
                _ => Ok(mem::take(&mut state.pending)),
            }
        })
        .await
    }

    /// Reads a batch of events, and tells whether that was all.
    fn read(&self, state: &mut State) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        let mut count = 0;
        while state.failure.is_none() && (count < BATCH || !reader.is_buffer_empty()) {
            count += 1;
            state.failure = match reader.next() {
                Ok(event) => self.handle(state, &event).err(),
                Err(Errno::AGAIN) => {
                    state.announced.clear();
                    return true;
                }
                Err(errno) => Some(failure("watch", &self.root, &errno.into())),
            };
        }
        false
    }

    fn handle(&self, state: &mut State, event: &inotify::Event<'_>) -> Result<(), Error> {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(self.overflow());
        }
        if flags.contains(ReadFlags::IGNORED) {
            state.directories.remove(&event.wd());
            return Ok(());
        }
        let Some(directory) = state.directories.get(&event.wd()) else {
            // The directory has moved out of the tree. If it is gone too, so is its watch.
            let _ = inotify::remove_watch(&self.inotify, event.wd());
            return Ok(());
        };
        let path = match event.file_name() {
            Some(name) => directory.join(OsStr::from_bytes(name.to_bytes())),
            None if directory.as_os_str().is_empty() => ".".into(),
            // Its parent reports what happens to a subdirectory itself.
            None => return Ok(()),
        };
        let Some(&(_, kind)) = EVENT_TYPES.iter().find(|(mask, _)| flags.intersects(*mask)) else {
            return Ok(());
        };
        if state.announced.remove(&path) && flags.contains(ReadFlags::CREATE) {
            return Ok(());
        }
        self.report(state, &path, kind)?;
        if self.recursive && flags.contains(ReadFlags::ISDIR) {
            if kind == EventType::Create {
                self.add_tree(state, path, flags.contains(ReadFlags::CREATE))?;
            } else if flags.contains(ReadFlags::MOVED_FROM) {
                // The kernel's watches stay, so a move within the tree loses no event.
                state.directories.retain(|_, directory| !directory.starts_with(&path));
            }
        }
        Ok(())
    }

    /// Watches `top` and, if recursive, what is below it. A new directory may have been filled
    /// before it was watched, so `announce` reports its contents as created and written.
    fn add_tree(&self, state: &mut State, top: PathBuf, announce: bool) -> Result<(), Error> {
        let events = WatchFlags::CREATE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::MOVE
            | WatchFlags::MOVE_SELF
            | WatchFlags::DELETE
            | WatchFlags::DELETE_SELF
            | WatchFlags::ONLYDIR;
        let mut stack = vec![top];
        while let Some(directory) = stack.pop() {
            let path = self.root.join(&directory);
            let is_root = directory.as_os_str().is_empty();
            let flags = if is_root { events } else { events | WatchFlags::DONT_FOLLOW };
            let descriptor = match inotify::add_watch(&self.inotify, &path, flags).map_err(io::Error::from) {
                Err(error) if is_missing(&error) && !is_root => continue,
                added => added.map_err(|error| failure("watch", &path, &error))?,
            };
            if self.recursive {
                for child in fs::read_dir(&path).into_iter().flatten().flatten() {
                    let name = directory.join(child.file_name());
                    if announce {
                        self.report(state, &name, EventType::Create)?;
                        state.announced.insert(name.clone());
                        if child.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
                            self.report(state, &name, EventType::Write)?;
                        }
                    }
                    if child.file_type().is_ok_and(|kind| kind.is_dir()) {
                        stack.push(name);
                    }
                }
            }
            state.directories.insert(descriptor, directory);
        }
        Ok(())
    }

    fn report(&self, state: &mut State, name: &Path, kind: EventType) -> Result<(), Error> {
        if state.pending.len() >= MAX_PENDING {
            return Err(self.overflow());
        }
        let exists = matches!(kind, EventType::Create | EventType::Write | EventType::Chmod);
        let accounts = self.accounts.as_ref().filter(|_| exists);
        state.pending.push(FilesystemEvent {
            name: name.to_string_lossy().into(),
            r#type: kind.into(),
            entry: accounts.and_then(|accounts| entry::read(&self.root.join(name), accounts).ok()),
        });
        Ok(())
    }

    fn overflow(&self) -> Error {
        let root = self.root.display();
        Error::new(Code::DataLoss, format!("{root} changed faster than its events were read: watch it again"))
    }
}
