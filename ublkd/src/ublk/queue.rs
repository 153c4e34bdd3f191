//! Answers one ublk device's requests.
//!
//! The queue's thread answers in place what the page cache can serve, which is quickest. A request
//! that has to wait goes with its buffer to a thread of a shared pool, and comes back through a
//! channel and an eventfd, since only the queue's thread may complete it.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{io, thread};

use io_uring::{opcode, types};
use libublk::helpers::IoBuf;
use libublk::io::{BufDesc, UblkIOCtx, UblkQueue};
use libublk::{UblkIORes, sys};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use tokio::runtime::{self, Runtime};

use crate::device::Device;
use crate::hold::HELD;

/// Only its threads for blocking work are used. They come when needed, and end when idle.
static WAITERS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = runtime::Builder::new_current_thread();
    builder.thread_name("ublk-wait").max_blocking_threads(1024).thread_keep_alive(Duration::from_secs(2));
    builder.build().expect("a runtime without drivers needs nothing of the host")
});

/// The number of bytes transferred.
type Outcome = Result<usize, Errno>;
type Finished = (u16, IoBuf<u8>, Outcome);

pub(super) struct Responder {
    device: Arc<Device>,
    finish: Sender<Finished>,
    finished: Receiver<Finished>,
    bell: Arc<OwnedFd>,
}

impl Responder {
    pub(super) fn new(device: Arc<Device>) -> io::Result<Self> {
        let (finish, finished) = mpsc::channel();
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into();
        Ok(Self { device, finish, finished, bell })
    }

    /// Serves `queue`, which fetches into `buffers`, until the device stops.
    pub(super) fn serve(&self, queue: &UblkQueue, buffers: Vec<IoBuf<u8>>) {
        let mut buffers: Vec<_> = buffers.into_iter().map(Some).collect();
        let mut listening = false;
        // libublk also gives up when its wait is interrupted, as by SIGSTOP.
        while !queue.is_stopping() {
            queue.wait_and_handle_io(|queue, tag, event| {
                if event.is_tgt_io() {
                    listening = false;
                    let _ = rustix::io::read(&*self.bell, &mut [0; 8]);
                    for (tag, buffer, outcome) in self.finished.try_iter() {
                        complete(queue, tag, buffers[usize::from(tag)].insert(buffer), outcome);
                    }
                } else {
                    self.begin(queue, tag, &mut buffers[usize::from(tag)]);
                }
                if !listening && buffers.iter().any(Option::is_none) {
                    listening = true;
                    self.listen(queue);
                }
            });
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn begin(&self, queue: &UblkQueue, tag: u16, slot: &mut Option<IoBuf<u8>>) {
        let request = Request::from(queue.get_iod(tag));
        let mut buffer = slot.take().expect("a tag has one request at a time");
        if let Some(outcome) = request.try_perform(&self.device, &mut buffer).filter(|it| *it != Err(HELD)) {
            return complete(queue, tag, slot.insert(buffer), outcome);
        }
        let (device, finish, bell) = (self.device.clone(), self.finish.clone(), self.bell.clone());
        let mut unanswered = Some(buffer);
        let mut attempt = move |device: &Device| {
            let mut buffer = unanswered.take().expect("a request is answered once");
            let outcome = request.perform(device, &mut buffer);
            if outcome == Err(HELD) {
                unanswered = Some(buffer);
                return false;
            }
            let _ = finish.send((tag, buffer, outcome));
            let _ = rustix::io::write(&*bell, &1u64.to_ne_bytes());
            true
        };
        WAITERS.spawn_blocking(move || {
            if !attempt(&device) {
                device.hold(attempt);
            }
        });
    }

    /// Has the ring report the bell once.
    fn listen(&self, queue: &UblkQueue) {
        let poll = opcode::PollAdd::new(types::Fd(self.bell.as_raw_fd()), libc::POLLIN as u32);
        let entry = poll.build().user_data(UblkIOCtx::build_user_data(0, 0, 0, true));
        queue.ublk_submit_sqe_sync(entry).expect("the ring has room for every tag and the bell");
    }
}

fn complete(queue: &UblkQueue, tag: u16, buffer: &IoBuf<u8>, outcome: Outcome) {
    let result = match outcome {
        Ok(len) => i32::try_from(len).expect("a transfer fits its buffer"),
        Err(errno) => -errno.raw_os_error(),
    };
    queue
        .complete_io_cmd_unified(tag, BufDesc::Slice(buffer), Ok(UblkIORes::Result(result)))
        .expect("the device copies through plain buffers");
}

struct Request {
    operation: u32,
    offset: u64,
    len: usize,
}

impl From<&sys::ublksrv_io_desc> for Request {
    fn from(described: &sys::ublksrv_io_desc) -> Self {
        let (offset, len) = (described.start_sector << 9, (described.nr_sectors as usize) << 9);
        Self { operation: described.op_flags & 0xff, offset, len }
    }
}

impl Request {
    /// `None` if it has to wait.
    fn try_perform(&self, device: &Device, buffer: &mut [u8]) -> Option<Outcome> {
        match self.operation {
            sys::UBLK_IO_OP_READ => {
                device.try_read(buffer.get_mut(..self.len)?, self.offset).then_some(Ok(self.len))
            }
            sys::UBLK_IO_OP_WRITE if !device.writes_wait() => Some(self.perform(device, buffer)),
            _ => None,
        }
    }

    fn perform(&self, device: &Device, buffer: &mut [u8]) -> Outcome {
        let Self { operation, offset, len } = *self;
        let data = buffer.get_mut(..len).ok_or(Errno::INVAL);
        match operation {
            sys::UBLK_IO_OP_READ => device.read(data?, offset).map(|()| len),
            sys::UBLK_IO_OP_WRITE => device.write(data?, offset).map(|()| len),
            sys::UBLK_IO_OP_FLUSH => device.flush().map(|()| 0),
            sys::UBLK_IO_OP_DISCARD | sys::UBLK_IO_OP_WRITE_ZEROES => {
                device.discard(offset, len as u64).map(|()| 0)
            }
            _ => Err(Errno::OPNOTSUPP),
        }
    }
}
