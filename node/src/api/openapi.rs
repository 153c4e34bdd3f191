//! `GET /openapi.json`, from the hand-written files in `node/openapi/`.
//!
//! Handlers take their options out of maps, so no library could derive the document from their
//! types. The files are OpenAPI in TOML, with these short forms:
//!
//! | Where | Short form | Means |
//! |---|---|---|
//! | Schema | `"string"`, `"Name"`, `"[X]"`, `"X?"` | That type, that schema, a list, or also null |
//! | | `takes`, with `required` | A request's fields. The rest may be null or absent, and there are no others |
//! | | `gives`, with `optional` | A reply's fields. The rest are always there |
//! | | `extends` | Also the fields of that schema |
//! | Route | `parameters`, `headers` | Names in `head.toml`. Those in the path need no mention |
//! | | `body`, `replies` | Schemas, of JSON unless there is a `body_type` or `reply_type`. `""` is no body |
//! | | `errors` | Statuses beyond those that follow from the route's method, key, path and body |

use axum::{Json, extract::State};
use serde_json::{Map, Value, json};

use super::{ApiError, Shared, input::memory_range, unsupported};

const HEAD: &str = include_str!("../../openapi/head.toml");
const ROUTES: &str = include_str!("../../openapi/routes.toml");
const SCHEMAS: [&str; 2] =
    [include_str!("../../openapi/requests.toml"), include_str!("../../openapi/replies.toml")];
const JSON: &str = "application/json";

type Table = Map<String, Value>;

pub(super) async fn get(State(api): Shared) -> Result<Json<Value>, ApiError> {
    // Made once, since anybody may ask for it.
    let made = api.document.get_or_init(|| document(api.settings.orchestrator.max_sandbox_timeout_secs));
    made.as_ref().cloned().map(Json).map_err(ApiError::internal)
}

fn document(longest_timeout: u32) -> Result<Value, toml::de::Error> {
    let mut short = Table::new();
    for text in SCHEMAS {
        short.extend(toml::from_str::<Table>(text)?);
    }
    let schemas = Schemas(short);
    let mut document: Value = toml::from_str(HEAD)?;
    document["info"]["version"] = env!("CARGO_PKG_VERSION").into();
    document["x-refused"] = unsupported::paths().collect();

    let parts = &mut document["components"];
    parts["schemas"] = schemas.0.iter().map(|(name, short)| (name, schemas.expand(short))).collect();
    for (name, most) in
        [("Timeout", longest_timeout), ("Extension", longest_timeout), ("MemoryMB", *memory_range().end())]
    {
        parts["schemas"][name]["maximum"] = most.into();
    }
    for (_, it) in entries(&mut parts["responses"]) {
        *it = json!({ "description": it, "content": { JSON: { "schema": link("schemas", "Error") } } });
    }
    for (_, it) in entries(&mut parts["headers"]) {
        it["schema"] = schemas.expand(&it["schema"]);
    }
    for (key, it) in entries(&mut parts["parameters"]) {
        it["schema"] = schemas.expand(&it["schema"]);
        it["name"] = it["name"].as_str().unwrap_or(key).into();
    }
    for (route, short) in toml::from_str::<Table>(ROUTES)? {
        let (method, path) = route.split_once(' ').unwrap_or_default();
        document["paths"][path][method.to_ascii_lowercase()] = operation(&schemas, method, path, short);
    }
    Ok(document)
}

fn operation(schemas: &Schemas, method: &str, path: &str, mut short: Value) -> Value {
    let content = |kind: &str, schema| json!({ short[kind].as_str().unwrap_or(JSON): { "schema": schemas.expand(schema) } });
    let in_path = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let parameters: Vec<_> =
        in_path.chain(words(&short["parameters"])).map(|name| link("parameters", name)).collect();
    let has_body = short.get("body").is_some();
    let mut operation = json!({ "summary": short["summary"], "parameters": parameters });
    if has_body {
        let content = content("body_type", &short["body"]);
        let is_needed = short.get("body_type").is_some()
            || schemas.0.get(short["body"].as_str().unwrap_or_default()).unwrap_or(&short["body"])["required"]
                .is_array();
        operation["requestBody"] = json!({ "required": is_needed, "content": content });
    }

    let headers: Value = words(&short["headers"]).map(|name| (name, link("headers", name))).collect();
    for (status, schema) in short["replies"].as_object().into_iter().flatten() {
        let reply = &mut operation["responses"][status];
        *reply = json!({ "description": "Done", "headers": headers });
        if schema != "" {
            reply["content"] = content("reply_type", schema);
        }
    }
    let implied = [
        (400, has_body || !parameters.is_empty()),
        (401, short.get("security").is_none()),
        (404, path.contains('{')),
        (408, has_body),
        (413, has_body),
        (500, true),
        (507, method != "GET"),
    ];
    let stated = short["errors"].as_array().into_iter().flatten().filter_map(Value::as_u64);
    for status in implied.into_iter().filter_map(|(status, can)| can.then_some(status)).chain(stated) {
        operation["responses"][status.to_string()] = link("responses", &status.to_string());
    }
    if let Some(security) = short.get_mut("security") {
        operation["security"] = security.take();
    }
    operation
}

