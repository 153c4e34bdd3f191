//! The calls that aenv makes of etcd, to whichever member answers.
//!
//! One member is used until a call fails or takes too long. Then the next gets a new connection
//! and a new login, which also deals with expired tokens and with connections that swallow packets.
//! `build.rs` says why this is not the `etcd-client` crate.

use std::{
    error::Error,
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use aenv_protocol::etcd::EtcdSettings;
use futures_util::{StreamExt, stream};
use tokio::{sync::Mutex, time::timeout};
use tonic::{
    Code, Request, Response, Status, Streaming,
    metadata::AsciiMetadataValue,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

pub(super) use self::wire::{Event, KeyValue, Operation, event::Kind as EventKind};
use self::wire::{
    auth_client::AuthClient, kv_client::KvClient, lease_client::LeaseClient, watch_client::WatchClient,
};
use crate::nodes::root_cause;

#[allow(unreachable_pub, clippy::all)]
mod wire {
    tonic::include_proto!("etcdserverpb");
}

/// How long a member may take over one call.
const PATIENCE: Duration = Duration::from_secs(5);
const PAGE: i64 = 5000;
/// A watch that has fallen behind gets a thousand transactions in one message.
const LARGEST_MESSAGE: usize = 256 << 20;

/// Settings with which no client of etcd can be made.
#[derive(Debug, thiserror::Error)]
pub enum EtcdSetupError {
    #[error("cannot read {}, which is needed for etcd: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot use etcd's endpoints, certificates or key: {0}")]
    Invalid(String),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum EtcdError {
    #[error("etcd did not answer within {} s", PATIENCE.as_secs())]
    Silent,
    #[error("etcd no longer has the lease")]
    Lapsed,
    #[error("etcd ended the watch: {0}")]
    WatchEnded(String),
    #[error("a call to etcd failed: {0}")]
    Failed(String),
}

impl From<Status> for EtcdError {
    fn from(status: Status) -> Self {
        match (status.code(), status.source()) {
            (Code::NotFound, _) => Self::Lapsed,
            (_, None) => Self::Failed(status.message().into()),
            (_, Some(cause)) => Self::Failed(format!("{}: {}", status.message(), root_cause(cause))),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Lease(i64);

impl Operation {
    pub(super) fn put(key: String, value: Vec<u8>, lease: Option<Lease>) -> Self {
        let put = wire::Put { key: key.into(), value, lease: lease.map_or(0, |lease| lease.0) };
        Self { kind: Some(wire::operation::Kind::Put(put)) }
    }

    pub(super) fn delete(key: String) -> Self {
        let delete = wire::Delete { key: key.into(), range_end: Vec::new() };
        Self { kind: Some(wire::operation::Kind::Delete(delete)) }
    }

    pub(super) fn delete_folder(folder: &str) -> Self {
        let delete = wire::Delete { key: folder.into(), range_end: end_of(folder) };
        Self { kind: Some(wire::operation::Kind::Delete(delete)) }
    }
}

/// The first key after all those in `folder`, which ends in a slash.
fn end_of(folder: &str) -> Vec<u8> {
    format!("{}0", folder.strip_suffix('/').expect("a folder ends in a slash")).into()
}

pub(super) struct Etcd {
    members: Vec<Endpoint>,
    login: Option<wire::Login>,
    /// Counts failures, and so names the member in use.
    turn: Arc<AtomicUsize>,
    connection: Mutex<Option<Connection>>,
}

impl Etcd {
    pub(super) fn new(settings: &EtcdSettings) -> Result<Self, EtcdSetupError> {
        let mut tls = None;
        if let Some(ca) = &settings.ca_file {
            let mut config = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read_pem(ca)?));
            if let (Some(cert), Some(key)) = (&settings.cert_file, &settings.key_file) {
                config = config.identity(Identity::from_pem(read_pem(cert)?, read_pem(key)?));
            }
            tls = Some(config);
        }
        let member = |url: &String| {
            let endpoint = Endpoint::from_shared(url.clone())?.connect_timeout(PATIENCE);
            let Some(tls) = tls.clone() else { return Ok(endpoint) };
            // A URL has brackets around an IPv6 address, and a certificate has none.
            let name = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
            endpoint.tls_config(tls.domain_name(name))
        };
        let members = settings.endpoints.iter().map(member).collect::<Result<_, _>>();
        let members = members.map_err(|error| EtcdSetupError::Invalid(root_cause(&error)))?;
        let password = settings.password_file.as_deref().map(read).transpose()?;
        let login = settings.user.clone().zip(password).map(|(name, password)| wire::Login {
            name,
            password: password.trim_end_matches(['\r', '\n']).into(),
        });
        // Starting at random spreads a fleet over the members.
        let turn = Arc::new(AtomicUsize::new(fastrand::usize(..settings.endpoints.len().max(1))));
        Ok(Self { members, login, turn, connection: Mutex::default() })
    }

    /// Runs `calls` until they succeed or every member has failed, so they must be safe to repeat.
    pub(super) async fn run<T, F>(&self, calls: impl Fn(Connection) -> F) -> Result<T, EtcdError>
    where
        F: Future<Output = Result<T, EtcdError>>,
    {
        // The connection in hand may only be stale, so its member gets a second chance.
        let mut retries = self.members.len();
        loop {
            let result = match self.connect().await {
                Ok(connection) => calls(connection).await,
                Err(error) => Err(error),
            };
            if retries == 0 || matches!(result, Ok(_) | Err(EtcdError::Lapsed)) {
                return result;
            }
            retries -= 1;
        }
    }

    /// The connection in use, for calls that must all go to one member.
    pub(super) async fn connect(&self) -> Result<Connection, EtcdError> {
        let mut kept = timeout(PATIENCE, self.connection.lock()).await.map_err(|_| EtcdError::Silent)?;
        let turn = self.turn.load(Ordering::Relaxed);
        if let Some(connection) = kept.as_ref().filter(|connection| connection.made_at == turn) {
            return Ok(connection.clone());
        }
        let channel = self.members[turn % self.members.len()].connect_lazy();
        let mut connection = Connection { channel, token: None, made_at: turn, turn: self.turn.clone() };
        if let Some(login) = &self.login {
            let mut auth = AuthClient::new(connection.channel.clone());
            let token = connection.call(auth.authenticate(connection.request(login.clone()))).await?.token;
            let token = token.parse().map_err(|_| EtcdError::Failed("its token is not text".into()))?;
            connection.token = Some(token);
        }
        Ok(kept.insert(connection).clone())
    }
}

fn read(path: &Path) -> Result<String, EtcdSetupError> {
    let text = aenv_config::read(path).map_err(|cause| EtcdSetupError::Read { path: path.into(), cause })?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// The TLS library takes a file with no PEM in it for an empty list.
fn read_pem(path: &Path) -> Result<String, EtcdSetupError> {
    let text = Some(read(path)?).filter(|text| text.contains("-----BEGIN "));
    text.ok_or_else(|| EtcdSetupError::Invalid(format!("{} is not PEM", path.display())))
}

/// A connection to one member.
#[derive(Clone)]
pub(super) struct Connection {
    channel: Channel,
    token: Option<AsciiMetadataValue>,
    made_at: usize,
    turn: Arc<AtomicUsize>,
}

impl Connection {
    pub(super) async fn get(&self, key: &str) -> Result<Option<KeyValue>, EtcdError> {
        Ok(self.range(wire::RangeRequest { key: key.into(), ..Default::default() }).await?.kvs.pop())
    }

    /// Everything in `folder`, and the one revision that it was read at.
    pub(super) async fn list(&self, folder: &str) -> Result<(Vec<KeyValue>, i64), EtcdError> {
        let (mut found, mut key, mut revision) = (Vec::new(), Vec::from(folder), 0);
        loop {
            let range_end = end_of(folder);
            let page = self.range(wire::RangeRequest { key, range_end, limit: PAGE, revision }).await?;
            if revision == 0 {
                revision = page.header.unwrap_or_default().revision;
            }
            found.extend(page.kvs);
            match found.last() {
                Some(last) if page.more => key = [&last.key[..], &[0]].concat(),
                _ => return Ok((found, revision)),
            }
        }
    }

    /// Does `operations` at once, if `key` was last written at `revision` (0: it does not exist).
    /// Gives their revision, or `None` if it was not.
    pub(super) async fn commit(
        &self,
        key: &str,
        revision: i64,
        operations: Vec<Operation>,
    ) -> Result<Option<i64>, EtcdError> {
        let target = wire::compare::Target::Mod.into();
        let compare = vec![wire::Compare { target, key: key.into(), mod_revision: Some(revision) }];
        let request = self.request(wire::TxnRequest { compare, success: operations });
        let done = self.call(KvClient::new(self.channel.clone()).txn(request)).await?;
        Ok(done.succeeded.then(|| done.header.unwrap_or_default().revision))
    }

    pub(super) async fn grant(&self, term: Duration) -> Result<Lease, EtcdError> {
        let request = self.request(wire::LeaseGrantRequest { ttl: term.as_secs().cast_signed() });
        Ok(Lease(self.call(LeaseClient::new(self.channel.clone()).lease_grant(request)).await?.id))
    }

    pub(super) async fn renew(&self, lease: Lease) -> Result<(), EtcdError> {
        let request = self.request(stream::iter([wire::LeaseId { id: lease.0 }]));
        let mut answers = self.call(LeaseClient::new(self.channel.clone()).lease_keep_alive(request)).await?;
        match self.call(async { answers.message().await.map(Response::new) }).await? {
            Some(term) if term.ttl > 0 => Ok(()),
            _ => Err(EtcdError::Lapsed),
        }
    }

    pub(super) async fn revoke(&self, lease: Lease) -> Result<(), EtcdError> {
        let request = self.request(wire::LeaseId { id: lease.0 });
        self.call(LeaseClient::new(self.channel.clone()).lease_revoke(request)).await.map(drop)
    }

    /// The changes in `folder` after `revision`.
    pub(super) async fn watch(&self, folder: &str, revision: i64) -> Result<Watch, EtcdError> {
        let (key, range_end, start_revision) = (folder.into(), end_of(folder), revision + 1);
        let create = Some(wire::watch_request::Create { key, range_end, start_revision });
        let request = self.request(stream::iter([wire::WatchRequest { create }]).chain(stream::pending()));
        let mut client = WatchClient::new(self.channel.clone()).max_decoding_message_size(LARGEST_MESSAGE);
        self.call(client.watch(request)).await.map(Watch)
    }

    async fn range(&self, range: wire::RangeRequest) -> Result<wire::RangeResponse, EtcdError> {
        let mut client = KvClient::new(self.channel.clone()).max_decoding_message_size(LARGEST_MESSAGE);
        self.call(client.range(self.request(range))).await
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        // A member that is cut off from the others then refuses at once, and ends its watches.
        request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
        if let Some(token) = &self.token {
            request.metadata_mut().insert("token", token.clone());
        }
        request
    }

    async fn call<T>(&self, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, EtcdError> {
        let error = match timeout(PATIENCE, call).await {
            Ok(Ok(response)) => return Ok(response.into_inner()),
            Ok(Err(status)) => status.into(),
            Err(_) => EtcdError::Silent,
        };
        if !matches!(error, EtcdError::Lapsed) {
            // Of all the calls that fail on this connection, only the first moves on.
            let (from, order) = (self.made_at, Ordering::Relaxed);
            let _ = self.turn.compare_exchange(from, from + 1, order, order);
        }
        Err(error)
    }
}

pub(super) struct Watch(Streaming<wire::WatchResponse>);

impl Watch {
    /// The events of some whole transactions, in order. A dead connection makes this wait for ever.
    pub(super) async fn next(&mut self) -> Result<Vec<Event>, EtcdError> {
        let reason = match self.0.message().await? {
            Some(news) if news.compact_revision > 0 => "its history has been compacted".into(),
            Some(news) if news.canceled => news.cancel_reason,
            Some(news) => return Ok(news.events),
            None => "it is stopping".into(),
        };
        Err(EtcdError::WatchEnded(reason))
    }
}
