//! Uploading a COPY step's files. Clients send no API key with them, so the URL is signed.

use aenv_protocol::api::{Upload, UploadLink, UploadSignature, server::own_url};
use http::{HeaderMap, StatusCode, header, request::Parts};
use subtle::ConstantTimeEq;

use super::{catalog::find, *};
use crate::build::{FilesHash, UploadError};

/// How long after its issue an upload may begin.
const VALID_SECS: i64 = 3600;

fn signature(secrets: &Secrets, hash: &FilesHash, expires: i64) -> String {
    hex::encode(secrets.fingerprint(format!("upload {hash} {expires}").as_bytes()))
}

pub(in crate::api) async fn link(
    caller: Caller,
    catalog: Part<Catalog>,
    builds: Part<Builds>,
    settings: Part<Settings>,
    Segment((template, hash)): Segment<(String, String)>,
    Parts { uri, headers, .. }: Parts,
) -> Result<Json<UploadLink, 201>> {
    find(&catalog.engine.state(), &Default::default(), &template)?;
    let hash: FilesHash = hash.parse().map_err(ApiError::invalid)?;
    let expires = jiff::Timestamp::now().as_second() + VALID_SECS;
    let (node, signature) =
        (own_url(&settings.build.public_url, &uri, &headers)?, signature(&caller.secrets, &hash, expires));
    // Without a URL for files that are present, the SDKs would skip a forced upload.
    let url = format!("{node}/aenv/build-files/{hash}?expires={expires}&signature={signature}");
    Ok(Json(UploadLink { present: builds.uploads.get(&hash).is_ok(), url }))
}

pub(in crate::api) async fn put(
    builds: Part<Builds>,
    secrets: Part<Secrets>,
    closing: State<CancellationToken>,
    Segment(hash): Segment,
    headers: HeaderMap,
    Upload(signed, body): Upload<UploadSignature>,
) -> Result<Empty> {
    let hash: FilesHash = hash.parse().map_err(ApiError::invalid)?;
    let (expires, given) = (signed.expires.unwrap_or(0).cast_signed(), signed.signature.unwrap_or_default());
    if !bool::from(given.as_bytes().ct_eq(signature(&secrets, &hash, expires).as_bytes())) {
        return Err(ApiError::unauthorized("the upload URL's signature is wrong"));
    }
    if expires < jiff::Timestamp::now().as_second() {
        return Err(ApiError::unauthorized("the upload URL has expired: ask for a new one"));
    }
    let length = headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let length = length.filter(|_| !headers.contains_key(header::TRANSFER_ENCODING));
    let length = length
        .ok_or_else(|| ApiError::new(StatusCode::LENGTH_REQUIRED, "an upload needs a Content-Length"))?;
    // A node that is stopping waits for its requests, and an upload can take an hour.
    let stored = closing.run_until_cancelled(builds.uploads.put(&hash, length, body)).await;
    let stored = stored.ok_or_else(|| ApiError::unavailable("the node is stopping: upload again"))?;
    stored.map(|_| Empty).map_err(|error| match &error {
        UploadError::TooLarge(_) => ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, error),
        UploadError::BrokeOff => ApiError::invalid(error),
        UploadError::Store(cause) if !aenv_fs::is_full(cause.kind()) => ApiError::internal(error),
        _ => ApiError::new(StatusCode::INSUFFICIENT_STORAGE, error),
    })
}
