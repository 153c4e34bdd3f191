//! The Connect RPC protocol without its transport, for servers and clients alike.
//!
//! | | Request | Success | Failure |
//! |---|---|---|---|
//! | Unary | [`Codec::encode`] | 200, [`Codec::encode`] | [`Code::http_status`], an [`Error`] as JSON |
//! | Stream | [`Codec::frame`]s | 200, [`Codec::frame`]s, [`end_frame`] | the same, with the error in [`end_frame`] |
//!
//! A [`Deframer`] turns a streamed body back into [`Frame`]s. Messages are never compressed.

use bytes::{Buf, Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The largest message that a peer has to accept, in bytes.
pub const MAX_MESSAGE_LEN: usize = 64 << 20;

/// A frame starts with a flag byte and a big-endian 32-bit length.
const HEADER_LEN: usize = 5;
const FLAG_MESSAGE: u8 = 0;
const FLAG_END: u8 = 2;

/// A message that both codecs can carry, as all in [`crate::envd`] are.
pub trait Message: prost::Message + Default + Serialize + DeserializeOwned {}

impl<M: prost::Message + Default + Serialize + DeserializeOwned> Message for M {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// Protobuf's JSON mapping, which E2B's SDKs use.
    Json,
    Proto,
}

impl Codec {
    pub fn unary_content_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Proto => "application/proto",
        }
    }

    pub fn stream_content_type(self) -> &'static str {
        match self {
            Self::Json => "application/connect+json",
            Self::Proto => "application/connect+proto",
        }
    }

    /// Writes the body of a unary call.
    pub fn encode(self, message: &impl Message) -> Result<Bytes, Error> {
        self.append(message, Vec::new()).map(Bytes::from)
    }

    /// Reads the body of a unary call, or the payload of a [`Frame::Message`].
    pub fn decode<M: Message>(self, payload: Bytes) -> Result<M, Error> {
        match self {
            Self::Json => serde_json::from_slice(&payload).map_err(|e| e.to_string()),
            Self::Proto => M::decode(payload).map_err(|e| e.to_string()),
        }
        .map_err(|why| Error::new(Code::InvalidArgument, format!("malformed message: {why}")))
    }

    /// Writes one message of a stream.
    pub fn frame(self, message: &impl Message) -> Result<Bytes, Error> {
        let mut frame = Vec::with_capacity(message.encoded_len() * 4 / 3 + 64);
        frame.extend([0; HEADER_LEN]);
        let frame = self.append(message, frame)?;
        check_len(frame.len() - HEADER_LEN)?;
        Ok(seal(FLAG_MESSAGE, frame))
    }

    fn append(self, message: &impl Message, mut out: Vec<u8>) -> Result<Vec<u8>, Error> {
        match self {
            Self::Json => serde_json::to_writer(&mut out, message).map_err(|e| e.to_string()),
            Self::Proto => message.encode(&mut out).map_err(|e| e.to_string()),
        }
        .map_err(|why| Error::new(Code::Internal, format!("cannot encode a message: {why}")))?;
        Ok(out)
    }
}

/// Writes one message of a stream, whose `len` bytes the caller encodes in place.
pub fn frame_with(len: usize, encode: impl FnOnce(&mut [u8])) -> Result<Bytes, Error> {
    check_len(len)?;
    let mut frame = vec![0; HEADER_LEN + len];
    encode(&mut frame[HEADER_LEN..]);
    Ok(seal(FLAG_MESSAGE, frame))
}

/// Writes the frame that closes a reply stream. It is JSON whatever the codec.
pub fn end_frame(outcome: Result<(), Error>) -> Bytes {
    let mut frame = vec![0; HEADER_LEN];
    let end = EndOfStream { error: outcome.err() };
    serde_json::to_writer(&mut frame, &end).expect("strings always serialise");
    seal(FLAG_END, frame)
}

/// Fills in the header that `frame` has left room for.
fn seal(flag: u8, mut frame: Vec<u8>) -> Bytes {
    let len = u32::try_from(frame.len() - HEADER_LEN).expect("frames are far below 4 GiB");
    frame[0] = flag;
    frame[1..HEADER_LEN].copy_from_slice(&len.to_be_bytes());
    frame.into()
}

