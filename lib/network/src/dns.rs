//! Asking the upstream resolvers, for a guest or for the node.
//!
//! This reads one question and a list of addresses, and passes the rest on as it is, which is too
//! little for a DNS library's share of the build.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
    time::timeout,
};

use super::{
    pace::Pace,
    policy::{Lookups, Name, Policy},
};

pub(crate) const LARGEST_DATAGRAM: usize = 4096;
/// For each resolver. Two of them fit in the five seconds that a guest's libc waits.
const PATIENCE: Duration = Duration::from_secs(2);
const STUB: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
const UPSTREAMS: &str = "/run/systemd/resolve/resolv.conf";
const HEADER: usize = 12;
const ADDRESS: [u8; 2] = [0, 1];
const INTERNET: [u8; 2] = [0, 1];
const IS_REPLY: u8 = 0x80;
const TRUNCATED: u8 = 2;
const SERVER_FAILURE: u8 = 2;
const NO_SUCH_NAME: u8 = 3;
const REFUSED: u8 = 5;

#[derive(Clone, Copy)]
pub(crate) enum Transport {
    Udp,
    Tcp,
}

/// In the order in which they are tried. There is at least one.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Resolvers(Vec<SocketAddr>);

impl Resolvers {
    pub(crate) fn new(configured: Vec<SocketAddr>) -> Self {
        if configured.is_empty() {
            return Self::of_host(|path| fs::read_to_string(path).unwrap_or_default());
        }
        Self(configured)
    }

    /// The kernel can take guests' queries to systemd-resolved's upstreams, and not to its stub on the loopback.
    fn of_host(read: impl Fn(&str) -> String) -> Self {
        let (own, upstreams) =
            (Self::listed_in(&read("/etc/resolv.conf")), Self::listed_in(&read(UPSTREAMS)));
        let is_stub = own.0.iter().all(|it| it.ip() == STUB);
        if is_stub && !upstreams.first().ip().is_loopback() { upstreams } else { own }
    }

    fn listed_in(text: &str) -> Self {
        let server = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
        let mut servers: Vec<IpAddr> = text.lines().filter_map(server).collect();
        if servers.is_empty() {
            // As libc does.
            servers.push(Ipv4Addr::LOCALHOST.into());
        }
        Self(servers.into_iter().map(|address| SocketAddr::new(address, 53)).collect())
    }

    pub(crate) fn first(&self) -> SocketAddr {
        self.0[0]
    }

    /// The reply to a guest's query, unless it is no query at all.
    pub(crate) async fn answer(
        &self,
        policy: &Policy,
        query: &[u8],
        by: Transport,
        pace: &Pace,
    ) -> Option<Vec<u8>> {
        let question = Question::read(query)?;
        let allowed = question.name.as_ref().filter(|name| policy.allows(name));
        let reply = match (policy.lookups, allowed) {
            (Lookups::Any, _) => self.ask(query, by, pace).await,
            // The query is made anew, so that nothing the guest packed around the name gets out.
            (Lookups::AllowedDomains, Some(name)) => {
                self.ask(&self::query(name, question.kind), by, pace).await.and_then(|mut reply| {
                    reply[..2].copy_from_slice(&query[..2]);
                    reply.get_mut(HEADER..question.end)?.copy_from_slice(&query[HEADER..question.end]);
                    Some(reply)
                })
            }
            (Lookups::AllowedDomains, None) => return Some(question.failure(query, NO_SUCH_NAME)),
            (Lookups::None, _) => return Some(question.failure(query, REFUSED)),
        };
        Some(reply.unwrap_or_else(|| question.failure(query, SERVER_FAILURE)))
    }

    pub(crate) async fn resolve(&self, name: &Name, pace: &Pace) -> Option<Vec<Ipv4Addr>> {
        let query = query(name, ADDRESS);
        let mut reply = self.ask(&query, Transport::Udp, pace).await?;
        if reply[2] & TRUNCATED != 0 {
            reply = self.ask(&query, Transport::Tcp, pace).await?;
        }
        addresses(&reply, query.len())
    }

    /// The first reply, which has at least a header.
    async fn ask(&self, query: &[u8], by: Transport, pace: &Pace) -> Option<Vec<u8>> {
        for &server in &self.0 {
            // Each exchange takes a place in the host's connection table, which no rule counts as the guest's.
            pace.turn().await;
            if let Ok(Ok(reply)) = timeout(PATIENCE, exchange(server, query, by)).await
                && reply.len() >= HEADER
                && reply[..2] == query[..2]
            {
                return Some(reply);
            }
        }
        None
    }
}

async fn exchange(server: SocketAddr, query: &[u8], by: Transport) -> io::Result<Vec<u8>> {
    if let Transport::Tcp = by {
        let mut stream = TcpStream::connect(server).await?;
        send(&mut stream, query).await?;
        return receive(&mut stream).await;
    }
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(query).await?;
    let mut reply = Vec::with_capacity(LARGEST_DATAGRAM);
    socket.recv_buf(&mut reply).await?;
    Ok(reply)
}

