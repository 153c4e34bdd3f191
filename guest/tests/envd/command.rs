//! The process service as its clients see it.

use aenv_protocol::connect::Error;
use aenv_protocol::envd::process::process_event::data_event::Output;
use aenv_protocol::envd::process::process_event::{EndEvent, Event};
use aenv_protocol::envd::process::process_input::Input;
use aenv_protocol::envd::process::process_selector::Selector;
use aenv_protocol::envd::process::*;

use crate::client::{Client, Replies};

pub(crate) fn shell(script: &str) -> StartRequest {
    let config =
        ProcessConfig { cmd: "sh".into(), args: vec!["-c".into(), script.into()], ..Default::default() };
    StartRequest { process: Some(config), ..Default::default() }
}

pub(crate) fn by_pid(pid: u32) -> Option<ProcessSelector> {
    Some(ProcessSelector { selector: Some(Selector::Pid(pid)) })
}

pub(crate) fn stdin(text: &'static str) -> Input {
    Input::Stdin(text.into())
}

/// A stream of process events, and all that it has delivered. Terminal output counts as `stdout`.
pub(crate) struct Command {
    /// `ConnectResponse` has the same fields.
    pub(crate) replies: Replies<StartResponse>,
    pub(crate) pid: u32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Command {
    async fn begin(replies: Replies<StartResponse>) -> Result<Self, Error> {
        let mut command = Self { replies, pid: 0, stdout: String::new(), stderr: String::new() };
        let Event::Start(start) = command.next().await? else { panic!("the first event is not start") };
        command.pid = start.pid;
        Ok(command)
    }

    pub(crate) async fn next(&mut self) -> Result<Event, Error> {
        let event = self.replies.next().await?.expect("no end event").event.unwrap().event.unwrap();
        if let Event::Data(data) = &event {
            let (text, bytes) = match data.output.as_ref().unwrap() {
                Output::Stdout(bytes) | Output::Pty(bytes) => (&mut self.stdout, bytes),
                Output::Stderr(bytes) => (&mut self.stderr, bytes),
            };
            text.push_str(str::from_utf8(bytes).unwrap());
        }
        Ok(event)
    }

    pub(crate) async fn expect(&mut self, text: &str) {
        while !self.stdout.contains(text) {
            self.next().await.unwrap();
        }
    }

    pub(crate) async fn finish(&mut self) -> Result<EndEvent, Error> {
        loop {
            if let Event::End(end) = self.next().await? {
                assert_eq!(self.replies.next().await, Ok(None));
                return Ok(end);
            }
        }
    }
}

impl Client {
    pub(crate) async fn start(&self, request: StartRequest) -> Result<Command, Error> {
        Command::begin(self.stream("/process.Process/Start", request).await).await
    }

    pub(crate) async fn connect(&self, process: Option<ProcessSelector>) -> Result<Command, Error> {
        Command::begin(self.stream("/process.Process/Connect", ConnectRequest { process }).await).await
    }

    /// The output of a command that must succeed.
    pub(crate) async fn run(&self, request: StartRequest) -> String {
        let mut command = self.start(request).await.unwrap();
        assert_eq!(command.finish().await.unwrap().error, None, "{}", command.stderr);
        command.stdout
    }

    pub(crate) async fn list(&self) -> Vec<ProcessInfo> {
        self.unary::<ListResponse>("/process.Process/List", ListRequest {}).await.unwrap().processes
    }

    pub(crate) async fn input(&self, pid: u32, input: Input) -> Result<SendInputResponse, Error> {
        let request =
            SendInputRequest { process: by_pid(pid), input: Some(ProcessInput { input: Some(input) }) };
        self.unary("/process.Process/SendInput", request).await
    }

    pub(crate) async fn close_stdin(&self, pid: u32) -> Result<CloseStdinResponse, Error> {
        self.unary("/process.Process/CloseStdin", CloseStdinRequest { process: by_pid(pid) }).await
    }

    pub(crate) async fn signal(&self, pid: u32, signal: Signal) -> Result<SendSignalResponse, Error> {
        self.unary(
            "/process.Process/SendSignal",
            SendSignalRequest { process: by_pid(pid), signal: signal.into() },
        )
        .await
    }
}
