//! `--metadata`: the labels that a sandbox is started with, and found by.

use std::collections::BTreeMap;

use aenv_protocol::api::{SandboxFilter, routes::escape};
use clap::Args;

#[derive(Args)]
pub(crate) struct Metadata {
    /// A label of the sandbox. Repeat it for each
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("it must be KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

impl Metadata {
    pub(super) fn into_map(self) -> Option<BTreeMap<String, String>> {
        Some(BTreeMap::from_iter(self.metadata)).filter(|map| !map.is_empty())
    }

    /// Lists only the sandboxes with all of them. E2B escapes each word twice before the query does.
    pub(super) fn filter(&self) -> SandboxFilter {
        let twice = |word| escape(&escape(word));
        let pairs = Vec::from_iter(self.metadata.iter().map(|(key, value)| twice(key) + "=" + &twice(value)));
        SandboxFilter { metadata: (!pairs.is_empty()).then(|| pairs.join("&")), ..SandboxFilter::default() }
    }
}
