//! A repository in a bucket.

use std::{io, time::Duration};

use bytes::Bytes;
use futures_util::{TryStreamExt, future::join_all};
use object_store::{
    BackoffConfig, ClientConfigKey, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey},
    path::Path,
};
use parking_lot::Mutex;
use reqwest::Url;
use tokio::sync::Semaphore;

use super::multipart::{Note, PARTS_IN_MEMORY};
use super::{DELETIONS_AT_ONCE, Entry};
use crate::{
    Bucket,
    repository::error::{RepositoryError, Result},
};

/// The domains of Aliyun OSS and Tencent COS, which refuse a bucket's name in the path.
const VIRTUAL_HOSTED_ONLY: [&str; 2] = [".aliyuncs.com", ".myqcloud.com"];

pub(super) struct S3 {
    pub(super) client: AmazonS3,
    prefix: Path,
    pub(super) buffers: Semaphore,
    /// The keys of the notes of uploads that are over, with the note if it has yet to be aborted.
    pub(super) notes: Mutex<Vec<(String, Option<Note>)>>,
}

impl S3 {
    pub(super) fn new(bucket: &Bucket, timeout: Duration) -> Result<Self> {
        let wrong = |problem: &dyn ToString| RepositoryError::Settings(problem.to_string());
        check(bucket).map_err(|problem| wrong(&problem))?;
        let prefix = Path::parse(&bucket.prefix).map_err(|error| wrong(&format!("prefix: {error}")))?;
        aenv_oci::https::install_cryptography();

        let has_keys = bucket.access_key_id.is_some();
        let mut builder = if has_keys { AmazonS3Builder::new() } else { AmazonS3Builder::from_env() };
        let endpoint = (bucket.endpoint.clone())
            .or_else(|| builder.get_config_value(&AmazonS3ConfigKey::S3Endpoint))
            .or_else(|| builder.get_config_value(&AmazonS3ConfigKey::Endpoint))
            .map(|text| endpoint(&text, bucket).map_err(|problem| wrong(&problem)))
            .transpose()?;
        let virtual_hosted = endpoint.as_ref().map_or(bucket.virtual_hosted == Some(true), |it| it.1);
        let endpoint = endpoint.map(|(url, _)| url);
        let plain = endpoint.as_ref().is_some_and(|it| it.starts_with("http:"));
        for (key, value) in [
            (AmazonS3ConfigKey::S3Endpoint, &endpoint),
            (AmazonS3ConfigKey::Region, &bucket.region),
            (AmazonS3ConfigKey::AccessKeyId, &bucket.access_key_id),
            (AmazonS3ConfigKey::SecretAccessKey, &bucket.access_key_secret),
            (AmazonS3ConfigKey::Token, &bucket.security_token),
        ] {
            if let Some(value) = value {
                builder = builder.with_config(key, value);
            }
        }
        let builder = builder
            .with_bucket_name(&bucket.name)
            .with_virtual_hosted_style_request(virtual_hosted)
            // Several services lack it, or answer it in a way that passes for success.
            .with_disable_bulk_delete(true)
            .with_allow_http(plain)
            .with_config(
                AmazonS3ConfigKey::Client(ClientConfigKey::Timeout),
                format!("{}s", timeout.as_secs()),
            )
            // The retries outlast the second for which R2 and GCS refuse another change to a key.
            .with_retry(RetryConfig {
                backoff: BackoffConfig {
                    init_backoff: Duration::from_millis(200),
                    max_backoff: Duration::from_secs(1),
                    ..Default::default()
                },
                max_retries: 6,
                retry_timeout: Duration::from_secs(5),
            });
        // The client refuses to start on a host without CA certificates, even for plain HTTP.
        let without_certificates = || {
            let key = AmazonS3ConfigKey::Client(ClientConfigKey::NoSystemCertificates);
            builder.clone().with_config(key, "true").build()
        };
        let client = match (plain, has_keys) {
            (true, true) => without_certificates(),
            // Credentials may still come over TLS.
            (true, false) => builder.clone().build().or_else(|_| without_certificates()),
            (false, _) => builder.clone().build(),
        };
        let client =
            client.map_err(|error| wrong(&format!("{error} (HTTPS needs the host's CA certificates)")))?;
        Ok(Self { client, prefix, buffers: Semaphore::new(PARTS_IN_MEMORY), notes: Mutex::default() })
    }

    pub(super) fn path(&self, key: &str) -> io::Result<Path> {
        Path::parse(format!("{}/{key}", self.prefix)).map_err(io::Error::other)
    }

    pub(super) async fn put(&self, key: &str, bytes: Bytes) -> io::Result<()> {
        self.client.put(&self.path(key)?, bytes.into()).await?;
        Ok(())
    }

    pub(super) async fn create(&self, key: &str, bytes: Bytes) -> io::Result<()> {
        let path = self.path(key)?;
        match self.client.put_opts(&path, bytes.clone().into(), PutMode::Create.into()).await {
            Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => Ok(()),
            // Some services have no conditional writes.
            Err(error) if error.to_string().contains("NotImplemented") => self.put(key, bytes).await,
            Err(error) => Err(error.into()),
        }
    }

