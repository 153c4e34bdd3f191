//! Processes inside a sandbox: envd's process service, in binary protobuf, through the node.

use std::io::{self, Write};
use std::process::ExitCode;

use aenv_protocol::agent::ENVD_PORT;
use aenv_protocol::connect::{Codec, Deframer, Frame, Message};
use aenv_protocol::envd::process::process_event::data_event::Output;
use aenv_protocol::envd::process::process_event::{EndEvent, Event};
use aenv_protocol::envd::process::process_input::Input;
use aenv_protocol::envd::process::process_selector::Selector;
use aenv_protocol::envd::process::{
    CloseStdinRequest, ProcessInput, ProcessSelector, Pty, SendInputRequest, SendSignalRequest, Signal,
    StartRequest, StartResponse, UpdateRequest,
};
use aenv_protocol::rest::Sandbox;
use anyhow::{Result, bail};
use bytes::Bytes;
use http::Method;
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::api::Api;

const CODEC: Codec = Codec::Proto;
/// As with `ssh`, the status for a remote command that a signal ended.
const ENDED_BY_SIGNAL: u8 = 255;

/// Starts a process, and returns it with the stream of its output.
pub(super) async fn start<'a>(
    api: &'a Api,
    sandbox: &'a Sandbox,
    request: &StartRequest,
) -> Result<(Process<'a>, Events)> {
    let envd = Envd { api, sandbox };
    let body = envd.post("Start", CODEC.stream_content_type(), CODEC.frame(request)?);
    let mut events = Events { body: body.await?, frames: Deframer::default() };
    match events.next().await? {
        Event::Start(start) => Ok((Process { envd, pid: start.pid }, events)),
        _ => bail!("the sandbox did not announce the process it started"),
    }
}

struct Envd<'a> {
    api: &'a Api,
    sandbox: &'a Sandbox,
}

impl Envd<'_> {
    async fn post(&self, method: &str, content_type: &str, body: Bytes) -> Result<Incoming> {
        let mut request = self
            .api
            .request(Method::POST, &format!("/process.Process/{method}"))
            .header(CONTENT_TYPE, content_type)
            .header("connect-protocol-version", 1)
            .header("e2b-sandbox-id", &self.sandbox.sandbox_id)
            .header("e2b-sandbox-port", ENVD_PORT);
        if let Some(token) = &self.sandbox.envd_access_token {
            request = request.header("x-access-token", token);
        }
        Ok(self.api.send(request, body).await?.into_body())
    }
}

pub(super) struct Process<'a> {
    envd: Envd<'a>,
    pid: u32,
}

impl Process<'_> {
    pub(super) async fn send(&self, input: Input) -> Result<()> {
        let request =
            SendInputRequest { process: self.selector(), input: Some(ProcessInput { input: Some(input) }) };
        self.call("SendInput", &request).await
    }

    pub(super) async fn close_stdin(&self) -> Result<()> {
        let process = self.selector();
        self.call("CloseStdin", &CloseStdinRequest { process }).await
    }

    pub(super) async fn resize(&self, pty: Pty) -> Result<()> {
        let (process, pty) = (self.selector(), Some(pty));
        self.call("Update", &UpdateRequest { process, pty }).await
    }

    pub(super) async fn terminate(&self) -> Result<()> {
        let (process, signal) = (self.selector(), Signal::Sigterm.into());
        self.call("SendSignal", &SendSignalRequest { process, signal }).await
    }

    fn selector(&self) -> Option<ProcessSelector> {
        Some(ProcessSelector { selector: Some(Selector::Pid(self.pid)) })
    }

    async fn call(&self, method: &str, request: &impl Message) -> Result<()> {
        let body = CODEC.encode(request)?;
        let reply = self.envd.post(method, CODEC.unary_content_type(), body);
        reply.await?.collect().await?;
        Ok(())
    }
}

/// What a process does, up to its end.
pub(super) struct Events {
    body: Incoming,
    frames: Deframer,
}

impl Events {
    /// Copies the process's output to ours until it ends, and returns its exit status.
    pub(super) async fn relay(mut self) -> Result<ExitCode> {
        loop {
            match self.next().await? {
                Event::Data(data) => match data.output {
                    Some(Output::Stdout(bytes) | Output::Pty(bytes)) => {
                        io::stdout().write_all(&bytes)?;
                        io::stdout().flush()?;
                    }
                    Some(Output::Stderr(bytes)) => io::stderr().write_all(&bytes)?,
                    None => {}
                },
                Event::End(end) => return Ok(exit_code(&end)),
                Event::Start(_) | Event::Keepalive(_) => {}
            }
        }
    }

    async fn next(&mut self) -> Result<Event> {
        loop {
            match self.frames.next_frame()? {
                Some(Frame::Message(payload)) => {
                    let message: StartResponse = CODEC.decode(payload)?;
                    if let Some(event) = message.event.and_then(|event| event.event) {
                        return Ok(event);
                    }
                }
                Some(Frame::End(outcome)) => {
                    outcome?;
                    bail!("the sandbox did not say how the process ended");
                }
                None => match self.body.frame().await {
                    Some(Ok(frame)) => self.frames.push(&frame.into_data().unwrap_or_default()),
                    _ => bail!("lost the connection: the sandbox was paused or has ended"),
                },
            }
        }
    }
}

fn exit_code(end: &EndEvent) -> ExitCode {
    ExitCode::from(u8::try_from(end.exit_code).unwrap_or_else(|_| {
        eprintln!("{}", end.status.escape_debug());
        ENDED_BY_SIGNAL
    }))
}
