//! Which files a Dockerfile's COPY takes from a tree, and their archive.
//!
//! The CLI applies these rules to a build's context, and the guest's agent to an earlier stage. The
//! archive is laid out as the target will be. Both also pack whole directories, for uploads and downloads.

mod links;
mod mode;
mod pack;
mod rules;
mod select;
mod tree;

use std::io;
use std::path::{Path, PathBuf};

pub use links::follow_links;
pub use mode::Chmod;
use pack::Packer;
pub use pack::{IMPLIED, Owners};
pub use rules::Rules;
pub use select::{Context, Found, Selection};
pub use tree::{pack_tree, tree_failure, walk_tree};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a pattern: {1}")]
    Pattern(String, &'static str),
    #[error("{0} was not found")]
    Missing(String),
    #[error("{0} was not found, as .dockerignore leaves it out")]
    Ignored(String),
    #[error("it takes more than {0} files")]
    TooMany(usize),
    #[error("{} is a special file: only files, directories and links are copied", .0.display())]
    Special(PathBuf),
    #[error("cannot {doing} {}: {cause}", path.display())]
    File { doing: &'static str, path: PathBuf, cause: io::Error },
}

impl Error {
    fn file(doing: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { doing, path: path.into(), cause }
    }
}
