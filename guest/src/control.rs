//! The agent's side of [`aenv_protocol::agent`].

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aenv_protocol::agent::{Init, REHEARSAL_TAG, Setup, VERSION};
use rustix::time::{ClockId, Timespec};
use serde::Deserialize;

use crate::agent::{Agent, blocking};
use crate::identity::Identity;
use crate::process::{self, Processes};
use crate::sys::ext4;
use crate::web::{self, HttpError, Request, Response, bad_request, failed};
use crate::{setup, tunnel};

/// Above the 2 MiB or so of environment with which Linux will execute a program.
const MAX_INIT_LEN: usize = 8 << 20;

pub(crate) async fn route(agent: Arc<Agent>, processes: Arc<Processes>, request: Request) -> Response {
    let done = |()| web::no_content();
    let outcome = match (request.method().as_str(), request.uri().path()) {
        ("POST", "/init") => init(&agent, request).await.map(done),
        ("POST", "/clock") => advance_clock(&agent, request).await.map(done),
        ("POST", "/warm") => Ok(warm(agent, processes).await),
        ("POST", "/forget-rehearsal") => Ok(forget_rehearsal(&agent, &processes)),
        ("POST", "/sync") => Ok(sync().await),
        ("GET", "/metrics") => agent.meter.for_node(),
        ("POST", path) if path.starts_with("/tunnel/") => tunnel::open(&agent, request).await,
        _ => Err(HttpError::no_route(&request)),
    };
    outcome.unwrap_or_else(HttpError::into_response)
}

/// Every resume waits for this, so unless the setup changes it stays on one thread and touches no disk.
async fn init(agent: &Arc<Agent>, request: Request) -> Result<(), HttpError> {
    let (init, wanted) = parse(&request.into_body().collect(MAX_INIT_LEN).await?)?;
    let _turn = agent.init_turn.lock().await;
    if let Some(generator) = &agent.generator {
        set_clock(Duration::from_nanos(init.unix_nanos))?;
        generator.reseed(init.entropy).map_err(failed("reseed the kernel"))?;
    }
    let setup = setup::apply(agent, wanted).await?;
    agent.meter.restart();
    agent.identity.replace(Identity::new(init, setup)).map_err(failed("store the identity"))
}

/// Only forward: this request may have been captured in a snapshot, and be read long after.
async fn advance_clock(agent: &Agent, request: Request) -> Result<(), HttpError> {
    let nanos = serde_json::from_slice(&request.into_body().collect(MAX_INIT_LEN).await?);
    let now = Duration::from_nanos(nanos.map_err(|error| bad_request(format!("malformed time: {error}")))?);
    crate::probe::rearm_timers();
    let is_in_a_guest = agent.generator.is_some();
    if is_in_a_guest && UNIX_EPOCH + now > SystemTime::now() { set_clock(now) } else { Ok(()) }
}

fn set_clock(since_epoch: Duration) -> Result<(), HttpError> {
    let now = Timespec::try_from(since_epoch).map_err(failed("read the time"))?;
    rustix::time::clock_settime(ClockId::Realtime, now).map_err(failed("set the clock"))
}

fn parse(body: &[u8]) -> Result<(Init, Setup), HttpError> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let malformed = |error| bad_request(format!("malformed init: {error}"));
    let init = serde_json::from_slice::<Init>(body);
    // A newer request may have any shape.
    let version = match &init {
        Ok(init) => init.version,
        Err(_) => serde_json::from_slice::<Versioned>(body).map_err(malformed)?.version,
    };
    if version > VERSION {
        return Err(bad_request(format!(
            "init has version {version}, and this agent knows up to {VERSION}: rebuild the template"
        )));
    }
    Ok((init.map_err(malformed)?, serde_json::from_slice(body).map_err(malformed)?))
}

async fn warm(agent: Arc<Agent>, processes: Arc<Processes>) -> Response {
    // An image without a shell is a valid template, with nothing to warm.
    if let Err(error) = process::rehearse(agent.clone(), processes).await {
        eprintln!("aenv-guest: not warmed: {error}");
    }
    // The commands that built a template are not those of its sandboxes.
    agent.history.forget_finished();
    let synced = sync().await;
    if agent.settings.in_guest {
        // It is half of what a boot writes, and every template would store it. Not every VMM discards.
        let _ = blocking(|| ext4::empty_journal(&File::open("/")?)).await;
    }
    synced
}

fn forget_rehearsal(agent: &Agent, processes: &Processes) -> Response {
    processes.forget(REHEARSAL_TAG);
    agent.history.forget(REHEARSAL_TAG);
    web::no_content()
}

async fn sync() -> Response {
    blocking(rustix::fs::sync).await;
    web::no_content()
}
