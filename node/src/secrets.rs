//! The API keys, sandboxes' tokens, and the encryption of secrets in the journal and in files.

use std::{fs, io, path::Path, path::PathBuf};

use aenv_fs::write_durably;
use aenv_keys::{KeyError, KeyFile, Keyring};
use aenv_statemachine::{SandboxId, Sealed, Snapshot};
use chacha20poly1305::{XChaCha20Poly1305, aead::Aead};
use hmac::{Hmac, Mac};
use serde::{Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};

use crate::{
    config::Settings,
    variables::{Environment, Variables},
};

/// Version 1 has neither [`STARTUP`] nor [`IMAGE`].
const SEALED_VERSION: u8 = 2;
const NONCE_BYTES: usize = 24;
/// No variable's name has an `=`.
const STARTUP: &str = "=startup";
/// The image's variables, as JSON. The others are laid over them.
const IMAGE: &str = "=image";
const SEED_FILE: &str = "token-seed";

#[derive(Debug, thiserror::Error)]
pub(crate) enum SecretsError {
    #[error("cannot read or create {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{} is missing or damaged, and the journal's sandboxes need it: restore it from a backup", .0.display())]
    Lost(PathBuf),
    #[error(transparent)]
    Keys(#[from] KeyError),
    #[error("a sandbox's environment cannot be decrypted with secrets/journal-key")]
    Unseal,
    #[error(
        "this home's sandboxes hold tokens from the seed in {}, which another seed would void: set \
         AENV_SANDBOX_ACCESS_TOKEN_HASH_SEED on every node to that file's contents, or start this node as \
         before and kill its sandboxes first", .0.display()
    )]
    SeedInUse(PathBuf),
    #[error(
        "a takeover cannot change the token seed: set AENV_SANDBOX_ACCESS_TOKEN_HASH_SEED on every node to \
         the contents of {}, or stop the running node first", .0.display()
    )]
    SeedAtTakeover(PathBuf),
}

/// The seed that a cluster's nodes share, so that a sandbox's tokens are good on each of them.
pub(crate) struct SharedSeed([u8; 32]);

impl SharedSeed {
    /// The configured seed, or else one from the cluster's key.
    pub(crate) fn of(settings: &Settings) -> Option<Self> {
        let seed = settings.sandbox.access_token_hash_seed.as_ref().map(|seed| Self::given(seed.expose()));
        seed.or_else(|| settings.cluster.key.as_ref().map(|key| Self::derived("cluster key", key.expose())))
    }

    /// Text in the form of the seed's file is that seed, so that a cluster can grow around one home.
    fn given(text: &str) -> Self {
        hex::FromHex::from_hex(text).map_or_else(|_| Self::derived("seed", text), Self)
    }

    fn derived(from: &str, text: &str) -> Self {
        Self(Sha256::digest(format!("aenv token seed\0{from}\0{text}")).into())
    }

    /// Whether the seed in `dir`, if it has one, is this one.
    fn compare(&self, dir: &Path) -> Result<Option<bool>, SecretsError> {
        match read_or_create(&dir.join(SEED_FILE), || None) {
            Err(SecretsError::Lost(_)) => Ok(None),
            stored => Ok(Some(stored?.eq_ignore_ascii_case(&hex::encode(self.0)))),
        }
    }

    /// Refuses, before a running node is disturbed, a seed that its sandboxes might not survive.
    pub(crate) fn check_takeover(&self, dir: &Path) -> Result<(), SecretsError> {
        match self.compare(dir)? {
            Some(false) => Err(SecretsError::SeedAtTakeover(dir.join(SEED_FILE))),
            _ => Ok(()),
        }
    }

    /// Makes it the seed in `dir`, unless sandboxes hold tokens from another.
    pub(crate) fn adopt(&self, dir: &Path, has_sandboxes: bool) -> Result<(), SecretsError> {
        let path = dir.join(SEED_FILE);
        match self.compare(dir)? {
            Some(true) => Ok(()),
            Some(false) if has_sandboxes => Err(SecretsError::SeedInUse(path)),
            None if has_sandboxes => Err(SecretsError::Lost(path)),
            _ => write_durably(&path, format!("{}\n", hex::encode(self.0)).as_bytes(), 0o600)
                .map_err(|cause| SecretsError::File { path, cause }),
        }
    }
}

