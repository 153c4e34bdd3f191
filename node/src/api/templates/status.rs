//! A build's status, and its log from an offset.

use aenv_protocol::api::{BuildFailure, BuildLogRange, BuildProgress, Level};
use aenv_statemachine::{BuildId, BuildStatus};
use futures_util::future::join_all;

use super::{builds::in_path, catalog::shown_status, *};

pub(in crate::api) async fn get(
    catalog: Part<Catalog>,
    builds: Part<Builds>,
    Segment((template_id, build_id)): Segment<(String, String)>,
    Query(range): Query<BuildLogRange>,
) -> Result<Json<BuildProgress>> {
    let (offset, least) = (range.logs_offset.unwrap_or(0), range.level.unwrap_or(Level::Debug));
    let id = in_path(&catalog.engine, &template_id, &build_id)?;
    // The status is read before the log, so that a final one comes with a complete log.
    let status = catalog.engine.state().build(id).map_or(BuildStatus::Ready, |it| it.status.clone());
    if status == BuildStatus::Ready {
        await_commits(&catalog, id).await;
    }

    let has_failed = matches!(status, BuildStatus::Failed { .. });
    let read = move || {
        let logs = &builds.logs;
        // Nothing is logged below `info`, and skipping lines is cheaper than parsing them.
        let (unparsed, parsed) = if least <= Level::Info { (offset, 0) } else { (0, offset) };
        let entries = logs.read(id, unparsed)?.filter(|it| it.level >= least);
        let entries = entries.skip(parsed).take(Limit::or_most(range.limit)).collect();
        let last = if has_failed { logs.last(id)? } else { None };
        Ok::<_, std::io::Error>((entries, last.filter(|it| it.level == Level::Error)))
    };
    let (log_entries, error) = blocking(read)
        .await
        .map_err(|error| ApiError::internal(format!("cannot read the build's log: {error}")))?;

    let (shown, mut reason) = (shown_status(&status), None);
    if let BuildStatus::Failed { step, message } = status {
        // The log quotes the command that failed, and the journal does not.
        reason = Some(BuildFailure { message: error.map_or(message, |it| it.message), step });
    }
    Ok(Json(BuildProgress { template_id, build_id, status: shown, logs: Vec::new(), log_entries, reason }))
}

/// A client that has seen the build ready may go on to another node.
async fn await_commits(catalog: &Catalog, build: BuildId) {
    let made: Vec<_> = catalog.engine.state().results(build).map(|it| it.id).collect();
    join_all(made.into_iter().map(|snapshot| catalog.snapshots.await_commit(snapshot))).await;
}
