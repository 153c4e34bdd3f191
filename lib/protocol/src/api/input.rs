//! What a route takes: how a server reads it, within its limits, and how a client writes it.

use std::{collections::BTreeMap, time::Duration};

use axum_core::extract::{FromRequest, Request};
use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{ApiError, Result};

const LARGEST_BODY: usize = 1 << 20;
const BODY_PATIENCE: Duration = Duration::from_secs(30);

/// Options of E2B and AgentENV, by the feature that aenv lacks for them.
const FEATURES: [(&str, &str); 6] = [
    ("customExtensionParams", "extension hooks"),
    ("egressProxy", "SOCKS egress proxies"),
    ("extraBootArgs", "extra kernel boot arguments"),
    ("iam", "IAM workload identity"),
    ("rules", "header rules"),
    ("volumeMounts", "volumes"),
];

/// A kind of input in the route table.
pub trait Input {
    /// What a client gives.
    type Value: Serialize;
    /// Whether that goes in the query, and not in the body.
    const IS_QUERY: bool = true;
}

/// The route reads neither its query nor its body.
impl Input for () {
    type Value = ();
}

/// A JSON object. An empty body is an empty object. Unless it is `STRICT`, unknown fields are ignored.
pub struct Body<T, const STRICT: bool = true>(pub T);

impl<T: Serialize, const STRICT: bool> Input for Body<T, STRICT> {
    type Value = T;
    const IS_QUERY: bool = false;
}

impl<T: Serialize + DeserializeOwned, const STRICT: bool> Body<T, STRICT> {
    pub fn parse(body: &[u8]) -> Result<T> {
        let json = parse_json(body)?;
        let value = typed(&json)?;
        if STRICT {
            refuse_unknown(&json, &value)?;
        }
        Ok(value)
    }
}

impl<T: Serialize + DeserializeOwned, S: Sync, const STRICT: bool> FromRequest<S> for Body<T, STRICT> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        Self::parse(&read_body(request.into_body()).await?).map(Self)
    }
}

pub async fn read_body(body: axum_core::body::Body) -> Result<Bytes> {
    match tokio::time::timeout(BODY_PATIENCE, Limited::new(body, LARGEST_BODY).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is larger than 1 MiB"))
        }
        Ok(Err(error)) => Err(ApiError::invalid(format!("cannot read the body: {error}"))),
        Err(_) => Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive within 30 s")),
    }
}

pub fn parse_json(body: &[u8]) -> Result<Value> {
    let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii();
    serde_json::from_slice(if text.is_empty() { b"{}" } else { text })
        .map_err(|error| ApiError::invalid(format!("the body is not valid JSON: {error}")))
}

pub(super) fn typed<T: DeserializeOwned>(json: &Value) -> Result<T> {
    // serde would take the items of a list for the fields.
    if !json.is_object() {
        return Err(ApiError::invalid("the body is invalid: it must be an object"));
    }
    let invalid = |error| ApiError::invalid(format!("the body is invalid: {error}"));
    serde_path_to_error::deserialize(json)
        .map_err(|error| broken_rule(&error).unwrap_or_else(|| invalid(error)))
}

/// A type that checks a rule of its own words it so as to follow the field's name.
fn broken_rule(error: &serde_path_to_error::Error<impl ToString>) -> Option<ApiError> {
    let rule = error.inner().to_string();
    rule.starts_with("must ").then(|| ApiError::invalid(format!("{} {rule}", error.path())))
}

/// Refuses whatever was sent and is not in `read`, unless it asks for nothing.
pub(super) fn refuse_unknown(sent: &Value, read: &impl Serialize) -> Result<()> {
    compare("the body", sent, &serde_json::to_value(read).map_err(ApiError::internal)?)
}