    pub(super) async fn delete(&self, keys: &[String]) -> io::Result<()> {
        let paths = keys.iter().map(|key| self.path(key)).collect::<io::Result<Vec<_>>>()?;
        for batch in paths.chunks(DELETIONS_AT_ONCE) {
            // None is dropped when another fails, or it might land after its caller had gone on.
            for outcome in join_all(batch.iter().map(|path| self.client.delete(path))).await {
                match outcome {
                    Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        Ok(())
    }

    pub(super) async fn list(&self, directory: &str) -> io::Result<Vec<Entry>> {
        let directory = self.path(directory)?;
        let prefix = format!("{directory}/");
        let objects: Vec<_> = self.client.list(Some(&directory)).try_collect().await?;
        let entries = objects.into_iter().filter_map(|object| {
            let name = object.location.as_ref().strip_prefix(&prefix)?.to_owned();
            Some(Entry {
                name,
                size: object.size,
                stamp: format!("{:?} {}", object.e_tag, object.last_modified),
            })
        });
        Ok(entries.collect())
    }

    pub(super) async fn children(&self, directory: &str) -> io::Result<Vec<String>> {
        let listing = self.client.list_with_delimiter(Some(&self.path(directory)?)).await?;
        Ok(listing.common_prefixes.iter().filter_map(|it| it.filename().map(String::from)).collect())
    }
}

/// These go into URLs and headers, where the client does not check them.
fn check(bucket: &Bucket) -> Result<(), String> {
    let is_label = |text: &str| {
        text.starts_with(|it: char| it.is_ascii_alphanumeric())
            && text.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
    };
    for (what, text) in [("bucket", Some(&bucket.name)), ("region", bucket.region.as_ref())] {
        if let Some(text) = text.filter(|text| !is_label(text)) {
            return Err(format!("the {what} {text:?} is not a name of letters, digits, ., _ and -"));
        }
    }
    let (id, secret, token) = (&bucket.access_key_id, &bucket.access_key_secret, &bucket.security_token);
    for (what, text) in [("access_key_id", id), ("access_key_secret", secret), ("security_token", token)] {
        if text.as_ref().is_some_and(|it| it.is_empty() || !it.chars().all(|it| it.is_ascii_graphic())) {
            return Err(format!("{what} is empty, or holds a space or a character that is not ASCII"));
        }
    }
    if id.is_some() != secret.is_some() || (token.is_some() && id.is_none()) {
        return Err("set both access_key_id and access_key_secret, or no key at all".into());
    }
    Ok(())
}

/// The endpoint as the client wants it, and whether that is with the bucket in its host name.
fn endpoint(text: &str, bucket: &Bucket) -> Result<(String, bool), &'static str> {
    let url = Url::parse(&if text.contains("://") { text.into() } else { format!("https://{text}") });
    let is_bare = |url: &Url| {
        url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
            && url.fragment().is_none()
    };
    let mut url = (url.ok())
        .filter(|url| matches!(url.scheme(), "http" | "https") && is_bare(url))
        .ok_or("the endpoint is not an http or https URL without a login or a query")?;
    let needs_it = url.domain().is_some_and(|host| VIRTUAL_HOSTED_ONLY.iter().any(|it| host.ends_with(it)));
    let virtual_hosted = bucket.virtual_hosted.unwrap_or(needs_it);
    if virtual_hosted {
        let host = url.domain().ok_or("virtual-hosted addressing needs a host name as the endpoint")?;
        if !host.starts_with(&format!("{}.", bucket.name)) {
            let host = format!("{}.{host}", bucket.name);
            url.set_host(Some(&host)).map_err(|_| "the bucket's name cannot be part of a host name")?;
        }
    }
    Ok((url.as_str().trim_end_matches('/').into(), virtual_hosted))
}

/// Keeps only the code of S3's error document. The rest may repeat the request, with its key and token.
pub(super) fn without_echo(message: &str) -> String {
    let Some(start) = message.find("<?xml").or_else(|| message.find("<Error")) else {
        return message.into();
    };
    let code = message.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<'));
    format!("{}{}", &message[..start], code.map_or("", |(code, _)| code))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bucket_goes_in_the_host_name_where_the_service_insists() {
        for (given, virtual_hosted, used) in [
            ("oss-cn-beijing.aliyuncs.com", None, "https://b.oss-cn-beijing.aliyuncs.com"),
            (
                "http://b.oss-cn-beijing-internal.aliyuncs.com/",
                None,
                "http://b.oss-cn-beijing-internal.aliyuncs.com",
            ),
            ("cos.ap-beijing.myqcloud.com", None, "https://b.cos.ap-beijing.myqcloud.com"),
            ("cos.ap-beijing.myqcloud.com", Some(false), "https://cos.ap-beijing.myqcloud.com"),
            ("store.test:9000", None, "https://store.test:9000"),
            ("store.test:9000", Some(true), "https://b.store.test:9000"),
        ] {
            let bucket = Bucket { name: "b".into(), virtual_hosted, ..Bucket::default() };
            assert_eq!(endpoint(given, &bucket), Ok((used.into(), used.contains("//b."))));
        }
    }
}
