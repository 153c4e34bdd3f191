//! Settings for what is made ahead of a request.

use super::{ConfigError, parsed, within};

aenv_config::tables! {
    pub(crate) struct Pool {
        pub(crate) enabled: bool = true,
        /// How many entries a pool starts with, once there is demand for it.
        pub(crate) low_watermark: u32 = 2,
        /// The most networks, and the most sandboxes of all templates together.
        pub(crate) high_watermark: u32 = 64,
        /// How long an entry waits to be used.
        pub(crate) idle_secs: u32 = 120,
        pub(crate) sandbox: Switch,
        pub(crate) network: Switch,
        pub(crate) firecracker: Switch,
    }

    pub(crate) struct Switch {
        pub(crate) enabled: bool = true,
    }
}

impl Pool {
    pub(super) fn resolve(&mut self) -> Result<(), ConfigError> {
        self.enabled = parsed("AENV_POOL_ENABLED", "true or false")?.unwrap_or(self.enabled);
        Ok(())
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let Self { low_watermark: low, high_watermark: high, .. } = *self;
        within("pool.high_watermark", high, 0..=4096)?;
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
