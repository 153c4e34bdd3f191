//! Template builds.

use std::sync::Arc;

use crate::{api::Api, config::Settings, home::Home};

pub(crate) struct Builds {}

impl Builds {
    pub(crate) fn open(_home: &Home, _settings: &Settings) -> std::io::Result<Self> {
        Ok(Self {})
    }
}

/// Runs for as long as this node holds the journal.
pub(crate) async fn run(_api: Arc<Api>) {}
