//! One kept-alive connection to a node's API.

use std::net::SocketAddr;

use aenv_protocol::api::{
    API_KEY_HEADER, Extension, NewForks, NewSandbox, NewTimeout, ResumeOptions, SandboxOptions, Timeout,
    routes::{self, Given, Route},
};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{HeaderValue, header};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;

pub(crate) const API_KEY: &str = "benchmark";
/// Nothing expires during a run.
const LIFETIME: i64 = 86400;

pub(crate) struct Client(SendRequest<Full<Bytes>>);

/// An answer's body, which is parsed once the clock has stopped.
pub(crate) struct Answer(Bytes);

impl Answer {
    pub(crate) fn json(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&self.0)?)
    }

    /// The sandbox that was created, or a fork's first child.
    pub(crate) fn sandbox(&self) -> Result<String> {
        let json = self.json()?;
        let id = json["sandboxID"].as_str().or(json[0]["sandbox"]["sandboxID"].as_str());
        id.map(String::from).with_context(|| format!("no sandbox in {json}"))
    }
}

impl Client {
    pub(crate) async fn connect(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub(crate) async fn call<R: Route>(
        &mut self,
        _: R,
        segments: &[&str],
        given: &Given<R>,
    ) -> Result<Answer> {
        let mut request = routes::request::<R>(segments, given)?.map(Full::new);
        request.headers_mut().insert(header::HOST, HeaderValue::from_static("localhost"));
        request.headers_mut().insert(API_KEY_HEADER, HeaderValue::from_static(API_KEY));
        self.0.ready().await?;
        let (head, body) = self.0.send_request(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        ensure!(
            head.status.is_success(),
            "{:?}: {} {}",
            R::OPERATION,
            head.status,
            String::from_utf8_lossy(&body)
        );
        Ok(Answer(body))
    }

    pub(crate) async fn health(&mut self) -> Result<Answer> {
        self.call(routes::Health, &[], &()).await
    }

    pub(crate) async fn detail(&mut self, id: &str) -> Result<Answer> {
        self.call(routes::GetSandbox, &[id], &()).await
    }

    /// With labels and an environment, as a trainer's are. Ten numbers in a row share a `group`.
    pub(crate) async fn create(&mut self, number: usize) -> Result<Answer> {
        let labels = [
            ("run", "benchmark".into()),
            ("group", (number / 10).to_string()),
            ("rollout", number.to_string()),
        ];
        let options = SandboxOptions {
            timeout: Some(Timeout(LIFETIME)),
            metadata: Some(labels.map(|(key, value)| (key.into(), value)).into()),
            env_vars: Some([("TASK".into(), format!("task-{number}"))].into()),
            ..SandboxOptions::default()
        };
        self.call(routes::Create, &[], &NewSandbox { template_id: "base".into(), options }).await
    }

    pub(crate) async fn pause(&mut self, id: &str) -> Result<Answer> {
        self.call(routes::Pause, &[id], &<_>::default()).await
    }

    pub(crate) async fn resume(&mut self, id: &str) -> Result<Answer> {
        let options = ResumeOptions { timeout: Some(Extension(LIFETIME)), ..ResumeOptions::default() };
        self.call(routes::Resume, &[id], &options).await
    }

    pub(crate) async fn fork(&mut self, id: &str) -> Result<Answer> {
        self.call(routes::Fork, &[id], &NewForks { timeout: Some(Timeout(LIFETIME)), count: None }).await
    }

    pub(crate) async fn set_timeout(&mut self, id: &str) -> Result<Answer> {
        self.call(routes::SetTimeout, &[id], &NewTimeout { timeout: LIFETIME }).await
    }

    pub(crate) async fn kill(&mut self, id: &str) -> Result<Answer> {
        self.call(routes::Kill, &[id], &()).await
    }
}
