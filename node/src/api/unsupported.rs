//! Features of E2B and AgentENV that aenv lacks. Each is refused by name, with 400: a 404 would tell
//! an SDK that its sandbox is gone, and a 5xx would be retried.

use std::sync::Arc;

use aenv_protocol::rest::Other;
use axum::{
    Router,
    routing::{MethodRouter, any},
};
use serde_json::{Value, json};

use super::{Api, ApiError};

const VOLUMES: &str = "volumes";
const HOOKS: &str = "extension hooks";

const ROUTES: [(&str, &str); 5] = [
    ("/sandboxes/{id}/custom-extension-params", HOOKS),
    ("/secrets", "secrets"),
    ("/secrets/{*rest}", "secrets"),
    ("/volumes", VOLUMES),
    ("/volumes/{*rest}", VOLUMES),
];
const OPEN_ROUTE: &str = "/volumecontent/{*rest}";

const OPTIONS: [(&str, &str); 6] = [
    ("customExtensionParams", HOOKS),
    ("egressProxy", "SOCKS egress proxies"),
    ("extraBootArgs", "extra kernel boot arguments"),
    ("iam", "IAM workload identity"),
    ("rules", "header rules"),
    ("volumeMounts", VOLUMES),
];

pub(super) fn routes() -> Router<Arc<Api>> {
    ROUTES.into_iter().fold(Router::new(), |routes, (path, feature)| routes.route(path, refusal(feature)))
}

/// The routes that clients call without the API key.
pub(super) fn open_routes() -> Router<Arc<Api>> {
    Router::new().route(OPEN_ROUTE, refusal(VOLUMES))
}

pub(super) fn paths() -> impl Iterator<Item = &'static str> {
    ROUTES.into_iter().map(|(path, _)| path).chain([OPEN_ROUTE])
}

fn refusal(feature: &'static str) -> MethodRouter<Arc<Api>> {
    any(move || async move { ApiError::invalid(format!("aenv does not support {feature}")) })
}

pub(super) fn is_feature(option: &str) -> bool {
    OPTIONS.iter().any(|(name, _)| *name == option)
}

/// Refuses the options in `other` that ask for one of these features.
pub(super) fn refuse_features(other: &Other) -> Result<(), ApiError> {
    let asked = OPTIONS.into_iter().find(|(name, _)| other.get(*name).is_some_and(|value| asks(name, value)));
    asked.map_or(Ok(()), |(name, feature)| {
        Err(ApiError::invalid(format!("aenv does not support {feature}: leave out {name}")))
    })
}

fn asks(name: &str, value: &Value) -> bool {
    match name {
        "iam" if *value == json!({ "tokens": {} }) => false,
        _ => ![Value::Null, json!(""), json!([]), json!({})].contains(value),
    }
}
