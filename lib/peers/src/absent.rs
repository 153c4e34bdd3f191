//! What a build without iroh has in its place, so that callers need no `cfg`.

use std::{collections::BTreeSet, convert::Infallible, net::SocketAddr};

use crate::{Report, Settings, Source};

pub struct Peers(Infallible);

impl Peers {
    pub fn start(_: Settings, _: &str, _: impl Source, _: tokio::net::UnixListener) -> Self {
        unreachable!("a configuration with peers is refused unless IS_BUILT_IN")
    }

    pub fn address(&self) -> SocketAddr {
        match self.0 {}
    }

    pub fn tell(&self, _: BTreeSet<SocketAddr>) {}

    pub fn report(&self) -> Report {
        match self.0 {}
    }

    pub async fn stop(&self) {}
}
