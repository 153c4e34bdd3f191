//! Settings for template builds.

use aenv_statemachine::{BuildPolicy, Seconds};

aenv_config::tables! {
    pub(crate) struct Build {
        pub(crate) max_concurrent: u32 = BuildPolicy::default().max_concurrent,
        /// From a build's turn to its end.
        pub(crate) timeout_secs: u32 = BuildPolicy::default().timeout.0,
        pub(crate) ready_timeout_secs: u32 = 600,
        /// How long a build may wait for its client to start it.
        pub(crate) waiting_timeout_secs: u32 = BuildPolicy::default().waiting_timeout.0,
        pub(crate) cache_max_steps: u32 = 256,
        pub(crate) cache_max_mib: u32 = 50 << 10,
        /// How long an unused step or upload, and the record and log of an ended build, are kept.
        pub(crate) keep_secs: u32 = BuildPolicy::default().keep.0,
        /// All uploads together.
        pub(crate) files_max_mib: u32 = 20 << 10,
        /// Where clients reach this node, if their requests do not tell.
        pub(crate) public_url: Option<String>,
    }
}

impl Build {
    pub(crate) fn policy(&self) -> BuildPolicy {
        let [timeout, waiting_timeout, keep] =
            [self.timeout_secs, self.waiting_timeout_secs, self.keep_secs].map(Seconds);
        BuildPolicy { max_concurrent: self.max_concurrent, timeout, waiting_timeout, keep }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let positive = [
            ("max_concurrent", self.max_concurrent),
            ("timeout_secs", self.timeout_secs),
            ("ready_timeout_secs", self.ready_timeout_secs),
            ("waiting_timeout_secs", self.waiting_timeout_secs),
            ("keep_secs", self.keep_secs),
            ("files_max_mib", self.files_max_mib),
        ];
        if let Some((name, _)) = positive.into_iter().find(|(_, value)| *value == 0) {
            return Err(format!("[build] {name} must be at least 1"));
        }
        let is_usable = |url: &String| {
            let uri = url.parse::<http::Uri>();
            uri.is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none())
        };
        if !self.public_url.iter().all(is_usable) {
            return Err("[build] public_url must look like https://sandboxes.example.com".into());
        }
        Ok(())
    }
}
