//! The scheduler in another process.

mod cache;
mod client;
mod server;
mod wire;

pub(super) use self::{client::Remote, server::serve};
pub(crate) use self::{client::UrlError, server::ServeError};
