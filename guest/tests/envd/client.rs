//! An HTTP and Connect client that opens a connection for each request.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::time::Duration;

use aenv_protocol::connect::{Codec, Deframer, Error, Frame, Message};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::Response;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

/// Turns a hang into a failure.
pub(crate) async fn eventually<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), work).await.expect("the agent never answered")
}

#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) address: SocketAddr,
    pub(crate) codec: Codec,
    headers: Vec<(&'static str, String)>,
}

impl Client {
    pub(crate) fn new(address: SocketAddr, codec: Codec) -> Self {
        Self { address, codec, headers: Vec::new() }
    }

    pub(crate) fn with(&self, header: &'static str, value: &str) -> Self {
        let mut client = self.without(header);
        client.headers.push((header, value.into()));
        client
    }

    pub(crate) fn without(&self, header: &str) -> Self {
        let mut client = self.clone();
        client.headers.retain(|(name, _)| *name != header);
        client
    }

    pub(crate) fn as_user(&self, user: &str) -> Self {
        self.with("authorization", &format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:"))))
    }

    pub(crate) async fn send(
        &self,
        method: &str,
        path: &str,
        body: impl Body<Data = Bytes, Error = Infallible> + Send + 'static,
    ) -> Response<Incoming> {
        let stream = TcpStream::connect(self.address).await.unwrap();
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        let mut request = http::Request::builder().method(method).uri(path);
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        eventually(sender.send_request(request.body(body).unwrap())).await.unwrap()
    }

    pub(crate) async fn fetch(&self, method: &str, path: &str, body: impl Into<Bytes>) -> Response<Bytes> {
        let (head, body) = self.send(method, path, Full::new(body.into())).await.into_parts();
        Response::from_parts(head, eventually(body.collect()).await.unwrap().to_bytes())
    }

    pub(crate) async fn get(&self, path: &str) -> Response<Bytes> {
        self.fetch("GET", path, "").await
    }

    pub(crate) async fn post(&self, path: &str, body: impl Into<Bytes>) -> Response<Bytes> {
        self.fetch("POST", path, body).await
    }

    pub(crate) async fn unary<Out: Message>(&self, path: &str, request: impl Message) -> Result<Out, Error> {
        let content_type = self.codec.unary_content_type();
        let reply =
            self.with("content-type", content_type).post(path, self.codec.encode(&request).unwrap()).await;
        if reply.status() == 200 {
            assert_eq!(reply.headers()["content-type"], content_type);
            return Ok(self.codec.decode(reply.into_body()).unwrap());
        }
        let error: Error = serde_json::from_slice(reply.body()).unwrap();
        assert_eq!(reply.status(), error.code.http_status());
        Err(error)
    }

    pub(crate) async fn stream<Out: Message>(&self, path: &str, request: impl Message) -> Replies<Out> {
        self.stream_body(path, Full::new(self.codec.frame(&request).unwrap())).await
    }

    pub(crate) async fn stream_body<Out: Message>(
        &self,
        path: &str,
        body: impl Body<Data = Bytes, Error = Infallible> + Send + 'static,
    ) -> Replies<Out> {
        let content_type = self.codec.stream_content_type();
        let reply = self.with("content-type", content_type).send("POST", path, body).await;
        assert_eq!(reply.status(), 200);
        assert_eq!(reply.headers()["content-type"], content_type);
        Replies {
            body: reply.into_body(),
            codec: self.codec,
            deframer: Deframer::default(),
            message: PhantomData,
        }
    }
}

pub(crate) struct Replies<M> {
    pub(crate) body: Incoming,
    codec: Codec,
    deframer: Deframer,
    message: PhantomData<M>,
}

impl<M: Message> Replies<M> {
    /// `Ok(None)` is a successful end frame.
    pub(crate) async fn next(&mut self) -> Result<Option<M>, Error> {
        loop {
            match self.deframer.next_frame().unwrap() {
                Some(Frame::Message(payload)) => return Ok(Some(self.codec.decode(payload).unwrap())),
                Some(Frame::End(outcome)) => return outcome.map(|()| None),
                None => {
                    let frame = eventually(self.body.frame()).await.expect("no end frame");
                    self.deframer.push(&frame.unwrap().into_data().unwrap());
                }
            }
        }
    }
}

pub(crate) fn json(response: &Response<Bytes>) -> serde_json::Value {
    serde_json::from_slice(response.body()).unwrap()
}
