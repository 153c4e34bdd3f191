//! Settings for images, the caches and the snapshot repository, under AgentENV's names.

use std::{collections::BTreeMap, env, path::PathBuf};

use aenv_layerstore::{Access, Bucket, RepositorySettings};
use serde::Deserialize;

use super::Secret;

const GB: f64 = (1u64 << 30) as f64;

aenv_config::tables! {
    pub(crate) struct Image {
        resolver: Resolver,
        cache: Cache,
    }

    struct Resolver {
        search_registries: Vec<String>,
        allowed_registries: Option<Vec<String>>,
        insecure_registries: Vec<String>,
        mirrors: BTreeMap<String, Vec<String>>,
        try_referrers_overlaybd_prefixes: Option<Vec<String>>,
    }

    struct Cache {
        capacity_gb: Gigabytes = Gigabytes(100 << 30),
        remote_blocks: RemoteBlocks,
    }

    struct RemoteBlocks {
        max_size_gb: Gigabytes = Gigabytes(100 << 30),
    }

    pub(crate) struct Ublk {
        overlaybd: Overlaybd,
    }

    struct Overlaybd {
        download_enable: bool = true,
    }

    pub(crate) struct Snapshot {
        repository_backend: Kind,
        pack: bool = true,
        pack_after_secs: u32 = 10,
    }

    pub(crate) struct Backend {
        pub(super) posix_fs: PosixFs,
        oss: Oss,
    }

    pub(super) struct PosixFs {
        pub(super) snapshot_store: Option<PathBuf>,
    }

    struct Oss {
        endpoint: Option<String>,
        bucket: String,
        region: Option<String>,
        prefix: String,
        access_key_id: Option<String>,
        access_key_secret: Option<Secret>,
        security_token: Option<Secret>,
        addressing_style: Option<Addressing>,
    }
}

/// Read as GiB, with fractions. Held as bytes.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
pub(super) struct Gigabytes(pub(super) u64);

impl TryFrom<f64> for Gigabytes {
    type Error = &'static str;

    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the range is checked")]
    fn try_from(gb: f64) -> Result<Self, Self::Error> {
        let fits = (0.0..=1e6).contains(&gb);
        fits.then_some(Self((gb * GB) as u64)).ok_or("a size in GB must be from 0 to 1000000")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    #[default]
    PosixFs,
    #[serde(alias = "s3")]
    Oss,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Addressing {
    Path,
    Virtual,
}

impl super::Settings {
    pub(super) fn check_storage(&self) -> Result<(), String> {
        let oss = &self.backend.oss;
        match self.snapshot.repository_backend {
            Kind::Oss if oss.bucket.is_empty() => {
                Err("repository_backend is \"oss\", and backend.oss has no bucket".into())
            }
            Kind::Oss if oss.access_key_id.is_some() != oss.access_key_secret.is_some() => {
                Err("backend.oss needs both access_key_id and access_key_secret, or neither".into())
            }
            _ => Ok(()),
        }
    }

    /// How much disk the layers that can be fetched again may take.
    pub(crate) fn cache_capacity(&self) -> u64 {
        self.image.cache.capacity_gb.0
    }

    /// How old a captured layer is when it is packed, unless none is.
    pub(crate) fn pack_after(&self) -> Option<aenv_statemachine::Seconds> {
        self.snapshot.pack.then_some(aenv_statemachine::Seconds(self.snapshot.pack_after_secs))
    }

    pub(crate) fn block_cache_limit(&self) -> u64 {
        self.image.cache.remote_blocks.max_size_gb.0
    }

    /// Whether the repository was chosen, so that other nodes may be using it too.
    pub(crate) fn shares_repository(&self) -> bool {
        self.snapshot.repository_backend == Kind::Oss || self.backend.posix_fs.snapshot_store.is_some()
    }

    pub(crate) fn access(&self, home: &crate::home::Home) -> Access {
        let mut access = Access::default();
        let (resolver, registries) = (self.image.resolver.clone(), &mut access.registries);
        let docker = docker_dir();
        registries.docker_config = docker.as_ref().map(|dir| dir.join("config.json"));
        let dirs = docker.into_iter().chain(["/etc/docker".into()]);
        registries.certs_dirs = dirs.map(|dir| dir.join("certs.d")).collect();
        registries.mirrors = resolver.mirrors;
        registries.search = resolver.search_registries;
        registries.allowed = resolver.allowed_registries;
        registries.insecure = resolver.insecure_registries;
        registries.referrer_prefixes = resolver.try_referrers_overlaybd_prefixes;
        access.repository = match self.snapshot.repository_backend {
            Kind::Oss => RepositorySettings::S3(Box::new(self.backend.oss.clone().into())),
            Kind::PosixFs => {
                let store = self.backend.posix_fs.snapshot_store.clone();
                RepositorySettings::Posix(store.unwrap_or_else(|| home.snapshot_store()))
            }
        };
        access.peers = self.p2p.access(home);
        access.cache_dir = home.block_cache();
        access.cache_bytes = self.block_cache_limit();
        access.reserved_bytes = self.orchestrator.reserved_disk_mib(home) << 20;
        access.background_fill = self.ublk.overlaybd.download_enable;
        access
    }
}

fn docker_dir() -> Option<PathBuf> {
    let chosen = aenv_config::variable("DOCKER_CONFIG").map(PathBuf::from);
    let dir = chosen.or_else(|| Some(env::home_dir()?.join(".docker")))?;
    std::path::absolute(dir).ok()
}

impl From<Oss> for Bucket {
    fn from(oss: Oss) -> Self {
        let mut bucket = Self::default();
        (bucket.endpoint, bucket.name, bucket.region) = (oss.endpoint, oss.bucket, oss.region);
        (bucket.prefix, bucket.access_key_id) = (oss.prefix, oss.access_key_id);
        bucket.access_key_secret = oss.access_key_secret.map(|secret| secret.0);
        bucket.security_token = oss.security_token.map(|secret| secret.0);
        bucket.virtual_hosted = oss.addressing_style.map(|style| style == Addressing::Virtual);
        bucket
    }
}

#[cfg(test)]
mod tests {
    use super::super::parse;

    #[test]
    fn cache_size_may_be_whole_or_a_fraction_but_not_negative() {
        let capacity =
            |gb| parse(&format!("[image.cache]\ncapacity_gb = {gb}")).map(|it| it.cache_capacity());
        assert_eq!((capacity("2"), capacity("0.25")), (Ok(2 << 30), Ok(1 << 28)));
        assert!(["-1", "nan", "inf"].into_iter().all(|gb| capacity(gb).unwrap_err().contains("from 0 to")));
    }

    #[test]
    fn bucket_is_required_and_its_secret_is_never_printed() {
        let head = "[snapshot]\nrepository_backend = \"oss\"\n[backend.oss]\n";
        assert!(parse(head).unwrap_err().contains("no bucket"));
        let keys = "bucket = \"b\"\naccess_key_id = \"id\"\naccess_key_secret = \"hunter2\"";
        assert!(!format!("{:?}", parse(&format!("{head}{keys}")).unwrap()).contains("hunter2"));
        assert!(!parse(&format!("{head}{keys} oops")).unwrap_err().contains("hunter2"));
    }
}
