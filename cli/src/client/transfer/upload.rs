//! From this machine into a sandbox.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use aenv_protocol::envd::filesystem::{FileType, MakeDirRequest, MakeDirResponse};
use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Method, StatusCode, header::CONTENT_TYPE};
use indicatif::ProgressBar;

use super::{Item, bar, check_directory, file_route, inside, stat};
use crate::client::{api::Refused, body, envd::Envd};

const AT_ONCE: usize = 8;

/// Returns where the copy is.
pub(super) async fn run(envd: Envd<'_>, local: &Path, remote: &str) -> Result<String> {
    let unreadable = || format!("cannot read {}", local.display());
    if local.symlink_metadata().with_context(unreadable)?.is_dir() {
        check_directory(envd, remote)?;
    }
    let goes_inside = remote.ends_with('/')
        || stat(envd, remote).await?.is_some_and(|found| found.r#type() == FileType::Directory);
    let remote = match goes_inside {
        true => inside(remote, name_of(&local.canonicalize().with_context(unreadable)?)?),
        false => remote.into(),
    };
    let items = walk(local.into(), remote.clone())?;
    let bar = bar(&items, "sending");
    for item in items.iter().filter(|item| item.bytes.is_none()) {
        let request = MakeDirRequest { path: item.remote.clone() };
        match envd.call::<MakeDirResponse>("filesystem.Filesystem/MakeDir", &request).await {
            Err(error) if !Refused::is(&error, StatusCode::CONFLICT) => return Err(error),
            _ => {}
        }
    }
    let files = stream::iter(items.iter().filter(|item| item.bytes.is_some())).map(Ok);
    files.try_for_each_concurrent(AT_ONCE, |item| send(envd, item, &bar)).await.map(|()| remote)
}

fn name_of(path: &Path) -> Result<&str> {
    path.file_name().and_then(|name| name.to_str()).with_context(|| format!("{path:?} has no name in UTF-8"))
}

/// Directories come before what they hold.
fn walk(local: PathBuf, remote: String) -> Result<Vec<Item>> {
    let (mut items, mut unseen) = (Vec::new(), vec![(local, remote)]);
    while let Some((local, remote)) = unseen.pop() {
        let unreadable = || format!("cannot read {}", local.display());
        let found = local.symlink_metadata().with_context(unreadable)?;
        ensure!(
            found.is_dir() || found.is_file(),
            "{} is a link or a special file: send a tar instead",
            local.display()
        );
        if found.is_dir() {
            for entry in fs::read_dir(&local).with_context(unreadable)? {
                let path = entry.with_context(unreadable)?.path();
                let there = inside(&remote, name_of(&path)?);
                unseen.push((path, there));
            }
        }
        items.push(Item { local, remote, bytes: found.is_file().then_some(found.len()) });
    }
    Ok(items)
}

async fn send(envd: Envd<'_>, item: &Item, bar: &ProgressBar) -> Result<()> {
    let failed = || format!("cannot upload {}", item.local.display());
    let body = body::of_file(File::open(&item.local).with_context(failed)?, bar.clone());
    let request = envd.request(Method::POST, &file_route(envd, &item.remote));
    let sent = envd.api.send(request.header(CONTENT_TYPE, "application/octet-stream"), body).await;
    sent.map(drop).with_context(failed)
}
