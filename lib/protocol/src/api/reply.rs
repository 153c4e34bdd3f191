//! What a route gives: how a server writes it, and how a client or a gateway reads it.

use std::{convert::Infallible, fmt::Display, marker::PhantomData, str::FromStr};

use axum_core::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use http::{HeaderValue, StatusCode, header};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use serde_json::{Map, Value, value::RawValue};

use super::{ApiError, Result, Sandbox, bad_parameter};

pub const NEXT_TOKEN_HEADER: &str = "x-next-token";
pub const SANDBOX_ID_HEADER: &str = "x-agentenv-sandbox-id";
pub(super) const JSON: &str = "application/json";
pub(super) const JSON_LINES: &str = "application/x-ndjson";

/// A kind of reply that is read whole.
pub trait Reply {
    type Value: DeserializeOwned;

    fn read(body: &[u8]) -> serde_json::Result<Self::Value> {
        serde_json::from_slice(if body.is_empty() { b"null" } else { body })
    }
}

pub struct Json<T, const STATUS: u16 = 200>(pub T);

impl<T: DeserializeOwned, const STATUS: u16> Reply for Json<T, STATUS> {
    type Value = T;
}

impl<T: Serialize, const STATUS: u16> IntoResponse for Json<T, STATUS> {
    fn into_response(self) -> Response {
        let headers = [(header::CONTENT_TYPE, HeaderValue::from_static(JSON))];
        let json = serde_json::to_vec(&self.0).map_err(ApiError::internal);
        json.map(|json| (status(STATUS), headers, json)).into_response()
    }
}

pub struct Empty<const STATUS: u16 = 204>;

impl<const STATUS: u16> Reply for Empty<STATUS> {
    type Value = ();
}

impl<const STATUS: u16> IntoResponse for Empty<STATUS> {
    fn into_response(self) -> Response {
        // E2B's CLI takes an empty body of unstated length for broken JSON.
        (status(STATUS), (STATUS != 204).then_some([(header::CONTENT_LENGTH, "0")]), ()).into_response()
    }
}

fn status(code: u16) -> StatusCode {
    StatusCode::from_u16(code).expect("the route table has real statuses")
}

/// A new sandbox, whose ID is also in a header.
pub struct Created(pub Sandbox);

impl Reply for Created {
    type Value = Sandbox;
}

impl IntoResponse for Created {
    fn into_response(self) -> Response {
        ([(SANDBOX_ID_HEADER, self.0.sandbox_id.clone())], Json::<_, 201>(self.0)).into_response()
    }
}

/// A sandbox that runs: 201 if it had to be resumed, and else 200.
pub struct Connected {
    pub sandbox: Sandbox,
    pub resumed: bool,
}

impl Reply for Connected {
    type Value = Sandbox;
}

impl IntoResponse for Connected {
    fn into_response(self) -> Response {
        (status(if self.resumed { 201 } else { 200 }), Json::<_>(self.sandbox)).into_response()
    }
}

/// Part of a list. A cursor is a row's creation, in Unix milliseconds, and its ID. So it stays valid
/// whatever is added or deleted, and means the same on every node.
pub struct Page<T> {
    pub rows: Vec<T>,
    pub next: Option<String>,
}

impl<T> Page<T> {
    /// The first `limit` rows, with the last one's cursor if more follow here or, with `has_more`, elsewhere.
    pub fn of(
        rows: impl IntoIterator<Item = ((u64, impl Display), T)>,
        limit: usize,
        has_more: bool,
    ) -> Self {
        let mut all = rows.into_iter();
        let (cursors, rows): (Vec<_>, _) = all.by_ref().take(limit).unzip();
        let next = cursors.last().filter(|_| has_more || all.next().is_some()).map(write_cursor);
        Self { rows, next }
    }
}

pub fn write_cursor((at, id): &(u64, impl Display)) -> String {
    format!("{at}-{id}")
}

pub fn parse_cursor<Id: FromStr>(token: &Option<String>) -> Result<Option<(u64, Id)>> {
    let Some(text) = token else { return Ok(None) };
    let cursor = text.split_once('-').and_then(|(at, id)| at.parse().ok().zip(id.parse().ok()));
    cursor.map(Some).ok_or_else(|| bad_parameter("nextToken", text))
}

impl<T: DeserializeOwned> Reply for Page<T> {
    type Value = Vec<T>;
}

impl<T: Serialize> IntoResponse for Page<T> {
    fn into_response(self) -> Response {
        (self.next.map(|next| [(NEXT_TOKEN_HEADER, next)]), Json::<_>(self.rows)).into_response()
    }
}

/// A reply that streams, or is not JSON. `Kind` says what it holds.
pub struct Raw<Kind>(pub Response, PhantomData<Kind>);
/// One `T` of JSON a line.
pub type Lines<T> = Raw<Vec<T>>;
/// Server-sent events, which go on after a `Last-Event-ID`.
pub struct EventStream;
/// Prometheus's text format.
pub struct Metrics;

impl<Kind> Raw<Kind> {
    pub fn new(reply: impl IntoResponse) -> Self {
        Self(reply.into_response(), PhantomData)
    }
}

impl<T: Serialize> Lines<T> {
    pub fn of(lines: impl Stream<Item = T> + Send + 'static) -> Self {
        let lines =
            lines.map(|line| Ok::<_, Infallible>(serde_json::to_string(&line).unwrap_or_default() + "\n"));
        Self::new(([(header::CONTENT_TYPE, JSON_LINES)], axum_core::body::Body::from_stream(lines)))
    }
}

impl<Kind> IntoResponse for Raw<Kind> {
    fn into_response(self) -> Response {
        self.0
    }
}

/// A value that is written again as it was read, so that a gateway passes on the fields of a newer node.
#[derive(Clone, derive_more::Deref, JsonSchema)]
#[schemars(transparent, inline, description = "")]
pub struct Verbatim<T> {
    #[deref]
    value: T,
    #[schemars(skip)]
    json: Option<Box<RawValue>>,
}

impl<T: Serialize> Verbatim<T> {
    /// Only the fields that `change` changes are written anew.
    pub fn edit(&mut self, change: impl FnOnce(&mut T)) {
        let fields = |json: serde_json::Result<String>| -> Map<String, Value> {
            json.and_then(|json| serde_json::from_str(&json)).unwrap_or_default()
        };
        let (mut all, before) =
            (fields(serde_json::to_string(self)), fields(serde_json::to_string(&self.value)));
        change(&mut self.value);
        let after = fields(serde_json::to_string(&self.value));
        all.retain(|name, _| after.contains_key(name) || !before.contains_key(name));
        all.extend(after.into_iter().filter(|(name, value)| before.get(name) != Some(value)));
        self.json = serde_json::value::to_raw_value(&all).ok();
    }
}

impl<T> From<T> for Verbatim<T> {
    fn from(value: T) -> Self {
        Self { value, json: None }
    }
}

impl<T: Serialize> Serialize for Verbatim<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match &self.json {
            Some(json) => json.serialize(to),
            None => self.value.serialize(to),
        }
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Verbatim<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(from)?;
        let value = serde_json::from_str(json.get()).map_err(serde::de::Error::custom)?;
        Ok(Self { value, json: Some(json) })
    }
}
