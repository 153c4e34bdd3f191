//! Logins, from the caller or from Docker's `config.json` and the helpers that it names.

use std::{collections::BTreeMap, io, path::Path, process::Stdio, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    RegistryError,
    reference::{HUB, canonical_host},
};
use crate::Digest;

const LARGEST: u64 = 4 << 20;
const HELPER_TIMEOUT: Duration = Duration::from_secs(30);
/// The key under which `docker login` files Docker Hub.
const HUB_KEY: &str = "https://index.docker.io/v1/";

#[derive(Clone, PartialEq, Eq, derive_more::Debug)]
#[debug("Login {{ .. }}")]
pub struct Login {
    pub(super) username: String,
    pub(super) password: String,
}

impl Login {
    /// A login. The password may be an access token.
    pub fn new(username: impl Into<String>, password: impl Into<String>) -> Self {
        Self { username: username.into(), password: password.into() }
    }

    pub(super) fn fingerprint(&self) -> Digest {
        digest_of(&(&self.username, &self.password))
    }
}

pub(super) enum Credential {
    Password(Login),
    /// An OAuth refresh token.
    Identity(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Config {
    auths: Option<BTreeMap<String, Entry>>,
    cred_helpers: Option<BTreeMap<String, String>>,
    creds_store: Option<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Entry {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
}

async fn read(config: &Path) -> Result<Config, String> {
    let mut bytes = Vec::new();
    match async { tokio::fs::File::open(config).await?.take(LARGEST + 1).read_to_end(&mut bytes).await }.await
    {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Config::default()),
        Err(error) => Err(error.to_string()),
        Ok(len) if len as u64 > LARGEST => Err("it is larger than 4 MiB".into()),
        Ok(_) if bytes.trim_ascii().is_empty() => Ok(Config::default()),
        Ok(_) => parse(&bytes),
    }
}

fn digest_of(value: &impl Serialize) -> Digest {
    Digest::of(&serde_json::to_vec(value).expect("it is plain data"))
}

/// A digest of what the file says of `host`, if anything. A helper's passwords come and go, so its name
/// stands for them.
pub(super) async fn fingerprint(config: &Path, host: &str) -> Option<Digest> {
    let config = read(config).await.ok()?;
    let (helper, entry) = (config.helper(host), for_host(&config.auths, host));
    (helper.is_some() || entry.is_some()).then(|| digest_of(&(helper, entry)))
}

/// The file is read at each challenge, so a changed login needs no restart.
pub(super) async fn find(config: &Path, host: &str) -> Result<Option<Credential>, RegistryError> {
    let failed = |problem| RegistryError::Login { host: host.into(), problem };
    let in_file = |problem: String| failed(format!("{}: {problem}", config.display()));
    let config = read(config).await.map_err(in_file)?;
    let mut helper_error = None;
    if let Some(helper) = config.helper(host) {
        match ask_helper(helper, if host == HUB { HUB_KEY } else { host }).await {
            Ok(Some(credential)) => return Ok(Some(credential)),
            Ok(None) => {}
            Err(problem) => helper_error = Some(failed(format!("docker-credential-{helper}: {problem}"))),
        }
    }
    match config.stored(host).map_err(in_file)? {
        None => helper_error.map_or(Ok(None), Err),
        found => Ok(found),
    }
}

/// serde's own message may quote a secret.
pub(super) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes))
        .map_err(|error| format!("unexpected JSON at line {}, column {}", error.line(), error.column()))
}

/// Old versions of Docker wrote URLs as keys.
fn for_host<'a, T>(map: &'a Option<BTreeMap<String, T>>, host: &str) -> Option<&'a T> {
    let names_host = |key: &str| {
        let key = key.split_once("://").map_or(key, |(_, rest)| rest);
        canonical_host(key.split('/').next().unwrap_or(key)) == host
    };
    let map = map.as_ref()?;
    map.get(host).or_else(|| map.iter().find(|(key, _)| names_host(key)).map(|(_, value)| value))
}

impl Config {
    fn helper(&self, host: &str) -> Option<&String> {
        for_host(&self.cred_helpers, host).or(self.creds_store.as_ref()).filter(|it| !it.is_empty())
    }

