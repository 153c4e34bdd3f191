//! `aenv build --secret`.

use std::fs::File;
use std::io::Read;

use aenv_protocol::api::LARGEST_SECRET;
use anyhow::{Context, Result, bail, ensure};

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
        (None, None) => env.or(std::env::var_os(id).map(|_| id)),
        _ => env,
    };
    let mut bytes = Vec::new();
    match variable {
        Some(name) => {
            let value =
                std::env::var_os(name).with_context(|| format!("the secret {id}: {name} is not set"))?;
            bytes = value.into_encoded_bytes();
        }
        None => {
            let path = source.unwrap_or(id);
            let reading =
                File::open(path).and_then(|it| it.take(LARGEST_SECRET as u64 + 1).read_to_end(&mut bytes));
            reading.with_context(|| format!("the secret {id}: cannot read {path}"))?;
        }
    }
    ensure!(bytes.len() <= LARGEST_SECRET, "the secret {id} is larger than {} KiB", LARGEST_SECRET >> 10);
    Ok((id.into(), bytes))
}
