//! The OpenAPI document. schemars makes its schemas of the types, and the route table gives its paths.

use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};

use super::{
    routes::{Access, GATEWAY_ONLY, Operation, REFUSED, Route},
    *,
};

const OF_NODE: &str = "One aenv node: E2B's API for sandboxes and templates, and aenv's own routes. The limits are this node's.";
const OF_GATEWAY: &str = "\
A cluster of aenv nodes behind a gateway: E2B's API for sandboxes and templates, and aenv's own routes. The limits are one node's.

An answer that one node gave names it in `X-Aenv-Node`. An answer that several gave names those that could not be asked in \
`X-Aenv-Missing-Nodes`. On a create, a build, a pull or an import, the request's `X-Aenv-Node` is the node to try first.";
const OF_BOTH: &str = "\
A request's head is at most 128 KiB, with up to 100 headers on HTTP/1. Its path and query together are under 64 KiB. \
A JSON body is at most 1 MiB, nests under 128 deep, and arrives within 30 s. An empty body is an empty object. A length counts \
the bytes of UTF-8.

The slash in a path's `aenv/name` may be escaped or not. An unknown option is refused, unless it is null. Replies may gain fields. \
The paths in `x-refused` belong to features that aenv lacks, and answer 400 to every method.";

const ERRORS: [(u16, &str); 12] = [
    (400, "The request is malformed, unsupported or past a limit"),
    (401, "The key or signature is missing or wrong"),
    (404, "What the request names does not exist"),
    (408, "The body did not arrive in time"),
    (
        409,
        "It is in the wrong state, this host cannot run it, or the Idempotency-Key was used for another request",
    ),
    (410, "Retention has dropped that position"),
    (411, "The request has no Content-Length"),
    (413, "The body is too large"),
    (
        429,
        "No node has room for another sandbox, or 1000 builds are waiting or building. Nothing was done: see Retry-After",
    ),
    (500, "The operation failed. The message names the step"),
    (
        503,
        "A node, a registry, the repository or the guest is not ready. Nothing was done, and a retry is safe",
    ),
    (507, "The host's disk is full"),
];

/// The limits that differ between nodes.
pub struct Limits {
    pub timeout_secs: u64,
    pub memory_mib: u64,
}

impl Limits {
    /// Those that a node's document states.
    pub fn of(document: &Value) -> Option<Self> {
        let most = |schema: &str| document["components"]["schemas"][schema]["maximum"].as_u64();
        Some(Self { timeout_secs: most("Timeout")?, memory_mib: most("MemoryMB")? })
    }
}

pub fn document(Limits { timeout_secs, memory_mib }: Limits, is_gateway: bool) -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
    let (requests, replies) = (settings.clone().into_generator(), settings.for_serialize().into_generator());
    let mut all = Document { is_gateway, requests, replies, paths: json!({}), operation: Value::Null };
    routes::describe(&mut all);
    let error = json!({ JSON: { "schema": all.replies.subschema_for::<ApiError>() } });
    let errors =
        ERRORS.map(|(status, text)| (status.to_string(), json!({ "description": text, "content": error })));
    let definitions = [all.replies, all.requests].into_iter().flat_map(|mut it| it.take_definitions(true));
    let mut schemas = Value::from_iter(definitions);
    for (name, most) in [("Timeout", timeout_secs), ("Extension", timeout_secs), ("MemoryMB", memory_mib)] {
        schemas[name]["maximum"] = most.into();
    }
    let description = format!("{}\n\n{OF_BOTH}", if is_gateway { OF_GATEWAY } else { OF_NODE });
    json!({
        "openapi": "3.1.0",
        "info": { "title": "aenv", "version": env!("CARGO_PKG_VERSION"), "description": description },
        "security": [{ "ApiKey": [] }],
        "paths": all.paths,
        "components": {
            "securitySchemes": { "ApiKey": { "type": "apiKey", "in": "header", "name": "X-API-Key" } },
            "responses": Value::from_iter(errors),
            "schemas": schemas,
        },
        "x-refused": REFUSED.map(|(path, ..)| path),
    })
}

pub(super) struct Document {
    is_gateway: bool,
    requests: SchemaGenerator,
    replies: SchemaGenerator,
    paths: Value,
    /// The one that is being described.
    operation: Value,
}

