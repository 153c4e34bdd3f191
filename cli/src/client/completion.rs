//! Completion in bash, zsh and fish. The shell's script asks this program, which asks the node for IDs.

use std::{io, time::Duration};

use aenv_protocol::api::{Commas, SandboxFilter, SandboxState, routes};
use anyhow::{Context, Result};
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate, env::Shells};

use super::{api::Api, credentials};

const VARIABLE: &str = "AENV_COMPLETE";
/// A shell that hangs on a key press is worse than one that offers nothing.
const PATIENCE: Duration = Duration::from_secs(2);

/// If a shell has started this process to ask for completions, gives them and exits.
pub(crate) fn answer(command: fn() -> clap::Command) {
    CompleteEnv::with_factory(command).var(VARIABLE).complete();
}

pub(super) fn print_script(shell: &str) -> Result<()> {
    let shells = Shells::builtins();
    let shell = shells.completer(shell).context("there are no completions for that shell")?;
    Ok(shell.write_registration(VARIABLE, "aenv", "aenv", "aenv", &mut io::stdout())?)
}

/// The sandboxes that are `running` or `paused`, or else all.
pub(super) fn sandboxes(state: Option<SandboxState>) -> ArgValueCandidates {
    ArgValueCandidates::new(move || {
        let filter = SandboxFilter { state: state.map(|it| Commas(vec![it])), ..SandboxFilter::default() };
        offer(async |api| api.list(routes::ListSandboxes, &filter).await, |it| it.sandbox.sandbox_id)
    })
}

/// Templates and snapshots.
pub(super) fn templates() -> ArgValueCandidates {
    ArgValueCandidates::new(|| {
        let templates = async |api: &Api| api.list(routes::ListTemplates, &<_>::default()).await;
        let snapshots = async |api: &Api| api.list(routes::ListSnapshots, &<_>::default()).await;
        let mut all = offer(templates, |it| it.summary.alias.template_id);
        all.extend(offer(snapshots, |it| it.snapshot_id));
        all
    })
}

fn offer<T>(
    rows: impl AsyncFnOnce(&Api) -> Result<Vec<T>>,
    word: fn(T) -> String,
) -> Vec<CompletionCandidate> {
    let list = || -> Result<Vec<T>> {
        let api = Api::new(&credentials::load()?)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { tokio::time::timeout(PATIENCE, rows(&api)).await })?
    };
    list().unwrap_or_default().into_iter().map(word).map(CompletionCandidate::new).collect()
}
