//! Names of images, as Docker spells them: `[host[:port]/]path[:tag][@digest]`.

use std::net::Ipv6Addr;

use derive_more::Display;

use super::{RegistryError, RegistrySettings};
use crate::Digest;

pub(super) const HUB: &str = "docker.io";
pub(super) const HUB_API: &str = "registry-1.docker.io";
const LONGEST_REPOSITORY: usize = 255;
const LONGEST_TAG: usize = 128;

/// `host[:port]/path`. Both parts have been checked, so they are safe in a URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Display)]
#[display("{host}/{path}")]
pub struct Repository {
    pub(crate) host: String,
    pub(crate) path: String,
}

/// Which manifest of a repository.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

/// The full name of an image.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
#[display("{repository}{}{version}", if matches!(version, Version::Tag(_)) { ':' } else { '@' })]
pub struct Reference {
    pub repository: Repository,
    pub version: Version,
}

fn bad(name: &str, problem: &'static str) -> RegistryError {
    RegistryError::Name { name: name.chars().take(400).collect(), problem }
}

impl Repository {
    /// Parses a name whose first component is its registry.
    pub fn parse(name: &str) -> Result<Self, RegistryError> {
        let (host, path) = name.split_once('/').ok_or_else(|| bad(name, "it has no registry"))?;
        if name.len() > LONGEST_REPOSITORY {
            return Err(bad(name, "it is longer than 255 characters"));
        }
        if !is_host(host) {
            return Err(bad(name, "a registry is host[:port], with no scheme and no login"));
        }
        if !path.split('/').all(is_component) {
            return Err(bad(name, "a repository is lower-case letters and digits, joined by . _ __ - or /"));
        }
        let host = canonical_host(host);
        let library = if host == HUB && !path.contains('/') { "library/" } else { "" };
        let repository = Self { host, path: format!("{library}{path}") };
        // A pointer keeps the full form, which must parse too.
        if repository.to_string().len() > LONGEST_REPOSITORY {
            return Err(bad(name, "in full, it is longer than 255 characters"));
        }
        Ok(repository)
    }

    pub(crate) fn at(&self, version: Version) -> Reference {
        Reference { repository: self.clone(), version }
    }
}

impl Reference {
    /// What `name` may mean, in the order in which to try. There is at least one.
    pub fn candidates(name: &str, settings: &RegistrySettings) -> Result<Vec<Self>, RegistryError> {
        let (repository, version) = split_version(name)?;
        let qualified = repository.split_once('/').is_some_and(|(first, _)| {
            first.contains(['.', ':']) || first == "localhost" || first.contains(char::is_uppercase)
        });
        let names = match &settings.search[..] {
            _ if qualified => vec![repository.to_owned()],
            [] => vec![format!("{HUB}/{repository}")],
            search => search.iter().map(|it| format!("{}/{repository}", it.trim_end_matches('/'))).collect(),
        };
        let all = names.iter().map(|name| Repository::parse(name)).collect::<Result<Vec<_>, _>>()?;
        let allowed = |repository: &&Repository| {
            let listed = |hosts: &Vec<String>| hosts.iter().any(|it| canonical_host(it) == repository.host);
            settings.allowed.as_ref().is_none_or(listed)
        };
        let candidates: Vec<_> = all.iter().filter(allowed).map(|it| it.at(version.clone())).collect();
        if candidates.is_empty() {
            return Err(RegistryError::NotAllowed(all[0].host.clone()));
        }
        Ok(candidates)
    }
}

fn split_version(name: &str) -> Result<(&str, Version), RegistryError> {
    if name.contains("://") {
        return Err(bad("...://...", "it has no scheme; list a plain-HTTP registry as insecure"));
    }
    let (rest, digest) = name.split_once('@').map_or((name, None), |(rest, it)| (rest, Some(it)));
    // What is before the @ may be a password, so it is not repeated.
    let problem = "a digest is sha256: and 64 lower-case hexadecimal digits";
    let digest = digest.map(|it| it.parse().map_err(|_| bad(&format!("...@{it}"), problem))).transpose()?;
    let (repository, tag) =
        rest.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((rest, "latest"));
    let word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    if tag.len() > LONGEST_TAG || !tag.starts_with(word) || !tag.chars().all(|c| word(c) || ".-".contains(c))
    {
        return Err(bad(
            name,
            "a tag is up to 128 letters, digits and _ . -, and starts with neither . nor -",
        ));
    }
    Ok((repository, digest.map_or_else(|| Version::Tag(tag.into()), Version::Digest)))
}

