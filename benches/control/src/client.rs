//! One kept-alive connection to a node's API.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Method, Request, header};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpStream;

pub(crate) const API_KEY: &str = "benchmark";
/// Nothing expires during a run.
const LIFETIME: &str = r#"{"timeout":86400}"#;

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

    async fn call(&mut self, method: Method, path: &str, body: impl Into<Bytes>) -> Result<Answer> {
        let request = Request::builder().method(&method).uri(path).header(header::HOST, "localhost");
        self.0.ready().await?;
        let request = request.header("x-api-key", API_KEY).body(Full::new(body.into()))?;
        let (head, body) = self.0.send_request(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        ensure!(
            head.status.is_success(),
            "{method} {path}: {} {}",
            head.status,
            String::from_utf8_lossy(&body)
        );
        Ok(Answer(body))
    }

    pub(crate) async fn get(&mut self, path: &str) -> Result<Answer> {
        self.call(Method::GET, path, "").await
    }

    pub(crate) async fn detail(&mut self, id: &str) -> Result<Answer> {
        self.get(&format!("/sandboxes/{id}")).await
    }

    /// With labels and an environment, as a trainer's are. Ten numbers in a row share a `group`.
    pub(crate) async fn create(&mut self, number: usize) -> Result<Answer> {
        let body = json!({
            "templateID": "base",
            "timeout": 86400,
            "metadata": { "run": "benchmark", "group": (number / 10).to_string(), "rollout": number.to_string() },
            "envVars": { "TASK": format!("task-{number}") },
        });
        self.call(Method::POST, "/v2/sandboxes", body.to_string()).await
    }

    pub(crate) async fn pause(&mut self, id: &str) -> Result<Answer> {
        self.call(Method::POST, &format!("/sandboxes/{id}/pause"), "").await
    }

    pub(crate) async fn resume(&mut self, id: &str) -> Result<Answer> {
        self.call(Method::POST, &format!("/sandboxes/{id}/resume"), LIFETIME).await
    }

    pub(crate) async fn fork(&mut self, id: &str) -> Result<Answer> {
        self.call(Method::POST, &format!("/sandboxes/{id}/fork"), LIFETIME).await
    }

    pub(crate) async fn set_timeout(&mut self, id: &str) -> Result<Answer> {
        self.call(Method::POST, &format!("/sandboxes/{id}/timeout"), LIFETIME).await
    }

    pub(crate) async fn kill(&mut self, id: &str) -> Result<Answer> {
        self.call(Method::DELETE, &format!("/sandboxes/{id}"), "").await
    }
}
