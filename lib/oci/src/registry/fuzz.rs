//! What the fuzzer checks of names, challenges and Docker's `config.json`. Nothing is sent or run.

use base64::{Engine, engine::general_purpose::STANDARD};
use reqwest::Url;
use serde_json::json;

use super::RegistrySettings;
use super::{
    Login, Reference, Repository,
    auth::Challenge,
    login::{self, Config, Credential},
};

/// A name that is accepted can be stored and read back, and stays in its place in a URL.
pub fn reference(name: &str) {
    let only = RegistrySettings { allowed: Some(vec!["a.test".into()]), ..RegistrySettings::default() };
    assert!(Reference::candidates(name, &only).iter().flatten().all(|it| it.repository.host == "a.test"));

    for reference in Reference::candidates(name, &RegistrySettings::default()).unwrap_or_default() {
        let Reference { repository, version } = reference;
        // This is how a pointer keeps it.
        assert_eq!(Repository::parse(&repository.to_string()).unwrap(), repository);
        let path = format!("/v2/{}/manifests/{version}", repository.path);
        if let Ok(url) = Url::parse(&format!("https://{}{path}", repository.host)) {
            assert_eq!((url.username(), url.path(), url.query(), url.fragment()), ("", &*path, None, None));
        }
    }
}

/// `text` as a `WWW-Authenticate` header, and as a quoted value in one, where it stays a value.
pub fn challenge(text: &str) {
    assert_eq!(Challenge::parse(text), Challenge::parse(&format!(" ,{text}")));
    let quoted = text.replace('\\', "\\\\").replace('"', "\\\"");
    let header = format!(r#"Basic realm="{quoted}", Bearer service="{quoted}",realm="https://a.test/""#);
    let bearer = Challenge::Bearer { realm: "https://a.test/".parse().unwrap(), service: Some(text.into()) };
    assert_eq!(Challenge::parse(&header), Some(bearer));
}

/// `text` as a `config.json`, which no error quotes, and as a password in one, which only its host gets.
pub fn docker_config(text: &str) {
    let stored = |text: &str, host| login::parse::<Config>(text.as_bytes())?.stored(host);
    for host in ["a.test", "docker.io"] {
        if let Err(problem) = stored(text, host) {
            let words = problem.replace(|c: char| c.is_ascii_digit(), "");
            let known = ["unexpected JSON at line , column ", "\"auth\" is not base of user:password"];
            assert!(known.contains(&&*words), "an error may quote a secret: {problem}");
        }
    }
    let auth = STANDARD.encode(format!("user:{text}"));
    let config = json!({"auths": {"https://a.test/v1/": {"auth": auth}}}).to_string();
    let login = Login::new("user", text.trim_end_matches(['\r', '\n']));
    assert!(matches!(stored(&config, "a.test"), Ok(Some(Credential::Password(it))) if it == login));
    assert!(matches!(stored(&config, "a.test:5000"), Ok(None)));
}
