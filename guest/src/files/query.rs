//! The query of a `/files` URL, and the signature with which it can stand in for the token.

use std::time::SystemTime;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use http::StatusCode;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::Result;
use crate::identity::{Identity, TOKEN_HEADER};
use crate::web::{HttpError, Request, bad_request};

#[derive(Default)]
pub(super) struct Query {
    pub(super) path: Option<String>,
    pub(super) username: Option<String>,
    mode: Option<String>,
    signature: Option<String>,
    expiration: Option<String>,
}

impl Query {
    pub(super) fn parse(request: &Request) -> Self {
        let mut query = Self::default();
        for (name, value) in form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes()) {
            let field = match &*name {
                "path" => &mut query.path,
                "username" => &mut query.username,
                "mode" => &mut query.mode,
                "signature" => &mut query.signature,
                "signature_expiration" => &mut query.expiration,
                _ => continue,
            };
            *field = Some(value.into_owned()).filter(|value| !value.is_empty());
        }
        query
    }

    /// Parses the query of a request that may perform `operation`, which is `read` or `write`.
    pub(super) fn authorize(request: &Request, identity: &Identity, operation: &str) -> Result<Self> {
        let query = Self::parse(request);
        // No signature covers a mode.
        match (&identity.access_token, query.signature.as_ref().filter(|_| query.mode.is_none())) {
            (Some(token), Some(signature)) if !request.headers().contains_key(TOKEN_HEADER) => {
                query.verify(signature, token, operation)?;
            }
            _ => identity.check_token(request.headers())?,
        }
        Ok(query)
    }

    /// The permissions that an upload is to have.
    pub(super) fn mode(&self) -> Result<Option<u32>> {
        let parse = |text| u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o777);
        let invalid = || bad_request("mode must be octal, and at most 777");
        self.mode.as_deref().map(|text| parse(text).ok_or_else(invalid)).transpose()
    }

    fn verify(&self, signature: &str, token: &str, operation: &str) -> Result<()> {
        let refuse = |message| Err(HttpError::new(StatusCode::UNAUTHORIZED, message));
        let path = self.path.as_deref().unwrap_or_default();
        let username = self.username.as_deref().unwrap_or_default();
        let mut fields = vec![path, operation, username, token];
        fields.extend(self.expiration.as_deref());
        let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest(fields.join(":"))));
        // A `+` that nobody escaped arrives as a space.
        if !bool::from(expected.as_bytes().ct_eq(signature.replace(' ', "+").as_bytes())) {
            return refuse("invalid signature");
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed();
        match self.expiration.as_deref().map(str::parse::<i64>) {
            Some(Err(_)) => Err(bad_request("signature_expiration must be in Unix seconds")),
            Some(Ok(expiration)) if expiration < now => refuse("signature is already expired"),
            _ => Ok(()),
        }
    }
}
