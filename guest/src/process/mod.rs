//! The process service.
//!
//! A process belongs to the table here and to the task that supervises it, never to a connection:
//! streams only listen to its [`output`].

mod cgroup;
mod child;
mod frame;
mod launch;
mod oom;
mod output;
mod shell;
mod supervisor;

use std::sync::Arc;
use std::time::Duration;

use aenv_protocol::connect::{Code, Error};
use aenv_protocol::envd::process::process_event::{DataEvent, Event, KeepAlive, StartEvent};
use aenv_protocol::envd::process::process_selector::Selector;
use aenv_protocol::envd::process::{
    CloseStdinRequest, CloseStdinResponse, ConnectRequest, ListRequest, ListResponse, ProcessConfig,
    ProcessEvent, ProcessSelector, SendInputRequest, SendInputResponse, SendSignalRequest,
    SendSignalResponse, Signal, StartRequest, StartResponse, StreamInputRequest, StreamInputResponse,
    UpdateRequest, UpdateResponse, stream_input_request,
};
use futures_util::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::cgroup::Cgroups;
use self::child::Process;
pub(crate) use self::launch::complete;
use self::oom::OomLog;
pub(crate) use self::shell::LoginHook;
use crate::agent::{Agent, blocking};
use crate::history::Cursor;
use crate::init::warn;
use crate::rpc::{self, Inbound, Outbound};
use crate::settings::Settings;
use crate::web::invalid;

/// Ends a rehearsal that a login script holds up.
const REHEARSAL_LIMIT: Duration = Duration::from_secs(30);
const MAX_TAG_LEN: usize = 4096;

type Call = rpc::Call<Processes>;

pub(crate) struct Processes {
    /// The processes that run, oldest first.
    table: Mutex<Vec<Arc<Process>>>,
    cgroups: Option<Arc<Cgroups>>,
    oom: OomLog,
    stall: Duration,
    login_hook: Option<LoginHook>,
}

impl Processes {
    pub(crate) fn new(settings: &Settings) -> Self {
        // Without it commands still run, and one of them may mend what is wrong.
        let login_hook = settings.login_hook.as_deref().and_then(|directory| {
            warn(format_args!("write to {}", directory.display()), LoginHook::install(directory))
        });
        let cgroups = settings.in_guest.then(Cgroups::open).and_then(|opened| {
            opened.inspect_err(|error| eprintln!("aenv-guest: commands get no cgroups: {error}")).ok()
        });
        Self {
            login_hook,
            cgroups,
            table: Mutex::default(),
            oom: OomLog::open(settings.kernel_log.as_deref()),
            stall: settings.stall,
        }
    }

    fn remove(&self, process: &Arc<Process>) {
        self.table.lock().retain(|other| !Arc::ptr_eq(other, process));
    }

    pub(crate) fn forget(&self, tag: &str) {
        self.table.lock().retain(|process| process.info.tag.as_deref() != Some(tag));
    }

    /// The newest process that matches.
    fn live(&self, selector: Option<ProcessSelector>) -> Result<Arc<Process>, Error> {
        let selector = selector
            .and_then(|selector| selector.selector)
            .ok_or_else(|| invalid("name a process by its pid or its tag"))?;
        let table = self.table.lock();
        let found = table.iter().rfind(|process| match &selector {
            Selector::Pid(pid) => process.info.pid == *pid,
            Selector::Tag(tag) => process.info.tag.as_ref() == Some(tag),
        });
        found.cloned().ok_or_else(|| {
            let message = match &selector {
                Selector::Pid(pid) => format!("process with pid {pid} not found"),
                Selector::Tag(tag) => format!("process with tag {tag} not found"),
            };
            Error::new(Code::NotFound, message)
        })
    }
}

pub(crate) async fn start(call: Call, request: StartRequest) -> Result<Outbound<StartResponse>, Error> {
    // All in one closure, so that a client who hangs up cannot leave a process unsupervised.
    blocking(move || {
        if request.tag.as_ref().is_some_and(|tag| tag.len() > MAX_TAG_LEN) {
            return Err(invalid(format!("a tag has at most {MAX_TAG_LEN} bytes")));
        }
        let processes = &call.service;
        let oom_mark = processes.oom.mark();
        let (process, sources) = launch::launch(&call, request)?;
        let process = Arc::new(process);
        let (pid, cursor, live) = (process.info.pid, Cursor::at_start(process.id), listen(&process));
        processes.table.lock().push(process.clone());
        let agent = call.agent.clone();
        tokio::spawn(supervisor::supervise(call, process, sources, oom_mark));
        Ok(events(agent, pid, cursor, live))
    })
    .await
}

