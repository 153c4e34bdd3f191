//! The threads that serve the queues. Each has one ring and one buffer for all of its devices, where libublk's
//! own loop would take a thread, a ring and 4 MiB for each.
//!
//! A thread answers in place what the page cache can serve, which is quickest. A request that has to wait goes
//! to a shared pool, and comes back by mail, since only its queue's thread may complete it.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{io, mem, thread};

use aenv_daemon::log;
use io_uring::{IoUring, opcode, squeue, types};
use libublk::ctrl::UblkCtrl;
use libublk::sys;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tokio::runtime::{self, Runtime};

use super::queue::{Outcome, Queue, Request};
use super::{LONGEST_TRANSFER, QUEUE_DEPTH};
use crate::device::Device;
use crate::hold::HELD;

/// More than one for each core, since a write can stall in the host's filesystem.
const THREADS_PER_CORE: usize = 4;
const SUBMISSIONS: u32 = 64;
/// The kernel keeps any more until there is room.
const COMPLETIONS: u32 = 1024;
/// In place of a queue's key and a tag.
const BELL: u64 = u64::MAX;

static MAILBOXES: Mutex<Vec<Arc<Mailbox>>> = Mutex::new(Vec::new());

/// Only its threads for blocking work are used. They come when needed, and end when idle.
static WAITERS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = runtime::Builder::new_current_thread();
    builder.thread_name("ublk-wait").max_blocking_threads(1024).thread_keep_alive(Duration::from_secs(2));
    builder.build().expect("a runtime without drivers needs nothing of the host")
});

enum Mail {
    /// It is answered with the thread's ID, once the driver has a command for each tag.
    Serve(Queue, Sender<libc::pid_t>),
    Finished {
        key: u64,
        request: Request,
        data: Vec<u8>,
        outcome: Outcome,
    },
}

struct Mailbox {
    sender: Sender<Mail>,
    bell: OwnedFd,
    queues: AtomicUsize,
}

