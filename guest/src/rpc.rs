//! Serves the three shapes of Connect call over HTTP, so that a method sees only messages.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use aenv_protocol::connect::{Code, Codec, Deframer, Error, Frame, MAX_MESSAGE_LEN, Message, end_frame};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use tokio::time::{Instant, timeout, timeout_at};

use crate::accounts::{Accounts, User};
use crate::agent::{Agent, blocking};
use crate::web::{self, HttpError, Request, RequestBody, Response, invalid};

const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);

/// What a method knows besides its request.
pub(crate) struct Call<S> {
    pub(crate) agent: Arc<Agent>,
    /// The state of its service.
    pub(crate) service: Arc<S>,
    /// Absent for the default user.
    pub(crate) username: Option<String>,
    pub(crate) deadline: Option<Instant>,
}

impl<S> Call<S> {
    fn new((agent, service): (Arc<Agent>, Arc<S>), headers: &HeaderMap) -> Result<Self, Error> {
        for name in ["content-encoding", "connect-content-encoding"] {
            if let Some(coding) = web::header(headers, name).filter(|coding| *coding != "identity") {
                let message = format!("unsupported {name} {coding:?}: send messages uncompressed");
                return Err(Error::new(Code::Unimplemented, message));
            }
        }
        let deadline =
            number(headers, "connect-timeout-ms")?.map(|ms| Instant::now() + Duration::from_millis(ms));
        Ok(Self { agent, service, username: username(headers)?, deadline })
    }

    /// Reads the accounts and finds the caller's. This blocks.
    pub(crate) fn user(&self) -> Result<(User, Accounts), Error> {
        self.agent.user(self.username.as_deref())
    }
}

/// A positive number of at most ten digits, as Connect allows. Zero counts as absent.
fn number(headers: &HeaderMap, name: &str) -> Result<Option<u64>, Error> {
    let Some(text) = web::header(headers, name) else {
        return Ok(None);
    };
    match text.parse::<u64>() {
        Ok(number) if text.len() <= 10 => Ok((number > 0).then_some(number)),
        _ => Err(invalid(format!("{name} must be a whole number of up to 10 digits, not {text:?}"))),
    }
}

fn username(headers: &HeaderMap) -> Result<Option<String>, Error> {
    // Another scheme is addressed to some proxy on the way, not to envd.
    let basic = web::header(headers, AUTHORIZATION)
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
    let Some((_, encoded)) = basic else {
        return Ok(None);
    };
    let decoded = BASE64_STANDARD.decode(encoded.trim()).map_err(|_| {
        Error::new(Code::Unauthenticated, "Authorization must be Basic, then \"<user>:\" in base64")
    })?;
    Ok(String::from_utf8_lossy(&decoded).split(':').next().map(str::to_owned))
}

/// The messages of a streamed request.
pub(crate) struct Inbound {
    codec: Codec,
    body: RequestBody,
    deframer: Deframer,
}

impl Inbound {
    fn new(codec: Codec, body: RequestBody) -> Self {
        Self { codec, body, deframer: Deframer::default() }
    }

    pub(crate) async fn next<M: Message>(&mut self) -> Result<Option<M>, Error> {
        loop {
            match self.deframer.next_frame()? {
                Some(Frame::Message(payload)) => return self.codec.decode(payload).map(Some),
                Some(Frame::End(_)) => return Err(invalid("a request cannot hold an end frame")),
                None => {}
            }
            match self.body.next().await? {
                Some(piece) => self.deframer.push(&piece),
                None if self.deframer.is_empty() => return Ok(None),
                None => return Err(invalid("the request ends inside a frame")),
            }
        }
    }
}

/// The messages of a streamed reply. The first must be ready at once, to precede any keepalive.
pub(crate) struct Outbound<M> {
    pub(crate) messages: BoxStream<'static, Result<M, Error>>,
    pub(crate) keepalive: M,
    /// [`Codec::frame`], or a faster way to the same bytes.
    pub(crate) frame: fn(Codec, &M) -> Result<Bytes, Error>,
}

pub(crate) async fn unary<S, In: Message, Out: Message>(
    state: (Arc<Agent>, Arc<S>),
    request: Request,
    method: impl AsyncFnOnce(Call<S>, In) -> Result<Out, Error>,
) -> Result<Response, HttpError> {
    let (head, body) = request.into_parts();
    let codec = codec(&head.headers, Codec::unary_content_type)?;
    let reply = async {
        let call = Call::new(state, &head.headers)?;
        let message = codec.decode(body.collect(MAX_MESSAGE_LEN).await?)?;
        codec.encode(&within(call.deadline, method(call, message)).await??)
    };
    Ok(match reply.await {
        Ok(reply) => web::respond(StatusCode::OK, codec.unary_content_type(), web::whole(reply)),
        Err(error) => web::json(web::status(error.code.http_status()), &error),
    })
}