/// The named schemas, in their short forms.
struct Schemas(Table);

impl Schemas {
    fn expand(&self, short: &Value) -> Value {
        let table = match short {
            Value::String(word) => return named(word),
            Value::Array(list) => return list.iter().map(|it| self.expand(it)).collect(),
            Value::Object(table) => table,
            other => return other.clone(),
        };
        let mut schema = short["extends"].as_str().map_or(json!({}), |name| self.expand(&self.0[name]));
        let mut required: Vec<_> = words(&schema["required"]).map(String::from).collect();
        for (key, value) in table {
            match key.as_str() {
                "extends" | "required" | "optional" => {}
                "items" | "additionalProperties" | "oneOf" => schema[key] = self.expand(value),
                "takes" | "gives" => {
                    schema["type"] = "object".into();
                    let is_request = key == "takes";
                    if is_request {
                        schema["additionalProperties"] = false.into();
                    }
                    for (name, field) in value.as_object().into_iter().flatten() {
                        let is_in = |list: &str| words(&short[list]).any(|it| it == name);
                        let is_needed = if is_request { is_in("required") } else { !is_in("optional") };
                        let field = self.expand(field);
                        schema["properties"][name] =
                            if is_request && !is_needed { or_null(&field) } else { field };
                        required.extend(is_needed.then(|| name.clone()));
                    }
                }
                _ => schema[key] = value.clone(),
            }
        }
        if !required.is_empty() {
            schema["required"] = required.into();
        }
        schema
    }
}

fn named(word: &str) -> Value {
    if let Some(inner) = word.strip_suffix('?') {
        or_null(&named(inner))
    } else if let Some(item) = word.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        json!({ "type": "array", "items": named(item) })
    } else if word.starts_with(char::is_uppercase) {
        link("schemas", word)
    } else {
        json!({ "type": word })
    }
}

fn or_null(schema: &Value) -> Value {
    json!({ "anyOf": [schema, { "type": "null" }] })
}

fn link(kind: &str, name: &str) -> Value {
    json!({ "$ref": format!("#/components/{kind}/{name}") })
}

fn words(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn entries(table: &mut Value) -> impl Iterator<Item = (&String, &mut Value)> {
    table.as_object_mut().into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, sync::Arc};

    use axum::Router;

    use super::{
        super::{Api, keyed_routes, open_routes},
        *,
    };

    /// Clients do not see what a router calls a path's variables.
    fn route(method: &str, path: &str) -> String {
        let parts: Vec<_> = path.split('/').map(|it| if it.starts_with('{') { "{}" } else { it }).collect();
        format!("{} {}", method.to_ascii_uppercase(), parts.join("/"))
    }

    /// axum lists a router's routes only in its `Debug` form: first each one's methods, then each one's path.
    fn routed(router: &Router<Arc<Api>>) -> BTreeSet<String> {
        let shown = format!("{router:?}");
        let (methods, paths) = shown.split_once("fallback_router").unwrap().0.split_once("paths:").unwrap();
        let mut routes = BTreeSet::new();
        for entry in methods.split("RouteId(").skip(1) {
            let id = entry.split_once(')').unwrap().0;
            let path = paths.split_once(&format!("RouteId({id}): \"")).unwrap().1.split_once('"').unwrap().0;
            let allowed = entry.split_once("Bytes(b\"").map_or("*", |it| it.1.split_once('"').unwrap().0);
            routes.extend(allowed.split(',').filter(|it| *it != "HEAD").map(|method| route(method, path)));
        }
        routes
    }

    #[test]
    fn document_and_router_name_the_same_routes_and_agree_on_which_need_the_key() {
        let mut document = document(60).unwrap();
        let (mut keyed, mut open) = (routed(&keyed_routes()), routed(&open_routes()));
        for path in words(&document["x-refused"]) {
            assert!(keyed.remove(&route("*", path)) || open.remove(&route("*", path)), "{path}");
        }
        for (path, methods) in entries(&mut document["paths"]) {
            for (method, operation) in entries(methods) {
                let routes = if operation.get("security").is_some() { &mut open } else { &mut keyed };
                assert!(routes.remove(&route(method, path)), "{method} {path} is not routed so");
            }
        }
        assert!(keyed.is_empty() && open.is_empty(), "not in the document: {keyed:?} {open:?}");
    }

    #[test]
    fn every_link_in_the_document_leads_somewhere() {
        let document = document(60).unwrap();
        for rest in document.to_string().split("\"$ref\":\"#").skip(1) {
            let pointer = rest.split_once('"').unwrap().0;
            assert!(document.pointer(pointer).is_some(), "{pointer}");
        }
    }
}
