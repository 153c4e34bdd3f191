//! Bodies that are sent, and answers that are read as they come.

use std::{fs::File, io};

use anyhow::{Context, Result};
use bytes::{Bytes, BytesMut};
use futures_util::stream;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Frame, Incoming};
use indicatif::ProgressBar;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;

pub(super) const PIECE: usize = 256 << 10;

pub(super) type Outgoing = UnsyncBoxBody<Bytes, io::Error>;
/// An answer whose body has yet to come.
pub(super) type Unread = http::Response<Incoming>;

pub(super) fn whole(bytes: impl Into<Bytes>) -> Outgoing {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// The rest of a file, which advances `bar` as it is sent.
pub(super) fn of_file(file: File, bar: ProgressBar) -> Outgoing {
    let pieces = stream::try_unfold((tokio::fs::File::from_std(file), bar), async |(mut file, bar)| {
        let mut piece = BytesMut::with_capacity(PIECE);
        bar.inc(file.read_buf(&mut piece).await? as u64);
        io::Result::Ok((!piece.is_empty()).then(|| (Frame::data(piece.freeze()), (file, bar))))
    });
    StreamBody::new(pieces).boxed_unsync()
}

#[derive(Debug, thiserror::Error)]
#[error("the node ended its answer early")]
pub(super) struct Cut;

/// An answer of one JSON value a line.
pub(super) struct Lines {
    body: Incoming,
    unread: Vec<u8>,
}

impl Lines {
    pub(super) fn of(answer: Unread) -> Self {
        Self { body: answer.into_body(), unread: Vec::new() }
    }

    /// The caller knows the last line, so an end is an error.
    pub(super) async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                let line = self.unread.drain(..=end);
                return serde_json::from_slice(line.as_slice()).context("the answer is not a node's");
            }
            let frame = self.body.frame().await.ok_or(Cut)?;
            self.unread.extend(frame.context(Cut)?.into_data().unwrap_or_default());
        }
    }
}
