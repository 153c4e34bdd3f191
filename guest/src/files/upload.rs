//! `POST /files`. An upload is a pipeline of blocking readers: body, gzip, multipart, file.

use std::collections::HashSet;
use std::fs::{File, OpenOptions, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use bytes::{Buf, Bytes};
use flate2::bufread::MultiGzDecoder;
use http::StatusCode;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use serde::Serialize;
use tokio::runtime::Handle;

use super::multipart::{Multipart, parameter};
use super::{CHUNK_LEN, Result};
use crate::accounts::User;
use crate::filesystem::metadata::{self, Metadata};
use crate::filesystem::{create_parents, failure};
use crate::web::{self, HttpError, Request, RequestBody, bad_request};

/// Bounds the reply, which names every file.
pub(super) const MAX_FILES: usize = 100_000;

#[derive(Serialize)]
pub(super) struct Written {
    name: String,
    path: String,
    r#type: &'static str,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

impl Written {
    pub(super) fn new(path: &Path, metadata: Metadata) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into();
        Self { name, path: path.to_string_lossy().into(), r#type: "file", metadata }
    }
}

pub(super) fn receive(
    request: Request,
    path: Option<&str>,
    mode: Option<u32>,
    user: &User,
) -> Result<Vec<Written>> {
    let (head, body) = request.into_parts();
    let metadata = metadata::from_headers(&head.headers)?;
    let body = BodyReader::new(body);
    let coding = web::header(&head.headers, CONTENT_ENCODING).unwrap_or("identity");
    let mut content: Box<dyn BufRead> = match &*coding.to_ascii_lowercase() {
        "identity" => Box::new(body),
        "gzip" => Box::new(BufReader::with_capacity(CHUNK_LEN, MultiGzDecoder::new(body))),
        _ => {
            return Err(bad_request(format!(
                "unsupported Content-Encoding {coding:?}: send gzip or identity"
            )));
        }
    };
    match &*web::media_type(&head.headers) {
        "application/octet-stream" => {
            let path = path.ok_or_else(|| bad_request("name the file with ?path="))?;
            Ok(vec![store(&user.resolve(path)?, &mut content, mode, user, &metadata)?])
        }
        "multipart/form-data" => {
            let boundary =
                web::header(&head.headers, CONTENT_TYPE).and_then(|value| parameter(value, "boundary"));
            let form = Multipart::new(content, &boundary.unwrap_or_default()).map_err(unreadable)?;
            store_parts(form, path, mode, user, &metadata)
        }
        other => Err(bad_request(format!(
            "unsupported Content-Type {other:?}: send multipart/form-data or application/octet-stream"
        ))),
    }
}

fn store_parts(
    mut form: Multipart<impl BufRead>,
    path: Option<&str>,
    mode: Option<u32>,
    user: &User,
    metadata: &Metadata,
) -> Result<Vec<Written>> {
    let mut written = Vec::new();
    let mut seen = HashSet::<PathBuf>::new();
    while let Some(part) = form.next_part().map_err(unreadable)? {
        if part.name != "file" {
            continue;
        }
        let named = path.or(part.filename.as_deref()).filter(|path| !path.is_empty());
        let path =
            user.resolve(named.ok_or_else(|| bad_request("name the file with ?path= or a filename"))?)?;
        if !seen.insert(path.clone()) {
            return Err(bad_request(format!("the request has more than one file for {}", path.display())));
        }
        if seen.len() > MAX_FILES {
            return Err(bad_request(format!("a request can hold at most {MAX_FILES} files")));
        }
        written.push(store(&path, &mut form, mode, user, metadata)?);
    }
    if written.is_empty() {
        return Err(bad_request("the form has no part named \"file\""));
    }
    Ok(written)
}

fn store(
    path: &Path,
    content: &mut impl BufRead,
    mode: Option<u32>,
    user: &User,
    metadata: &Metadata,
) -> Result<Written> {
    let unwritable = |error| unwritable(path, &error);
    // Content that is wrong from its first byte leaves the old file alone.
    content.fill_buf().map_err(unreadable)?;
    let mut file = create(path, user).map_err(unwritable)?;
    match mode.map(|mode| file.set_permissions(Permissions::from_mode(mode))) {
        // Kernel settings under /proc keep theirs.
        Some(Err(error)) if error.kind() != ErrorKind::PermissionDenied => return Err(unwritable(error)),
        _ => {}
    }
    metadata::replace(&file, metadata).map_err(unwritable)?;
    while let piece @ [_, ..] = content.fill_buf().map_err(unreadable)? {
        file.write_all(piece).map_err(unwritable)?;
        let len = piece.len();
        content.consume(len);
    }
    Ok(Written::new(path, metadata.clone()))
}

pub(super) fn unwritable(path: &Path, error: &io::Error) -> HttpError {
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => HttpError::new(
            StatusCode::INSUFFICIENT_STORAGE,
            format!("not enough disk space for {}", path.display()),
        ),
        _ => failure("write", path, error).into(),
    }
}

/// Truncates in place, so links, modes and open descriptors survive.
pub(super) fn create(path: &Path, user: &User) -> io::Result<File> {
    let irregular = || io::Error::new(ErrorKind::InvalidInput, "it is not a regular file");
    create_parents(path, user)?;
    let file = OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o644)
        // Opening a named pipe would otherwise wait for a reader.
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
        .map_err(|error| match error.raw_os_error() {
            Some(libc::ENXIO) => irregular(),
            _ => error,
        })?;
    let found = file.metadata()?;
    if !found.is_file() {
        return Err(irregular());
    }
    if (found.uid(), found.gid()) != (user.uid, user.gid) {
        match fchown(&file, Some(user.uid), Some(user.gid)) {
            // Kernel settings under /proc can be written, but not owned.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            owned => owned?,
        }
    }
    Ok(file)
}

fn unreadable(error: io::Error) -> HttpError {
    bad_request(format!("cannot read the upload: {error}"))
}

/// Reads a request's body from a blocking thread.
pub(super) struct BodyReader {
    body: RequestBody,
    piece: Bytes,
}

impl BodyReader {
    pub(super) fn new(body: RequestBody) -> Self {
        Self { body, piece: Bytes::new() }
    }
}

impl BufRead for BodyReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.piece.is_empty() {
            match Handle::current().block_on(self.body.next()).map_err(io::Error::other)? {
                Some(piece) => self.piece = piece,
                None => break,
            }
        }
        Ok(&self.piece)
    }

    fn consume(&mut self, len: usize) {
        self.piece.advance(len);
    }
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}
