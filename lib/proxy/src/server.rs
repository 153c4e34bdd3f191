//! A client's connection: its TLS, its version of HTTP, its limits, and closing it without losing a request.

use std::{
    convert::Infallible,
    error::Error,
    net::SocketAddr,
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper::{
    body::{Body, Incoming},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use crate::{Accepted, Tls, reset::reset};

/// Longer than the SDKs keep an idle connection, so that it is they who close it.
const IDLE: Duration = Duration::from_secs(610);
const LARGEST_HEAD: u32 = 128 << 10;
const MOST_STREAMS: u32 = 1024;
const STREAM_WINDOW: u32 = 256 << 10;
/// Room for every stream's window, so that a guest that reads nothing holds up no other.
const CONNECTION_WINDOW: u32 = MOST_STREAMS * STREAM_WINDOW;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// Gives `serve` each new connection, for as long as this is polled.
pub async fn accept(listener: &TcpListener, serve: impl Fn(TcpStream, SocketAddr)) {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => serve(stream, peer),
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

/// Serves a connection to its end. `answer` gets each request, and whether it came over TLS.
///
/// Once `closing` is cancelled, the connection closes as soon as it has answered what it was asked.
pub async fn serve<Answer, B>(
    stream: TcpStream,
    tls: Option<&Tls>,
    closing: &CancellationToken,
    answer: impl Fn(Request<Incoming>, bool) -> Answer,
) where
    Answer: Future<Output = Result<Response<B>, Infallible>> + Send + 'static,
    B: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    // Streamed frames are small, and must not wait for each other.
    let _ = stream.set_nodelay(true);
    let Some(Accepted { stream, tls, http2 }) = greet(stream, tls, closing).await else { return };
    let (io, asked) = (TokioIo::new(stream), &AtomicBool::new(false));
    let service = service_fn(move |request: Request<Incoming>| {
        asked.store(true, Ordering::Relaxed);
        let may_be_unread = !http2 && !request.body().is_end_stream();
        let answering = answer(request, tls);
        async move {
            let Ok(mut response) = answering.await;
            // An unread body ends the connection. Untold, a client would put its next request on it.
            if may_be_unread && response.status() >= StatusCode::BAD_REQUEST {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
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
        let unasked = async {
            tokio::time::sleep(IDLE).await;
            if asked.load(Ordering::Relaxed) {
                std::future::pending().await
            }
        };
        let ended = tokio::select! {
            ended = closing.run_until_cancelled(connection.as_mut()) => ended.is_some(),
            () = unasked => true,
        };
        if !ended && asked.load(Ordering::Relaxed) {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    } else {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(LARGEST_HEAD as usize);
        let mut connection = builder.serve_connection(io, service).with_upgrades();
        let end = match closing.run_until_cancelled(&mut connection).await {
            Some(end) => end,
            None => {
                Pin::new(&mut connection).graceful_shutdown();
                (&mut connection).await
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

async fn greet(stream: TcpStream, tls: Option<&Tls>, closing: &CancellationToken) -> Option<Accepted> {
    let Some(tls) = tls else { return Some(stream.into()) };
    let accepting = tokio::time::timeout(IDLE, Box::pin(tls.accept(stream)));
    closing.run_until_cancelled(accepting).await?.ok()?.ok()
}
