//! The node as a client of a guest's envd, for builds. The guest is never trusted, so every answer
//! has a bound on its size. Bounding the time is left to the caller.

use std::{collections::BTreeMap, io, sync::Arc};

use aenv_protocol::{
    agent::{CONTROL_PORT, ENVD_PORT, Metrics},
    connect::{self, Code, Codec, Deframer, Frame, Message},
    envd::{
        filesystem::{FileType, MakeDirRequest, MakeDirResponse, StatRequest, StatResponse},
        process::{
            ProcessConfig, ProcessInput, ProcessSelector, SendInputRequest, SendInputResponse, StartRequest,
            StartResponse,
            process_event::{Event, data_event::Output},
            process_input::Input,
            process_selector::Selector,
        },
    },
};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header, request};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;

use super::Vm;

const CODEC: Codec = Codec::Proto;
const LARGEST_ANSWER: usize = 8 << 20;
const LONGEST_MESSAGE: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub(crate) enum EnvdError {
    #[error("cannot connect to the guest: {0}")]
    Connect(io::Error),
    #[error("the guest broke off, as it does when its VM ends")]
    BrokeOff,
    #[error("the guest's answer is malformed, cut off or larger than 8 MiB")]
    Malformed,
    #[error("the request is too large for the guest")]
    Unsendable,
    /// Worded as E2B words it, since its clients look for that.
    #[error("{}: {}", serde_json::json!(.0.code).as_str().unwrap_or_default(), .0.message)]
    Refused(connect::Error),
    #[error("{message}")]
    Status { status: StatusCode, message: String },
}

/// A program, and how to run it. Without a user or a directory, the sandbox's apply.
#[derive(Default)]
pub(crate) struct Program {
    pub(crate) args: Vec<String>,
    pub(crate) user: Option<String>,
    pub(crate) cwd: Option<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) tag: Option<String>,
    pub(crate) has_stdin: bool,
}

pub(crate) struct Envd {
    vm: Arc<Vm>,
    token: String,
    /// The connection of the last short exchange.
    idle: Option<http1::SendRequest<Full<Bytes>>>,
}

impl Envd {
    pub(crate) fn new(vm: Arc<Vm>, token: String) -> Self {
        Self { vm, token, idle: None }
    }

    /// A second client of the same guest.
    pub(crate) fn another(&self) -> Self {
        Self::new(self.vm.clone(), self.token.clone())
    }

    /// Starts a program, which runs on if the result is dropped.
    pub(crate) async fn start(&self, program: Program) -> Result<Running, EnvdError> {
        let mut args = program.args.into_iter();
        let (cmd, envs) = (args.next().unwrap_or_default(), program.env.into_iter().collect());
        let process = Some(ProcessConfig { cmd, args: args.collect(), envs, cwd: program.cwd });
        let start = StartRequest { process, stdin: Some(program.has_stdin), tag: program.tag, pty: None };
        let frame = CODEC.frame(&start).map_err(|_| EnvdError::Unsendable)?;
        let request =
            self.call("/process.Process/Start", program.user.as_deref(), CODEC.stream_content_type());
        let response = send(&mut self.connect(ENVD_PORT).await?, request, Full::new(frame)).await?;
        Ok(Running { body: response.into_body(), frames: Deframer::default() })
    }

    /// Returns once the program with this tag has taken the bytes.
    pub(crate) async fn send_input(&mut self, tag: &str, bytes: Bytes) -> Result<(), EnvdError> {
        let request = SendInputRequest {
            process: Some(ProcessSelector { selector: Some(Selector::Tag(tag.into())) }),
            input: Some(ProcessInput { input: Some(Input::Stdin(bytes)) }),
        };
        self.unary::<SendInputResponse>("/process.Process/SendInput", "root", &request).await.map(drop)
    }

    /// A file's contents, unless it is missing.
    pub(crate) async fn read(&mut self, path: &str) -> Result<Option<Bytes>, EnvdError> {
        match self.exchange(self.files(Method::GET, path), Full::default()).await {
            Err(EnvdError::Status { status: StatusCode::NOT_FOUND, .. }) => Ok(None),
            contents => contents.map(Some),
        }
    }

    /// Writes a file and its missing parents, for root. A new file has mode 0644.
    pub(crate) async fn write_text(&mut self, path: &str, text: impl Into<Bytes>) -> Result<(), EnvdError> {
        let request = self.files(Method::POST, path).header(header::CONTENT_TYPE, "application/octet-stream");
        self.exchange(request, Full::new(text.into())).await.map(drop)
    }

    /// Makes a directory and its missing parents, for `owner`. Returns whether it was missing.
    pub(crate) async fn make_dir(&mut self, path: &str, owner: &str) -> Result<bool, EnvdError> {
        let request = MakeDirRequest { path: path.into() };
        match self.unary::<MakeDirResponse>("/filesystem.Filesystem/MakeDir", owner, &request).await {
            Err(EnvdError::Refused(error)) if error.code == Code::AlreadyExists => Ok(false),
            made => made.map(|_| true),
        }
    }