pub(crate) async fn send(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

pub(crate) async fn receive(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

struct Question {
    /// None for a name that no host can have.
    name: Option<Name>,
    kind: [u8; 2],
    end: usize,
}

impl Question {
    fn read(query: &[u8]) -> Option<Self> {
        // A plain query, with one question.
        if query.get(2)? & 0xf8 != 0 || query.get(4..6)? != [0, 1] {
            return None;
        }
        let (mut labels, mut at) = (Vec::new(), HEADER);
        while let length @ 1.. = usize::from(*query.get(at)?) {
            labels.push(query.get(at + 1..at + 1 + length).filter(|_| length < 64)?);
            at += 1 + length;
        }
        let &[a, b, c, d] = query.get(at + 1..)?.first_chunk()?;
        let is_plain = [c, d] == INTERNET && !labels.iter().any(|label| label.contains(&b'.'));
        let name = str::from_utf8(&labels.join(&b'.')).ok().and_then(Name::parse).filter(|_| is_plain);
        Some(Self { name, kind: [a, b], end: at + 5 })
    }

    fn failure(&self, query: &[u8], code: u8) -> Vec<u8> {
        const RECURSION_AVAILABLE: u8 = 0x80;
        let mut reply = query[..self.end].to_vec();
        (reply[2], reply[3]) = (IS_REPLY | (query[2] & 1), RECURSION_AVAILABLE | code);
        reply[6..HEADER].fill(0);
        reply
    }
}

fn query(name: &Name, kind: [u8; 2]) -> Vec<u8> {
    let mut id = [0; 2];
    getrandom::fill(&mut id).expect("the kernel has random bytes");
    let mut query = [id, [1, 0], [0, 1], [0; 2], [0; 2], [0; 2]].concat();
    for label in name.labels().chain([""]) {
        query.push(label.len().to_le_bytes()[0]);
        query.extend(label.bytes());
    }
    query.extend([kind, INTERNET].concat());
    query
}

/// The addresses among a reply's answers, which begin at `at`. The resolver has followed any aliases.
fn addresses(reply: &[u8], mut at: usize) -> Option<Vec<Ipv4Addr>> {
    let number = |at: usize| Some(usize::from(u16::from_be_bytes(*reply.get(at..)?.first_chunk()?)));
    let mut found = Vec::new();
    for _ in 0..number(6)? {
        while let length @ 1..64 = *reply.get(at)? {
            at += 1 + usize::from(length);
        }
        // A name ends with an empty label, or with a pointer to its rest.
        at += if reply[at] == 0 { 1 } else { 2 };
        let data = reply.get(at + 10..at + 10 + number(at + 8)?)?;
        if reply[at..at + 2] == ADDRESS {
            found.push(<[u8; 4]>::try_from(data).ok()?.into());
        }
        at += 10 + data.len();
    }
    Some(found)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::{task::JoinSet, time::sleep};

    use super::*;

    fn aliased() -> (Vec<u8>, usize) {
        let mut reply = query(&Name::parse("a.test").unwrap(), ADDRESS);
        let answers = reply.len();
        reply[7] = 2;
        reply.extend(b"\xc0\x0c\0\x05\0\x01\0\0\0\x01\0\x04\x01b\xc0\x0e");
        reply.extend(b"\x01b\x04test\0\0\x01\0\x01\0\0\0\x01\0\x04\xc0\0\x02\x07");
        (reply, answers)
    }

    #[test]
    fn addresses_are_found_behind_an_alias() {
        let (reply, answers) = aliased();
        assert_eq!(addresses(&reply, answers).unwrap(), [Ipv4Addr::new(192, 0, 2, 7)]);
    }

    #[test]
    fn damaged_messages_never_panic_and_a_name_that_is_read_is_the_one_sent_on() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let (mut message, answers) = aliased();
            let at = random.usize(..message.len());
            message[at] = random.u8(..);
            message.truncate(random.usize(..80));
            addresses(&message, answers);
            if let Some(Question { name: Some(name), kind, end }) = Question::read(&message) {
                assert!(query(&name, kind)[HEADER..].eq_ignore_ascii_case(&message[HEADER..end]));
            }
        }
    }

    #[test]
    fn stub_of_systemd_resolved_gives_way_to_its_upstreams_if_it_has_any() {
        for (own, upstreams, expected) in [
            ("nameserver 127.0.0.53", "nameserver 192.0.2.1", "192.0.2.1:53"),
            ("nameserver 127.0.0.53", "# No DNS servers known.", "127.0.0.53:53"),
            ("nameserver 127.0.0.1", "nameserver 192.0.2.1", "127.0.0.1:53"),
        ] {
            let found = Resolvers::of_host(|path| if path == UPSTREAMS { upstreams } else { own }.into());
            assert_eq!(found.0, [expected.parse().unwrap()]);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn lookups_past_a_guests_share_wait_for_their_turn_and_hold_up_no_other_guest() {
        let resolver = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        resolver.set_nonblocking(true).unwrap();
        let (resolvers, name) =
            (Resolvers(vec![resolver.local_addr().unwrap()]), Name::parse("a.test").unwrap());
        let asked_within = async |seconds, pace: &Arc<Pace>| {
            let mut lookups = JoinSet::new();
            for _ in 0..64 {
                let (resolvers, name, pace) = (resolvers.clone(), name.clone(), pace.clone());
                lookups.spawn(async move { resolvers.resolve(&name, &pace).await });
            }
            sleep(Duration::from_secs(seconds)).await;
            std::iter::from_fn(|| resolver.recv(&mut [0; 512]).ok()).count()
        };
        let [greedy, other] = [16; 2].map(|most| Arc::new(Pace::new(most)));
        assert_eq!(asked_within(61, &greedy).await, 16 + 32);
        // A minute of rest earns no more than the first burst.
        assert_eq!(asked_within(1, &other).await, 16);
    }

    #[test]
    fn resolvers_come_from_resolv_conf_or_are_the_local_one() {
        let listed = |text| Resolvers::listed_in(text).0.iter().map(ToString::to_string).collect::<Vec<_>>();
        let text = "# nameserver 192.0.2.1\r\nnameserver\t127.0.0.53 # stub\r\nnameserver ::1\r\n";
        assert_eq!(listed(text), ["127.0.0.53:53", "[::1]:53"]);
        assert_eq!(listed("search test\n"), ["127.0.0.1:53"]);
    }
}
