//! Images, the repository and disk use.

pub(super) mod cold;

use std::time::Duration;

use aenv_layerstore::pull::{LayerProgress, Progress};
use aenv_oci::image::PullErrorKind;
use aenv_protocol::api::{
    ArchiveTag, DiskUse, ImageName, LONGEST_ARCHIVE_TAG, Layer, Lines, ProgressLine, RESTARTING, Upload, word,
};
use futures_util::{FutureExt, StreamExt, stream};
use http::StatusCode;
use tokio::{io::AsyncWriteExt, time::timeout};

use super::*;
use crate::storage::StorageError;

const LARGEST_ARCHIVE: u64 = 256 << 30;
const UPLOAD_STALL: Duration = Duration::from_secs(60);
const PROGRESS_EVERY: Duration = Duration::from_millis(200);

pub(super) async fn pull(
    images: Part<ImageCache>,
    closing: State<CancellationToken>,
    Body(body): Body<ImageName>,
) -> Result<Lines<ProgressLine>> {
    check_image_name(&body.image)?;
    Ok(with_progress(closing.0, |progress| async move { images.pull_ahead(&body.image, progress).await }))
}

pub(super) async fn import(
    images: Part<ImageCache>,
    closing: State<CancellationToken>,
    Upload(ArchiveTag { tag }, body): Upload<ArchiveTag>,
) -> Result<Lines<ProgressLine>> {
    check_length("tag", &tag, LONGEST_ARCHIVE_TAG)?;
    let too_large = || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "an archive is at most 256 GiB");
    if hyper::body::Body::size_hint(&body).lower() > LARGEST_ARCHIVE {
        return Err(too_large());
    }
    let archive = images.new_archive()?;
    let unwritten = |cause| StorageError::Io { step: "store the archive", cause };
    let mut file = tokio::fs::File::from_std(archive.reopen().map_err(unwritten)?);
    let (mut pieces, mut size) = (body.into_data_stream(), 0);
    let stalled = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the upload stalled for 60 s");
    // A node that is stopping could not convert it, and would keep every call waiting meanwhile.
    while let Some(piece) = closing
        .run_until_cancelled(timeout(UPLOAD_STALL, pieces.next()))
        .await
        .ok_or_else(stopping)?
        .map_err(stalled)?
    {
        let piece = piece.map_err(|error| ApiError::invalid(format!("cannot read the archive: {error}")))?;
        size += piece.len() as u64;
        if size > LARGEST_ARCHIVE {
            return Err(too_large());
        }
        file.write_all(&piece).await.map_err(unwritten)?;
    }
    file.flush().await.map_err(unwritten)?;
    Ok(with_progress(closing.0, |progress| async move { images.import(archive, tag, progress).await }))
}

pub(super) async fn push(
    catalog: Part<Catalog>,
    images: Part<ImageCache>,
    secrets: Part<Secrets>,
    executor: Part<Executor>,
    closing: State<CancellationToken>,
    Segment(text): Segment,
    Body(body): Body<ImageName>,
) -> Result<Lines<ProgressLine>> {
    check_image_name(&body.image)?;
    let snapshot = catalog.snapshot(&text).await?;
    Ok(with_progress(closing.0, |progress| async move {
        images.push(&secrets, &executor.block.lazy, &snapshot, &body.image, progress).await
    }))
}

pub(super) async fn usage(
    snapshots: Part<SnapshotStore>,
    settings: Part<Settings>,
    _: Query<NoParameters>,
) -> Result<Json<Vec<DiskUse>>> {
    Ok(Json(snapshots.usage(&settings).await?))
}

fn with_progress<Work>(
    closing: CancellationToken,
    start: impl FnOnce(watch::Sender<Progress>) -> Work,
) -> Lines<ProgressLine>
where
    Work: Future<Output = Result<String, StorageError>> + Send + 'static,
{
    let (sender, progress) = watch::channel(Progress::default());
    let work = start(sender);
    let ending = async move {
        let ended = closing.run_until_cancelled(work).await.map(|it| it.map_err(ApiError::from));
        // The front cannot repeat a call whose answer has begun, so the code tells its client to.
        let ended = ended.unwrap_or_else(|| Err(stopping().coded(RESTARTING)));
        ended.map_or_else(ProgressLine::Error, ProgressLine::Image)
    };
    let lines = stream::unfold(Some((ending.boxed(), progress)), |going| async {
        let (mut ending, progress) = going?;
        let last = timeout(PROGRESS_EVERY, &mut ending).await.ok();
        let layer = |it: &LayerProgress| Layer {
            digest: it.digest.to_string(),
            stage: word(&it.stage),
            done: it.done,
            total: it.total,
        };
        let layers = ProgressLine::Layers(progress.borrow().layers.iter().map(layer).collect());
        let going = last.is_none().then_some((ending, progress));
        Some((stream::iter([layers].into_iter().chain(last)), going))
    });
    Lines::of(lines.flatten())
}

/// Long work that changes nothing must not hold up a node's stop.
pub(super) async fn until_closing<T>(
    closing: &CancellationToken,
    work: impl Future<Output = Result<T, StorageError>>,
) -> Result<T> {
    Ok(closing.run_until_cancelled(work).await.ok_or_else(stopping)??)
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
            StorageError::Io { cause, .. } if aenv_fs::is_full(cause.kind()) => {
                StatusCode::INSUFFICIENT_STORAGE
            }
            _ => return Self::internal(error),
        };
        Self::new(status, error)
    }
}
