//! The HTTP API of nodes and gateways: E2B's control plane, and aenv's own routes beside it.
//!
//! [`routes`] is the one table. From it come a node's router, a gateway's routing, each client's
//! requests and the OpenAPI document, whose descriptions are the doc comments of these types.

/// Makes each item a body of JSON, with its names in camel case and without its absent fields.
macro_rules! bodies {
    ($($item:item)*) => {$(
        #[serde_with::skip_serializing_none]
        #[derive(Clone, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "camelCase")]
        $item
    )*};
}

/// The same for requests. [`Body`] refuses the fields that they do not name.
macro_rules! requests {
    ($($item:item)*) => {
        bodies!($(#[derive(Default)] #[serde(expecting = "an object")] #[schemars(deny_unknown_fields)] $item)*);
    };
}

/// Makes each item the parameters of a [`Query`].
macro_rules! queries {
    ($($item:item)*) => {$(
        #[derive(Clone, Default, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "camelCase")]
        $item
    )*};
}

mod builds;
mod error;
mod history;
mod idempotency;
mod images;
mod input;
mod nodes;
pub mod openapi;
pub mod reference;
mod reply;
pub mod routes;
mod sandboxes;
#[cfg(feature = "cluster")]
pub mod server;
mod templates;
#[cfg(test)]
mod tests;
mod values;

pub use self::{
    builds::*, error::*, history::*, idempotency::*, images::*, input::*, nodes::*, reply::*, sandboxes::*,
    templates::*, values::*,
};

/// Carries a client's key.
pub const API_KEY_HEADER: &str = "x-api-key";
/// On a gateway's answer, the node that gave it. On a request, the node that the client would like.
pub const NODE_HEADER: &str = "x-aenv-node";
/// On a gateway's list, the nodes that it could not ask.
pub const MISSING_NODES_HEADER: &str = "x-aenv-missing-nodes";
