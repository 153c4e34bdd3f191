//! The snapshot repository.

mod blobs;
mod document;
mod error;
mod layout;
mod store;
#[cfg(test)]
mod tests;

pub(crate) use blobs::Blobs;
pub use error::RepositoryError;
