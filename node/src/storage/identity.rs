//! Who this node is to a repository, and which repository it has met. Each is one line in a file.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use aenv_fs::{unless_missing, write_durably};
use aenv_layerstore::RepositorySettings;
use sha2::{Digest, Sha256};

use super::StorageError;
use crate::{home::Home, secrets::random};

pub(super) fn node_id(home: &Home) -> io::Result<String> {
    if let Some(id) = read(&home.node_id())? {
        return Ok(id);
    }
    let id = hex::encode(random::<16>());
    write(&home.node_id(), &id).map(|()| id)
}

/// The ID of the repository that was first found in one place. A share that is not mounted looks like
/// a new repository, into which the node would move the only copies of its layers.
pub(super) struct RepositoryIdFile(PathBuf);

impl RepositoryIdFile {
    pub(super) fn with(home: &Home, repository: &RepositorySettings) -> Self {
        let place = match repository {
            RepositorySettings::Posix(path) => path.to_string_lossy().into_owned(),
            RepositorySettings::S3(it) => {
                [it.endpoint.as_deref().unwrap_or_default(), &it.name, &it.prefix].join("\n")
            }
        };
        Self(
            home.node_id().with_file_name(format!("repository-{}", hex::encode(&Sha256::digest(place)[..8]))),
        )
    }

    pub(super) fn recall(&self) -> Result<Option<String>, StorageError> {
        read(&self.0).map_err(StorageError::at("read the repository's ID"))
    }

    pub(super) fn remember(&self, id: &str) -> Result<(), StorageError> {
        match self.recall()? {
            Some(_) => Ok(()),
            None => write(&self.0, id).map_err(StorageError::at("note the repository's ID")),
        }
    }
}

fn read(path: &Path) -> io::Result<Option<String>> {
    let text = unless_missing(fs::read_to_string(path).map(Some))?;
    Ok(text.map(|text| text.trim_start_matches('\u{feff}').trim().to_owned()))
}

fn write(path: &Path, id: &str) -> io::Result<()> {
    write_durably(path, format!("{id}\n").as_bytes(), 0o644)
}
