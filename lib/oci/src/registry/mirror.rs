//! Mirrors, which are asked before the registry that they stand for.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{Client, RegistryError, Repository, reference::canonical_host};

/// For this long after it has failed, a mirror is asked last.
const DEMOTED_FOR: Duration = Duration::from_secs(30);

struct Mirror {
    host: String,
    /// Empty, or ends in a slash.
    prefix: String,
    is_plain: bool,
}

#[derive(Default)]
pub(super) struct Mirrors {
    by_registry: HashMap<String, Vec<Mirror>>,
    /// Hosts that are down, and `host/path` that failed otherwise, with the time.
    failures: Mutex<HashMap<String, Instant>>,
}

impl Mirror {
    fn parse(url: &str) -> Option<Self> {
        let (scheme, place) = url.split_once("://").unwrap_or(("https", url));
        let place = format!("{}/", place.trim_end_matches('/'));
        let Repository { host, .. } = Repository::parse(&format!("{place}image")).ok()?;
        let prefix = place.split_once('/')?.1.into();
        matches!(scheme, "http" | "https").then_some(Self { host, prefix, is_plain: scheme == "http" })
    }
}

impl Mirrors {
    pub(super) fn new(settings: &BTreeMap<String, Vec<String>>) -> Result<Self, RegistryError> {
        let mut mirrors = Self::default();
        for (registry, urls) in settings {
            let wrong = |problem| RegistryError::Setup(format!("the mirrors of {registry:?}: {problem}"));
            if registry.contains('/') || Mirror::parse(registry).is_none() {
                return Err(wrong("a registry is host[:port]"));
            }
            for url in urls {
                // It is not repeated, since it may hold a password.
                let problem = "each is [http[s]://]host[:port][/prefix], with no login";
                let mirror = Mirror::parse(url).ok_or_else(|| wrong(problem))?;
                mirrors.by_registry.entry(canonical_host(registry)).or_default().push(mirror);
            }
        }
        Ok(mirrors)
    }

    /// The hosts that are given with `http://`.
    pub(super) fn plain(&self) -> impl Iterator<Item = String> {
        self.by_registry.values().flatten().filter(|it| it.is_plain).map(|it| it.host.clone())
    }

    /// Where `repository` is in each of its mirrors.
    pub(super) fn of(&self, repository: &Repository) -> Vec<Repository> {
        let mirrors = self.by_registry.get(&repository.host).into_iter().flatten();
        let place =
            |it: &Mirror| Repository { host: it.host.clone(), path: it.prefix.clone() + &repository.path };
        mirrors.map(place).collect()
    }

    /// For a failure that shows only after a mirror has begun to answer.
    pub(super) fn suspect(&self, repository: &Repository) {
        self.of(repository).iter().for_each(|place| self.demote(place.to_string()));
    }

    pub(super) fn demote(&self, key: String) {
        let mut failures = self.failures.lock();
        failures.retain(|_, at| at.elapsed() < DEMOTED_FOR);
        failures.insert(key, Instant::now());
    }

    fn is_demoted(&self, place: &Repository) -> bool {
        let failures = self.failures.lock();
        let is_recent = |key: &String| failures.get(key).is_some_and(|at| at.elapsed() < DEMOTED_FOR);
        is_recent(&place.host) || is_recent(&place.to_string())
    }
}

impl Client {
    /// Asks each mirror of `repository` once, and the registry, whose error is the one that counts. But if what is
    /// sought `is_known` to exist, a mirror that is away may be the only one that has it.
    pub(super) async fn ask_around<T, F>(
        &self,
        repository: &Repository,
        is_known: bool,
        ask: impl Fn(Self, Repository) -> F,
    ) -> Result<T, RegistryError>
    where
        F: Future<Output = Result<T, RegistryError>>,
    {
        let mirrors = if self.asks_mirrors { self.mirrors.of(repository) } else { Vec::new() };
        let (demoted, sound): (Vec<_>, Vec<_>) =
            mirrors.into_iter().partition(|it| self.mirrors.is_demoted(it));
        let (mut failure, mut outage) = (None, None);
        for place in sound.into_iter().map(Some).chain([None]).chain(demoted.into_iter().map(Some)) {
            let Some(place) = place else {
                match ask(self.clone(), repository.clone()).await {
                    Ok(answer) => return Ok(answer),
                    Err(error) => failure = Some(error),
                }
                continue;
            };
            // The caller's login is for the registry alone.
            let client = Self { login: None, transport: self.mirror_transport.clone(), ..self.clone() };
            match ask(client, place.clone()).await {
                Ok(answer) => return Ok(answer),
                Err(error) if error.is_permanent() => {
                    tracing::debug!(mirror = place.host, %error, "a mirror is passed over");
                    self.mirrors.demote(place.to_string());
                }
                Err(error) => {
                    if !self.mirrors.is_demoted(&place) {
                        tracing::warn!(mirror = place.host, %error, "a mirror is failing");
                    }
                    outage = is_known.then(|| format!("the mirror {} is failing ({error})", place.host));
                    self.mirrors.demote(place.host);
                }
            }
        }
        Err(match (failure.expect("the registry has been asked"), outage) {
            (refusal, Some(outage)) if refusal.is_permanent() => {
                RegistryError::lasting(&repository.to_string(), format!("{outage}, and {refusal}"))
            }
            (failure, _) => failure,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mirrors(registry: &str, urls: &[&str]) -> Result<Mirrors, RegistryError> {
        Mirrors::new(&[(registry.into(), urls.iter().map(|&it| it.into()).collect())].into())
    }

    #[test]
    fn a_mirror_of_docker_hub_is_given_the_full_path() {
        let mirrors = mirrors("index.docker.io", &["https://a.test/", "http://b.test:5000/hub"]).unwrap();
        let places = mirrors.of(&Repository::parse("docker.io/ubuntu").unwrap());
        let places = Vec::from_iter(places.iter().map(ToString::to_string));
        assert_eq!(places, ["a.test/library/ubuntu", "b.test:5000/hub/library/ubuntu"]);
        assert_eq!(Vec::from_iter(mirrors.plain()), ["b.test:5000"]);
        assert_eq!(mirrors.of(&Repository::parse("r.test/ubuntu").unwrap()), []);
    }

    #[test]
    fn a_wrong_mirror_is_refused_without_its_password() {
        for (registry, url) in [
            ("r.test/a", "a.test"),
            ("r.test", "ftp://a.test"),
            ("r.test", ""),
            ("r.test", "https://u:secret@a.test"),
        ] {
            let error = mirrors(registry, &[url]).err().unwrap().to_string();
            assert!(error.contains("host[:port]") && !error.contains("secret"), "{error}");
        }
    }
}
