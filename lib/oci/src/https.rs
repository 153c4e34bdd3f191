//! What every HTTP client of a node has in common.

use std::error::Error;

use reqwest::{Client, ClientBuilder};
use rustls::crypto::CryptoProvider;

/// Must precede the making of any TLS client.
pub fn install_cryptography() {
    // This fails only if a provider is installed already.
    let _ = cryptography().install_default();
}

pub(crate) fn cryptography() -> CryptoProvider {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is slow to build")]
    rustls::crypto::ring::default_provider()
}

/// A client that trusts the system's roots. On a host without any, it can still speak plain HTTP.
pub fn client(builder: impl Fn() -> ClientBuilder) -> reqwest::Result<Client> {
    install_cryptography();
    builder().build().or_else(|_| builder().tls_certs_only([]).build())
}

/// An error and its causes, without the URL.
pub fn explain(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
