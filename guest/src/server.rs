//! The server's two listeners and their connections.
//!
//! One thread serves every connection; whatever may block on a filesystem goes to a pool.

use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::{BoxFuture, FutureExt};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::agent::Agent;
use crate::envd::Services;
use crate::history::History;
use crate::identity::IdentityCell;
use crate::metrics::Meter;
use crate::process::Processes;
use crate::settings::Settings;
use crate::sys::random::Generator;
use crate::web::{RequestBody, Response, reset_on_close};
use crate::{control, envd};

/// Bounds a request's head, and what a connection buffers in each direction.
const CONNECTION_BUFFER: usize = 256 << 10;

pub(crate) fn run(mut settings: Settings) -> Result<()> {
    if settings.in_guest {
        // Else `ps` would call it `exe`.
        rustix::thread::set_name(c"aenv-agent").context("cannot name the process")?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .enable_time()
        // The thread that `/warm` creates is still there for a clone's first command, and has no timer that would
        // count as a program's.
        .thread_keep_alive(Duration::from_secs(100 * 365 * 24 * 3600))
        .build()
        .context("cannot start the runtime")?;
    runtime.block_on(async {
        let bind = |address| listen(address).with_context(|| format!("cannot listen on {address}"));
        let (envd, control) = (bind(settings.envd)?, bind(settings.control)?);
        settings.control.set_port(control.local_addr()?.port());
        let generator = settings.in_guest.then(Generator::open).transpose();
        let processes = Arc::new(Processes::new(&settings));
        let agent = Arc::new(Agent {
            identity: IdentityCell::recover(settings.identity.clone()),
            init_turn: tokio::sync::Mutex::default(),
            meter: Meter::default(),

            history: History::default(),
            generator: generator.context("cannot open /dev/urandom")?,
            settings,
        });
        if agent.settings.in_guest {
            crate::init::state::seal().context("cannot protect the agent's state")?;
            crate::probe::serve(agent.settings.control).context("cannot listen for the node's probes")?;
        } else {
            println!("envd {} control {}", envd.local_addr()?, control.local_addr()?);
        }
        let services = Services { agent: agent.clone(), processes, watchers: Arc::default() };
        tokio::spawn(accept_envd(envd, services.clone()));
        loop {
            let (stream, peer) = accept(&control).await;
            if peer.ip() == agent.settings.node {
                // With `half_close`, a peer that hangs up cancels nothing, so no init is left half done.
                let service = service(services.clone(), Port::Control);
                tokio::spawn(
                    http().half_close(true).serve_connection(TokioIo::new(stream), service).with_upgrades(),
                );
            }
        }
    })
}

/// Accepted sockets inherit these options, which saves system calls on each connection.
fn listen(address: SocketAddrV4) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    let options = SockRef::from(&socket);
    options.set_tcp_nodelay(true)?;
    // Finds the connections whose peer vanished without a restore.
    options.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(300)))?;
    // Behind megabytes of send buffer, a slow reader would look like a stalled one.
    options.set_tcp_notsent_lowat(128 << 10)?;
    socket.bind(address.into())?;
    socket.listen(1024)
}

async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(connection) => return connection,
            // Out of descriptors or memory, which passes.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn accept_envd(listener: TcpListener, services: Services) {
    loop {
        let (stream, _) = accept(&listener).await;
        let replaced = services.agent.identity.replaced();
        let mut connection =
            http().serve_connection(TokioIo::new(stream), service(services.clone(), Port::Envd));
        tokio::spawn(async move {
            tokio::select! {
                biased;
                // The peer was left behind by a restore. A reset frees its port at once.
                () = replaced => reset_on_close(connection.into_parts().io.inner()),
                // A connection that breaks concerns only its peer, who knows.
                _ = &mut connection => {}
            }
        });
    }
}

fn http() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.auto_date_header(false).max_buf_size(CONNECTION_BUFFER);
    builder
}

#[derive(Clone, Copy)]
enum Port {
    Envd,
    Control,
}

/// Both ports have one type of service, and so one copy of hyper's code. What `/init` has run of it
/// after a restore, a first command finds paged in, and translated if the guest is emulated.
fn service(
    services: Services,
    port: Port,
) -> impl Service<http::Request<Incoming>, Response = Response, Error = Infallible, Future = Answer> {
    service_fn(move |request: http::Request<Incoming>| {
        let (services, request) = (services.clone(), request.map(RequestBody::new));
        match port {
            Port::Envd => envd::route(services, request).map(Ok).boxed(),
            Port::Control => control::route(services.agent, services.processes, request).map(Ok).boxed(),
        }
    })
}

type Answer = BoxFuture<'static, Result<Response, Infallible>>;
