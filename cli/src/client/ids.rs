//! The start of an ID stands for the whole, as long as only one starts so.

use aenv_protocol::api::{SandboxFilter, reference, routes};
use anyhow::{Result, bail, ensure};

use super::api::Api;

const WHOLE: usize = 32;
/// Shorter text may well be the name of a template that is gone.
const LEAST_OF_A_TEMPLATE: usize = 6;
const MOST_SHOWN: usize = 5;

fn is_prefix(text: &str) -> bool {
    (1..WHOLE).contains(&text.len()) && text.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
}

pub(super) async fn sandbox(api: &Api, text: &str) -> Result<String> {
    Ok(sandboxes(api, &[text.into()]).await?.remove(0))
}

/// One list serves them all.
pub(super) async fn sandboxes(api: &Api, texts: &[String]) -> Result<Vec<String>> {
    if !texts.iter().any(|text| is_prefix(text)) {
        return Ok(texts.into());
    }
    // An older node lists them all.
    let id_prefix = if let [only] = texts { Some(only.to_ascii_lowercase()) } else { None };
    let rows = api.list(routes::ListSandboxes, &SandboxFilter { id_prefix, ..<_>::default() }).await?;
    ensure_whole(api)?;
    texts.iter().map(|text| expand(text, rows.iter().map(|it| &*it.sandbox.sandbox_id))).collect()
}

/// A template or a snapshot. A name goes before an ID that starts with it.
pub(super) async fn template(api: &Api, text: &str) -> Result<String> {
    if !is_prefix(text) || text.len() < LEAST_OF_A_TEMPLATE {
        return Ok(text.into());
    }
    let templates = api.list(routes::ListTemplates, &<_>::default()).await?;
    let snapshots = api.list(routes::ListSnapshots, &<_>::default()).await?;
    ensure_whole(api)?;
    let mut names =
        templates.iter().flat_map(|it| &it.summary.names).chain(snapshots.iter().flat_map(|it| &it.names));
    if names.any(|name| reference::split(name).0.eq_ignore_ascii_case(text)) {
        return Ok(text.into());
    }
    let ids = templates.iter().map(|it| &*it.summary.alias.template_id);
    let ids = ids.chain(snapshots.iter().map(|it| &*it.snapshot_id));
    expand(text, ids.filter(|id| !id.contains('/')).map(|id| reference::split(id).0))
}

/// In a part of a list, a start may look unique that is not.
fn ensure_whole(api: &Api) -> Result<()> {
    ensure!(
        !api.has_missed_nodes.get(),
        "the start of an ID will not do while a node is away: give all of it"
    );
    Ok(())
}

/// What matches nothing is left as it is, for the node to refuse.
fn expand<'a>(text: &str, ids: impl Iterator<Item = &'a str>) -> Result<String> {
    let prefix = text.to_ascii_lowercase();
    let mut matches: Vec<_> = ids.filter(|id| is_prefix(text) && id.starts_with(&prefix)).collect();
    matches.sort_unstable();
    matches.dedup();
    match matches[..] {
        [] => Ok(text.into()),
        [only] => Ok(only.into()),
        _ => {
            let some = matches[..matches.len().min(MOST_SHOWN)].join(", ");
            bail!("{} IDs start with {text}, such as {some}: give more of it", matches.len())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefix_has_to_be_unique_and_an_empty_one_stands_for_nothing() {
        let whole = |text| expand(text, ["ab12", "ab34", "ab34"].into_iter());
        assert_eq!(["AB3", "ff", ""].map(|text| whole(text).unwrap()), ["ab34", "ff", ""]);
        assert!(whole("ab").unwrap_err().to_string().starts_with("2 IDs start with ab, such as ab12, ab34"));
        assert_eq!(expand("", ["ab12"].into_iter()).unwrap(), "");
    }
}
