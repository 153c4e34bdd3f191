//! Settings for what is made ahead of a request.

use serde::Deserialize;

use super::{ConfigError, parsed};

const MOST_SPARES: u32 = 4096;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Pool {
    pub(crate) enabled: bool,
    /// How many entries a pool starts with, once there is demand for it.
    pub(crate) low_watermark: u32,
    /// The most networks, and the most sandboxes of all templates together.
    pub(crate) high_watermark: u32,
    /// How long an entry waits to be used.
    pub(crate) idle_secs: u32,
    pub(crate) sandbox: Switch,
    pub(crate) network: Switch,
    pub(crate) firecracker: Switch,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Switch {
    pub(crate) enabled: bool,
}

impl Default for Switch {
    fn default() -> Self {
        Self { enabled: true }
    }
}

impl Default for Pool {
    fn default() -> Self {
        let on = Switch::default;
        Self {
            enabled: true,
            low_watermark: 2,
            high_watermark: 64,
            idle_secs: 120,
            sandbox: on(),
            network: on(),
            firecracker: on(),
        }
    }
}

impl Pool {
    pub(super) fn resolve(&mut self) -> Result<(), ConfigError> {
        self.enabled = parsed("AENV_POOL_ENABLED", "true or false")?.unwrap_or(self.enabled);
        Ok(())
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let Self { low_watermark: low, high_watermark: high, .. } = *self;
        if high > MOST_SPARES {
            return Err(format!("pool.high_watermark is {high}, and must be 0 to {MOST_SPARES}"));
        }
        if low > high {
            return Err(format!(
                "pool.low_watermark is {low}, and must not exceed pool.high_watermark, {high}"
            ));
        }
        if self.idle_secs == 0 {
            return Err("pool.idle_secs is 0, and must be 1 or more".into());
        }
        Ok(())
    }
}
