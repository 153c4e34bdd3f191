//! A body that streams, and can be sent again for as long as it is small.
//!
//! Nothing waits for the body's end: a guest may answer each piece before the client sends the next.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;

const LARGEST: usize = 1 << 20;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Gives readers of one body. Once it is dropped, nothing more is kept.
pub struct Replay<B>(Arc<Mutex<Source<B>>>);

struct Source<B> {
    body: B,
    size: SizeHint,
    /// All that has been read, until that is too much or includes trailers.
    kept: Option<Vec<Bytes>>,
    read: usize,
    /// Only the newest reader may read, since a connection can outlive its answer.
    turn: u32,
}

impl<B: Body> Replay<B> {
    /// Reads nothing yet.
    pub fn new(body: B) -> Self {
        let size = body.size_hint();
        Self(Arc::new(Mutex::new(Source { body, size, kept: Some(Vec::new()), read: 0, turn: 0 })))
    }

    /// The body from its first byte, if that is still at hand.
    pub fn start(&self) -> Option<Reader<B>> {
        let mut source = self.0.lock();
        let again = source.kept.clone()?.into_iter();
        source.turn += 1;
        Some(Reader { source: self.0.clone(), again, turn: source.turn, size: source.size })
    }
}

/// The body of one attempt. It fails once the next has started.
pub struct Reader<B> {
    source: Arc<Mutex<Source<B>>>,
    again: std::vec::IntoIter<Bytes>,
    turn: u32,
    size: SizeHint,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for Reader<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(piece) = self.again.next() {
            return Poll::Ready(Some(Ok(Frame::data(piece))));
        }
        let source = &mut *self.source.lock();
        if source.turn != self.turn {
            return Poll::Ready(Some(Err("the request was sent again".into())));
        }
        let frame = ready!(Pin::new(&mut source.body).poll_frame(cx));
        if let Some(frame) = &frame {
            let piece = frame.as_ref().ok().and_then(Frame::data_ref);
            source.read = source.read.saturating_add(piece.map_or(0, Bytes::len));
            // Once the answer has been chosen, this reader is the only holder.
            let may_repeat = source.read <= LARGEST && Arc::strong_count(&self.source) > 1;
            match (piece, &mut source.kept) {
                (Some(piece), Some(kept)) if may_repeat => kept.push(piece.clone()),
                _ => source.kept = None,
            }
        }
        Poll::Ready(frame.map(|frame| frame.map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        self.again.len() == 0 && self.source.lock().body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.size
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::VecDeque, convert::Infallible};

    use http_body_util::BodyExt;

    use super::*;

    struct Pieces(VecDeque<Vec<u8>>);

    impl Body for Pieces {
        type Data = Bytes;
        type Error = Infallible;

        fn poll_frame(
            mut self: Pin<&mut Self>,
            _: &mut Context<'_>,
        ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
            Poll::Ready(self.0.pop_front().map(|piece| Ok(Frame::data(piece.into()))))
        }
    }

    fn pieces(pieces: Vec<Vec<u8>>) -> Replay<Pieces> {
        Replay::new(Pieces(pieces.into()))
    }

    #[tokio::test]
    async fn second_reader_gets_the_whole_body_and_the_first_no_more() {
        let replay = pieces(vec![b"ab".into(), b"cd".into()]);
        let mut first = replay.start().unwrap();
        first.frame().await.unwrap().unwrap();
        let second = replay.start().unwrap();
        assert!(first.frame().await.unwrap().is_err());
        assert_eq!(second.collect().await.unwrap().to_bytes(), "abcd");
    }

    #[tokio::test]
    async fn large_body_streams_whole_but_once() {
        let replay = pieces(vec![vec![0; LARGEST], vec![0]]);
        assert_eq!(replay.start().unwrap().collect().await.unwrap().to_bytes().len(), LARGEST + 1);
        assert!(replay.start().is_none());
    }
}
