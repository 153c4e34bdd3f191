//! QEMU's machine protocol: one JSON object a line.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
};

use serde_json::{Value, json};

use super::VmmError;

const LONGEST_LINE: u64 = 64 << 10;

pub(crate) struct Qmp(BufReader<UnixStream>);

impl Qmp {
    /// Returns once QEMU's main loop answers, and so once its devices exist.
    pub(crate) fn connect(dir: &Path) -> Result<Self, VmmError> {
        let mut qmp = Self(BufReader::new(super::connect(dir)?));
        qmp.execute("qmp_capabilities", json!({}))?;
        Ok(qmp)
    }

    pub(crate) fn execute(&mut self, command: &str, arguments: Value) -> Result<(), VmmError> {
        self.query(command, arguments).map(drop)
    }

    pub(crate) fn query(&mut self, command: &str, arguments: Value) -> Result<Value, VmmError> {
        // Events, and answers owed to a node that was killed, carry another ID or none.
        let id = uuid::Uuid::new_v4().to_string();
        let request = json!({ "execute": command, "arguments": arguments, "id": id });
        self.0.get_mut().write_all(request.to_string().as_bytes())?;
        loop {
            let mut line = String::new();
            if self.0.by_ref().take(LONGEST_LINE).read_line(&mut line)? == 0 {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
            }
            let reply: Value = serde_json::from_str(&line).unwrap_or_default();
            if reply["id"] == id {
                let refusal =
                    |message: &str| VmmError::Refused { request: command.into(), message: message.into() };
                return reply["error"]["desc"]
                    .as_str()
                    .map(refusal)
                    .map_or_else(|| Ok(reply["return"].clone()), Err);
            }
        }
    }
}