impl Mailbox {
    fn post(&self, mail: Mail) {
        self.sender.send(mail).expect("a ring's thread never ends");
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

/// Has `queue` served until its device stops, and returns by which thread.
pub(super) fn serve(queue: Queue) -> io::Result<libc::pid_t> {
    let (answer, answered) = mpsc::channel();
    least_busy()?.post(Mail::Serve(queue, answer));
    answered.recv().map_err(io::Error::other)
}

/// Counts one more queue for it.
fn least_busy() -> io::Result<Arc<Mailbox>> {
    static MOST: LazyLock<usize> =
        LazyLock::new(|| THREADS_PER_CORE * thread::available_parallelism().map_or(1, usize::from));
    let mut mailboxes = MAILBOXES.lock();
    let mailbox = match mailboxes.iter().min_by_key(|it| it.queues.load(Relaxed)) {
        Some(it) if it.queues.load(Relaxed) == 0 || mailboxes.len() >= *MOST => it.clone(),
        _ => Ring::start().inspect(|it| mailboxes.push(it.clone()))?,
    };
    mailbox.queues.fetch_add(1, Relaxed);
    Ok(mailbox)
}

struct Served {
    queue: Queue,
    /// How many of its commands the driver has.
    commands: u16,
    is_stopping: bool,
}

struct Ring {
    ring: IoUring,
    mailbox: Arc<Mailbox>,
    /// A key is never used again, so a late answer cannot reach another device.
    served: HashMap<u64, Served>,
    next_key: u64,
}

impl Ring {
    fn start() -> io::Result<Arc<Mailbox>> {
        let (sender, inbox) = mpsc::channel();
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let mailbox = Arc::new(Mailbox { sender, bell, queues: 0.into() });
        let ring = IoUring::builder().setup_cqsize(COMPLETIONS).setup_coop_taskrun().build(SUBMISSIONS)?;
        let ring = Self { ring, mailbox: mailbox.clone(), served: HashMap::new(), next_key: 0 };
        thread::Builder::new().name("ublk".into()).spawn(move || ring.run(&inbox)).map(|_| mailbox)
    }

    fn run(mut self, inbox: &Receiver<Mail>) {
        let thread_id = UblkCtrl::init_queue_thread();
        forgo_partition_scan();
        // Filled, so that the pages exist: a copy that has to fault one in fails if the process is being killed.
        let (mut buffer, mut events) = (vec![1; LONGEST_TRANSFER as usize], Vec::new());
        self.listen();
        loop {
            self.submit(1);
            events.extend(self.ring.completion().map(|it| (it.user_data(), it.result())));
            for (source, result) in events.drain(..) {
                if source != BELL {
                    self.hear(source, result, &mut buffer);
                    continue;
                }
                let _ = rustix::io::read(&self.mailbox.bell, &mut [0; 8]);
                inbox.try_iter().for_each(|mail| self.open(mail, thread_id));
                self.listen();
            }
        }
    }

    /// Has the ring report the bell once.
    fn listen(&mut self) {
        let poll = opcode::PollAdd::new(types::Fd(self.mailbox.bell.as_raw_fd()), libc::POLLIN as u32);
        self.push(&poll.build().user_data(BELL));
    }

    fn open(&mut self, mail: Mail, thread_id: libc::pid_t) {
        match mail {
            Mail::Serve(queue, answer) => {
                let key = self.next_key;
                self.next_key += 1;
                self.served.insert(key, Served { queue, commands: 0, is_stopping: false });
                (0..QUEUE_DEPTH).for_each(|tag| self.command(key, sys::UBLK_U_IO_FETCH_REQ, tag, 0));
                while !self.ring.submission().is_empty() {
                    self.submit(0);
                }
                let _ = answer.send(thread_id);
            }
            Mail::Finished { key, request, data, outcome } => self.answer(key, request, &data, outcome),
        }
    }

    /// The driver has given a command back: with a request, or because the device stops.
    fn hear(&mut self, source: u64, result: i32, buffer: &mut [u8]) {
        let (key, tag) = (source >> 16, (source & 0xffff) as u16);
        let served = self.served.get_mut(&key).expect("a queue stays while the driver has its commands");
        served.commands -= 1;
        if result < 0 && !mem::replace(&mut served.is_stopping, true) && result != -libc::ENODEV {
            let cause = io::Error::from_raw_os_error(-result);
            log(format_args!(
                "the driver has stopped the queue of {}: {cause}",
                served.queue.device.spec.name
            ));
        }
        if served.is_stopping {
            if served.commands == 0 {
                self.mailbox.queues.fetch_sub(1, Relaxed);
                // Freeing a large upper layer takes a while, and the device's removal must not queue behind waits.
                let ended = self.served.remove(&key);
                let _ = thread::Builder::new().name("ublk-end".into()).spawn(move || drop(ended));
            }
            return;
        }
        let (request, device) = (served.queue.request(tag), &served.queue.device);
        let data = match served.queue.receive(request, buffer) {
            Ok(data) => data,
            Err(errno) => return self.answer(key, request, &[], Err(errno)),
        };
        match request.try_perform(device, data) {
            Some(outcome) => self.answer(key, request, data, outcome),
            None => wait_elsewhere(device.clone(), self.mailbox.clone(), key, request, data.to_vec()),
        }
    }

    fn answer(&mut self, key: u64, request: Request, data: &[u8], outcome: Outcome) {
        let Some(served) = self.served.get(&key).filter(|it| !it.is_stopping) else { return };
        let result = served.queue.send(request, data, outcome);
        self.command(key, sys::UBLK_U_IO_COMMIT_AND_FETCH_REQ, request.tag, result);
    }

    fn command(&mut self, key: u64, operation: u32, tag: u16, result: i32) {
        let served = self.served.get_mut(&key).expect("only a queue that is served has commands");
        served.commands += 1;
        // A `ublksrv_io_cmd`, for the first queue and without a buffer.
        let mut command = [0; 16];
        command[2..4].copy_from_slice(&tag.to_ne_bytes());
        command[4..8].copy_from_slice(&result.to_ne_bytes());
        let entry =
            opcode::UringCmd16::new(types::Fd(served.queue.file().as_raw_fd()), operation).cmd(command);
        self.push(&entry.build().user_data(key << 16 | u64::from(tag)));
    }

    fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: no entry points to memory, and its descriptor stays open until it has completed.
        while unsafe { self.ring.submission().push(entry) }.is_err() {
            self.submit(0);
        }
    }

    /// Its callers try again after an interruption, as by SIGSTOP, or a want of memory.
    fn submit(&self, wanted: usize) {
        if self.ring.submit_and_wait(wanted).is_err() {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

fn wait_elsewhere(device: Arc<Device>, mailbox: Arc<Mailbox>, key: u64, request: Request, mut data: Vec<u8>) {
    let mut attempt = move |device: &Arc<Device>| {
        let outcome = request.perform(device, &mut data);
        if outcome != Err(HELD) {
            mailbox.post(Mail::Finished { key, request, data: mem::take(&mut data), outcome });
        }
        outcome != Err(HELD)
    };
    WAITERS.spawn_blocking(move || {
        if !attempt(&device) {
            device.hold(attempt);
        }
    });
}

/// The host must not parse what a guest wrote. The kernel reads no partition table from a device
/// whose queue is served by a thread without CAP_SYS_ADMIN.
fn forgo_partition_scan() {
    let dropped = capabilities(None).and_then(|mut sets| {
        sets.effective.remove(CapabilitySet::SYS_ADMIN);
        set_capabilities(None, sets)
    });
    if let Err(errno) = dropped {
        log(format_args!("cannot drop CAP_SYS_ADMIN on a ublk queue: {errno}"));
    }
}
