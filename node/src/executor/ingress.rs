//! The proxy's way into one VM.

use aenv_proxy::Upstream;
use tokio_util::sync::CancellationToken;

use super::network::Network;

pub(super) fn upstream(network: Network, gone: CancellationToken) -> Upstream {
    Upstream::new(move |port| network.clone().connect(port), gone)
}
