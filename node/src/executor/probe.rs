//! The node's side of [`aenv_protocol::probe`].

use std::{io::ErrorKind, sync::OnceLock, time::Duration};

use aenv_protocol::{
    agent::CONTROL_PORT,
    probe::{Answer, LONGEST, Question},
};
use aenv_vmm::Descriptors;
use tokio::{sync::Semaphore, time::timeout};

use super::Vm;
use crate::blocking;

/// A capture waits this long for a guest to say where its kernel's notes are, and again to read them.
const CAPTURE_PATIENCE: Duration = Duration::from_millis(250);
/// They may be in a layer whose origin is away, and each such read keeps a thread until it is back.
static READS: Semaphore = Semaphore::const_new(64);

/// What the agent has said, which holds for as long as its kernel runs. It is nothing if it cannot say.
pub(super) type Vmcoreinfo = OnceLock<Option<u64>>;

impl Vm {
    /// Sends the guest exactly one packet.
    pub(super) async fn probe(&self, question: Question, patience: Duration) -> Option<Answer> {
        let mut datagram = [0; LONGEST];
        let exchange = async {
            let socket = self.network.datagrams(CONTROL_PORT)?;
            socket.send(&serde_json::to_vec(&question)?).await?;
            socket.recv(&mut datagram).await
        };
        let answer: Answer = match timeout(patience, exchange).await.ok()? {
            Ok(length) => serde_json::from_slice(&datagram[..length]).ok()?,
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Answer::default(),
            Err(_) => return None,
        };
        self.vmcoreinfo.get_or_init(|| answer.vmcoreinfo);
        Some(answer)
    }

    /// Without them, a capture saves the guest's free pages too.
    pub(super) async fn page_descriptors(&self, memory_bytes: u64) -> Option<Descriptors> {
        if self.saves_raw_memory() {
            return None;
        }
        if self.vmcoreinfo.get().is_none() && !self.is_held() {
            self.probe(Question::default(), CAPTURE_PATIENCE).await;
        }
        let (vmcoreinfo, pid, dir) =
            ((*self.vmcoreinfo.get()?)?, self.process.identity.pid, self.dir.clone());
        let turn = READS.try_acquire().ok()?;
        let find = move || (Descriptors::find(pid, &dir, memory_bytes, vmcoreinfo), turn).0;
        timeout(CAPTURE_PATIENCE, blocking(find)).await.ok()?
    }
}