impl Document {
    pub(super) fn add<R: Route<Input: Describe, Reply: Describe>>(&mut self, summary: &str, errors: &[u16]) {
        let (row, is_gateway) = (R::OPERATION.row(), self.is_gateway);
        if GATEWAY_ONLY.contains(&R::OPERATION) && !is_gateway {
            return;
        }
        self.operation = json!({ "summary": summary.trim(), "parameters": [] });
        for name in row.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')) {
            let mut schema = match name {
                "sandboxID" => self.requests.subschema_for::<form::SandboxId>(),
                "hash" => self.requests.subschema_for::<form::FilesHash>(),
                "nodeID" => self.requests.subschema_for::<String>(),
                _ => self.requests.subschema_for::<form::Reference>(),
            }
            .to_value();
            if name == "buildID" {
                schema["description"] = "A build's UUID, or the template's ID for its latest".into();
            }
            self.parameter("path", name, true, schema);
        }
        if is_gateway && R::OPERATION == Operation::UploadFiles {
            let schema = json!({ "type": "string", "description": "The node that has the build" });
            self.parameter("query", "node", true, schema);
        }
        R::Input::describe(self);
        R::Reply::describe(self);
        let (has_path, has_body) = (row.path.contains('{'), self.operation.get("requestBody").is_some());
        let implied = [
            (400, has_path || has_body),
            (401, row.access == Access::Client),
            (404, has_path),
            (408, has_body),
            (413, has_body),
            (500, true),
            (503, is_gateway),
            (507, row.method != "GET"),
        ];
        implied.iter().filter(|it| it.1).map(|it| &it.0).chain(errors).for_each(|status| self.error(*status));
        if row.access == Access::Anybody {
            self.operation["security"] = json!([]);
        }
        self.paths[row.path][row.method.as_str().to_ascii_lowercase()] = self.operation.take();
    }

    fn parameter(&mut self, place: &str, name: &str, required: bool, mut schema: Value) {
        // A parameter is absent, and never null.
        let mut parameter = json!({ "in": place, "name": name, "required": required, "explode": false });
        let mut take = |key: &str| schema.as_object_mut()?.remove(key);
        if let Some(text) = take("description").filter(|it| it != "") {
            parameter["description"] = text;
        }
        if let Some(Value::Array(choices)) = take("anyOf") {
            choices[0].as_object().into_iter().flatten().for_each(|(key, it)| schema[key] = it.clone());
        } else if let Some(kind) = schema.pointer("/type/0").cloned() {
            schema["type"] = kind;
        }
        parameter["schema"] = schema;
        self.operation["parameters"].as_array_mut().expect("`add` made it").push(parameter);
    }

    fn error(&mut self, status: u16) {
        let link = json!({ "$ref": format!("#/components/responses/{status}") });
        self.operation["responses"][status.to_string()] = link;
    }

    fn reply<T: JsonSchema>(&mut self, status: u16, kind: &str) -> &mut Value {
        let reply = &mut self.operation["responses"][status.to_string()];
        *reply = json!({ "description": "Done", "content": { kind: { "schema": self.replies.subschema_for::<T>() } } });
        reply
    }
}

/// A kind of input or of reply, which adds what it implies to an operation.
pub(super) trait Describe {
    fn describe(to: &mut Document);
}

macro_rules! describe {
    ($($kind:ty, [$($generics:tt)*] => |$to:ident| $adding:expr;)*) => {$(
        impl<$($generics)*> Describe for $kind {
            fn describe($to: &mut Document) {
                $adding;
            }
        }
    )*};
}

describe! {
    (), [] => |_to| {};
    Query<T>, [T: JsonSchema] => |to| {
        let schema = T::json_schema(&mut to.requests).to_value();
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let required = schema["required"].as_array().is_some_and(|all| all.iter().any(|it| it == name));
            to.parameter("query", name, required, field.clone());
        }
        to.error(400)
    };
    Body<T>, [T: JsonSchema] => |to| {
        let required = T::json_schema(&mut to.requests).get("required").is_some();
        let content = json!({ JSON: { "schema": to.requests.subschema_for::<T>() } });
        to.operation["requestBody"] = json!({ "required": required, "content": content })
    };
    Keyed<T>, [T: JsonSchema] => |to| {
        Body::<T>::describe(to);
        let schema = json!({ "type": "string", "pattern": "^[!-~]+$", "maxLength": 255 });
        to.parameter("header", "Idempotency-Key", false, schema)
    };
    Upload<T>, [T: JsonSchema] => |to| {
        Query::<T>::describe(to);
        let content = json!({ "application/octet-stream": { "schema": { "type": "string", "format": "binary" } } });
        to.operation["requestBody"] = json!({ "required": true, "content": content })
    };
    Empty<STATUS>, [const STATUS: u16] => |to| {
        to.operation["responses"][STATUS.to_string()] = json!({ "description": "Done" })
    };
    Json<T, STATUS>, [T: JsonSchema, const STATUS: u16] => |to| to.reply::<T>(STATUS, JSON);
    Lines<T>, [T: JsonSchema] => |to| to.reply::<T>(200, JSON_LINES);
    Raw<Metrics>, [] => |to| to.reply::<String>(200, "text/plain");
    Connected, [] => |to| for status in [200, 201] { to.reply::<Sandbox>(status, JSON); };
    Created, [] => |to| {
        to.reply::<Sandbox>(201, JSON)["headers"] = json!({ SANDBOX_ID_HEADER: { "schema": { "type": "string" } } })
    };
    Page<T>, [T: JsonSchema] => |to| {
        let next = json!({ "schema": { "type": "string" }, "description": "The next page's `nextToken`, if there is one" });
        to.reply::<Vec<T>>(200, JSON)["headers"] = json!({ "X-Next-Token": next })
    };
    Raw<EventStream>, [] => |to| {
        let schema = match to.is_gateway {
            true => json!({ "type": "string", "description": "The ID of the last event that a gateway gave" }),
            false => json!({ "type": "integer", "minimum": 0, "description": "The position after which to start" }),
        };
        to.parameter("header", "Last-Event-ID", false, schema);
        to.reply::<String>(200, "text/event-stream")
    };
}