    /// What a path leads to, if anything.
    pub(crate) async fn kind(&mut self, path: &str) -> Result<Option<FileType>, EnvdError> {
        let request = StatRequest { path: path.into() };
        match self.unary::<StatResponse>("/filesystem.Filesystem/Stat", "root", &request).await {
            Err(EnvdError::Refused(error)) if error.code == Code::NotFound => Ok(None),
            found => Ok(found?.entry.map(|entry| entry.r#type())),
        }
    }

    pub(crate) async fn free_disk_bytes(&self) -> Result<u64, EnvdError> {
        let mut connection = self.connect(CONTROL_PORT).await?;
        let response = send(&mut connection, Request::get("/metrics"), Full::default()).await?;
        let metrics: Metrics = serde_json::from_slice(&collect(response.into_body()).await?)
            .map_err(|_| EnvdError::Malformed)?;
        Ok(metrics.disk_total.saturating_sub(metrics.disk_used))
    }

    fn call(&self, path: &str, user: Option<&str>, content_type: &str) -> request::Builder {
        let request = Request::post(path)
            .header("x-access-token", &self.token)
            .header("connect-protocol-version", 1)
            .header(header::CONTENT_TYPE, content_type);
        let basic = user.map(|user| format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:"))));
        basic.into_iter().fold(request, |request, basic| request.header(header::AUTHORIZATION, basic))
    }

    fn files(&self, method: Method, path: &str) -> request::Builder {
        let mut query = form_urlencoded::Serializer::new(String::new());
        let query = query.append_pair("path", path).append_pair("username", "root").finish();
        Request::builder().method(method).uri(format!("/files?{query}")).header("x-access-token", &self.token)
    }

    async fn unary<A: Message>(
        &mut self,
        path: &str,
        user: &str,
        ask: &impl Message,
    ) -> Result<A, EnvdError> {
        let body = Full::new(CODEC.encode(ask).map_err(|_| EnvdError::Unsendable)?);
        let answer = self.exchange(self.call(path, Some(user), CODEC.unary_content_type()), body).await?;
        CODEC.decode(answer).map_err(|_| EnvdError::Malformed)
    }

    async fn exchange(&mut self, request: request::Builder, body: Full<Bytes>) -> Result<Bytes, EnvdError> {
        let mut connection = if let Some(mut idle) = self.idle.take()
            && idle.ready().await.is_ok()
        {
            idle
        } else {
            self.connect(ENVD_PORT).await?
        };
        let answer = collect(send(&mut connection, request, body).await?.into_body()).await?;
        self.idle = Some(connection);
        Ok(answer)
    }

    async fn connect(&self, port: u16) -> Result<http1::SendRequest<Full<Bytes>>, EnvdError> {
        let gone = self.vm.gone.clone();
        let stream = gone.run_until_cancelled(self.vm.network.clone().connect(port)).await;
        let stream = stream.ok_or(EnvdError::BrokeOff)?.map_err(EnvdError::Connect)?;
        let (sender, connection) =
            http1::handshake(TokioIo::new(stream)).await.map_err(|_| EnvdError::BrokeOff)?;
        // Its errors surface in the requests that it carries.
        tokio::spawn(gone.run_until_cancelled_owned(connection));
        Ok(sender)
    }
}

async fn send(
    connection: &mut http1::SendRequest<Full<Bytes>>,
    request: request::Builder,
    body: Full<Bytes>,
) -> Result<Response<Incoming>, EnvdError> {
    let request = request.header(header::HOST, "guest").body(body).map_err(|_| EnvdError::Unsendable)?;
    let response = connection.send_request(request).await.map_err(|_| EnvdError::BrokeOff)?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = collect(response.into_body()).await?;
    Err(serde_json::from_slice(&body).map(refused).unwrap_or_else(|_| {
        let json: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        EnvdError::Status { status, message: shorten(json["message"].as_str().unwrap_or(status.as_str())) }
    }))
}

async fn collect(body: Incoming) -> Result<Bytes, EnvdError> {
    let body = Limited::new(body, LARGEST_ANSWER).collect().await;
    body.map(|body| body.to_bytes()).map_err(|_| EnvdError::Malformed)
}

fn refused(error: connect::Error) -> EnvdError {
    EnvdError::Refused(connect::Error::new(error.code, shorten(&error.message)))
}

fn shorten(text: &str) -> String {
    text.chars().take(LONGEST_MESSAGE).collect()
}

/// What a program does next.
pub(crate) enum ProgramEvent {
    Started,
    Stdout(Bytes),
    Stderr(Bytes),
    /// With how it ended, unless that was well.
    Ended(Result<(), String>),
}

pub(crate) struct Running {
    body: Incoming,
    frames: Deframer,
}

impl Running {
    /// Safe to cancel.
    pub(crate) async fn next(&mut self) -> Result<ProgramEvent, EnvdError> {
        loop {
            let message: StartResponse = match self.frames.next_frame().map_err(|_| EnvdError::Malformed)? {
                Some(Frame::Message(payload)) => CODEC.decode(payload).map_err(|_| EnvdError::Malformed)?,
                Some(Frame::End(outcome)) => {
                    return Err(outcome.map_or_else(refused, |()| EnvdError::Malformed));
                }
                None => {
                    let frame = self.body.frame().await.and_then(Result::ok).ok_or(EnvdError::BrokeOff)?;
                    self.frames.push(&frame.into_data().unwrap_or_default());
                    continue;
                }
            };
            return Ok(match message.event.and_then(|event| event.event) {
                Some(Event::Start(_)) => ProgramEvent::Started,
                Some(Event::Data(data)) => match data.output {
                    Some(Output::Stdout(bytes)) => ProgramEvent::Stdout(bytes),
                    Some(Output::Stderr(bytes)) => ProgramEvent::Stderr(bytes),
                    _ => continue,
                },
                Some(Event::End(end)) if end.exit_code == 0 => ProgramEvent::Ended(Ok(())),
                Some(Event::End(end)) => ProgramEvent::Ended(Err(shorten(&end.error.unwrap_or(end.status)))),
                _ => continue,
            });
        }
    }
}
