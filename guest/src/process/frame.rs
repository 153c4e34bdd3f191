//! A process's events as frames.

use aenv_protocol::connect::{Codec, Error, frame_with};
use aenv_protocol::envd::process::StartResponse;
use aenv_protocol::envd::process::process_event::data_event::Output;
use aenv_protocol::envd::process::process_event::{DataEvent, Event};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;

const TAIL: &[u8] = br#""}}}"#;

/// Output in JSON is encoded straight into its frame. Serde would make a string of it, check that it is UTF-8, and
/// search it for characters to escape, which together cost more than the encoding.
pub(super) fn frame(codec: Codec, message: &StartResponse) -> Result<Bytes, Error> {
    let event = message.event.as_ref().and_then(|it| it.event.as_ref());
    let (Codec::Json, Some(Event::Data(DataEvent { output: Some(output) }))) = (codec, event) else {
        return codec.frame(message);
    };
    let (head, bytes): (&[u8], _) = match output {
        Output::Stdout(bytes) => (br#"{"event":{"data":{"stdout":""#, bytes),
        Output::Stderr(bytes) => (br#"{"event":{"data":{"stderr":""#, bytes),
        Output::Pty(bytes) => (br#"{"event":{"data":{"pty":""#, bytes),
    };
    let end = head.len() + bytes.len().div_ceil(3) * 4;
    frame_with(end + TAIL.len(), |payload| {
        payload[..head.len()].copy_from_slice(head);
        BASE64_STANDARD.encode_slice(bytes, &mut payload[head.len()..end]).expect("it has room");
        payload[end..].copy_from_slice(TAIL);
    })
}

#[cfg(test)]
mod tests {
    use aenv_protocol::envd::process::{ConnectResponse, ProcessEvent};

    use super::*;

    #[test]
    fn output_is_framed_as_either_method_s_message_would_be() {
        for label in [Output::Stdout, Output::Stderr, Output::Pty] {
            for len in [0, 1, 2, 3, 256] {
                let output = Some(label((0..=255).rev().take(len).collect()));
                let event = Some(ProcessEvent { event: Some(Event::Data(DataEvent { output })) });
                for codec in [Codec::Json, Codec::Proto] {
                    let message = StartResponse { event: event.clone() };
                    assert_eq!(frame(codec, &message), codec.frame(&message));
                    assert_eq!(
                        frame(codec, &message),
                        codec.frame(&ConnectResponse { event: event.clone() })
                    );
                }
            }
        }
    }
}
