//! The scheduler in another process.

mod cache;
mod client;
mod server;
mod wire;

pub(crate) use self::{client::Remote, server::serve};
