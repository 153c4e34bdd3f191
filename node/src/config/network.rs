//! Settings for guests' ways out.

use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Network {}

impl Network {
    pub(super) fn check(&self) -> Result<(), String> {
        Ok(())
    }
}
