//! Where the nodes are found.

use serde::Deserialize;

/// The table `[discovery]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Discovery {
    pub(crate) mode: Mode,
    /// The URLs of the nodes, in the static mode.
    pub(crate) nodes: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mode {
    #[default]
    Static,
}
