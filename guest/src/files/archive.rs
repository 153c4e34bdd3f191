//! `/aenv/archive`: a directory in or out, as one tar stream.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures_util::stream;
use http::StatusCode;
use tokio::sync::mpsc;

use super::upload::{BodyReader, unwritable};
use super::{CHUNK_LEN, Result};
use crate::accounts::User;
use crate::build::Target;
use crate::filesystem::require_directory;
use crate::web::{self, HttpError, RequestBody, Response};

/// This blocks, though only to look at `path`.
pub(super) fn send(path: PathBuf) -> Result<Response> {
    require_directory(&path, "pack")?;
    let (pieces, mut packed) = mpsc::channel(1);
    // The archive itself tells its reader of a failure.
    tokio::task::spawn_blocking(move || {
        aenv_context::pack_tree(&path, BufWriter::with_capacity(CHUNK_LEN, Pieces(pieces)))
    });
    let body = web::streamed(stream::poll_fn(move |context| packed.poll_recv(context)));
    Ok(web::respond(StatusCode::OK, "application/x-tar", body))
}

/// This blocks.
pub(super) fn receive(body: RequestBody, path: &Path, user: &User) -> Result<Response> {
    let unpacked = Target::upload(path, (user.uid, user.gid)).unpack(BodyReader::new(body));
    unpacked.map(|()| web::no_content()).map_err(|error| {
        let status = match error.downcast_ref::<io::Error>().filter(|cause| cause.raw_os_error().is_some()) {
            Some(cause) => unwritable(path, cause).into_response().status(),
            None => StatusCode::BAD_REQUEST,
        };
        HttpError::new(status, format!("{error:#}"))
    })
}

/// Writes a response's body from a blocking thread, at the pace of its reader.
struct Pieces(mpsc::Sender<io::Result<Bytes>>);

impl Write for Pieces {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Ok(Bytes::copy_from_slice(piece))).map_err(|_| ErrorKind::BrokenPipe)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