/// The default key is `AENV_API_KEY`, or else in `dir`, or else a container's secret, or else new.
pub(crate) fn open_keyring(dir: &Path, named: &Path) -> Result<Keyring, SecretsError> {
    let (own, mounted) = (dir.join("api-key"), Path::new("/run/secrets/api-key"));
    let default = match aenv_config::variable("AENV_API_KEY") {
        Some(key) => key.to_string_lossy().into_owned(),
        None if !own.exists() && mounted.exists() => read_or_create(mounted, || None)?,
        None => read_or_create(&own, || Some(aenv_keys::generate()))?,
    };
    Ok(Keyring::new(&default, Some(KeyFile::new(named)))?)
}

pub(crate) struct Secrets {
    pub(crate) keys: Keyring,
    token_seed: [u8; 32],
    cipher: XChaCha20Poly1305,
}

impl Secrets {
    /// Reads the secrets in `dir`. Missing ones are generated, unless the journal relies on them.
    pub(crate) fn open(dir: &Path, keys: Keyring, journal_is_empty: bool) -> Result<Self, SecretsError> {
        let key = |name| {
            let path = dir.join(name);
            let text = read_or_create(&path, || journal_is_empty.then(|| hex::encode(random::<32>())))?;
            <[u8; 32] as hex::FromHex>::from_hex(text).map_err(|_| SecretsError::Lost(path))
        };
        Ok(Self {
            keys,
            token_seed: key(SEED_FILE)?,
            cipher: chacha20poly1305::KeyInit::new(&key("journal-key")?.into()),
        })
    }

    pub(crate) fn access_token(&self, sandbox: SandboxId) -> String {
        hex::encode(self.mac("access token", sandbox.to_string().as_bytes()))
    }

    pub(crate) fn traffic_token(&self, sandbox: SandboxId) -> String {
        hex::encode(self.mac("traffic token", sandbox.to_string().as_bytes()))
    }

    /// A hash of a request that does not help to guess the secrets in it.
    pub(crate) fn fingerprint(&self, request: &[u8]) -> [u8; 32] {
        self.mac("request", request)
    }

    fn mac(&self, purpose: &str, message: &[u8]) -> [u8; 32] {
        let mac = Hmac::<Sha256>::new_from_slice(&self.token_seed).expect("HMAC takes a key of any length");
        mac.chain_update(purpose).chain_update([0]).chain_update(message).finalize().into_bytes().into()
    }

    /// A version byte, a nonce, then the variables as JSON under XChaCha20-Poly1305. A template's start
    /// command is as secret as they are, and is sealed with them.
    pub(crate) fn seal(&self, variables: Variables, startup: Option<String>) -> Option<Sealed> {
        const IS_JSON: &str = "a map of strings is JSON";
        let Variables { all: mut entries, of_image } = variables;
        if entries.is_empty() && startup.is_none() {
            return None;
        }
        entries.retain(|name, value| of_image.get(name) != Some(value));
        entries.insert(IMAGE.into(), serde_json::to_string(&of_image).expect(IS_JSON));
        entries.extend(startup.map(|text| (STARTUP.into(), text)));
        Some(Sealed(self.encrypt_json(SEALED_VERSION, &entries)))
    }

    fn encrypt_json(&self, version: u8, value: &impl Serialize) -> Vec<u8> {
        let (nonce, plain) =
            (random::<NONCE_BYTES>(), serde_json::to_vec(value).expect("its keys are strings"));
        let secret = self.cipher.encrypt(&nonce.into(), plain.as_slice()).expect("it is far below 256 GiB");
        [&[version], nonce.as_slice(), &secret].concat()
    }