/// Gives the output that no reader was sent, then what follows.
///
/// Supervisors share this thread, so no output can come between the two.
pub(crate) async fn connect(call: Call, request: ConnectRequest) -> Result<Outbound<StartResponse>, Error> {
    let history = &call.agent.history;
    let (id, pid, live) = match call.service.live(request.process.clone()) {
        Ok(process) => (process.id, process.info.pid, listen(&process)),
        Err(error) => {
            let finished = request.process.and_then(|named| history.finished(&named.selector?));
            let (id, pid, end) = finished.ok_or(error)?;
            (id, pid, stream::iter([Ok(Event::End(end))]).boxed())
        }
    };
    let (cursor, unsent) = history.unsent(id)?;
    let unsent = stream::iter(unsent).map(|chunk| Ok(Event::Data(DataEvent { output: Some(chunk) })));
    Ok(events(call.agent, pid, cursor, unsent.chain(live).boxed()))
}

type Events = BoxStream<'static, Result<Event, Error>>;

fn listen(process: &Process) -> Events {
    stream::unfold(process.output.listen(), async |mut listener| Some((listener.next().await?, listener)))
        .boxed()
}

/// `Connect` answers with a message of the same fields.
fn events(agent: Arc<Agent>, pid: u32, mut cursor: Cursor, rest: Events) -> Outbound<StartResponse> {
    let wrap = |event| StartResponse { event: Some(ProcessEvent { event: Some(event) }) };
    let start = stream::iter([Ok(Event::Start(StartEvent { pid }))]);
    let rest = rest.inspect(move |event| {
        if let Ok(Event::Data(DataEvent { output: Some(chunk) })) = event {
            agent.history.advance(&mut cursor, chunk);
        }
    });
    Outbound {
        messages: start.chain(rest).map(move |event| event.map(wrap)).boxed(),
        keepalive: wrap(Event::Keepalive(KeepAlive {})),
        frame: frame::frame,
    }
}

pub(crate) async fn list(call: Call, _: ListRequest) -> Result<ListResponse, Error> {
    let table = call.service.table.lock();
    Ok(ListResponse { processes: table.iter().map(|process| process.info.clone()).collect() })
}

pub(crate) async fn send_input(call: Call, request: SendInputRequest) -> Result<SendInputResponse, Error> {
    call.service.live(request.process)?.write(request.input).await?;
    Ok(SendInputResponse {})
}

pub(crate) async fn stream_input(call: Call, mut inbound: Inbound) -> Result<StreamInputResponse, Error> {
    use stream_input_request::Event;
    let mut process = None;
    while let Some(StreamInputRequest { event }) = inbound.next().await? {
        match (event, &process) {
            (Some(Event::Start(start)), _) => process = Some(call.service.live(start.process)?),
            (Some(Event::Data(data)), Some(process)) => process.write(data.input).await?,
            (Some(Event::Data(_)), None) => return Err(invalid("send start before data")),
            (Some(Event::Keepalive(_)), _) => {}
            (None, _) => return Err(invalid("a message must hold start, data or keepalive")),
        }
    }
    Ok(StreamInputResponse {})
}

pub(crate) async fn close_stdin(call: Call, request: CloseStdinRequest) -> Result<CloseStdinResponse, Error> {
    call.service.live(request.process)?.close_stdin().await?;
    Ok(CloseStdinResponse {})
}

pub(crate) async fn send_signal(call: Call, request: SendSignalRequest) -> Result<SendSignalResponse, Error> {
    let signal = match request.signal() {
        Signal::Sigkill => rustix::process::Signal::KILL,
        Signal::Sigterm => rustix::process::Signal::TERM,
        Signal::Unspecified => return Err(invalid("signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM")),
    };
    call.service.live(request.process)?.signal(signal)?;
    Ok(SendSignalResponse {})
}

pub(crate) async fn update(call: Call, request: UpdateRequest) -> Result<UpdateResponse, Error> {
    let process = call.service.live(request.process)?;
    if let Some(pty) = request.pty {
        process.resize(launch::window(pty)?)?;
    }
    Ok(UpdateResponse {})
}

/// Runs an empty command the way the SDKs run theirs, so that all it touches is in memory.
pub(crate) async fn rehearse(agent: Arc<Agent>, processes: Arc<Processes>) -> Result<(), Error> {
    let call = Call {
        agent,
        service: processes.clone(),
        username: None,
        deadline: Some(Instant::now() + REHEARSAL_LIMIT),
    };
    let request = StartRequest {
        process: Some(ProcessConfig {
            cmd: shell::BASH.into(),
            args: ["-l", "-c", "true"].map(String::from).into(),
            ..ProcessConfig::default()
        }),
        stdin: Some(false),
        ..StartRequest::default()
    };
    let mut events = start(call, request).await?.messages;
    while let Some(event) = events.next().await {
        event?;
    }
    // Else every sandbox of the template would do it.
    blocking(move || processes.cgroups.as_deref().map(Cgroups::settle)).await;
    Ok(())
}
