//! Images, the repository and disk use.

mod cold;

use std::{convert::Infallible, sync::Arc, time::Duration};

use aenv_layerstore::pull::Progress;
use aenv_oci::image::PullErrorKind;
use aenv_protocol::rest::Other;
use axum::{
    Json, Router,
    body::Body as Bytes,
    extract::State,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use futures_util::{FutureExt, StreamExt, stream};
use http::{StatusCode, header};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, sync::watch, time::timeout};

use super::{
    Api, ApiError, Shared,
    input::{Body, Query, Segment, check_image_name},
    lifecycle::only,
    reference::{Reference, built, parse_build, resolve},
};
use crate::storage::{StorageError, Wanted};

const LARGEST_ARCHIVE: u64 = 256 << 30;
const UPLOAD_STALL: Duration = Duration::from_secs(60);
const PROGRESS_EVERY: Duration = Duration::from_millis(200);

pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/sandboxes-cold", post(cold::create))
        .route("/snapshots/{reference}", get(super::snapshots::detail))
        .route("/aenv/images/pull", post(pull))
        .route("/aenv/images/import", post(import))
        .route("/aenv/templates/{reference}/push", post(push))
        .route("/aenv/disk", get(usage))
}

/// Brings the node up to date with the repository on this reference, and returns the one to resolve.
pub(crate) async fn locate(api: &Api, text: &str) -> Result<String, ApiError> {
    let Ok(reference) = text.parse::<Reference>() else { return Ok(text.into()) };
    let wanted = match reference.name() {
        Some(name) if parse_build(&name.tag).or(parse_build(&name.name)).is_some() => {
            let here = resolve(&api.engine.state(), text).ok().map(|it| it.id);
            // If another node has moved its tag, this copy goes, and that node has retained the build.
            if let Some(id) = here
                && api.storage.locate(Wanted::Id(id)).await?.is_some()
            {
                return Ok(text.into());
            }
            let committed = api.storage.committed().await;
            let built = built(committed.elsewhere(&api.engine.state()), &name).map(|it| it.id);
            built.map_or(Wanted::Name(name), Wanted::Id)
        }
        Some(name) => Wanted::Name(name),
        None => match reference {
            Reference::Id(id) => Wanted::Id(id),
            Reference::Name { .. } => return Ok(text.into()),
        },
    };
    Ok(api.storage.locate(wanted).await?.map_or_else(|| text.into(), |id| id.to_string()))
}

#[derive(Deserialize)]
struct Named {
    image: String,
    #[serde(flatten)]
    other: Other,
}

impl Named {
    fn check(&self) -> Result<(), ApiError> {
        check_image_name(&self.image)?;
        only(&[], &self.other, None)
    }
}

async fn pull(State(api): Shared, Body(body): Body<Named>) -> Result<Response, ApiError> {
    body.check()?;
    let storage = api.storage.clone();
    Ok(with_progress(api, |progress| async move { storage.pull_ahead(&body.image, progress).await }))
}

async fn import(State(api): Shared, mut query: Query, body: Bytes) -> Result<Response, ApiError> {
    let tag = query.take("tag", |tag| (tag.len() <= 512).then(|| tag.to_owned()))?;
    query.finish()?;
    let too_large = || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "an archive is at most 256 GiB");
    if hyper::body::Body::size_hint(&body).lower() > LARGEST_ARCHIVE {
        return Err(too_large());
    }
    let archive = api.storage.new_archive()?;
    let unwritten = |cause| StorageError::Io { step: "store the archive", cause };
    let mut file = tokio::fs::File::from_std(archive.reopen().map_err(unwritten)?);
    let (mut pieces, mut size) = (body.into_data_stream(), 0);
    let stalled = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the upload stalled for 60 s");
    while let Some(piece) = timeout(UPLOAD_STALL, pieces.next()).await.map_err(stalled)? {
        let piece = piece.map_err(|error| ApiError::invalid(format!("cannot read the archive: {error}")))?;
        size += piece.len() as u64;
        if size > LARGEST_ARCHIVE {
            return Err(too_large());
        }
        file.write_all(&piece).await.map_err(unwritten)?;
    }
    file.flush().await.map_err(unwritten)?;
    let storage = api.storage.clone();
    Ok(with_progress(api, |progress| async move { storage.import(archive, tag, progress).await }))
}

async fn push(
    State(api): Shared,
    Segment(text): Segment,
    Body(body): Body<Named>,
) -> Result<Response, ApiError> {
    body.check()?;
    let reference = locate(&api, &text).await?;
    let (snapshot, storage) = (resolve(&api.engine.state(), &reference)?.clone(), api.storage.clone());
    Ok(with_progress(api, |progress| async move { storage.push(&snapshot, &body.image, progress).await }))
}

async fn usage(State(api): Shared, query: Query) -> Result<Response, ApiError> {
    query.finish()?;
    Ok(Json(api.storage.usage(&api.settings).await?).into_response())
}

/// Lines of JSON: `{"layers": ...}` as the work goes on, and last `{"image": ...}` or `{"error": ...}`.
fn with_progress<Work>(api: Arc<Api>, start: impl FnOnce(watch::Sender<Progress>) -> Work) -> Response
where
    Work: Future<Output = Result<String, StorageError>> + Send + 'static,
{
    let (sender, progress) = watch::channel(Progress::default());
    let work = start(sender);
    let ending = async move {
        match until_closing(&api, work).await {
            Ok(image) => json!({ "image": image }),
            Err(error) => json!({ "error": error.body() }),
        }
    };
    let lines = stream::unfold(Some((ending.boxed(), progress)), |going| async {
        let (mut ending, progress) = going?;
        let last = timeout(PROGRESS_EVERY, &mut ending).await.ok();
        let lines = format!("{}\n", json!(*progress.borrow())) + &last.as_ref().map_or(String::new(), line);
        Some((Ok::<_, Infallible>(lines), last.is_none().then_some((ending, progress))))
    });
    ([(header::CONTENT_TYPE, "application/x-ndjson")], Bytes::from_stream(lines)).into_response()
}

fn line(json: &Value) -> String {
    format!("{json}\n")
}

/// Long work that changes nothing must not hold up a node's stop.
pub(super) async fn until_closing<T>(
    api: &Api,
    work: impl Future<Output = Result<T, StorageError>>,
) -> Result<T, ApiError> {
    let done = api.closing.run_until_cancelled(work).await;
    Ok(done.ok_or_else(ApiError::stopping)??)
}

impl From<StorageError> for ApiError {
    fn from(error: StorageError) -> Self {
        let status = match &error {
            StorageError::Engine(error) => return error.clone().into(),
            StorageError::Pull(cause) => match cause.kind() {
                PullErrorKind::NotFound | PullErrorKind::Denied | PullErrorKind::Invalid => {
                    StatusCode::BAD_REQUEST
                }
                PullErrorKind::Unreachable => StatusCode::SERVICE_UNAVAILABLE,
                PullErrorKind::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
                _ => return Self::internal(error),
            },
            StorageError::NoUpload(_) | StorageError::DiskTooSmall { .. } => StatusCode::BAD_REQUEST,
            StorageError::Record { .. } => StatusCode::CONFLICT,
            StorageError::RepositoryAway => StatusCode::SERVICE_UNAVAILABLE,
            StorageError::Repository(cause) if !cause.is_permanent() => StatusCode::SERVICE_UNAVAILABLE,
            StorageError::Io { cause, .. } if cause.kind() == std::io::ErrorKind::StorageFull => {
                StatusCode::INSUFFICIENT_STORAGE
            }
            _ => return Self::internal(error),
        };
        Self::new(status, error)
    }
}
