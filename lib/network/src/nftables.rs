//! Rules as typed values, and their encoding as one nftables transaction.
//!
//! No rule is ever text. The numbers are those of `linux/netfilter/nf_tables.h`.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4},
};

use super::{
    netlink::{self, APPEND, Buffer, CREATE, DUMP, Socket},
    ranges::Ranges,
};

pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;

/// Bits of [`Step::State`].
pub(crate) const INVALID: u32 = 1;
pub(crate) const KNOWN: u32 = 2 | 4;
pub(crate) const NEW: u32 = 8;

const SUBSYSTEM: u16 = 10 << 8;
const NEW_TABLE: u16 = SUBSYSTEM;
const NEW_CHAIN: u16 = SUBSYSTEM | 3;
const GET_CHAIN: u16 = SUBSYSTEM | 4;
const NEW_RULE: u16 = SUBSYSTEM | 6;
const GET_RULE: u16 = SUBSYSTEM | 7;
const DELETE_RULE: u16 = SUBSYSTEM | 8;
const NEW_SET: u16 = SUBSYSTEM | 9;
const NEW_ELEMENTS: u16 = SUBSYSTEM | 12;
const GET_GENERATION: u16 = SUBSYSTEM | 16;
const BEGIN: u16 = 16;
const END: u16 = 17;
const BATCH: [u8; 4] = [0, 0, 0, 10];
/// The header of a message about the `ip` family.
pub(crate) const IPV4: [u8; 4] = [2, 0, 0, 0];

/// The kernel numbers such a set, and removes it with its rule.
const ANONYMOUS: &str = "__set%d";
/// Keeps a list of elements within an attribute's 64 KiB.
const RANGES_PER_MESSAGE: usize = 1000;
const REGISTER: u32 = 1;
const SECOND_REGISTER: u32 = 2;

#[derive(Clone, Copy)]
pub(crate) enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

/// Where in its hook a chain runs.
#[derive(Clone, Copy)]
pub(crate) enum Stage {
    /// After fragments are put together, and before connection tracking.
    Raw = -300,
    DestinationNat = -100,
    Filter = 0,
    SourceNat = 100,
    /// After every firewall.
    Last = 1 << 30,
}

