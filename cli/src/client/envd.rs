//! Calls into a sandbox, and its processes: envd's services, in binary protobuf, through the node.

use std::io::{self, Write};
use std::process::ExitCode;

use aenv_protocol::agent::ENVD_PORT;
use aenv_protocol::api::Sandbox;
use aenv_protocol::connect::{Codec, Deframer, Frame, Message};
use aenv_protocol::envd::process::process_event::data_event::Output;
use aenv_protocol::envd::process::process_event::{EndEvent, Event};
use aenv_protocol::envd::process::process_input::Input;
use aenv_protocol::envd::process::process_selector::Selector;
use aenv_protocol::envd::process::{
    CloseStdinRequest, ConnectRequest, ProcessInput, ProcessSelector, Pty, SendInputRequest,
    SendSignalRequest, Signal, StartRequest, StartResponse, UpdateRequest, UpdateResponse,
};
use anyhow::{Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Method, request};
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::api::{self, Api};
use super::body::{Unread, whole};

const CODEC: Codec = Codec::Proto;
/// As with `ssh`, the status for a remote command that a signal ended.
const ENDED_BY_SIGNAL: u8 = 255;

/// A stream has ended before its process.
#[derive(Debug, thiserror::Error)]
#[error("lost the connection: the sandbox was paused or has ended")]
pub(super) struct Lost;

#[derive(Clone, Copy)]
pub(super) struct Envd<'a> {
    pub(super) api: &'a Api,
    pub(super) sandbox: &'a Sandbox,
    /// In place of the sandbox's own.
    pub(super) user: Option<&'a str>,
}

impl<'a> Envd<'a> {
    pub(super) fn request(self, method: Method, path: &str) -> request::Builder {
        let request = self.api.request(method, path).header("e2b-sandbox-id", &self.sandbox.sandbox_id);
        let mut request = request.header("e2b-sandbox-port", ENVD_PORT);
        if let Some(token) = &self.sandbox.envd_access_token {
            request = request.header("x-access-token", token);
        }
        if let Some(user) = self.user {
            request = request
                .header(AUTHORIZATION, format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:"))));
        }
        request
    }

    async fn post(self, method: &str, content_type: &str, body: Bytes) -> Result<Unread> {
        let request = self.request(Method::POST, &format!("/{method}"));
        let request = request.header(CONTENT_TYPE, content_type).header("connect-protocol-version", 1);
        self.api.send(request, whole(body)).await
    }

    /// `method` has its service's name, as in `process.Process/List`.
    pub(super) async fn call<T: Message>(self, method: &str, request: &impl Message) -> Result<T> {
        let answer = self.post(method, CODEC.unary_content_type(), CODEC.encode(request)?).await?;
        Ok(CODEC.decode(api::read(answer).await?.into_body())?)
    }

    /// Starts a process, and returns it with the stream of its output.
    pub(super) async fn start(self, request: &StartRequest) -> Result<(Process<'a>, Events)> {
        self.follow("process.Process/Start", request).await
    }

    /// The same for one that runs, with its output from now on.
    pub(super) async fn attach(self, pid: u32) -> Result<(Process<'a>, Events)> {
        self.follow("process.Process/Connect", &ConnectRequest { process: selector(pid) }).await
    }

    async fn follow(self, method: &str, request: &impl Message) -> Result<(Process<'a>, Events)> {
        let answer = self.post(method, CODEC.stream_content_type(), CODEC.frame(request)?).await?;
        let mut events = Events { body: answer.into_body(), frames: Deframer::default() };
        match events.next().await? {
            Event::Start(start) => Ok((Process { envd: self, pid: start.pid }, events)),
            _ => bail!("the sandbox did not announce the process"),
        }
    }
}

fn selector(pid: u32) -> Option<ProcessSelector> {
    Some(ProcessSelector { selector: Some(Selector::Pid(pid)) })
}

pub(super) struct Process<'a> {
    envd: Envd<'a>,
    pub(super) pid: u32,
}

impl Process<'_> {
    pub(super) async fn send(&self, input: Input) -> Result<()> {
        let (process, input) = (selector(self.pid), Some(ProcessInput { input: Some(input) }));
        self.call("SendInput", &SendInputRequest { process, input }).await
    }

    pub(super) async fn close_stdin(&self) -> Result<()> {
        self.call("CloseStdin", &CloseStdinRequest { process: selector(self.pid) }).await
    }

    pub(super) async fn resize(&self, pty: Pty) -> Result<()> {
        self.call("Update", &UpdateRequest { process: selector(self.pid), pty: Some(pty) }).await
    }

    pub(super) async fn terminate(&self) -> Result<()> {
        let (process, signal) = (selector(self.pid), Signal::Sigterm.into());
        self.call("SendSignal", &SendSignalRequest { process, signal }).await
    }

    async fn call(&self, method: &str, request: &impl Message) -> Result<()> {
        // Every answer here is as empty as this one.
        self.envd.call::<UpdateResponse>(&format!("process.Process/{method}"), request).await.map(drop)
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
                    _ => bail!(Lost),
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
