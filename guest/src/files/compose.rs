//! `POST /files/compose`: joins the parts of a file that was uploaded in pieces, and removes them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::Result;
use super::upload::{self, MAX_FILES, Written};
use crate::agent::Agent;
use crate::filesystem::metadata::{self, Metadata};
use crate::filesystem::{failure, lookup_failure};
use crate::web::bad_request;

#[derive(Deserialize)]
struct Composition {
    source_paths: Vec<String>,
    destination: String,
    username: Option<String>,
}

/// This blocks. After a failure every source is still there, unless it was their removal that failed.
pub(super) fn compose(agent: &Agent, body: &[u8]) -> Result<Written> {
    let request: Composition = serde_json::from_slice(body)
        .map_err(|error| bad_request(format!("malformed composition: {error}")))?;
    if !(1..=MAX_FILES).contains(&request.source_paths.len()) {
        return Err(bad_request(format!("source_paths must name from 1 to {MAX_FILES} files")));
    }
    let (user, _) = agent.user(request.username.as_deref())?;
    let destination = user.resolve(&request.destination)?;
    let sources = request.source_paths.iter().map(|path| checked(user.resolve(path)?, &destination));
    let sources = sources.collect::<Result<Vec<_>>>()?;

    let unwritable = |error| upload::unwritable(&destination, &error);
    let mut file = upload::create(&destination, &user).map_err(unwritable)?;
    metadata::replace(&file, &Metadata::default()).map_err(unwritable)?;
    for source in &sources {
        let mut part = File::open(source).map_err(|error| lookup_failure("read", source, &error))?;
        io::copy(&mut part, &mut file).map_err(unwritable)?;
    }
    for source in &sources {
        // A source may be named twice.
        aenv_fs::unless_missing(fs::remove_file(source))
            .map_err(|error| failure("remove", source, &error))?;
    }
    Ok(Written::new(&destination, Metadata::default()))
}

fn checked(source: PathBuf, destination: &Path) -> Result<PathBuf> {
    let found = source.metadata().map_err(|error| lookup_failure("read", &source, &error))?;
    let fault = if !found.is_file() {
        "not a regular file"
    } else if destination.metadata().is_ok_and(|it| (it.dev(), it.ino()) == (found.dev(), found.ino())) {
        "the destination"
    } else {
        return Ok(source);
    };
    Err(bad_request(format!("cannot compose from {}: it is {fault}", source.display())))
}
