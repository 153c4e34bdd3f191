//! Whom a connection trusts, and what it shows, as Docker has it in `certs.d/HOST[:PORT]/`.
//!
//! | File                   | Holds                                          |
//! |------------------------|------------------------------------------------|
//! | `*.crt`                | certificates to trust, besides the system's    |
//! | `NAME.cert`, `NAME.key`| a client certificate, and its key              |

use std::{
    collections::BTreeMap,
    fs, io,
    path::PathBuf,
    sync::{Arc, LazyLock},
};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

use crate::https::cryptography;

/// A host without any can still speak plain HTTP, and use `certs.d`.
static SYSTEM: LazyLock<Vec<CertificateDer>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs);

/// What `certs.d` has for one registry.
#[derive(Default, PartialEq)]
pub(super) struct Files(BTreeMap<PathBuf, Vec<u8>>);

impl Files {
    pub(super) fn read(directories: &[PathBuf], host: &str) -> Result<Self, String> {
        let mut files = Self::default();
        for directory in directories.iter().map(|it| it.join(host)) {
            let entries = match fs::read_dir(&directory) {
                // Some hosts keep all of /etc/docker from users other than root.
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) =>
                {
                    continue;
                }
                entries => entries.map_err(|error| format!("{}: {error}", directory.display()))?,
            };
            for path in entries.flatten().map(|entry| entry.path()) {
                if path.extension().is_some_and(|it| it == "crt" || it == "cert" || it == "key") {
                    let bytes = fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
                    files.0.insert(path, bytes);
                }
            }
        }
        Ok(files)
    }

    fn ending_in(&self, extension: &str) -> impl Iterator<Item = (&PathBuf, &Vec<u8>)> {
        self.0.iter().filter(move |(path, _)| path.extension().is_some_and(|it| it == extension))
    }

    pub(super) fn config(&self, verifies: bool) -> Result<ClientConfig, String> {
        for (one, other) in [("cert", "key"), ("key", "cert")] {
            if let Some((path, _)) =
                self.ending_in(one).find(|it| !self.0.contains_key(&it.0.with_extension(other)))
            {
                return Err(format!(
                    "{} has no .{other} beside it (a CA's name ends in .crt)",
                    path.display()
                ));
            }
        }
        let builder = ClientConfig::builder_with_provider(cryptography().into());
        let builder = builder.with_safe_default_protocol_versions().expect("ring has them all");
        let algorithms = builder.crypto_provider().signature_verification_algorithms;
        let verifier = Verifier { trusted: verifies.then(|| self.trusted()), algorithms };
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let Some((path, chain)) = self.ending_in("cert").next() else {
            return Ok(builder.with_no_client_auth());
        };
        let key_path = path.with_extension("key");
        let key = PrivateKeyDer::from_pem_slice(&self.0[&key_path]);
        let key = key.map_err(|_| format!("{} has no private key in PEM", key_path.display()))?;
        let config = builder.with_client_auth_cert(certificates(chain).collect(), key);
        config.map_err(|error| format!("{}: {error}", path.display()))
    }

    fn trusted(&self) -> Trusted {
        let own = self.ending_in("crt").flat_map(|(_, bytes)| certificates(bytes));
        let (certificates, mut roots) = (Vec::from_iter(own.chain(SYSTEM.clone())), RootCertStore::empty());
        roots.add_parsable_certificates(certificates.iter().cloned());
        Trusted { roots, certificates }
    }
}

fn certificates(pem: &[u8]) -> impl Iterator<Item = CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).map_while(Result::ok)
}

#[derive(Debug)]
struct Trusted {
    roots: RootCertStore,
    certificates: Vec<CertificateDer<'static>>,
}

/// Unlike rustls's own, and like Go's, it lets a server show a trusted certificate itself. `openssl req
/// -x509`, which Docker's manual has, marks such a certificate as a CA's.
#[derive(Debug)]
struct Verifier {
    /// Absent for an insecure registry.
    trusted: Option<Trusted>,
    algorithms: WebPkiSupportedAlgorithms,
}

fn lacks_only_an_issuer(flaw: &CertificateError) -> bool {
    match flaw {
        CertificateError::Other(cause) => {
            matches!(cause.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
        }
        other => *other == CertificateError::UnknownIssuer,
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(Trusted { roots, certificates }) = &self.trusted {
            let parsed = ParsedCertificate::try_from(shown)?;
            match verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                intermediates,
                now,
                self.algorithms.all,
            ) {
                // Its dates have been checked by then.
                Err(Error::InvalidCertificate(flaw)) if lacks_only_an_issuer(&flaw) => {
                    if !certificates.iter().any(|it| it[..] == shown[..]) {
                        return Err(CertificateError::UnknownIssuer.into());
                    }
                }
                outcome => outcome?,
            }
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.trusted {
            Some(_) => verify_tls12_signature(message, shown, signature, &self.algorithms),
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.trusted {
            Some(_) => verify_tls13_signature(message, shown, signature, &self.algorithms),
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::{process::Command, time::Duration};

    use super::*;

    fn self_signed() -> Vec<u8> {
        let new =
            "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout - -days 2 -subj /CN=r";
        let marks =
            "-addext subjectAltName=DNS:r.test -addext basicConstraints=critical,CA:TRUE -config /dev/null";
        let output = Command::new("openssl").args(new.split(' ')).args(marks.split(' ')).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    #[test]
    fn a_self_signed_certificate_is_good_only_if_trusted_and_for_its_name_and_dates() {
        let (own, other) = (self_signed(), self_signed());
        let algorithms = cryptography().signature_verification_algorithms;
        let trusted = Some(Files([("ca.crt".into(), own.clone())].into()).trusted());
        let verifier = Verifier { trusted, algorithms };
        let is_good = |pem: &[u8], name: &str, days: u64| {
            let now =
                UnixTime::since_unix_epoch(Duration::from_secs(UnixTime::now().as_secs() + days * 86_400));
            let shown = certificates(pem).next().unwrap();
            verifier.verify_server_cert(&shown, &[], &name.try_into().unwrap(), &[], now).is_ok()
        };
        assert!(is_good(&own, "r.test", 1));
        assert!(!is_good(&other, "r.test", 1) && !is_good(&own, "s.test", 1) && !is_good(&own, "r.test", 3));
    }

    #[test]
    fn half_of_a_client_certificate_is_named() {
        for name in ["client.cert", "client.key"] {
            let error = Files([(name.into(), Vec::new())].into()).config(true).unwrap_err();
            assert!(error.starts_with(&format!("{name} has no .")), "{error}");
        }
    }
}
