//! The node's calls to a front. Each has a connection to itself, and is safe to repeat.
//!
//! The request is a line of JSON. The answer is a byte, which may carry the port, and then JSON. The socket
//! goes on listening while a server is replaced, so a broken connection means "ask again", and a refused one
//! that the front is gone.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::TcpListener,
    os::unix::net::UnixStream,
    thread,
    time::{Duration, Instant},
};

use aenv_fs::socket_in;
use serde::{Deserialize, Serialize};

use crate::{Dir, VERSION, relays::Order};

pub(crate) const DEADLINE: Duration = Duration::from_secs(30);
pub(crate) const RETRY: Duration = Duration::from_millis(2);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Call {
    /// Answered with the front's fingerprint, and unless it is retired, the port.
    Attach,
    /// Never answered.
    Watch,
    /// Have a VM's relay go by a policy. If it has none, start one only if it `is_needed`.
    Relay {
        order: Order,
        is_needed: bool,
    },
    Retire,
    /// Refuse the requests that wait for a node, and exit without an answer.
    Stop,
}

impl Call {
    pub(crate) fn line(&self) -> io::Result<Vec<u8>> {
        Ok([serde_json::to_vec(&(VERSION, self))?, b"\n".into()].concat())
    }
}

pub(crate) type Answer = Result<String, String>;

impl Dir {
    /// Nothing, if no front listens at `socket`. Blocks.
    pub(crate) fn call(
        &self,
        socket: &str,
        call: &Call,
    ) -> io::Result<Option<(String, Option<TcpListener>)>> {
        let (line, began) = (call.line()?, Instant::now());
        loop {
            match self.ask_once(socket, &line) {
                Ok((answer, port)) => return Ok(Some((answer.map_err(io::Error::other)?, port))),
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                    return Ok(None);
                }
                Err(error) if began.elapsed() > DEADLINE => {
                    return Err(io::Error::other(format!("the front does not answer: {error}")));
                }
                Err(_) => thread::sleep(RETRY),
            }
        }
    }

    fn ask_once(&self, socket: &str, line: &[u8]) -> io::Result<(Answer, Option<TcpListener>)> {
        let (mut stream, mut answer) = (socket_in(&self.0, socket, UnixStream::connect)?, Vec::new());
        stream.set_read_timeout(Some(DEADLINE))?;
        stream.write_all(line)?;
        let port = aenv_daemon::receive(&stream)?.pop().map(TcpListener::from);
        stream.read_to_end(&mut answer)?;
        Ok((serde_json::from_slice(&answer)?, port))
    }
}