fn compare(name: &str, sent: &Value, read: &Value) -> Result<()> {
    match (sent, read) {
        (Value::Object(sent), _) => sent.iter().try_for_each(|(name, sent)| match read.get(name) {
            Some(read) => compare(name, sent, read),
            None if asks_for_nothing(name, sent) => Ok(()),
            None => Err(unsupported(name)),
        }),
        (Value::Array(sent), Value::Array(read)) => {
            sent.iter().zip(read).try_for_each(|(sent, read)| compare(name, sent, read))
        }
        (Value::Array(_), _) => Err(ApiError::invalid(format!("{name} must be an object"))),
        _ => Ok(()),
    }
}

fn asks_for_nothing(option: &str, value: &Value) -> bool {
    match (option, value) {
        (_, Value::Null) => true,
        // Even an empty one says that traffic is not to go out directly.
        ("egressProxy", _) => false,
        ("iam", _) if *value == serde_json::json!({ "tokens": {} }) => true,
        _ => FEATURES.iter().any(|it| it.0 == option) && ["\"\"", "[]", "{}"].contains(&&*value.to_string()),
    }
}

/// Refuses a feature that aenv lacks, before the rest of the request is looked at.
pub(super) fn refuse_features(sent: &Value) -> Result<()> {
    let asked = FEATURES.iter().find(|(option, _)| !asks_for_nothing(option, &sent[option]));
    asked.map_or(Ok(()), |(option, _)| Err(unsupported(option)))
}

pub fn unsupported(option: &str) -> ApiError {
    ApiError::invalid(match FEATURES.iter().find(|it| it.0 == option) {
        Some((_, feature)) => format!("aenv does not support {feature}: leave out {option}"),
        None => format!("aenv does not support the option {option:?}, or this value of it"),
    })
}

pub fn bad_parameter(name: &str, text: &str) -> ApiError {
    ApiError::invalid(format!("the parameter {name} cannot be {text:?}"))
}

/// A query's parameters. Repeats are joined with commas, and an empty one counts as absent.
/// Unless it is `STRICT`, unknown ones are ignored.
pub struct Query<T, const STRICT: bool = true>(pub T);

queries! {
    pub struct NoParameters {}
}

impl<T: Serialize, const STRICT: bool> Input for Query<T, STRICT> {
    type Value = T;
}

impl<T: Serialize + DeserializeOwned, const STRICT: bool> Query<T, STRICT> {
    pub fn parse(query: Option<&str>) -> Result<T> {
        let mut sent = BTreeMap::<_, String>::new();
        for (name, value) in form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
            sent.entry(name)
                .and_modify(|list| list.extend([",", &value]))
                .or_insert_with(|| value.to_string());
        }
        let given = sent.iter().filter(|(_, value)| !value.is_empty());
        let given = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        let reader = serde_urlencoded::Deserializer::new(form_urlencoded::parse(given.as_bytes()));
        let value = serde_path_to_error::deserialize(reader).map_err(|error| {
            let name = error.path().to_string();
            broken_rule(&error).unwrap_or_else(|| bad_parameter(&name, sent.get(&*name).map_or("", |it| it)))
        })?;
        let known = serde_json::to_value(&value).map_err(ApiError::internal)?;
        match sent.keys().find(|name| STRICT && known.get(&***name).is_none()) {
            Some(name) => Err(ApiError::invalid(format!("aenv does not support the parameter {name:?}"))),
            None => Ok(value),
        }
    }
}

impl<T: Serialize + DeserializeOwned, S: Sync, const STRICT: bool> FromRequest<S> for Query<T, STRICT> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        Self::parse(request.uri().query()).map(Self)
    }
}

/// A query, and a body of bytes that streams.
pub struct Upload<T>(pub T, pub axum_core::body::Body);

impl<T: Serialize> Input for Upload<T> {
    type Value = T;
}

impl<T: Serialize + DeserializeOwned, S: Sync> FromRequest<S> for Upload<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        Ok(Self(Query::<T>::parse(request.uri().query())?, request.into_body()))
    }
}
