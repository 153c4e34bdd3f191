//! From a sandbox to this machine.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use aenv_protocol::envd::filesystem::{EntryInfo, FileType, ListDirRequest, ListDirResponse};
use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use http::Method;
use http_body_util::BodyExt;
use indicatif::ProgressBar;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::drafts::{Drafts, MOST_ENTRIES, plain};
use super::{ARCHIVE, FILES, OLD_AGENT, archive, check_directory, inside, route, stat};
use crate::client::{
    api::if_found,
    body::{PIECE, whole},
    envd::Envd,
};
use crate::progress;

/// Returns where the copy is.
pub(super) async fn run(envd: Envd<'_>, remote: &str, local: &Path, force: bool) -> Result<PathBuf> {
    let top = stat(envd, remote).await?.with_context(|| format!("there is no {remote} in the sandbox"))?;
    let is_directory = top.r#type() == FileType::Directory;
    if is_directory {
        check_directory(envd, remote)?;
    }
    let name = remote.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    let local = match local.is_dir() || local.as_os_str().as_encoded_bytes().ends_with(b"/") {
        true => local.join(plain(name.as_bytes())?),
        false => local.into(),
    };
    let mut drafts = Drafts::new(&local, force);
    let fetched = async {
        if is_directory {
            return fetch_directory(envd, remote, top, drafts).await?.commit();
        }
        let bar = progress::bar("1 file", "fetching");
        bar.set_length(top.size.unsigned_abs());
        fetch_file(envd, remote, &top, "", &mut drafts, &bar).await?;
        drafts.commit()
    };
    fetched.await.with_context(|| format!("cannot download {remote:?} to {local:?}"))?;
    Ok(local)
}

async fn fetch_directory(envd: Envd<'_>, remote: &str, top: EntryInfo, mut drafts: Drafts) -> Result<Drafts> {
    let bar = progress::counter("fetching");
    let request = envd.request(Method::GET, &route(envd, ARCHIVE, remote));
    let Some(answer) = if_found(envd.api.send(request, whole("")).await)? else {
        return fetch_each(envd, remote, top, &mut drafts, &bar).await.map(|()| drafts);
    };
    let pieces = answer.into_body().into_data_stream().inspect_ok(move |it| bar.inc(it.len() as u64));
    let pieces = pieces.map_err(|error| io::Error::other(format!("it was cut off: {error}")));
    let reader = SyncIoBridge::new(StreamReader::new(pieces));
    let reader = io::BufReader::with_capacity(PIECE, reader);
    tokio::task::spawn_blocking(move || archive::unpack(reader, &mut drafts).map(|()| drafts)).await?
}

/// For an agent that makes no archives.
async fn fetch_each(
    envd: Envd<'_>,
    top_path: &str,
    top: EntryInfo,
    drafts: &mut Drafts,
    bar: &ProgressBar,
) -> Result<()> {
    let mut unseen = vec![(top, top_path.to_owned(), String::new())];
    while let Some((entry, remote, name)) = unseen.pop() {
        if entry.r#type() != FileType::Directory {
            fetch_file(envd, &remote, &entry, &name, drafts, bar).await?;
            continue;
        }
        drafts.directory(name.as_bytes(), entry.mode)?;
        let request = ListDirRequest { path: remote.clone(), depth: 1 };
        let listed: ListDirResponse = envd.call("filesystem.Filesystem/ListDir", &request).await?;
        for entry in listed.entries {
            plain(entry.name.as_bytes())?;
            let there = inside(&remote, &entry.name);
            ensure!(!entry.is_symlink, "{there:?} is a link, {OLD_AGENT}");
            let here = if name.is_empty() { entry.name.clone() } else { inside(&name, &entry.name) };
            unseen.push((entry, there, here));
        }
        ensure!(unseen.len() < MOST_ENTRIES, "there are over {MOST_ENTRIES} files");
    }
    Ok(())
}

async fn fetch_file(
    envd: Envd<'_>,
    remote: &str,
    entry: &EntryInfo,
    name: &str,
    drafts: &mut Drafts,
    bar: &ProgressBar,
) -> Result<()> {
    // A mode starts with a letter for its kind: a device, a pipe or a socket.
    ensure!(!entry.permissions.starts_with(['D', 'p', 'S']), "{remote:?} is a special file");
    let mut draft = drafts.file(name.as_bytes(), entry.mode)?;
    let request = envd.request(Method::GET, &route(envd, FILES, remote));
    let mut body = envd.api.send(request, whole("")).await?.into_body();
    while let Some(frame) = body.frame().await {
        let piece = frame.context("it was cut off")?.into_data().unwrap_or_default();
        draft.write_all(&piece)?;
        bar.inc(piece.len() as u64);
    }
    Ok(())
}
