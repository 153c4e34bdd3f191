//! A client's connection: its TLS, its version of HTTP, its limits, and closing it without losing a request.

use std::{convert::Infallible, error::Error, pin::Pin, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::{
    body::{Body, Incoming},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio_util::sync::CancellationToken;

use crate::{Socket, Tls, reset::reset, tls::Accepted};

/// Longer than the SDKs keep an idle connection, so that it is they who close it.
const IDLE: Duration = Duration::from_secs(610);
const LARGEST_HEAD: u32 = 128 << 10;
const MOST_STREAMS: u32 = 1024;
const STREAM_WINDOW: u32 = 256 << 10;
/// Room for every stream's window, so that a guest that reads nothing holds up no other.
const CONNECTION_WINDOW: u32 = MOST_STREAMS * STREAM_WINDOW;

/// Serves a connection to its end. `answer` gets each request, and whether it came over TLS.
///
/// Once `retiring` is cancelled, the client is told to go to a new connection. HTTP/1 can only say so in an
/// answer, so an idle one stays open: closing it could fail a request that is already on its way.
pub async fn serve<Answer, B>(
    socket: Socket,
    tls: Option<&Tls>,
    retiring: &CancellationToken,
    answer: impl Fn(Request<Incoming>, bool) -> Answer,
) where
    Answer: Future<Output = Result<Response<B>, Infallible>> + Send + 'static,
    B: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let (activity, asked) = (socket.activity.clone(), &CancellationToken::new());
    let closing = &activity.closing.clone();
    let Some(Accepted { stream, tls, http2 }) = greet(socket, tls, closing).await else { return };
    let (io, watched) = (TokioIo::new(stream), activity.clone());
    let stuck = watched.stuck(asked);
    let service = service_fn(move |request: Request<Incoming>| {
        asked.cancel();
        let (may_be_unread, busy) = (!request.body().is_end_stream(), activity.begin());
        let (answering, retiring) = (answer(request, tls), retiring.clone());
        async move {
            let Ok(mut response) = answering.await;
            // An unread body ends the connection. Untold, a client would put its next request on it.
            let is_last =
                retiring.is_cancelled() || may_be_unread && response.status() >= StatusCode::BAD_REQUEST;
            if is_last && !http2 && response.status() != StatusCode::SWITCHING_PROTOCOLS {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            let until_sent = move |error| {
                let _ = &busy;
                error
            };
            Ok::<_, Infallible>(response.map(|body| body.map_err(until_sent)))
        }
    });
    // A connection's error is its client's or its guest's, and has been shown to the other by closing it.
    if http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).keep_alive_interval(IDLE).max_header_list_size(LARGEST_HEAD);
        builder.max_concurrent_streams(MOST_STREAMS).initial_stream_window_size(STREAM_WINDOW);
        builder.initial_connection_window_size(CONNECTION_WINDOW);
        let mut connection = Box::pin(builder.serve_connection(io, service));
        // Keep-alive starts only after the client's preface, and so does a graceful shutdown.
        let leaving = async {
            if tokio::time::timeout(IDLE, asked.cancelled()).await.is_ok() {
                retiring.cancelled().await;
            }
        };
        let ended = tokio::select! {
            ended = closing.run_until_cancelled(connection.as_mut()) => ended.is_some(),
            () = leaving => false,
        };
        if !ended && asked.is_cancelled() {
            connection.as_mut().graceful_shutdown();
            tokio::select! {
                _ = connection => {}
                () = stuck => {}
            }
        }
    } else {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(LARGEST_HEAD as usize);
        let mut connection = builder.serve_connection(io, service).with_upgrades();
        let end = match closing.run_until_cancelled(&mut connection).await {
            Some(end) => end,
            None => {
                Pin::new(&mut connection).graceful_shutdown();
                tokio::select! {
                    end = &mut connection => end,
                    () = stuck => return,
                }
            }
        };
        // The service never fails, so an error on our side is a body's.
        if end.is_err_and(|error| error.is_user())
            && let Some(stream) = connection.into_parts().map(|parts| parts.io.into_inner())
        {
            reset(stream).await;
        }
    }
}

async fn greet(stream: Socket, tls: Option<&Tls>, closing: &CancellationToken) -> Option<Accepted> {
    let Some(tls) = tls else { return Some(stream.into()) };
    let accepting = tokio::time::timeout(IDLE, Box::pin(tls.accept(stream)));
    closing.run_until_cancelled(accepting).await?.ok()?.ok()
}
