//! `/files` and `/aenv/archive`: file contents in and out, of any size, in bounded memory.

mod archive;
mod compose;
mod download;
mod multipart;
mod query;
mod upload;

use std::sync::Arc;

use http::{Method, StatusCode};

use self::query::Query;
use crate::agent::{Agent, blocking};
use crate::identity::Identity;
use crate::web::{self, HttpError, Request, Response, bad_request};

type Result<T> = std::result::Result<T, HttpError>;

/// How much of a file is in memory at a time.
const CHUNK_LEN: usize = 256 << 10;
const MAX_COMPOSITION_LEN: usize = 4 << 20;

pub(crate) async fn get(agent: Arc<Agent>, identity: &Identity, request: Request) -> Result<Response> {
    let query = Query::authorize(&request, identity, "read")?;
    blocking(move || {
        let (user, _) = agent.user(query.username.as_deref())?;
        let path = query.path.ok_or_else(|| bad_request("name the file with ?path="))?;
        download::respond(&user.resolve(&path)?, request.headers())
    })
    .await
}

pub(crate) async fn post(agent: Arc<Agent>, identity: &Identity, request: Request) -> Result<Response> {
    let query = Query::authorize(&request, identity, "write")?;
    blocking(move || {
        let (user, _) = agent.user(query.username.as_deref())?;
        let written = upload::receive(request, query.path.as_deref(), query.mode()?, &user)?;
        Ok(web::json(StatusCode::OK, &written))
    })
    .await
}

pub(crate) async fn archive(agent: Arc<Agent>, request: Request) -> Result<Response> {
    let query = Query::parse(&request);
    blocking(move || {
        let (user, _) = agent.user(query.username.as_deref())?;
        let path = user.resolve(&query.path.ok_or_else(|| bad_request("name the directory with ?path="))?)?;
        match *request.method() {
            Method::GET => archive::send(path),
            _ => archive::receive(request.into_body(), &path, &user),
        }
    })
    .await
}

pub(crate) async fn compose(agent: Arc<Agent>, request: Request) -> Result<Response> {
    let body = request.into_body().collect(MAX_COMPOSITION_LEN).await?;
    blocking(move || Ok(web::json(StatusCode::OK, &compose::compose(&agent, &body)?))).await
}
