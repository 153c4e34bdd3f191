//! What the commands that serve have in common: their runtime, their log, and what a panic does.

use std::io::{self, IsTerminal};

use aenv_config::text_variable;
use anyhow::{Result, anyhow, bail};
use tracing_subscriber::filter::LevelFilter;

pub(super) fn run(serving: impl Future<Output = Result<()>>) -> Result<()> {
    prepare()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(serving);
    // A step that was cut short may be blocked on a VMM, or a lookup on a node's name.
    runtime.shutdown_background();
    result
}

/// Sets up the log, and makes any panic end the process.
fn prepare() -> Result<()> {
    let level = text_variable("AENV_LOG_LEVEL").map_or(Ok(LevelFilter::INFO), |level| level.parse());
    let level =
        level.map_err(|_| anyhow!("AENV_LOG_LEVEL must be off, error, warn, info, debug or trace"))?;
    // A log that cannot be written, as on a full disk, is no reason to stop.
    let log = tracing_subscriber::fmt().with_writer(io::stderr).log_internal_errors(false);
    let log = log.with_max_level(level).with_ansi(io::stderr().is_terminal()).with_target(false);
    match text_variable("AENV_LOG_FORMAT").map(|format| format.to_ascii_lowercase()).as_deref() {
        None | Some("compact") => log.init(),
        Some("pretty") => log.pretty().init(),
        Some("json") => log.json().flatten_event(true).init(),
        Some(_) => bail!("AENV_LOG_FORMAT must be compact, pretty or json"),
    }
    // Half a node would leave operations hanging. A crash loses nothing: the next node replays.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    Ok(())
}