    /// The login that the file itself holds for `host`.
    pub(super) fn stored(&self, host: &str) -> Result<Option<Credential>, String> {
        for_host(&self.auths, host).map_or(Ok(None), Entry::credential)
    }
}

impl Entry {
    fn credential(&self) -> Result<Option<Credential>, String> {
        let given = |field: &Option<String>| field.clone().filter(|it| !it.is_empty());
        if let Some(token) = given(&self.identitytoken) {
            return Ok(Some(Credential::Identity(token)));
        }
        if let Some(auth) = given(&self.auth) {
            let bytes = STANDARD_NO_PAD.decode(auth.trim().trim_end_matches('=')).unwrap_or_default();
            let text = String::from_utf8(bytes).unwrap_or_default();
            let (user, password) = text.split_once(':').ok_or("\"auth\" is not base64 of user:password")?;
            return Ok(Some(Credential::Password(Login::new(user, password.trim_end_matches(['\r', '\n'])))));
        }
        let pair = given(&self.username).zip(self.password.clone());
        Ok(pair.map(|(user, password)| Credential::Password(Login::new(user, password))))
    }
}

async fn ask_helper(helper: &str, server: &str) -> Result<Option<Credential>, String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        username: String,
        secret: String,
    }
    if helper.contains('/') {
        return Err("a helper's name has no slash".into());
    }
    let run = async {
        let mut child = tokio::process::Command::new(format!("docker-credential-{helper}"))
            .arg("get")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        // A helper that serves one registry need not read this.
        let _ = child.stdin.take().expect("it is piped").write_all(server.as_bytes()).await;
        let mut output = Vec::new();
        child.stdout.take().expect("it is piped").take(LARGEST).read_to_end(&mut output).await?;
        io::Result::Ok((child.wait().await?, output))
    };
    let outcome = tokio::time::timeout(HELPER_TIMEOUT, run).await.map_err(|_| "no answer in 30 s")?;
    let (status, output) = outcome.map_err(|error| format!("cannot run it: {error}"))?;
    if !status.success() {
        let has_none = String::from_utf8_lossy(&output).contains("credentials not found");
        return if has_none { Ok(None) } else { Err(format!("it ended with {status}")) };
    }
    Ok(match parse(&output)? {
        Answer { secret, .. } if secret.is_empty() => None,
        Answer { username, secret } if username == "<token>" => Some(Credential::Identity(secret)),
        Answer { username, secret } => Some(Credential::Password(Login::new(username, secret))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn found(config: &str, host: &str) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config).unwrap();
        match find(file.path(), host).await {
            Ok(Some(Credential::Password(login))) => format!("{} {}", login.username, login.password),
            Ok(Some(Credential::Identity(token))) => token,
            Ok(None) => "none".into(),
            Err(error) => error.to_string(),
        }
    }

    #[tokio::test]
    async fn each_spelling_of_a_login_is_found_for_its_host_alone() {
        let config = r#"{"auths": {
            "https://index.docker.io/v1/": {"auth": "dTpwOnE="},
            "a.test:5000": {"username": "u", "password": "p"},
            "b.test": {"auth": "dTo=", "identitytoken": "refresh"},
            "c.test": {}}}"#;
        let config = format!("\u{feff}{}", config.replace('\n', "\r\n"));
        for (host, login) in [
            (HUB, "u p:q"),
            ("a.test:5000", "u p"),
            ("a.test", "none"),
            ("b.test", "refresh"),
            ("c.test", "none"),
        ] {
            assert_eq!(found(&config, host).await, login);
        }
    }

    #[tokio::test]
    async fn a_broken_config_is_named_without_its_secrets() {
        let error = found(r#"{"auths": {"a.test": "secret"}}"#, "a.test").await;
        assert!(error.contains("line 1") && !error.contains("secret"), "{error}");
        let error = found(r#"{"credsStore": "aenv-absent"}"#, "a.test").await;
        assert!(error.contains("docker-credential-aenv-absent: cannot run it"), "{error}");
    }
}