fn check_len(len: usize) -> Result<(), Error> {
    if len > MAX_MESSAGE_LEN {
        let message = format!("a message of {len} bytes is over the limit of {MAX_MESSAGE_LEN}");
        return Err(Error::new(Code::ResourceExhausted, message));
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
struct EndOfStream {
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Error>,
}

/// One unit of a streamed body.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A payload for [`Codec::decode`].
    Message(Bytes),
    /// The outcome of the call. A reply that stops without it was cut off.
    End(Result<(), Error>),
}

/// Reassembles frames from a body that arrives in arbitrary pieces.
#[derive(Debug, Default)]
pub struct Deframer {
    buffer: BytesMut,
}

impl Deframer {
    /// Adds the next piece of the body.
    pub fn push(&mut self, piece: &[u8]) {
        self.buffer.extend_from_slice(piece);
    }

    /// Takes the next whole frame, if there is one. An oversized frame fails on its header.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, Error> {
        let Some(&[flag, len @ ..]) = self.buffer.first_chunk::<HEADER_LEN>() else {
            return Ok(None);
        };
        if flag != FLAG_MESSAGE && flag != FLAG_END {
            let message = format!("unsupported frame flags {flag:#04x}: send uncompressed frames");
            return Err(Error::new(Code::InvalidArgument, message));
        }
        let len = u32::from_be_bytes(len) as usize;
        check_len(len)?;
        if self.buffer.len() < HEADER_LEN + len {
            return Ok(None);
        }
        self.buffer.advance(HEADER_LEN);
        let payload = self.buffer.split_to(len).freeze();
        if flag == FLAG_MESSAGE {
            return Ok(Some(Frame::Message(payload)));
        }
        let end: EndOfStream = serde_json::from_slice(&payload)
            .map_err(|e| Error::new(Code::InvalidArgument, format!("malformed end frame: {e}")))?;
        Ok(Some(Frame::End(end.error.map_or(Ok(()), Err))))
    }

    /// Whether every byte pushed has been taken. If not at the end of a body, it was cut off.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }
}

/// A failed call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    #[serde(default)]
    pub message: String,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

/// Connect's error codes, which mean what gRPC's do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Canceled,
    InvalidArgument,
    DeadlineExceeded,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    ResourceExhausted,
    FailedPrecondition,
    Aborted,
    OutOfRange,
    Unimplemented,
    Internal,
    Unavailable,
    DataLoss,
    Unauthenticated,
    #[serde(other)]
    Unknown,
}

impl Code {
    /// The HTTP status of a unary call that fails with this code.
    pub fn http_status(self) -> u16 {
        match self {
            Self::InvalidArgument | Self::FailedPrecondition | Self::OutOfRange => 400,
            Self::Unauthenticated => 401,
            Self::PermissionDenied => 403,
            Self::NotFound => 404,
            Self::AlreadyExists | Self::Aborted => 409,
            Self::ResourceExhausted => 429,
            Self::Canceled => 499,
            Self::Unknown | Self::Internal | Self::DataLoss => 500,
            Self::Unimplemented => 501,
            Self::Unavailable => 503,
            Self::DeadlineExceeded => 504,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::envd::process::process_event::EndEvent;

    fn killed() -> EndEvent {
        EndEvent { exit_code: -1, status: "x".into(), ..EndEvent::default() }
    }

    #[test]
    fn frames_have_the_bytes_that_e2b_clients_expect() {
        let json = Codec::Json.frame(&killed()).unwrap();
        assert_eq!(json, &b"\0\0\0\0\x1c{\"exitCode\":-1,\"status\":\"x\"}"[..]);
        let proto = Codec::Proto.frame(&killed()).unwrap();
        assert_eq!(proto, &b"\0\0\0\0\x05\x08\x01\x1a\x01x"[..]);
        assert_eq!(end_frame(Ok(())), &b"\x02\0\0\0\x02{}"[..]);
    }

    #[test]
    fn frames_survive_being_split_anywhere() {
        let error = Error::new(Code::NotFound, "gone");
        let message = Codec::Proto.frame(&killed()).unwrap();
        let body = [message.clone(), end_frame(Err(error.clone()))].concat();
        let expected = [Frame::Message(message.slice(HEADER_LEN..)), Frame::End(Err(error))];
        for size in 1..=body.len() {
            let (mut deframer, mut frames) = (Deframer::default(), Vec::new());
            for piece in body.chunks(size) {
                deframer.push(piece);
                frames.extend(std::iter::from_fn(|| deframer.next_frame().unwrap()));
            }
            assert_eq!(frames, expected);
            assert!(deframer.is_empty());
        }
    }

    #[test]
    fn an_oversized_or_compressed_frame_is_refused_on_its_header() {
        for (header, code) in
            [(b"\0\xff\0\0\0", Code::ResourceExhausted), (b"\x01\0\0\0\x09", Code::InvalidArgument)]
        {
            let mut deframer = Deframer::default();
            deframer.push(header);
            assert_eq!(deframer.next_frame().unwrap_err().code, code);
        }
    }
}
