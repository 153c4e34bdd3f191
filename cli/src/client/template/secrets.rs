//! `aenv build --secret`.

use std::env;

use aenv_protocol::api::LARGEST_SECRET;
use anyhow::{Context, Result, bail, ensure};

use super::files::read_start;

/// Reads `id=ID,src=FILE` or `id=ID,env=NAME`. With an ID alone it is the variable of that name if
/// there is one, and else the file.
pub(super) fn read(option: &str) -> Result<(String, Vec<u8>)> {
    let (mut id, mut source, mut env, mut kind) = (None, None, None, None);
    for field in option.split(',') {
        match field.split_once('=') {
            Some(("id", value)) => id = Some(value),
            Some(("src" | "source", value)) => source = Some(value),
            Some(("env", value)) => env = Some(value),
            Some(("type", value @ ("file" | "env"))) => kind = Some(value),
            _ => bail!("--secret takes id=ID,src=FILE or id=ID,env=NAME"),
        }
    }
    let id = id.filter(|id| !id.is_empty()).context("--secret needs id=ID")?;
    let variable = match (kind, source) {
        (Some("env"), _) => env.or(source).or(Some(id)),
        (None, None) => env.or(env::var_os(id).map(|_| id)),
        _ => env,
    };
    let bytes = match (variable, source.unwrap_or(id)) {
        (Some(name), _) => {
            let value = env::var_os(name).with_context(|| format!("the secret {id}: {name} is not set"))?;
            value.into_encoded_bytes()
        }
        (None, path) => read_start(path, LARGEST_SECRET).with_context(|| format!("the secret {id}"))?,
    };
    ensure!(bytes.len() <= LARGEST_SECRET, "the secret {id} is larger than {} KiB", LARGEST_SECRET >> 10);
    Ok((id.into(), bytes))
}
