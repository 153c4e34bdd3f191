//! `ADD` of a URL. This machine fetches it at each build, so that the cache follows its contents.

use std::io::Write;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::header::LAST_MODIFIED;
use percent_encoding::percent_decode_str;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Client, Url, redirect::Policy};
use sha2::digest::DynDigest;
use tempfile::NamedTempFile;

use super::files::LARGEST_ARCHIVE;
use crate::client::api::tls;
use crate::progress;

const MOST_REDIRECTS: usize = 10;
const PATIENCE: Duration = Duration::from_secs(60);
const METADATA: &str = "it leads to a link-local address, where clouds serve this machine's credentials";

pub(super) struct Download {
    pub(super) file: NamedTempFile,
    /// The last part of the URL's path.
    pub(super) name: String,
    /// In seconds since the Unix epoch, which is also what it is if the server does not say.
    pub(super) modified: u64,
}

/// A Dockerfile may be a stranger's, whose steps could pass on what was fetched.
fn is_metadata(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => {
            address.is_unicast_link_local() || address == Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)
        }
    }
}

fn names_metadata(url: &Url) -> bool {
    url.host_str().is_some_and(|host| host.trim_matches(['[', ']']).parse().is_ok_and(is_metadata))
}

struct Guarded;

impl Resolve for Guarded {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let found = Vec::from_iter(tokio::net::lookup_host((name.as_str(), 0)).await?);
            if found.iter().any(|it| is_metadata(it.ip())) {
                return Err(METADATA.into());
            }
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

fn hasher(checksum: &str) -> Result<(Box<dyn DynDigest>, &str)> {
    match checksum.split_once(':') {
        Some(("sha256", wanted)) => Ok((Box::new(sha2::Sha256::default()), wanted)),
        Some(("sha384", wanted)) => Ok((Box::new(sha2::Sha384::default()), wanted)),
        Some(("sha512", wanted)) => Ok((Box::new(sha2::Sha512::default()), wanted)),
        _ => bail!("--checksum is sha256:, sha384: or sha512:, and then hex digits"),
    }
}

pub(super) async fn download(url: &str, checksum: Option<&str>) -> Result<Download> {
    let (url, mut hasher) = (Url::parse(url)?, checksum.map(hasher).transpose()?);
    ensure!(!names_metadata(&url), METADATA);
    let last = url.path_segments().and_then(|mut it| it.rfind(|it| !it.is_empty())).unwrap_or_default();
    let name = percent_decode_str(last).decode_utf8_lossy();
    let name =
        name.rsplit('/').next().filter(|it| !["", ".", ".."].contains(it)).unwrap_or("__unnamed__").into();

    let redirects = Policy::custom(|attempt| match attempt.previous().len() {
        _ if names_metadata(attempt.url()) => attempt.error(METADATA),
        count if count > MOST_REDIRECTS => attempt.error("it is redirected more than 10 times"),
        _ => attempt.follow(),
    });
    // A plain URL may redirect to one with TLS, and needs no certificate if it does not.
    let tls = if url.scheme() == "https" { tls(true) } else { tls(true).or_else(|_| tls(false)) }?;
    let client = Client::builder().tls_backend_preconfigured(tls).dns_resolver(Guarded).redirect(redirects);
    let client = client.user_agent("aenv").connect_timeout(PATIENCE).read_timeout(PATIENCE).build()?;
    let failed = |error: reqwest::Error| anyhow!(error.without_url());
    let mut answer = client.get(url).send().await.and_then(|it| it.error_for_status()).map_err(failed)?;
    let modified = answer.headers().get(LAST_MODIFIED).and_then(|it| {
        let time = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(it.as_bytes()).ok()?;
        time.as_second().try_into().ok()
    });

    let (mut file, bar) =
        (NamedTempFile::new().context("cannot make a file")?, progress::bar("ADD", "fetching"));
    bar.set_length(answer.content_length().unwrap_or(0));
    while let Some(piece) = answer.chunk().await.map_err(failed)? {
        bar.inc(piece.len() as u64);
        ensure!(bar.position() <= LARGEST_ARCHIVE, "it is larger than 20 GiB");
        hasher.iter_mut().for_each(|(hasher, _)| hasher.update(&piece));
        file.write_all(&piece).context("cannot store it")?;
    }
    bar.finish_and_clear();
    if let Some((hasher, wanted)) = hasher {
        let found = hex::encode(hasher.finalize());
        ensure!(found.eq_ignore_ascii_case(wanted), "its checksum is {found}, not {wanted}");
    }
    Ok(Download { file, name, modified: modified.unwrap_or(0) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn link_local_addresses_are_known_in_every_spelling() {
        let is_refused = |host: &str| names_metadata(&format!("http://{host}/").parse().unwrap());
        for host in ["169.254.7.7", "0xa9fe0707", "[::ffff:169.254.7.7]", "[fe80::7]", "[fd00:ec2::254]"] {
            assert!(is_refused(host), "{host}");
        }
        assert!(!["127.0.0.1", "10.0.0.1", "files.test"].into_iter().any(is_refused));
    }
}
