//! Uploading a COPY step's files. Clients send no API key with them, so the URL is signed.

use axum::{Json, body::Body, extract::State, http::uri::Authority};
use http::{HeaderMap, StatusCode, Uri, header};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use super::{Segments, catalog};
use crate::{
    api::{
        Api, ApiError, Shared,
        input::{Query, Segment},
    },
    build::{FilesHash, UploadError},
};

/// How long after its issue an upload may begin.
const VALID_SECS: i64 = 3600;

fn signature(api: &Api, hash: &FilesHash, expires: i64) -> String {
    hex::encode(api.secrets.fingerprint(format!("upload {hash} {expires}").as_bytes()))
}

/// The node's URL as this client has it.
fn own_url(api: &Api, uri: &Uri, headers: &HeaderMap) -> Result<String, ApiError> {
    if let Some(url) = &api.settings.build.public_url {
        return Ok(url.trim_end_matches('/').into());
    }
    let first = |name: &str| Some(headers.get(name)?.to_str().ok()?.split(',').next()?.trim());
    let host = first("x-forwarded-host").or(first("host")).and_then(|host| host.parse::<Authority>().ok());
    let host = host
        .or(uri.authority().cloned())
        .ok_or_else(|| ApiError::invalid("the request has no valid Host"))?;
    let is_tls = first("x-forwarded-proto").or(uri.scheme_str()) == Some("https");
    Ok(format!("{}://{host}", if is_tls { "https" } else { "http" }))
}

pub(super) async fn link(
    State(api): Shared,
    Segments(template, hash): Segments,
    uri: Uri,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    catalog::find(&api.engine.state(), &Default::default(), &template)?;
    let hash: FilesHash = hash.parse().map_err(ApiError::invalid)?;
    let expires = jiff::Timestamp::now().as_second() + VALID_SECS;
    let (node, signature) = (own_url(&api, &uri, &headers)?, signature(&api, &hash, expires));
    // Without a URL for files that are present, the SDKs would skip a forced upload.
    let url = format!("{node}/aenv/build-files/{hash}?expires={expires}&signature={signature}");
    Ok((StatusCode::CREATED, Json(json!({ "present": api.builds.uploads.get(&hash).is_ok(), "url": url }))))
}

pub(super) async fn put(
    State(api): Shared,
    Segment(hash): Segment,
    mut query: Query,
    headers: HeaderMap,
    body: Body,
) -> Result<StatusCode, ApiError> {
    let hash: FilesHash = hash.parse().map_err(ApiError::invalid)?;
    let expires = query.take("expires", |text| text.parse().ok())?.unwrap_or(0);
    let given = query.take("signature", |text| Some(text.to_owned()))?.unwrap_or_default();
    query.finish()?;
    if !bool::from(given.as_bytes().ct_eq(signature(&api, &hash, expires).as_bytes())) {
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "the upload URL's signature is wrong"));
    }
    if expires < jiff::Timestamp::now().as_second() {
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "the upload URL has expired: ask for a new one"));
    }
    let length = headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let length = length.filter(|_| !headers.contains_key(header::TRANSFER_ENCODING));
    let length = length
        .ok_or_else(|| ApiError::new(StatusCode::LENGTH_REQUIRED, "an upload needs a Content-Length"))?;
    // A node that is stopping waits for its requests, and an upload can take an hour.
    let stored = api.closing.run_until_cancelled(api.builds.uploads.put(&hash, length, body)).await;
    stored.ok_or_else(|| ApiError::not_ready("the node is stopping: upload again"))?.map_err(|error| {
        match &error {
            UploadError::TooLarge(_) => ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, error),
            UploadError::BrokeOff => ApiError::invalid(error),
            UploadError::Store(cause) if cause.kind() != std::io::ErrorKind::StorageFull => {
                ApiError::internal(error)
            }
            _ => ApiError::new(StatusCode::INSUFFICIENT_STORAGE, error),
        }
    })?;
    Ok(StatusCode::NO_CONTENT)
}
