//! From a sandbox to this machine. The guest chooses the names, and none may lead out of the target.

use std::{
    fs::{self, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use aenv_protocol::envd::filesystem::{EntryInfo, FileType, ListDirRequest, ListDirResponse};
use anyhow::{Context, Result, ensure};
use http::Method;
use http_body_util::BodyExt;
use indicatif::ProgressBar;

use super::{Item, bar, check_directory, file_route, inside, stat};
use crate::client::{body::whole, envd::Envd};

const MOST_ENTRIES: usize = 1_000_000;
const LONGEST_PATH: usize = 4096;

/// Returns where the copy is.
pub(super) async fn run(envd: Envd<'_>, remote: &str, local: &Path, force: bool) -> Result<PathBuf> {
    let top = stat(envd, remote).await?.with_context(|| format!("there is no {remote} in the sandbox"))?;
    if top.r#type() == FileType::Directory {
        check_directory(envd, remote)?;
    }
    let local = match local.is_dir() || local.as_os_str().as_encoded_bytes().ends_with(b"/") {
        true => local.join(plain(remote.trim_end_matches('/').rsplit('/').next().unwrap_or_default())?),
        false => local.into(),
    };
    let items = walk(envd, top, local.clone(), remote.into()).await?;
    for Item { local, bytes, .. } in &items {
        let Ok(found) = local.symlink_metadata() else { continue };
        let is_alike = if bytes.is_some() { found.is_file() } else { found.is_dir() };
        ensure!(is_alike, "{local:?} is in the way: it is a link, or another kind of file");
        ensure!(force || found.is_dir(), "{local:?} exists: --force replaces it");
    }
    let bar = bar(&items, "fetching");
    for item in &items {
        let fetched = match item.bytes {
            Some(_) => fetch(envd, item, force, &bar).await,
            None => fs::create_dir_all(&item.local).map_err(Into::into),
        };
        fetched.with_context(|| format!("cannot download {:?} to {:?}", item.remote, item.local))?;
    }
    Ok(local)
}

fn plain(name: &str) -> Result<&str> {
    ensure!(
        !["", ".", ".."].contains(&name) && !name.contains(['/', '\0']),
        "{name:?} cannot be a file's name here"
    );
    Ok(name)
}

/// Directories come before what they hold.
async fn walk(envd: Envd<'_>, top: EntryInfo, local: PathBuf, remote: String) -> Result<Vec<Item>> {
    let (mut items, mut unseen) = (Vec::new(), vec![(top, local, remote)]);
    while let Some((entry, local, remote)) = unseen.pop() {
        // A mode starts with a letter for its kind: a link, a device, a pipe or a socket.
        let is_special = entry.is_symlink || entry.permissions.starts_with(['L', 'D', 'p', 'S']);
        ensure!(!is_special, "{remote:?} is a link or a special file: make a tar in the sandbox instead");
        ensure!(remote.len() <= LONGEST_PATH, "a path in the sandbox is longer than {LONGEST_PATH} bytes");
        let is_directory = entry.r#type() == FileType::Directory;
        if is_directory {
            let request = ListDirRequest { path: remote.clone(), depth: 1 };
            let listed: ListDirResponse = envd.call("filesystem.Filesystem/ListDir", &request).await?;
            for entry in listed.entries {
                let (here, there) = (local.join(plain(&entry.name)?), inside(&remote, &entry.name));
                unseen.push((entry, here, there));
            }
        }
        ensure!(items.len() + unseen.len() < MOST_ENTRIES, "there are over {MOST_ENTRIES} files");
        items.push(Item { local, remote, bytes: (!is_directory).then(|| entry.size.unsigned_abs()) });
    }
    Ok(items)
}

async fn fetch(envd: Envd<'_>, item: &Item, force: bool, bar: &ProgressBar) -> Result<()> {
    let request = envd.request(Method::GET, &file_route(envd, &item.remote));
    let mut body = envd.api.send(request, whole("")).await?.into_body();
    let dir = item.local.parent().filter(|dir| *dir != Path::new("")).unwrap_or(Path::new("."));
    fs::create_dir_all(dir)?;
    let mut draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(dir)?;
    while let Some(frame) = body.frame().await {
        let piece = frame.context("it was cut off")?.into_data().unwrap_or_default();
        draft.write_all(&piece)?;
        bar.inc(piece.len() as u64);
    }
    if force { draft.persist(&item.local) } else { draft.persist_noclobber(&item.local) }?;
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn name_from_a_guest_stays_in_its_directory() {
        assert!(["", ".", "..", "../a", "/etc", "a\0"].into_iter().all(|name| super::plain(name).is_err()));
        assert!(super::plain("..a b").is_ok());
    }
}