/// As [`unary`], for a method that may block on a filesystem.
pub(crate) async fn unary_blocking<
    S: Send + Sync + 'static,
    In: Message + 'static,
    Out: Message + 'static,
>(
    state: (Arc<Agent>, Arc<S>),
    request: Request,
    method: fn(Call<S>, In) -> Result<Out, Error>,
) -> Result<Response, HttpError> {
    unary(state, request, move |call, message| blocking(move || method(call, message))).await
}

pub(crate) async fn client_stream<S, Out: Message>(
    state: (Arc<Agent>, Arc<S>),
    request: Request,
    method: impl AsyncFnOnce(Call<S>, Inbound) -> Result<Out, Error>,
) -> Result<Response, HttpError> {
    let (head, body) = request.into_parts();
    let codec = codec(&head.headers, Codec::stream_content_type)?;
    let reply = async {
        let call = Call::new(state, &head.headers)?;
        codec.frame(&within(call.deadline, method(call, Inbound::new(codec, body))).await??)
    };
    let frames = match reply.await {
        Ok(frame) => [frame, end_frame(Ok(()))].concat().into(),
        Err(error) => end_frame(Err(error)),
    };
    Ok(web::respond(StatusCode::OK, codec.stream_content_type(), web::whole(frames)))
}

pub(crate) async fn server_stream<S, In: Message, Out: Message + 'static>(
    state: (Arc<Agent>, Arc<S>),
    request: Request,
    method: impl AsyncFnOnce(Call<S>, In) -> Result<Outbound<Out>, Error>,
) -> Result<Response, HttpError> {
    let (head, body) = request.into_parts();
    let codec = codec(&head.headers, Codec::stream_content_type)?;
    let reply = async {
        let call = Call::new(state, &head.headers)?;
        let idle =
            number(&head.headers, "keepalive-ping-interval")?.map_or(DEFAULT_KEEPALIVE, Duration::from_secs);
        let mut inbound = Inbound::new(codec, body);
        let (Some(message), None) = (inbound.next().await?, inbound.next::<In>().await?) else {
            return Err(invalid("this method takes exactly one message"));
        };
        let deadline = call.deadline;
        let outbound = within(deadline, method(call, message)).await??;
        Ok(Reply { codec, outbound, idle, deadline })
    };
    let body = match reply.await {
        Ok(reply) => web::streamed(stream::unfold(Some(reply), async |reply| {
            let mut reply = reply?;
            Some(match reply.next_frame().await {
                Ok(Some(frame)) => (Ok(frame), Some(reply)),
                outcome => (Ok(end_frame(outcome.map(drop))), None),
            })
        })),
        Err(error) => web::whole(end_frame(Err(error))),
    };
    Ok(web::respond(StatusCode::OK, codec.stream_content_type(), body))
}

struct Reply<M> {
    codec: Codec,
    outbound: Outbound<M>,
    idle: Duration,
    deadline: Option<Instant>,
}

impl<M: Message> Reply<M> {
    async fn next_frame(&mut self) -> Result<Option<Bytes>, Error> {
        let deadline = self.deadline;
        // A process killed at its deadline must read as a timeout, whichever timer fired first. And
        // a message that is taken counts as sent, so none is taken after the deadline.
        let message = poll_fn(|context| match deadline {
            Some(deadline) if deadline <= Instant::now() => Poll::Ready(Some(Err(deadline_exceeded()))),
            _ => self.outbound.messages.poll_next_unpin(context),
        });
        let next = within(deadline, timeout(self.idle, message)).await?;
        match next {
            Ok(Some(message)) => (self.outbound.frame)(self.codec, &message?).map(Some),
            Ok(None) => Ok(None),
            Err(_idle) => self.codec.frame(&self.outbound.keepalive).map(Some),
        }
    }
}

fn codec(headers: &HeaderMap, content_type: fn(Codec) -> &'static str) -> Result<Codec, HttpError> {
    let sent = web::media_type(headers);
    let codecs = [Codec::Json, Codec::Proto];
    codecs.into_iter().find(|codec| content_type(*codec) == sent).ok_or_else(|| {
        let wanted = codecs.map(content_type).join(" or ");
        let message = format!("unsupported Content-Type {sent:?}: this method takes {wanted}");
        HttpError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message)
    })
}

async fn within<T>(deadline: Option<Instant>, work: impl Future<Output = T>) -> Result<T, Error> {
    match deadline {
        Some(deadline) => timeout_at(deadline, work).await.map_err(|_| deadline_exceeded()),
        None => Ok(work.await),
    }
}

fn deadline_exceeded() -> Error {
    Error::new(Code::DeadlineExceeded, "the call's timeout has passed")
}