/// A test that a packet must pass for its rule to go on, or what is then done with it.
#[derive(Clone, Copy)]
pub(crate) enum Step<'a> {
    From(&'a str),
    To(&'a str),
    /// It came by a link whose name begins so.
    FromAny(&'a str),
    ToAny(&'a str),
    BetweenBridges,
    FromGroup(u32),
    ToGroup(u32),
    /// It leaves by a link whose name does not begin so.
    NotToAny(&'a str),
    SourceIsNot(Ipv4Addr),
    Destination(Ipv4Addr),
    DestinationIsNot(Ipv4Addr),
    DestinationIn(&'a Ranges),
    /// The address to which its connection was opened, whichever way it travels.
    PeerIn(&'a Ranges),
    /// It is for this host, or is a broadcast.
    NotForAnotherHost,
    /// It is for another host, to which there is no route.
    Unroutable,
    HasIpOptions,
    Protocol(u8),
    Port(u16),
    Syn,
    NotSyn,
    State(u32),
    NotState(u32),
    Redirected,
    /// Its connection began on a link that has [`Step::ZoneOfLink`].
    Zoned,
    /// It would add a connection to the table.
    Opens,
    /// More than so many have met this test at once, or twice that in a minute.
    FasterThan(u32),
    /// More than so many of the connections that met this test on its link are open.
    LinkHasMoreThan(u32),

    Accept,
    Jump(&'a str),
    Discard,
    Reset,
    Prohibit,
    /// Refuses it as if its destination did not know its protocol.
    UnknownProtocol,
    /// Lowers the segment size that it offers to what the route can carry.
    ClampMss,
    Redirect(SocketAddrV4),
    /// With a random port.
    Masquerade,
    Untracked,
    /// Tracks its connection apart from those that came in by other links.
    ZoneOfLink,
}

/// A transaction on one table: all of it takes effect at one instant, or none of it does.
pub(crate) struct Transaction<'a> {
    table: &'a str,
    chain: &'static str,
    messages: Buffer,
    sets: u32,
}

impl<'a> Transaction<'a> {
    fn new(table: &'a str) -> Self {
        let mut messages = Buffer::default();
        messages.message(BEGIN, 0, &BATCH, |_| {});
        Self { table, chain: "", messages, sets: 0 }
    }

    /// Replaces every rule. The chains stay hooked, so no packet slips between old ones and new.
    pub(crate) fn replacing(table: &'a str) -> Self {
        Self::replacing_with(table, 0)
    }

    /// The same for a table that only the socket which commits it can change, and that ends with that socket.
    pub(crate) fn replacing_own(table: &'a str) -> Self {
        const OWNED: u32 = 2;
        Self::replacing_with(table, OWNED)
    }

    fn replacing_with(table: &'a str, flags: u32) -> Self {
        let mut this = Self::new(table);
        this.push(NEW_TABLE, CREATE, |it| it.big(2, flags));
        this.push(DELETE_RULE, 0, |it| it);
        this
    }

    pub(crate) fn emptying(table: &'a str, chain: &str) -> Self {
        let mut this = Self::new(table);
        this.push(DELETE_RULE, 0, |it| it.text(2, chain));
        this
    }

    /// The chain that the next rules go in.
    pub(crate) fn chain(&mut self, name: &'static str, hook: Hook, stage: Stage) {
        let kind = if matches!(stage, Stage::DestinationNat | Stage::SourceNat) { "nat" } else { "filter" };
        let priority = (stage as i32).cast_unsigned();
        self.push(NEW_CHAIN, CREATE, |it| {
            it.text(3, name).nest(4, |it| it.big(1, hook as u32).big(2, priority)).text(7, kind)
        });
        self.chain = name;
    }

    /// The same, for one that only a [`Step::Jump`] leads to.
    pub(crate) fn subchain(&mut self, name: &'static str) {
        self.push(NEW_CHAIN, CREATE, |it| it.text(3, name));
        self.chain = name;
    }

    pub(crate) fn rule(&mut self, steps: &[Step<'_>]) {
        let mut code = Code::default();
        for step in steps {
            if let Step::DestinationIn(ranges) | Step::PeerIn(ranges) = step {
                if ranges.as_slice().is_empty() {
                    return;
                }
                self.set(ranges);
            } else if let Step::LinkHasMoreThan(_) = step {
                const ANONYMOUS_DYNAMIC: u32 = 1 | 32;
                const LINK_TYPE: u32 = 20;
                self.empty_set(ANONYMOUS_DYNAMIC, LINK_TYPE);
            }
            code.step(*step, self.sets);
        }
        let chain = self.chain;
        self.push(NEW_RULE, CREATE | APPEND, |it| it.text(2, chain).nest(4, |it| it.append(&code.0)));
    }

    fn empty_set(&mut self, flags: u32, key_type: u32) -> u32 {
        self.sets += 1;
        let id = self.sets;
        self.push(NEW_SET, CREATE, |it| {
            it.text(2, ANONYMOUS).big(3, flags).big(4, key_type).big(5, 4).big(10, id)
        });
        id
    }

    fn set(&mut self, ranges: &Ranges) {
        const ANONYMOUS_CONSTANT_INTERVALS: u32 = 1 | 2 | 4;
        const ADDRESS_TYPE: u32 = 7;
        let id = self.empty_set(ANONYMOUS_CONSTANT_INTERVALS, ADDRESS_TYPE);
        for part in ranges.as_slice().chunks(RANGES_PER_MESSAGE) {
            // An interval is its first address, and a mark at the first one beyond it, if there is one.
            let edges = part.iter().flat_map(|&(first, last)| [(Some(first), 0), (last.checked_add(1), 1)]);
            let edges = edges.filter_map(|(key, is_end)| Some((key?, is_end)));
            self.push(NEW_ELEMENTS, CREATE, |it| {
                it.text(2, ANONYMOUS).big(4, id).nest(3, |list| {
                    edges.fold(list, |list, (key, is_end)| {
                        list.nest(1, |it| it.nest(1, |it| it.big(1, key)).big(3, is_end))
                    })
                })
            });
        }
    }

    fn push(&mut self, kind: u16, flags: u16, fill: impl FnOnce(&mut Buffer) -> &mut Buffer) {
        self.messages.message(kind, flags, &IPV4, |it| _ = fill(it.text(1, self.table)));
    }

    pub(crate) fn commit(mut self, socket: &mut Socket) -> io::Result<()> {
        self.messages.message(END, 0, &BATCH, |_| {});
        socket.request(&self.messages).map(drop)
    }
}

/// A rule's expressions. Each test loads a register and compares it.
#[derive(Default)]
struct Code(Buffer);

impl Code {
    fn step(&mut self, step: Step<'_>, set: u32) {
        const NETWORK: u32 = 1;
        const TRANSPORT: u32 = 2;
        const STATE: u32 = 0;
        const STATUS: u32 = 2;
        const CONFIRMED: u32 = 8;
        const OVER: u32 = 1;
        const LINK: u32 = 1;
        const KIND: u32 = 3;
        let unicast = u32::from(libc::RTN_UNICAST).to_ne_bytes();
        match step {
            Step::From(link) => self.meta(6).is_named(link),
            Step::To(link) => self.meta(7).is_named(link),
            Step::FromAny(prefix) => self.meta(6).is(prefix.as_bytes()),
            Step::ToAny(prefix) => self.meta(7).is(prefix.as_bytes()),
            Step::BetweenBridges => self.meta(26).is_named("bridge").meta(27).is_named("bridge"),
            Step::FromGroup(group) => self.meta(21).is(&group.to_ne_bytes()),
            Step::ToGroup(group) => self.meta(22).is(&group.to_ne_bytes()),
            Step::NotToAny(prefix) => self.meta(7).is_not(prefix.as_bytes()),
            Step::SourceIsNot(address) => self.header(NETWORK, 12, 4).is_not(&address.octets()),
            Step::Destination(address) => self.header(NETWORK, 16, 4).is(&address.octets()),
            Step::DestinationIsNot(address) => self.header(NETWORK, 16, 4).is_not(&address.octets()),
            Step::DestinationIn(_) => self.header(NETWORK, 16, 4).is_in(set),
            Step::PeerIn(_) => self.add("ct", |it| it.big(1, REGISTER).big(2, 20).bytes(3, &[0])).is_in(set),
            Step::NotForAnotherHost => self.route(KIND).is_not(&unicast),
            Step::Unroutable => self.route(KIND).is(&unicast).route(LINK).is(&[0; 4]),
            Step::HasIpOptions => self.header(NETWORK, 0, 1).is_not(&[0x45]),
            Step::Protocol(protocol) => self.meta(16).is(&[protocol]),
            Step::Port(port) => self.header(TRANSPORT, 2, 2).is(&port.to_be_bytes()),
            Step::Syn => self.header(TRANSPORT, 13, 1).mask([2]).is_not(&[0]),
            Step::NotSyn => self.header(TRANSPORT, 13, 1).mask([2]).is(&[0]),
            Step::State(any) => self.connection(STATE, any).is_not(&[0; 4]),
            Step::NotState(any) => self.connection(STATE, any).is(&[0; 4]),
            Step::Redirected => self.connection(STATUS, 32).is_not(&[0; 4]),
            Step::Zoned => self.add("ct", |it| it.big(1, REGISTER).big(2, 17).bytes(3, &[0])).is_not(&[0; 2]),
            Step::Opens => self.connection(STATUS, CONFIRMED).is(&[0; 4]),
            Step::FasterThan(most) => self.add("limit", |it| {
                let (rate, seconds) = (2 * u64::from(most), 60u64);
                it.bytes(1, &rate.to_be_bytes()).bytes(2, &seconds.to_be_bytes()).big(3, most).big(5, OVER)
            }),
            Step::LinkHasMoreThan(most) => self.meta(4).add("dynset", |it| {
                it.text(1, ANONYMOUS).big(2, set).big(3, 0).big(4, REGISTER);
                it.nest(7, |it| it.text(1, "connlimit").nest(2, |it| it.big(1, most).big(2, OVER)))
            }),
            Step::Accept => self.verdict(1),
            Step::Jump(chain) => self.add("immediate", |it| {
                it.big(1, 0).nest(2, |it| it.nest(2, |it| it.big(1, (-3i32).cast_unsigned()).text(2, chain)))
            }),
            Step::Discard => self.verdict(0),
            Step::Reset => self.add("reject", |it| it.big(1, 1)),
            Step::Prohibit => self.add("reject", |it| it.big(1, 0).bytes(2, &[13])),
            Step::UnknownProtocol => self.add("reject", |it| it.big(1, 0).bytes(2, &[2])),
            Step::ClampMss => self
                .add("rt", |it| it.big(1, REGISTER).big(2, 3))
                .add("byteorder", |it| it.big(1, REGISTER).big(2, REGISTER).big(3, 1).big(4, 2).big(5, 2))
                .add("exthdr", |it| it.bytes(2, &[2]).big(3, 2).big(4, 2).big(6, 1).big(7, REGISTER)),
            Step::Redirect(to) => self
                .load(REGISTER, &to.ip().octets())
                .load(SECOND_REGISTER, &to.port().to_be_bytes())
                .add("nat", |it| it.big(1, 1).big(2, 2).big(3, REGISTER).big(5, SECOND_REGISTER)),
            Step::Masquerade => self.add("masq", |it| it.big(1, 16)),
            Step::Untracked => self.add("notrack", |it| it),
            Step::ZoneOfLink => self.meta(4).add("ct", |it| it.big(2, 17).bytes(3, &[0]).big(4, REGISTER)),
        };
    }

    fn add(&mut self, name: &str, fill: impl FnOnce(&mut Buffer) -> &mut Buffer) -> &mut Self {
        self.0.nest(1, |it| it.text(1, name).nest(2, fill));
        self
    }

    fn meta(&mut self, key: u32) -> &mut Self {
        self.add("meta", |it| it.big(1, REGISTER).big(2, key))
    }

    fn header(&mut self, layer: u32, offset: u32, length: u32) -> &mut Self {
        self.add("payload", |it| it.big(1, REGISTER).big(2, layer).big(3, offset).big(4, length))
    }

    fn route(&mut self, result: u32) -> &mut Self {
        const OF_DESTINATION: u32 = 2;
        self.add("fib", |it| it.big(1, REGISTER).big(2, result).big(3, OF_DESTINATION))
    }

    fn connection(&mut self, key: u32, bits: u32) -> &mut Self {
        self.add("ct", |it| it.big(1, REGISTER).big(2, key)).mask(bits.to_ne_bytes())
    }

    fn mask<const N: usize>(&mut self, bits: [u8; N]) -> &mut Self {
        self.add("bitwise", |it| {
            it.big(1, REGISTER).big(2, REGISTER).bytes(3, &(N as u64).to_be_bytes()[4..]);
            it.nest(4, |it| it.bytes(1, &bits)).nest(5, |it| it.bytes(1, &[0; N]))
        })
    }

    fn is(&mut self, value: &[u8]) -> &mut Self {
        self.add("cmp", |it| it.big(1, REGISTER).big(2, 0).nest(3, |it| it.bytes(1, value)))
    }

    fn is_named(&mut self, name: &str) -> &mut Self {
        let mut padded = name.as_bytes().to_vec();
        padded.resize(libc::IFNAMSIZ, 0);
        self.is(&padded)
    }

    fn is_not(&mut self, value: &[u8]) -> &mut Self {
        self.add("cmp", |it| it.big(1, REGISTER).big(2, 1).nest(3, |it| it.bytes(1, value)))
    }

    fn is_in(&mut self, set: u32) -> &mut Self {
        self.add("lookup", |it| it.text(1, ANONYMOUS).big(2, REGISTER).big(4, set))
    }

    fn load(&mut self, register: u32, value: &[u8]) -> &mut Self {
        self.add("immediate", |it| it.big(1, register).nest(2, |it| it.bytes(1, value)))
    }

    fn verdict(&mut self, code: u32) -> &mut Self {
        self.add("immediate", |it| it.big(1, 0).nest(2, |it| it.nest(2, |it| it.big(1, code))))
    }
}

pub(crate) fn has_rules(socket: &mut Socket, table: &str) -> io::Result<bool> {
    let mut request = Buffer::default();
    request.message(GET_RULE, DUMP, &IPV4, |it| _ = it.text(1, table));
    Ok(!socket.request(&request)?.is_empty())
}

/// It changes with every transaction in this namespace, whoever makes it.
pub(crate) fn generation(socket: &mut Socket) -> io::Result<Option<Vec<u8>>> {
    let mut request = Buffer::default();
    request.message(GET_GENERATION, 0, &[0; 4], |_| {});
    Ok(socket.request(&request)?.first().and_then(|it| Some(netlink::find(it.get(4..)?, &[1])?.to_vec())))
}

#[derive(PartialEq)]
pub(crate) struct Chain {
    pub(crate) family: &'static str,
    pub(crate) table: String,
    pub(crate) name: String,
    /// Whether it drops what none of its rules accepts.
    pub(crate) drops: bool,
}

/// The chains that forwarded IPv4 packets meet.
pub(crate) fn forward_chains(socket: &mut Socket) -> io::Result<Vec<Chain>> {
    let mut request = Buffer::default();
    request.message(GET_CHAIN, DUMP, &[0; 4], |_| {});
    let chain = |chain: &Vec<u8>| {
        let ([family @ (1 | 2), ..], attributes) = chain.split_first_chunk::<4>()? else { return None };
        let find = |path: &[u16]| netlink::find(attributes, path);
        let text = |kind| Some(String::from_utf8_lossy(find(&[kind])?).trim_end_matches('\0').to_owned());
        let family = if *family == 1 { "inet" } else { "ip" };
        let chain = Chain { family, table: text(1)?, name: text(3)?, drops: find(&[5])? == [0; 4] };
        (find(&[4, 1])? == (Hook::Forward as u32).to_be_bytes()).then_some(chain)
    };
    Ok(socket.request(&request)?.iter().filter_map(chain).collect())
}
