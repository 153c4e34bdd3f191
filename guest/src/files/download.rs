//! `GET /files`.

use std::fs::OpenOptions;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use bytes::Bytes;
use flate2::Compression;
use flate2::read::GzEncoder;
use futures_util::stream;
use http::header::{
    ACCEPT_ENCODING, ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, IF_RANGE, RANGE, VARY,
};
use http::{HeaderMap, HeaderValue, StatusCode};

use super::{CHUNK_LEN, Result};
use crate::agent::blocking;
use crate::filesystem::{failure, lookup_failure};
use crate::web::{self, Body, HttpError, Response, bad_request};

const CONTENT_TYPE: &str = "application/octet-stream";

/// This blocks, though only for the file's first chunk.
pub(super) fn respond(path: &Path, request: &HeaderMap) -> Result<Response> {
    let failed = |error| failure("read", path, &error);
    // Opening a named pipe would otherwise wait for a writer.
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    let mut file = file.map_err(|error| lookup_failure("read", path, &error))?;
    let stated = file.metadata().map_err(failed)?;
    if !stated.is_file() {
        let kind = if stated.is_dir() { "a directory" } else { "not a regular file" };
        return Err(bad_request(format!("cannot read {}: it is {kind}", path.display())));
    }
    // Files in /proc and /sys misstate their size, so only reading tells it.
    let head = read_chunk(&mut file).map_err(failed)?;
    let complete = head.len() < CHUNK_LEN;
    let len = if complete {
        Some(head.len() as u64)
    } else {
        Some(stated.len()).filter(|len| *len >= CHUNK_LEN as u64)
    };

    // No validator is ever sent, so none that a client offers can match.
    let range = web::header(request, RANGE).filter(|_| !request.contains_key(IF_RANGE));
    let range = range.zip(len).and_then(|(range, len)| Some((parse_range(range, len)?, len)));
    let mut response = if let Some((range, len)) = range {
        if range.is_empty() {
            let message = format!("the range is outside the file's {len} bytes");
            let mut response = HttpError::new(StatusCode::RANGE_NOT_SATISFIABLE, message).into_response();
            response.headers_mut().insert(CONTENT_RANGE, text(format!("bytes */{len}")));
            return Ok(response);
        }
        let count = range.end - range.start;
        let body = if complete {
            let mut content = Cursor::new(head);
            content.set_position(range.start);
            stream_from(content.take(count))
        } else {
            file.seek(SeekFrom::Start(range.start)).map_err(failed)?;
            stream_from(file.take(count))
        };
        let mut response = web::respond(StatusCode::PARTIAL_CONTENT, CONTENT_TYPE, body);
        let selected = text(format!("bytes {}-{}/{len}", range.start, range.end - 1));
        response.headers_mut().extend([(CONTENT_RANGE, selected), (CONTENT_LENGTH, count.into())]);
        response
    } else if wants_gzip(request) {
        let content = Cursor::new(head).chain(file).take(len.unwrap_or(u64::MAX));
        let body = stream_from(GzEncoder::new(content, Compression::fast()));
        let mut response = web::respond(StatusCode::OK, CONTENT_TYPE, body);
        response.headers_mut().insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        response
    } else {
        let body = if complete {
            web::whole(head)
        } else {
            stream_from(Cursor::new(head).chain(file).take(len.unwrap_or(u64::MAX)))
        };
        let mut response = web::respond(StatusCode::OK, CONTENT_TYPE, body);
        response.headers_mut().extend(len.map(|len| (CONTENT_LENGTH, len.into())));
        response
    };
    response.headers_mut().insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    response.headers_mut().insert(VARY, HeaderValue::from_static("Accept-Encoding"));
    Ok(response)
}

fn text(value: String) -> HeaderValue {
    value.try_into().expect("a content range is ASCII")
}

/// Shorter than [`CHUNK_LEN`] only at the end.
fn read_chunk(reader: &mut impl Read) -> io::Result<Bytes> {
    let mut chunk = Vec::with_capacity(CHUNK_LEN);
    reader.take(CHUNK_LEN as u64).read_to_end(&mut chunk)?;
    Ok(chunk.into())
}

/// Holds no thread while it waits for the client.
fn stream_from(reader: impl Read + Send + 'static) -> Body {
    web::streamed(stream::try_unfold(reader, |mut reader| {
        blocking(move || {
            let chunk = read_chunk(&mut reader)?;
            Ok((!chunk.is_empty()).then_some((chunk, reader)))
        })
    }))
}

/// HTTP libraries list every coding they know, and the link to the node is faster than compression.
/// So a reply is compressed only if gzip is all that the client accepts by name.
fn wants_gzip(request: &HeaderMap) -> bool {
    let codings = web::header(request, ACCEPT_ENCODING).unwrap_or_default().split(',');
    let mut accepted = codings.filter_map(|coding| {
        let (name, weight) = coding.split_once(';').unwrap_or((coding, ""));
        let refused = weight.trim().strip_prefix("q=").is_some_and(|weight| weight.parse() == Ok(0.0));
        (!refused).then_some(name.trim())
    });
    accepted.next().is_some_and(|name| name.eq_ignore_ascii_case("gzip")) && accepted.next().is_none()
}

/// The bytes that a `Range` header selects, which are none if it cannot be satisfied. A malformed
/// header, or one with several ranges, yields `None`: HTTP then has the whole file sent.
fn parse_range(header: &str, len: u64) -> Option<Range<u64>> {
    match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", suffix) => Some(len.saturating_sub(suffix.parse().ok()?)..len),
        (first, "") => Some(first.parse().ok()?..len),
        (first, last) => {
            let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last).then(|| first..last.saturating_add(1).min(len))
        }
    }
}
