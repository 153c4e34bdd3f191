//! Settings for template builds.

use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Build {}

impl Build {
    pub(super) fn check(&self) -> Result<(), String> {
        Ok(())
    }
}
