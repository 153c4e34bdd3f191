//! The JSON body of a request to the API, which a node and its gateway have to read alike.

use std::{error::Error, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Body;

const LARGEST: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(30);

/// Reads all of a body, or gives the status and the message with which to refuse it.
pub async fn read_body<B>(body: B) -> Result<Bytes, (StatusCode, String)>
where
    B: Body<Error: Into<Box<dyn Error + Send + Sync>>>,
{
    match tokio::time::timeout(PATIENCE, Limited::new(body, LARGEST).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            Err((StatusCode::PAYLOAD_TOO_LARGE, "the body is larger than 1 MiB".into()))
        }
        Ok(Err(error)) => Err((StatusCode::BAD_REQUEST, format!("cannot read the body: {error}"))),
        Err(_) => Err((StatusCode::REQUEST_TIMEOUT, "the body did not arrive within 30 s".into())),
    }
}

/// A body's JSON, without a byte order mark. An empty body is an empty object.
pub fn json_of(body: &[u8]) -> &[u8] {
    match body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii() {
        [] => b"{}",
        text => text,
    }
}
