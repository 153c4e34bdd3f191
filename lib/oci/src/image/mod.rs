//! From the name of an image, or an archive, to its config and a checked list of its layers.

mod archive;
pub mod config;
mod error;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod layout;
mod manifest;
mod resolve;
mod stream;
mod unpack;

pub use self::{
    archive::{Archive, Member},
    config::RunConfig,
    error::{Cause, PullError, PullErrorKind},
    manifest::overlaybd_manifest,
    resolve::{Blob, Image, Layers, Store},
    stream::Hashing,
    unpack::convert_layer,
};

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, PullError> + Send + 'static,
) -> Result<T, PullError> {
    tokio::task::spawn_blocking(work).await.map_err(Cause::Interrupted)?
}
