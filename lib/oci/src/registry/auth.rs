//! Answers a registry's challenge, and keeps the answer for as long as it is good.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use parking_lot::Mutex;
use reqwest::{
    Method, Response, StatusCode, Url,
    header::{self, HeaderValue},
};
use serde_json::Value;

use super::{
    Client, Login, RegistryError, Repository,
    login::{self, Credential},
    transport::{Body, Request, collect, success},
};
use crate::Digest;

const LARGEST_TOKEN_REPLY: usize = 1 << 20;
const MOST_GRANTS: usize = 4096;
const LONGEST_LIFE: u64 = 3600;

/// What a request needs the right to do.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Scope {
    pub(super) host: String,
    rights: Vec<String>,
}

impl Scope {
    pub(super) fn pull(repository: &Repository) -> Self {
        Self { host: repository.host.clone(), rights: vec![format!("repository:{}:pull", repository.path)] }
    }

    pub(super) fn push(repository: &Repository, mount_from: Option<&Repository>) -> Self {
        let mut rights = vec![format!("repository:{}:pull,push", repository.path)];
        rights.extend(mount_from.into_iter().flat_map(|it| Self::pull(it).rights));
        Self { host: repository.host.clone(), rights }
    }
}

struct Grant {
    /// What it answers.
    challenge: Challenge,
    header: HeaderValue,
    expires: Instant,
}

/// Locked while a grant is fetched, so that readers who need it at once fetch one between them.
type Slot = Arc<tokio::sync::Mutex<Option<Grant>>>;

#[derive(Default)]
pub(super) struct Grants(Mutex<HashMap<(Digest, Scope), Slot>>);

impl Grants {
    fn slot(&self, caller: Digest, scope: &Scope) -> Slot {
        let mut slots = self.0.lock();
        if slots.len() >= MOST_GRANTS {
            slots.retain(|_, slot| Arc::strong_count(slot) > 1);
        }
        slots.entry((caller, scope.clone())).or_default().clone()
    }
}

fn valid(grant: &Option<Grant>) -> Option<HeaderValue> {
    grant.as_ref().filter(|it| it.expires > Instant::now()).map(|it| it.header.clone())
}

impl Client {
    /// Sends `request` once, or twice if it is challenged. Any reply but a success is an error.
    pub(super) async fn call(&self, scope: &Scope, request: &Request<'_>) -> Result<Response, RegistryError> {
        let (host, what) = (&scope.host, request.what);
        let is_registry =
            |url: &Url| self.transport.base(host, what).is_ok_and(|it| it.origin() == url.origin());
        if Url::parse(&request.target).is_ok_and(|url| !is_registry(&url)) {
            return success(self.transport.send(host, request, None).await?, what).await;
        }
        let slot = self.grants.slot(self.caller, scope);
        let used = valid(&*slot.lock().await);
        let reply = self.transport.send(host, request, used.as_ref()).await?;
        // A host that we were redirected to does not get to ask for the registry's login.
        let challenge = match Challenge::of(&reply).filter(|_| reply.status() == StatusCode::UNAUTHORIZED) {
            _ if !is_registry(reply.url()) => None,
            bearer @ Some(Challenge::Bearer { .. }) => bearer,
            _ if used.is_some() && may_have_expired(reply.status(), request) => {
                slot.lock().await.as_ref().map(|grant| grant.challenge.clone())
            }
            other => other,
        };
        let Some(challenge) = challenge else { return success(reply, what).await };
        // Reading the body frees the connection for the next request.
        let refusal = success(reply, what).await;
        let header = {
            let mut grant = slot.lock().await;
            match valid(&grant).filter(|it| Some(it) != used.as_ref()) {
                Some(newer) => newer,
                None => grant.insert(self.answer(&challenge, scope, what).await?).header.clone(),
            }
        };
        // Some registries lock an account after a few wrong passwords.
        if challenge == Challenge::Basic && Some(&header) == used.as_ref() {
            return refusal;
        }
        success(self.transport.send(host, request, Some(&header)).await?, what).await
    }

    async fn answer(&self, challenge: &Challenge, scope: &Scope, what: &str) -> Result<Grant, RegistryError> {
        let credential = match (&self.login, &self.settings.docker_config) {
            (Some(login), _) => Ok(Some(Credential::Password(login.clone()))),
            (None, Some(config)) => login::find(config, &scope.host).await,
            (None, None) => Ok(None),
        };
        let Challenge::Bearer { realm, service } = challenge else {
            let Some(Credential::Password(login)) = credential? else {
                return Err(RegistryError::Denied { what: what.into(), problem: "it needs a login".into() });
            };
            let expires = Instant::now() + Duration::from_secs(LONGEST_LIFE);
            return Ok(Grant { challenge: challenge.clone(), header: basic(&login), expires });
        };
        let credential = credential.unwrap_or_else(|error| {
            // A config copied from a desktop names a helper that is absent. Public images still work.
            tracing::warn!(%error, "asking for a token without a login");
            None
        });
        let (header, expires) = self.token(realm, service.as_deref(), credential, scope, what).await?;
        Ok(Grant { challenge: challenge.clone(), header, expires })
    }

