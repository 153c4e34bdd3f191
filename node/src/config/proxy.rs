//! Settings for the proxy.

use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SandboxProxy {}

impl SandboxProxy {
    pub(super) fn check(&self) -> Result<(), String> {
        Ok(())
    }
}

impl SandboxProxy {
    /// Applies variables, and makes paths absolute with `resolve(variable, configured)`.
    pub(super) fn resolve(
        &mut self,
        _resolve: impl Fn(&'static str, Option<std::path::PathBuf>) -> Option<std::path::PathBuf>,
    ) {
    }
}
