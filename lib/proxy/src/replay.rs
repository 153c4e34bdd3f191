//! A body that streams, and can be sent again for as long as it is small, or else fits its spool.
//!
//! Nothing waits for the body's end: a guest may answer each piece before the client sends the next.

use std::{
    io,
    path::Path,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::spool::{self, Spool};

/// The most that is kept in memory.
const LARGEST: usize = 1 << 20;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Gives readers of one body. Once it is dropped, nothing more is kept.
pub struct Replay<B>(Arc<Mutex<Source<B>>>);

struct Source<B> {
    body: B,
    size: SizeHint,
    /// All that has been read, until that is too much or includes trailers.
    kept: Option<Kept>,
    /// Only the newest reader may read, since a connection can outlive its answer.
    turn: u32,
}

/// The spool's bytes, and then the pieces.
#[derive(Default)]
struct Kept {
    spool: Option<Spool>,
    pieces: Vec<Bytes>,
    piece_bytes: usize,
    /// The pieces on their way to the spool. No more is read meanwhile.
    spooling: Option<JoinHandle<io::Result<Spool>>>,
}

impl Kept {
    /// Returns whether everything is still kept.
    fn push(&mut self, piece: &Bytes) -> bool {
        self.pieces.push(piece.clone());
        self.piece_bytes += piece.len();
        if self.piece_bytes > LARGEST {
            self.spooling = self.spool.clone().map(|spool| spool.append(self.pieces.clone()));
        }
        self.piece_bytes <= LARGEST || self.spooling.is_some()
    }

    /// The same.
    fn poll_spooled(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        let Some(spooling) = &mut self.spooling else { return Poll::Ready(true) };
        let Ok(Ok(spool)) = ready!(Pin::new(spooling).poll(cx)) else { return Poll::Ready(false) };
        *self = Self { spool: Some(spool), ..Self::default() };
        Poll::Ready(true)
    }
}

impl<B: Body> Replay<B> {
    /// Reads nothing yet.
    pub fn new(body: B) -> Self {
        Self::with(body, None)
    }

    /// The same, but what is too much for memory goes to a file in `dir`.
    pub fn spooled(body: B, dir: Arc<Path>) -> Self {
        let may_fit = body.size_hint().lower() <= spool::LARGEST;
        Self::with(body, may_fit.then(|| Spool::new(dir)))
    }

    fn with(body: B, spool: Option<Spool>) -> Self {
        let (size, kept) = (body.size_hint(), Some(Kept { spool, ..Kept::default() }));
        Self(Arc::new(Mutex::new(Source { body, size, kept, turn: 0 })))
    }

    /// The body from its first byte, if that is still at hand.
    pub fn start(&self) -> Option<Reader<B>> {
        let mut source = self.0.lock();
        let Kept { spool, pieces, .. } = source.kept.as_ref()?;
        let spooled = spool.clone().filter(|it| it.length > 0).map(|it| Spooled(it, 0, None));
        let again = pieces.clone().into_iter();
        source.turn += 1;
        Some(Reader { source: self.0.clone(), spooled, again, turn: source.turn, size: source.size })
    }
}

/// The body of one attempt. It fails once the next has started.
pub struct Reader<B> {
    source: Arc<Mutex<Source<B>>>,
    spooled: Option<Spooled>,
    again: std::vec::IntoIter<Bytes>,
    turn: u32,
    size: SizeHint,
}

/// A spool that has not been read to its end, how far it has, and the read under way.
struct Spooled(Spool, u64, Option<JoinHandle<io::Result<Bytes>>>);

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for Reader<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(Spooled(spool, offset, reading)) = &mut self.spooled {
            let piece = ready!(Pin::new(reading.get_or_insert_with(|| spool.clone().read(*offset))).poll(cx));
            *reading = None;
            let piece = piece??;
            *offset += piece.len() as u64;
            self.spooled.take_if(|Spooled(spool, offset, _)| *offset == spool.length);
            return Poll::Ready(Some(Ok(Frame::data(piece))));
        }
        if let Some(piece) = self.again.next() {
            return Poll::Ready(Some(Ok(Frame::data(piece))));
        }
        let source = &mut *self.source.lock();
        if source.turn != self.turn {
            return Poll::Ready(Some(Err("the request was sent again".into())));
        }
        if let Some(kept) = &mut source.kept
            && !ready!(kept.poll_spooled(cx))
        {
            source.kept = None;
        }
        let frame = ready!(Pin::new(&mut source.body).poll_frame(cx));
        if let Some(frame) = &frame {
            // Once the answer has been chosen, this reader is the only holder.
            let may_repeat = Arc::strong_count(&self.source) > 1;
            let piece = frame.as_ref().ok().and_then(Frame::data_ref).filter(|_| may_repeat);
            source.kept.take_if(|kept| !piece.is_some_and(|piece| kept.push(piece)));
        }
        Poll::Ready(frame.map(|frame| frame.map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        self.spooled.is_none() && self.again.len() == 0 && self.source.lock().body.is_end_stream()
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
    async fn spooled_body_is_whole_wherever_its_readers_stop() {
        let all = Vec::from_iter((0..8).map(|n| vec![n; LARGEST * 2 / 5]));
        let replay = Replay::spooled(Pieces(all.clone().into()), std::env::temp_dir().into());
        for frames in 0..12 {
            let mut reader = replay.start().unwrap();
            for _ in 0..frames {
                reader.frame().await.transpose().unwrap();
            }
        }
        for _ in 0..2 {
            assert!(replay.start().unwrap().collect().await.unwrap().to_bytes() == all.concat());
        }
    }

    #[tokio::test]
    async fn body_that_cannot_be_spooled_streams_whole_but_once() {
        let gone = tempfile::tempdir().unwrap().path().into();
        let replay = Replay::spooled(Pieces(vec![vec![0; LARGEST]; 3].into()), gone);
        assert_eq!(replay.start().unwrap().collect().await.unwrap().to_bytes().len(), 3 * LARGEST);
        assert!(replay.start().is_none());
    }

    #[tokio::test]
    async fn large_body_streams_whole_but_once() {
        let replay = pieces(vec![vec![0; LARGEST], vec![0]]);
        assert_eq!(replay.start().unwrap().collect().await.unwrap().to_bytes().len(), LARGEST + 1);
        assert!(replay.start().is_none());
    }
}