    /// `bytes` are those after the version.
    fn decrypt_json<T: DeserializeOwned>(&self, bytes: &[u8]) -> Option<T> {
        let (nonce, secret) = bytes.split_first_chunk::<NONCE_BYTES>()?;
        serde_json::from_slice(&self.cipher.decrypt(nonce.into(), secret).ok()?).ok()
    }

    /// Writes a file in the form of [`Secrets::seal`], durably. Blocks.
    pub(crate) fn write_sealed(&self, path: &Path, version: u8, value: &impl Serialize) -> io::Result<()> {
        write_durably(path, &self.encrypt_json(version, value), 0o600)
    }

    /// The error for a version above `newest` is of the kind `Unsupported`. Blocks.
    pub(crate) fn read_sealed<T: DeserializeOwned>(&self, path: &Path, newest: u8) -> io::Result<T> {
        let refusal = |kind, why| io::Error::new(kind, format!("{} {why}", path.display()));
        match fs::read(path)?.split_first() {
            Some((version, _)) if *version > newest => {
                Err(refusal(io::ErrorKind::Unsupported, "was written by a newer release: upgrade aenv"))
            }
            parts => parts.and_then(|(_, rest)| self.decrypt_json(rest)).ok_or_else(|| {
                refusal(io::ErrorKind::InvalidData, "cannot be decrypted with secrets/journal-key")
            }),
        }
    }

    /// What commands get.
    pub(crate) fn unseal(&self, sealed: Option<&Sealed>) -> Result<Environment, SecretsError> {
        Ok(self.variables(sealed)?.all)
    }

    pub(crate) fn variables_of(&self, snapshot: &Snapshot) -> Result<Variables, SecretsError> {
        self.variables(snapshot.env.as_ref())
    }

    /// Version 1 does not tell an image's variables from a create's, not even in a build's result, which may
    /// have begun from a sandbox's snapshot. So none of its variables counts as the image's.
    fn variables(&self, sealed: Option<&Sealed>) -> Result<Variables, SecretsError> {
        let mut entries = self.decrypt(sealed)?;
        entries.remove(STARTUP);
        let of_image = entries.remove(IMAGE).map(|json| serde_json::from_str::<Environment>(&json));
        let of_image = of_image.transpose().map_err(|_| SecretsError::Unseal)?.unwrap_or_default();
        Ok(Variables { all: of_image.clone().into_iter().chain(entries).collect(), of_image })
    }

    pub(crate) fn unseal_startup(&self, sealed: Option<&Sealed>) -> Result<Option<String>, SecretsError> {
        Ok(self.decrypt(sealed)?.remove(STARTUP))
    }

    fn decrypt(&self, sealed: Option<&Sealed>) -> Result<Environment, SecretsError> {
        let Some(Sealed(bytes)) = sealed else { return Ok(Environment::new()) };
        let [1..=SEALED_VERSION, rest @ ..] = &bytes[..] else {
            return Err(SecretsError::Unseal);
        };
        self.decrypt_json(rest).ok_or(SecretsError::Unseal)
    }
}

fn read_or_create(path: &Path, generate: impl FnOnce() -> Option<String>) -> Result<String, SecretsError> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let text = generate().ok_or_else(|| SecretsError::Lost(path.into()))?;
            write_durably(path, format!("{text}\n").as_bytes(), 0o600).map(|()| text)
        }
        read => read,
    };
    let text = text.map_err(|cause| SecretsError::File { path: path.into(), cause })?;
    Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let flags = rustix::rand::GetRandomFlags::empty();
    let filled = rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, flags));
    assert_eq!(filled, Ok(N), "the kernel always fills a request of up to 256 bytes");
    bytes
}

