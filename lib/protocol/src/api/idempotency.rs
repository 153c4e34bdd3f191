//! Requests that take an `Idempotency-Key`, and the text that their fingerprint is made of.
//!
//! Journals hold fingerprints, so that text can never change. It is made of the JSON as it was sent
//! and not of a request's type, which may therefore gain fields freely.

use axum_core::extract::{FromRequest, Request};
use http::HeaderMap;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{ApiError, Input, Result, input::*};

pub trait Idempotent: Serialize + DeserializeOwned {
    /// The fields that come first in the text, where a null counts as absent. The rest follow by name.
    const FIRST: &[&str] = &[];

    fn read(json: &Value) -> Result<Self> {
        typed(json)
    }

    fn canonical(json: &Value) -> String {
        canonical(json, Self::FIRST, |_, value| (!value.is_null()).then(|| value.to_string()))
    }
}

/// `write` gives the text of each field in `first`, or leaves it out.
pub(super) fn canonical(
    json: &Value,
    first: &[&str],
    write: impl Fn(&str, &Value) -> Option<String>,
) -> String {
    let rest = json.as_object().into_iter().flatten().filter(|(name, _)| !first.contains(&name.as_str()));
    let first = first.iter().filter_map(|name| Some((*name, write(name, &json[name])?)));
    let fields = first.chain(rest.map(|(name, value)| (name.as_str(), value.to_string())));
    let fields = Vec::from_iter(fields.map(|(name, text)| format!("{}:{text}", Value::from(name))));
    format!("{{{}}}", fields.join(","))
}

pub fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>> {
    let Some(key) = headers.get("idempotency-key") else { return Ok(None) };
    if !(1..=255).contains(&key.len()) || !key.as_bytes().iter().all(u8::is_ascii_graphic) {
        return Err(ApiError::invalid("Idempotency-Key must be 1 to 255 printable ASCII characters"));
    }
    Ok(key.to_str().ok().map(String::from))
}

/// An `Idempotency-Key`, with the path and the meaning of the body that it is bound to.
pub struct Key {
    pub key: String,
    pub request: String,
}

/// A JSON object that may come with a key.
pub struct Keyed<T> {
    body: T,
    unknown: Result<()>,
    pub key: Option<Key>,
}

impl<T: Idempotent> Keyed<T> {
    pub fn new(path: &str, headers: &HeaderMap, json: &Value) -> Result<Self> {
        let (body, request) = (T::read(json)?, || format!("[{},{}]", Value::from(path), T::canonical(json)));
        refuse_features(json)?;
        let key = idempotency_key(headers)?.map(|key| Key { key, request: request() });
        Ok(Self { unknown: refuse_unknown(json, &body), body, key })
    }

    /// Fails if it has an unknown option.
    pub fn body(&self) -> Result<&T> {
        self.unknown.clone().map(|()| &self.body)
    }

    /// For what is answered before an unknown option is refused.
    pub fn unchecked(&self) -> &T {
        &self.body
    }
}

impl<T: Serialize> Input for Keyed<T> {
    type Value = T;
    const IS_QUERY: bool = false;
}

impl<T: Idempotent, S: Sync> FromRequest<S> for Keyed<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let (head, body) = request.into_parts();
        Self::new(head.uri.path(), &head.headers, &parse_json(&read_body(body).await?)?)
    }
}
