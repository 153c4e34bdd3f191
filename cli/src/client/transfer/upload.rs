//! From this machine into a sandbox.

use std::{
    fs::{File, Metadata},
    io::{self, BufWriter},
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use aenv_context::{pack_tree, walk_tree};
use aenv_protocol::envd::filesystem::{FileType, MakeDirRequest, MakeDirResponse};
use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Method, StatusCode, header::CONTENT_TYPE};
use indicatif::ProgressBar;

use super::{ARCHIVE, FILES, OLD_AGENT, PERMISSIONS, check_directory, inside, route, stat};
use crate::client::api::{Refused, if_found};
use crate::client::{body, envd::Envd};
use crate::progress;

const AT_ONCE: usize = 8;
/// Tar's unit, and the size of a header.
const BLOCK: u64 = 512;

/// Returns where the copy is.
pub(super) async fn run(envd: Envd<'_>, local: &Path, remote: &str) -> Result<String> {
    // A special file stops the copy before it has begun.
    let (mut files, mut bytes, mut archived) = (0_u64, 0, 0);
    walk_tree(local, |_, _, file| {
        let size = if file.is_file() { file.len() } else { 0 };
        (files, bytes) = (files + u64::from(!file.is_dir()), bytes + size);
        archived += BLOCK + size.next_multiple_of(BLOCK);
        Ok(())
    })?;
    let top = local.metadata()?;
    if top.is_dir() {
        check_directory(envd, remote)?;
    }
    let goes_inside = remote.ends_with('/')
        || stat(envd, remote).await?.is_some_and(|found| found.r#type() == FileType::Directory);
    let remote = match goes_inside {
        true if local.is_symlink() => inside(remote, name_of(local)?),
        true => inside(remote, name_of(&local.canonicalize()?)?),
        false => remote.into(),
    };
    let bar = progress::bar(&format!("{files} file{}", if files == 1 { "" } else { "s" }), "sending");
    bar.set_length(bytes);
    if !top.is_dir() {
        send_file(envd, local, &top, &remote, &bar).await?;
    } else if if_found(envd.api.send(envd.request(Method::HEAD, ARCHIVE), body::whole("")).await)?.is_some() {
        bar.set_length(archived);
        send_archive(envd, local.into(), &remote, bar).await?;
    } else {
        send_each(envd, local, &remote, &bar).await?;
    }
    Ok(remote)
}

fn name_of(path: &Path) -> Result<&str> {
    path.file_name().and_then(|name| name.to_str()).with_context(|| format!("{path:?} has no name in UTF-8"))
}

async fn send_archive(envd: Envd<'_>, local: PathBuf, remote: &str, bar: ProgressBar) -> Result<()> {
    let failed = format!("cannot upload {}", local.display());
    let (reader, writer) = io::pipe()?;
    let packing =
        tokio::task::spawn_blocking(move || pack_tree(&local, BufWriter::with_capacity(body::PIECE, writer)));
    let request = envd.request(Method::POST, &route(envd, ARCHIVE, remote));
    let archive = body::of_file(OwnedFd::from(reader).into(), bar);
    envd.api.send(request.header(CONTENT_TYPE, "application/x-tar"), archive).await.context(failed)?;
    Ok(packing.await??)
}

/// For an agent that takes no archives.
async fn send_each(envd: Envd<'_>, local: &Path, remote: &str, bar: &ProgressBar) -> Result<()> {
    let mut found = Vec::new();
    walk_tree(local, |name, path, file| {
        found.push((name.to_owned(), path.to_owned(), file.clone()));
        Ok(())
    })?;
    let (mut directories, mut files) = (Vec::new(), Vec::new());
    for (name, path, file) in found {
        ensure!(!file.is_symlink(), "{} is a link, {OLD_AGENT}", path.display());
        let there = inside(remote, name.to_str().with_context(|| format!("{path:?} has no name in UTF-8"))?);
        if file.is_dir() { directories.push(there) } else { files.push((path, file, there)) }
    }
    eprintln!("warning: modes are not kept, as the sandbox's agent is too old: build its template again");
    for path in directories {
        match envd.call::<MakeDirResponse>("filesystem.Filesystem/MakeDir", &MakeDirRequest { path }).await {
            Err(error) if !Refused::is(&error, StatusCode::CONFLICT) => return Err(error),
            _ => {}
        }
    }
    let files = stream::iter(&files).map(Ok);
    files
        .try_for_each_concurrent(AT_ONCE, |(path, file, there)| send_file(envd, path, file, there, bar))
        .await
}

async fn send_file(
    envd: Envd<'_>,
    local: &Path,
    file: &Metadata,
    remote: &str,
    bar: &ProgressBar,
) -> Result<()> {
    let failed = || format!("cannot upload {}", local.display());
    let body = body::of_file(File::open(local).with_context(failed)?, bar.clone());
    let route = format!("{}&mode={:o}", route(envd, FILES, remote), file.mode() & PERMISSIONS);
    let request = envd.request(Method::POST, &route).header(CONTENT_TYPE, "application/octet-stream");
    envd.api.send(request, body).await.map(drop).with_context(failed)
}