pub(crate) fn new_id<T: From<u128>>() -> T {
    uuid::Uuid::new_v4().as_u128().into()
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::variables::environment;

    const SEALED_V1: &str = "015cf357a3a4f3271577b3c02e8b047eac8a761155ba101cc8895ef357397b2c2216bfaf49ba565b226b0bd6cf47da4be466";
    const TOKEN_V1: &str = "6a2a77d739093343bad689bbc35690808694e3ad1078f1b01ba12e61554ff9fd";
    const TRAFFIC_TOKEN_V1: &str = "951eaacea04a536b2471a74f6195a485e4d0b7e47a0d9c1fbd4da033559fbdcb";

    fn keys() -> Keyring {
        Keyring::new("key", None).unwrap()
    }

    pub(crate) fn with_known_keys() -> Secrets {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("token-seed"), "01".repeat(32)).unwrap();
        fs::write(dir.path().join("journal-key"), "02".repeat(32) + "\r\n").unwrap();
        Secrets::open(dir.path(), keys(), false).unwrap()
    }

    #[test]
    fn tokens_and_sealed_environments_of_version_1_stay_valid() {
        let secrets = with_known_keys();
        let sealed = Sealed(hex::decode(SEALED_V1).unwrap());
        assert_eq!(secrets.unseal(Some(&sealed)).unwrap(), Environment::from([("A".into(), "b".into())]));
        assert_eq!(secrets.access_token(7.into()), TOKEN_V1);
        assert_eq!(secrets.traffic_token(7.into()), TRAFFIC_TOKEN_V1);
    }

    #[test]
    fn sealed_environment_hides_its_values_and_detects_edits() {
        let secrets = with_known_keys();
        let environment = Environment::from([("A".into(), "b".into())]);
        let mut sealed =
            secrets.seal(Variables { all: environment.clone(), ..Variables::default() }, None).unwrap();
        assert!(!sealed.0.windows(7).any(|window| window == br#""A":"b""#));
        assert_eq!(secrets.unseal(Some(&sealed)).unwrap(), environment);
        sealed.0[30] ^= 1;
        assert!(secrets.unseal(Some(&sealed)).is_err());
    }

    #[test]
    fn images_variables_stay_apart_from_those_laid_over_them() {
        let secrets = with_known_keys();
        for of_image in ["A=image B=image", ""].map(environment) {
            let variables = Variables { all: environment("A=image B=given C=given"), of_image };
            let sealed = secrets.seal(variables.clone(), None);
            assert_eq!(secrets.variables(sealed.as_ref()).unwrap(), variables);
        }
    }

    #[test]
    fn no_variable_of_version_1_is_the_images() {
        let (secrets, sealed) = (with_known_keys(), Sealed(hex::decode(SEALED_V1).unwrap()));
        let expected = Variables { all: environment("A=b"), of_image: Environment::new() };
        assert_eq!(secrets.variables(Some(&sealed)).unwrap(), expected);
    }

    #[test]
    fn start_command_is_no_variable() {
        let (secrets, environment) = (with_known_keys(), Environment::from([("A".into(), "b".into())]));
        let sealed = secrets.seal(Variables::of_image(environment.clone()), Some("serve".into()));
        assert_eq!(secrets.unseal(sealed.as_ref()).unwrap(), environment);
        assert_eq!(secrets.unseal_startup(sealed.as_ref()).unwrap().as_deref(), Some("serve"));
    }

    #[test]
    fn seed_changes_only_in_a_home_without_sandboxes() {
        let dir = tempfile::tempdir().unwrap();
        let token = || Secrets::open(dir.path(), keys(), true).unwrap().access_token(7.into());
        let (own, shared) = (token(), SharedSeed::given("the seed of a cluster"));
        assert!(matches!(shared.adopt(dir.path(), true), Err(SecretsError::SeedInUse(_))));
        assert!(matches!(shared.check_takeover(dir.path()), Err(SecretsError::SeedAtTakeover(_))));
        // What the error advises.
        let advised = SharedSeed::given(fs::read_to_string(dir.path().join(SEED_FILE)).unwrap().trim());
        advised.adopt(dir.path(), true).unwrap();
        assert_eq!(token(), own);
        shared.adopt(dir.path(), false).unwrap();
        shared.adopt(dir.path(), true).unwrap();
        assert_ne!(token(), own);
    }

    #[test]
    fn lost_key_is_not_replaced_under_a_journal_that_needs_it() {
        let dir = tempfile::tempdir().unwrap();
        assert!(matches!(Secrets::open(dir.path(), keys(), false), Err(SecretsError::Lost(_))));
    }
}