pub(super) fn canonical_host(host: &str) -> String {
    match host.to_ascii_lowercase() {
        host if host == "index.docker.io" || host == HUB_API => HUB.into(),
        host => host,
    }
}

fn is_host(text: &str) -> bool {
    let (host, port) = text.rsplit_once(':').filter(|_| !text.ends_with(']')).unwrap_or((text, "443"));
    let label = |it: &str| !it.is_empty() && it.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
    let host_is_valid = match host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(label),
    };
    host_is_valid && !port.starts_with('+') && port.parse::<u16>().is_ok_and(|port| port > 0)
}

fn is_component(text: &str) -> bool {
    let word = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let joins = |it: &str| matches!(it, "." | "_" | "__") || it.bytes().all(|c| c == b'-');
    text.starts_with(word) && text.ends_with(word) && text.split(word).all(joins)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meanings(name: &str, settings: &RegistrySettings) -> Result<String, String> {
        let all = Reference::candidates(name, settings).map_err(|error| error.to_string())?;
        Ok(all.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn names_mean_what_they_mean_to_docker() {
        let digest = Digest::of(b"");
        for (name, meaning) in [
            ("ubuntu", "docker.io/library/ubuntu:latest"),
            ("team/a__b--c.d:V1.0", "docker.io/team/a__b--c.d:V1.0"),
            ("index.docker.io/ubuntu:24.04", "docker.io/library/ubuntu:24.04"),
            ("localhost/a", "localhost/a:latest"),
            ("Host:5000/a/b", "host:5000/a/b:latest"),
            ("[::1]:5000/a:b", "[::1]:5000/a:b"),
            ("[::1]/a", "[::1]/a:latest"),
            (&format!("r.test/a:b@{digest}"), &format!("r.test/a@{digest}")),
        ] {
            assert_eq!(meanings(name, &RegistrySettings::default()).as_deref(), Ok(meaning));
        }
    }

    #[test]
    fn a_name_cannot_smuggle_anything_into_a_url_or_a_password_into_an_error() {
        let long = "a".repeat(300);
        let names = ["", "A", "a/", "a:", "a:-b", "a b", "r.test/../a", "r.test/a?b", "r.test/a#b", "a..b"];
        let more =
            ["r.test:0/a", "r.test:99999/a", "a@sha256:00", "https://u:secret@r.test/a", "u:secret@r/a"];
        for name in names.into_iter().chain(more).chain([&*long]) {
            let error = meanings(name, &RegistrySettings::default()).unwrap_err();
            assert!(error.contains("is not an image's name") && !error.contains("secret"), "{error}");
        }
    }

    #[test]
    fn the_limit_on_a_name_counts_its_full_form() {
        let longest = Repository::parse(&format!("docker.io/{}", "a".repeat(237))).unwrap();
        assert_eq!(Repository::parse(&longest.to_string()).unwrap(), longest);
        assert!(meanings(&"a".repeat(238), &RegistrySettings::default()).unwrap_err().contains("255"));
    }

    #[test]
    fn a_bare_name_is_sought_in_the_registries_that_are_allowed() {
        let mut settings =
            RegistrySettings { search: vec!["a.test/team/".into(), "b.test".into()], ..Default::default() };
        assert_eq!(meanings("x", &settings).unwrap(), "a.test/team/x:latest b.test/x:latest");
        settings.allowed = Some(vec!["B.test".into()]);
        assert_eq!(meanings("x", &settings).unwrap(), "b.test/x:latest");
        assert!(meanings("b.test:5000/x", &settings).unwrap_err().contains("not among the registries"));
    }
}