    async fn token(
        &self,
        realm: &Url,
        service: Option<&str>,
        credential: Option<Credential>,
        scope: &Scope,
        what: &str,
    ) -> Result<(HeaderValue, Instant), RegistryError> {
        let mut url = realm.clone();
        let service = service.map(|it| ("service", it));
        let request = if let Some(Credential::Identity(token)) = &credential {
            url.set_query(None);
            url.query_pairs_mut()
                .extend_pairs([("grant_type", "refresh_token"), ("client_id", "aenv")])
                .extend_pairs([("refresh_token", token), ("scope", &scope.rights.join(" "))])
                .extend_pairs(service);
            let body = Body::Secret(url.query().unwrap_or_default().into());
            Request { body, ..Request::new(what, Method::POST, realm.clone()) }
                .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded")
        } else {
            let rights = scope.rights.iter().map(|it| ("scope", it));
            url.query_pairs_mut().extend_pairs(service).extend_pairs(rights);
            Request::new(what, Method::GET, url)
        };
        let password = match &credential {
            Some(Credential::Password(login)) => Some(basic(login)),
            _ => None,
        };
        let asked = Instant::now();
        let reply =
            success(self.transport.send(&scope.host, &request, password.as_ref()).await?, what).await?;
        let body = collect(reply, LARGEST_TOKEN_REPLY, what).await?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let token =
            ["token", "access_token"].iter().find_map(|it| body[it].as_str().filter(|it| !it.is_empty()));
        let header = token.and_then(|token| secret(format!("Bearer {token}")));
        let header =
            header.ok_or_else(|| RegistryError::unreachable(what, "the token service gave no token"))?;
        let life = Duration::from_secs(body["expires_in"].as_u64().unwrap_or(60).min(LONGEST_LIFE));
        Ok((header, asked + life * 9 / 10))
    }
}

/// Not all registries meet a grant that is no longer good with the challenge that it answered. Harbor
/// sends 401 and asks for Basic, ECR and GHCR send a bare 403, and ECR Public a bare 400.
fn may_have_expired(status: StatusCode, request: &Request<'_>) -> bool {
    match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => true,
        StatusCode::BAD_REQUEST => matches!(request.body, Body::None),
        _ => false,
    }
}

fn secret(value: String) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(value).ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn basic(login: &Login) -> HeaderValue {
    let pair = STANDARD.encode(format!("{}:{}", login.username, login.password));
    secret(format!("Basic {pair}")).expect("base64 is valid in a header")
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Challenge {
    Basic,
    Bearer { realm: Url, service: Option<String> },
}

impl Challenge {
    fn of(reply: &Response) -> Option<Self> {
        let values = reply.headers().get_all(header::WWW_AUTHENTICATE);
        Self::parse(&values.iter().filter_map(|it| it.to_str().ok()).collect::<Vec<_>>().join(","))
    }

    /// Picks from a list such as `Basic realm="a", Bearer realm="b",service=c`.
    pub(super) fn parse(list: &str) -> Option<Self> {
        let (mut items, mut item, mut quoted) = (Vec::new(), String::new(), false);
        let mut chars = list.chars().chain([',']);
        while let Some(c) = chars.next() {
            match c {
                '"' => quoted = !quoted,
                '\\' if quoted => item.extend(chars.next()),
                ',' | ' ' | '\t' if !quoted => items.push(std::mem::take(&mut item)),
                _ => item.push(c),
            }
        }
        items.retain(|it| !it.is_empty());
        let find = |scheme| items.iter().position(|it| it.eq_ignore_ascii_case(scheme));
        let bearer = find("bearer").and_then(|at| {
            let parameters = items[at + 1..].iter().map_while(|it| it.split_once('='));
            let get = |name| parameters.clone().find(|it| it.0.eq_ignore_ascii_case(name)).map(|it| it.1);
            Some(Self::Bearer { realm: get("realm")?.parse().ok()?, service: get("service").map(Into::into) })
        });
        bearer.or(find("basic").map(|_| Self::Basic))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_preferred_among_several_challenges() {
        let list =
            r#"Basic realm="a, b", bearer scope="x:pull,push", Realm="https://t.test/",service="a \"b\"""#;
        let realm = "https://t.test/".parse().unwrap();
        assert_eq!(
            Challenge::parse(list),
            Some(Challenge::Bearer { realm, service: Some("a \"b\"".into()) })
        );
        assert_eq!(Challenge::parse("Basic realm=x"), Some(Challenge::Basic));
        assert_eq!(Challenge::parse("Bearer realm=\""), None);
    }
}
