//! The signature of a `/files` URL, which clients compute from a sandbox's access token.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use http::{Method, Request};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// How long a signed URL waits for its turn to be tried against every token.
pub const SEARCH_TURN: Duration = Duration::from_secs(10);

/// A signature, ready to be tried against tokens at a cost that its URL's length does not change.
/// Its digest opens a file, and is never printed.
#[derive(Clone, derive_more::Debug)]
#[debug("Signature {{ .. }}")]
pub struct Signature {
    /// Has taken in all that comes before the token.
    prefix: Sha256,
    /// As it was signed, and as a number.
    expiry: Option<(String, i64)>,
    digest: [u8; 32],
}

impl Signature {
    /// The signature of a request for `/files`, if it has a well-formed one.
    pub fn of<B>(request: &Request<B>) -> Option<Self> {
        let operation = match *request.method() {
            Method::GET | Method::HEAD => "read",
            Method::POST => "write",
            _ => return None,
        };
        let query = request.uri().query().filter(|_| request.uri().path() == "/files")?;
        let field = |wanted| {
            let pair = form_urlencoded::parse(query.as_bytes()).filter(|(name, _)| name == wanted).last();
            pair.map(|(_, value)| value.into_owned()).unwrap_or_default()
        };
        // A `+` that nobody escaped arrives as a space.
        let digest = BASE64_STANDARD_NO_PAD.decode(field("signature").strip_prefix("v1_")?.replace(' ', "+"));
        let expiry = match field("signature_expiration") {
            text if text.is_empty() => None,
            text if text.len() > 20 => return None,
            text => Some((format!(":{text}"), text.parse().ok()?)),
        };
        let prefix = Sha256::new_with_prefix(format!("{}:{operation}:{}:", field("path"), field("username")));
        Some(Self { prefix, expiry, digest: digest.ok()?.try_into().ok()? })
    }

    /// Whether it was made with `token`.
    pub fn is_from(&self, token: &str) -> bool {
        let expiry = self.expiry.as_ref().map_or("", |(text, _)| text);
        self.prefix.clone().chain_update(token).chain_update(expiry).finalize().ct_eq(&self.digest).into()
    }

    /// Whether its time was up at `now`, in Unix seconds.
    pub fn is_expired(&self, now: i64) -> bool {
        self.expiry.as_ref().is_some_and(|(_, at)| *at < now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As E2B's SDK signs a read of `a` with the token `tok`.
    const SIGNED: &str = "/files?path=a&signature=v1_54rCkEfEkZrpUtVWRlqL2nxBx%2FLpQ6ChNKYkiNC4s3g";

    fn is_from(method: Method, uri: &str, token: &str) -> bool {
        let request = Request::builder().method(method).uri(uri).body(()).unwrap();
        Signature::of(&request).is_some_and(|signature| signature.is_from(token))
    }

    #[test]
    fn signature_holds_for_its_token_operation_path_user_and_expiry_alone() {
        assert!(is_from(Method::GET, SIGNED, "tok"));
        assert!(!is_from(Method::GET, SIGNED, "other"));
        assert!(!is_from(Method::POST, SIGNED, "tok"));
        for more in ["&path=b", "&username=root", "&signature_expiration=1", "&signature=v1_"] {
            assert!(!is_from(Method::GET, &format!("{SIGNED}{more}"), "tok"), "{more}");
        }
    }
}
