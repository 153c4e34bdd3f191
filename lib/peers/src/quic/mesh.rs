//! A connection to each peer, made ahead of need, so that no read waits to find out that a peer is dead.
//!
//! The endpoint has no relay and no address lookup. Whoever dials sends its own address first, and is
//! served only if its identity is that address's. From then on both ends may ask.

use std::{collections::HashMap, error::Error, net::SocketAddr, sync::Arc, time::Duration};

use iroh::{
    Endpoint, EndpointAddr, RelayMode,
    endpoint::{Connection, Incoming, QuicTransportConfig, VarInt, presets},
};
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{Shared, exchange};
use crate::parse_address;

pub(crate) const ALPN: &[u8] = b"aenv/layers/1";
const BIND_RETRY: Duration = Duration::from_millis(250);
const REDIAL: Duration = Duration::from_secs(2);
const GREETING_PATIENCE: Duration = Duration::from_secs(10);
const FAREWELL_PATIENCE: Duration = Duration::from_millis(500);
/// Three keep-alives.
const SILENCE: Duration = Duration::from_secs(15);
const LONGEST_GREETING: usize = 64;
/// How many callers may be connected before they have shown who they are, and what each may send.
const MOST_STRANGERS: usize = 256;
const STRANGER_WINDOW: u32 = 16 << 10;
const PEER_WINDOW: u32 = 32 << 20;
const STREAM_WINDOW: u32 = 4 << 20;

/// Only ever logged.
type Failure = Box<dyn Error + Send + Sync>;

pub(crate) async fn run(shared: Arc<Shared>) {
    let Some(endpoint) = shared.stopping.run_until_cancelled(bind_once_free(&shared)).await else { return };
    tracing::info!("sharing layers with peers on udp://{}", shared.settings.address);
    let serving = async { tokio::join!(accept_all(&shared, &endpoint), dial_all(&shared, &endpoint)) };
    shared.stopping.run_until_cancelled(serving).await;
    let _ = timeout(FAREWELL_PATIENCE, endpoint.close()).await;
    shared.roster.clear();
}

pub(crate) async fn bind(address: SocketAddr, secret: iroh::SecretKey) -> Result<Endpoint, Failure> {
    let transport = QuicTransportConfig::builder()
        .max_idle_timeout(Some(SILENCE.try_into()?))
        .max_concurrent_uni_streams(0u32.into())
        .receive_window(STRANGER_WINDOW.into())
        .stream_receive_window(STREAM_WINDOW.into());
    let builder = Endpoint::builder(presets::Minimal)
        .relay_mode(RelayMode::Disabled)
        .clear_ip_transports()
        .bind_addr(address)?
        .secret_key(secret)
        .alpns(vec![ALPN.into()])
        .transport_config(transport.build());
    Ok(builder.bind().await?)
}

async fn bind_once_free(shared: &Shared) -> Endpoint {
    let (address, mut failures) = (shared.settings.address, 0u64);
    loop {
        match bind(address, shared.identities.secret(address)).await {
            Ok(endpoint) => return endpoint,
            Err(error) if failures % 256 == 4 => {
                tracing::warn!("cannot listen for peers on {address}: {error:#}")
            }
            Err(_) => {}
        }
        failures += 1;
        sleep(BIND_RETRY).await;
    }
}

async fn accept_all(shared: &Arc<Shared>, endpoint: &Endpoint) {
    let strangers = Arc::new(Semaphore::new(MOST_STRANGERS));
    while let Some(incoming) = endpoint.accept().await {
        let Ok(turn) = strangers.clone().try_acquire_owned() else {
            incoming.refuse();
            continue;
        };
        let node = shared.clone();
        shared.spawn(async move {
            let _turn = turn;
            if let Ok(Err(error)) = timeout(GREETING_PATIENCE, accept(&node, incoming)).await {
                tracing::debug!(%error, "turned a caller away");
            }
        });
    }
}

async fn accept(shared: &Arc<Shared>, incoming: Incoming) -> Result<(), Failure> {
    let connection = incoming.await?;
    let (mut welcome, mut greeting) = connection.accept_bi().await?;
    let address = parse_address(str::from_utf8(&greeting.read_to_end(LONGEST_GREETING).await?)?)?;
    if connection.remote_id() != shared.identities.of(address) || address == shared.settings.address {
        return Err("it does not have the cluster's key".into());
    }
    welcome.finish()?;
    admit(shared, address, connection);
    Ok(())
}

async fn dial_all(shared: &Arc<Shared>, endpoint: &Endpoint) {
    let mut told = shared.told.subscribe();
    // Dropping a peer's set ends its task.
    let mut dialers = HashMap::<SocketAddr, JoinSet<()>>::new();
    loop {
        let wanted = &*told.borrow_and_update() | &shared.settings.peers;
        dialers.retain(|address, _| wanted.contains(address));
        for address in wanted.into_iter().filter(|address| *address != shared.settings.address) {
            dialers.entry(address).or_insert_with(|| {
                JoinSet::from_iter([keep_dialling(shared.clone(), endpoint.clone(), address)])
            });
        }
        // The sender is in `shared`.
        let _ = told.changed().await;
    }
}

async fn keep_dialling(shared: Arc<Shared>, endpoint: Endpoint, address: SocketAddr) {
    let mut has_warned = false;
    loop {
        if !shared.roster.has(address) {
            let dialled = timeout(GREETING_PATIENCE, dial(&shared, &endpoint, address)).await;
            match dialled.unwrap_or_else(|_| Err("it does not answer".into())) {
                Ok(()) => has_warned = false,
                Err(_) if shared.roster.has(address) || std::mem::replace(&mut has_warned, true) => {}
                Err(error) => {
                    tracing::warn!("cannot reach the peer {address}, or it has another key: {error:#}")
                }
            }
        }
        sleep(REDIAL).await;
    }
}

async fn dial(shared: &Arc<Shared>, endpoint: &Endpoint, address: SocketAddr) -> Result<(), Failure> {
    let peer = EndpointAddr::new(shared.identities.of(address)).with_ip_addr(address);
    let connection = endpoint.connect(peer, ALPN).await?;
    let (mut greeting, mut welcome) = connection.open_bi().await?;
    greeting.write_all(shared.settings.address.to_string().as_bytes()).await?;
    greeting.finish()?;
    welcome.read_to_end(0).await?;
    admit(shared, address, connection);
    Ok(())
}

fn admit(shared: &Arc<Shared>, address: SocketAddr, connection: Connection) {
    connection.set_receive_window(VarInt::from_u32(PEER_WINDOW));
    shared.roster.join(address, connection.clone());
    let node = shared.clone();
    shared.spawn(async move {
        while let Ok((answer, request)) = connection.accept_bi().await {
            node.spawn(exchange::serve(node.clone(), request, answer));
        }
        node.roster.prune();
    });
}
