//! TLS on both sides: from clients, with the operator's certificate, and to guests, unverified.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
    time::Duration,
};

use tokio::net::TcpStream;
use tokio_rustls::{
    TlsAcceptor, TlsConnector,
    rustls::{
        self, ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme,
        client::{
            Resumption,
            danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        },
        crypto::CryptoProvider,
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    },
};
use tokio_util::either::Either;

use crate::{Socket, connection::Stream};

/// The first byte of a TLS handshake. No HTTP method starts with it.
const HANDSHAKE: u8 = 0x16;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);
const LARGEST_FILE: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("TLS needs both {0}.tls_cert_path and {0}.tls_key_path")]
    HalfGiven(&'static str),
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{} holds no certificate in PEM form", .0.display())]
    NoCertificate(PathBuf),
    #[error("{} holds no unencrypted private key in PEM form", .0.display())]
    NoKey(PathBuf),
    #[error("the certificate {} and its key cannot be used together: {reason}", path.display())]
    Unusable { path: PathBuf, reason: String },
}

/// Ends TLS on a port that also takes plain HTTP.
#[derive(Clone)]
pub struct Tls(TlsAcceptor);

/// A client's connection, ready for HTTP.
pub(crate) struct Accepted {
    pub(crate) stream: Stream<Socket>,
    pub(crate) tls: bool,
    pub(crate) http2: bool,
}

impl From<Socket> for Accepted {
    fn from(stream: Socket) -> Self {
        Self { stream: Either::Left(stream), tls: false, http2: false }
    }
}

/// A certificate chain and its key, as their files had them. The key is a secret.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Certificate {
    chain: (PathBuf, Vec<u8>),
    key: (PathBuf, Vec<u8>),
}

impl Certificate {
    pub fn read(chain: &Path, key: &Path) -> Result<Self, TlsError> {
        Ok(Self { chain: (chain.into(), read(chain)?), key: (key.into(), read(key)?) })
    }

    /// The one that a `table` of settings names, if it names any.
    pub fn configured(
        table: &'static str,
        chain: Option<&Path>,
        key: Option<&Path>,
    ) -> Result<Option<Self>, TlsError> {
        match (chain, key) {
            (Some(chain), Some(key)) => Self::read(chain, key).map(Some),
            (None, None) => Ok(None),
            _ => Err(TlsError::HalfGiven(table)),
        }
    }
}

impl Tls {
    /// Both files are in PEM form.
    pub fn new(
        Certificate { chain: (certificate, chain), key: (path, key) }: &Certificate,
    ) -> Result<Self, TlsError> {
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(chain).collect();
        let chain = chain.ok().filter(|chain| !chain.is_empty());
        let chain = chain.ok_or_else(|| TlsError::NoCertificate(certificate.into()))?;
        // The parser's own error may quote the file.
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| TlsError::NoKey(path.into()))?;
        let mut config = ServerConfig::builder_with_provider(Arc::new(provider()))
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|error| TlsError::Unusable { path: certificate.into(), reason: error.to_string() })?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self(Arc::new(config).into()))
    }

    /// Waits for the client's first byte, for as long as the caller does, and shakes hands if it asks to.
    pub(crate) async fn accept(&self, stream: Socket) -> io::Result<Accepted> {
        let mut first = [0];
        stream.tcp().peek(&mut first).await?;
        if first != [HANDSHAKE] {
            return Ok(stream.into());
        }
        let stream = tokio::time::timeout(HANDSHAKE_LIMIT, self.0.accept(stream)).await??;
        let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok(Accepted { stream: Either::Right(Box::new(stream.into())), tls: true, http2 })
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the other provider is slow to build")]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn read(path: &Path) -> Result<Vec<u8>, TlsError> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| match file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)? {
            length if length as u64 > LARGEST_FILE => Err(io::Error::other("it is larger than 1 MiB")),
            _ => Ok(()),
        });
    read.map_err(|cause| TlsError::Read { path: path.into(), cause })?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

/// Shakes hands with a server in a guest.
pub(crate) async fn connect(stream: TcpStream) -> io::Result<Stream> {
    static CONNECTOR: LazyLock<TlsConnector> = LazyLock::new(|| {
        let mut config = ClientConfig::builder_with_provider(Arc::new(provider()))
            .with_safe_default_protocol_versions()
            .expect("ring has the default versions")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyCertificate))
            .with_no_client_auth();
        // All guests have one name, so one's session tickets would be shown to another.
        config.resumption = Resumption::disabled();
        Arc::new(config).into()
    });
    let name = ServerName::try_from("localhost").expect("it is a DNS name");
    Ok(Either::Right(Box::new(CONNECTOR.connect(name, stream).await?.into())))
}

/// The link has the guest at its other end and nobody between, so a certificate has nothing to prove.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
