//! `GET /openapi.json`: a node's document, with what the gateway adds in `gateway/openapi.toml`.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use super::{ApiError, Front, call::Call};

pub(super) fn own() -> Value {
    toml::from_str(include_str!("../../openapi.toml")).expect("a test has read it")
}

impl Front {
    pub(super) async fn document(&self, call: &Call) -> Result<Response, ApiError> {
        // Made once, since anybody may ask for it.
        let made = self.document.get_or_try_init(async || {
            Ok::<_, ApiError>(extended(self.ask_any(&call.get("/openapi.json")).await?.success()?.json()))
        });
        Ok(Json(made.await?).into_response())
    }
}

fn extended(mut document: Value) -> Value {
    let mut own = own();
    let preface = own["info"]["description"].as_str().unwrap_or_default();
    let of_node = document["info"]["description"].as_str().unwrap_or_default();
    own["info"]["description"] =
        format!("{preface}\n\n{}", of_node.split_once("\n\n").map_or("", |it| it.1)).into();
    overlay(&mut document, own);
    let paths = document["paths"].as_object_mut().into_iter().flat_map(|paths| paths.values_mut());
    for operation in paths.filter_map(Value::as_object_mut).flat_map(|methods| methods.values_mut()) {
        operation["responses"]["503"] = json!({ "$ref": "#/components/responses/503" });
    }
    let upload = document.pointer_mut("/paths/~1aenv~1build-files~1{hash}/put/parameters");
    if let Some(parameters) = upload.and_then(Value::as_array_mut) {
        parameters.push(json!({ "$ref": "#/components/parameters/node" }));
    }
    document
}

fn overlay(base: &mut Value, top: Value) {
    match (base, top) {
        (Value::Object(base), Value::Object(top)) => {
            top.into_iter().for_each(|(key, value)| overlay(base.entry(key).or_insert(Value::Null), value));
        }
        (base, top) => *base = top,
    }
}
